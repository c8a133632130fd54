"""Reads and writes GPUHolds."""

from urllib.parse import quote

import msgspec

from deviceplugin.kube.client import Client, FullMetadata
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
