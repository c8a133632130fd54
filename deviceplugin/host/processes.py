"""Single facts about processes, from /proc."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Collection

from deviceplugin.errors import GpuplugError
from deviceplugin.parsing.text import output_text

CUDA_NODE = "/dev/nvidia-uvm"  # CUDA opens it, and a monitor does not
PARENT, STARTED = 1, 19  # in `stat_fields`

_POD = re.compile(rb"[/-]pod([0-9A-Za-z_-]{8,})(?=\.slice|/|$)", re.MULTILINE)
_LAB_PROC = "run/host-proc"
_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


def pod_uids(cgroup: bytes) -> list[str]:
    """The pods in a cgroup path, outermost first.

    The pattern is unanchored, since prefixes vary by runtime and a cgroup namespace hides the upper levels.
    """
    return [found.decode().replace("_", "-") for found in _POD.findall(cgroup)] if b"pod" in cgroup else []


def pod_uid(cgroup: bytes, around: Collection[str] = ()) -> str | None:
    """The outermost pod, which may run a cluster of its own. `around` has the pods that this whole node runs in."""
    return next((uid for uid in pod_uids(cgroup) if uid not in around), None)


def require_list(proc_root: str) -> None:
    """A mount that was lost or forgotten leaves an empty folder, which must not pass for a host without processes."""
    try:
        os.lstat(f"{proc_root}/self")
    except FileNotFoundError:
        raise OSError(errno.ENOENT, "no /proc is mounted there; check --proc-root", proc_root) from None


def is_nested(proc_root: str) -> bool:
    """Whether we run in a PID namespace below the machine's own, as in a kind node."""
    shows_us = os.path.exists(f"{proc_root}/self")
    try:
        return os.readlink(f"{proc_root if shows_us else '/proc'}/self/ns/pid") != _FIRST_PID_NAMESPACE
    except FileNotFoundError:  # a kernel without PID namespaces
        return False


def own_proc(proc_root: str) -> str:
    """The list that numbers processes as we and NVML do. `proc_root` can be that of a namespace around ours."""
    try:
        return "/proc" if len(_pids_of(f"{proc_root}/self")) > 1 else proc_root
    except OSError:
        return proc_root


def own_pid(proc_root: str, pid: int) -> int | None:
    """Our number for a process that is listed in the /proc of a namespace around ours. None if it is outside ours."""
    try:
        own = _pids_of(f"{proc_root}/{pid}")[len(_pids_of(f"{proc_root}/self")) - 1]
        # A process of another kind node is just as deep, and its number means some other process here.
        return own if os.readlink(f"{proc_root}/{pid}/ns/pid") == os.readlink(f"/proc/{own}/ns/pid") else None
    except (OSError, IndexError):
        return None


def _pids_of(folder: str) -> list[int]:
    """The process's number in each PID namespace, from that of this /proc inwards."""
    numbers = re.search(rb"^NSpid:(.*)", read(f"{folder}/status"), re.MULTILINE)
    return [int(number) for number in numbers[1].split()] if numbers else []


def widest_proc(proc_root: str, host_folder: str) -> str:
    """`make lab` mounts the real host's /proc into each kind node. A restart of the node takes it away again."""
    offered = os.path.join(host_folder, _LAB_PROC)
    return offered if proc_root == "/proc" and os.path.exists(f"{offered}/self") else proc_root


def shows_whole_machine(proc_root: str) -> bool:
    """Kernel threads are listed only in the machine's own PID namespace."""
    return command_of(proc_root, 2) == "kthreadd"


def openers(proc_root: str, nodes: Collection[str], *, cuda_only: bool = False) -> list[int]:
    """The processes that have one of the nodes open."""
    require_list(proc_root)
    pids = (int(name) for name in os.listdir(proc_root) if name.isdecimal() and name != "1")
    opened = ((pid, open_files(f"{proc_root}/{pid}")) for pid in pids)
    return [pid for pid, files in opened if _has_any(files, nodes) and (not cuda_only or _has_any(files, [CUDA_NODE]))]


def open_files(folder: str) -> list[str]:
    files = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for descriptor in os.listdir(f"{folder}/fd"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                # A node can be made again while the old one is open.
                files.append(os.readlink(f"{folder}/fd/{descriptor}").removesuffix(" (deleted)"))
    return files


def _has_any(files: list[str], nodes: Collection[str]) -> bool:
    endings = tuple(nodes)
    return any(file.endswith(endings) for file in files)


def is_running(proc_root: str, pid: int) -> bool:
    folder = f"{proc_root}/{pid}"
    try:
        return living_folder(folder, stat_fields(folder)) is not None
    except OSError:
        return False


def living_folder(folder: str, stat: list[bytes]) -> str | None:
    """Where a process's files can be read. One whose first thread has ended shows as a zombie while others run."""
    if stat[:1] not in ([b"Z"], [b"X"]):
        return folder
    threads = [thread for thread in os.listdir(f"{folder}/task") if thread != os.path.basename(folder)]
    return f"{folder}/task/{threads[0]}" if threads else None


def stat_fields(folder: str) -> list[bytes]:
    """The fields of `stat` from the state on, which is the third in proc(5)."""
    return read(f"{folder}/stat").rpartition(b")")[2].split()


def command_of(proc_root: str, pid: int) -> str:
    try:
        return command_in(f"{proc_root}/{pid}")
    except OSError:
        return "ended"


def command_in(folder: str) -> str:
    """The process's name, made printable: any pod can choose it, and it reaches logs and root's terminal."""
    name = output_text(read(f"{folder}/comm"))
    return "".join(character if character.isprintable() else "?" for character in name)


def read(path: str) -> bytes:
    """Reads a file without a file object, which would double the cost of reading every process."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        parts = []
        while part := os.read(descriptor, 1 << 16):
            parts.append(part)
        return b"".join(parts)
    finally:
        os.close(descriptor)


def wait_until_unused(proc_root: str, node: str, seconds: float, but: Collection[str] = ()) -> None:
    """Waits until only processes named in `but` have the device node open. The others are named, and never ended."""
    end = time.monotonic() + seconds
    while pids := [pid for pid in openers(proc_root, [node]) if command_of(proc_root, pid) not in but]:
        if time.monotonic() > end:
            names = (f"{pid} ({command_of(proc_root, pid)})" for pid in pids)
            raise GpuplugError(f"{node} is kept open by {', '.join(names)}", "stop them, and try again")
        time.sleep(0.25)
