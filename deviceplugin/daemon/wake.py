"""Ways to start a reconcile early. A timer always backs them up."""

import contextlib
import functools
import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from deviceplugin.host.files import FileIdentity, identity, is_temporary

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


class Waker:
    """Like threading.Event, but safe to set from a signal handler, and cleared by waiting."""

    def __init__(self) -> None:
        self._event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self._event, select.POLLIN)

    def wake(self) -> None:
        os.eventfd_write(self._event, 1)

    def wait(self, seconds: float) -> bool:
        if not self._poll.poll(max(seconds, 0) * 1000):
            return False
        os.eventfd_read(self._event)
        return True


class Signals:
    """Turns signals into flags that the main loop reads between reconciles."""

    def __init__(self, waker: Waker) -> None:
        self.stop = False
        self.reload = False
        self._waker = waker
        for number in (*_STOP_SIGNALS, signal.SIGHUP):
            signal.signal(number, self._note)

    def restore(self) -> None:
        """From now on, a stop signal ends the process at once."""
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stop = True
        self._waker.wake()


class FolderWatch:
    """Calls back when a file comes, goes or is saved in one of some folders.

    Now and then a rename is reported half a second late, because watchdog waits that long to pair its two events.
    """

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watches: dict[tuple[str, int], Any] = {}  # None for a folder that is polled
        self._polled: dict[str, object] = {}

    @functools.cached_property
    def _observer(self) -> Any:
        from watchdog.observers import Observer  # late, so that it does not delay the plugin's first list

        observer = Observer()
        observer.start()
        return observer

    def dispatch(self, event: Any) -> None:
        """A write that fails, as on a full disk, must not start the reconcile that tries it again."""
        appended = event.event_type == "closed" and event.src_path.endswith(".jsonl")
        if not (appended or is_temporary(event.dest_path or event.src_path)):
            self._on_change()

    def follow(self, folders: Iterable[str | os.PathLike[str]]) -> None:
        """Call before each reconcile, because folders appear and are replaced."""
        real = list(map(os.path.realpath, folders))
        # Repeated, because a folder that was made before the watch on its parent began has sent no event.
        while (wanted := set(map(_nearest_existing, real))) != self._watches.keys():
            self._watch_only(wanted)

    def _watch_only(self, wanted: set[tuple[str, int]]) -> None:
        for gone in self._watches.keys() - wanted:
            self._polled.pop(gone[0], None)
            if watch := self._watches.pop(gone):
                with contextlib.suppress(KeyError, OSError):
                    self._observer.unschedule(watch)
        for folder, inode in wanted - self._watches.keys():
            try:
                self._watches[folder, inode] = self._observer.schedule(self, folder, event_filter=_changes())
            except OSError as error:
                self._watches[folder, inode] = None
                self._polled[folder] = first = _contents(folder)
                threading.Thread(target=self._poll, args=(folder, first), name="poll", daemon=True).start()
                log.warning("cannot watch %s (%s), so it is polled; raise the fs.inotify limits", folder, error)

    def _poll(self, folder: str, first: object) -> None:
        """All processes of a user share the inotify limits, and the agent's own timer takes minutes."""
        seen = first
        while self._polled.get(folder) is first:
            time.sleep(_POLL_SECONDS)
            before, seen = seen, _contents(folder)
            if seen != before:
                self._on_change()


def _contents(folder: str) -> dict[str, FileIdentity | None]:
    try:
        return {name: identity(os.path.join(folder, name)) for name in (".", *os.listdir(folder))}
    except OSError:
        return {}


def _changes() -> list[type]:
    from watchdog import events

    files = [events.FileCreatedEvent, events.FileDeletedEvent, events.FileMovedEvent, events.FileClosedEvent]
    return [*files, events.DirCreatedEvent, events.DirDeletedEvent]


def _nearest_existing(folder: str) -> tuple[str, int]:
    try:
        return folder, os.stat(folder).st_ino
    except OSError:
        return _nearest_existing(os.path.dirname(folder))
