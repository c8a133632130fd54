"""Calls about one node: its pods, its Node object, its Events and its agent's rights."""

import msgspec

from deviceplugin.kube import events
from deviceplugin.kube.client import ApiError, Client, FullMetadata, timestamp
from deviceplugin.kube.eviction import eviction_request
from deviceplugin.kube.watch import Collection
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.model.evidence import Pod
from deviceplugin.model.ledger import Event
from deviceplugin.model.objects import Condition
from deviceplugin.parsing.quantities import amount
from deviceplugin.parsing.text import one_line

GPU_UNHEALTHY = "GpuUnhealthy"  # the type of our condition of a Node
_MIRROR = "kubernetes.io/config.mirror"
_POD_LIST_SECONDS = 45  # Up to Kubernetes 1.30, etcd reads every pod of the cluster to list those of one node.
_REVIEWS = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class _ClaimName(Record, frozen=True):
    name: str = ""  # within the pod
    resource_claim_name: str | None = None


class _Resources(Record, frozen=True):
    claims: tuple[_ClaimName, ...] = ()


class _Container(Record, frozen=True):
    name: str = ""
    resources: _Resources = _Resources()


class _Spec(Record, frozen=True):
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[_ClaimName, ...] = ()


class _NodeInfo(Record, frozen=True):
    kubelet_version: str = ""


class _RequestMapping(Record, frozen=True):
    container_name: str = ""


class _ExtendedClaim(Record, frozen=True):
    """The claim that the scheduler makes for a pod when DRA serves a resource such as nvidia.com/gpu."""

    resource_claim_name: str = ""
    request_mappings: tuple[_RequestMapping, ...] = ()


class _Status(Record, frozen=True):
    resource_claim_statuses: tuple[_ClaimName, ...] = ()
    extended_resource_claim_status: _ExtendedClaim = _ExtendedClaim()
    phase: str = ""
    allocatable: dict[str, str] = {}
    node_info: _NodeInfo = _NodeInfo()


class _Object(Record, frozen=True):
    """The fields that we read of a Pod or a Node."""

    metadata: FullMetadata
    spec: _Spec = _Spec()
    status: _Status = _Status()


class _Conditions(Record, frozen=True):
    conditions: tuple[Json, ...] = ()


class _NodeObject(Record, frozen=True):
    metadata: FullMetadata
    status: _Conditions = _Conditions()


class Node(Record, frozen=True):
    uid: str
    labels: dict[str, str]
    annotations: dict[str, str]
    gpu_condition: Condition | None = None


def _node(found: _NodeObject) -> Node:
    ours = next((one for one in found.status.conditions if one.get("type") == GPU_UNHEALTHY), None)
    try:
        condition = msgspec.convert(ours, Condition)
    except msgspec.ValidationError:  # There is none, or somebody else wrote it.
        condition = None
    return Node(found.metadata.uid, found.metadata.labels, found.metadata.annotations, condition)


def _pod(found: _Object) -> Pod:
    meta = found.metadata
    deadline = meta.deletion_timestamp.timestamp() if meta.deletion_timestamp else None
    references = found.spec.resource_claims + found.status.resource_claim_statuses
    claims = [
        (one.name, f"{meta.namespace}/{one.resource_claim_name}") for one in references if one.resource_claim_name
    ]
    by_name = dict(claims)
    containers = found.spec.containers + found.spec.init_containers
    asked = ((one.name, container.name) for container in containers for one in container.resources.claims)
    names = [claim for _, claim in claims]
    users = [(by_name[name], container) for name, container in asked if name in by_name]
    if (extended := found.status.extended_resource_claim_status).resource_claim_name:
        names.append(f"{meta.namespace}/{extended.resource_claim_name}")
        users += dict.fromkeys((names[-1], mapping.container_name) for mapping in extended.request_mappings)
    return Pod(
        uid=meta.annotations.get(_MIRROR, meta.uid),
        name=f"{meta.namespace}/{meta.name}",
        phase=found.status.phase,
        static=_MIRROR in meta.annotations,
        grace_ends=deadline,
        claims=tuple(names),
        claim_containers=tuple(users),
        init_containers=tuple(container.name for container in found.spec.init_containers),
    )


