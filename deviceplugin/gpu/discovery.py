"""Finding a node's GPUs, through NVML, on a Jetson or under WSL, as one Inventory.

A GPU that the driver stops showing must not just vanish: pods may still hold it, the ledger names it, and nobody would
learn of the fault. So a scan merges what the driver shows now with what was there before, in three steps.

1. `_find` asks the driver.
2. `_absent` takes each earlier GPU that does not answer now. It is *passed through* if it is bound to VFIO, and
   otherwise *missing*, with a fault. After a restart, the earlier GPUs are those of the file in `known.py`.
3. `_dropped` picks the absent GPUs that are gone for good: another GPU has replaced them, or somebody has cleared
   them. The others stay listed, but lose any device number that may now belong to another GPU (`missing.py`).

A scan raises NoGpuError only if it has no GPU to list, not even a missing one.
"""

import math
import time
from collections.abc import Collection, Sequence, Set
from typing import Literal

from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import pci, tegra
from deviceplugin.gpu.errors import START_FAILURES, NvmlError
from deviceplugin.gpu.known import KnownFile
from deviceplugin.gpu.missing import driver_bindings, replaced, without_stale_numbers
from deviceplugin.gpu.nvml import Loader, Nvml, Reading
from deviceplugin.gpu.toolkit import find_toolkit
from deviceplugin.host.layouts import DRIVER_ROOTS
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import CLASS_NODES, CONTROL_NODES, TEGRA, WSL, Gpu, Inventory, Links, Platform
from deviceplugin.model.known import KnownGpus
from deviceplugin.settings.table import Settings

Cause = Literal["absent", "mismatch", "forbidden", "broken"]

_CAUSES: dict[int | None, Cause] = {12: "absent", 18: "mismatch", 4: "forbidden", 17: "forbidden"}
DXCORE = "/usr/lib/wsl/lib/libdxcore.so"
_RETURN_SECONDS = 15  # on its way back from VFIO, a GPU has neither driver for a moment
_NO_ANSWER = "the driver no longer answers for it"
_NOTHING_READ = Reading((), {}, None, None)


class NoGpuError(GpuplugError):
    """No GPU was found. The message says what was looked for, where, and what to do."""

    def __init__(
        self, problem: str, cause: Cause, remedy: str = "", *, on_bus: bool = False, hung: bool = False
    ) -> None:
        super().__init__(problem, remedy)
        self.cause = cause
        self.on_bus = on_bus  # the PCI bus has a GPU, so the node is no ordinary one without GPUs
        self.hung = hung
        self.errors: dict[str, NvmlError] = {}  # by index, of the GPUs that the driver counts


