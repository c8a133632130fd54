"""One pass: a pure function from all that was observed to all that is to be done.

Effects are small and idempotent, and each is ordered so that a crash after it is safe. Whatever depends
on an effect's success waits for the next pass, which observes it.
"""

from deviceplugin.agent.planner import fabric, holds, moves
from deviceplugin.agent.planner.admission import silent_sources
from deviceplugin.agent.planner.claims import doubt_about_claims
from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.intruders import report_intruders
from deviceplugin.agent.planner.observation import (
    Errand,
    Evict,
    Journal,
    Observation,
    Plan,
    RemoveFiles,
    RemoveMarker,
    RemoveSlice,
    SaveLedger,
    SaveReleases,
    SetReleasesAside,
    Step,
    WriteFiles,
)
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Ledger, Release


def plan(seen: Observation) -> Plan:
    records = seen.releases
    if isinstance(records, Unknown):
        return Plan(steps=(SetReleasesAside(),), ledger=seen.ledger)
    if seen.ledger is None and seen.inventory is None and (isinstance(seen.wishes, Unknown) or not seen.wishes):
        return Plan()
    if seen.ledger is None and doubt_about_claims(seen):
        return Plan(again_in=1)
    before = seen.ledger or Ledger(
        version=1, epoch=seen.fresh_epoch, sequence=0, units={}, terminating=holds.recall(records, seen.described)
    )
    draft = Draft(before, seen)

    for path, problem in silent_sources(seen.wanted, draft.before).items():
        draft.alarm(f"{path}: {problem}", "AssignmentsUnreadable", "AssignmentsFileUnreadable", problem)
    if seen.marker:
        draft.alarm("marker", "KubernetesReleasesUnreadable", moves.MARKED.reason, moves.MARKED.message)
    if seen.ledger is None:
        moves.recall_dra(draft)
    fabric.follow_wishes(draft)
    holds.adopt_described(draft)
    holds.apply_wishes(draft)
    moves.list_units(draft)
    moves.take_from_front_ends(draft, records)
    holds.forget_released(draft)
    holds.advance_terminating(draft, records)
    holds.advance_bindings(draft, holds=True)
    moves.settle_units(draft)
    holds.advance_bindings(draft, holds=False)
    holds.report_refusals(draft)
    report_intruders(draft)
    fabric.forget_detached(draft)
    unmark = seen.marker and moves.marker_can_go(draft)

    ledger = draft.ledger()
    steps = _steps(draft, ledger, records) + (RemoveMarker(),) * unmark
    return Plan(
        steps=steps,
        errands=_errands(draft, ledger),
        ledger=ledger,
        pending=tuple(draft.pending),
        waiting=draft.waiting,
        timers=draft.timers,
        again_in=draft.again_in,
    )


def _steps(draft: Draft, ledger: Ledger, stored: tuple[Release, ...]) -> tuple[Step, ...]:
    def key(record: Release) -> object:
        return record.source, record.atoms, record.allocation and record.allocation.id

    pending = tuple(record for record, _ in draft.pending)
    steps: list[Step] = []
    if ledger != draft.seen.ledger:
        # Until the ledger is written, the moves that it ends are still pending.
        known = (*pending, *draft.begun)
        current = set(map(key, known))
        during = (*known, *(record for record in stored if key(record) not in current))
        on_disk = {key(record): record for record in stored}
        if any(on_disk.get(key(record)) != record for record in during):
            steps.append(SaveReleases(stored := during))
        steps.append(SaveLedger(ledger))
    if pending != stored:
        steps.append(SaveReleases(pending))
    return tuple(steps)


def _errands(draft: Draft, ledger: Ledger) -> tuple[Errand, ...]:
    seen = draft.seen
    filed = {key: allocation for key, allocation in ledger.allocations.items() if allocation.state != "waiting"}
    errands: list[Errand] = []
    if unsent := tuple(event for event in ledger.events if event.sequence > seen.journaled):
        errands.append(Journal(unsent))
    errands += [RemoveFiles(key) for key in sorted(seen.files_present - filed.keys())]
    current = {key for key, allocation in filed.items() if draft.has_current_files(allocation)}
    errands += [WriteFiles(allocation) for key, allocation in filed.items() if key not in current]
    # Files that are still to be rewritten or removed may name the slice, and that errand can fail.
    sliced = (seen.files_present - current) | {key for key, allocation in filed.items() if allocation.limits}
    errands += map(RemoveSlice, sorted(seen.slices - sliced - {d.allocation.id for d in ledger.terminating}))
    return (*errands, *map(Evict, draft.evictions.values()))
