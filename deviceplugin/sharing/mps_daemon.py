"""Runs an MPS control daemon through NVIDIA's control program, and makes the `/dev/shm` that it shares with pods."""

import contextlib
import ctypes
import fcntl
import functools
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.programs import ProgramHungError, find_program, run_program
from deviceplugin.host.files import make_folder
from deviceplugin.host.layouts import SYSTEM_PATH
from deviceplugin.host.live import open_lock_file
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA

log = logging.getLogger(__name__)

EXCLUSIVE_PROCESS = 3
_CONTROL = "nvidia-cuda-mps-control"
_QUIT = "quit -t 2"  # without a time, it waits for as long as any client lives
_SERVER = "nvidia-cuda-mps-server"
_MEBIBYTES_IN = {"M": 1, "G": 1024}
_NO_SUID_OR_DEVICES = 0x2 | 0x4


class _UnknownCommandError(GpuplugError):
    """The daemon of this driver is too old for a command."""


class Daemon:
    """The daemon whose pipe is under `folder`. It keeps no state here, so any process can adopt a running daemon."""

    def __init__(self, view: HostView, run_dir: str, folder: str, *devices: str) -> None:
        self._view = view
        self._run_dir = run_dir
        self._devices = devices
        self.pipe, self._log = Path(folder, "pipe"), Path(folder, "log")
        self._env = {
            "CUDA_MPS_PIPE_DIRECTORY": str(self.pipe),
            "CUDA_MPS_LOG_DIRECTORY": str(self._log),
            "CUDA_VISIBLE_DEVICES": ",".join("0" if device == TEGRA else device for device in devices),
        }

    def is_running(self) -> bool:
        """Whether it runs. A daemon that hangs raises, because it must not be mistaken for one that is gone."""
        try:
            self._run("get_default_active_thread_percentage")
        except ProgramHungError:
            raise
        except GpuplugError:
            return False
        return True

    def start(self, *, multi_user: bool = False) -> None:
        # The folders are never removed: running pods have them mounted.
        make_folder(self.pipe)
        make_folder(self._log)
        for folder in (self.pipe, *self.pipe.parents[:2]):  # up to the MPS root; clients can be any user
            if (mode := folder.stat().st_mode & 0o7777) & 0o055 != 0o055:
                folder.chmod(mode | 0o055)
        with contextlib.suppress(OSError):  # only SELinux hosts have the attribute
            if os.getxattr(self.pipe, "security.selinux"):
                os.setxattr(self.pipe, "security.selinux", b"system_u:object_r:container_file_t:s0")
        # The daemon starts the server from its PATH for the first client, and answers even if that fails.
        path = ":".join((*SYSTEM_PATH, os.path.dirname(find_program(self._view, _SERVER))))
        command = [_CONTROL, "-d", "-M"] if multi_user else [_CONTROL, "-d"]
        try:
            run_program(self._view, self._run_dir, command, self._env | {"PATH": path})
        except GpuplugError as error:
            if isinstance(error, ProgramHungError) or not multi_user:
                raise
            raise GpuplugError(str(error), "drivers up to 550 have no multiUser, so remove it or upgrade") from error

    def limit(self, replicas: int, memory_bytes: int | None) -> None:
        try:
            if memory_bytes:  # the daemon sees one GPU, so its ordinal is 0
                self._limit_memory("0", (memory_bytes >> 20) // replicas)
        except _UnknownCommandError:
            log.warning("this driver's MPS daemon has no memory limits, so replicas on %s run without", *self._devices)
        self._limit_threads(100 // replicas)

    def apply(self, commands: Iterable[str]) -> None:
        """Sets each limit and reads it back: the program exits 0, and may print nothing, when it drops one."""
        for command in commands:
            match command.split():
                case ["set_default_active_thread_percentage", percentage]:
                    self._limit_threads(int(percentage))
                case ["set_default_device_pinned_mem_limit", device, size]:
                    self._limit_memory(device, int(size.removesuffix("M")))
                case _:
                    raise GpuplugError(f"{command!r} is no MPS limit")

    def _limit_threads(self, percentage: int) -> None:
        if percentage == 0:  # A claim asks for no limit with 0, which the daemon would refuse.
            return
        self._run(f"set_default_active_thread_percentage {percentage}")
        reply = self._run("get_default_active_thread_percentage")
        if not re.fullmatch(rf"{percentage}(\.0*)?", reply):
            raise GpuplugError(f"the MPS daemon does not apply a thread limit of {percentage}%: it reports {reply!r}")

    def _limit_memory(self, device: str, mebibytes: int) -> None:
        # The daemon would read any UUID as device 0, and wipe that device's limit.
        ordinal = self._devices.index(device) if device in self._devices else device
        self._run(f"set_default_device_pinned_mem_limit {ordinal} {mebibytes}M")
        reply = self._run(f"get_default_device_pinned_mem_limit {ordinal}")
        if reply.startswith("Unknown command"):
            raise _UnknownCommandError("this driver's MPS daemon has no memory limits", "drop the limit, or upgrade")
        size = re.fullmatch(r"(\d+)([MG])B?", reply)  # rounded down to its unit
        if not size or int(size[1]) != mebibytes // _MEBIBYTES_IN[size[2]]:
            raise GpuplugError(
                f"the MPS daemon does not apply a memory limit of {mebibytes} MiB to {device}: it reports {reply!r}"
            )

    def stop(self) -> None:
        if not self.is_running():
            return
        with contextlib.suppress(GpuplugError):  # the exit status is not 0 if it had to cut a client off
            self._run(_QUIT)
        if self.is_running():
            raise GpuplugError(f"the daemon on {self.pipe} still runs after `{_QUIT}`")

    def _run(self, command: str) -> str:
        return run_program(self._view, self._run_dir, [_CONTROL], self._env, f"{command}\n")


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
