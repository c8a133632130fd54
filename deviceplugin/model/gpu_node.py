"""A GPUNode's status: the agent's `Status` for the cluster, and the conversions between the two.

It has no figure that changes by itself, such as a list of PIDs, an age or a heartbeat, so an idle node writes nothing.
The API server drops null fields, so a field that can be unknown is unknown when it is absent.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom
from deviceplugin.model.evidence import HIDDEN
from deviceplugin.model.objects import Condition
from deviceplugin.model.status import (
    AssignmentStatus,
    Blocker,
    EndedStatus,
    FabricStatus,
    GpuStatus,
    InstanceStatus,
    MigStatus,
    PodStatus,
    Problem,
    ReleaseStatus,
    Status,
)
from deviceplugin.model.usage import Use, gpu_uses, health_of
from deviceplugin.parsing.redaction import redacted
from deviceplugin.parsing.text import MAX_LABEL, escaped, one_line
from deviceplugin.parsing.times import parse_time, time_text

READY = "Ready"
_MOST_BLOCKERS = 8  # A workload can have thousands of processes, and each is a blocker.
_UNNAMED_FAULT = "the agent gives no cause"


class AgentInfo(Record, frozen=True, kw_only=True, omit_defaults=True):
    version: str = ""
    pod: str = ""  # NAMESPACE/NAME, or empty for an agent that does not run in a pod


class Counts(Record, frozen=True, kw_only=True):
    """For the printer columns. Commands count for themselves, since they also know whether the agent is gone."""

    gpus: int = 0
    healthy: int = 0
    free: int = 0
    held: int = 0


class NodeInstance(Record, frozen=True, kw_only=True, omit_defaults=True):
    atom: str
    uuid: str
    index: str
    profile: str
    fault: str | None = None


class NodeGpu(Record, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    index: str
    name: str | None = None
    memory: int | None = None  # bytes
    health: Literal["Healthy", "Unhealthy", "Unknown"]
    fault: str | None = None
    owners: dict[str, str] = {}  # by unit
    holds: tuple[str, ...] = ()
    pods: tuple[PodStatus, ...] | None = None
    # Whether a process computes on it. It is left unknown under a pod or a hold, whose processes come and go.
    computing: bool | None = None
    instances: tuple[NodeInstance, ...] = ()
    old_shape: str | None = None
    missing: bool = False
    excluded: bool = False
    not_offered: str | None = None
    late_processes: tuple[Blocker, ...] = ()
    resets_with: tuple[str, ...] = ()


class NodeHold(Record, frozen=True, kw_only=True, omit_defaults=True):
    """An assignment, from a file or from a GPUHold."""

    id: str
    binding: str
    generation: str = ""
    source: str
    devices: tuple[str, ...] = ()
    state: Literal["waiting", "bound", "refused"]
    reason: str | None = None  # of a refusal
    message: str | None = None
    waiting_for: tuple[Blocker, ...] = ()
    env_file: str | None = None
    cgroup_parent: str | None = None
    if_busy: str
    count: int = 0
    queue: bool = False
    cordon: bool = False
    queue_position: int | None = None
    requested_by: str = ""
    request_reason: str = ""
    requested_at: str = ""
    bound_at: str = ""
    expires_after_seconds: int | None = None
    expires_at: str = ""
    action: str = ""


class NodeRelease(Record, frozen=True, kw_only=True, omit_defaults=True):
    devices: tuple[str, ...]
    source: str = field(name="from")
    to: str
    since: str
    waiting_for: tuple[Blocker, ...] = ()
    hold: str | None = None


class NodeEndedHold(Record, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    generation: str = ""
    source: str
    time: str
    reason: Literal["expired", "released", "succeeded", "failed"]


class NodeMig(Record, frozen=True, kw_only=True, omit_defaults=True):
    config: str
    state: str
    message: str = ""


class NodeStatus(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Empty fields are left out, so it must be written whole, and not as a merge patch."""

    agent: AgentInfo = AgentInfo()
    conditions: tuple[Condition, ...] = ()  # `Ready` and `Healthy`
    counts: Counts | None = None
    driver_version: str | None = None
    capabilities: tuple[str, ...] = ()
    evicts: bool = True
    gpus: tuple[NodeGpu, ...] = ()
    holds: tuple[NodeHold, ...] = ()
    releases: tuple[NodeRelease, ...] = ()
    ended_holds: tuple[NodeEndedHold, ...] = ()
    late_holds: tuple[str, ...] = ()
    fabric: tuple[FabricStatus, ...] = ()
    mig: NodeMig | None = None
    problems: tuple[Problem, ...] = ()
    blind_spots: tuple[str, ...] = ()
    stale: bool = False

    @property
    def ready(self) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == READY), None)