class Discovery:
    """Scans for GPUs, and remembers them, so that one that is lost or passed through stays in the inventory."""

    def __init__(self, loader: Loader) -> None:
        self.nvml = Nvml(loader)
        self.start_failure: NoGpuError | None = None  # why NVML has never started in this process
        self._driver_has_worked = False  # in any scan so far
        self._driver_started = False  # in this scan, even if it shows no GPU
        self._file: KnownFile | None = None
        self._last: Inventory | None = None
        self._bindings: dict[str, str] | None = None  # at the last scan
        self._identified: Platform | None = None  # as shown by the last GPUs that NVML named
        self._passed_through_until: dict[str, float] = {}  # by GPU, on the monotonic clock
        self._removals: frozenset[str] = frozenset()
        self._removals_since_last_scan: frozenset[str] = frozenset()

    def expect_removal(self, gpu_ids: Collection[str]) -> None:
        """Names the GPUs that a fabric is about to detach. Once they are missing they are forgotten, not lost."""
        self._removals = frozenset(gpu_ids)
        self._removals_since_last_scan |= self._removals

    def remember_in(self, file: KnownFile) -> None:
        """Keeps the known GPUs across restarts. A command that scans once reports only what the driver shows."""
        self._file = file

    def scan(self, view: HostView, settings: Settings) -> Inventory:
        removals, self._removals_since_last_scan = self._removals_since_last_scan, self._removals
        failure, errors = None, dict[str, NvmlError]()
        try:
            found, errors = self._find(view, settings)
        except NoGpuError as error:
            found, failure, errors = None, error, error.errors
        self.start_failure = None if self._driver_started or self._driver_has_worked else failure
        self._driver_has_worked |= found is not None
        bindings = driver_bindings(view)
        known, forgotten = self._file.load() if self._file else (KnownGpus(1), frozenset[str]())
        if self._bindings is None:
            self._last, self._bindings = _recall(known, view, bindings), bindings

        last = self._last if self._last and (found is None or found.platform == self._last.platform) else None
        before = [gpu for gpu in last.gpus if gpu.id not in removals] if last else []
        present = found.gpus if found else ()
        absent = self._absent(view, before, found, errors, failure)
        dropped = _dropped(view, before, present, absent, forgotten, fabric={*known.fabric, *removals})
        gpus = {gpu.id: gpu for gpu in present}
        for gpu in absent:
            if gpu.id not in dropped:
                others = [other for other in present if other.id != gpu.id]
                gpus[gpu.id] = without_stale_numbers(gpu, others, self._bindings, bindings)

        listed = tuple(sorted(gpus.values(), key=lambda gpu: (len(gpu.index), gpu.index)))
        inventory = replace(found or last or Inventory(platform=known.platform, gpus=()), gpus=listed)
        if found and last:
            inventory = replace(inventory, links=(*found.links, *_links_of_absent(last, found, gpus.keys())))
        if failure:
            inventory = replace(inventory, warnings=(str(failure),) if any(gpu.fault for gpu in listed) else ())
        self._last = inventory if listed else None
        self._bindings = bindings
        if self._file:
            self._file.store(inventory, bindings, dropped, removals)
        if failure and not listed:
            raise failure
        return inventory

    def _find(self, view: HostView, settings: Settings) -> tuple[Inventory, dict[str, NvmlError]]:
        """What the driver shows now, and by index why it does not show the other GPUs."""
        platform: Platform = "nvml"
        reading, failure = _NOTHING_READ, NvmlError("NVML lists no GPU")
        if settings.discovery_strategy != "tegra" and view.driver.is_file(DXCORE) and view.dev.resolve("/dev/dxg"):
            platform = "wsl"
            found: tuple[Gpu, ...] = (Gpu(id=WSL, index=WSL, name="WSL2 GPUs"),)
        else:
            try:
                reading = self.nvml.read(view)
            except NvmlError as error:
                failure = error
            found = reading.gpus
            if _is_jetson(view, settings, reading, self._identified):
                platform, found = "tegra", tegra.jetson_gpus(view, reading.gpus)
            if reading.gpus and settings.discovery_strategy == "auto":
                self._identified = platform
        unreadable = tuple(f"GPU {index} cannot be read: {why}" for index, why in reading.unreadable.items())
        hung = {index for index, error in reading.unreadable.items() if error.hung}
        if not found and hung:
            failure = reading.unreadable[min(hung)]
        self._driver_started = reading is not _NOTHING_READ
        if not found:
            no_gpu = _no_gpu(view, settings, platform, failure, unreadable)
            no_gpu.errors = reading.unreadable
            raise no_gpu
        inventory = Inventory(
            platform=platform,
            gpus=found,
            driver_version=reading.driver_version,
            cuda_version=reading.cuda_version,
            control_nodes=tuple(filter(view.dev.resolve, CONTROL_NODES)),
            classes=frozenset(name for name, patterns in CLASS_NODES.items() if _has_node(view, patterns)),
            toolkit=find_toolkit(view, settings),
            warnings=unreadable,
            links=reading.links,
            machine=view.kernel_text(settings.machine_type_file),
            boot_id=view.boot_id(),
            dev_root=view.dev.on_host,
        )
        return inventory, reading.unreadable

    def _absent(
        self,
        view: HostView,
        before: list[Gpu],
        found: Inventory | None,
        errors: dict[str, NvmlError],
        failure: NoGpuError | None,
    ) -> list[Gpu]:
        """Those of the earlier GPUs that do not answer now, each with its fault."""
        absent = []
        hung = {index for index, error in errors.items() if error.hung}
        for gpu in before:
            now = found.gpu(gpu.id) if found else None
            if failure:
                why = "the GPU's device nodes are gone" if gpu.id == TEGRA else "the driver does not answer"
                absent.append(self._missing(view, gpu, why, timed_out=failure.hung))
            elif now is None:
                absent.append(self._missing(view, gpu, _NO_ANSWER, timed_out=gpu.index in hung))
            elif gpu.uuid and not now.uuid and not gpu.remembered:
                # A Jetson's GPU is found by its node even when NVML, which knew it, has lost it.
                absent.append(replace(gpu, fault=_NO_ANSWER, timed_out=gpu.index in hung, missing=False))
            else:
                self._passed_through_until.pop(gpu.id, None)
        wedged = {index for index, error in errors.items() if error.reset_required}
        lost = {index for index, error in errors.items() if error.lost}
        return [
            replace(gpu, reset_required=gpu.missing and gpu.index in wedged, lost=gpu.missing and gpu.index in lost)
            for gpu in absent
        ]

    def _missing(self, view: HostView, gpu: Gpu, why: str, *, timed_out: bool) -> Gpu:
        now = time.monotonic()
        if gpu.pci and pci.is_vfio(pci.driver_of(view, gpu.pci)):
            self._passed_through_until[gpu.id] = math.inf
        elif gpu.id in self._passed_through_until:
            self._passed_through_until[gpu.id] = min(self._passed_through_until[gpu.id], now + _RETURN_SECONDS)
        passed_through = now < self._passed_through_until.get(gpu.id, now)
        fault = None if passed_through else why
        return replace(gpu, fault=fault, passed_through=passed_through, timed_out=timed_out, missing=not passed_through)


