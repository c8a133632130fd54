"""Reads the snapshot. A part that cannot be read becomes Unknown; only the pod itself is indispensable."""

from datetime import datetime
from typing import TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.explain import requests
from deviceplugin.explain.core import Event, Node, Pod
from deviceplugin.explain.resource import Claim, DeviceClass, Slice
from deviceplugin.explain.snapshot import Snapshot
from deviceplugin.kube.client import ApiError, Client, PartialObject
from deviceplugin.kube.gpu_nodes import read_nodes
from deviceplugin.kube.resources import GROUP
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.fleet import NodeView

T = TypeVar("T")

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def observe(client: Client, namespace: str, name: str, now: datetime) -> Snapshot:
    try:
        pod = read_object(client, "pods", Pod, name, namespace)
    except ApiError as error:
        remedy = "ask for the right to get pods there" if error.code == 403 else "check the kubeconfig and its context"
        raise GpuplugError(f"cannot read pod {namespace}/{name}: {error}", remedy) from error
    snapshot = Snapshot(namespace=namespace, name=name, now=now, pod=pod)
    events = _events(client, namespace, name, pod)
    if pod is None:
        claims = _all(client, "resourceclaims", Claim, namespace, optional=True)
        return replace(snapshot, events=events, other_claims=claims)
    entries, extended = requests.claim_entries(pod), requests.extended_resources(pod)
    if not (entries or extended):
        return snapshot
    node = pod.spec.node_name
    may_use_dra = bool(entries) or not node
    optional = not entries  # An extended resource also works on a cluster without DRA.
    return replace(
        snapshot,
        events=events,
        claims={e.claim: _one(client, "resourceclaims", Claim, e.claim, namespace) for e in entries if e.claim},
        templates={
            e.template: _one(client, "resourceclaimtemplates", PartialObject, e.template, namespace)
            for e in entries
            if e.template and not e.claim
        },
        classes=_all(client, "deviceclasses", DeviceClass, optional=optional) if may_use_dra else (),
        slices=_all(client, "resourceslices", Slice, optional=optional) if may_use_dra else (),
        nodes=_node(client, node) if node else _all(client, "nodes", Node),
        other_claims=() if node else _all(client, "resourceclaims", Claim, optional=optional),
        other_pods=_all(client, "pods", Pod, fields=_UNFINISHED) if extended and not node else (),
        gpu_nodes=() if node else _gpu_nodes(client),
    )


def _gpu_nodes(client: Client) -> tuple[NodeView, ...]:
    """They only add detail, so a cluster or a user without them is not told that something is unread."""
    try:
        return tuple(read_nodes(client))
    except ApiError:
        return ()


def _events(client: Client, namespace: str, name: str, pod: Pod | None) -> tuple[Event, ...] | Unknown:
    """The pod's events, without those of an earlier pod of the same name."""
    found = _all(client, "events", Event, namespace, f"involvedObject.kind=Pod,involvedObject.name={name}")
    if isinstance(found, Unknown) or not found:
        return found
    events = sorted(found, key=lambda event: event.time)
    uid = pod.metadata.uid if pod else events[-1].involved_object.uid
    return tuple(event for event in events if event.involved_object.uid == uid)


def _node(client: Client, name: str) -> tuple[Node, ...] | Unknown:
    node = _one(client, "nodes", Node, name)
    if node is None:
        return ()
    return node if isinstance(node, Unknown) else (node,)


def read_object(client: Client, resource: str, kind: type[T], name: str, namespace: str = "") -> T | None:
    try:
        return client.request("GET", f"{_path(resource, namespace)}/{quote(name, safe='')}", kind)
    except ApiError as error:
        # A server that lacks the whole API answers 404 too, but does not name the object.
        if error.code == 404 and error.name == name:
            return None
        raise


def _one(client: Client, resource: str, kind: type[T], name: str, namespace: str = "") -> T | Unknown | None:
    try:
        return read_object(client, resource, kind, name, namespace)
    except ApiError as error:
        return _unknown(f"get {resource}/{name}", error)


def _all(
    client: Client, resource: str, kind: type[T], namespace: str = "", fields: str = "", *, optional: bool = False
) -> tuple[T, ...] | Unknown:
    selector = {"fieldSelector": fields} if fields else None
    try:
        return tuple(client.items(_path(resource, namespace), kind, selector)[0])
    except ApiError as error:
        return () if optional and error.code == 404 else _unknown(f"list {resource}", error)


def _unknown(attempt: str, error: ApiError) -> Unknown:
    cause = "the cluster has no resource.k8s.io/v1, which came with Kubernetes 1.34" if error.code == 404 else error
    return Unknown(f"cannot {attempt}: {cause}")


def _path(resource: str, namespace: str) -> str:
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{'api/v1' if resource in ('pods', 'nodes', 'events') else GROUP}{scope}/{resource}"
