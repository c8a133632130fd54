"""What the kubelet is told about each device, and then shows in the status of the pods that have it."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from deviceplugin.dra.policy.allocatable import Allocatable
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.taints import Taints, taint_of
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import PreparedDevice
from deviceplugin.model.owners import units_of

Address = tuple[str, str]  # pool, device


class Health(Struct, frozen=True):
    status: Literal["HEALTHY", "UNHEALTHY", "UNKNOWN"]
    reason: str = ""


def health_of_devices(node: str, have: Allocatable, features: Features, taints: Taints) -> dict[Address, Health]:
    """A device that no claim has yet is included, so that a new pod's first status is right."""
    return dict(_unclaimed(node, have, features, taints)) | {
        (device.pool, device.name): _of_prepared(device, have, taints)
        for claim in have.prepared
        if claim.completed
        for device in claim.devices
    }


def _unclaimed(node: str, have: Allocatable, features: Features, taints: Taints) -> Iterator[tuple[Address, Health]]:
    for device in have.to_publish(features):
        taint = taint_of(device.atom, device.type, taints)
        yield (node, device.name), Health("UNHEALTHY", taint.reason) if taint else Health("HEALTHY")


def _of_prepared(device: PreparedDevice, have: Allocatable, taints: Taints) -> Health:
    """By the record, not by the device's name: the pod keeps what it got, whatever is published under that name now."""
    where, owners = atom(device.atom), have.owners
    if units_of(where, owners.offered | owners.leaving | owners.elsewhere) & owners.elsewhere:
        return Health("UNHEALTHY", "the GPU was taken from DRA, as `gpuplug status` shows")
    if taint := taint_of(where, device.type, taints):
        return Health("UNHEALTHY", taint.reason)
    gpu = have.inventory.gpu(device.gpu) if have.inventory else None
    if gpu is None:
        return Health("UNKNOWN", f"the driver does not show {device.gpu}")
    if gpu.passed_through:
        return Health("UNKNOWN", "the GPU is passed through, so only the virtual machine can read its health")
    if device.type == "mig" and all(instance.uuid != device.uuid for instance in gpu.instances):
        return Health("UNHEALTHY", "the MIG instance no longer exists, as after a reset")
    return Health("HEALTHY")
