"""What `gpuplug top` shows. `Top` is the output of `gpuplug top -o json`, for one node as for many."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from deviceplugin.errors import GpuplugError
from deviceplugin.model.assignments import Record
from deviceplugin.model.stats import Figures, GpuStats, HolderStats, NodeStats, ProcessStats
from deviceplugin.model.status import Status
from deviceplugin.parsing.text import one_line
from deviceplugin.parsing.times import duration_text

MAX_ANSWER_BYTES = 4 << 20
# By the end of a figure's name, the range outside of which no GPU can have given it.
_RANGES = {
    "utilization": (0, 100),
    "_active": (0, 1),
    "_bytes": (0, 1 << 46),
    "_celsius": (-100, 250),
    "_watts": (0, 9999),
    "_mhz": (0, 99_999),
    "_seconds": (0, 3650 * 86400),
}
_MOST_NAMED = 3

_Measured = TypeVar("_Measured", Figures, HolderStats, ProcessStats)


class Failure(Record, frozen=True, kw_only=True):
    """A node that gave no figures."""

    node: str
    message: str  # the cause and the fix


class Top(Record, frozen=True, kw_only=True):
    version: Literal[1] = 1
    nodes: tuple[NodeStats, ...] = ()
    failures: tuple[Failure, ...] = ()
    warnings: tuple[str, ...] = ()  # what a list of idle holders may lack


def decode_stats(answer: bytes) -> NodeStats:
    try:
        return msgspec.json.decode(answer, type=NodeStats)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        problem = f"the agent's figures cannot be read: {one_line(str(error), 200)}"
        raise GpuplugError(problem, "use the same release of gpuplug as that agent") from error


def for_display(stats: NodeStats, status: Status | None) -> NodeStats:
    """Makes an impossible figure unknown, and adds who asked for each hold."""
    requesters = {one.id: one.requested_by for one in status.assignments if one.state != "refused"} if status else {}

    def holder(one: HolderStats) -> HolderStats:
        requester = requesters.get(one.name, "") if one.kind == "hold" else ""
        return replace(_possible(one), requested_by=requester, processes=tuple(map(_possible, one.processes)))

    def gpu(one: GpuStats) -> GpuStats:
        return replace(
            one,
            figures=_possible_figures(one.figures),
            instances=tuple(replace(part, figures=_possible_figures(part.figures)) for part in one.instances),
            holders=tuple(map(holder, one.holders)),
            other_processes=None if one.other_processes is None else tuple(map(_possible, one.other_processes)),
        )

    return replace(stats, gpus=tuple(map(gpu, stats.gpus)))


def _possible_figures(figures: Figures) -> Figures:
    rails = {name: watts for name, watts in figures.rail_watts.items() if _is_possible("rail_watts", watts)}
    return replace(_possible(figures), rail_watts=rails)


def _possible(record: _Measured) -> _Measured:
    numbers = {name: value for name, value in asdict(record).items() if isinstance(value, int | float)}
    return replace(record, **{name: None for name, value in numbers.items() if not _is_possible(name, value)})


def _is_possible(name: str, value: float) -> bool:
    """NaN is in no range."""
    return all(low <= value <= high for ending, (low, high) in _RANGES.items() if name.endswith(ending))


def only_idle(top: Top, seconds: int) -> Top:
    """Keeps the holders that have left a GPU idle for that long, each under the GPUs that it has left idle."""

    def gpu(one: GpuStats) -> GpuStats:
        return replace(one, holders=tuple(h for h in one.holders if (h.idle_seconds or 0) >= seconds))

    nodes = (replace(node, gpus=tuple(one for one in map(gpu, node.gpus) if one.holders)) for node in top.nodes)
    return replace(top, nodes=tuple(nodes), warnings=tuple(_idle_warnings(top.nodes, seconds)))


def knows_idle_times(top: Top) -> bool:
    return all(node.tracks_idle for node in top.nodes)


def _idle_warnings(nodes: Sequence[NodeStats], seconds: int) -> Iterator[str]:
    if untracked := [node.node for node in nodes if not node.tracks_idle]:
        yield f"{named(untracked)}: idle time is not tracked; run the agent with an --idle-sample-interval above 0"
    yield from (f"{node.node}: {node.problem}" for node in nodes if node.problem)
    gpus = [(f"{node.node} GPU {gpu.index}", gpu) for node in nodes if node.tracks_idle for gpu in node.gpus]
    if blind := [name for name, gpu in gpus if gpu.pods_unknown]:
        yield f"{named(blind)}: the pods are unknown; `gpuplug status` says why"
    if unknown := [name for name, gpu in gpus if any(holder.idle_seconds is None for holder in gpu.holders)]:
        yield f"{named(unknown)}: the idle time of a pod or hold is unknown"
    if shorter := [h for _, gpu in gpus for h in gpu.holders if 0 < (h.idle_seconds or 0) < seconds]:
        longest = duration_text(max(holder.idle_seconds or 0 for holder in shorter), units=2)
        yield f"not listed: {len(shorter):,} idle for up to {longest}; an agent's restart starts the count again"


def named(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
