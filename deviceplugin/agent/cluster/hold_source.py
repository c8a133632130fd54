"""Follows this node's GPUHolds for the planner."""

import threading
from collections.abc import Callable, Iterable

from deviceplugin.kube.client import Client
from deviceplugin.kube.hold_specs import hold_object
from deviceplugin.kube.holds import PATH, GpuHold
from deviceplugin.kube.watch import NodeCollection, Watch
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.objects import HoldObject
from deviceplugin.model.status import Problem


def oldest_first(holds: Iterable[GpuHold], earlier: Iterable[str]) -> list[GpuHold]:
    """A creation time has only seconds, so within one the order is that of arrival, of which `earlier` has the UIDs."""
    arrival = {uid: position for position, uid in enumerate(earlier)}

    def age(hold: GpuHold) -> tuple[float, int]:
        created = hold.metadata.creation_timestamp
        return created.timestamp() if created else 0, arrival.get(hold.uid, len(arrival))

    return sorted(holds, key=age)


class HoldSource:
    """`on_request` is called when the planner has something new to see, and `on_change` at any change."""

    def __init__(
        self, client: Client, node: str, on_request: Callable[[], None], on_change: Callable[[], None]
    ) -> None:
        self.objects: tuple[HoldObject, ...] | Unknown = Unknown("the API server has not answered yet")
        self.in_use = False  # whether the ledger has holds from objects
        self._on_request, self._on_change = on_request, on_change
        self._seen: dict[str, GpuHold] = {}
        self._lock = threading.Lock()
        collection = NodeCollection(client, PATH, GpuHold, node)
        with self._lock:  # The watch can call back before it is assigned.
            self._watch = Watch(collection.all, collection.changes, self._update, optional=lambda: not self.in_use)

    def current(self) -> dict[str, GpuHold]:
        """By UID. Empty while that is unknown."""
        return known_or(self._watch.objects, {})

    def problems(self) -> list[Problem]:
        found = self._watch.objects
        if self.in_use and isinstance(found, Unknown) and self._watch.tried.is_set():
            message = f"cannot follow the GPUHolds, so their holds stay as they are until they expire: {found.why}"
            return [Problem.of_request(message, found.http_status)]
        return []

    def _update(self) -> None:
        with self._lock:
            found, before = self._watch.objects, self.objects
        if isinstance(found, Unknown):
            self.objects = found
        else:
            ordered = oldest_first(found.values(), (one.uid for one in known_or(before, ())))
            # Most changes are our own writes of a status, which leave every other object as it was.
            known = {one.uid: one for one in known_or(before, ()) if found.get(one.uid) is self._seen.get(one.uid)}
            self.objects, self._seen = tuple(known.get(hold.uid) or hold_object(hold) for hold in ordered), found
        if self.objects != before:
            self._on_request()
        self._on_change()
