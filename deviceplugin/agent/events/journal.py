"""The event journal: one JSON object a line. The agent appends to it, and drops its oldest lines at the cap."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from deviceplugin.host.files import make_folder, sync_folder
from deviceplugin.model.assignments import Record
from deviceplugin.model.ledger import Event
from deviceplugin.parsing.files import open_file
from deviceplugin.state import stored

_TAIL_BYTES = 1 << 16


def parse_lines(data: bytes) -> Iterator[Event]:
    """Passes over what a crash or a full disk tore. The ledger still had those events, and sent them again."""
    for line in io.BytesIO(data):
        try:
            yield msgspec.json.decode(line, type=Event)
        except (ValueError, msgspec.MsgspecError, RecursionError):
            continue


class Marks(Record, frozen=True):
    """`journal.json`."""

    version: Literal[1]
    delivered: int = 0  # the last event that the endpoint has acknowledged
    trimmed: int = 0  # the last event that was dropped from the file
    signed: int = 0  # the last signed one among those


def read_marks(path: Path) -> Marks:
    try:
        return stored.load(path, Marks) or Marks(1)
    except stored.NewerFormatError:
        raise
    except stored.DamagedError:  # then everything is sent again, which receivers must bear anyway
        return Marks(1)


def tail(path: Path, enough: Callable[[list[Event]], object]) -> list[Event]:
    """The last events: `enough` of them, or else all."""
    try:
        with open_file(path) as file:
            size, window = file.seek(0, os.SEEK_END), _TAIL_BYTES
            while True:
                file.seek(max(size - window, 0))
                events = list(parse_lines(file.read()))
                if window >= size or (events and enough(events)):
                    return events
                window *= 4
    except FileNotFoundError:
        return []


def last_sequence(path: Path) -> int:
    return max((event.sequence for event in tail(path, bool)), default=0)


def append(path: Path, events: Iterable[Event]) -> None:
    make_folder(path.parent)
    with open(path, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        if size == 0:
            os.fchmod(file.fileno(), 0o644)
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        data = b"\n" * torn + b"".join(msgspec.json.encode(event) + b"\n" for event in events)
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
            if size == 0:
                sync_folder(path.parent)
        except OSError as error:
            with contextlib.suppress(OSError):  # what may not be on the disk must not count as journaled
                file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from error
