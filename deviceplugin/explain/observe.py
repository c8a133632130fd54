"""Reads the objects around a pod into a snapshot. A part that cannot be read becomes Unknown."""

from datetime import datetime
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.explain.core import Event, Node, Pod, condition
from deviceplugin.explain.resource import Claim, Slice
from deviceplugin.kube.client import ApiError, Client, PartialObject
from deviceplugin.kube.device_classes import DeviceClass
from deviceplugin.kube.gpu_nodes import read_node, read_nodes
from deviceplugin.kube.lookup import list_objects, read_object
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.fleet import NodeView

T = TypeVar("T")
_Listed = tuple[T, ...] | Unknown

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def known(listed: tuple[T, ...] | Unknown) -> tuple[T, ...]:
    """The items, or none if the list is unreadable. Use it only for detail: an empty result proves nothing."""
    return known_or(listed, ())


class Snapshot(Struct, frozen=True, kw_only=True):
    """The objects around a pod. None means "does not exist", and Unknown "could not be read"."""

    namespace: str
    name: str
    now: datetime
    events: tuple[Event, ...] | Unknown = ()  # oldest first
    claims: dict[str, Claim | Unknown | None] = {}
    templates: dict[str, PartialObject | Unknown | None] = {}
    classes: tuple[DeviceClass, ...] | Unknown = ()
    slices: tuple[Slice, ...] | Unknown = ()
    nodes: tuple[Node, ...] | Unknown = ()  # the pod's node, or all while it has none
    other_claims: tuple[Claim, ...] | Unknown = ()  # only while the pod has no node, or is gone
    other_pods: tuple[Pod, ...] | Unknown = ()  # only while it waits for an extended resource
    gpu_nodes: tuple[NodeView, ...] = ()  # of the same nodes, if they can be read

    @property
    def unread(self) -> tuple[str, ...]:
        lists = self.events, self.classes, self.slices, self.nodes, self.other_claims, self.other_pods
        parts = *self.claims.values(), *self.templates.values(), *lists
        return tuple(part.why for part in parts if isinstance(part, Unknown))

    def last_event(self, *reasons: str) -> Event | None:
        return next((event for event in reversed(known(self.events)) if event.reason in reasons), None)

    def node_problem(self, name: str) -> str:
        if isinstance(self.nodes, Unknown):
            return ""
        if not (node := next((node for node in self.nodes if node.metadata.name == name), None)):
            return f"node {name} does not exist"
        ready = condition(node.status.conditions, "Ready")
        return "" if ready.status == "True" else f"node {name} is not Ready: {ready.message or ready.reason}"


def observe(client: Client, namespace: str, name: str, pod: Pod | None, now: datetime) -> Snapshot:
    snapshot = Snapshot(namespace=namespace, name=name, now=now, events=_events(client, namespace, name, pod))
    if pod is None:
        return replace(snapshot, other_claims=_all(client, "resourceclaims", Claim, namespace))
    entries, extended = pod.claim_entries, pod.extended_resources
    if not (entries or extended):
        return snapshot
    node = pod.spec.node_name
    may_use_dra = bool(entries) or not node
    claims = {e.claim: _one(client, "resourceclaims", Claim, e.claim, namespace) for e in entries if e.claim}
    # The name of a claim that does not exist may be a template's.
    templates = [e.template or e.claim or "" for e in entries if e.name and not claims.get(e.claim or "")]
    return replace(
        snapshot,
        claims=claims,
        templates={name: _one(client, "resourceclaimtemplates", PartialObject, name, namespace) for name in templates},
        classes=_all(client, "deviceclasses", DeviceClass) if may_use_dra else (),
        slices=_all(client, "resourceslices", Slice) if may_use_dra else (),
        nodes=_all(client, "nodes", Node, fields=f"metadata.name={node}" if node else ""),
        other_claims=() if node else _all(client, "resourceclaims", Claim),
        other_pods=_all(client, "pods", Pod, fields=_UNFINISHED) if extended and not node else (),
        gpu_nodes=_gpu_nodes(client, node),
    )


def _gpu_nodes(client: Client, node: str) -> tuple[NodeView, ...]:
    """They only add detail, so a cluster or a user without them is not told that something is unread."""
    try:
        return (read_node(client, node, check=False),) if node else tuple(read_nodes(client))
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


def _one(client: Client, resource: str, kind: type[T], name: str, namespace: str = "") -> T | Unknown | None:
    try:
        return read_object(client, resource, kind, name, namespace)
    except ApiError as error:
        cause = "the cluster has no resource.k8s.io/v1, which came with Kubernetes 1.34" if error.code == 404 else error
        return Unknown(f"cannot get {resource}/{name}: {cause}")


def _all(client: Client, resource: str, kind: type[T], namespace: str = "", fields: str = "") -> _Listed[T]:
    try:
        return tuple(list_objects(client, resource, kind, namespace, fieldSelector=fields))
    except ApiError as error:
        # A cluster without DRA has no such objects, and serves extended resources all the same.
        return () if error.code == 404 else Unknown(f"cannot list {resource}: {error}")
