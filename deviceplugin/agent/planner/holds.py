"""The phases that take an allocation through its life. It is a hold, or a binding to a kubelet plugin.

    waiting --its units are ready--> binding --its files are observed--> bound
                                        '----------no longer wanted--------'--> terminating --workload gone--> (dropped)

Each arrow is one ledger write, and files are written or removed only between two of them. So a crash never leaves a
spec that the ledger does not know, or an event whose files are not as it says.

A terminating hold loses its files at once, so that no new container starts. It keeps its units until `workload.py`
finds no process of it in two usage snapshots. The ledger then remembers its marks for a while, as a job can start late.
"""

import functools

from msgspec.structs import replace

from deviceplugin.agent.planner.actions import PendingRelease
from deviceplugin.agent.planner.admission import admit
from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.agent.planner.reasons import (
    CONFIRMING,
    DRA_UNAVAILABLE,
    MAINTENANCE,
    REMOVING_FILES,
    SAFE_MODE,
    summary,
)
from deviceplugin.agent.planner.workload import OtherHolds, started_late, used_by_hold, used_on_host
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import any_overlap, atom
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.ledger import Allocation, EventType, Release, Released, TerminatingAllocation
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.model.status import Blocker
from deviceplugin.model.workload import binds_in, new_bind

# Force overrides a workload. It does not race the removal of a spec, a reset, or a move that is about to end.
_NOT_FORCEABLE = (REMOVING_FILES, MAINTENANCE, CONFIRMING.reason)
# In seconds.
_SNAPSHOT_GAP = 0.2  # One reading of /proc can miss a process that is just forking or executing.
_RETRY = 1
_RESYNC = 5  # applies while the agent polls each process that is waited for
_REMEMBER_RELEASED = 600  # A job that starts later than this is noticed only once it computes.


def recover_terminating(
    releases: tuple[Release, ...], hold_specs: dict[str, Allocation]
) -> tuple[TerminatingAllocation, ...]:
    """For a rebuilt ledger: the stored releases still know which allocations had not left."""

    def has_successor(old: Allocation) -> bool:  # The spec with that id is then the successor's, and must stay.
        new = hold_specs.get(old.id, old)
        return (new.atoms, new.is_hold) != (old.atoms, old.is_hold)

    holds = [
        TerminatingAllocation(r.allocation, r.reported or has_successor(r.allocation)) for r in releases if r.allocation
    ]
    bindings = {(old.id, old.assignment.digest): old for release in releases for old in release.bindings}
    return (*holds, *(TerminatingAllocation(old, has_successor(old), delayed=True) for old in bindings.values()))


def adopt_specs(draft: Draft) -> None:
    """A spec that the ledger does not know may be in use, so its allocation counts as bound."""
    removing = _removing_files(draft)
    for key, described in draft.observed.hold_specs.items():
        known = draft.allocations.get(key)
        if key not in removing and (known is None or known.state == "waiting"):
            draft.allocations[key] = replace(described, state="bound")


def admit_assignments(draft: Draft) -> None:
    """An allocation that has files starts terminating when it is no longer wanted, or a new one takes its id."""
    before = draft.allocations
    admission = admit(replace(draft.before, allocations=before, ended=draft.ended), draft.observed)
    draft.allocations, draft.refusals, draft.queue = admission.allocations, admission.refusals, admission.queue
    draft.waiting |= admission.postponed
    queued_before = {entry.assignment.id for entry in draft.before.queue}
    for request in (entry.assignment for entry in draft.queue if entry.assignment.id not in queued_before):
        draft.emit(EventType.HOLD_QUEUED, summary(draft.waiting[request.id]), request, request.devices)
    for key, old in before.items():
        new = draft.allocations.get(key)
        if old.has_files and (new is None or new.state == "waiting"):
            draft.terminating.append(TerminatingAllocation(old))


def report_refusals(draft: Draft) -> None:
    for key, refusal in draft.refusals.items():
        if draft.before.refusals.get(key) != refusal:
            refused = refusal.assignment
            draft.emit(EventType.ALLOCATION_FAILED, refusal.message, refused, refused.devices, refusal.reason)


