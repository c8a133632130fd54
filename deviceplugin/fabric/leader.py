"""The reconcile of the controller that holds the Lease.

First each GPU's record is brought up to date and stored. Everything else follows from the stored records, and
happens only if all those writes have succeeded: the calls to the fabric, the requests to the nodes, the
ResourceSlices, the claims' conditions and the Events.
"""

import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from deviceplugin.fabric.calls import Calls, Lister
from deviceplugin.fabric.claim_feed import ClaimFeed
from deviceplugin.fabric.claims import FabricClaims
from deviceplugin.fabric.policy.attachments import CALLS, is_withdrawn, next_record, next_timeout, request_of
from deviceplugin.fabric.policy.observation import Observation, Timeouts
from deviceplugin.fabric.policy.pools import ListedGpu, count_by_state, listed_devices
from deviceplugin.fabric.policy.report import FAILURE, ConditionUpdate, condition_updates, events_for, phase_of
from deviceplugin.fabric.publisher import GATE_OFF, PoolPublisher
from deviceplugin.fabric.records import Annotations, Attachments, NodeAnnotationClient, requests_text, status_at
from deviceplugin.fabric.types import AllocatedDevice, Attachment, Backend, FabricConfig, FabricGpu, FabricReport
from deviceplugin.kube.api import post_node_event
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.watch import Watch
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Event
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 30
_RETRY_SECONDS = 2
_RELOAD_SECONDS = 60  # an operator may have removed a record
_REST_POLL_SECONDS = 2  # The controller has no right to watch ConfigMaps, so it asks while a GPU rests.


