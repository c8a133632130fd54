"""The `/dev/shm` that the MPS server shares with its pods."""

import ctypes
import fcntl
import functools
import os
from pathlib import Path

from deviceplugin.errors import describe
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import open_lock_file

_NO_SUID_OR_DEVICES = 0x2 | 0x4


def prepare_shared_memory(mps_root: str) -> str | None:
    """Makes the folder, as a file system of its own. Returns what is wrong with it."""
    folder = Path(mps_root, "shm")
    try:
        make_folder(folder)
        folder.chmod(0o1777)
    except OSError as error:
        return f"cannot make {describe(error)}"
    if not _is_our_shm(folder):
        return f"/dev/shm is not {folder}, which pods get, so they cannot reach MPS; mount it there, as the chart does"
    try:
        why = _mount_tmpfs(folder)
    except OSError as error:
        why = describe(error)
    if why:
        return f"MPS pods can fill the file system of {mps_root}, because {folder} has no tmpfs of its own: {why}"
    return None


def _is_our_shm(folder: Path) -> bool:
    return os.path.exists("/dev/shm") and os.path.samefile(folder, "/dev/shm")


@functools.cache
def _mount_tmpfs(folder: Path) -> str | None:
    """Returns why there is no tmpfs.

    The tmpfs may grow to half of the memory, as NVIDIA's does. It outlives this process, because pods have it mounted.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    lock = open_lock_file(folder.with_suffix(".lock"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the MPS and the DRA container both come here
        if os.path.ismount(folder):
            return None
        if libc.mount(b"shm", bytes(folder), b"tmpfs", _NO_SUID_OR_DEVICES, b"mode=1777"):
            return f"{os.strerror(ctypes.get_errno())}; run privileged"
        # The mount comes back to our /dev/shm by way of the host, which proves that pods get it too.
        if not _is_our_shm(folder):
            libc.umount(bytes(folder))
            return (
                "mount the MPS root with Bidirectional propagation and /dev/shm with HostToContainer, as the chart does"
            )
        return None
    finally:
        os.close(lock)
