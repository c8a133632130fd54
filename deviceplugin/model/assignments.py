"""Assignments, which ask that some atoms go to an owner, and the checks of their text."""

import re
from typing import Literal

from msgspec import Struct

from deviceplugin.model.enums import StrEnum
from deviceplugin.model.limits import SLICE_VARIABLE, Limits

OWN_SOURCE = "agent"  # the source of the holds that the agent asks for itself
IF_BUSY = ("evict", "wait", "refuse")
OWN_VARIABLES = ("GPUPLUG_ALLOCATION_ID", "GPUPLUG_RESERVATION_ID", "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
BIND_VARIABLE = "GPUPLUG_BIND_ID"
MAX_NAME = 255
MAX_REASON = 512
MAX_COUNT = 256
MAX_DEVICES = 256
MAX_TEXT_BYTES = 32 << 10  # The text also goes into the spec's annotations, of which CDI allows 256 KiB.
_ID = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_ATOM_NAME = r"GPU-.*|(tegra|all)(-(gi|slot)\d.*)?"
# A closing backslash or an opening quote makes systemd read on into the next line.
_LEAVES_THE_LINE = r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]|\\\s*\Z|\A\s*[\"']"


class Record(Struct, frozen=True, rename="camel"):
    """Base of everything that is stored or printed as JSON."""


class Action(StrEnum):
    """What a hold for maintenance is for. Such a hold grants its GPUs to nobody."""

    RESET = "Reset"  # The agent resets the GPUs, and ends the hold.
    REPARTITION = "Repartition"  # The agent changes the MIG layout. Only its own holds have this.
    MAINTAIN = "Maintain"  # Whoever asked for the hold does the work.


class Assignment(Record, frozen=True, kw_only=True):
    """One request from an assignments file or a GPUHold, before any check."""

    id: str
    devices: tuple[str, ...]
    binding: str = "hold"  # not an `Owner`, because a bad value is stored with its refusal
    reservation: str = ""
    if_busy: str = "evict"
    env: dict[str, str] = {}
    force: bool = False
    limits: Limits | None = None
    count: int = 0  # In place of `devices`: the agent picks this many idle GPUs.
    queue: bool = False  # It waits behind other holds, where it would otherwise be refused.
    cordon: bool = False  # It only keeps others off the GPUs, so it goes ahead of the queue and may wait for ever.
    expires_after: int | None = None  # seconds from the bind
    action: str = ""  # an `Action`, unless a later release wrote it
    reason: str = ""
    requested_by: str = ""
    requested_at: float | None = None  # Another time makes it another request, with an expiry of its own.
    changed_by: str = ""  # who made the latest edit, if that is known
    generation: str = ""
    source: str = ""  # the file, or the GPUHold
    digest: str = ""  # of that source: any change is a new generation

    @property
    def identity(self) -> tuple[str, float | None]:
        """An edit keeps this, and with it the request's place in the queue."""
        return self.id, self.requested_at

    @property
    def evicts(self) -> bool:
        """A pod can land on a GPU just after it was picked as idle. Another GPU is picked then."""
        return self.if_busy == "evict" and not self.count

    @property
    def may_queue(self) -> bool:
        return self.queue or self.cordon

    @property
    def waits_by_design(self) -> bool:
        """A cordon or a MIG layout that evicts nobody lets the pods finish, so a long wait is no cause for an alarm."""
        return (self.cordon or self.action == Action.REPARTITION) and not self.evicts


class ReleaseRequest(Record, frozen=True):
    """What `gpuplug release` tells the agent besides removing a file: who ends which request."""

    version: Literal[1]
    id: str
    generation: str
    user: str


class DesiredState(Struct, frozen=True):
    """What all the assignments files and GPUHolds ask for."""

    assignments: tuple[Assignment, ...] = ()
    unassigned: str | None = None  # None if the main file was not read, and empty if it names no owner
    main_file: str = ""
    unreadable: dict[str, str] = {}  # files and folders, with the reason
    missing: frozenset[str] = frozenset()  # files and folders; a problem only if an allocation came from one
    unknown: dict[str, str] = {}  # Like `unreadable`, for one GPUHold or all. It raises no alarm.
    id_clashes: dict[str, str] = {}  # by digest, why a GPUHold is refused its id
    released_by: dict[str, str] = {}  # who is ending a hold, by its id


def id_problem(allocation_id: str) -> str | None:
    if not re.fullmatch(_ID, allocation_id):
        return f"the id {allocation_id!r:.80} must be 1 to 63 letters, digits and inner `-_.`"
    if re.fullmatch(_ATOM_NAME, allocation_id):
        return f"the id {allocation_id!r} is also a device's CDI name; choose another"
    return None


def text_problem(assignment: Assignment) -> str | None:
    """Why the assignment's text cannot go into a path or an env file."""
    if problem := id_problem(assignment.id):
        return problem
    for key in assignment.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            name, equals, _ = key.partition("=")  # What follows may be a secret, and refusals are public.
            return f"env {name + equals!r:.80} is no variable name"
        if len(key) > MAX_NAME:
            return f"env {key:.80} has a name of more than {MAX_NAME} characters; shorten it"
        if key in (*OWN_VARIABLES, BIND_VARIABLE, SLICE_VARIABLE):
            return f"env {key} is set by gpuplug; remove it"
    values = {"reservation": assignment.reservation, "generation": assignment.generation}
    size = sum(map(len, assignment.env))
    for name, value in (values | {f"env {key}": value for key, value in assignment.env.items()}).items():
        try:
            size += len(value.encode())
        except UnicodeEncodeError:
            return f"{name} is not UTF-8 text; convert it"
        if re.search(_LEAVES_THE_LINE, value):
            return f"{name} could leave its line; remove the control character, opening quote or closing backslash"
    if size > MAX_TEXT_BYTES:
        return f"env, reservation and generation have more than {MAX_TEXT_BYTES >> 10} KiB together; shorten them"
    return _remark_problem(assignment)


def _remark_problem(assignment: Assignment) -> str | None:
    """These texts reach no path and no env file, so any character will do. Whatever shows them escapes them."""
    remarks = (
        ("reason", assignment.reason, MAX_REASON),
        ("requestedBy", assignment.requested_by, MAX_NAME),
        ("changedBy", assignment.changed_by, MAX_NAME),
    )
    for name, value, limit in remarks:
        if len(value) > limit:
            return f"{name} has more than {limit} characters; shorten it"
        if re.search(r"[\ud800-\udfff]", value):
            return f"{name} is not UTF-8 text; convert it"
    return None


def terms_problem(assignment: Assignment) -> str | None:
    """Why the assignment's fields do not go together."""
    of_holds = assignment.count or assignment.queue or assignment.cordon or assignment.expires_after
    if of_holds and assignment.binding != "hold":
        return "count, queue, cordon and expiresAfter are for holds alone; remove them, or the binding"
    is_plain = not (assignment.count or assignment.force or assignment.expires_after or assignment.limits)
    if assignment.action and not (is_plain and assignment.binding == "hold"):
        return "an action needs a hold of named devices, without force, expiresAfter or limits; remove those"
    if assignment.count and assignment.devices:
        return "devices and count are both set; keep one"
    if assignment.count and (assignment.force or assignment.cordon):
        return "count picks idle GPUs, so it cannot go with force or cordon; name the devices"
    return None


def request_details(user: str | None, reason: str | None) -> list[str]:
    """Who asked and why, as far as that is known, for a message about an assignment."""
    return [f"{label} {text}" for label, text in (("requested by", user), ("reason:", reason)) if text]
