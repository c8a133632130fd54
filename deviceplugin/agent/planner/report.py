"""A pass, as people see it."""

from collections import defaultdict
from collections.abc import Callable

from deviceplugin.agent.planner.claims import doubt_about_claims
from deviceplugin.agent.planner.fabric import echoes
from deviceplugin.agent.planner.holders import grants_by_uid, is_active
from deviceplugin.agent.planner.observation import Capabilities, Observation, Plan
from deviceplugin.agent.planner.workload import late_processes, started_late
from deviceplugin.model.atoms import Atom, atom, atom_of
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.status import (
    AssignmentStatus,
    Blocker,
    FabricStatus,
    GpuStatus,
    InstanceStatus,
    PodStatus,
    ReleaseStatus,
    Status,
)

_JOURNAL_FULL = Blocker("JournalFull", "the journal is full of events that --events-url has not acknowledged")
_NO_DRIVER = Blocker("DriverUnavailable", "the driver does not answer, so its devices cannot be checked")


def report(
    seen: Observation, plan: Plan, file_errors: dict[str, str], problems: list[str], env_file: Callable[[str], str]
) -> Status:
    ledger = plan.ledger
    if ledger is None:
        doubt = doubt_about_claims(seen)
        return Status(
            version=1, problems=(*([f"the ledger cannot be rebuilt yet: {doubt}"] if doubt else []), *problems)
        )
    # Events are the record of a bind, so it shows only when the journal has its event.
    unsent = {
        event.allocation
        for event in ledger.events
        if event.sequence > seen.journaled and event.type == "AllocationBound"
    }
    assignments = []
    for key, allocation in ledger.allocations.items():
        bound, wish = allocation.state == "bound" and key not in unsent, allocation.assignment
        errors = (Blocker("FilesNotWritten", file_errors[key]),) if key in file_errors else ()
        assignments.append(
            AssignmentStatus(
                id=key,
                binding=wish.binding,
                generation=wish.generation,
                source=wish.source,
                atoms=allocation.atoms,
                state="bound" if bound else "waiting",
                waiting_for=plan.waiting.get(key, ()) + errors,
                env_file=env_file(key) if bound else None,
                cgroup_parent=allocation.slice if bound else None,
            )
        )
    for key, refusal in ledger.refusals.items():
        wish = refusal.assignment
        assignments.append(
            AssignmentStatus(
                id=key,
                binding=wish.binding,
                generation=wish.generation,
                source=wish.source,
                atoms=wish.devices,
                state="refused",
                reason=refusal.reason,
                message=refusal.message,
            )
        )
    for wish in (a for a in seen.wanted.assignments if a.id not in ledger.allocations and a.id not in ledger.refusals):
        why = _JOURNAL_FULL if seen.journal_full else _NO_DRIVER
        atoms = tuple(map(str, filter(None, map(Atom.parse, wish.devices))))
        assignments.append(
            AssignmentStatus(
                id=wish.id,
                binding=wish.binding,
                generation=wish.generation,
                source=wish.source,
                atoms=atoms,
                state="waiting",
                waiting_for=(why,),
            )
        )
    releases = tuple(
        ReleaseStatus(r.atoms, r.source, r.to, r.time, blockers, r.allocation.id if r.allocation else None)
        for r, blockers in plan.pending
    )
    alarms = (f"{event.type}: {event.message}" for event in ledger.alarms.values())
    gpus = tuple(_gpu(gpu, ledger, seen) for gpu in (seen.inventory.gpus if seen.inventory else ()))
    said = echoes(seen, plan)
    fabric = tuple(
        FabricStatus(uuid, w.pool, w.device, said[uuid].state, said[uuid].why) for uuid, w in ledger.fabric.items()
    )
    return Status(
        version=1,
        gpus=gpus,
        assignments=tuple(assignments),
        releases=releases,
        problems=(*alarms, *problems),
        capabilities=_capabilities(seen.capabilities),
        fabric=fabric,
        node=seen.capabilities.node,
        late_holds=tuple(old.id for old in ledger.released if any(started_late([old], ledger.holds_in_use, seen))),
    )


def _capabilities(capabilities: Capabilities) -> tuple[str, ...]:
    if capabilities.unprivileged:
        return ()
    claims = {
        "cdi": not capabilities.no_specs,
        "devices.limits": not capabilities.no_slices,
        "binding.kubernetes": capabilities.kubernetes,
        "binding.dra": capabilities.kubernetes,
    }
    return tuple(name for name, able in claims.items() if able)


def _gpu(gpu: Gpu, ledger: Ledger, seen: Observation) -> GpuStatus:
    listed = seen.contexts.get(gpu.id)
    contexts = None if isinstance(listed, Unknown) else listed
    pids = {context.pid for context in contexts or ()}
    computing = {context.pid for context in contexts or () if context.compute}
    faults = {where: why for report in reversed(seen.reports) for where, why in report.faults.items()}
    if gpu.fault:  # where no front end runs, the agent's own scan is all that is known
        faults.setdefault(gpu.id, gpu.fault)
    return GpuStatus(
        id=gpu.id,
        index=gpu.index,
        name=gpu.name,
        fault=faults.get(gpu.id),
        owners={name: unit.owner for name, unit in ledger.units.items() if atom(name).gpu == gpu.id},
        holds=tuple(
            key
            for key, allocation in ledger.allocations.items()
            if allocation.is_hold and allocation.state != "waiting" and any(a.gpu == gpu.id for a in allocation.parsed)
        ),
        pods=_pods(gpu, seen),
        processes=None if contexts is None else tuple(sorted(pids)),
        instances=tuple(InstanceStatus.of(gpu.id, instance, faults, contexts) for instance in gpu.instances),
        old_shape=next((r.old_shapes[gpu.id] for r in seen.reports if gpu.id in r.old_shapes), None),
        graphics_only=tuple(sorted(pids - computing)),
        missing=gpu.missing,
        excluded=any(gpu.id in report.excluded for report in seen.reports),
        not_offered=next((r.not_offered[gpu.id] for r in seen.reports if gpu.id in r.not_offered), None),
        late_processes=tuple(late_processes([Atom(gpu.id)], ledger.released, ledger.holds_in_use, seen)),
    )


def _pods(gpu: Gpu, seen: Observation) -> tuple[PodStatus, ...] | None:
    if not seen.capabilities.kubernetes:
        return ()
    if isinstance(seen.pods, Unknown) or isinstance(seen.checkpoint, Unknown):
        return None
    held: dict[str, set[Atom]] = defaultdict(set)
    for grant in grants_by_uid(seen):
        placed = atom_of(grant.device_id, seen.inventory)
        if placed and placed.gpu == gpu.id and is_active(grant.pod, seen.pods):
            held[grant.pod].add(placed)
    pods = (PodStatus(seen.pods[uid].name, tuple(sorted(map(str, held[uid]))), seen.pods[uid].static) for uid in held)
    return tuple(sorted(pods, key=lambda pod: pod.name))
