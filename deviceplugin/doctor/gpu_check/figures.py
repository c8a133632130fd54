"""Compares our figures with those of `nvidia-smi -q -x`.

Figures move. So nvidia-smi runs between two readings of ours, and its figure has to lie between them, give or take a
tolerance. One that does not is tried again, since a busy GPU can jump and return, while a wrong figure stays wrong.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from xml.etree.ElementTree import Element

from msgspec import Struct

from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.stats import GpuSample

_ATTEMPTS = 3
_MIB = 1 << 20


class Figure(Struct, frozen=True):
    """One of `Figures`, and where nvidia-smi has it."""

    field: str
    title: str
    unit: str
    paths: tuple[str, ...]  # below <gpu>; drivers differ, and the first that has a number counts
    tolerance: float = 0


_MEMORY_USED = Figure("memory_used_bytes", "memory used", "MiB", ("fb_memory_usage/used",), 64)
_POWER_PATHS = ("average_power_draw", "power_draw", "instant_power_draw")
FIGURES = (
    Figure("utilization", "utilization", "%", ("utilization/gpu_util",), 15),
    Figure("memory_utilization", "memory utilization", "%", ("utilization/memory_util",), 15),
    Figure("encoder_utilization", "encoder", "%", ("utilization/encoder_util",), 15),
    Figure("decoder_utilization", "decoder", "%", ("utilization/decoder_util",), 15),
    _MEMORY_USED,
    Figure("memory_free_bytes", "memory free", "MiB", ("fb_memory_usage/free",), 64),
    Figure("memory_reserved_bytes", "memory reserved", "MiB", ("fb_memory_usage/reserved",), 1),
    Figure("temperature_celsius", "temperature", "C", ("temperature/gpu_temp",), 3),
    Figure("memory_temperature_celsius", "memory temperature", "C", ("temperature/memory_temp",), 3),
    Figure("slowdown_temperature_celsius", "slowdown temperature", "C", ("temperature/gpu_temp_slow_threshold",)),
    Figure(
        "power_watts",
        "power",
        "W",
        (*(f"gpu_power_readings/{tag}" for tag in _POWER_PATHS), "power_readings/power_draw"),
        25,
    ),
    Figure(
        "power_limit_watts",
        "power limit",
        "W",
        ("gpu_power_readings/current_power_limit", "power_readings/enforced_power_limit"),
        0.01,
    ),
    Figure("sm_clock_mhz", "SM clock", "MHz", ("clocks/sm_clock",), 150),
    Figure("memory_clock_mhz", "memory clock", "MHz", ("clocks/mem_clock",), 150),
    Figure("pcie_replays", "PCIe replays", "", ("pci/replay_counter",)),
    Figure("correctable_remapped_rows", "rows remapped, correctable", "", ("remapped_rows/remapped_row_corr",)),
    Figure("uncorrectable_remapped_rows", "rows remapped, uncorrectable", "", ("remapped_rows/remapped_row_unc",)),
)
_PROCESS_MEMORY = Figure("memory_bytes", "memory of processes", "MiB", ("used_memory",), 64)


class FigureComparison(Struct, frozen=True):
    """One figure of a GPU or GPU instance, in the unit that nvidia-smi has. None is a figure that is not told."""

    subject: str
    figure: Figure
    ours: tuple[float, ...]  # from those of the two readings that have it
    theirs: float | None

    @property
    def differs(self) -> bool:
        if self.theirs is None:
            return False
        tolerance = self.figure.tolerance
        return not (self.ours and min(self.ours) - tolerance <= self.theirs <= max(self.ours) + tolerance)


def compare_figures(
    inventory: Inventory, read: Callable[[], Mapping[str, GpuSample]], report: Callable[[], Element]
) -> list[FigureComparison]:
    """The figures that either side has. `report` runs nvidia-smi."""
    found: dict[tuple[str, str], FigureComparison] = {}
    for _ in range(_ATTEMPTS):
        before, theirs, after = read(), report(), read()
        by_uuid = {element.findtext("uuid"): element for element in theirs.findall("gpu")}
        for gpu in inventory.gpus:
            element = by_uuid.get(gpu.uuid) if gpu.uuid else None
            for row in _compare_gpu(
                gpu, (before[gpu.id], after[gpu.id]), Element("gpu") if element is None else element
            ):
                key = row.subject, row.figure.title
                if key not in found or found[key].differs:
                    found[key] = row
        if not any(row.differs for row in found.values()):
            break
    return [row for row in found.values() if row.ours or row.theirs is not None]


def _compare_gpu(gpu: Gpu, samples: tuple[GpuSample, ...], theirs: Element) -> Iterator[FigureComparison]:
    subject = f"GPU {gpu.index}"
    for figure in FIGURES:
        ours = [getattr(sample.figures, figure.field) for sample in samples]
        yield _comparison(subject, figure, ours, _number(theirs, figure))

    ours = [_process_memory(sample) for sample in samples]
    sizes = [_number(process, _PROCESS_MEMORY) for process in theirs.findall("processes/process_info")]
    yield _comparison(subject, _PROCESS_MEMORY, ours, sum(filter(None, sizes)) or None)

    devices = {device.findtext("gpu_instance_id"): device for device in theirs.findall("mig_devices/mig_device")}
    for gi in sorted({instance.gi for instance in gpu.instances}):
        ours = [sample.instances[gi].memory_used_bytes for sample in samples if gi in sample.instances]
        used = _number(devices[str(gi)], _MEMORY_USED) if str(gi) in devices else None
        yield _comparison(f"{subject}, instance {gi}", _MEMORY_USED, ours, used)


def _process_memory(sample: GpuSample) -> int | None:
    return sum(process.memory_bytes or 0 for process in sample.processes or ()) or None


def _comparison(subject: str, figure: Figure, ours: list[float | None], theirs: float | None) -> FigureComparison:
    per_unit = _MIB if figure.unit == "MiB" else 1
    return FigureComparison(subject, figure, tuple(value / per_unit for value in ours if value is not None), theirs)


def _number(element: Element, figure: Figure) -> float | None:
    for path in figure.paths:
        if match := re.fullmatch(rf"(\d+(?:\.\d+)?) ?{figure.unit}", element.findtext(path, "").strip()):
            return float(match[1])
    return None
