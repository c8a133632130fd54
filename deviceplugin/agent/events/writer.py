"""Writes the journal: signs events, keeps the file bounded, and records what has been sent."""

import contextlib
import threading
from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.agent.events import journal
from deviceplugin.agent.events.signing import SIGNED, Signer
from deviceplugin.host.files import identity, write_if_changed
from deviceplugin.model.ledger import Event
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

_EVENT_TTL_SECONDS = 3600  # how long the API server keeps an Event, by default


class JournalWriter:
    """The only writer of the journal and its cursor. The reconcile and the senders' threads share it."""

    def __init__(self, paths: Paths, signer: Signer, max_bytes: int, *, delivering: bool) -> None:
        self._path = paths.journal
        self._cursor_file = paths.journal_cursor
        self._signer = signer
        self._max_bytes = max_bytes
        self._delivering = delivering
        self._lock = threading.Lock()
        self._cursor = journal.read_cursor(paths.journal_cursor)
        self._trimmed_at: object = None  # A trim is repeated only once the file or the cursor has changed.
        self._has_undelivered = False
        self.appended = threading.Event()

    def last_sequence(self) -> int:
        """Never less than what was delivered or trimmed, so that no number is used twice."""
        return max(journal.last_sequence(self._path), self._cursor.delivered, self._cursor.trimmed)

    def append(self, events: Iterable[Event]) -> None:
        with self._lock:
            recent = journal.tail(self._path, lambda found: any(event.signature for event in found))
            previous = max([self._cursor.signed, *(event.sequence for event in recent if event.signature)])
            batch = list(events)
            for position, event in enumerate(batch):
                if event.type in SIGNED:
                    batch[position] = self._signer.sign(event, previous)
                    previous = event.sequence
            journal.append(self._path, batch)
        self.appended.set()

    def make_room(self) -> bool:
        """Drops the oldest events that need no delivery, down to half the cap. Returns whether there is room."""
        with self._lock:
            if self._size() >= self._max_bytes and self._trimmed_at != (identity(self._path), self._cursor.delivered):
                self._trim()
                self._trimmed_at = identity(self._path), self._cursor.delivered
            return self._size() < self._max_bytes or not self._has_undelivered

    def undelivered(self) -> list[Event]:
        with self._lock:
            delivered = self._cursor.delivered
            recent = journal.tail(self._path, lambda found: found[0].sequence <= delivered)
        return [event for event in recent if event.sequence > delivered]

    def delivered(self, sequence: int) -> None:
        with self._lock:
            self._advance(replace(self._cursor, delivered=sequence))

    def unposted(self, most: int, now: float) -> list[Event]:
        """The latest events that are no Kubernetes Events yet. The first time, old ones are left out."""
        cursor = self._cursor

        def is_new(event: Event) -> bool:
            if not cursor.posted:
                return event.time > now - _EVENT_TTL_SECONDS
            return event.sequence > cursor.posted or event.time > cursor.posted_time

        with self._lock:
            recent = journal.tail(self._path, lambda found: len(found) >= most or not is_new(found[0]))
        return list(filter(is_new, recent))[-most:]

    def posted(self, events: list[Event]) -> None:
        if events:
            with self._lock:
                latest = max(self._cursor.posted_time, *(event.time for event in events))
                self._advance(replace(self._cursor, posted=events[-1].sequence, posted_time=latest))

    def _advance(self, cursor: journal.Cursor) -> None:
        self._cursor = cursor
        with contextlib.suppress(OSError):  # On a full disk sending goes on, and a restart sends some again.
            write_if_changed(self._cursor_file, stored.encode(cursor))

    def _size(self) -> int:
        return (identity(self._path) or (0, 0, 0))[2]

    def _trim(self) -> None:
        """The newest line always stays."""
        lines = self._path.read_bytes().splitlines(keepends=True)
        size, count = sum(map(len, lines)), 0
        trimmed, signed = self._cursor.trimmed, self._cursor.signed
        for line in lines[:-1]:
            event = next(journal.parse_lines(line), None)
            if size <= self._max_bytes // 2 or (event and self._is_undelivered(event.sequence)):
                break
            count, size = count + 1, size - len(line)
            if event:
                trimmed = max(trimmed, event.sequence)
                signed = max(signed, event.sequence if event.signature else 0)
        self._has_undelivered = self._is_undelivered(self.last_sequence())
        if count:
            cursor = replace(self._cursor, trimmed=trimmed, signed=signed)
            write_if_changed(self._cursor_file, stored.encode(cursor))
            self._cursor = cursor
            write_if_changed(self._path, b"".join(lines[count:]))

    def _is_undelivered(self, sequence: int) -> bool:
        return self._delivering and sequence > self._cursor.delivered
