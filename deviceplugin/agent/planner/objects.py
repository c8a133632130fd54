"""GPUHolds as one more source of assignments, and what each object is to say of the plan.

The ledger is the agent's copy of the objects that it has last seen. While they are unknown, admission leaves their
holds as they are. So only a deletion that the agent has seen ends a hold, and never an outage.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.agent.planner.actions import Plan
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import summary
from deviceplugin.model.assignments import DesiredState
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.ledger import Ended, Ledger
from deviceplugin.model.objects import (
    OBJECTS,
    Condition,
    HoldObject,
    HoldOutcome,
    HoldStatus,
    Phase,
    is_from_object,
    source_of,
)
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.parsing.times import time_text

_MOST_BLOCKERS = 16  # An object has to stay small.
_KEEP_FINISHED_SECONDS = 3600
_ACCEPTED = Condition(type="Accepted", status="True", reason="Accepted")
_UNDECIDED = Blocker("AgentNotReady", "the agent cannot decide yet; the node's GPUNode lists its problems")


def with_objects(files: DesiredState, objects: tuple[HoldObject, ...] | Unknown, ledger: Ledger | None) -> DesiredState:
    """Adds the objects to what the files ask for. An id belongs to the source that had it first."""
    stored = [*(ended.assignment for ended in ledger.ended.values()), *ledger.requests.values()] if ledger else []
    owners = {request.id: request.source for request in stored}
    unreadable = {
        a.source: f"{a.source}: the id {a.id} is already used in {owners[a.id]}; rename it"
        for a in files.assignments
        if is_from_object(owners.get(a.id, ""))
    }
    assignments = [assignment for assignment in files.assignments if assignment.source not in unreadable]
    owners = {assignment.id: assignment.source for assignment in assignments} | owners
    unknown = {OBJECTS: objects.why} if isinstance(objects, Unknown) else {}
    clashed = ledger.id_clashes if ledger else {}
    id_clashes = clashed if isinstance(objects, Unknown) else {}
    released_by: dict[str, str] = {}
    for found in known_or(objects, ()):
        source, owner = source_of(found.name), owners.get(found.name)
        if found.deleting:
            released_by |= {found.name: found.released_by} if owner == source else {}
        elif found.finished and owner != source:
            continue  # The ledger that knew of its end is lost, and the action must not be done again.
        elif found.assignment is None:
            unknown[source] = found.problem
        elif (digest := found.assignment.digest) in clashed or owner not in (None, source):
            # Like any refusal it stands until the object changes, or the end of the other hold could evict pods.
            message = f"the id {found.name} is already used in {owner}; choose another name"
            unknown[source] = id_clashes[digest] = clashed.get(digest, message)
        else:
            assignments.append(found.assignment)
    return replace(
        files,
        assignments=tuple(assignments),
        unassigned=None if files.main_file in unreadable else files.unassigned,
        unreadable=files.unreadable | unreadable,
        unknown=unknown,
        id_clashes=id_clashes,
        released_by=released_by | files.released_by,
    )


def hold_outcomes(observed: Observation, plan: Plan, status: Status) -> dict[str, HoldOutcome]:
    """By UID. Call only once the plan's ledger is stored, since `let go` and `delete` cannot be undone."""
    return {found.uid: _outcome(found, observed, plan, status) for found in known_or(observed.hold_objects, ())}


def _outcome(found: HoldObject, observed: Observation, plan: Plan, status: Status) -> HoldOutcome:
    source, ledger = source_of(found.name), plan.ledger
    ended = ledger.ended.get(found.name) if ledger else None
    ended = ended if ended and ended.assignment.source == source else None
    if ended and ended.reason in ("succeeded", "failed") and not found.deleting:
        return _after_action(found, ended, observed, plan)
    if found.deleting or ended or found.finished:
        leaving = replace(
            _releasing(source, plan, ended.reason if ended else "released"), observed_generation=found.generation
        )
        if not found.deleting:
            return HoldOutcome(leaving, "delete")
        return HoldOutcome(leaving, "keep" if source in _sources_in_use(observed, ledger) else "let go")

    shown = [assignment for assignment in status.assignments if assignment.source == source]
    admitted = next((assignment for assignment in shown if assignment.state != "refused"), None)
    refusal = next((_refusal(a.reason or "", a.message or "") for a in shown if a.state == "refused"), None)
    if source in observed.desired.unknown:
        refusal = _refusal("invalid-assignment", observed.desired.unknown[source])
    if admitted:  # A refused edit leaves the hold as it was.
        current = _admitted(admitted, refusal or _ACCEPTED, expiring=bool(ledger and found.name in ledger.warned))
    elif refusal:
        current = HoldStatus(phase="Refused", conditions=(refusal, _not_bound("Refused", refusal.message)))
    else:
        undecided = Condition(type="Accepted", status="Unknown", reason=_UNDECIDED.reason, message=_UNDECIDED.message)
        conditions = undecided, replace(undecided, type="Bound")
        current = HoldStatus(phase="Waiting", waiting_for=(_UNDECIDED,), conditions=conditions)
    return HoldOutcome(replace(current, observed_generation=found.generation))


