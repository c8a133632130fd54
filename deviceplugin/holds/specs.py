"""Converts between a GPUHold and the requests and answers that the commands work with."""

import re
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.kube.hold_specs import hold_object
from deviceplugin.kube.holds import GpuHold
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import Json
from deviceplugin.model.objects import FINISHED, HoldSpec, is_from_object, source_of
from deviceplugin.model.status import AssignmentStatus, Status
from deviceplugin.parsing.times import duration_text, parse_time


def spec_of(request: Assignment, node: str) -> Json:
    spec = HoldSpec(
        node_name=node,
        devices=request.devices,
        count=request.count,
        queue=request.queue,
        cordon=request.cordon,
        expires_after=duration_text(request.expires_after) if request.expires_after else "",
        reason=request.reason,
        requested_by=request.requested_by,
        reservation=request.reservation,
        action=request.action,
    )
    fields: Json = msgspec.to_builtins(spec) | {"ifBusy": request.if_busy}
    if request.devices:  # They are immutable, so another order or spelling must not look like a change.
        fields["devices"] = sorted({str(Atom.parse(name)) for name in request.devices})
    if request.limits:
        limits = msgspec.to_builtins(request.limits)
        pages = {str(size): count for size, count in limits.pop("hugepages", ())}
        # They go as text, since the schema's numbers have only 32 bits.
        fields["limits"] = {name: str(value) for name, value in limits.items()} | (
            {"hugepages": pages} if pages else {}
        )
    return fields


def difference(old: Json, new: Json) -> Json:
    """The merge patch that turns one into the other."""
    patch = {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}
    nested = (key for key in patch if isinstance(old.get(key), dict) and isinstance(new.get(key), dict))
    return patch | {key: difference(old[key], new[key]) for key in nested}


def request_of(hold: GpuHold) -> Assignment | None:
    """None if the spec cannot be understood."""
    request = hold_object(hold).assignment
    return replace(request, reason=hold.typed_spec().reason) if request else None


def asks_for(hold: GpuHold, request: Assignment, node: str) -> bool:
    stored = request_of(hold)
    return stored is not None and hold.node_name == node and spec_of(stored, node) == spec_of(request, node)


def is_leaving(hold: GpuHold) -> bool:
    return bool(hold.metadata.deletion_timestamp) or hold.typed_status().phase == "Releasing"


def is_finished(hold: GpuHold) -> bool:
    """Whether its action has ended and its GPUs have moved on. The object is then only a record of the outcome."""
    return hold.typed_status().phase in FINISHED


def has_ended(hold: GpuHold) -> bool:
    """Whether it has no GPUs and will get none. A refusal stands until the object changes, so it counts too."""
    return is_leaving(hold) or is_finished(hold) or hold.typed_status().phase == "Refused"


def answer_of(hold: GpuHold) -> AssignmentStatus:
    """As the node's own status would have it, where a refused edit is a refusal."""
    refusals = (c for c in hold.typed_status().conditions if c.type == "Accepted" and c.status == "False")
    if refusal := next(refusals, None):
        reason = re.sub(r"\B(?=[A-Z])", "-", refusal.reason).lower()
        return replace(in_force(hold), state="refused", reason=reason, message=refusal.message)
    return in_force(hold)


def in_force(hold: GpuHold) -> AssignmentStatus:
    name, shown = hold.metadata.name, hold.typed_status()
    request = request_of(hold) or Assignment(id=name, devices=(), requested_by=str(hold.spec.get("requestedBy", "")))
    try:
        bound_at = parse_time(shown.bound_at, "boundAt") if shown.bound_at else None
        expires_at = parse_time(shown.expires_at, "expiresAt") if shown.expires_at else None
    except ValueError as error:
        raise GpuplugError(f"the status of the GPUHold {name} cannot be read: {error}") from None
    return AssignmentStatus(
        id=name,
        binding=request.binding,
        generation=request.generation,
        source=source_of(name),
        atoms=tuple(str(atom) for atom in map(Atom.parse, shown.devices or request.devices) if atom),
        state="bound" if shown.phase in ("Bound", "Releasing") else "waiting",
        waiting_for=shown.waiting_for,
        env_file=shown.env_file,
        if_busy=request.if_busy,
        count=request.count,
        queue=request.queue,
        cordon=request.cordon,
        queue_position=shown.queue_position or None,
        requested_by=request.requested_by,
        request_reason=request.reason,
        requested_at=request.requested_at,
        bound_at=bound_at,
        expires_after=request.expires_after,
        expires_at=expires_at,
        action=request.action,
    )


def with_objects(published: Status, holds: Iterable[GpuHold]) -> Status:
    """A GPUNode can be seconds behind, so what it says of GPUHolds is replaced by the objects themselves."""
    from_files = (shown for shown in published.assignments if not is_from_object(shown.source))
    from_objects = (in_force(hold) for hold in holds if not has_ended(hold))
    ended = tuple(ended for ended in published.ended if not is_from_object(ended.source))
    return replace(published, assignments=(*from_files, *from_objects), ended=ended)