def _dropped(
    view: HostView, before: list[Gpu], present: Sequence[Gpu], absent: list[Gpu], forgotten: Set[str], fabric: Set[str]
) -> set[str]:
    """The absent GPUs that are no longer listed. A fabric's GPU neither replaces one nor is replaced."""
    if not absent:
        return set()
    earlier, now = ([gpu for gpu in gpus if gpu.id not in fabric] for gpus in (before, present))
    cleared = {gpu.id for gpu in absent if gpu.missing and gpu.id in forgotten}
    # A GPU that was on VFIO before this process started was put there on purpose.
    passed_through = {gpu.id for gpu in absent if gpu.remembered and gpu.passed_through}
    return replaced(earlier, now, pci.gpus_on_bus(view)) | cleared | passed_through


def _links_of_absent(last: Inventory, found: Inventory, listed: Collection[str]) -> Links:
    """A GPU that does not answer still has its NVLinks, which decide what is reset with it."""
    absent = {gpu_id for gpu_id in listed if found.gpu(gpu_id) is None}
    if not absent:
        return ()
    known = {link[:2] for link in found.links}
    of_absent = (link for link in last.links if absent.intersection(link[:2]) and link[:2] not in known)
    return tuple(link for link in of_absent if link[0] in listed and link[1] in listed)


def _has_node(view: HostView, patterns: Sequence[str]) -> bool:
    return any(view.dev.is_node(path) for pattern in patterns for path in view.dev.glob(pattern))


def _recall(known: KnownGpus, view: HostView, bindings: dict[str, str]) -> Inventory | None:
    gpus = tuple(gpu.recalled(bindings.get(gpu.pci or "")) for gpu in known.gpus)
    return Inventory(platform=known.platform, gpus=gpus, boot_id=view.boot_id()) if gpus else None


def _is_jetson(view: HostView, settings: Settings, reading: Reading, identified: Platform | None) -> bool:
    if settings.discovery_strategy != "auto":
        return settings.discovery_strategy == "tegra"
    if any(map(tegra.is_integrated, reading.gpus)):
        return True
    if identified:  # a failing GPU does not turn a server into a Jetson, or the reverse
        return identified == "tegra"
    # A server can carry a stray folder of lists; its /dev/nvidia0 does not make it a Jetson.
    only_discrete = reading.gpus and not any(map(view.dev.resolve, tegra.GPU_NODES[:-1]))
    return not only_discrete and tegra.has_jetson_files(view, settings.csv_dir)


def _no_gpu(
    view: HostView, settings: Settings, platform: Platform, failure: NvmlError, unreadable: tuple[str, ...]
) -> NoGpuError:
    if platform == "nvml" and failure.hung:
        problem, remedy = f"no GPU found: {failure}. The driver hangs", "look for NVRM lines in `dmesg`"
    elif platform == "nvml" and failure.code in START_FAILURES:
        problem, remedy = f"no GPU found: {failure.problem}", failure.remedy
    else:
        problem, remedy = _explain(view, settings, platform, "; ".join(unreadable) or str(failure)), ""
    notes = ""
    on_bus = [address for address in pci.gpus_on_bus(view) if not pci.is_vfio(pci.driver_of(view, address))]
    if on_bus:
        notes += f"\n  This node has an NVIDIA GPU on its PCI bus ({', '.join(on_bus)}), and no usable driver for it."
    cause = _CAUSES.get(failure.code, "broken") if platform == "nvml" else "broken"
    if denied := view.denied():  # the driver may be there, so this is no ordinary node without one
        notes += f"\n  {denied}"
        cause = "broken" if cause == "absent" else cause
    if notes:  # they follow the remedy in the message, so it cannot be kept apart
        problem, remedy = f"{GpuplugError(problem, remedy)}{notes}", ""
    return NoGpuError(problem, cause, remedy, on_bus=bool(on_bus), hung=failure.hung)


def _explain(view: HostView, settings: Settings, platform: Platform, nvml_failure: str) -> str:
    if platform == "tegra":
        tried = [f"Jetson: none of {', '.join(tegra.GPU_NODES)} exists under {view.dev.folder}"]
    else:
        tried = [f"NVML: {nvml_failure}"]
        if settings.discovery_strategy == "auto":
            tried.append(f"Jetson: no {tegra.RELEASE_FILE} or {settings.csv_dir}/*.csv under {view.driver.folder}")
    if not settings.driver_root:
        tried.append(f"Driver roots that were tried: {', '.join(DRIVER_ROOTS)}")
    remedy = (
        f"Install NVIDIA's driver, or set NVIDIA_DRIVER_ROOT to where it is. In a pod, mount the host's "
        f"{view.driver.on_host} at {settings.container_driver_root}. For a driver that only NVIDIA's runtime finds, "
        "set the chart's runtimeClassName. Without a GPU, try --simulate a100."
    )
    return "\n  ".join(["no GPU found.", *tried, remedy])