def _after_action(found: HoldObject, ended: Ended, observed: Observation, plan: Plan) -> HoldOutcome:
    """The object shows the outcome once the GPUs have moved on, and stays for a while so that it can be read."""
    source = source_of(found.name)
    if source in _sources_in_use(observed, plan.ledger):
        return HoldOutcome(replace(_releasing(source, plan, ended.reason), observed_generation=found.generation))
    phase: Phase = "Succeeded" if ended.reason == "succeeded" else "Failed"
    complete = Condition(type="Complete", status="True", reason=phase, message=ended.message)
    conditions = _ACCEPTED, _not_bound(phase, ""), complete
    status = HoldStatus(phase=phase, observed_generation=found.generation, conditions=conditions)
    return HoldOutcome(status, "keep" if observed.now - ended.time < _KEEP_FINISHED_SECONDS else "delete")


def _sources_in_use(observed: Observation, ledger: Ledger | None) -> Iterator[str]:
    """Without a ledger, the specs and the stored releases still tell of a workload."""
    yield from (spec.assignment.source for spec in observed.hold_specs.values())
    yield from (r.allocation.assignment.source for r in known_or(observed.releases, ()) if r.allocation)
    if ledger:
        yield from (request.source for request in ledger.requests.values())
        yield from (terminating.allocation.assignment.source for terminating in ledger.terminating)


def _admitted(shown: AssignmentStatus, accepted: Condition, *, expiring: bool) -> HoldStatus:
    waiting_for = shown.waiting_for[:_MOST_BLOCKERS]
    if shown.state != "bound":
        waits = _not_bound(waiting_for[0].reason if waiting_for else "Binding", summary(waiting_for))
        return HoldStatus(
            phase="Waiting",
            devices=shown.atoms,
            queue_position=shown.queue_position or 0,
            waiting_for=waiting_for,
            conditions=(accepted, waits),
        )
    conditions = [accepted, Condition(type="Bound", status="True", reason="Bound", message="no pod can be using it")]
    end = "" if shown.expires_at is None else time_text(shown.expires_at)
    if end:
        soon = Condition(type="Expiring", status="True", reason="EndIsNear", message=f"it expires at {end}")
        conditions.append(soon if expiring else replace(soon, status="False", reason="EndIsNotNear"))
    return HoldStatus(
        phase="Bound",
        devices=shown.atoms,
        bound_at="" if shown.bound_at is None else time_text(shown.bound_at),
        expires_at=end,
        waiting_for=waiting_for,
        env_file=shown.env_file or "",
        conditions=tuple(conditions),
    )


def _releasing(source: str, plan: Plan, cause: str) -> HoldStatus:
    own = [(r, waits) for r, waits in plan.pending if r.allocation and r.allocation.assignment.source == source]
    waiting_for = tuple(blocker for _, waits in own for blocker in waits)[:_MOST_BLOCKERS]
    return HoldStatus(
        phase="Releasing",
        devices=tuple(name for release, _ in own for name in release.atoms),
        waiting_for=waiting_for,
        conditions=(_ACCEPTED, _not_bound(cause.title(), summary(waiting_for))),
    )


def _refusal(reason: str, message: str) -> Condition:
    return Condition(type="Accepted", status="False", reason=reason.title().replace("-", ""), message=message)


def _not_bound(reason: str, message: str) -> Condition:
    return Condition(type="Bound", status="False", reason=reason, message=message)
