"""Reads from the agent's last status what it would do about a request, and whether a GPU is free.

Only the agent decides. These answers are for `hold --dry-run` and `status --check-free`, which change nothing.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.agent.client import accepted, overlapping
from deviceplugin.agent.planner.reasons import CLAIMS, NVML, PODS, PROCESSES, QUEUED, WORKLOAD
from deviceplugin.errors import GpuplugError
from deviceplugin.model.assignments import Action, Assignment
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import HIDDEN
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.model.ledger import EventType
from deviceplugin.model.owners import Owner, units_of
from deviceplugin.model.status import MPS_RUNNING, AssignmentStatus, GpuStatus, ProblemKind, Status
from deviceplugin.model.usage import Use, gpu_uses

# The agent names these for a cordon only once it has withdrawn the GPU, or else names the withdrawal beside them.
_AFTER_WITHDRAWAL = (PODS, CLAIMS, WORKLOAD, PROCESSES, NVML, MPS_RUNNING, QUEUED)
# These problems do not bear on who owns another GPU. Any other, also one without a kind, makes that unknown.
_HARMLESS_PROBLEMS = (
    ProblemKind.EVENTS_UNDELIVERED,
    ProblemKind.SLICE_NOT_REMOVED,
    ProblemKind.MEMORY_UNCHECKED,
    ProblemKind.SPEC_WITHDRAWN,
    EventType.KUBERNETES_RELEASE_STUCK,
    EventType.HOLD_RELEASE_STUCK,
    EventType.HOLD_BLOCKED,
    EventType.HOST_PROCESS_ON_GPU,
    EventType.REPAIR_BLOCKED,
    EventType.REPAIR_STOPPED,
    EventType.MIG_CONFIG_FAILED,
    EventType.REBOOT_REQUIRED,
)


class Forecast(Struct, frozen=True, kw_only=True):
    steps: tuple[str, ...] = ()  # what the agent would do first, each to follow the word "would"
    obstacles: dict[str, bool] = {}  # what is in the way, by name, and whether the agent would evict it
    queued: bool = False


def foresee(request: Assignment, status: Status) -> Forecast:
    """Raises if the agent would refuse the request."""
    if request.limits and "devices.limits" not in status.capabilities:
        raise GpuplugError("would be refused: limits need systemd on cgroup v2, and an agent with root or a helper")
    own = next((a for a in accepted(status) if a.id == request.id), None)
    if own and own.atoms and not own.queue_position:  # A change keeps the GPUs that the hold has.
        return Forecast(obstacles=obstacles_to(replace(request, devices=own.atoms), status))
    if request.count:
        return _foresee_pick(request, status)
    _check_devices(request, status)
    units, ahead = [str(atom(name).unit) for name in request.devices], []
    for other in _others(request, status):
        if request.action and (other.binding != Owner.HOLD or other.action == Action.REPARTITION):
            continue
        in_the_way = overlapping(request.devices if other.binding == request.binding else units, other.atoms)
        if in_the_way and not (request.may_queue and other.binding == Owner.HOLD):
            has = "is queued for" if other.queue_position else "has"
            raise GpuplugError(f"would be refused (overlap): {other.binding} {other.id} {has} {', '.join(other.atoms)}")
        if in_the_way or _is_count_ahead(other, request):
            ahead.append(other.id)
    if request.may_queue and request.if_busy == "refuse":
        ahead += (r.allocation for r in status.releases if r.allocation and overlapping(request.devices, r.atoms))
    if not ahead:
        return Forecast(obstacles=obstacles_to(request, status))
    # Its turn comes later, and it refuses nothing until then.
    later = replace(request, if_busy="evict" if request.evicts else "wait")
    steps = tuple(f"queue behind hold {hold_id}" for hold_id in ahead)
    return Forecast(steps=steps, obstacles=obstacles_to(later, status), queued=True)


def _others(request: Assignment, status: Status) -> list[AssignmentStatus]:
    """The admitted assignments, and the queued ones that come before the request. A cordon passes the queue."""
    place = next((a.queue_position for a in status.assignments if a.id == request.id), None) or math.inf
    last = 0 if request.cordon else place
    return [a for a in accepted(status) if a.id != request.id and (a.queue_position or 0) <= last]


def _is_count_ahead(other: AssignmentStatus, request: Assignment) -> bool:
    return bool(request.queue and other.count and other.queue_position)


def _foresee_pick(request: Assignment, status: Status) -> Forecast:
    """Which of the idle GPUs lie best together is left open, since the status does not have their links."""
    fabric = {gpu.id for gpu in status.fabric}
    gpus = [gpu for gpu in status.gpus if not (gpu.instances or gpu.excluded or gpu.id in fabric)]
    refused = f"would be refused (too-few-idle): count is {request.count}"
    if len(gpus) < request.count:
        raise GpuplugError(f"{refused}, and this node has {len(gpus)} whole GPUs that it could get")
    others = _others(request, status)
    if ahead := [f"queue behind hold {other.id}" for other in others if _is_count_ahead(other, request)]:
        return Forecast(steps=tuple(ahead), queued=True)
    named = [name for other in others for name in other.atoms]
    uses = dict(zip((gpu.id for gpu in status.gpus), gpu_uses(replace(status, assignments=())), strict=True))
    unnamed = [gpu for gpu in gpus if not overlapping([gpu.id], named)]
    idle = [gpu.index for gpu in unnamed if uses[gpu.id] == Use.FREE]
    if len(idle) >= request.count:
        return Forecast(steps=(f"pick {request.count} of the idle GPUs {', '.join(idle)}",))
    if len(idle) + sum(uses[gpu.id] == Use.UNKNOWN for gpu in unnamed) >= request.count:
        raise GpuplugError("\n".join(["the agent cannot tell which GPUs are idle", *status.problems]))
    shortage = f"{len(idle)} of {len(gpus)} GPUs are idle"
    if not request.queue:
        raise GpuplugError(f"{refused}, and {shortage}", "ask for fewer, or use --queue")
    return Forecast(steps=(f"queue, since {shortage}",), queued=True)


def _check_devices(request: Assignment, status: Status) -> None:
    existing = {name for gpu in status.gpus for name in (gpu.id, *(i.atom for i in gpu.instances))}
    atoms = [atom(name) for name in request.devices]
    for held in atoms:
        if not any(held.overlaps(a) and (a.gi is None) == (held.gi is None) for a in map(atom, existing)):
            raise GpuplugError(f"would be refused (device-missing): this node has no {held}")
    for held, second in itertools.combinations(atoms, 2):
        if held.overlaps(second):
            raise GpuplugError(f"would be refused (overlap): {held} overlaps {second} of the same assignment")


def obstacles_to(request: Assignment, status: Status) -> dict[str, bool]:
    """What is on the request's GPUs, by name, and whether the agent would evict it. Raises if it would refuse."""
    units = [str(atom(name).unit) for name in request.devices]
    obstacles = {}
    for gpu in (gpu for gpu in status.gpus if overlapping(units, [gpu.id])):
        if gpu.pods is None:
            raise GpuplugError("\n".join([f"the agent cannot tell which pods hold {gpu.id}", *status.problems]))
        for pod in (pod for pod in gpu.pods if overlapping(units, pod.atoms)):
            would_evict = request.evicts and not pod.static
            if would_evict and not status.evicts:
                obstacles[f"{pod.name} (the agent runs with --no-eviction)"] = False
            else:
                obstacles[pod.name] = would_evict
        if not (gpu.pods or gpu.holds or gpu.instances):  # Otherwise a process may be a pod's or another hold's.
            computing = (pid for pid in gpu.processes or () if pid not in gpu.graphics_only)
            obstacles |= {f"the host's process {pid or 'that is hidden'}": False for pid in computing}
        obstacles |= {f"the host, where {blocker.message}": False for blocker in gpu.late_processes}
    # The move that a hold has begun itself is not in its way.
    is_own = any(a.id == request.id and not a.queue_position for a in accepted(status))
    for release in (r for r in status.releases if overlapping(request.devices, r.atoms)):
        if release.allocation or not is_own:
            obstacles[f"the pending release of {', '.join(release.atoms)}"] = False
    if obstacles and request.if_busy == "refuse" and not (request.force or is_own):
        raise GpuplugError(f"would be refused (overlap) because of {', '.join(obstacles)}")
    return obstacles


