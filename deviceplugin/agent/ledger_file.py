"""The agent's ledger on disk.

Everybody can read `owners.json` and the specs, so the values of the holds' variables are kept in `hold-env.json`.
"""

import logging
import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from deviceplugin.host import files
from deviceplugin.model.assignments import Assignment, Record
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

Variables = dict[str, dict[str, str]]  # by an assignment's id and digest


class HoldEnv(Record, frozen=True):
    """`hold-env.json`, which only the agent can read."""

    version: Literal[1]
    variables: Variables = {}


class LedgerFile:
    """Loads and saves the ledger. The values of the holds' variables go into `hold-env.json`, which is private."""

    def __init__(self, paths: Paths) -> None:
        self._path = paths.ledger
        self._private = paths.ledger.with_name("hold-env.json")

    def load(self) -> Ledger | None:
        """Returns None if there is no ledger, or if it was damaged and has been set aside."""
        try:
            found = stored.load(self._path, Ledger)
        except stored.NewerFormatError:
            raise
        except stored.DamagedError as error:
            log.error("%s; kept as %s, and rebuilt", error, stored.set_aside(self._path, time.time()))
            return None
        if found is None:
            return None
        variables = self._load_variables()
        ledger = _map_assignments(found, lambda assignment: _with_env(assignment, variables)) if variables else found
        if _variables_of(found):  # An earlier release wrote the values into the public file.
            self.save(ledger)
        return ledger

    def save(self, ledger: Ledger) -> None:
        """Until the new ledger is in place, the private file has to keep the old one's values too."""
        variables = _variables_of(ledger)
        self._save_variables(self._load_variables() | variables)
        files.write_if_changed(self._path, stored.encode(_map_assignments(ledger, _without_env)))
        self._save_variables(variables)

    def with_variables(self, hold_specs: dict[str, Allocation]) -> dict[str, Allocation]:
        """Adds the private values to the allocations that the hold specs describe."""
        variables = self._load_variables()
        return {key: replace(a, assignment=_with_env(a.assignment, variables)) for key, a in hold_specs.items()}

    def _load_variables(self) -> Variables:
        """The assignments files have the values too, so a damaged file is not worth stopping for."""
        try:
            return (stored.load(self._private, HoldEnv) or HoldEnv(1)).variables
        except stored.DamagedError:
            return {}

    def _save_variables(self, variables: Variables) -> None:
        if variables:
            files.write_if_changed(self._private, stored.encode(HoldEnv(1, variables)), 0o600)
        else:
            files.remove(self._private)


def public_allocation(allocation: Allocation) -> Allocation:
    return replace(allocation, assignment=_without_env(allocation.assignment))


def _variables_of(ledger: Ledger) -> Variables:
    allocations = [*ledger.allocations.values(), *(terminating.allocation for terminating in ledger.terminating)]
    assignments = [a.assignment for a in allocations] + [entry.assignment for entry in ledger.queue]
    assignments += ledger.refused.values()
    return {_key(assignment): assignment.env for assignment in assignments if assignment.env}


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
        queue=tuple(replace(entry, assignment=change(entry.assignment)) for entry in ledger.queue),
    )
