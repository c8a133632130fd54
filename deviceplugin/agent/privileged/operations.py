"""Everything that needs root, done in this process. The helper offers the same over its socket.

A read that fails returns Unknown, and a write raises GpuplugError or OSError.
"""

import os
from collections.abc import Collection

from deviceplugin.agent.privileged.all_processes import AllProcesses
from deviceplugin.agent.privileged.client import HelperClient
from deviceplugin.agent.privileged.hold_files import HoldFiles
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.errors import describe
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra import GPU_NODES
from deviceplugin.gpu.tegra_clients import ClientReader
from deviceplugin.gpu.tegra_nvmap import Clients
from deviceplugin.host import processes
from deviceplugin.host.process_table import Nodes
from deviceplugin.host.view import HostView
from deviceplugin.kubelet import evidence
from deviceplugin.model.evidence import CheckpointView, PodResourcesView, Processes, ProcessQuery, Unknown
from deviceplugin.model.inventory import TEGRA
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths


class LocalOperations:
    """Does the privileged operations in this process, which is the helper or an agent that runs as root."""

    def __init__(self, settings: Settings, paths: Paths, slices: SliceManager) -> None:
        self._settings = settings
        self._paths = paths
        self._slices = slices
        self._files = HoldFiles(paths)
        self._processes = AllProcesses(settings.proc_root)
        self._processes.load(paths.members)
        self._tegra_clients = ClientReader(settings.proc_root)

    def missing_privileges(self) -> str | None:
        """The missing privileges that keep the agent from making any hold, with the remedy."""
        problem = privilege_problem(self._settings)
        return problem and f"{problem}; run it as root, or with a helper"

    def checkpoint(self) -> CheckpointView | Unknown:
        return evidence.checkpoint_view(self._settings.plugin_dir)

    def pod_resources(
        self, instances: Collection[str], *, own_dra: bool
    ) -> tuple[PodResourcesView | Unknown, tuple[str, ...]]:
        """Also returns the sockets of foreign plugins: those not in `instances`, and a DRA driver that is not ours."""
        settings = self._settings
        foreign = evidence.foreign_plugins(settings.plugin_dir, list(instances))
        if not own_dra:
            # A pod has only parts of the kubelet's folder mounted, and the rest under the host's root.
            kubelet_dir = os.path.dirname(os.path.dirname(settings.pod_resources_socket))
            foreign += evidence.dra_drivers([kubelet_dir, HostView(settings).host.local(kubelet_dir)])[:1]
        return evidence.pod_resources_view(settings.pod_resources_socket), foreign

    def processes(self, scan: Scan, query: ProcessQuery) -> Processes:
        found = hidden_processes(self._settings) or self._processes.read(query, device_nodes(scan))
        self._processes.save(self._paths.members)
        return found

    def openers(self, scan: Scan, gpu_id: str) -> tuple[int, ...] | Unknown:
        """The CUDA programs that have the GPU's device node open."""
        gpu = scan.inventory.gpu(gpu_id) if scan.inventory else None
        if gpu is None or (gpu.node is None and gpu.id != TEGRA):
            return Unknown(f"the device node of {gpu_id} is not known")
        try:
            return tuple(processes.openers(self._settings.proc_root, device_nodes(scan)[gpu.id], cuda_only=True))
        except OSError as error:
            return Unknown(f"cannot tell who has {gpu.node or gpu.id} open: {describe(error)}")

    def tegra_clients(self, scan: Scan) -> Clients:
        """The processes that have memory on a Jetson's GPU. Any thread may ask."""
        return self._tegra_clients.read(scan.view)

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


PrivilegedOperations = LocalOperations | HelperClient


class SliceCache:
    """Remembers the limits that this process has applied to each hold's systemd slice."""

    def __init__(self, systemd: SliceManager, privileged: PrivilegedOperations) -> None:
        self.systemd, self._privileged = systemd, privileged
        self._applied: dict[str, Limits] = {}  # After a restart this is empty, so all limits are applied again.

    def existing(self) -> frozenset[str]:
        found = self.systemd.existing()
        self._applied = {key: limits for key, limits in self._applied.items() if key in found}
        return found

    def is_current(self, allocation: Allocation) -> bool:
        return allocation.limits in (None, self._applied.get(allocation.id))

    def apply(self, allocation: Allocation) -> None:
        if allocation.limits and not self.is_current(allocation):
            self._applied.pop(allocation.id, None)  # A failure can leave the slice half changed.
            self._privileged.apply_slice(allocation.id, allocation.limits)
            self._applied[allocation.id] = allocation.limits


def privilege_problem(settings: Settings) -> str | None:
    """Why this process cannot do the privileged operations itself."""
    specs = Paths(settings).specs
    if os.geteuid() == 0:
        return None
    nearest = next(folder for folder in (specs, *specs.parents) if folder.exists())
    if os.access(nearest, os.W_OK) and os.stat(settings.proc_root).st_uid == os.geteuid():
        return None
    return f"the agent must write {specs} and read every process"


def hidden_processes(settings: Settings) -> Unknown | None:
    return None if settings.no_kubernetes else evidence.hidden_processes(settings.pod_resources_socket)


def device_nodes(scan: Scan) -> Nodes:
    """A missing GPU that has lost its minor number has no device node. Any other GPU without one has a Jetson's."""
    gpus = scan.inventory.gpus if scan.inventory else ()
    return {g.id: [g.node] if g.node else GPU_NODES for g in gpus if g.node or g.id == TEGRA or not g.missing}