def node_status(status: Status, agent: AgentInfo) -> NodeStatus:
    """What a running agent publishes. The conditions have no transition time yet."""
    uses = gpu_uses(status)
    return NodeStatus(
        agent=agent,
        conditions=(Condition(type=READY, status="True", reason="AgentRunning"), _healthy(status)),
        counts=Counts(
            gpus=len(status.gpus),
            healthy=sum(health_of(gpu, status) == "healthy" for gpu in status.gpus),
            free=uses.count(Use.FREE),
            held=uses.count(Use.HELD) + uses.count(Use.CORDONED),
        ),
        driver_version=status.driver_version,
        capabilities=status.capabilities,
        evicts=status.evicts,
        gpus=tuple(map(_node_gpu, status.gpus)),
        holds=tuple(map(_node_hold, status.assignments)),
        releases=tuple(map(_node_release, status.releases)),
        ended_holds=tuple(
            NodeEndedHold(id=e.id, generation=e.generation, source=e.source, time=time_text(e.time), reason=e.reason)
            for e in status.ended
        ),
        late_holds=status.late_holds,
        fabric=status.fabric,
        mig=_node_mig(status.mig) if status.mig else None,
        problems=tuple(replace(one, message=redacted(one.message)) for one in status.detailed_problems()),
        blind_spots=status.blind_spots,
        stale=status.stale,
    )


def stopped(last: NodeStatus, reason: str, message: str) -> NodeStatus:
    """What an agent leaves behind. Its holds stay in force, but nobody knows any more what is healthy or free."""
    conditions = (
        Condition(type=READY, status="False", reason=reason, message=message),
        Condition(type="Healthy", status="Unknown", reason=reason, message=message),
    )
    return replace(last, conditions=conditions, counts=replace(last.counts or Counts(), healthy=0, free=0))


def agent_status(node: str, published: NodeStatus) -> Status:
    """The `Status` behind a GPUNode, in which what was left out is unknown. Raises ValueError if it is garbled.

    A process that computes on a GPU is a hidden one, since its PID is not published.
    """
    for name in _atoms(published):
        atom(name)
    return Status(
        version=1,
        node=node,
        driver_version=published.driver_version,
        capabilities=published.capabilities,
        evicts=published.evicts,
        gpus=tuple(map(_gpu, published.gpus)),
        assignments=tuple(map(_assignment, published.holds)),
        releases=tuple(
            ReleaseStatus(r.devices, r.source, r.to, parse_time(r.since, "since"), r.waiting_for, r.hold)
            for r in published.releases
        ),
        ended=tuple(
            EndedStatus(
                id=e.id, generation=e.generation, source=e.source, time=parse_time(e.time, "time"), reason=e.reason
            )
            for e in published.ended_holds
        ),
        late_holds=published.late_holds,
        fabric=published.fabric,
        mig=MigStatus(published.mig.config, published.mig.state, published.mig.message) if published.mig else None,
        blind_spots=published.blind_spots,
        stale=published.stale,
    ).with_problems(published.problems)


def _atoms(published: NodeStatus) -> Iterator[str]:
    """The names that readers of a `Status` parse without a check. Those of a refused hold can be any text."""
    for gpu in published.gpus:
        yield gpu.id
        yield from gpu.owners
        yield from gpu.resets_with
        yield from (instance.atom for instance in gpu.instances)
        yield from (name for pod in gpu.pods or () for name in pod.atoms)
    yield from (name for hold in published.holds if hold.state != "refused" for name in hold.devices)
    yield from (name for release in published.releases for name in release.devices)


def _healthy(status: Status) -> Condition:
    if unhealthy := [f"{gpu.index} ({gpu.id})" for gpu in status.gpus if health_of(gpu, status) == "unhealthy"]:
        message = f"unhealthy GPUs: {', '.join(unhealthy)}"
        return Condition(type="Healthy", status="False", reason="GpuUnhealthy", message=message)
    if status.stale or not status.gpus:
        return Condition(type="Healthy", status="Unknown", reason="GpusUnknown", message="see status.problems")
    if any(gpu.health_unknown for gpu in status.gpus):
        return Condition(type="Healthy", status="Unknown", reason="NotChecked", message="no ready plugin checks them")
    return Condition(type="Healthy", status="True", reason="GpusHealthy")


def _steady(blockers: Sequence[Blocker]) -> tuple[Blocker, ...]:
    return tuple(replace(one, message=redacted(one.message), pids=()) for one in blockers[:_MOST_BLOCKERS])


def _computing(gpu: GpuStatus) -> bool | None:
    if gpu.processes is None or gpu.pods or gpu.holds:
        return None
    return any(pid not in gpu.graphics_only for pid in gpu.processes)


