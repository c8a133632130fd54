"""Where the fabric controller keeps its records, and how it reaches the nodes."""

from collections.abc import Iterator
from urllib.parse import quote

import msgspec
from msgspec import Struct

from deviceplugin.fabric.types import Attachment
from deviceplugin.kube.client import Client
from deviceplugin.kube.resources import Metadata
from deviceplugin.model.assignments import Record
from deviceplugin.model.attach import (
    REQUESTS_ANNOTATION,
    STATUS_ANNOTATION,
    AttachRequest,
    AttachRequests,
    AttachStatus,
    AttachStatuses,
)

LEASE = "gpuplug-fabric"
FABRIC_LABELS = {"app.kubernetes.io/managed-by": "gpuplug-fabric"}
FABRIC_SELECTOR = {"labelSelector": ",".join(map("=".join, FABRIC_LABELS.items()))}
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

    def save(self, device: str, record: Attachment | None) -> None:
        name, version = _PREFIX + device, self._versions.get(device)
        if record is None:
            self._client.request(
                "DELETE", f"{self._path}/{name}", object, json={"preconditions": {"resourceVersion": version}}
            )
            del self.records[device], self._versions[device]
            return
        metadata = {"name": name, "namespace": self._namespace, "labels": FABRIC_LABELS}
        body = {
            "metadata": metadata | ({"resourceVersion": version} if version else {}),
            "data": {_KEY: msgspec.json.encode(record).decode()},
        }
        method, path = ("PUT", f"{self._path}/{name}") if version else ("POST", self._path)
        stored = self._client.request(method, path, _ConfigMap, json=body)
        self.records[device], self._versions[device] = record, stored.metadata.resource_version


class _Node(Record, frozen=True):
    metadata: Metadata


class Mailbox(Struct, frozen=True):
    """A Node's two annotations."""

    uid: str  # its name, by which a watch is to find it
    wishes: str = ""
    echoes: dict[str, AttachStatus] = {}


def requests_text(wishes: dict[str, AttachRequest]) -> str:
    return msgspec.json.encode(AttachRequests(1, wishes), order="deterministic").decode() if wishes else ""


def _mailbox(node: _Node) -> Mailbox:
    annotations = node.metadata.annotations
    try:
        echoes = msgspec.json.decode(annotations[STATUS_ANNOTATION], type=AttachStatuses).gpus
    except (KeyError, ValueError, msgspec.MsgspecError, RecursionError):  # a silent node
        echoes = {}
    return Mailbox(node.metadata.name, annotations.get(REQUESTS_ANNOTATION, ""), echoes)


class Mailboxes:
    def __init__(self, client: Client) -> None:
        self._client = client

    def all(self) -> tuple[dict[str, Mailbox], str]:
        found, version = self._client.items("api/v1/nodes", _Node, metadata_only=True)
        return {box.uid: box for box in map(_mailbox, found)}, version

    def changes(self, version: str) -> Iterator[tuple[str, Mailbox, str]]:
        changes = self._client.changes("api/v1/nodes", _Node, None, version, metadata_only=True)
        return ((change, _mailbox(node), seen) for change, node, seen in changes)

    def post(self, node: str, text: str) -> None:
        self._client.patch(
            f"api/v1/nodes/{quote(node, safe='')}", {"metadata": {"annotations": {REQUESTS_ANNOTATION: text or None}}}
        )
