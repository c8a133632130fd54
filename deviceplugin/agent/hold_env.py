"""Keeps the values of the holds' variables out of the ledger and the specs, which everybody can read."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from deviceplugin.host import files
from deviceplugin.model.assignments import Assignment, Record
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.state import stored

Variables = dict[str, dict[str, str]]  # by an assignment's id and digest


class HoldEnv(Record, frozen=True):
    """`hold-env.json`, which only the agent can read."""

    version: Literal[1]
    variables: Variables = {}


def load(path: Path) -> Variables:
    """The assignments files have the values too, so a damaged file is not worth stopping for."""
    try:
        return (stored.load(path, HoldEnv) or HoldEnv(1)).variables
    except stored.DamagedError:
        return {}


def save(path: Path, variables: Variables) -> None:
    if variables:
        files.write_if_changed(path, stored.encode(HoldEnv(1, variables)), 0o600)
    else:
        files.remove(path)


def variables_of(ledger: Ledger) -> Variables:
    allocations = [*ledger.allocations.values(), *(terminating.allocation for terminating in ledger.terminating)]
    assignments = [a.assignment for a in allocations] + [refusal.assignment for refusal in ledger.refusals.values()]
    return {_key(assignment): assignment.env for assignment in assignments if assignment.env}


def public_ledger(ledger: Ledger) -> Ledger:
    return _map_assignments(ledger, _without_env)


def public_allocation(allocation: Allocation) -> Allocation:
    return replace(allocation, assignment=_without_env(allocation.assignment))


def whole_ledger(ledger: Ledger, variables: Variables) -> Ledger:
    return _map_assignments(ledger, lambda assignment: _with_env(assignment, variables)) if variables else ledger


def whole_allocation(allocation: Allocation, variables: Variables) -> Allocation:
    return replace(allocation, assignment=_with_env(allocation.assignment, variables))


def _key(assignment: Assignment) -> str:
    return f"{assignment.id} {assignment.digest}"


def _without_env(assignment: Assignment) -> Assignment:
    return replace(assignment, env={})


def _with_env(assignment: Assignment, variables: Variables) -> Assignment:
    return replace(assignment, env=variables.get(_key(assignment), assignment.env))


def _map_assignments(ledger: Ledger, change: Callable[[Assignment], Assignment]) -> Ledger:
    def changed(allocation: Allocation) -> Allocation:
        return replace(allocation, assignment=change(allocation.assignment))

    return replace(
        ledger,
        allocations={key: changed(allocation) for key, allocation in ledger.allocations.items()},
        terminating=tuple(replace(t, allocation=changed(t.allocation)) for t in ledger.terminating),
        refusals={key: replace(r, assignment=change(r.assignment)) for key, r in ledger.refusals.items()},
    )
