"""Checks a GPUHold's spec, and turns it into the request that the planner reads."""

import hashlib
import json
from typing import Any

import msgspec

from deviceplugin.kube.holds import GpuHold
from deviceplugin.model import objects
from deviceplugin.model.assignments import IF_BUSY, MAX_COUNT, MAX_DEVICES, MAX_NAME, MAX_REASON, Action, Assignment
from deviceplugin.model.limits import parse_limits
from deviceplugin.model.objects import HoldObject, HoldSpec
from deviceplugin.parsing.text import one_line
from deviceplugin.parsing.times import parse_duration

_SPEC_FIELDS = {field.encode_name for field in msgspec.structs.fields(HoldSpec)}


def hold_object(hold: GpuHold) -> HoldObject:
    meta = hold.metadata
    assignment, problem = None, ""
    try:
        assignment = _assignment(hold)
    except (ValueError, msgspec.ValidationError) as error:
        problem = one_line(f"the spec cannot be used: {error}")
    return HoldObject(
        uid=meta.uid,
        name=meta.name,
        generation=meta.generation,
        assignment=assignment,
        problem=problem,
        deleting=meta.deletion_timestamp is not None,
        finished=hold.typed_status().phase in objects.FINISHED,
        released_by=_user(hold, objects.RELEASED_BY),
    )


def _assignment(hold: GpuHold) -> Assignment:
    """The schema checks most of this too, but it may be that of another release."""
    meta, spec = hold.metadata, hold.typed_spec()
    if unknown := sorted(hold.spec.keys() - _SPEC_FIELDS):
        raise ValueError(f"this node's agent does not know {unknown[0]!r:.80}; remove it, or upgrade the agent")
    if spec.if_busy not in IF_BUSY:
        raise ValueError(f"ifBusy is {spec.if_busy!r:.80}; allowed: {', '.join(IF_BUSY)}")
    if spec.action not in ("", Action.RESET):
        raise ValueError(f"action is {spec.action!r:.80}; allowed: {Action.RESET}")
    if len(spec.devices) > MAX_DEVICES:
        raise ValueError(f"devices has more than {MAX_DEVICES} IDs")
    if not 0 <= spec.count <= MAX_COUNT:
        raise ValueError(f"count is {spec.count}; allowed: 1 to {MAX_COUNT}")
    # An edit that did not renew the annotations may be anybody's.
    is_attributed = meta.annotations.get(objects.CHANGED_GENERATION) == str(meta.generation)
    return Assignment(
        id=meta.name,
        devices=tuple(device.strip() for device in spec.devices),
        reservation=spec.reservation,
        if_busy=spec.if_busy,
        limits=parse_limits(_as_text(spec.limits)),
        count=spec.count,
        queue=spec.queue,
        cordon=spec.cordon,
        expires_after=parse_duration(spec.expires_after, "expiresAfter") if spec.expires_after else None,
        action=spec.action,
        reason=one_line(spec.reason, MAX_REASON),
        requested_by=one_line(spec.requested_by, MAX_NAME),
        requested_at=meta.creation_timestamp.timestamp() if meta.creation_timestamp else None,
        changed_by=_user(hold, objects.CHANGED_BY) if is_attributed else "",
        generation=f"{meta.generation}-{meta.uid[:8]}",  # A request to release must not fit the next of that name.
        source=objects.source_of(meta.name),
        digest=hashlib.sha256(json.dumps([meta.uid, hold.spec], sort_keys=True).encode()).hexdigest()[:16],
    )


def _user(hold: GpuHold, annotation: str) -> str:
    return one_line(hold.metadata.annotations.get(annotation, ""), MAX_NAME)


def _as_text(value: Any) -> Any:
    """The parser of limits takes numbers as text, which is how a file gives them."""
    return {key: _as_text(inner) for key, inner in value.items()} if isinstance(value, dict) else str(value)
