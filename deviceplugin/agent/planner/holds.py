"""The life of an allocation.

    waiting --its units are there--> binding --its files are seen--> bound
                                        '----------no longer wanted----'--> departing --workload gone--> (dropped)

Each arrow is one ledger write, and files are written or removed only between two of them. So a crash
never leaves a spec that the ledger does not know, or an event whose files are not as it says.
"""

import functools
from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.agent.planner.admission import admit
from deviceplugin.agent.planner.draft import CONFIRMING, Draft
from deviceplugin.agent.planner.moves import MARKED
from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.agent.planner.reasons import summary
from deviceplugin.agent.planner.workload import OtherHolds, started_late, used_by_hold, used_on_host
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Allocation, OwnerRecord, Release, Released, TerminatingAllocation
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.model.status import Blocker
from deviceplugin.model.workload import binds_in, new_bind

_ROUND_GAP = 0.2  # one look at /proc can miss a process that is just forking or executing
_RETRY = 1
_RESYNC = 5  # while the agent watches each process that is waited for
_LATE_SECONDS = 600  # for how long a job can start late and be known without a context
_REMOVING = "RemovingFiles"


def recall(records: tuple[Release, ...], described: dict[str, Allocation]) -> tuple[TerminatingAllocation, ...]:
    """Without a ledger, the records still know what had not left."""

    def succeeded(old: Allocation) -> bool:  # a spec of that id is then not one to remove
        new = described.get(old.id, old)
        return (new.atoms, new.is_hold) != (old.atoms, old.is_hold)

    terminating = [
        TerminatingAllocation(r.allocation, r.reported or succeeded(r.allocation)) for r in records if r.allocation
    ]
    bindings = {(old.id, old.assignment.digest): old for record in records for old in record.bindings}
    return (*terminating, *(TerminatingAllocation(old, succeeded(old), delayed=True) for old in bindings.values()))


def adopt_described(draft: Draft) -> None:
    """A spec that the ledger does not know may be in use, so it counts as bound."""
    removing = {departure.allocation.id for departure in draft.terminating if not departure.files_removed}
    for key, described in draft.seen.described.items():
        known = draft.allocations.get(key)
        if key not in removing and (known is None or known.state == "waiting"):
            draft.allocations[key] = replace(described, state="bound")


def apply_wishes(draft: Draft) -> None:
    before = draft.allocations
    draft.allocations, refusals = admit(replace(draft.before, allocations=before), draft.seen)
    for key, old in before.items():
        new = draft.allocations.get(key)
        if old.state != "waiting" and (new is None or new.state == "waiting"):
            draft.terminating.append(TerminatingAllocation(old))
    draft.refusals = refusals


def report_refusals(draft: Draft) -> None:
    for key, refusal in draft.refusals.items():
        if draft.before.refusals.get(key) != refusal:
            wish = refusal.assignment
            draft.emit("AllocationFailed", refusal.message, wish, wish.devices, refusal.reason)


def advance_terminating(draft: Draft, records: tuple[Release, ...]) -> None:
    began = {(r.allocation.id, r.allocation.assignment.digest): r.time for r in records if r.allocation}
    staying = OtherHolds([other for other in draft.allocations.values() if other.is_hold and other.state != "waiting"])
    unsent = {event.allocation for event in draft.before.events if event.sequence > draft.seen.journaled}
    wanted_owner = functools.cache(draft.wanted_owner)
    remaining = []
    for number, departure in enumerate(draft.terminating):
        old = departure.allocation
        # Files are removed after the ledger shows the departure, so only then does their absence count.
        stored = number < len(draft.before.terminating)
        gone = departure.files_removed or (stored and old.id not in draft.seen.files_present)
        if not old.is_hold:
            remaining += _binding_departure(draft, departure, files_gone=gone)
            continue
        if gone and not departure.files_removed:
            _released(draft, old)
        blockers = _hold_blockers(draft, departure, staying)
        if not blockers:
            draft.released.append(Released(old.id, old.atoms, tuple(sorted(old.marks)), draft.seen.now))
        elif old.id in draft.seen.forced and blockers[0].reason not in (_REMOVING, CONFIRMING.reason):
            draft.emit("ReleaseForced", f"released by force despite: {summary(blockers)}", old.assignment, old.atoms)
        else:
            to = min(map(wanted_owner, draft.units_under(old)))
            time = began.get((old.id, old.assignment.digest), draft.seen.now)
            reported = departure.files_removed and old.id not in unsent
            record = Release(
                atoms=old.atoms,
                generation=old.assignment.generation,
                time=time,
                source=Owner.HOLD,
                to=to,
                allocation=old,
                reported=reported,
            )
            draft.pending.append((record, blockers))
            remaining.append(replace(departure, files_removed=gone))
            _alarm_if_stuck(draft, old, time, blockers)
    draft.terminating = remaining