def keeps_pods_off(cordon: AssignmentStatus) -> bool:
    """Whether no new pod can get the cordon's GPUs."""
    waits = {blocker.reason for blocker in cordon.waiting_for}
    return cordon.state == "bound" or (cordon.state == "waiting" and bool(waits) and waits.issubset(_AFTER_WITHDRAWAL))


def reasons_not_free(name: str, status: Status) -> Iterator[str]:
    """Each reason why an atom is not known to be free."""
    wanted = atom(name)
    gpu = next((gpu for gpu in status.gpus if gpu.id == wanted.gpu), None)
    if gpu is None or (wanted.gi is not None and not overlapping([name], [i.atom for i in gpu.instances])):
        yield "the agent does not know it"
        return
    if gpu.excluded:
        yield "it is excluded, which keeps it for a use that gpuplug does not know"
    for release in (r for r in status.releases if overlapping([str(wanted.unit)], r.atoms)):
        yield f"its release from {release.source} is pending"
    for other in accepted(status):
        if overlapping([str(wanted.unit)], other.atoms):
            yield f"{other.binding} {other.id} {'has' if other.state == 'bound' else 'waits for'} it"
    for unit in units_of(wanted, frozenset(map(atom, gpu.owners))):
        if (owner := gpu.owners.get(str(unit), "an unknown owner")) != Owner.NOBODY:
            yield f"{owner} has it"
    if gpu.pods is None or any(overlapping([name], pod.atoms) for pod in gpu.pods):
        yield "a pod may be on it"
    if gpu.missing:
        yield str(gpu.fault)
    yield from _processes_on(wanted, gpu)
    yield from (blocker.message for blocker in gpu.late_processes)
    yield from (problem.message for problem in status.detailed_problems() if problem.kind not in _HARMLESS_PROBLEMS)


def _processes_on(wanted: Atom, gpu: GpuStatus) -> Iterator[str]:
    if gpu.processes is None:
        if gpu.id not in (TEGRA, WSL):  # These may have no list. A broken one shows in `late_processes`.
            yield "its processes cannot be listed"
        return
    pids = set(gpu.processes)
    parts = [instance.processes for instance in gpu.instances if atom(instance.atom).overlaps(wanted.unit)]
    if wanted.gi is not None and None not in parts:
        pids = {pid for processes in parts for pid in processes or ()}
    if computing := sorted(pids.difference(gpu.graphics_only)):
        yield f"these processes compute on it: {describe_pids(computing)}"


def describe_pids(pids: Sequence[int]) -> str:
    return ", ".join("a hidden one" if pid == HIDDEN else str(pid) for pid in pids)
