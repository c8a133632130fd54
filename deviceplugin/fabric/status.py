"""Where each fabric GPU is, from what the controller keeps in the cluster."""

from typing import Literal

from deviceplugin.errors import GpuplugError
from deviceplugin.fabric.policy.attachments import waits_for
from deviceplugin.fabric.records import FABRIC_SELECTOR, LEASE, Attachments, Mailboxes
from deviceplugin.fabric.types import Attachment
from deviceplugin.kube.client import Client
from deviceplugin.kube.lease import lease_exists
from deviceplugin.kube.resources import ResourceSlices
from deviceplugin.model.assignments import Record
from deviceplugin.model.attach import AttachStatus
from deviceplugin.settings.table import Settings

_NOTHING = "no fabric GPU is published; the log of `gpuplug fabric` says why"


class Place(Record, frozen=True, kw_only=True):
    id: str
    pool: str
    device: str
    state: str
    offered: bool
    node: str | None = None
    claim: str | None = None
    since: float | None = None
    waiting_for: str = ""
    failure: str = ""


class FabricOverview(Record, frozen=True):
    version: Literal[1]
    gpus: tuple[Place, ...]
    problems: tuple[str, ...]


def whereabouts(settings: Settings) -> FabricOverview:
    client = Client(settings.kubeconfig)
    if not lease_exists(client, namespace := settings.fabric_namespace, LEASE):  # no records would read as "all free"
        raise GpuplugError(f"no fabric controller has run in the namespace {namespace}", "set --fabric-namespace")
    store = Attachments(client, namespace)
    store.load()
    nodes = Mailboxes(client).all()[0] if store.records else {}
    slices = ResourceSlices(client, FABRIC_SELECTOR).all()[0].values()
    pools = {name: one.spec["pool"]["name"] for one in slices for name in one.devices}
    places = {
        name: Place(id=f"GPU-{name.removeprefix('gpu-')}", pool=pool, device=name, state="free", offered=True)
        for name, pool in pools.items()
    }
    for name, record in store.records.items():
        echo = nodes[record.node].echoes.get(record.uuid) if record.node in nodes else None
        places[name] = _place(record, echo if echo and echo.token == record.token else None, offered=name in pools)
    failures = (f"{place.id} is withdrawn: {place.failure}" for place in places.values() if place.failure)
    problems = *store.unreadable.values(), *failures, *([] if pools else [_NOTHING])
    return FabricOverview(1, tuple(sorted(places.values(), key=lambda place: (place.pool, place.id))), problems)


def _place(record: Attachment, echo: AttachStatus | None, *, offered: bool) -> Place:
    claim = record.claim if record.claim and record.state not in ("idle", "releasing", "detaching", "resting") else None
    return Place(
        id=record.uuid,
        pool=record.pool,
        device=record.device,
        state=record.state,
        offered=offered,
        node=None if record.phase == "resting" else record.node,
        claim=claim,
        since=record.idle_since or record.since,
        waiting_for=waits_for(record, echo),
        failure=record.failure,
    )
