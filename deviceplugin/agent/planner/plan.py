"""The planner: a pure function from one observation to the actions of one reconcile.

No decision counts on an action of its own reconcile having worked. Whatever depends on an action waits for the
reconcile that observes its result. docs/dev/ownership.md has the protocol that the planner follows.

The phases edit one `Draft` of the next ledger, so each sees what those before it have decided.

First they work out what exists and what is wanted:

1. Recover DRA's units, if the ledger was lost. This precedes 5, which enters a GPU that has no entry as the device
   plugin's, and an instance as its GPU's.
2. Follow the fabric's requests. This precedes 5, which enters no new GPU while an expected one is missing, and 6,
   because a request decides who should own its GPU.
3. Adopt the hold specs that the ledger does not know. This precedes 4, so that admission keeps such a hold or
   terminates it like any other. Otherwise a new hold could be bound over it.
4. Admit the assignments, and terminate the allocations that are no longer wanted. Every later phase derives a unit's
   desired owner from the result, so a refused assignment disturbs no pod. Admission skips the holds that have ended,
   and expiry follows it, so that an edit which lengthens a hold at the last moment counts. The agent's own holds for
   maintenance are asked for just before admission, and a hold whose reset has ended expires with the others.
5. Give every unit an entry. This follows 4, because a GPU instance gets an entry once an allocation names it, and the
   later phases look these entries up.

Then they take units from their old owners:

6. Take units from the kubelet plugins. This precedes 8, which reports a removed binding as released unless one of its
   units is marked as leaving. It precedes 9, which binds a hold to the units that this phase has freed, and otherwise
   shows this phase's blockers as the hold's.
7. Forget the marks of the holds that left long ago, or that `release --force` names. This precedes 8, which remembers
   the marks of a hold that leaves now. Otherwise force would erase those before any ledger had stored them.
8. Advance the terminating allocations. Safety depends on this preceding 9: a new hold waits for a terminating one only
   through the pending release that this phase records.

Then they give units to their new owners, so that a unit which has become free changes owner in the same ledger write:

9. Bind the holds. This precedes 10, so that the ledger which lets a hold's spec be written shows the unit as held.
10. Settle the owner of every unit that no kubelet plugin has. This follows 8, after which it is known whether a hold's
    workload may still be on the unit.
11. Bind the allocations of kubelet plugins. They wait until their units are offered, which 10 decides.

The rest move no unit:

12. Report new refusals, and what queued cordons wait for. Their place decides only the order of the events.
13. Report host processes on the units that pods have, by the owners that 10 has settled.
14. Forget detached fabric GPUs. This deletes entries, so it follows the phases that look entries up.
15. Leave safe mode, if no pod is on any unit that the draft withholds from the kubelet plugins.
16. Start a job of maintenance. This follows 10, which shows whether its hold has all of its units.

The actions come in an order that makes a crash after any of them safe. The ordered ones stop at the first failure:

1. Save the releases that begin or go on, together with those that end. So the ledger never shows a move without a
   record, and the record's list of holders outlives a failed write of the ledger.
2. Save the ledger. This one write changes the owners and stores the events that report the change.
3. Save the releases without those that have ended.
4. Leave safe mode.

The best-effort actions follow. Each carries out what the stored ledger says, so no spec is written, no pod is
evicted and no GPU is reset for a decision that a crash could lose. None depends on another.
"""

from deviceplugin.agent.planner import actions, fabric, holds, lifetime, moves
from deviceplugin.agent.planner.actions import BestEffortAction, OrderedAction, Plan
from deviceplugin.agent.planner.admission import unreadable_sources
from deviceplugin.agent.planner.claims import claims_error
from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.maintenance import phases as maintenance
from deviceplugin.agent.planner.maintenance import resets
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import SAFE_MODE
from deviceplugin.agent.planner.workload import report_intruders
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.ledger import EventType, Ledger, Release
from deviceplugin.model.maintenance import LayoutChange


