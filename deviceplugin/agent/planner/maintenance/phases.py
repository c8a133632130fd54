"""Maintenance is a hold: it takes its GPUs by the same move as any other, and grants them to nobody.

The agent asks for such holds itself, for the GPU Operator (`operator.py`), a repair (`repairs.py`) and a MIG layout
(`mig_manager.py`). They are worked out anew in each reconcile, from what is observed, and then admitted like any other
assignment. A GPUHold can ask for a reset too (`resets.py`).

    asked for --admitted, moved--> bound --job starts--> running --outcome is stored--> terminating

A *job* changes the hardware on another thread, one at a time. Three rules make that safe:

1. A job starts only for a hold that the stored ledger shows as bound, and whose units no pod can be using.
2. The hold keeps its units until the job has ended, even if it is released meanwhile (`holds.py`).
3. A job leaves no record of its progress. After a kill its hold is still bound, and the next job starts from what the
   hardware has then.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.maintenance import mig_manager, operator, repairs, resets
from deviceplugin.agent.planner.maintenance.own_holds import requested
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom
from deviceplugin.model.maintenance import LayoutChange


def request_holds(draft: Draft) -> list[LayoutChange]:
    """Adds the agent's own holds to what is desired. Returns the MIG changes that wait for theirs, or need none."""
    observed = draft.observed
    for_operator = operator.request(draft)
    for_repair = repairs.request(draft, paused=bool(for_operator))
    for_layouts, changes = mig_manager.request(draft, paused=bool(for_operator))
    # A MIG change can wait for days, so it gives way to a reset or a driver swap.
    urgent = _gpus_for_maintenance(draft, for_repair)
    for_layouts = [hold for hold in for_layouts if urgent.isdisjoint(_gpus_of(hold))]
    own = {hold.id: hold for hold in (*for_operator, *for_repair, *for_layouts) if not _replaces_bound(draft, hold)}
    if observed.job and not observed.job.done:
        own |= {hold.id: hold for hold in requested(draft) if hold.id in observed.job.job.holds}
    for assignment in observed.desired.assignments:  # Somebody's hold keeps its id, however it is named.
        own.pop(assignment.id, None)
    if own:
        desired = replace(observed.desired, assignments=(*observed.desired.assignments, *own.values()))
        draft.observed = replace(observed, desired=desired)
    resets.look_for_blockers(draft)  # also for a repair that has queued
    return changes


def _gpus_for_maintenance(draft: Draft, for_repair: list[Assignment]) -> set[str]:
    asked = (one for one in draft.observed.desired.assignments if one.action and one.id not in draft.ended)
    refused = {(old.id, old.digest) for old in draft.before.refused.values()}
    standing = [one for one in asked if (one.id, one.digest) not in refused]
    return {gpu_id for hold in (*standing, *for_repair) for gpu_id in _gpus_of(hold)}


def _gpus_of(hold: Assignment) -> set[str]:
    return {parsed.gpu for parsed in map(Atom.parse, hold.devices) if parsed}


def _replaces_bound(draft: Draft, hold: Assignment) -> bool:
    """Such a hold is asked for once the old one has ended. An edit cannot queue, and a refused one ends nothing."""
    old = draft.allocations.get(hold.id)
    return old is not None and old.has_files and old.assignment.devices != hold.devices


def start_job(draft: Draft, changes: list[LayoutChange]) -> None:
    repairs.report_starts(draft)
    if draft.observed.job is None and not draft.close_nvml:
        draft.job = resets.next_job(draft) or mig_manager.next_job(draft, changes)