def forget_released(draft: Draft) -> None:
    """Otherwise every later command in a tmux session that a hold once started would keep the hold's GPU."""
    observed, holds = draft.observed, draft.holds_in_use()
    kept = []
    for old in draft.released:
        late = tuple(started_late([old], holds, observed))
        if old.id not in observed.forced_releases:
            if late or isinstance(observed.processes, Unknown) or observed.now - old.time < _REMEMBER_RELEASED:
                kept.append(old)
        elif late:
            draft.report_force("released", late, Assignment(id=old.id, devices=old.atoms), old.atoms)
    draft.released = kept


def advance_terminating(draft: Draft, releases: tuple[Release, ...]) -> None:
    """Drops the terminating allocations that have left, and records a pending release for each hold that has not."""
    observed = draft.observed
    began = {(r.allocation.id, r.allocation.assignment.digest): r.time for r in releases if r.allocation}
    staying = OtherHolds([other for other in draft.allocations.values() if other.is_hold and other.has_files])
    unjournaled = {event.allocation for event in observed.unjournaled(draft.before)}
    desired_owner = functools.cache(draft.desired_owner)
    remaining = []
    for position, terminating in enumerate(draft.terminating):
        old = terminating.allocation
        # Files are removed after the stored ledger shows the termination, so only then does their absence count.
        stored = position < len(draft.before.terminating)
        files_gone = terminating.files_removed or (stored and old.id not in observed.files_present)
        if not old.is_hold:
            if unfinished := _terminate_binding(draft, terminating, files_gone=files_gone):
                remaining.append(unfinished)
            continue
        if files_gone and not terminating.files_removed:
            _report_released(draft, old)
        blockers = _terminating_blockers(draft, terminating, staying)
        if not blockers:
            draft.released.append(Released(old.id, old.atoms, tuple(sorted(old.marks)), observed.now))
        elif old.id in observed.forced_releases and blockers[0].reason not in _NOT_FORCEABLE:
            draft.report_force("released", blockers, old.assignment, old.atoms)
        else:
            release = Release(
                atoms=old.atoms,
                generation=old.assignment.generation,
                time=began.get((old.id, old.assignment.digest), observed.now),
                source=Owner.HOLD,
                to=min(map(desired_owner, draft.units_under(old))),
                allocation=old,
                reported=terminating.files_removed and old.id not in unjournaled,
            )
            draft.pending.append((release, blockers))
            remaining.append(replace(terminating, files_removed=files_gone))
            _alarm_if_stuck(draft, old, observed.now - release.time, blockers)
    draft.terminating = remaining


def _terminate_binding(
    draft: Draft, terminating: TerminatingAllocation, *, files_gone: bool
) -> TerminatingAllocation | None:
    """Returns None once a binding to a kubelet plugin has ended.

    If its units leave the kubelet plugin, it is reported as released when they are free, and not at all if that move is
    cancelled.
    """
    old = terminating.allocation
    stays = not _units_not_ready(draft, old)
    if not files_gone or any(draft.units[unit].leaving_since for unit in draft.units_under(old)):
        return replace(terminating, files_removed=files_gone, delayed=terminating.delayed or not stays)
    if not (stays and terminating.delayed):
        _report_released(draft, old)
    return None


def _report_released(draft: Draft, old: Allocation) -> None:
    if old.state == "bound":
        draft.emit(EventType.ALLOCATION_RELEASED, f"{old.id} is released", old.assignment, old.atoms)


def _terminating_blockers(draft: Draft, terminating: TerminatingAllocation, staying: OtherHolds) -> tuple[Blocker, ...]:
    old, usage = terminating.allocation, draft.observed.usage
    if not terminating.files_removed or usage is None:
        return (Blocker(REMOVING_FILES, f"removing the spec and env file of {old.id}"),)
    if draft.observed.job and old.id in draft.observed.job.job.holds:
        return (Blocker(MAINTENANCE, f"the agent is still at work on the GPUs of {old.id}"),)
    if blockers := tuple(used_by_hold(old, staying, draft.observed)):
        _requeue_for(draft, blockers)
        return blockers
    key = f"{old.id} {old.assignment.digest} {old.atoms}"
    if draft.confirm_free(key, usage, _SNAPSHOT_GAP):
        return ()
    since, _ = draft.timers.free_since[key]
    draft.timers = replace(draft.timers, reread_from=min(since + _SNAPSHOT_GAP, draft.timers.reread_from))
    return (CONFIRMING,)


