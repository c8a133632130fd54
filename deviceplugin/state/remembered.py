"""A value that a plugin keeps across restarts. The plugin serves even where it cannot be stored."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Generic, TypeVar

from deviceplugin.errors import describe
from deviceplugin.host.files import write_if_changed
from deviceplugin.state import stored

log = logging.getLogger(__name__)

T = TypeVar("T")


class Remembered(Generic[T]):
    """One value in one file. A file that cannot be read is set aside, and a failed write shows in `problem`."""

    def __init__(self, path: Path, empty: T) -> None:
        self._path = path
        self.problem: str | None = None
        try:
            self.value: T = stored.load(path, type(empty)) or empty
        except (stored.DamagedError, OSError) as error:
            self.value = empty
            log.warning("%s; starting without it", describe(error))
            with contextlib.suppress(OSError):
                stored.set_aside(path, time.time())

    def keep(self, value: T, *, matters: bool) -> None:
        """Stores the value. `matters` says whether losing it at a restart would be worth a warning."""
        if value == self.value and self.problem is None:
            return
        self.value, self.problem = value, None
        try:
            write_if_changed(self._path, stored.encode(value))
        except OSError as error:
            self.problem = f"cannot write {describe(error)}, so a restart forgets it" if matters else None
