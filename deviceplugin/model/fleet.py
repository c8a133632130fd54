"""The fleet: every node's GPUs and holds, counted. `Fleet` is the output of `gpuplug status --all-nodes -o json`."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.model.assignments import Record
from deviceplugin.model.gpu_node import AgentInfo
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import AssignmentStatus, GpuStatus, Status
from deviceplugin.model.usage import Health, Use, gpu_uses, health_of

Filter = Literal["unhealthy", "held", "free"]
_HELD = (Use.HELD, Use.CORDONED)


class NodeView(Struct, frozen=True, kw_only=True):
    """A node as a command on another machine sees it."""

    name: str
    status: Status  # It is `stale` if the agent is gone.
    agent: AgentInfo = AgentInfo()
    gone: str = ""  # why the status cannot be taken for true
    garbled: bool = False  # The GPUNode cannot be read, so the status is empty.
    absent: bool = False  # There is no GPUNode, and the status has only the GPUHolds that name this node.
    unchecked: tuple[str, ...] = ()  # why the agent could be gone without our knowing


class FleetGpu(Record, frozen=True, kw_only=True):
    id: str
    index: str
    name: str | None
    memory_bytes: int | None
    health: Health
    fault: str | None
    use: Use
    holds: tuple[str, ...]  # those that have it or wait for it
    pods: tuple[str, ...] | None  # None if unknown


class Tally(Record, frozen=True, kw_only=True):
    """Each GPU has one use. An unhealthy one counts under its use too, if it has one."""

    gpus: int
    free: int
    pods: int
    held: int
    cordoned: int
    excluded: int
    busy: int
    unknown: int
    unhealthy: int


class FleetNode(Record, frozen=True, kw_only=True):
    name: str
    agent: Literal["ready", "stale", "gone", "garbled", "absent"]
    message: str  # why it is not ready
    unchecked: tuple[str, ...]
    agent_version: str
    driver_version: str | None
    summary: Tally
    gpus: tuple[FleetGpu, ...]
    holds: tuple[AssignmentStatus, ...]
    problems: tuple[str, ...]


class Fleet(Record, frozen=True, kw_only=True):
    version: Literal[1]
    summary: Tally
    nodes: tuple[FleetNode, ...]
    problems: tuple[str, ...]  # what this command could not read


def fleet_of(views: Sequence[NodeView], problems: Sequence[str] = ()) -> Fleet:
    nodes = tuple(_node(view) for view in sorted(views, key=lambda view: in_counting_order(view.name)))
    summary = _tally([gpu for node in nodes for gpu in node.gpus])
    return Fleet(version=1, summary=summary, nodes=nodes, problems=tuple(problems))


def filtered(fleet: Fleet, filters: Collection[Filter]) -> Fleet:
    """Keeps the GPUs that match any of the filters. The summaries still count all.

    A node that is not ready stays, since it may have such GPUs without our knowing.
    """
    if not filters:
        return fleet
    nodes = (replace(node, gpus=tuple(gpu for gpu in node.gpus if _matches(gpu, filters))) for node in fleet.nodes)
    kept = (node for node in nodes if node.gpus or node.agent != "ready" or ("held" in filters and node.holds))
    return replace(fleet, nodes=tuple(kept))


def _matches(gpu: FleetGpu, filters: Collection[Filter]) -> bool:
    found = {"unhealthy": gpu.health == "unhealthy", "held": gpu.use in _HELD, "free": gpu.use == Use.FREE}
    return any(found[name] for name in filters)


def in_counting_order(name: str) -> list[str | int]:
    """So that gpu-2 comes before gpu-10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def _agent(view: NodeView) -> Literal["ready", "stale", "gone", "garbled", "absent"]:
    if view.absent:
        return "absent"
    if view.garbled:
        return "garbled"
    if view.gone:
        return "gone"
    return "stale" if view.status.stale else "ready"


def _node(view: NodeView) -> FleetNode:
    status = view.status
    holds = tuple(hold for hold in status.assignments if hold.binding == Owner.HOLD)
    gpus = tuple(_gpu(gpu, use, holds, status) for gpu, use in zip(status.gpus, gpu_uses(status), strict=True))
    return FleetNode(
        name=view.name,
        agent=_agent(view),
        message=view.gone or ("the agent's last reconcile failed" if status.stale else ""),
        unchecked=view.unchecked,
        agent_version=view.agent.version,
        driver_version=status.driver_version,
        summary=_tally(gpus),
        gpus=gpus,
        holds=holds,
        problems=status.problems,
    )


def _gpu(gpu: GpuStatus, use: Use, holds: Sequence[AssignmentStatus], status: Status) -> FleetGpu:
    """Of a stale status only the bad news counts, and the holds, which outlast their agent."""
    on_it = (h.id for h in holds if h.state != "refused" and any(a.partition("/")[0] == gpu.id for a in h.atoms))
    return FleetGpu(
        id=gpu.id,
        index=gpu.index,
        name=gpu.name,
        memory_bytes=gpu.memory_bytes,
        health=health_of(gpu, status),
        fault=gpu.fault or next((instance.fault for instance in gpu.instances if instance.fault), None),
        use=Use.UNKNOWN if status.stale and use not in _HELD else use,
        holds=tuple(dict.fromkeys([*gpu.holds, *on_it])),
        pods=None if status.stale or gpu.pods is None else tuple(pod.name for pod in gpu.pods),
    )


def _tally(gpus: Sequence[FleetGpu]) -> Tally:
    uses = Counter(gpu.use for gpu in gpus)
    return Tally(
        gpus=len(gpus),
        free=uses[Use.FREE],
        pods=uses[Use.PODS],
        held=uses[Use.HELD],
        cordoned=uses[Use.CORDONED],
        excluded=uses[Use.EXCLUDED],
        busy=uses[Use.BUSY],
        unknown=uses[Use.UNKNOWN],
        unhealthy=sum(gpu.health == "unhealthy" for gpu in gpus),
    )