class Api:
    """The API server, as a process on one node uses it."""

    def __init__(self, kubeconfig: str, node: str, advice: str = "set KUBECONFIG", *, as_node: bool = False) -> None:
        """With `as_node`, requests about pods are made as the node's kubelet, which reaches no other node's pods."""
        self.node = node
        self.kubelet_version = ""  # as of the last call of `allocatable`
        self._own_pods = {"fieldSelector": f"spec.nodeName={node}"}
        self.client = Client(kubeconfig, advice)
        self._as_node = as_node
        self._pod_client = Client(kubeconfig, advice, impersonate=f"system:node:{node}") if as_node else self.client
        self.pods = Collection(
            self._pod_client, "api/v1/pods", _Object, _pod, list_seconds=_POD_LIST_SECONDS, selector=self._own_pods
        )
        own_node = {"fieldSelector": f"metadata.name={node}"}
        self.own_node = Collection(self.client, "api/v1/nodes", _NodeObject, _node, selector=own_node)

    def checked_pods(self) -> tuple[dict[str, Pod], str]:
        self.allocatable()  # under a wrong node name, the list would be empty and look true
        return self.pods.all()

    def node_uid(self) -> str:
        return self.client.request("GET", f"api/v1/nodes/{self.node}", _Object).metadata.uid

    def patch_node(self, metadata: dict[str, object]) -> None:
        try:
            self.client.patch(f"api/v1/nodes/{self.node}", {"metadata": metadata})
        except ApiError as error:
            problem = f"cannot write the Node's {' and '.join(metadata)}: {one_line(error.problem)}"
            raise ApiError(problem, error.remedy, code=error.code) from error

    def set_node_condition(self, condition: Condition) -> None:
        fields = msgspec.to_builtins(condition) | {"lastHeartbeatTime": timestamp()}
        patch_node_condition(self.client, self.node, fields)

    def allocatable(self) -> dict[str, int]:
        node = self.client.request("GET", f"api/v1/nodes/{self.node}", _Object)
        self.kubelet_version = node.status.node_info.kubelet_version
        return {name: int(amount(text)) for name, text in node.status.allocatable.items()}

    def evict(self, pod: Pod, *, dry_run: bool = False) -> bool:
        """Returns False if the pod was gone already."""
        path, body = eviction_request(pod.name, uid=pod.uid, dry_run=dry_run)
        # A 409 is a failure. It can mean a successor of the same name, but also a conflict on the disruption budget.
        return self._pod_client.create(path, body, done=(404,))

    def post_event(self, event: Event, *, warning: bool = True) -> None:
        post_node_event(self.client, self.node, event, warning=warning)


class Inspector(Api):
    """For the doctor: asks the API server what the agent may do, and which pods could reach every GPU."""

    def missing_rights(
        self, *, watches_node: bool = False, patches_node: bool = False, evicts: bool = True
    ) -> list[str]:
        prefix = "impersonate-on:associated-node:" if self._as_node else ""
        needed = [f"{prefix}list pods", f"{prefix}watch pods", "get nodes"]
        if evicts:
            needed.append(f"{prefix}create pods/eviction")
        needed.append("create events")
        if self._as_node:
            needed.append("impersonate:associated-node nodes.authentication.k8s.io")
        if watches_node:
            needed += ["list nodes", "watch nodes"]
        if patches_node:
            needed.append("patch nodes")
        return [right for right in needed if not self.is_allowed(*right.split())]

    def is_allowed(self, verb: str, target: str, *, namespace: str | None = None) -> bool:
        """An empty namespace stands for all of them."""
        resource, _, subresource = target.partition("/")
        resource, _, group = resource.partition(".")
        if namespace is None:
            namespace = "default" if resource == "events" else ""  # where the Events of a Node go
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource, "namespace": namespace}
        review = self.client.request("POST", _REVIEWS, Json, json={"spec": {"resourceAttributes": asked}})
        return bool(review.get("status", {}).get("allowed"))

    def privileged_pods(self) -> list[str]:
        pods = self._pod_client.request("GET", "api/v1/pods", Json, params=self._own_pods).get("items") or ()
        return [
            f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
            for pod in pods
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
            and any(c.get("securityContext", {}).get("privileged") for c in pod.get("spec", {}).get("containers", ()))
        ]


def patch_node_condition(client: Client, node: str, fields: Json) -> None:
    """A strategic merge leaves the other conditions alone, whatever the kubelet writes at the same time."""
    patch = {"status": {"conditions": [fields]}}
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    client.request("PATCH", f"api/v1/nodes/{node}/status", msgspec.Raw, json=patch, headers=headers)


def post_node_event(client: Client, node: str, event: Event, *, warning: bool) -> None:
    events.post(client, events.on_node(node, event, warning=warning))
