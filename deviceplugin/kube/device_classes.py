"""Reads which devices each DeviceClass selects, and which extended resource it serves."""

from deviceplugin.kube.client import Client, Metadata
from deviceplugin.kube.lookup import list_objects
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json


class _Spec(Record, frozen=True):
    selectors: tuple[Json, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Record, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()


def device_classes(client: Client) -> list[DeviceClass]:
    return list_objects(client, "deviceclasses", DeviceClass)
