"""The holds' processes, kept so that a restart forgets none that has shed its marks."""

import contextlib
from pathlib import Path
from typing import Literal

from deviceplugin.host import files
from deviceplugin.host.process_table import Member
from deviceplugin.model.assignments import Record
from deviceplugin.state import stored


class Members(Record, frozen=True):
    """`members.json`. It is in the run folder, because a reboot ends them all."""

    version: Literal[1]
    tables: dict[str, list[Member]] = {}


def load_members(path: Path) -> dict[str, list[Member]]:
    try:
        found = stored.load(path, Members)
    except (stored.DamagedError, OSError):
        return {}
    return found.tables if found else {}


def save_members(path: Path, tables: dict[str, list[Member]]) -> None:
    """On a full disk they are still known for as long as this process lives."""
    with contextlib.suppress(OSError):
        if any(tables.values()):
            files.write_if_changed(path, stored.encode(Members(1, tables)), 0o600)
        else:
            files.remove(path)
