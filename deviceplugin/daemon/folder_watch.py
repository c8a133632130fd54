"""Starts a reconcile early when a file changes. A timer always backs it up."""

import contextlib
import fnmatch
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable

from inotify_simple import Event, INotify, flags

from deviceplugin.host.files import FileIdentity, identity, is_temporary

log = logging.getLogger(__name__)

_OF_FILES = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO | flags.CLOSE_WRITE
_OF_FOLDER = flags.MOVE_SELF | flags.DELETE_SELF
_POLL_SECONDS = 1


class FolderWatch:
    """Calls back, on a thread of its own, when a file comes, goes or is saved in one of some folders."""

    def __init__(self, on_change: Callable[[], None], *, ignored: Collection[str] = (), delay: float = 0) -> None:
        """`ignored` has patterns of file names. `delay` is the seconds for which events gather before they are read."""
        self._on_change, self._ignored, self._delay = on_change, ignored, delay
        self._watches: dict[tuple[str, int], int | None] = {}  # None for a folder that is polled
        self._polled: dict[str, object] = {}
        self._ended: list[int] = []  # the watches of deleted folders, from the reading thread

    @functools.cached_property
    def _inotify(self) -> INotify:
        inotify = INotify()
        threading.Thread(target=self._read, args=(inotify,), name="inotify", daemon=True).start()
        return inotify

    def _read(self, inotify: INotify) -> None:
        while True:
            events = inotify.read(read_delay=self._delay * 1000 or None)
            self._ended.extend(event.wd for event in events if event.mask & (flags.DELETE_SELF | flags.UNMOUNT))
            if any(map(self.is_change, events)):
                self._on_change()

    def is_change(self, event: Event) -> bool:
        """A write that fails, as on a full disk, must not start the reconcile that tries it again."""
        appended = event.mask & flags.CLOSE_WRITE and event.name.endswith(".jsonl")
        ignored = any(fnmatch.fnmatchcase(event.name, pattern) for pattern in self._ignored)
        return not (appended or ignored or is_temporary(event.name) or event.mask & flags.IGNORED)

    def follow(self, folders: Iterable[str | os.PathLike[str]]) -> None:
        """Call before each reconcile, because folders appear and are replaced."""
        real = list(map(os.path.realpath, folders))
        self._forget_ended()
        # Repeated, because a folder that was made before the watch on its parent began has sent no event.
        while (wanted := set(map(_nearest_existing, real))) != self._watches.keys():
            self._watch_only(wanted)

    def _forget_ended(self) -> None:
        """A folder that is deleted and made again can have the same inode, but not the same watch."""
        while self._ended:
            ended = self._ended.pop()
            self._watches = {key: watch for key, watch in self._watches.items() if watch != ended}

    def _watch_only(self, wanted: set[tuple[str, int]]) -> None:
        for gone in self._watches.keys() - wanted:
            self._polled.pop(gone[0], None)
            watch = self._watches.pop(gone)
            if watch is not None and watch not in self._watches.values():  # two mounts of a folder share a watch
                with contextlib.suppress(OSError):  # the kernel ends the watch of a deleted folder by itself
                    self._inotify.rm_watch(watch)
        for folder, inode in wanted - self._watches.keys():
            try:
                self._watches[folder, inode] = self._inotify.add_watch(folder, _OF_FILES | _OF_FOLDER)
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


def _nearest_existing(folder: str) -> tuple[str, int]:
    try:
        return folder, os.stat(folder).st_ino
    except OSError:
        return _nearest_existing(os.path.dirname(folder))
