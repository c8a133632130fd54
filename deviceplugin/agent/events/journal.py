"""The event journal: one JSON object a line. The agent appends to it, and drops its oldest lines at the cap."""

import contextlib
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from deviceplugin.host.files import make_folder, sync_folder
from deviceplugin.model.assignments import Record
from deviceplugin.model.ledger import Event
from deviceplugin.parsing.files import open_file
from deviceplugin.state import stored

_TAIL_BYTES = 1 << 16
_POLL_SECONDS = 0.2


def parse_lines(data: bytes) -> Iterator[Event]:
    """Skips lines that a crash or a full disk tore. The ledger still had those events, so they were appended again."""
    for line in io.BytesIO(data):
        try:
            yield msgspec.json.decode(line, type=Event)
        except (ValueError, msgspec.MsgspecError, RecursionError):
            continue


class Cursor(Record, frozen=True):
    """`journal.json`: how far the journal has been delivered, posted and trimmed, as sequence numbers."""

    version: Literal[1]
    delivered: int = 0  # the last event that the endpoint has acknowledged
    trimmed: int = 0  # the last event that was dropped from the file
    signed: int = 0  # the last signed one among those
    posted: int = 0  # the last event that has become a Kubernetes Event
    posted_time: float = 0  # the latest time among those, since the numbers start again if the journal is lost


def read_cursor(path: Path) -> Cursor:
    try:
        return stored.load(path, Cursor) or Cursor(1)
    except stored.NewerFormatError:
        raise
    except stored.DamagedError:  # Everything is then sent again, which a receiver has to expect anyway.
        return Cursor(1)


def tail(path: Path, enough: Callable[[list[Event]], object]) -> list[Event]:
    """The last events. It reads further back until `enough` accepts them, or it has the whole file."""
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


def read(path: Path) -> Iterator[Event]:
    with contextlib.suppress(FileNotFoundError), open_file(path) as file:
        for line in file:
            yield from parse_lines(line)


def follow(path: Path) -> Iterator[Event]:
    """Each event once, and then each new one as it comes. It never ends."""
    last = 0
    while True:
        with contextlib.suppress(FileNotFoundError), open_file(path) as file:
            for event in _follow_file(path, file):
                if event.sequence > last:  # A trimmed journal is a new file with old lines.
                    last = event.sequence
                    yield event
        time.sleep(_POLL_SECONDS)


def _follow_file(path: Path, file: BinaryIO) -> Iterator[Event]:
    """Ends once the file is replaced and has been read to its end, because the trim may have dropped its last lines."""
    offset = 0
    while True:
        try:
            replaced = not os.path.samestat(os.fstat(file.fileno()), path.stat())
        except FileNotFoundError:
            replaced = True
        size = os.fstat(file.fileno()).st_size
        if size < offset:
            return
        data = os.pread(file.fileno(), size - offset, offset)
        whole_lines = data[: data.rfind(b"\n") + 1]
        offset += len(whole_lines)
        yield from parse_lines(whole_lines)
        if replaced:
            return
        time.sleep(_POLL_SECONDS)


def last_sequence(path: Path) -> int:
    return max((event.sequence for event in tail(path, bool)), default=0)


def append(path: Path, events: Iterable[Event]) -> None:
    data = b"".join(msgspec.json.encode(event) + b"\n" for event in events)
    make_folder(path.parent)
    with open(path, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        if size == 0:
            os.fchmod(file.fileno(), 0o644)
        elif os.pread(file.fileno(), 1, size - 1) != b"\n":  # The last line is torn.
            data = b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
            if size == 0:
                sync_folder(path.parent)
        except OSError as error:
            with contextlib.suppress(OSError):  # What may not be on the disk must not count as journaled.
                file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from error
