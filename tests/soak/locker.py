"""`locker.py COUNT_FILE FOLDER...` becomes `nobody`, and locks every file and folder in them that it can open.

It wakes when a name appears, so that it reaches a temporary file before its writer does, and it keeps trying the files
that others have locked, so that it takes over the lock of a process that dies.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import stat
import sys

_NOBODY = 65534
_IN_CREATE, _IN_MOVED_TO, _IN_ATTRIB = 0x100, 0x80, 0x4
_RETRY_SECONDS = 0.2


def lock(descriptor):
    """Whether it got a lock, of any kind that a reader can take."""
    locked = False
    for take, *kinds in ((fcntl.flock, fcntl.LOCK_EX, fcntl.LOCK_SH), (fcntl.lockf, fcntl.LOCK_SH)):
        for kind in kinds:
            with contextlib.suppress(OSError):
                take(descriptor, kind | fcntl.LOCK_NB)
                locked = True
                break
    return locked


def entries(folders):
    for top in folders:
        for folder, _, names in os.walk(top):
            yield from (os.path.join(folder, name) for name in sorted(names))  # temporary files first
            yield folder


def main(count_file, *folders):
    count = os.open(count_file, os.O_WRONLY | os.O_CREAT)
    libc = ctypes.CDLL(None)
    os.setgroups([])
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)
    events, descriptors, locks = libc.inotify_init1(0), {}, 0
    while True:
        for path in entries(folders):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if stat.S_ISDIR(status.st_mode):
                    libc.inotify_add_watch(events, os.fsencode(path), _IN_CREATE | _IN_MOVED_TO | _IN_ATTRIB)
                if (key := (status.st_dev, status.st_ino)) not in descriptors:
                    descriptors[key] = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                    locks += lock(descriptors[key])
                else:
                    lock(descriptors[key])
        for key in [key for key, descriptor in descriptors.items() if not os.fstat(descriptor).st_nlink]:
            os.close(descriptors.pop(key))  # or deleted files would fill the state disk
        os.pwrite(count, b"%12d" % locks, 0)
        if select.select([events], [], [], _RETRY_SECONDS)[0]:
            os.read(events, 1 << 16)


main(*sys.argv[1:])
