"""Where the fabric controller keeps its records, and how it reaches the nodes."""

from urllib.parse import quote

import msgspec
from msgspec import Struct

from deviceplugin.fabric.types import Attachment
from deviceplugin.kube.client import Client, Metadata, PartialObject
from deviceplugin.kube.watch import Collection
from deviceplugin.model import attach
from deviceplugin.model.assignments import Record

LEASE = "gpuplug-fabric"
FABRIC_LABELS = {"app.kubernetes.io/managed-by": "gpuplug-fabric"}
FABRIC_SELECTOR = {"labelSelector": ",".join(map("=".join, FABRIC_LABELS.items()))}
_RESTING_LABEL = "gpuplug.dev/resting"
_KEY = "attachment.json"
_PREFIX = "gpuplug-fabric-"


class _ConfigMap(Record, frozen=True):
    metadata: Metadata
    data: dict[str, str] = {}


class Attachments:
    """A ConfigMap for each GPU, named after it. Every write is conditional, which also stops a deposed leader."""

    def __init__(self, client: Client, namespace: str) -> None:
        self.records: dict[str, Attachment] = {}
        self.unreadable: dict[str, str] = {}  # by device, the reason
        self._client, self._namespace = client, namespace
        self._path = f"api/v1/namespaces/{quote(namespace, safe='')}/configmaps"
        self._versions: dict[str, str] = {}

    def load(self) -> None:
        found = self._client.items(self._path, _ConfigMap, FABRIC_SELECTOR)[0]
        self.records, self.unreadable, self._versions = {}, {}, {}
        for one in found:
            device = one.metadata.name.removeprefix(_PREFIX)
            try:
                record = msgspec.json.decode(one.data.get(_KEY, ""), type=Attachment)
            except (ValueError, msgspec.MsgspecError, RecursionError) as error:
                self.unreadable[device] = f"ConfigMap {one.metadata.name} is damaged or from a newer gpuplug: {error}"
            else:
                self.records[device], self._versions[device] = record, one.metadata.resource_version

    def ended_rests(self) -> list[Attachment]:
        """The resting records that somebody else has removed. The label keeps this small however many are attached."""
        selector = {"labelSelector": f"{_RESTING_LABEL}=true"}
        found = self._client.items(self._path, PartialObject, selector, metadata_only=True)[0]
        stored = {one.metadata.name.removeprefix(_PREFIX) for one in found}
        return [record for device, record in self.records.items() if record.retry_at and device not in stored]

    def save(self, device: str, record: Attachment | None) -> None:
        name, version = _PREFIX + device, self._versions.get(device)
        if record is None:
            options = {"preconditions": {"resourceVersion": version}}
            self._client.request("DELETE", f"{self._path}/{name}", object, json=options)
            del self.records[device], self._versions[device]
            return
        labels = FABRIC_LABELS | ({_RESTING_LABEL: "true"} if record.phase == "resting" else {})
        metadata = {"name": name, "namespace": self._namespace, "labels": labels}
        body = {"metadata": metadata, "data": {_KEY: msgspec.json.encode(record).decode()}}
        stored = self._client.save(self._path, _ConfigMap, body, version)
        self.records[device], self._versions[device] = record, stored.metadata.resource_version


class NodeAnnotations(Struct, frozen=True):
    """A Node's two annotations: the controller's requests as text, and the agent's statuses by UUID."""

    uid: str  # the Node's name, which is the key in a watch
    requests: str = ""
    statuses: dict[str, attach.AttachStatus] = {}


Annotations = dict[str, NodeAnnotations]  # by node


def status_at(nodes: Annotations, node: str | None, uuid: str) -> attach.AttachStatus | None:
    return nodes[node].statuses.get(uuid) if node in nodes else None


def requests_text(requests: dict[str, attach.AttachRequest]) -> str:
    return msgspec.json.encode(attach.AttachRequests(1, requests), order="deterministic").decode() if requests else ""


def _annotations(node: PartialObject) -> NodeAnnotations:
    annotations = node.metadata.annotations
    try:
        statuses = msgspec.json.decode(annotations[attach.STATUS_ANNOTATION], type=attach.AttachStatuses).gpus
    except (KeyError, ValueError, msgspec.MsgspecError, RecursionError):  # the node then counts as silent
        statuses = {}
    return NodeAnnotations(node.metadata.name, annotations.get(attach.REQUESTS_ANNOTATION, ""), statuses)


class NodeAnnotationClient(Collection[NodeAnnotations]):
    """Reads every Node's fabric annotations, and writes the controller's."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, "api/v1/nodes", PartialObject, _annotations, selector=None, metadata_only=True)

    def set_requests(self, node: str, text: str) -> None:
        patch = {"metadata": {"annotations": {attach.REQUESTS_ANNOTATION: text or None}}}
        self._client.patch(f"api/v1/nodes/{quote(node, safe='')}", patch)
