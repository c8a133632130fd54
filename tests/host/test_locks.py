"""No lock that a reader of our files can take stalls a writer, or passes for one.

Each lock here is taken through a read-only descriptor, which is all that another user can get.
"""

import contextlib
import fcntl
import os
import stat
import subprocess
import sys
import threading

import pytest

from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.sharing import mps_daemon

LOCKS = {
    "exclusive flock": lambda file: fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB),
    "shared flock": lambda file: fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB),
    "read lock": lambda file: fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB),
}


def leave_behind(path):
    """As a writer that was killed."""
    file = LiveFile(path)
    file.write(b"stale")
    os.close(file.descriptor)


def test_a_reader_cannot_lock_a_file_before_its_writer(tmp_path, monkeypatch):
    """At each moment at which the writer is about to take a lock, the file is still closed to others."""
    modes = []

    def watched(function):
        def call(descriptor, *arguments):
            modes.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
            return function(descriptor, *arguments)

        return call

    file = LiveFile(tmp_path / "status.json")
    with monkeypatch.context() as patched:
        for name in ("flock", "fcntl"):
            patched.setattr(fcntl, name, watched(getattr(fcntl, name)))
        file.write(b"new")
    assert set(modes) == {0o600}
    assert file.path.stat().st_mode & 0o777 == 0o644 and read_live(file.path) == b"new"
    file.remove()


@pytest.mark.parametrize("lock", LOCKS)
def test_a_reader_cannot_revive_a_dead_file_or_stall_the_next_writer(tmp_path, lock):
    leave_behind(path := tmp_path / "status.json")
    with open(path, "rb") as reader:
        LOCKS[lock](reader)
        assert read_live(path) is None
        (successor := LiveFile(path)).write(b"fresh")
        assert read_live(path) == b"fresh"
    successor.remove()


def test_a_reader_cannot_keep_nvml_closed(tmp_path):
    """A reset that was killed leaves its request to close NVML behind."""
    leave_behind(tmp_path / "nvml.close")
    gate = NvmlGate(str(tmp_path))
    with open(tmp_path / "nvml.close", "rb") as reader:
        LOCKS["exclusive flock"](reader)
        assert gate.enter()
    gate.leave()


def test_a_lock_on_the_mps_root_stalls_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(mps_daemon, "_is_our_shm", lambda _: True)
    monkeypatch.setattr(os.path, "ismount", lambda _: True)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, reader := os.open(tmp_path, os.O_RDONLY))
        fcntl.flock(reader, fcntl.LOCK_EX)
        preparing = threading.Thread(target=mps_daemon.prepare_shared_memory, args=[str(tmp_path)], daemon=True)
        preparing.start()
        preparing.join(10)
        assert not preparing.is_alive()


def test_both_releases_see_each_other_during_an_upgrade(tmp_path):
    """The first release's writer holds only an flock, and its reader tries only that."""
    (old := tmp_path / "old.json").write_bytes(b"old")
    with open(old, "rb") as old_writer:
        fcntl.flock(old_writer, fcntl.LOCK_EX)
        assert read_live(old) == b"old"
    assert read_live(old) is None

    (new := LiveFile(tmp_path / "new.json")).write(b"new")
    with open(new.path, "rb") as old_reader, pytest.raises(BlockingIOError):
        LOCKS["shared flock"](old_reader)
    new.remove()


def test_a_private_file_lives_on_in_a_command_that_cannot_edit_it(tmp_path):
    (file := LiveFile(tmp_path / "borrow.yaml", 0o600)).write(b"wish")
    assert fcntl.fcntl(file.descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    with subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE, pass_fds=[file.descriptor]) as job:
        os.close(file.descriptor)
        assert read_live(file.path) == b"wish"
        job.communicate(b"\n")
    assert read_live(file.path) is None
