"""The journal's writer: signs events, keeps the file bounded, and knows what the receiver has."""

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


class JournalWriter:
    def __init__(self, paths: Paths, signer: Signer, max_bytes: int, *, delivering: bool) -> None:
        self._paths, self._signer = paths, signer
        self._max_bytes, self._delivering = max_bytes, delivering
        self._lock = threading.Lock()
        self._marks = journal.read_marks(paths.journal_marks)
        self._trimmed_at: object = None  # the file and the acknowledgement with which nothing more could go
        self._awaited = False
        self.appended = threading.Event()

    def last_sequence(self) -> int:
        """Never less than what was delivered or trimmed, so that no number is used twice."""
        return max(journal.last_sequence(self._paths.journal), self._marks.delivered, self._marks.trimmed)

    def append(self, events: Iterable[Event]) -> None:
        path = self._paths.journal
        with self._lock:
            recent = journal.tail(path, lambda found: any(event.signature for event in found))
            previous = max([self._marks.signed, *(event.sequence for event in recent if event.signature)])
            batch = []
            for event in events:
                batch.append(self._signer.sign(event, previous) if event.type in SIGNED else event)
                previous = event.sequence if event.type in SIGNED else previous
            journal.append(path, batch)
        self.appended.set()

    def make_room(self) -> bool:
        """Drops the oldest events that nobody waits for, down to half the cap. Returns whether there is room."""
        path = self._paths.journal
        with self._lock:
            if self._size() >= self._max_bytes and self._trimmed_at != (identity(path), self._marks.delivered):
                self._trim()
                self._trimmed_at = identity(path), self._marks.delivered
            return self._size() < self._max_bytes or not self._awaited

    def undelivered(self) -> list[Event]:
        with self._lock:
            delivered = self._marks.delivered
            recent = journal.tail(self._paths.journal, lambda found: found[0].sequence <= delivered)
        return [event for event in recent if event.sequence > delivered]

    def delivered(self, sequence: int) -> None:
        with self._lock:
            self._marks = replace(self._marks, delivered=sequence)
            with contextlib.suppress(OSError):  # a full disk must not stop delivery; a restart then sends some again
                write_if_changed(self._paths.journal_marks, stored.encode(self._marks))

    def _size(self) -> int:
        return (identity(self._paths.journal) or (0, 0, 0))[2]

    def _trim(self) -> None:
        """The newest line always stays."""
        lines = self._paths.journal.read_bytes().splitlines(keepends=True)
        size, count = sum(map(len, lines)), 0
        trimmed, signed = self._marks.trimmed, self._marks.signed
        for line in lines[:-1]:
            event = next(journal.parse_lines(line), None)
            if size <= self._max_bytes // 2 or (event and self._is_awaited(event.sequence)):
                break
            count, size = count + 1, size - len(line)
            if event:
                trimmed = max(trimmed, event.sequence)
                signed = max(signed, event.sequence if event.signature else 0)
        self._awaited = self._is_awaited(self.last_sequence())
        if count:
            marks = replace(self._marks, trimmed=trimmed, signed=signed)
            write_if_changed(self._paths.journal_marks, stored.encode(marks))
            self._marks = marks
            write_if_changed(self._paths.journal, b"".join(lines[count:]))

    def _is_awaited(self, sequence: int) -> bool:
        return self._delivering and sequence > self._marks.delivered
