"""Reads and writes GPUHolds."""

from urllib.parse import quote

import msgspec

from deviceplugin.kube.client import MERGE_PATCH, Client, FullMetadata
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.model.objects import API_VERSION, HoldSpec, HoldStatus

PATH = f"apis/{API_VERSION}/gpuholds"


class GpuHold(Record, frozen=True):
    """The spec and the status are decoded on demand, so that one bad object cannot spoil a list."""

    metadata: FullMetadata
    spec: Json = {}
    status: Json = {}

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def node_name(self) -> object:
        return self.spec.get("nodeName")

    def typed_spec(self) -> HoldSpec:
        """Raises msgspec.ValidationError."""
        return msgspec.convert(self.spec, HoldSpec)

    def typed_status(self) -> HoldStatus:
        try:
            return msgspec.convert(self.status, HoldStatus)
        except msgspec.ValidationError:
            return HoldStatus()


def hold_path(name: str) -> str:
    return f"{PATH}/{quote(name, safe='')}"


def find_hold(client: Client, name: str) -> GpuHold | None:
    return client.find(hold_path(name), GpuHold)


def set_finalizers(client: Client, hold: GpuHold, finalizers: tuple[str, ...]) -> GpuHold:
    """Like the two below, it fails with a conflict if the object has changed since it was read."""
    patch = {"metadata": _as_read(hold) | {"finalizers": finalizers}}
    return client.request("PATCH", hold_path(hold.metadata.name), GpuHold, json=patch, headers=MERGE_PATCH)


def set_status(client: Client, hold: GpuHold, status: HoldStatus) -> GpuHold:
    fields = msgspec.to_builtins(status)
    for blocker in fields.get("waitingFor", ()):
        del blocker["pids"]
    metadata = _as_read(hold) | {"name": hold.metadata.name}
    body = {"apiVersion": API_VERSION, "kind": "GPUHold", "metadata": metadata, "spec": hold.spec, "status": fields}
    return client.request("PUT", f"{hold_path(hold.metadata.name)}/status", GpuHold, json=body)


def delete_hold(client: Client, hold: GpuHold) -> None:
    client.request("DELETE", hold_path(hold.metadata.name), msgspec.Raw, json={"preconditions": _as_read(hold)})


def _as_read(hold: GpuHold) -> Json:
    return {"uid": hold.uid, "resourceVersion": hold.metadata.resource_version}
