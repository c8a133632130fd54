"""Whether a process may still be on a prepared claim's devices."""

import os
import threading
from collections.abc import Collection
from pathlib import Path

from deviceplugin.errors import describe
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.host.process_table import ProcessTable
from deviceplugin.host.processes import require_list
from deviceplugin.host.view import host_root
from deviceplugin.kubelet.channel import listener_pid
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import PreparedClaim
from deviceplugin.model.evidence import ProcessQuery, Unknown
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.settings.table import Settings

_UNKNOWN = "whether its pods have ended is unknown"


class PodProcesses:
    """Finds a process of a claim's pods, for any thread. Only the first search reads every process of the host."""

    def __init__(self, settings: Settings) -> None:
        # Without hostPID, only the host's own /proc shows the pods.
        folders = settings.proc_root, os.path.join(host_root(settings), "proc")
        self._tables = {folder: ProcessTable(folder, with_marks=False) for folder in folders}
        self._kubelet_socket = settings.kubelet_socket
        self._lock = threading.Lock()

    def in_use(self, record: PreparedClaim) -> str | None:
        """Why one of the claim's pods may still run."""
        try:
            tables = [table for folder, table in self._tables.items() if self._shows_pods(folder)]
        except OSError as error:
            return f"{_UNKNOWN}: cannot read {describe(error)}"
        if not tables:
            problem = f"the host's processes are not listed in {' or '.join(self._tables)}"
            return f"{_UNKNOWN}: {problem}; give this pod hostPID: true, or check --proc-root"
        with self._lock:
            for table in tables:
                pids = _pids_of(record.pods, table, again=frozenset())
                if isinstance(pids, frozenset) and pids:  # one that the table remembers may have become a zombie
                    pids = _pids_of(record.pods, table, again=pids)
                if isinstance(pids, Unknown):
                    return f"{_UNKNOWN}: {pids.why}"
                if pids:
                    return f"process {min(pids)} of one of its pods still runs"
        return None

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


def _pids_of(pods: Collection[str], table: ProcessTable, *, again: frozenset[int]) -> frozenset[int] | Unknown:
    found = table.read(ProcessQuery(again, pods=True), {})
    return found if isinstance(found, Unknown) else frozenset(one.pid for one in found if one.pod_uid in pods)


def is_used(record: PreparedClaim, processes: PodProcesses, nvml: Nvml) -> bool:
    """Whether the claim's pods run, or any GPU process computes on its devices. Unknown counts as used."""
    if processes.in_use(record):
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
