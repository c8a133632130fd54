"""Decides what the controller reports to the cluster: each waiting claim's binding condition, and Events."""

from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.fabric.policy.attachments import STATUS_SECONDS, is_withdrawn, waits_for
from deviceplugin.fabric.policy.observation import Observation
from deviceplugin.fabric.types import FAILED, READY, AllocatedDevice, Attachment, Condition

FAILURE = "FabricGpuFailed"


class ConditionUpdate(Struct, frozen=True):
    """A condition to write on one allocated device, with the GPU's UUID once it is ready."""

    device: AllocatedDevice
    condition: Condition
    uuid: str | None = None


def condition_updates(observed: Observation, *, is_published: bool) -> list[ConditionUpdate]:
    """`is_published` says whether a ResourceSlice may still list the device."""
    waiting = (device for device in observed.allocated if not (device.ready or device.failed))
    updates = (_update(device, observed, is_published) for device in waiting)
    return [update for update in updates if update and update.condition != update.device.condition]


def _update(device: AllocatedDevice, observed: Observation, is_published: bool) -> ConditionUpdate | None:
    def not_ready(reason: str, message: str) -> ConditionUpdate:
        return ConditionUpdate(device, Condition(READY, False, reason, message))

    record = observed.record
    if failure := _failure(observed):
        # While the device is published, the scheduler would give it to the failed claim again.
        return None if is_published else ConditionUpdate(device, Condition(FAILED, True, "AttachFailed", failure))
    why = waits_for(record, observed.status, observed.call_error) if record else None
    if record and record.node == device.node and why == "":
        return ConditionUpdate(device, Condition(READY, True, "Attached", f"attached to {record.node}"), record.uuid)
    if device.admin:
        return not_ready("NotAttached", "admin access moves no GPU, and this one is not here")
    if record is None:
        return not_ready("Unlisted", "waiting for the fabric to list its GPUs")
    if why and (observed.status or record.phase != "announcing" or observed.now - record.since >= STATUS_SECONDS):
        return not_ready(record.phase.capitalize(), why)
    return None


def _failure(observed: Observation) -> str:
    if observed.record:
        return observed.record.failure
    if observed.listed_at is None or not is_withdrawn(observed):
        return ""
    if observed.listed is None:
        return "the fabric no longer lists it"
    gpu = observed.listed.gpu
    return f"the fabric lists it as {gpu.state}" + (f": it is {gpu.restriction}" if gpu.restriction else "")


def phase_of(record: Attachment | None) -> str:
    return record.phase if record else "free"


def events_for(before: Attachment | None, after: Attachment | None) -> Iterator[tuple[str, str]]:
    """The type and text of each Event for one change of a record."""
    was, now = phase_of(before), phase_of(after)
    if after and after.failure and not (before and before.failure):
        yield FAILURE, f"is withdrawn: {after.failure}"
    if after and (was, now) == ("arriving", "attached"):
        yield "FabricGpuAttached", f"is attached for claim {after.claim}"
    if was == "detaching" and now != was:
        yield "FabricGpuDetached", "is detached"