def plan(observed: Observation) -> Plan:
    releases, before = observed.releases, observed.ledger
    if isinstance(releases, Unknown):
        return Plan(ordered=(actions.EnterSafeMode(),), ledger=before)
    if before is None:
        if observed.inventory is None and not known_or(observed.attach_requests, {}):
            return Plan()  # A first ledger needs a GPU to list.
        if claims_error(observed):
            return Plan(requeue_after=1)
        terminating = holds.recover_terminating(releases, observed.hold_specs)
        before = Ledger(version=1, epoch=observed.random_id, sequence=0, units={}, terminating=terminating)
    draft = Draft(before, observed, releases)

    for path, problem in unreadable_sources(observed.desired, before).items():
        draft.alarm(f"{path}: {problem}", EventType.ASSIGNMENTS_UNREADABLE, "AssignmentsFileUnreadable", problem)
    if observed.safe_mode:  # The keys of alarms are stored in the ledger, so they must not change.
        draft.alarm("marker", EventType.KUBERNETES_RELEASES_UNREADABLE, SAFE_MODE.reason, SAFE_MODE.message)

    if observed.ledger is None:
        moves.recover_dra_units(draft)  # 1
    fabric.follow_requests(draft)  # 2
    holds.adopt_specs(draft)  # 3
    layout_changes = _decide_what_is_wanted(draft)  # 4
    moves.list_units(draft)  # 5

    moves.take_from_kubelet_plugins(draft, releases)  # 6
    holds.forget_released(draft)  # 7
    holds.advance_terminating(draft, releases)  # 8

    holds.advance_bindings(draft, holds=True)  # 9
    moves.settle_owners(draft)  # 10
    holds.advance_bindings(draft, holds=False)  # 11

    holds.report_refusals(draft)  # 12
    holds.report_queued_cordons(draft)
    report_intruders(draft)  # 13
    fabric.forget_detached(draft)  # 14
    leave_safe_mode = observed.safe_mode and moves.can_leave_safe_mode(draft)  # 15
    maintenance.start_job(draft, layout_changes)  # 16

    ledger = draft.ledger()
    ordered = _saves(draft, ledger, releases)
    if leave_safe_mode:
        ordered.append(actions.LeaveSafeMode())
    return Plan(
        ordered=tuple(ordered),
        best_effort=_best_effort_actions(draft, ledger),
        ledger=ledger,
        pending=tuple(draft.pending),
        waiting=draft.waiting,
        kept_from_dra=tuple(str(unit) for unit in draft.units if draft.is_kept_from_dra(unit)),
        close_nvml=draft.close_nvml,
        timers=draft.timers,
        requeue_after=draft.requeue_after,
    )


def _decide_what_is_wanted(draft: Draft) -> list[LayoutChange]:
    before = draft.requests()
    lifetime.follow_ended(draft)
    layout_changes = maintenance.request_holds(draft)
    holds.admit_assignments(draft)
    lifetime.report_changes(draft, before)
    lifetime.expire(draft)
    resets.finish(draft)
    return layout_changes


def _saves(draft: Draft, ledger: Ledger, stored: tuple[Release, ...]) -> list[OrderedAction]:
    def key(release: Release) -> object:
        return release.source, release.atoms, release.allocation and release.allocation.id

    pending = tuple(release for release, _ in draft.pending)
    saves: list[OrderedAction] = []
    if ledger != draft.observed.ledger:
        # Until the ledger is written, the moves that it ends are still pending.
        updated = (*pending, *draft.ending)
        updated_keys = set(map(key, updated))
        interim = (*updated, *(release for release in stored if key(release) not in updated_keys))
        on_disk = {key(release): release for release in stored}
        if any(on_disk.get(key(release)) != release for release in interim):
            saves.append(actions.SaveReleases(interim))
            stored = interim
        saves.append(actions.SaveLedger(ledger))
    if pending != stored:
        saves.append(actions.SaveReleases(pending))
    return saves


def _best_effort_actions(draft: Draft, ledger: Ledger) -> tuple[BestEffortAction, ...]:
    observed = draft.observed
    with_files = {key: allocation for key, allocation in ledger.allocations.items() if allocation.has_files}
    current = {key for key, allocation in with_files.items() if draft.has_current_files(allocation)}
    planned: list[BestEffortAction] = []
    if events := observed.unjournaled(ledger):
        planned.append(actions.AppendToJournal(events))
    planned += map(actions.RemoveFiles, sorted(observed.files_present - with_files.keys()))
    planned += (actions.WriteFiles(allocation) for key, allocation in with_files.items() if key not in current)
    # Files that are still to be rewritten or removed may name the systemd slice, and those actions can fail.
    needed = (observed.files_present - current) | {key for key, allocation in with_files.items() if allocation.limits}
    needed |= {terminating.allocation.id for terminating in ledger.terminating}
    planned += map(actions.RemoveSlice, sorted(observed.systemd_slices - needed))
    if observed.job and observed.job.done:
        planned.append(actions.ForgetJob())
    if draft.job:
        planned.append(actions.StartJob(draft.job))
    return (*planned, *draft.evictions.values())