def _node_gpu(gpu: GpuStatus) -> NodeGpu:
    without_a_fault: Literal["Unknown", "Healthy"] = "Unknown" if gpu.health_unknown else "Healthy"
    return NodeGpu(
        id=gpu.id,
        index=gpu.index,
        name=gpu.name,
        memory=gpu.memory_bytes,
        health="Unhealthy" if gpu.fault else without_a_fault,
        fault=gpu.fault,
        owners={unit: str(owner) for unit, owner in gpu.owners.items()},
        holds=gpu.holds,
        pods=gpu.pods,
        computing=_computing(gpu),
        instances=tuple(
            NodeInstance(atom=i.atom, uuid=i.uuid, index=i.index, profile=i.profile, fault=i.fault)
            for i in gpu.instances
        ),
        old_shape=gpu.old_shape,
        missing=gpu.missing,
        excluded=gpu.excluded,
        not_offered=gpu.not_offered,
        late_processes=_steady(gpu.late_processes),
        resets_with=gpu.resets_with,
    )


def _gpu(gpu: NodeGpu) -> GpuStatus:
    processes = (HIDDEN,) if gpu.computing else ()
    return GpuStatus(
        id=gpu.id,
        index=gpu.index,
        name=gpu.name,
        memory_bytes=gpu.memory,
        fault=gpu.fault or (_UNNAMED_FAULT if gpu.health == "Unhealthy" else None),
        health_unknown=gpu.health == "Unknown",
        owners=gpu.owners,
        holds=gpu.holds,
        pods=gpu.pods,
        processes=None if gpu.computing is None else processes,
        instances=tuple(InstanceStatus(i.atom, i.uuid, i.index, i.profile, i.fault) for i in gpu.instances),
        old_shape=gpu.old_shape,
        missing=gpu.missing,
        excluded=gpu.excluded,
        not_offered=gpu.not_offered,
        late_processes=gpu.late_processes,
        resets_with=gpu.resets_with,
    )


def _node_hold(hold: AssignmentStatus) -> NodeHold:
    return NodeHold(
        id=hold.id,
        binding=str(hold.binding),
        generation=hold.generation,
        source=hold.source,
        devices=hold.atoms,
        state=hold.state,
        reason=hold.reason,
        message=hold.message and redacted(hold.message),
        waiting_for=_steady(hold.waiting_for),
        env_file=hold.env_file,
        cgroup_parent=hold.cgroup_parent,
        if_busy=hold.if_busy,
        count=hold.count,
        queue=hold.queue,
        cordon=hold.cordon,
        queue_position=hold.queue_position,
        requested_by=escaped(hold.requested_by),
        request_reason=escaped(hold.request_reason),
        requested_at=_text(hold.requested_at),
        bound_at=_text(hold.bound_at),
        expires_after_seconds=hold.expires_after,
        expires_at=_text(hold.expires_at),
        action=str(hold.action),
    )


def _assignment(hold: NodeHold) -> AssignmentStatus:
    return AssignmentStatus(
        id=hold.id,
        binding=hold.binding,
        generation=hold.generation,
        source=hold.source,
        atoms=hold.devices,
        state=hold.state,
        reason=hold.reason,
        message=hold.message,
        waiting_for=hold.waiting_for,
        env_file=hold.env_file,
        cgroup_parent=hold.cgroup_parent,
        if_busy=hold.if_busy,
        count=hold.count,
        queue=hold.queue,
        cordon=hold.cordon,
        queue_position=hold.queue_position,
        requested_by=hold.requested_by,
        request_reason=hold.request_reason,
        requested_at=_seconds(hold.requested_at, "requestedAt"),
        bound_at=_seconds(hold.bound_at, "boundAt"),
        expires_after=hold.expires_after_seconds,
        expires_at=_seconds(hold.expires_at, "expiresAt"),
        action=hold.action,
    )


def _node_release(release: ReleaseStatus) -> NodeRelease:
    return NodeRelease(
        devices=release.atoms,
        source=str(release.source),
        to=str(release.to),
        since=time_text(release.since),
        waiting_for=_steady(release.waiting_for),
        hold=release.allocation,
    )


def _node_mig(mig: MigStatus) -> NodeMig:
    """The name comes from a label, and the message can quote a config file or a program."""
    return NodeMig(config=one_line(mig.config, MAX_LABEL), state=mig.state, message=one_line(redacted(mig.message)))


def _text(seconds: float | None) -> str:
    return "" if seconds is None else time_text(seconds)


def _seconds(text: str, name: str) -> float | None:
    return parse_time(text, name) if text else None