class Leader:
    """Attaches and detaches GPUs for the cluster's claims. It lives from the election until the process ends."""

    def __init__(
        self,
        settings: Settings,
        config: FabricConfig,
        backend: Backend,
        client: Client,
        may_act: Callable[[], bool],
        wake: Callable[[], None],
    ) -> None:
        self.report = FabricReport(leads=True)
        self._config, self._client, self._may_act = config, client, may_act
        self._timeouts = Timeouts(settings.fabric_idle, settings.fabric_deadline, settings.fabric_retry)
        self._since = time.time()
        self._lister = Lister(backend, settings.fabric_poll, wake)
        self._calls = Calls(backend, self._lister, may_act, wake)
        self._store = Attachments(client, settings.fabric_namespace)
        self._loaded_at = self._rests_checked_at = -math.inf
        self._claims, self._nodes = FabricClaims(client), NodeAnnotationClient(client)
        feed = ClaimFeed(self._claims)
        self._claim_watch = Watch(feed.current, feed.changes, wake)
        self._node_watch = Watch(self._nodes.all, self._nodes.changes, wake)
        self._publisher = PoolPublisher(client, wake)
        self._gpus: tuple[FabricGpu, ...] | None = None  # the fabric's list, from which the next two were made
        self._devices: dict[str, ListedGpu] = {}
        self._list_warnings: list[str] = []
        self._failures: list[str] = []
        self._events: list[tuple[str, Event]] = []
        self._counts = Counter[str]()
        for watch in (self._claim_watch, self._node_watch):
            watch.tried.wait(10)

    def reconcile(self) -> float:
        """Returns the seconds until the next is due."""
        self._failures = []
        claims, nodes = self._claim_watch.objects, self._node_watch.objects
        with self._trying("read the records"):
            self._read_records()
        self._failures += [f"cannot follow the cluster: {s.why}" for s in (claims, nodes) if isinstance(s, Unknown)]
        # Without the claims, every attached GPU would look unneeded.
        if self._failures or isinstance(claims, Unknown) or isinstance(nodes, Unknown):
            self._update_report({})
            return _RETRY_SECONDS
        allocated: dict[str, list[AllocatedDevice]] = defaultdict(list)
        for claim in claims.values():
            for device in claim.devices:
                allocated[device.device].append(device)
        devices, listed_at = self._listed()
        not_free = {name for name, one in devices.items() if one.gpu.state != "free"}
        observations = {}
        for name in sorted({*not_free, *allocated, *self._store.records} - self._store.unreadable.keys()):
            with self._trying(f"store the record of {name}", reload=True):
                observations[name] = self._settle(name, devices.get(name), listed_at, allocated[name], nodes)
        # A write that failed may have happened all the same. And only records refuse the writes of a deposed leader.
        if self._failures or not self._may_act():
            self._update_report(observations)
            return _RETRY_SECONDS
        next_call = self._calls.make(self._store.records.values())
        self._send_requests(nodes)
        # Until the fabric has answered, the ResourceSlices stay as the last leader left them.
        withdrawn = self._publish(observations, devices) if listed_at else frozenset()
        self._set_conditions(observations, withdrawn)
        self._post_events()
        self._update_report(observations)
        next_change = min(map(next_timeout, observations.values()), default=math.inf) - time.time()
        resync = _REST_POLL_SECONDS if self._any_rests() else _RESYNC_SECONDS
        return min(next_call, next_change, _RETRY_SECONDS if self._failures else resync)

    def _any_rests(self) -> bool:
        return any(record.phase == "resting" for record in self._store.records.values())

    def _read_records(self) -> None:
        """Reads them all now and then, and as soon as `gpuplug uncordon --fabric` has removed one."""
        if self._any_rests() and time.monotonic() - self._rests_checked_at >= _REST_POLL_SECONDS:
            self._rests_checked_at = time.monotonic()
            for record in self._store.ended_rests():
                log.info("%s: its rest was ended early", record.uuid)
                self._loaded_at = -math.inf
                self._lister.refresh()  # The last list can be from before its repair.
        if time.monotonic() - self._loaded_at > _RELOAD_SECONDS:
            self._store.load()
            self._loaded_at = time.monotonic()

    @contextmanager
    def _trying(self, what: str, *, reload: bool = False) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self._failures.append(f"cannot {what}: {error}")
            if reload:
                self._loaded_at = -math.inf

    def _listed(self) -> tuple[dict[str, ListedGpu], float | None]:
        """The devices of the fabric's latest list, and when that was asked for, which is None before the first."""
        gpus, listed_at = self._lister.latest
        if listed_at and gpus != self._gpus:
            self._gpus = gpus
            self._devices, self._list_warnings = listed_devices(gpus, self._config)
        return self._devices, listed_at

    def _settle(
        self,
        name: str,
        listed: ListedGpu | None,
        at: float | None,
        allocated: list[AllocatedDevice],
        nodes: Annotations,
    ) -> Observation:
        """Stores one GPU's next record until it changes no more. Returns the last observation."""
        while True:
            if record := self._store.records.get(name):
                node_status = status_at(nodes, record.node, record.uuid)
            else:
                node_status = status_at(nodes, listed.gpu.node, listed.uuid) if listed else None
            observed = Observation(
                now=time.time(),
                timeouts=self._timeouts,
                leading_since=self._since,
                fresh_token=os.urandom(8).hex(),
                record=record,
                listed=listed,
                listed_at=at,
                allocated=tuple(allocated),
                node_status=node_status,
                outcome=self._calls.outcome(record) if record else None,
            )
            if (after := next_record(observed)) == record:
                return observed
            self._store.save(name, after)
            self._queue_events(record, after)
            if record and record.phase in CALLS:  # its call has changed the list since this reconcile read it
                listed = self._listed()[0].get(name)

    def _queue_events(self, before: Attachment | None, after: Attachment | None) -> None:
        if (record := after or before) is None:
            return
        if phase_of(before) != phase_of(after):
            log.info("%s on %s: %s", record.uuid, record.node, phase_of(after))
        for kind, text in events_for(before, after):
            self._counts[kind] += 1
            message = f"{record.uuid} of pool {record.pool} {text}"
            event = Event(version=1, sequence=self._counts.total(), time=time.time(), type=kind, message=message)
            self._events.append((record.node, event))

    def _send_requests(self, nodes: Annotations) -> None:
        requests: dict[str, dict[str, AttachRequest]] = defaultdict(dict)
        for record in self._store.records.values():
            if request := request_of(record):
                requests[record.node][record.uuid] = request
        for node, annotations in nodes.items():
            if annotations.requests != (text := requests_text(requests.get(node, {}))):
                with self._trying(f"annotate the Node {node}"):
                    self._nodes.set_requests(node, text)

    def _publish(self, observations: dict[str, Observation], devices: dict[str, ListedGpu]) -> frozenset[str]:
        """Returns the devices that are now certain to be in no ResourceSlice."""
        withdrawn = frozenset(self._store.unreadable) | {name for name, o in observations.items() if is_withdrawn(o)}
        with self._trying("publish the pools"):
            self._publisher.sync(devices, withdrawn)
            return withdrawn
        return frozenset()

    def _set_conditions(self, observations: dict[str, Observation], withdrawn: frozenset[str]) -> None:
        """A claim fails only once its device is withdrawn, or the scheduler would give it the same device again."""
        updates: list[ConditionUpdate] = []
        for name, observed in observations.items():
            updates += condition_updates(observed, is_published=name not in withdrawn)
        for update in sorted(updates, key=lambda update: not update.condition.status):  # first those that end a wait
            with self._trying(f"write to claim {update.device.claim}"):
                self._claims.set_condition(update.device, update.condition, update.uuid)

    def _post_events(self) -> None:
        """Each Event gets one try, because nothing depends on it."""
        events, self._events = self._events, []
        for node, event in events:
            try:
                post_node_event(self._client, node, event, warning=event.type == FAILURE)
            except ApiError as error:
                log.warning("cannot post %s on the Node %s: %s", event.type, node, error)

    def _update_report(self, observations: dict[str, Observation]) -> None:
        call_errors = (f"{o.record.uuid}: {o.call_error}" for o in observations.values() if o.record and o.call_error)
        gate_off = GATE_OFF if self._publisher.gate_is_off else None
        self.report = FabricReport(
            leads=True,
            states=count_by_state(self._devices, self._store.records),
            records=tuple(self._store.records.values()),
            waiting=sum(not (d.ready or d.failed) for one in observations.values() for d in one.allocated),
            events=dict(self._counts),
            problems=tuple(filter(None, [*self._failures, self._lister.problem, gate_off])),
            warnings=(*self._list_warnings, *self._store.unreadable.values(), *call_errors),
        )
