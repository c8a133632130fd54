"""Whether a process may still be on a prepared claim's devices."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from deviceplugin.errors import describe
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.processes import is_running, pod_uids, require_list
from deviceplugin.host.view import host_root
from deviceplugin.kubelet.channel import listener_pid
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import PreparedClaim
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.settings.table import Settings

_MAX_LISTINGS = 5
_UNKNOWN = "whether its pods have ended is unknown"


class PodProcesses:
    """Finds a process of a claim's pods. While that one lives, asking again costs no search."""

    def __init__(self, settings: Settings) -> None:
        # Without hostPID, only the host's own /proc shows the pods.
        self._proc_roots = tuple(dict.fromkeys([settings.proc_root, os.path.join(host_root(settings), "proc")]))
        self._kubelet_socket = settings.kubelet_socket
        self._found: dict[str, tuple[str, int]] = {}  # by claim UID, a folder and a PID

    def in_use(self, record: PreparedClaim) -> str | None:
        """Why one of the claim's pods may still run."""
        try:
            found = self._found.pop(record.uid, None)
            if found is None or not _belongs_to(*found, record.pods):
                if not (folders := [folder for folder in self._proc_roots if self._shows_pods(folder)]):
                    problem = f"the host's processes are not listed in {' or '.join(self._proc_roots)}"
                    return f"{_UNKNOWN}: {problem}; give this pod hostPID: true, or check --proc-root"
                found = _search(folders, record.pods)
        except OSError as error:
            return f"{_UNKNOWN}: cannot read {describe(error)}"
        if found is None:
            return None
        self._found[record.uid] = found
        return f"process {found[1]} of one of its pods still runs"

    def _shows_pods(self, folder: str) -> bool:
        """False for an empty folder, and for one that lists only the processes of our own container."""
        try:
            require_list(folder)
        except OSError:
            return False
        if not _is_our_namespace(folder):
            return True
        kubelet = listener_pid(self._kubelet_socket) if self._kubelet_socket else None
        if kubelet is not None:
            return kubelet != 0  # if the kubelet is outside our PID namespace, so are its pods
        # The kubelet is down. The first process of a container shares our cgroup, and a node's init does not.
        return Path(folder, "1/cgroup").read_bytes() != Path(folder, "self/cgroup").read_bytes()


def _is_our_namespace(proc: str) -> bool:
    link = Path(proc, "self")
    return link.is_symlink() and os.readlink(link) == str(os.getpid())


def _search(folders: Collection[str], pods: Collection[str]) -> tuple[str, int] | None:
    for folder in folders:
        checked: set[int] = set()
        # Listed again, since a child may have been forked by a process that ended before we read it.
        for _ in range(_MAX_LISTINGS):
            new = {int(name) for name in os.listdir(folder) if name.isdecimal()} - checked
            if not new:
                break
            for pid in sorted(new):
                if _belongs_to(folder, pid, pods):
                    return folder, pid
            checked |= new
    return None


def _belongs_to(proc: str, pid: int, pods: Collection[str]) -> bool:
    try:
        with open(f"{proc}/{pid}/cgroup", "rb", buffering=0) as file:
            cgroups = [file.read()]
        # On cgroup v1, a process whose first thread has ended shows the root, and only its other threads the pod.
        if b":pids:/\n" in cgroups[0]:
            for thread in os.listdir(f"{proc}/{pid}/task"):
                with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                    cgroups.append(Path(f"{proc}/{pid}/task/{thread}/cgroup").read_bytes())
    except (FileNotFoundError, ProcessLookupError):
        return False
    return any(uid in pods for cgroup in cgroups for uid in pod_uids(cgroup)) and is_running(proc, pid)


def is_used(record: PreparedClaim, scan: Scan, nvml: Nvml) -> bool:
    """Whether the claim's pods run, or any GPU process computes on its devices. Unknown counts as used."""
    if PodProcesses(scan.settings).in_use(record):
        return True
    # Others rightly work on a shared device, and the MPS server is the claim's own.
    alone = (d for d in record.owned if not (d.share or d.config.mps or d.pci or d.gpu in (TEGRA, WSL)))
    try:
        return any(
            process.compute and Atom(device.gpu, process.gi, process.ci).overlaps(atom(device.atom))
            for device in alone
            for process in nvml.processes(device.gpu)
        )
    except NvmlError:
        return True
