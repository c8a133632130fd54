"""Leaves Kubernetes Events: the journal on the Node and on its GPUHolds, and on each evicted pod why it had to go.

An Event's name follows from what it tells of, so that one which is sent again, after a crash or a lost reply, adds
nothing. The journal's cursor keeps a restart from sending them all again.
"""

import collections
import logging
import time
from collections.abc import Callable
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from deviceplugin.agent.cluster.worker import Worker
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.planner.actions import Evict
from deviceplugin.kube import events
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.events import ClusterEvent
from deviceplugin.kube.holds import GpuHold
from deviceplugin.model.assignments import request_details
from deviceplugin.model.ledger import Event, EventType
from deviceplugin.model.objects import API_VERSION, source_of
from deviceplugin.model.owners import Owner
from deviceplugin.parsing.redaction import redacted

log = logging.getLogger(__name__)

_MAX_BACKLOG = 1000
_BURST, _BURST_SECONDS = 20, 2  # Every node of the cluster comes back from an outage with its backlog.
_MAX_LINE_BYTES = 128 << 10  # An object's annotations may have 256 KiB.
_NEVER_TAKEN = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_WARNINGS = (EventType.ALLOCATION_FAILED, EventType.RELEASE_FORCED, EventType.HOLD_EXPIRING)


def node_event(node: str, event: Event) -> ClusterEvent:
    """An alarm keeps its own words. A hold's event names the hold, and says who asked for which GPUs, and why."""
    if not event.signature:  # A signed event quotes no file, and has to stay as it was signed.
        event = replace(event, message=redacted(event.message))
    plain = events.on_node(node, event, warning=bool(event.reason) or event.type in _WARNINGS)
    details = request_details(event.requested_by, event.request_reason)
    if event.type in (EventType.ALLOCATION_BOUND, EventType.ALLOCATION_RELEASED):
        details.append(f"devices: {', '.join(event.atoms)}")
    message = _with_details(plain.message, details)
    if event.allocation and not message.startswith(f"{event.allocation} "):
        message = f"{event.allocation}: {message}"
    line = msgspec.json.encode(event)
    journal_line = line.decode() if len(line) <= _MAX_LINE_BYTES else ""
    return replace(plain, message=message, journal_line=journal_line)


def hold_event(on_node: ClusterEvent, hold: GpuHold) -> ClusterEvent:
    about = {"apiVersion": API_VERSION, "kind": "GPUHold", "name": hold.metadata.name, "uid": hold.uid}
    return replace(on_node, name=f"{on_node.name}-hold", about=about, journal_line="")


def eviction_event(node: str, eviction: Evict, now: float) -> ClusterEvent:
    pod, cause = eviction.pod, eviction.cause
    namespace, name = pod.name.split("/")
    gpu = f"{eviction.atom or 'its GPU'} on {node}"
    if cause and cause.binding == Owner.HOLD:
        reason, why = "EvictedForHold", f"the hold {cause.id} takes {gpu}"
    elif cause:
        reason, why = "EvictedForGpuMove", f"the assignment {cause.id} gives {gpu} to {cause.binding}"
    else:
        reason, why = "EvictedForGpuMove", f"{gpu} changes its owner or its shape"
    details = request_details(cause.requested_by, cause.reason) if cause else []
    return ClusterEvent(
        name=f"{name[:200]}.gpuplug-{pod.uid}",
        about={"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": pod.uid},
        node=node,
        time=now,
        warning=True,
        reason=reason,
        message=_with_details(f"evicted, because {why}", details),
    )


def _with_details(message: str, details: list[str]) -> str:
    return f"{message} ({'; '.join(details)})" if details else message


class EventPoster(Worker):
    def __init__(
        self,
        client: Client,
        node: str,
        journal: JournalWriter,
        holds: Callable[[], dict[str, GpuHold]],
        on_problems: Callable[[], None],
    ) -> None:
        super().__init__("events", on_problems)
        self._client, self._node, self._journal, self._holds = client, node, journal, holds
        self._evictions: collections.deque[ClusterEvent] = collections.deque()
        self._journaled = 0
        self._next_burst = 0.0

    def journaled(self, sequence: int) -> None:
        if sequence != self._journaled:
            self._journaled = sequence
            self.wake()

    def evicted(self, eviction: Evict) -> None:
        if len(self._evictions) < _MAX_BACKLOG:
            self._evictions.append(eviction_event(self._node, eviction, time.time()))
            self.wake()

    def work(self) -> None:
        self.attempt("pods", "post an Event on an evicted pod", self._post_evictions)
        self.attempt("journal", "post Events on the Node", self._post_journal, not_before=self._next_burst)

    def leave(self, reason: str, message: str) -> None:
        """The next agent finds the rest in the journal, but an eviction is not there."""
        self._post_evictions()

    def _post_evictions(self) -> None:
        while self._evictions:
            self._post_if_allowed(self._evictions[0])
            self._evictions.popleft()

    def _post_journal(self) -> None:
        backlog = self._journal.unposted(_MAX_BACKLOG, time.time())
        if len(backlog) > _BURST:
            self._next_burst = time.monotonic() + _BURST_SECONDS
            self.again_at(self._next_burst)
        posted = []
        try:
            for event in backlog[:_BURST]:
                self._post_event(event)
                posted.append(event)
        finally:
            self._journal.posted(posted)

    def _post_event(self, event: Event) -> None:
        on_node = node_event(self._node, event)
        try:
            events.post(self._client, on_node)
        except ApiError as error:
            if error.code not in _NEVER_TAKEN:
                raise
            log.warning("event %d stays in the journal only: %s", event.sequence, error)
        for hold in self._holds().values():
            if source_of(hold.metadata.name) == event.source:
                self._post_if_allowed(hold_event(on_node, hold))

    def _post_if_allowed(self, event: ClusterEvent) -> None:
        """An earlier release's manifest allows Events only about the Node, and a namespace may be gone by now."""
        try:
            events.post(self._client, event)
        except ApiError as error:
            if error.code not in (*_NEVER_TAKEN, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            log.debug("no Event %s on %s: %s", event.reason, event.about["name"], error)
