"""Reads which extended resource each DeviceClass serves."""

from deviceplugin.kube.client import Client, Metadata
from deviceplugin.kube.resources import GROUP
from deviceplugin.model.assignments import Record


class _Spec(Record, frozen=True):
    extended_resource_name: str = ""


class DeviceClass(Record, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()


def device_classes(client: Client) -> list[DeviceClass]:
    return client.items(f"{GROUP}/deviceclasses", DeviceClass)[0]
