"""Everything that needs root, done in this process. The helper offers the same over its socket."""

import os
from collections.abc import Collection
from typing import Protocol

from deviceplugin.agent.privileged.all_processes import AllProcesses
from deviceplugin.agent.privileged.hold_files import HoldFiles
from deviceplugin.agent.privileged.members import load_members, save_members
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.errors import describe
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra import GPU_NODES
from deviceplugin.host import processes
from deviceplugin.host.view import HostView
from deviceplugin.kubelet import evidence
from deviceplugin.model.evidence import CheckpointView, PodResourcesView, Processes, ProcessQuery, Unknown
from deviceplugin.model.inventory import TEGRA
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths


class PrivilegedOperations(Protocol):
    """Reads answer Unknown where they fail. Writes raise GpuplugError or OSError."""

    def lacking(self) -> str | None:
        """Why holds cannot be made at all."""

    def checkpoint(self) -> CheckpointView | Unknown: ...

    def pod_resources(
        self, instances: Collection[str], *, own_dra: bool
    ) -> tuple[PodResourcesView | Unknown, tuple[str, ...]]:
        """Also the sockets of GPU plugins other than `instances`, and of a DRA driver unless it is our own."""

    def processes(self, scan: Scan, query: ProcessQuery) -> Processes: ...

    def openers(self, scan: Scan, gpu_id: str) -> tuple[int, ...] | Unknown:
        """The CUDA programs that have the GPU's node open."""

    def has_files(self, allocation: Allocation, scan: Scan) -> bool: ...

    def write_files(self, allocation: Allocation, scan: Scan) -> None: ...

    def remove_files(self, allocation_id: str) -> None: ...

    def apply_slice(self, allocation_id: str, limits: Limits) -> None: ...

    def remove_slice(self, allocation_id: str) -> bool: ...


class LocalOperations:
    def __init__(self, settings: Settings, paths: Paths, slices: SliceManager) -> None:
        self._settings, self._paths = settings, paths
        self._files, self._slices = HoldFiles(paths), slices
        self._processes = AllProcesses(settings.proc_root)
        self._processes.recall(load_members(paths.members))

    def lacking(self) -> str | None:
        if os.geteuid() == 0:
            return None
        specs = next(folder for folder in (self._paths.specs, *self._paths.specs.parents) if folder.exists())
        if os.access(specs, os.W_OK) and os.stat(self._settings.proc_root).st_uid == os.geteuid():
            return None
        return f"the agent must write {self._paths.specs} and read every process; run it as root, or with a helper"

    def checkpoint(self) -> CheckpointView | Unknown:
        return evidence.checkpoint_view(self._settings.plugin_dir)

    def pod_resources(
        self, instances: Collection[str], *, own_dra: bool
    ) -> tuple[PodResourcesView | Unknown, tuple[str, ...]]:
        settings = self._settings
        others = evidence.foreign_plugins(settings.plugin_dir, list(instances))
        if not own_dra:
            # A pod has only parts of the kubelet's folder mounted, and the rest under the host's root.
            kubelet_dir = os.path.dirname(os.path.dirname(settings.pod_resources_socket))
            others += evidence.dra_drivers([kubelet_dir, HostView(settings).host.local(kubelet_dir)])[:1]
        return evidence.pod_resources_view(settings.pod_resources_socket), others

    def processes(self, scan: Scan, query: ProcessQuery) -> Processes:
        settings = self._settings
        hidden = None if settings.no_kubernetes else evidence.hidden_processes(settings.pod_resources_socket)
        gpus = scan.inventory.gpus if scan.inventory else ()
        # A missing GPU that has lost its minor has no node. Any other without one has a Jetson's.
        nodes = {g.id: [g.node] if g.node else GPU_NODES for g in gpus if g.node or g.id == TEGRA or not g.missing}
        found = hidden or self._processes.read(query, nodes)
        save_members(self._paths.members, self._processes.members())
        return found

    def openers(self, scan: Scan, gpu_id: str) -> tuple[int, ...] | Unknown:
        gpu = scan.inventory.gpu(gpu_id) if scan.inventory else None
        if gpu is None or gpu.node is None:
            return Unknown(f"the device node of {gpu_id} is not known")
        try:
            return tuple(processes.openers(self._settings.proc_root, [gpu.node], cuda_only=True))
        except OSError as error:
            return Unknown(f"cannot tell who has {gpu.node} open: {describe(error)}")

    def has_files(self, allocation: Allocation, scan: Scan) -> bool:
        return self._files.is_current(allocation, scan)

    def write_files(self, allocation: Allocation, scan: Scan) -> None:
        self._files.write(allocation, scan)

    def remove_files(self, allocation_id: str) -> None:
        self._files.remove(allocation_id)

    def withdraw_spec(self, allocation_id: str) -> None:
        self._files.withdraw(allocation_id)

    def apply_slice(self, allocation_id: str, limits: Limits) -> None:
        self._slices.apply(allocation_id, limits)

    def remove_slice(self, allocation_id: str) -> bool:
        return self._slices.remove(allocation_id)
