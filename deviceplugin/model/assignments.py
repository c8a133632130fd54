"""Assignments, which ask that some atoms go to an owner, and the checks of their text."""

import re

from msgspec import Struct

from deviceplugin.model.limits import SLICE_VARIABLE, Limits

IF_BUSY = ("evict", "wait", "refuse")
OWN_VARIABLES = ("GPUPLUG_ALLOCATION_ID", "GPUPLUG_RESERVATION_ID", "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
BIND_VARIABLE = "GPUPLUG_BIND_ID"
MAX_NAME = 255
MAX_TEXT_BYTES = 32 << 10  # The text also goes into the spec's annotations, of which CDI allows 256 KiB.
_ID = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_ATOM_NAME = r"GPU-.*|(tegra|all)(-(gi|slot)\d.*)?"
# A closing backslash or an opening quote makes systemd read on into the next line.
_LEAVES_THE_LINE = r"[\x00-\x08\x0a-\x1f\x7f\x85\u2028\u2029]|\\\s*\Z|\A\s*[\"']"


class Record(Struct, frozen=True, rename="camel"):
    """Base of everything that is stored or printed as JSON."""


class Assignment(Record, frozen=True, kw_only=True):
    """One request from an assignments file, before any check."""

    id: str
    devices: tuple[str, ...]
    binding: str = "hold"  # not an `Owner`, because a bad value is stored with its refusal
    reservation: str = ""
    if_busy: str = "evict"
    env: dict[str, str] = {}
    force: bool = False
    limits: Limits | None = None
    generation: str = ""
    source: str = ""  # the file
    digest: str = ""  # of that file: any change is a new generation


class DesiredState(Struct, frozen=True):
    """What all the assignments files ask for."""

    assignments: tuple[Assignment, ...] = ()
    unassigned: str | None = None  # None if the main file was not read, and empty if it names no owner
    main_file: str = ""
    unreadable: dict[str, str] = {}  # files and folders, with the reason
    missing: frozenset[str] = frozenset()  # files and folders; a problem only if an allocation came from one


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
    return None
