"""The rows of `top`, before they are fitted to a terminal. Their text is still as the node sent it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum

from msgspec import Struct

from deviceplugin.cli.table import NONE
from deviceplugin.model.stats import Figures, GpuStats, HolderStats, NodeStats, ProcessStats
from deviceplugin.model.top import Top, named
from deviceplugin.parsing.times import duration_text

UNKNOWN = "?"
_MIB, _GIB = 1 << 20, 1 << 30
_NEARLY_TOO_HOT = 5  # degrees below the temperature at which the GPU slows down


class Detail(IntEnum):
    """A screen that is too short leaves out the highest first."""

    GPUS = 0
    HOLDERS = 1
    PROCESSES = 2


class Row(Struct, frozen=True, kw_only=True):
    label: str
    aside: str = ""  # It follows the label, and is cut first.
    indent: int = 0
    detail: Detail = Detail.GPUS
    style: str = ""
    cells: dict[str, str] = {}  # by column; a row without any is a note, which has the whole width
    cell_styles: dict[str, str] = {}
    bars: dict[str, float | None] = {}  # by column, from 0 to 1


def node_rows(node: NodeStats) -> Iterator[Row]:
    driver = f", driver {node.driver_version}" if node.driver_version else ""
    yield Row(label=f"node {node.node}{driver}", style="bold")
    if node.problem or not node.gpus:
        yield Row(label=node.problem or "it has no known GPU", style="yellow")
    for gpu in node.gpus:
        yield from _gpu_rows(gpu)
    if blind := [gpu.index for gpu in node.gpus if gpu.pods_unknown]:
        yield Row(label=f"the pods of {_gpu_list(blind, node)} are unknown", style="yellow")
    if unlisted := [gpu.index for gpu in node.gpus if gpu.other_processes is None and not gpu.error]:
        yield Row(label=f"the processes of {_gpu_list(unlisted, node)} are unknown", style="yellow")


def failure_lines(top: Top) -> list[str]:
    """One for each cause, since a missing right concerns every node."""
    nodes: dict[str, list[str]] = defaultdict(list)
    for failure in top.failures:
        nodes[failure.message].append(failure.node)
    return [f"{named(names)}: {message}" for message, names in nodes.items()]


def idle_rows(top: Top) -> list[tuple[str, ...]]:
    """The idle time, node, GPU, memory and holder, the longest idle first."""
    found = [(node, gpu, holder) for node in top.nodes for gpu in node.gpus for holder in gpu.holders]
    found.sort(key=lambda one: one[2].idle_seconds or 0, reverse=True)
    return [
        (
            _idle(holder.idle_seconds),
            node.node,
            gpu.index if holder.instance is None else f"{gpu.index}/gi{holder.instance}",
            _size(holder.memory_bytes),
            _holder_name(holder) + (f" by {holder.requested_by}" if holder.requested_by else ""),
        )
        for node, gpu, holder in found
    ]


def _gpu_list(indexes: Sequence[str], node: NodeStats) -> str:
    return "every GPU" if len(indexes) == len(node.gpus) else f"GPU {named(indexes)}"


def _gpu_rows(gpu: GpuStats) -> Iterator[Row]:
    figures = gpu.figures
    limit = "" if figures.power_limit_watts is None else f"{figures.power_limit_watts:.0f}W"
    sensors = {
        "TEMP": _number(figures.temperature_celsius, "C"),
        "POWER": _number(figures.power_watts, "W"),
        "LIMIT": limit,
        "CLOCK": _number(figures.sm_clock_mhz, "MHz"),
    }
    yield Row(
        label=f"{gpu.index} {(gpu.name or 'unknown model').removeprefix('NVIDIA ')}",
        cells=_device_cells(figures) | sensors,
        cell_styles={"TEMP": "red"} if _is_hot(figures) else {},
        bars=_bars(figures),
    )
    if gpu.error:
        yield Row(label=f"no figures: {gpu.error}", indent=1, style="red")
    if figures.throttled_by:
        yield Row(label=f"throttled: {', '.join(figures.throttled_by)}", indent=1, style="yellow")
    if figures.rail_watts:
        rails = ", ".join(f"{name} {watts:.1f}W" for name, watts in figures.rail_watts.items())
        yield Row(label=f"rails: {rails}", indent=1)

    instances = {instance.id: instance for instance in gpu.instances}
    users: dict[int | None, list[HolderStats | ProcessStats]] = defaultdict(list)
    everybody: list[HolderStats | ProcessStats] = [*gpu.holders, *(gpu.other_processes or ())]
    for user in everybody:
        users[user.instance if user.instance in instances else None].append(user)
    yield from _user_rows(users[None], 1)
    for instance in instances.values():
        label, cells = f"gi{instance.id} {instance.profile}", _device_cells(instance.figures)
        yield Row(label=label, indent=1, cells=cells, bars=_bars(instance.figures))
        yield from _user_rows(users[instance.id], 2)


def _user_rows(users: Sequence[HolderStats | ProcessStats], indent: int) -> Iterator[Row]:
    for user in users:
        if isinstance(user, ProcessStats):
            aside = f"in pod {user.pod}, which was not given this GPU" if user.pod else "of no known pod or hold"
            yield _process_row(user, indent, Detail.HOLDERS, aside)
            continue
        yield Row(
            label=_holder_name(user),
            aside=_holder_aside(user),
            indent=indent,
            detail=Detail.HOLDERS,
            style="cyan" if user.kind == "pod" else "magenta",
            cells=_user_cells(user) | {"IDLE": _idle(user.idle_seconds)},
            cell_styles={"IDLE": "yellow"} if user.idle_seconds else {},
        )
        yield from (_process_row(process, indent + 1, Detail.PROCESSES) for process in user.processes)


def _process_row(process: ProcessStats, indent: int, detail: Detail, aside: str = "") -> Row:
    label = f"{process.pid or UNKNOWN} {process.command}".rstrip()
    return Row(label=label, aside=aside, indent=indent, detail=detail, cells=_user_cells(process))


def _holder_name(holder: HolderStats) -> str:
    return f"{holder.kind} {holder.namespace}/{holder.name}" if holder.namespace else f"{holder.kind} {holder.name}"


def _holder_aside(holder: HolderStats) -> str:
    if holder.requested_by:
        return f"by {holder.requested_by}"
    return f"claim {', '.join(holder.claims)}" if holder.claims else ""


def _user_cells(user: HolderStats | ProcessStats) -> dict[str, str]:
    return {"USE": _number(user.utilization, "%"), "MEMORY": _size(user.memory_bytes)}


def _device_cells(figures: Figures) -> dict[str, str]:
    used, total = figures.memory_used_bytes, figures.memory_total_bytes
    memory = _size(used)
    if total:
        memory = f"{UNKNOWN if used is None else f'{used / _GIB:.1f}'}/{total / _GIB:.0f}Gi"
    return {"USE": _number(figures.compute, "%"), "MEMORY": memory}


def _bars(figures: Figures) -> dict[str, float | None]:
    used, total = figures.memory_used_bytes, figures.memory_total_bytes
    return {
        "USE": None if figures.compute is None else figures.compute / 100,
        "MEMORY": min(used / total, 1) if used is not None and total else None,
    }


def _is_hot(figures: Figures) -> bool:
    now, limit = figures.temperature_celsius, figures.slowdown_temperature_celsius
    return now is not None and limit is not None and now >= limit - _NEARLY_TOO_HOT


def _number(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def _size(size: int | None) -> str:
    if size is None:
        return UNKNOWN
    return f"{size / _GIB:.1f}Gi" if size >= _GIB else f"{size / _MIB:.0f}Mi"


def _idle(seconds: int | None) -> str:
    if seconds is None:
        return UNKNOWN
    return duration_text(seconds, units=2) if seconds else NONE
