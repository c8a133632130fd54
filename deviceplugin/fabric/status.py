"""Where each fabric GPU is, from what the controller keeps in the cluster."""

from typing import Literal

from deviceplugin.errors import GpuplugError
from deviceplugin.fabric.policy.attachments import waits_for
from deviceplugin.fabric.records import FABRIC_SELECTOR, LEASE, Attachments, NodeAnnotationClient, status_at
from deviceplugin.fabric.types import Attachment
from deviceplugin.kube.client import Client
from deviceplugin.kube.lease import lease_exists
from deviceplugin.kube.resources import ResourceSlices
from deviceplugin.model.assignments import Record
from deviceplugin.model.attach import AttachStatus


class GpuStatus(Record, frozen=True, kw_only=True):
    """One row of `gpuplug status --fabric`."""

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
    retry_at: float | None = None  # when a resting GPU is offered again


class FabricOverview(Record, frozen=True):
    version: Literal[1]
    gpus: tuple[GpuStatus, ...]
    problems: tuple[str, ...]


def load_records(client: Client, namespace: str) -> Attachments:
    if not lease_exists(client, namespace, LEASE):  # a wrong namespace has no records, which would read as "all free"
        raise GpuplugError(f"no fabric controller has run in the namespace {namespace}", "set --fabric-namespace")
    store = Attachments(client, namespace)
    store.load()
    return store


def offered_devices(client: Client) -> dict[str, str]:
    """The pool of each device that is published."""
    slices = ResourceSlices(client, FABRIC_SELECTOR).all()[0].values()
    return {name: one.spec["pool"]["name"] for one in slices for name in one.devices}


def fabric_status(client: Client, namespace: str) -> FabricOverview:
    store = load_records(client, namespace)
    nodes = NodeAnnotationClient(client).all()[0] if store.records else {}
    pools = offered_devices(client)
    gpus = {
        name: GpuStatus(id=f"GPU-{name.removeprefix('gpu-')}", pool=pool, device=name, state="free", offered=True)
        for name, pool in pools.items()
    }
    for name, record in store.records.items():
        status = status_at(nodes, record.node, record.uuid)
        gpus[name] = _gpu_status(record, record.own_status(status), offered=name in pools)
    failures = (f"{gpu.id} is withdrawn: {gpu.failure}" for gpu in gpus.values() if gpu.failure)
    problems = [*store.unreadable.values(), *failures]
    if not pools:
        problems.append("no fabric GPU is published; the log of `gpuplug fabric` says why")
    return FabricOverview(1, tuple(sorted(gpus.values(), key=lambda gpu: (gpu.pool, gpu.id))), tuple(problems))


def _gpu_status(record: Attachment, node_status: AttachStatus | None, *, offered: bool) -> GpuStatus:
    claim = record.claim if record.claim and record.state not in ("idle", "releasing", "detaching", "resting") else None
    return GpuStatus(
        id=record.uuid,
        pool=record.pool,
        device=record.device,
        state=record.state,
        offered=offered,
        node=None if record.phase == "resting" else record.node,
        claim=claim,
        since=record.idle_since or record.since,
        waiting_for=waits_for(record, node_status),
        failure=record.failure,
        retry_at=record.retry_at,
    )
