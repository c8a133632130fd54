"""How long a call may take, and how long to wait between its requests."""

import contextlib
import datetime
import email.utils
import threading
import time
from collections.abc import Mapping

from deviceplugin.fabric.types import FabricError

_LONGEST_RETRY_AFTER = 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25


class Deadline:
    """The time limit of one call to the fabric, which all its requests share."""

    def __init__(self, task: str, seconds: float, closed: threading.Event) -> None:
        self._task, self._seconds, self._closed = task, seconds, closed
        self._start = time.monotonic()

    def left(self) -> float:
        """The seconds that remain. Raises once there are none, or gpuplug is stopping."""
        if self._closed.is_set():
            raise FabricError(f"{self._task} was given up, because gpuplug is stopping")
        if (left := self._start + self._seconds - time.monotonic()) <= 0:
            raise FabricError(f"{self._task} has not ended in {self._seconds:g} s", "look at the fabric's tasks")
        return left

    def pause(self, asked: float | None = None) -> None:
        """Waits for as long as the service asked, or else a tenth of the time so far, to notice a quick task soon."""
        usual = min((time.monotonic() - self._start) / 10, _LONGEST_PAUSE)
        self._closed.wait(min(max(asked or usual, _SHORTEST_PAUSE), self.left()))
        self.left()


def retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("retry-after", "").strip()
    if text.isdecimal():
        return min(float(text), _LONGEST_RETRY_AFTER)
    if (then := _date(text)) is None:
        return None
    now = _date(headers.get("date", "")) or time.time()  # the service's clock may be far from ours
    return min(max(then - now, 0), _LONGEST_RETRY_AFTER)


def _date(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or datetime.timezone.utc).timestamp()
    return None