def forget_released(draft: Draft) -> None:
    """Else a tmux session that a hold once started would keep its GPU with every later command."""
    seen, holds, kept = draft.seen, draft.holds_in_use(), []
    for old in draft.released:
        late = tuple(started_late([old], holds, seen))
        if old.id not in seen.forced:
            if late or isinstance(seen.processes, Unknown) or seen.now - old.time < _LATE_SECONDS:
                kept.append(old)
        elif late:
            message = f"released by force despite: {summary(late)}"
            draft.emit("ReleaseForced", message, Assignment(id=old.id, devices=old.atoms), old.atoms)
    draft.released = kept


def _alarm_if_stuck(draft: Draft, old: Allocation, since: float, blockers: tuple[Blocker, ...]) -> None:
    key, age = f"hold {old.id} {old.assignment.digest}", draft.seen.now - since
    if age < draft.seen.capabilities.stuck_after:
        draft.look_again(draft.seen.capabilities.stuck_after - age)
    elif blockers != (CONFIRMING,) or key in draft.before.alarms:
        message = f"{old.atoms[0]} has not left hold {old.id} after {age:.0f} s: {summary(blockers)}"
        remedy = f"end that, or use `gpuplug release {old.id} --force`"
        draft.alarm(key, "HoldReleaseStuck", blockers[0].reason, f"{message}; {remedy}", old.atoms)


def _released(draft: Draft, old: Allocation) -> None:
    if old.state == "bound":
        draft.emit("AllocationReleased", f"{old.id} is released", old.assignment, old.atoms)


def _serves(unit: OwnerRecord, binding: Allocation) -> bool:
    return unit.offered and unit.owner == binding.assignment.binding


def _binding_departure(
    draft: Draft, departure: TerminatingAllocation, *, files_gone: bool
) -> list[TerminatingAllocation]:
    """A binding to a front end is reported released when its atoms are free, and not at all if they stay."""
    units = [draft.units[unit] for unit in draft.units_under(departure.allocation)]
    stays = all(_serves(unit, departure.allocation) for unit in units)
    if not files_gone or any(unit.leaving_since for unit in units):
        return [replace(departure, files_removed=files_gone, delayed=departure.delayed or not stays)]
    if not (stays and departure.delayed):
        _released(draft, departure.allocation)
    return []


def _hold_blockers(draft: Draft, departure: TerminatingAllocation, staying: OtherHolds) -> tuple[Blocker, ...]:
    old, look = departure.allocation, draft.seen.usage
    if not departure.files_removed or look is None:
        return (Blocker(_REMOVING, f"removing the spec and env file of {old.id}"),)
    if blockers := tuple(used_by_hold(old, staying, draft.seen)):
        _look_again_for(draft, blockers)
        return blockers
    key = f"{old.id} {old.assignment.digest} {old.atoms}"
    if draft.confirmed(key, look, _ROUND_GAP):
        return ()
    due = draft.timers.clean[key][0] + _ROUND_GAP
    draft.timers = replace(draft.timers, afresh_from=min(due, draft.timers.afresh_from))
    return (CONFIRMING,)


def _look_again_for(draft: Draft, blockers: tuple[Blocker, ...]) -> None:
    draft.look_again(_RESYNC if all(blocker.pids for blocker in blockers) else _RETRY)


def advance_bindings(draft: Draft, *, holds: bool) -> None:
    removing = {departure.allocation.id for departure in draft.terminating if not departure.files_removed}
    pending: OverlapIndex[tuple[Release, tuple[Blocker, ...]]] = OverlapIndex()
    for record, why in draft.pending:
        pending.add(map(atom, record.atoms), (record, why))
    others = OtherHolds(draft.holds_in_use())
    for key, allocation in draft.allocations.items():
        if allocation.is_hold != holds:
            continue
        if allocation.state == "waiting" and key in removing:
            draft.waiting[key] = (Blocker(_REMOVING, f"removing the earlier files of {key}"),)
        elif allocation.state == "waiting":
            near = list(pending.near(allocation.parsed))
            draft.waiting[key] = _binding_blockers(draft, allocation, near)
            if holds and not draft.waiting[key]:
                draft.waiting[key] = _host_blockers(draft, allocation, others)
            if not draft.waiting[key]:
                binds = (*_earlier_binds(draft, allocation), new_bind(draft.seen.fresh_epoch, key)) if holds else ()
                draft.allocations[key] = replace(allocation, state="binding", binds=binds)
                if holds and near:
                    _take_from_departures(draft, allocation)
        elif allocation.state == "binding" and draft.has_current_files(allocation):
            draft.allocations[key] = replace(allocation, state="bound")
            draft.emit("AllocationBound", f"{key} is bound", allocation.assignment, allocation.atoms)


