"""Calls about one node: its pods, its Node object and its Events."""

import datetime
from collections.abc import Iterator
from urllib.parse import quote

from deviceplugin.kube.client import ApiError, Client, Metadata, timestamp
from deviceplugin.model.assignments import Record
from deviceplugin.model.evidence import Pod
from deviceplugin.model.ledger import Event
from deviceplugin.parsing.text import one_line

_MIRROR = "kubernetes.io/config.mirror"


class _Metadata(Metadata, frozen=True):
    labels: dict[str, str] = {}
    deletion_timestamp: datetime.datetime | None = None


class _ClaimName(Record, frozen=True):
    resource_claim_name: str | None = None


class _Spec(Record, frozen=True):
    resource_claims: tuple[_ClaimName, ...] = ()


class _Status(Record, frozen=True):
    resource_claim_statuses: tuple[_ClaimName, ...] = ()
    phase: str = ""
    allocatable: dict[str, str] = {}


class _Object(Record, frozen=True):
    """The fields that we read of a Pod or a Node."""

    metadata: _Metadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class Node(Record, frozen=True):
    uid: str
    labels: dict[str, str]
    annotations: dict[str, str]


def _node(found: _Object) -> Node:
    return Node(found.metadata.uid, found.metadata.labels, found.metadata.annotations)


def _pod(found: _Object) -> Pod:
    meta = found.metadata
    deadline = meta.deletion_timestamp.timestamp() if meta.deletion_timestamp else None
    uid = meta.annotations.get(_MIRROR, meta.uid)
    references = found.spec.resource_claims + found.status.resource_claim_statuses
    claims = tuple(f"{meta.namespace}/{one.resource_claim_name}" for one in references if one.resource_claim_name)
    return Pod(uid, f"{meta.namespace}/{meta.name}", found.status.phase, _MIRROR in meta.annotations, deadline, claims)


class Api:
    """The API server, as a process on one node uses it. A list comes with the version from which to watch."""

    def __init__(self, kubeconfig: str, node: str, advice: str = "set KUBECONFIG") -> None:
        self.node = node
        self._own_pods = {"fieldSelector": f"spec.nodeName={node}"}
        self._own_node = {"fieldSelector": f"metadata.name={node}"}
        self.client = Client(kubeconfig, advice)

    def pods(self) -> tuple[dict[str, Pod], str]:
        found, version = self.client.items("api/v1/pods", _Object, self._own_pods)
        return {pod.uid: pod for pod in map(_pod, found)}, version

    def checked_pods(self) -> tuple[dict[str, Pod], str]:
        self.allocatable()  # under a wrong node name, the list would be empty and look true
        return self.pods()

    def pod_changes(self, version: str) -> Iterator[tuple[str, Pod, str]]:
        changes = self.client.changes("api/v1/pods", _Object, self._own_pods, version)
        return ((change, _pod(found), version) for change, found, version in changes)

    def own_node(self) -> tuple[dict[str, Node], str]:
        found, version = self.client.items("api/v1/nodes", _Object, self._own_node)
        return {node.uid: node for node in map(_node, found)}, version

    def node_changes(self, version: str) -> Iterator[tuple[str, Node, str]]:
        changes = self.client.changes("api/v1/nodes", _Object, self._own_node, version)
        return ((change, _node(found), version) for change, found, version in changes)

    def node_uid(self) -> str:
        return self.client.request("GET", f"api/v1/nodes/{self.node}", _Object).metadata.uid

    def patch_node(self, metadata: dict[str, object]) -> None:
        self.client.patch(f"api/v1/nodes/{self.node}", {"metadata": metadata})

    def allocatable(self) -> dict[str, int]:
        node = self.client.request("GET", f"api/v1/nodes/{self.node}", _Object)
        counts = {name: text.replace("k", "000") for name, text in node.status.allocatable.items()}
        return {name: int(text) for name, text in counts.items() if text.isdecimal()}

    def evict(self, pod: Pod, *, dry_run: bool = False) -> None:
        """A dry run is refused as the eviction would be, and changes neither the pod nor its budget."""
        namespace, name = pod.name.split("/")
        options: dict[str, object] = {"preconditions": {"uid": pod.uid}}  # spares a successor of the same name
        path = f"api/v1/namespaces/{quote(namespace)}/pods/{quote(name)}/eviction"
        if dry_run:
            options["dryRun"] = ["All"]
            path += "?dryRun=All"  # the client pauses by path, and a refused dry run must not delay an eviction
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name, "namespace": namespace}}
        _create(self.client, path, eviction | {"deleteOptions": options}, done=(404, 409))

    def post_event(self, event: Event, *, warning: bool = True) -> None:
        post_node_event(self.client, self.node, event, warning=warning)


def post_node_event(client: Client, node: str, event: Event, *, warning: bool) -> None:
    when = timestamp(event.time)
    body = {
        # The name follows from the event, so sending it again after a restart adds nothing.
        "metadata": {"name": f"{node[:200]}.gpuplug-{event.time * 1000:.0f}-{event.sequence}"},
        # The kubelet puts the name in place of the UID, and `kubectl describe node` looks for that.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
        "type": "Warning" if warning else "Normal",
        "reason": event.type,
        "message": one_line(" ".join(": ".join(filter(None, [event.reason, event.message])).split())),
        "source": {"component": "gpuplug", "host": node},
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": 1,
    }
    _create(client, "api/v1/namespaces/default/events", body, done=(409,))


def _create(client: Client, path: str, body: object, done: tuple[int, ...]) -> None:
    try:
        client.request("POST", path, object, json=body)
    except ApiError as error:
        if error.code not in done:
            # The text can come from an admission webhook, and so be anything.
            raise ApiError(one_line(error.problem), error.remedy, code=error.code) from error
