"""A pass of the controller that leads: observe, decide, act."""

import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from deviceplugin.fabric.calls import Calls, Lister
from deviceplugin.fabric.claims import Demands
from deviceplugin.fabric.offering import GATE_OFF, Offering
from deviceplugin.fabric.policy.attachments import CALLS, is_withdrawn, next_look, next_record, request_of
from deviceplugin.fabric.policy.conditions import verdicts
from deviceplugin.fabric.policy.observation import Patience, Sight
from deviceplugin.fabric.policy.pools import Listed, listed_devices
from deviceplugin.fabric.policy.report import FAILURE, census, news
from deviceplugin.fabric.records import Attachments, Mailbox, Mailboxes, requests_text
from deviceplugin.fabric.types import Attachment, Backend, Demand, FabricConfig, FabricReport
from deviceplugin.kube.api import post_node_event
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.watch import Watch
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Event
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_BACKSTOP_SECONDS = 30
_RETRY_SECONDS = 2
_RELOAD_SECONDS = 60  # an operator may have removed a record


class Leader:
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
        self._patience = Patience(settings.fabric_idle, settings.fabric_deadline, settings.fabric_retry)
        self._since = time.time()
        self._lister = Lister(backend, settings.fabric_poll, wake)
        self._calls = Calls(backend, self._lister, may_act, wake)
        self._store, self._loaded_at = Attachments(client, settings.fabric_namespace), -float("inf")
        self._demands, self._mailboxes = Demands(client), Mailboxes(client)
        self._claims = Watch(self._demands.all, self._demands.changes, wake)
        self._nodes = Watch(self._mailboxes.all, self._mailboxes.changes, wake)
        self._offering = Offering(client, wake)
        self._listed: tuple[object, dict[str, Listed], list[str]] = None, {}, []
        self._failures: list[str] = []
        self._events: list[tuple[str, Event]] = []
        self._counts = Counter[str]()
        for watch in (self._claims, self._nodes):
            watch.tried.wait(10)

    def one_pass(self) -> float:
        """Returns the seconds until the next is due."""
        self._failures, claims, nodes = [], self._claims.objects, self._nodes.objects
        with self._trying("read the records"):
            if time.monotonic() - self._loaded_at > _RELOAD_SECONDS:
                self._store.load()
                self._loaded_at = time.monotonic()
        self._failures += [f"cannot follow the cluster: {s.why}" for s in (claims, nodes) if isinstance(s, Unknown)]
        if self._failures or isinstance(claims, Unknown) or isinstance(nodes, Unknown):  # unknown never means unneeded
            self._tell({})
            return _RETRY_SECONDS
        demands: dict[str, list[Demand]] = defaultdict(list)
        for demand in (demand for claim in claims.values() for demand in claim.demands):
            demands[demand.device].append(demand)
        devices, listed_at = self._devices()
        notable = {name for name, one in devices.items() if one.gpu.state != "free"} | {*demands, *self._store.records}
        sights = {}
        for name in sorted(notable - self._store.unreadable.keys()):
            with self._trying(f"store the record of {name}", reload=True):
                sights[name] = self._settle(name, devices.get(name), listed_at, tuple(demands.get(name, ())), nodes)
        # A write that failed may have happened. And unlike records, slices and wishes do not refuse a deposed leader.
        if self._failures or not self._may_act():
            self._tell(sights)
            return _RETRY_SECONDS
        waits = [self._calls.make(self._store.records.values()), _BACKSTOP_SECONDS]
        self._post_wishes(nodes)
        self._answer(sights, devices if listed_at else None)
        self._post_events()
        self._tell(sights)
        waits += [at - time.time() for seen in sights.values() if (at := next_look(seen))]
        return min(wait for wait in [*waits, _RETRY_SECONDS if self._failures else None] if wait is not None)

    @contextmanager
    def _trying(self, what: str, *, reload: bool = False) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self._failures.append(f"cannot {what}: {error}")
            self._loaded_at = -float("inf") if reload else self._loaded_at

    def _devices(self) -> tuple[dict[str, Listed], float | None]:
        gpus, listed_at = self._lister.latest
        if listed_at and gpus != self._listed[0]:
            self._listed = gpus, *listed_devices(gpus, self._config)
        return self._listed[1], listed_at

    def _settle(
        self,
        name: str,
        listed: Listed | None,
        listed_at: float | None,
        demands: tuple[Demand, ...],
        nodes: dict[str, Mailbox],
    ) -> Sight:
        while True:
            record = self._store.records.get(name)
            node, uuid = (
                (record.node, record.uuid) if record else (listed.gpu.node, listed.uuid) if listed else ("", "")
            )
            echo = nodes[node].echoes.get(uuid) if node in nodes else None
            outcome = self._calls.outcome(record) if record else None
            seen = Sight(
                now=time.time(),
                patience=self._patience,
                leading_since=self._since,
                fresh_token=os.urandom(8).hex(),
                record=record,
                listed=listed,
                listed_at=listed_at,
                demands=demands,
                echo=echo,
                outcome=outcome,
            )
            if (after := next_record(seen)) == record:
                return seen
            self._store.save(name, after)
            self._note(record, after)
            if record and record.phase in CALLS:  # its call has changed the list since this pass read it
                listed = self._devices()[0].get(name)

    def _note(self, before: Attachment | None, after: Attachment | None) -> None:
        if (record := after or before) is None:
            return
        if (before and before.phase) != (after and after.phase):
            log.info("%s on %s: %s", record.uuid, record.node, after.phase if after else "free")
        for kind, text in news(before, after):
            self._counts[kind] += 1
            event = Event(
                version=1,
                sequence=self._counts.total(),
                time=time.time(),
                type=kind,
                message=f"{record.uuid} of pool {record.pool} {text}",
            )
            self._events.append((record.node, event))

    def _post_wishes(self, nodes: dict[str, Mailbox]) -> None:
        wishes: dict[str, dict[str, AttachRequest]] = defaultdict(dict)
        for record in self._store.records.values():
            if wish := request_of(record):
                wishes[record.node][record.uuid] = wish
        for node, box in nodes.items():
            if (box.wishes or node in wishes) and box.wishes != (text := requests_text(wishes.get(node, {}))):
                with self._trying(f"annotate the Node {node}"):
                    self._mailboxes.post(node, text)

    def _answer(self, sights: dict[str, Sight], devices: dict[str, Listed] | None) -> None:
        """Slices first: the scheduler would give a failed claim the same device again."""
        unpublished: frozenset[str] = frozenset()
        with self._trying("publish the pools"):
            if devices is not None:  # else the slices stay as the last leader left them
                withdrawn = frozenset(
                    {*self._store.unreadable, *(name for name, seen in sights.items() if is_withdrawn(seen))}
                )
                self._offering.sync(devices, withdrawn)
                unpublished = withdrawn
        due = [
            verdict for name, seen in sights.items() for verdict in verdicts(seen, is_published=name not in unpublished)
        ]
        for verdict in sorted(due, key=lambda verdict: not verdict.condition.status):
            with self._trying(f"write to claim {verdict.demand.claim}"):
                self._demands.tell(verdict.demand, verdict.condition, verdict.uuid)

    def _post_events(self) -> None:
        """Once each: they only tell people."""
        events, self._events = self._events, []
        for node, event in events:
            try:
                post_node_event(self._client, node, event, warning=event.type == FAILURE)
            except ApiError as error:
                log.warning("cannot post %s on the Node %s: %s", event.type, node, error)

    def _tell(self, sights: dict[str, Sight]) -> None:
        records = self._store.records
        troubles = (
            f"{s.record.uuid}: {s.outcome.why}" for s in sights.values() if s.record and s.outcome and s.outcome.why
        )
        not_ready = [*self._failures, *filter(None, [self._lister.problem, self._offering.gate_is_off and GATE_OFF])]
        self.report = FabricReport(
            leads=True,
            states=census(self._listed[1], records),
            records=tuple(records.values()),
            waiting=sum(not (d.ready or d.failed) for seen in sights.values() for d in seen.demands),
            events=dict(self._counts),
            problems=tuple(map(str, not_ready)),
            warnings=(*self._listed[2], *self._store.unreadable.values(), *troubles),
        )
