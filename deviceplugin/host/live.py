"""Files that count only while their writer lives, which a lock shows.

Whoever can read a file can `flock` it, so on a file that others can read an `flock` proves nothing. A *write lock*
(`fcntl`'s, on the open file, since Linux 3.15) needs a descriptor that is open for writing, which they cannot get.

- A file that others can read has a write lock, and the sticky bit, which tells readers that no other lock counts.
  It has an `flock` as well, for readers of the first release.
- A file that is closed to others has only an `flock`, on a read-only descriptor that a command may inherit.
- A readable file without the sticky bit is from the first release, as during an upgrade, and its `flock` counts.

Every file is closed to others until its writer has the locks, so nobody can take them first.

`fcntl` is imported late, because the commands that work through the API server load this module on Windows too.
"""

import os
import stat
import struct
import sys
from pathlib import Path

from deviceplugin.host.files import has_content, replacing
from deviceplugin.parsing.files import MAX_STORED_BYTES, read_all

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # a Python that was built against an old C library lacks the names
_LOCK_RECORD = struct.Struct("hhqqi4x")  # C's `struct flock`: type, whence, start, length, PID
_PRIVATE = 0o600


class LiveFile:
    """The writer's side: a file that counts until it is removed, or until this process ends."""

    def __init__(self, path: Path, mode: int = 0o644, owner: int | None = None) -> None:
        self._owner = owner
        self.path = path
        self.descriptor: int | None = None
        self._mode = mode

    def write(self, data: bytes) -> None:
        """Locks the new file before it gets its name, so that readers never see it unlocked."""
        import fcntl

        if self._is_ours() and has_content(self.path, data, self._mode):
            return
        descriptor, is_private = None, self._mode == _PRIVATE
        try:
            with replacing(self.path, data, _PRIVATE, durable=False) as temporary:  # a reboot ends it anyway
                descriptor = os.open(temporary, os.O_RDONLY if is_private else os.O_RDWR)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not is_private:
                    fcntl.fcntl(descriptor, _F_OFD_SETLK, _whole_file(fcntl.F_WRLCK))
                    os.fchmod(descriptor, self._mode | stat.S_ISVTX)
                if self._owner is not None:
                    os.fchown(descriptor, self._owner, -1)
            descriptor, self.descriptor = self.descriptor, descriptor
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def _is_ours(self) -> bool:
        try:
            return self.descriptor is not None and os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        except OSError:
            return False

    def remove(self) -> None:
        if self.descriptor is not None:
            self.path.unlink(missing_ok=True)
            os.close(self.descriptor)
            self.descriptor = None


def read_live(path: Path, limit: int = MAX_STORED_BYTES) -> bytes | None:
    """None if the file is missing or its writer is gone."""
    if sys.platform != "linux":  # No writer runs anywhere else.
        return None
    while True:
        try:
            # A pipe in its place has no lock either, and must not keep us waiting.
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                if _writer_lives(file.fileno()):
                    return read_all(file, limit)
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return None  # else it was replaced just now
        except FileNotFoundError:
            return None


def _writer_lives(descriptor: int) -> bool:
    import fcntl

    if os.fstat(descriptor).st_mode & stat.S_ISVTX:
        # The kernel names the lock that would keep us from a read lock, and only a write lock does.
        obstacle = fcntl.fcntl(descriptor, _F_OFD_GETLK, _whole_file(fcntl.F_RDLCK))
        return bool(_LOCK_RECORD.unpack(obstacle)[0] == fcntl.F_WRLCK)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _whole_file(lock_type: int) -> bytes:
    return _LOCK_RECORD.pack(lock_type, os.SEEK_SET, 0, 0, 0)


def open_lock_file(path: Path) -> int:
    """A file that exists only to be locked. It is closed to others, who could otherwise take the lock and keep it."""
    return os.open(path, os.O_RDWR | os.O_CREAT, _PRIVATE)


def try_lock(path: Path) -> int | None:
    """An exclusive lock that lasts as long as the descriptor; None if somebody else has it."""
    import fcntl

    descriptor = open_lock_file(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor
