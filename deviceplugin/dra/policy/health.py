"""What the kubelet is told about each device, and then shows in the status of the pods that have it."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from deviceplugin.dra.policy.allocatable import Allocatable
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.taints import Taints, taint_of
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import PreparedDevice

Address = tuple[str, str]  # pool, device


class Health(Struct, frozen=True):
    status: Literal["HEALTHY", "UNHEALTHY", "UNKNOWN"]
    reason: str = ""


def health_of_devices(node: str, allocatable: Allocatable, features: Features, taints: Taints) -> dict[Address, Health]:
    """A device that no claim has yet is included, so that a new pod's first status is right."""
    return dict(_unclaimed(node, allocatable, features, taints)) | {
        (device.pool, device.name): _of_prepared(device, allocatable, taints)
        for claim in allocatable.prepared
        if claim.completed
        for device in claim.devices
    }


def _unclaimed(
    node: str, allocatable: Allocatable, features: Features, taints: Taints
) -> Iterator[tuple[Address, Health]]:
    for device in allocatable.to_publish(features):
        taint = taint_of(device.atom, device.type, taints)
        yield (node, device.name), Health("UNHEALTHY", taint.reason) if taint else Health("HEALTHY")


def _of_prepared(device: PreparedDevice, allocatable: Allocatable, taints: Taints) -> Health:
    """By the record, not by the device's name: the pod keeps what it got, whatever is published under that name now."""
    where = atom(device.atom)
    if allocatable.owners.is_elsewhere(where):
        return Health("UNHEALTHY", "the GPU was taken from DRA, as `gpuplug status` shows")
    if taint := taint_of(where, device.type, taints):
        return Health("UNHEALTHY", taint.reason)
    gpu = allocatable.inventory.gpu(device.gpu) if allocatable.inventory else None
    if gpu is None:
        return Health("UNKNOWN", f"the driver does not show {device.gpu}")
    if gpu.passed_through:
        return Health("UNKNOWN", "the GPU is passed through, so only the virtual machine can read its health")
    if device.type == "mig" and all(instance.uuid != device.uuid for instance in gpu.instances):
        return Health("UNHEALTHY", "the MIG instance no longer exists, as after a reset")
    return Health("HEALTHY")
