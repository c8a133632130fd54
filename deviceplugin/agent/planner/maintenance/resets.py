"""The holds whose action is a reset: those of GPUHolds, and the agent's own for a repair."""

from msgspec.structs import replace

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.maintenance.own_holds import ask_for_blockers, is_ready
from deviceplugin.model.assignments import OWN_SOURCE, Action
from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.ledger import Ended, EventType, TerminatingAllocation
from deviceplugin.model.maintenance import RepairRecord, ResetJob


def look_for_blockers(draft: Draft) -> None:
    """Admission needs them for each new reset."""
    decided = {*draft.allocations, *draft.ended}
    for request in draft.observed.desired.assignments:
        if request.action == Action.RESET and request.id not in decided:
            refusal = draft.refusals.get(request.id)
            if refusal is None or refusal.assignment.digest != request.digest:
                ask_for_blockers(draft, (parsed.gpu for parsed in map(Atom.parse, request.devices) if parsed))


def next_job(draft: Draft) -> ResetJob | None:
    known = {gpu.id: gpu for gpu in draft.observed.gpus}
    for key, hold in draft.allocations.items():
        if hold.assignment.action != Action.RESET or not is_ready(draft, key):
            continue
        job = ResetJob(key, tuple(known.get(gpu_id) or Gpu(id=gpu_id, index=gpu_id) for gpu_id in hold.atoms))
        if hold.assignment.source == OWN_SOURCE:
            # A repair counts from its start, so that one which takes the agent or the node down is bounded too.
            record = draft.repairs.get(job.gpus[0].id, RepairRecord())
            draft.repairs[job.gpus[0].id] = replace(record, times=(*record.times, draft.observed.now))
        draft.emit(EventType.RESET_STARTED, f"{_named(job)}: empty, and being reset", hold.assignment, hold.atoms)
        return job
    return None


def finish(draft: Draft) -> None:
    """Reports the outcome of a reset. A GPUHold still asks for its hold, so the ledger remembers that it has ended."""
    state = draft.observed.job
    if not (state and state.done and isinstance(job := state.job, ResetJob)):
        return
    stored = draft.before.allocations.get(job.hold)
    request, atoms = stored.assignment if stored else None, tuple(gpu.id for gpu in job.gpus)
    if failure := next(iter(state.failures.values()), None):
        message = f"{_named(job)}: the reset has failed: {failure.message}"
        draft.emit(EventType.RESET_FAILED, message, request, atoms, "ResetFailed")
    else:
        message = f"{_named(job)}: reset and checked"
        draft.emit(EventType.RESET_SUCCEEDED, message, request, atoms)
    hold = draft.allocations.get(job.hold)
    if hold and hold.has_files and hold.assignment.source != OWN_SOURCE:
        del draft.allocations[job.hold]
        draft.terminating.append(TerminatingAllocation(hold))
        draft.ended[job.hold] = Ended(
            hold.assignment, draft.observed.now, "failed" if failure else "succeeded", message
        )


def _named(job: ResetJob) -> str:
    return f"GPU {', '.join(gpu.index for gpu in job.gpus)}"
