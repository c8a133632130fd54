"""Making and undoing what a claim changes on the node. Each step can be repeated, from any state a kill leaves."""

import contextlib
import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from functools import partial

from msgspec.structs import replace

from deviceplugin.dra.policy.devices import is_made_by
from deviceplugin.dra.policy.preparation import mps_daemons
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import iommu_group, mig, vfio
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.pci import NVIDIA, driver_of
from deviceplugin.gpu.polling import HUNG_SECONDS
from deviceplugin.gpu.programs import run_program
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.host.backoff import wait_until
from deviceplugin.host.processes import wait_until_unused
from deviceplugin.host.view import HostView
from deviceplugin.maintenance import persistence
from deviceplugin.model.atoms import Atom
from deviceplugin.model.attributes import Placement
from deviceplugin.model.claims import (
    Change,
    ComputeMode,
    MigMode,
    MigPartition,
    MpsDaemon,
    PreparedClaim,
    PreparedDevice,
    TimeSlice,
    VfioBinding,
)
from deviceplugin.model.inventory import Gpu
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_daemon import EXCLUSIVE_PROCESS, Daemon, prepare_shared_memory

log = logging.getLogger(__name__)

Store = Callable[[Change], None]  # puts a change in the checkpoint, in place of an earlier one of its type and target

# With the wait for another claim, these stay below the kubelet's 45 s.
_CLOSE_SECONDS = 12
_OTHERS_SECONDS = 3
_MPS_SECONDS = 5

# A scan waits until a silent GPU counts as hung. If that outlasts the kubelet's call, the kubelet asks again.
_SCAN_SECONDS = HUNG_SECONDS + 10
_DEFAULT_MODE = 0


def same_change(one: Change, other: Change) -> bool:
    return (type(one), one.target) == (type(other), other.target)


