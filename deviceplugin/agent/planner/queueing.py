"""The queue of holds that wait behind others, while one admission works it out.

A queued hold takes no GPU and disturbs no pod. It keeps later requests off the GPUs that it names, so that one which
needs many is not overtaken for ever. One that gives a count is ahead of every hold that is queued after it.

A cordon passes the queue, because a GPU that is to be kept from everybody must not go to the next in line.
Unlike the others, it keeps new pods off its GPUs while it waits.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom, any_overlap, atom
from deviceplugin.model.ledger import Ledger, Queued
from deviceplugin.model.status import Blocker


class Postponed(Struct, frozen=True):
    """The outcome for an assignment that is neither admitted nor refused."""

    waiting_for: tuple[Blocker, ...]
    queued: bool = False  # Otherwise something is unknown, and all stays as it is.


class Queue:
    def __init__(self) -> None:
        self.entries: list[Queued] = []
        self._named: OverlapIndex[Assignment] = OverlapIndex()
        self._counted: list[Assignment] = []

    def add(self, entry: Queued) -> None:
        self.entries.append(entry)
        self._named.add(map(atom, entry.assignment.devices), entry.assignment)
        if entry.assignment.count:
            self._counted.append(entry.assignment)

    def naming(self, atoms: tuple[Atom, ...]) -> Iterator[Assignment]:
        return (other for other in self._named.near(atoms) if any_overlap(atoms, tuple(map(atom, other.devices))))

    def ahead_of(self, request: Assignment, atoms: tuple[Atom, ...]) -> Assignment | None:
        """The first queued hold that the request may not overtake."""
        if request.cordon:
            return None
        counted = self._counted[0] if self._counted and request.queue else None
        return next(self.naming(atoms), counted)


def in_turn(requests: Iterable[Assignment], ledger: Ledger) -> list[Assignment]:
    """Cordons, then the holds that pick their GPUs again, then the stored queue, and then the rest as they came."""
    picking = [old.assignment for old in ledger.allocations.values() if old.assignment.count and not old.has_files]
    queued = [entry.assignment for entry in ledger.queue]
    places = {request.identity: place for place, request in enumerate(picking + queued)}
    return sorted(requests, key=lambda request: (not request.cordon, places.get(request.identity, len(places))))
