"""Turns an observation and its plan into the status that people see."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from deviceplugin.agent.planner.actions import Plan
from deviceplugin.agent.planner.checks import visible_names
from deviceplugin.agent.planner.claims import claims_error
from deviceplugin.agent.planner.fabric import attach_statuses
from deviceplugin.agent.planner.holders import grants_by_uid, is_active
from deviceplugin.agent.planner.observation import Capabilities, Observation
from deviceplugin.agent.planner.versions import dra_unavailable, kubelet_problems
from deviceplugin.agent.planner.workload import late_processes, started_late, unlisted_processes
from deviceplugin.model import status
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom, atom, atom_of
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.ledger import Allocation, EventType, Ledger
from deviceplugin.model.status import AssignmentStatus, Blocker, GpuStatus, PodStatus, Problem, ProblemKind, Status


def report(
    observed: Observation,
    plan: Plan,
    file_errors: dict[str, str],
    problems: list[Problem],
    env_file: Callable[[str], str],
) -> Status:
    """`file_errors` and `env_file` go by allocation id."""
    ledger = plan.ledger
    if ledger is None:
        if error := claims_error(observed):
            problems = [Problem(f"the ledger cannot be rebuilt yet: {error}"), *problems]
        return Status(version=1).with_problems(problems)
    # The journal is the record of a bind, so an allocation shows as bound only once the journal has its event.
    unjournaled = {e.allocation for e in observed.unjournaled(ledger) if e.type == EventType.ALLOCATION_BOUND}
    admitted = []
    for key, allocation in ledger.allocations.items():
        errors = (Blocker("FilesNotWritten", file_errors[key]),) if key in file_errors else ()
        blockers = plan.waiting.get(key, ()) + errors
        shown = _waiting(allocation.assignment, allocation.atoms, blockers, allocation.since)
        if allocation.state == "bound" and key not in unjournaled:
            shown = replace(shown, state="bound", env_file=env_file(key), cgroup_parent=allocation.slice)
            shown = replace(shown, bound_at=allocation.bound_at, expires_at=allocation.expires_at)
        admitted.append(shown)
    holds, attach = ledger.holds_in_use, attach_statuses(observed, plan)
    alarms = [Problem(f"{alarm.type}: {alarm.message}", alarm.type, alarm.atoms) for alarm in ledger.alarms.values()]
    return Status(
        version=1,
        gpus=tuple(_gpu(gpu, ledger, holds, observed) for gpu in observed.gpus),
        assignments=(*admitted, *_not_admitted(ledger, observed, plan)),
        releases=tuple(
            status.ReleaseStatus(r.atoms, r.source, r.to, r.time, blockers, r.allocation.id if r.allocation else None)
            for r, blockers in plan.pending
        ),
        capabilities=_capabilities(observed.capabilities),
        fabric=tuple(
            status.FabricStatus(uuid, request.pool, request.device, attach[uuid].state, attach[uuid].why)
            for uuid, request in ledger.fabric.items()
        ),
        node=observed.capabilities.node,
        evicts=observed.capabilities.evicts,
        ended=tuple(
            status.EndedStatus(
                id=key, generation=e.assignment.generation, source=e.assignment.source, time=e.time, reason=e.reason
            )
            for key, e in ledger.ended.items()
        ),
        driver_version=observed.inventory.driver_version if observed.inventory else None,
        mig=status.MigStatus(ledger.mig.config, ledger.mig.state, ledger.mig.message) if ledger.mig else None,
        late_holds=tuple(old.id for old in ledger.released if any(started_late([old], holds, observed))),
    ).with_problems([*alarms, *problems, *_kept_from_dra(observed, plan), *kubelet_problems(observed)])


def _kept_from_dra(observed: Observation, plan: Plan) -> Iterator[Problem]:
    if plan.kept_from_dra:
        message = f"the GPUs that are assigned to DRA stay with the device plugin: {dra_unavailable(observed)}"
        yield Problem(message, ProblemKind.DRA_UNAVAILABLE, plan.kept_from_dra)


def hold_problems(observed: Observation) -> Iterator[Problem]:
    """What is wrong with allocations that are bound all the same."""
    if observed.ledger and observed.inventory:
        for key, allocation in observed.ledger.allocations.items():
            grants = allocation.state == "bound" and not allocation.assignment.action
            if grants and visible_names(allocation.parsed, observed.inventory) is None:
                why = f"the driver does not show all of {', '.join(allocation.atoms)}"
                message = f"the spec of {key} grants nothing, because {why}; release it"
                yield Problem(message, ProblemKind.SPEC_WITHDRAWN)
    limits = (assignment.limits for assignment in observed.desired.assignments if assignment.limits)
    if isinstance(observed.memory, Unknown) and any(limit.memory or limit.hugepages for limit in limits):
        message = f"holds are bound without a check of the host's memory: {observed.memory.why}"
        yield Problem(message, ProblemKind.MEMORY_UNCHECKED)


def _not_admitted(ledger: Ledger, observed: Observation, plan: Plan) -> Iterator[AssignmentStatus]:
    """The assignments that are queued, those that are refused, and those that admission cannot decide on yet."""
    for position, entry in enumerate(ledger.queue, 1):
        shown = _waiting(
            entry.assignment, _atoms(entry.assignment), plan.waiting.get(entry.assignment.id, ()), entry.since
        )
        yield replace(shown, queue_position=position)
    for key, refusal in ledger.refusals.items():  # The key is the id as it was written, and not sanitized.
        shown = _waiting(refusal.assignment, refusal.assignment.devices, ())
        yield replace(shown, id=key, state="refused", reason=refusal.reason, message=refusal.message)
    decided = {*ledger.requests, *ledger.refusals, *ledger.ended}
    for assignment in (a for a in observed.desired.assignments if a.id not in decided):
        yield _waiting(assignment, _atoms(assignment), plan.waiting.get(assignment.id, ()))


def _atoms(assignment: Assignment) -> tuple[str, ...]:
    return tuple(str(parsed) for parsed in map(Atom.parse, assignment.devices) if parsed)


def _waiting(
    assignment: Assignment, atoms: tuple[str, ...], blockers: tuple[Blocker, ...], since: float | None = None
) -> AssignmentStatus:
    return AssignmentStatus(
        id=assignment.id,
        binding=assignment.binding,
        generation=assignment.generation,
        source=assignment.source,
        atoms=atoms,
        state="waiting",
        waiting_for=blockers,
        if_busy=assignment.if_busy,
        count=assignment.count,
        queue=assignment.queue,
        cordon=assignment.cordon,
        requested_by=assignment.requested_by,
        request_reason=assignment.reason,
        requested_at=since if assignment.requested_at is None else assignment.requested_at,
        expires_after=assignment.expires_after,
        action=assignment.action,
    )


def _capabilities(capabilities: Capabilities) -> tuple[str, ...]:
    if capabilities.missing_privileges:
        return ()
    supported = {
        "cdi": not capabilities.specs_error,
        "devices.limits": not capabilities.limits_error,
        "binding.kubernetes": capabilities.kubernetes,
        "binding.dra": capabilities.kubernetes,
        status.SHARED_HOLDS: True,
        status.MAINTENANCE_HOLDS: True,
        status.RESETS: capabilities.resets,
    }
    return tuple(name for name in supported if supported[name])


def _gpu(gpu: Gpu, ledger: Ledger, holds: list[Allocation], observed: Observation) -> GpuStatus:
    on_gpu = known_or(observed.gpu_processes.get(gpu.id), None)
    pids = {process.pid for process in on_gpu or ()}
    computing = {process.pid for process in on_gpu or () if process.compute}
    faults = {where: why for report in reversed(observed.reports) for where, why in report.faults.items()}
    if gpu.fault:  # Where no kubelet plugin runs, the agent's own scan is all that is known.
        faults.setdefault(gpu.id, gpu.fault)
    bound = (hold for hold in ledger.allocations.values() if hold.is_hold and hold.has_files)
    is_checked = any(gpu.id in report.gpus and not report.not_ready for report in observed.reports)
    return GpuStatus(
        id=gpu.id,
        index=gpu.index,
        name=gpu.name,
        fault=faults.get(gpu.id),
        owners={name: entry.owner for name, entry in ledger.units.items() if atom(name).gpu == gpu.id},
        holds=tuple(hold.id for hold in bound if any(held.gpu == gpu.id for held in hold.parsed)),
        pods=_pods(gpu, observed),
        processes=None if on_gpu is None else tuple(sorted(pids)),
        instances=tuple(status.InstanceStatus.of(gpu.id, instance, faults, on_gpu) for instance in gpu.instances),
        old_shape=next((r.old_shapes[gpu.id] for r in observed.reports if gpu.id in r.old_shapes), None),
        graphics_only=tuple(sorted(pids - computing)),
        missing=gpu.missing,
        memory_bytes=gpu.memory_bytes,
        health_unknown=observed.capabilities.kubernetes and not is_checked,
        excluded=any(gpu.id in report.excluded for report in observed.reports),
        not_offered=next((r.not_offered[gpu.id] for r in observed.reports if gpu.id in r.not_offered), None),
        resets_with=observed.reset_peers.get(gpu.id, ()),
        late_processes=(
            *late_processes([Atom(gpu.id)], ledger.released, holds, observed),
            *unlisted_processes(gpu.id, observed),
        ),
    )


def _pods(gpu: Gpu, observed: Observation) -> tuple[PodStatus, ...] | None:
    pods = observed.pods
    if not observed.capabilities.kubernetes:
        return ()
    if isinstance(pods, Unknown) or isinstance(observed.checkpoint, Unknown):
        return None
    held: dict[str, set[str]] = defaultdict(set)
    for grant in grants_by_uid(observed):
        placed = atom_of(grant.device_id, observed.inventory)
        if placed and placed.gpu == gpu.id and is_active(grant.pod, pods):
            held[grant.pod].add(str(placed))
    statuses = (PodStatus(pods[uid].name, tuple(sorted(atoms)), pods[uid].static) for uid, atoms in held.items())
    return tuple(sorted(statuses, key=lambda pod: pod.name))
