"""Reads a node's journal back from the Kubernetes Events that its agent has posted."""

import threading
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec import Struct

from deviceplugin.kube.client import ApiError, Client, PartialObject
from deviceplugin.kube.events import JOURNAL_LABEL, JOURNAL_LINE
from deviceplugin.kube.gpu_nodes import explained
from deviceplugin.kube.presence import LIST_SECONDS
from deviceplugin.kube.watch import Collection, Watch
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Event

_WAKE_SECONDS = 1  # On Windows, Ctrl-C does not interrupt a wait that has no timeout.


class _Posted(Struct, frozen=True):
    uid: str
    event: Event | None  # None if the line is garbled


def read(client: Client, node: str) -> list[Event]:
    try:
        return _in_order(_collection(client, node).all()[0].values())
    except ApiError as error:
        raise explained(error) from error


def follow(client: Client, node: str, known: Iterable[Event], on_outage: Callable[[str], None]) -> Iterator[Event]:
    """Each event that is not `known`, as it comes. It never ends, and goes on after an outage."""
    collection, changed = _collection(client, node), threading.Event()
    watch = Watch(collection.all, collection.changes, changed.set)
    shown, is_down = set(known), False
    while True:
        if not changed.wait(_WAKE_SECONDS):
            continue
        changed.clear()
        posted = watch.objects
        if isinstance(posted, Unknown):
            if not is_down:
                on_outage(posted.why)
            is_down = True
        else:
            events = _in_order(posted.values())
            yield from (event for event in events if event not in shown)
            shown, is_down = set(events), False


def _collection(client: Client, node: str) -> Collection[_Posted]:
    selector = {
        "fieldSelector": f"involvedObject.kind=Node,involvedObject.name={node}",
        "labelSelector": f"{JOURNAL_LABEL}=true",
    }
    path = "api/v1/namespaces/default/events"
    return Collection(client, path, PartialObject, _posted, list_seconds=LIST_SECONDS, selector=selector)


def _posted(found: PartialObject) -> _Posted:
    try:
        event = msgspec.json.decode(found.metadata.annotations.get(JOURNAL_LINE, ""), type=Event)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        event = None
    return _Posted(found.metadata.uid, event)


def _in_order(posted: Iterable[_Posted]) -> list[Event]:
    """By time first, because the numbers start again on a node that was installed anew."""
    return sorted({one.event for one in posted if one.event}, key=lambda event: (event.time, event.sequence))