def _alarm_if_stuck(draft: Draft, old: Allocation, age: float, blockers: tuple[Blocker, ...]) -> None:
    key = f"hold {old.id} {old.assignment.digest}"
    if age < draft.observed.capabilities.stuck_after:
        draft.requeue(draft.observed.capabilities.stuck_after - age)
    elif blockers != (CONFIRMING,) or key in draft.before.alarms:
        message = f"{old.atoms[0]} has not left hold {old.id} after {age:.0f} s: {summary(blockers)}"
        remedy = f"end that, or use `gpuplug release {old.id} --force`"
        draft.alarm(key, EventType.HOLD_RELEASE_STUCK, blockers[0].reason, f"{message}; {remedy}", old.atoms)


def advance_bindings(draft: Draft, *, holds: bool) -> None:
    """Takes either the holds or the other allocations one step towards `bound`."""
    removing, others = _removing_files(draft), OtherHolds(draft.holds_in_use())
    pending: OverlapIndex[PendingRelease] = OverlapIndex()
    for release, blockers in draft.pending:
        pending.add(map(atom, release.atoms), (release, blockers))
    for key, allocation in draft.allocations.items():
        if allocation.is_hold != holds:
            continue
        if allocation.state == "waiting" and key in removing:
            draft.waiting[key] = (Blocker(REMOVING_FILES, f"removing the earlier files of {key}"),)
        elif allocation.state == "waiting":
            near = list(pending.near(allocation.parsed))
            draft.waiting[key] = _binding_blockers(draft, allocation, near)
            if holds and not draft.waiting[key]:
                draft.waiting[key] = _host_blockers(draft, allocation, others)
            if not draft.waiting[key]:
                binds = _binds(draft, allocation) if holds else ()
                draft.allocations[key] = replace(allocation, state="binding", binds=binds, bound_at=draft.observed.now)
                if holds and near:
                    _take_from_terminating(draft, allocation)
        elif allocation.state == "binding" and draft.has_current_files(allocation):
            draft.allocations[key] = replace(allocation, state="bound")
            draft.emit(EventType.ALLOCATION_BOUND, f"{key} is bound", allocation.assignment, allocation.atoms)


def report_queued_cordons(draft: Draft) -> None:
    """Their blockers tell a command whether the withdrawal is acknowledged."""
    for release, blockers in (pending for pending in draft.pending if pending[0].source in KUBELET_PLUGINS):
        for cordon in draft.queued_cordons_on(atom(release.atoms[0])):
            draft.waiting[cordon.id] = tuple(dict.fromkeys((*draft.waiting[cordon.id], *blockers)))


def _binding_blockers(draft: Draft, allocation: Allocation, pending: list[PendingRelease]) -> tuple[Blocker, ...]:
    """What an allocation waits for because its units have not left their old owners."""
    not_ready, force = _units_not_ready(draft, allocation), allocation.assignment.force
    blockers = [SAFE_MODE] if draft.observed.safe_mode and allocation.is_hold and not force else []
    for release, waits in pending:
        old = release.allocation
        if old is None:
            if release.atoms[0] in not_ready:
                blockers += waits
        elif not allocation.is_hold:
            if draft.units_under(allocation) & draft.units_under(old):
                blockers += waits
        elif _in_the_way(old, allocation) and not _continues(old, allocation):
            blockers += [blocker for blocker in waits if not force or blocker.reason in _NOT_FORCEABLE]
    if allocation.binding == Owner.DRA and any(map(draft.is_kept_from_dra, draft.units_under(allocation))):
        blockers.append(Blocker(DRA_UNAVAILABLE, f"DRA cannot serve it yet: {draft.dra_unavailable}"))
    if not_ready and not blockers:
        return (CONFIRMING,)
    return tuple(dict.fromkeys(blockers))


