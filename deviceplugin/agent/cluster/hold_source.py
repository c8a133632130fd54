"""Follows this node's GPUHolds, and turns them into what the planner reads."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from deviceplugin.agent.assignments import MAX_DEVICES
from deviceplugin.kube.client import Client
from deviceplugin.kube.holds import PATH, GpuHold
from deviceplugin.kube.watch import NodeCollection, Watch
from deviceplugin.model import objects
from deviceplugin.model.assignments import IF_BUSY, MAX_COUNT, MAX_NAME, MAX_REASON, Assignment
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.limits import parse_limits
from deviceplugin.model.objects import HoldObject, HoldSpec
from deviceplugin.model.status import Problem
from deviceplugin.parsing.text import one_line
from deviceplugin.parsing.times import parse_duration

_SPEC_FIELDS = {field.encode_name for field in msgspec.structs.fields(HoldSpec)}


def hold_object(hold: GpuHold) -> HoldObject:
    meta = hold.metadata
    assignment, problem = None, ""
    try:
        assignment = _assignment(hold)
    except (ValueError, msgspec.ValidationError) as error:
        problem = one_line(f"the spec cannot be used: {error}")
    return HoldObject(
        uid=meta.uid,
        name=meta.name,
        generation=meta.generation,
        assignment=assignment,
        problem=problem,
        deleting=meta.deletion_timestamp is not None,
        released_by=_user(hold, objects.RELEASED_BY),
    )


def _assignment(hold: GpuHold) -> Assignment:
    """The schema checks most of this too, but it may be that of another release."""
    meta, spec = hold.metadata, hold.typed_spec()
    if unknown := sorted(hold.spec.keys() - _SPEC_FIELDS):
        raise ValueError(f"this node's agent does not know {unknown[0]!r:.80}; remove it, or upgrade the agent")
    if spec.if_busy not in IF_BUSY:
        raise ValueError(f"ifBusy is {spec.if_busy!r:.80}; allowed: {', '.join(IF_BUSY)}")
    if len(spec.devices) > MAX_DEVICES:
        raise ValueError(f"devices has more than {MAX_DEVICES} IDs")
    if not 0 <= spec.count <= MAX_COUNT:
        raise ValueError(f"count is {spec.count}; allowed: 1 to {MAX_COUNT}")
    # An edit that did not renew the annotations may be anybody's.
    is_attributed = meta.annotations.get(objects.CHANGED_GENERATION) == str(meta.generation)
    return Assignment(
        id=meta.name,
        devices=tuple(device.strip() for device in spec.devices),
        reservation=spec.reservation,
        if_busy=spec.if_busy,
        limits=parse_limits(_as_text(spec.limits)),
        count=spec.count,
        queue=spec.queue,
        cordon=spec.cordon,
        expires_after=parse_duration(spec.expires_after, "expiresAfter") if spec.expires_after else None,
        reason=one_line(spec.reason, MAX_REASON),
        requested_by=one_line(spec.requested_by, MAX_NAME),
        requested_at=meta.creation_timestamp.timestamp() if meta.creation_timestamp else None,
        changed_by=_user(hold, objects.CHANGED_BY) if is_attributed else "",
        generation=f"{meta.generation}-{meta.uid[:8]}",  # A request to release must not fit the next of that name.
        source=objects.source_of(meta.name),
        digest=hashlib.sha256(json.dumps([meta.uid, hold.spec], sort_keys=True).encode()).hexdigest()[:16],
    )


def _user(hold: GpuHold, annotation: str) -> str:
    return one_line(hold.metadata.annotations.get(annotation, ""), MAX_NAME)


def _as_text(value: Any) -> Any:
    """The parser of limits takes numbers as text, which is how a file gives them."""
    return {key: _as_text(inner) for key, inner in value.items()} if isinstance(value, dict) else str(value)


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
