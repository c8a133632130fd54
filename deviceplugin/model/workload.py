"""The marks by which a process is known to belong to a hold.

Each bind has a random ID. A process gets it from a variable, from a mount of the hold's spec, from a resource limit
that `borrow` sets, or from its parent. A process that has only the hold's name belongs to it if it also names one of
the hold's GPUs, or is root's, because anybody can guess a name.
"""

import hashlib
import re
from collections.abc import Iterable

BIND_DIGITS = 14  # hexadecimal, and few enough to fit into a resource limit
GRANTS_FOLDER = "/dev/gpuplug"  # In a container, it has one entry for each bind whose spec was applied.


def new_bind(seed: str, allocation_id: str) -> str:
    return hashlib.sha256(f"{seed} {allocation_id}".encode()).hexdigest()[:BIND_DIGITS]


def is_bind(text: str) -> bool:
    return re.fullmatch(f"[0-9a-f]{{{BIND_DIGITS}}}", text) is not None


def bind_mark(bind: str) -> str:
    return f"bind {bind}"


def binds_in(marks: Iterable[str]) -> list[str]:
    return sorted(mark.removeprefix("bind ") for mark in marks if mark.startswith("bind "))


def name_marks(allocation_id: str, devices: Iterable[str]) -> frozenset[str]:
    return frozenset(f"hold {allocation_id} on {device}" for device in devices)


def root_mark(allocation_id: str) -> str:
    return f"hold {allocation_id}"