def _in_the_way(leaving: Allocation, allocation: Allocation) -> bool:
    return leaving.is_hold and any(a.overlaps(b) for a in allocation.parsed for b in leaving.parsed)


def _goes_on(leaving: Allocation, allocation: Allocation) -> bool:
    """A hold does not wait for itself, unless it grows out of a slot, whose GPU may carry other holds' contexts."""
    shared = {held.gpu for held in leaving.parsed if held.slot is not None}
    return leaving.id == allocation.id and not any(a.gpu in shared and a.slot is None for a in allocation.parsed)


def _binding_blockers(
    draft: Draft, allocation: Allocation, pending: list[tuple[Release, tuple[Blocker, ...]]]
) -> tuple[Blocker, ...]:
    units, force = draft.units_under(allocation), allocation.assignment.force
    if allocation.is_hold:
        entries = {str(unit): draft.units[unit] for unit in units}
        absent = {
            name for name, unit in entries.items() if unit.owner in KUBELET_PLUGINS or (unit.forced and not force)
        }
        blockers = [MARKED] * (draft.seen.marker and not force)
    else:
        absent, blockers = {str(unit) for unit in units if not _serves(draft.units[unit], allocation)}, []
    for record, why in pending:
        leaving = record.allocation
        if leaving is None:
            blockers += why if record.atoms[0] in absent else ()
        elif not allocation.is_hold:
            blockers += why if units & draft.units_under(leaving) else ()
        elif _in_the_way(leaving, allocation) and not _goes_on(leaving, allocation):
            # Force overrides a workload. It does not race the removal of a spec, or a move that is about to end.
            blockers += [b for b in why if not force or b.reason in (_REMOVING, CONFIRMING.reason)]
    return tuple(dict.fromkeys(blockers)) or ((CONFIRMING,) if absent else ())


def _host_blockers(draft: Draft, allocation: Allocation, others: OtherHolds) -> tuple[Blocker, ...]:
    blockers = tuple(dict.fromkeys(used_on_host(allocation, others, draft.seen)))
    if not blockers:
        return ()
    if not allocation.assignment.force:
        _look_again_for(draft, blockers)
        _alarm_if_blocked(draft, allocation, blockers)
        return blockers
    if not any(draft.units[unit].forced for unit in draft.units_under(allocation)):  # else the journal has it
        message = f"taken by force despite: {summary(blockers)}"
        draft.emit("ReleaseForced", message, allocation.assignment, allocation.atoms)
    return ()


def _alarm_if_blocked(draft: Draft, allocation: Allocation, blockers: tuple[Blocker, ...]) -> None:
    """Its GPUs serve nobody meanwhile."""
    seen, key = draft.seen, f"blocked {allocation.id}"
    since = draft.timers.blocked[key] = seen.timers.blocked.get(key, seen.clock)
    if seen.clock - since >= seen.capabilities.stuck_after or key in draft.before.alarms:
        message = f"hold {allocation.id} cannot bind: {summary(blockers)}; end that, or use --force"
        draft.alarm(key, "HoldBlocked", blockers[0].reason, message, allocation.atoms)


def _earlier_binds(draft: Draft, allocation: Allocation) -> Iterable[str]:
    """A hold that does not wait for its earlier self answers for that one's workload from now on."""
    earlier = (departure.allocation for departure in draft.terminating if departure.allocation.id == allocation.id)
    binds = [bind for old in earlier if _in_the_way(old, allocation) for bind in old.binds]
    running = () if isinstance(draft.seen.processes, Unknown) else draft.seen.processes
    left = {
        mark for old in draft.released if old.id == allocation.id and _overlaps(old, allocation) for mark in old.marks
    }
    return dict.fromkeys([*binds, *binds_in(mark for process in running for mark in left & process.marks)])


def _overlaps(old: Released, allocation: Allocation) -> bool:
    return any(atom(name).overlaps(held) for name in old.atoms for held in allocation.parsed)


def _take_from_departures(draft: Draft, allocation: Allocation) -> None:
    remaining = []
    for departure in draft.terminating:
        old = departure.allocation
        if old.is_hold and old.id == allocation.id:  # the same workload goes on with these atoms
            old = replace(old, atoms=tuple(held for held in old.atoms if held not in allocation.atoms))
        elif _in_the_way(old, allocation):
            message = f"taken by force from the workload of hold {old.id}"
            draft.emit("ReleaseForced", message, allocation.assignment, old.atoms)
        if old.atoms:
            remaining.append(replace(departure, allocation=old))
    draft.terminating = remaining