class Hardware:
    """Changes MIG, sharing and VFIO, and stores each change before it makes it. Call under the preparer's lock."""

    def __init__(self, settings: Settings, nvml: Nvml, scanner: Scanner) -> None:
        self._settings, self._nvml, self._scanner = settings, nvml, scanner
        self._limited: set[MpsDaemon] = set()  # the daemons whose limits have been read back

    def make(
        self,
        device: PreparedDevice,
        scan: Scan,
        theirs: Collection[Change],
        store: Store,
        claimed: Collection[str] = (),
    ) -> PreparedDevice:
        """Brings a device into being. `theirs` are the changes of the other claims.

        `claimed` has the PCI addresses of all the claim's VFIO devices, which may share an IOMMU group.
        """
        if device.pci:
            self._pass_through(_gpu(device, scan), device.pci, scan.view, store, claimed)
        elif device.placement:
            if MigMode(device.gpu) in theirs or not _gpu(device, scan).mig_enabled:
                store(MigMode(device.gpu))
                self._retry_if_in_use(scan.view, partial(mig.set_mode, self._nvml, device.gpu, True))
            return self._partition(device, device.placement, store)
        return device

    def share(self, record: PreparedClaim, scan: Scan, theirs: Collection[Change], store: Store) -> None:
        daemons = list(mps_daemons(record, self._settings.mps_root))
        for device in record.owned:
            if device.type == "gpu" and device.config.mps:
                self._set_mode(device.gpu, EXCLUSIVE_PROCESS, theirs, store)
            elif device.type == "gpu" and device.config.time_slice is not None:  # a config never has both
                self._set_mode(device.gpu, _DEFAULT_MODE, theirs, store)
                store(TimeSlice(device.gpu))
                self._set_time_slice(scan.view, device.gpu, device.config.time_slice)
        for daemon in daemons:
            store(daemon)
            self.keep_running(daemon, scan.view)

    def keep_running(self, wanted: MpsDaemon, view: HostView) -> None:
        daemon = self._daemon(wanted, view)
        if daemon.is_running():
            if wanted not in self._limited:  # an earlier process may have ended before it had set them
                daemon.apply(wanted.commands)
                self._limited.add(wanted)
            return
        log.info("starting the MPS daemon in %s", wanted.target)
        self._limited.discard(wanted)
        if problem := prepare_shared_memory(self._settings.mps_root):
            log.warning("%s", problem)
        daemon.start(multi_user=wanted.multi_user)
        if not wait_until(daemon.is_running, _MPS_SECONDS):
            raise GpuplugError("the MPS daemon does not answer", f"read {wanted.target}/log")
        try:
            daemon.apply(wanted.commands)
        except GpuplugError:
            daemon.stop()  # or it would serve clients without their limits
            raise
        self._limited.add(wanted)

    def undo(self, change: Change, view: HostView) -> None:
        match change:
            case MpsDaemon():
                self._daemon(change, view).stop()
                self._limited.discard(change)
                shutil.rmtree(change.target, ignore_errors=True)
            case TimeSlice(gpu_id):
                self._set_time_slice(view, gpu_id, 0)
            case ComputeMode(gpu_id, earlier):
                self._nvml.set_compute_mode(gpu_id, earlier)
            case MigPartition(_, gpu_id):
                for partition in mig.partitions(self._nvml, gpu_id):
                    if is_made_by(partition, change):
                        self._retry_if_in_use(view, partial(mig.destroy, self._nvml, gpu_id, partition.gi))
                self.rescan()
            case MigMode(gpu_id):
                if not mig.partitions(self._nvml, gpu_id):  # else somebody has made one by hand since
                    self._retry_if_in_use(view, partial(mig.set_mode, self._nvml, gpu_id, False))
                self.rescan()
            case VfioBinding(pci, persistent, functions):
                self._take_back(pci, persistent, view)
                for function in functions:  # They come after the GPU, whose driver powers the card.
                    vfio.restore_function(view, function)

    def unplug(self, pci: str, node: str | None, view: HostView) -> None:
        """Takes a GPU from its kernel driver, after which nothing can open it."""
        with self._unused(pci, node, view):
            vfio.unbind(view, pci)

    def rescan(self) -> Scan:
        """Call before a change leaves the checkpoint, or the last scan would show its result as somebody else's."""
        return self._scanner.fresh(_SCAN_SECONDS)

    def _retry_if_in_use(self, view: HostView, change: Callable[[], None]) -> None:
        """The kernel refuses a MIG change while another client has the instance open, as our own scanners do."""
        try:
            change()
        except NvmlError as error:
            if not error.in_use:
                raise
            with self._nvml_closed(), contextlib.closing(self._nvml):
                self._nvml.read(view, wait_for_slow=True)
                change()
            self.rescan()  # opens NVML again for the next step

    def _partition(self, device: PreparedDevice, placement: Placement, store: Store) -> PreparedDevice:
        if any(not placement.slices.isdisjoint(p.placement.slices) for p in mig.partitions(self._nvml, device.gpu)):
            raise GpuplugError(f"a MIG instance is in the way of {device.name}", "`nvidia-smi mig -lgi` lists them")
        change = MigPartition(f"{device.gpu}@{placement.start}", device.gpu, placement)
        store(change)
        gi = mig.create_gpu_instance(self._nvml, device.gpu, placement)
        store(change := replace(change, gi=gi))
        mig.create_compute_instance(self._nvml, device.gpu, gi)
        scan = self.rescan()
        if instance := next((one for one in _gpu(device, scan).instances if one.gi == gi), None):
            store(replace(change, uuid=instance.uuid))
            if self._settings.create_device_nodes:
                mig.ensure_nodes(scan.view, instance)
            return replace(device, atom=str(Atom(device.gpu, gi, instance.ci)), uuid=instance.uuid)
        raise GpuplugError(f"the driver does not show the instance that it made for {device.name}")

    def _set_mode(self, gpu_id: str, mode: int, theirs: Collection[Change], store: Store) -> None:
        current = self._nvml.compute_mode(gpu_id)
        shared = next((c for c in theirs if isinstance(c, ComputeMode) and c.target == gpu_id), None)
        if current is not None and (shared or current != mode):
            store(shared or ComputeMode(gpu_id, current))
            self._nvml.set_compute_mode(gpu_id, mode)

    def _set_time_slice(self, view: HostView, gpu_id: str, level: int) -> None:
        command = ["nvidia-smi", "compute-policy", "-i", gpu_id, "--set-timeslice", str(level)]
        run_program(view, self._settings.run_dir, command, {})

    def _daemon(self, change: MpsDaemon, view: HostView) -> Daemon:
        return Daemon(view, self._settings.run_dir, change.target, *change.devices)

    def _pass_through(self, gpu: Gpu, pci: str, view: HostView, store: Store, claimed: Collection[str]) -> None:
        vfio.check(view, gpu)
        functions = iommu_group.functions_to_take(view, pci, claimed)
        store(VfioBinding(pci, functions=functions))
        with self._unused(pci, gpu.node, view):
            for function in functions:
                iommu_group.require_unused(view, self._settings.proc_root, function)
            for function in functions:
                vfio.bind_function(view, function)
            vfio.bind(view, pci)

    @contextlib.contextmanager
    def _unused(self, pci: str, node: str | None, view: HostView) -> Iterator[None]:
        with self._nvml_closed(), persistence.paused(self._settings, view, [pci]):
            if node:
                wait_until_unused(self._settings.proc_root, node, _OTHERS_SECONDS)
            yield

    def _take_back(self, pci: str, persistent: bool, view: HostView) -> None:
        if persistent:
            persistence.remember(self._settings, view, pci)
        with contextlib.ExitStack() as stack:
            if driver_of(view, pci) != NVIDIA:
                # Closing NVML only makes each process find the GPU again, so a failure must not stop the undo.
                with contextlib.suppress(GpuplugError):
                    stack.enter_context(self._nvml_closed())
            vfio.restore(view, pci)
        for problem in persistence.restore(self._settings, view):  # The agent tries again.
            log.warning("%s", problem)
        self.rescan()

    def _nvml_closed(self) -> contextlib.AbstractContextManager[int]:
        return NvmlGate(self._settings.run_dir).closed_everywhere(_CLOSE_SECONDS)


def _gpu(device: PreparedDevice, scan: Scan) -> Gpu:
    if scan.inventory and (found := scan.inventory.gpu(device.gpu)):
        return found
    raise GpuplugError(scan.problem or f"the driver does not show {device.gpu}")