def _units_not_ready(draft: Draft, allocation: Allocation) -> set[str]:
    """A hold needs units that have left their kubelet plugin. A binding needs units that its kubelet plugin offers."""
    entries = {str(unit): draft.units[unit] for unit in draft.units_under(allocation)}
    if allocation.is_hold:
        force = allocation.assignment.force
        return {name for name, e in entries.items() if e.owner in KUBELET_PLUGINS or (e.forced and not force)}
    return {name for name, entry in entries.items() if not (entry.offered and entry.owner == allocation.binding)}


def _host_blockers(draft: Draft, hold: Allocation, others: OtherHolds) -> tuple[Blocker, ...]:
    """The host's processes that a hold waits for, once its units have left their old owners."""
    blockers = tuple(dict.fromkeys(used_on_host(hold, others, draft.observed)))
    if not blockers:
        return ()
    if hold.assignment.force:
        if not any(draft.units[unit].forced for unit in draft.units_under(hold)):  # Otherwise it is reported already.
            draft.report_force("taken", blockers, hold.assignment, hold.atoms)
        return ()
    _requeue_for(draft, blockers)
    if hold.assignment.waits_by_design:
        return blockers
    key = f"blocked {hold.id}"  # This deserves an alarm, because the hold's GPUs serve nobody meanwhile.
    if draft.elapsed(key) >= draft.observed.capabilities.stuck_after or key in draft.before.alarms:
        message = f"hold {hold.id} cannot bind: {summary(blockers)}; end that, or use --force"
        draft.alarm(key, EventType.HOLD_BLOCKED, blockers[0].reason, message, hold.atoms)
    return blockers


def _binds(draft: Draft, hold: Allocation) -> tuple[str, ...]:
    """A hold does not wait for an earlier one with its id, so it inherits that one's binds and workload."""
    earlier = (terminating.allocation for terminating in draft.terminating if terminating.allocation.id == hold.id)
    binds = [bind for old in earlier if _in_the_way(old, hold) for bind in old.binds]
    released = (old for old in draft.released if old.id == hold.id and any_overlap(old.parsed, hold.parsed))
    marks = {mark for old in released for mark in old.marks}
    binds += binds_in(mark for process in known_or(draft.observed.processes, ()) for mark in marks & process.marks)
    return (*dict.fromkeys(binds), new_bind(draft.observed.random_id, hold.id))


def _take_from_terminating(draft: Draft, hold: Allocation) -> None:
    """Call for a hold that binds although a terminating one may be on its atoms."""
    remaining = []
    for terminating in draft.terminating:
        old = terminating.allocation
        if old.is_hold and old.id == hold.id:  # The same workload goes on with these atoms.
            old = replace(old, atoms=tuple(held for held in old.atoms if held not in hold.atoms))
        elif _in_the_way(old, hold):
            message = f"taken by force from the workload of hold {old.id}"
            draft.emit(EventType.RELEASE_FORCED, message, hold.assignment, old.atoms)
        if old.atoms:
            remaining.append(replace(terminating, allocation=old))
    draft.terminating = remaining


def _in_the_way(old: Allocation, new: Allocation) -> bool:
    return old.is_hold and any_overlap(old.parsed, new.parsed)


def _continues(old: Allocation, new: Allocation) -> bool:
    """A hold does not wait for itself, unless it grows out of a slot, whose GPU may carry other holds' processes.

    Maintenance shares its GPUs with no workload, and not with earlier maintenance either.
    """
    if old.assignment.action or new.assignment.action:
        return False
    shared = {held.gpu for held in old.parsed if held.slot is not None}
    return old.id == new.id and not any(held.gpu in shared and held.slot is None for held in new.parsed)


def _removing_files(draft: Draft) -> set[str]:
    return {terminating.allocation.id for terminating in draft.terminating if not terminating.files_removed}


def _requeue_for(draft: Draft, blockers: tuple[Blocker, ...]) -> None:
    draft.requeue(_RESYNC if all(blocker.pids for blocker in blockers) else _RETRY)
