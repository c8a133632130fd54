"""Decides which assignments become allocations, and which are refused.

Admission comes before any move, so a refused assignment disturbs no pod. An assignment is one of three kinds:

- Its source is unreadable. Its allocation or refusal stays as it is, because an unreadable file or an API server that
  is down must release nothing. If it is queued, its turn still comes.
- It has the atoms and the binding of its allocation. That is updated in place, if any new limits fit.
- It is new, or asks for something else. It is checked against the allocations that stay, and against the assignments
  admitted before it. The first problem is its refusal, which stands until its source changes. If only other holds are
  in its way, it may queue instead. A waiting hold counts as new again when a GPU that was picked for it is taken.

A refused edit leaves an allocation that has files in place. If an assignment that was admitted before it may have taken
that allocation's atoms or memory, the checks start again.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.agent.planner.checks import Checks, Taken, form_problems, visible_names
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.queueing import Postponed, Queue, in_turn
from deviceplugin.agent.planner.resources import ReservedMemory, growth
from deviceplugin.model.assignments import Assignment, DesiredState
from deviceplugin.model.atoms import Atom
from deviceplugin.model.ledger import Allocation, Ledger, Queued, Refusal
from deviceplugin.model.limits import Limits
from deviceplugin.model.objects import OBJECTS
from deviceplugin.model.status import Blocker


class Admission(Struct, frozen=True):
    """The next ledger's requests. Each mapping goes by id."""

    allocations: dict[str, Allocation]
    refusals: dict[str, Refusal]
    queue: tuple[Queued, ...]
    postponed: dict[str, tuple[Blocker, ...]]  # what the queued and the undecided assignments wait for


class _Settled(Struct, frozen=True):
    """What stands before the new assignments are checked. Each mapping goes by id."""

    allocations: dict[str, Allocation]
    refusals: dict[str, Refusal]


def unreadable_sources(desired: DesiredState, ledger: Ledger) -> dict[str, str]:
    """The assignments files and folders that cannot be read, or that were in use and are missing, with the reason."""
    sources = [request.source for request in ledger.requests.values()]
    if ledger.unassigned is not None:
        sources.append(desired.main_file)
    vanished = (path for path in desired.missing if any(_is_under(source, path) for source in sources))
    advice = "is missing, so nothing from it changes; to release all, restore it with `assignments: []` or empty"
    return desired.unreadable | {path: f"{path} {advice}" for path in vanished}


def has_silent_source(desired: DesiredState) -> Callable[[Assignment], bool]:
    """A test for whether a stored assignment's source says nothing now, so that its absence means nothing."""
    silent = {*desired.unreadable, *desired.missing, *desired.unknown}
    return lambda assignment: any(_is_under(assignment.source, path) for path in silent)


def _is_under(source: str, path: str) -> bool:
    return source == path or source.startswith(f"{path}/")


def admit(ledger: Ledger, observed: Observation) -> Admission:
    checks, is_silent = Checks(ledger, observed), has_silent_source(observed.desired)
    silent = {key for key, old in ledger.requests.items() if is_silent(old)}
    kept = {key: old for key, old in ledger.allocations.items() if key in silent and key not in ledger.ended}
    refusals = _standing_refusals(ledger, observed.desired)
    wanted = [entry.assignment for entry in ledger.queue if entry.assignment.id in silent]
    wanted += (assignment for assignment in observed.desired.assignments if assignment.id not in silent)
    new, in_place = [], []
    for assignment in (a for a in wanted if a.id not in ledger.ended):
        old = ledger.allocations.get(assignment.id)
        is_same = old and _same_request(old, assignment) and not any(form_problems(assignment, observed.capabilities))
        if old and is_same and not checks.has_lost_a_pick(old):
            in_place.append((old, assignment))
        else:
            new.append(assignment)
    staying = {*kept, *(assignment.id for assignment in wanted)}
    reserved = ReservedMemory(old.limits for key, old in ledger.allocations.items() if key in staying)
    # The holds that grow come last, so that one edit can move memory from one hold to another.
    for old, assignment in sorted(in_place, key=_grows):
        reserved.add(old.limits, times=-1)
        if refusal := checks.new_limits(old, assignment, reserved):
            kept[old.id], refusals[old.id] = old, refusal
        else:
            visible = visible_names(old.parsed, observed.inventory) or old.visible
            kept[old.id] = replace(old, assignment=assignment, visible=visible)
        reserved.add(kept[old.id].limits)

    new = in_turn(new, ledger)
    result: Admission | _Settled = _Settled(kept, refusals)
    while isinstance(result, _Settled):
        result = _admit_new(new, result, checks, ledger, observed.now)
    return result


def _standing_refusals(ledger: Ledger, desired: DesiredState) -> dict[str, Refusal]:
    """A single unknown GPUHold has a reason of its own, which replaces its earlier refusal."""
    silent = {*unreadable_sources(desired, ledger), *desired.unknown.keys() & {OBJECTS}}
    standing = (key for key, old in ledger.refused.items() if any(_is_under(old.source, path) for path in silent))
    return {key: ledger.refusals[key] for key in standing if key not in ledger.ended}


def _admit_new(
    new: list[Assignment], settled: _Settled, checks: Checks, ledger: Ledger, now: float
) -> Admission | _Settled:
    """If the checks have to start again, returns what is settled now, with the allocations that outlast their edit."""
    kept, refusals = dict(settled.allocations), dict(settled.refusals)
    admitted, refused = dict(kept), dict(refusals)
    taken, newly_taken, queue = Taken(kept.values() if new else ()), Taken(), Queue()
    was_queued = {entry.assignment.id: entry for entry in ledger.queue}
    postponed = {}
    for assignment in (a for a in new if a.id not in kept):
        key, old = assignment.id, ledger.allocations.get(assignment.id)
        earlier = was_queued.get(key) or (old if old and not old.has_files else None)
        since = earlier.since if earlier and earlier.since is not None else now
        outcome = checks.new_assignment(assignment, taken, queue)
        if isinstance(outcome, Allocation):
            admitted[key] = replace(outcome, since=since)
            taken.add(outcome)
            newly_taken.add(outcome)
            continue
        if isinstance(outcome, Refusal):
            refused[key] = outcome
        elif outcome.queued or key in was_queued:
            queue.add(Queued(assignment, since))
            postponed[key] = outcome.waiting_for
            continue
        elif old is None:
            postponed[key] = outcome.waiting_for
        # A refusal ends an allocation that only waits, or pods would be evicted for what no source asks any more.
        if old and (old.has_files or isinstance(outcome, Postponed)):
            kept[key] = admitted[key] = old
            if isinstance(outcome, Refusal):
                refusals[key] = outcome
            if newly_taken.could_clash(old):
                return _Settled(kept, refusals)
            taken.add(old)
    in_stored_order = {key: admitted[key] for key in ledger.allocations if key in kept}
    return Admission(in_stored_order | admitted, refused, tuple(queue.entries), postponed)


def _same_request(old: Allocation, new: Assignment) -> bool:
    times = {old.assignment.requested_at, new.requested_at} - {None}
    if (old.assignment.binding, old.assignment.action) != (new.binding, new.action) or len(times) > 1:
        return False
    if new.count:
        return old.assignment.count == new.count
    return set(old.parsed) == set(map(Atom.parse, new.devices))


def _grows(edit: tuple[Allocation, Assignment]) -> bool:
    old, new = edit
    more = growth(new.limits or Limits(), old.limits)
    return bool(more.memory or more.hugepages)
