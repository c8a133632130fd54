"""Repeating queries to a driver that can be slow, and can hang.

Under load a single NVML call can take 10 s, and a probe makes many. A deadline for the whole probe would declare busy
GPUs lost. So a query *hangs* only when none of its calls has returned for `HUNG_SECONDS`. Until then it is *slow*:

- At most one call runs for each key. A reading that finds one still running does not start another.
- While it runs, the key's last result stands, so a slow GPU does not delay the news about the others.
- A key without a last result is waited for, since there is nothing to report in its place.
- A result from before NVML was restarted is dropped when it arrives, because its handles are invalid.

A reading can therefore hold results that earlier readings asked for. `oldest_reading` says how old they are, for a
caller who has just changed the hardware and needs to see that change.
"""

import time
from collections.abc import Callable, Hashable
from typing import Any

from msgspec import Struct

from deviceplugin.gpu.deadline import Call, Deadlines

HUNG_SECONDS: float = 20  # with a scan interval of 5 s, a hung GPU is out within 30 s
_WAIT_SECONDS: float = 2  # for a new answer, where there is an earlier one


class _Started(Struct):
    """A call, with the reading and the session in which it began."""

    call: Call[Any]
    reading: int
    session: int


class Poller:
    """Runs one query for each key, and keeps its last result. A reading is `begin_reading`, `ask`, then `answer`."""

    def __init__(self) -> None:
        self.readings = 0  # how many readings have begun
        self.oldest_reading = 0  # the reading that asked for the oldest answer now in use
        self._deadlines = Deadlines()
        self.session = 0  # a session lasts from NVML's start to its shutdown
        self._queries: dict[Hashable, Callable[[], Any]] = {}
        self._pending: dict[Hashable, _Started] = {}
        self._answered: dict[Hashable, _Started] = {}
        self._slow: list[Call[Any]] = []

    def begin_reading(self) -> None:
        self.readings += 1
        self.oldest_reading, self._slow = self.readings, []

    def ask(self, key: Hashable, query: Callable[[], Any]) -> Call[Any]:
        """Starts a call unless one is under way."""
        self._queries[key] = query
        self._collect(key)
        if key not in self._pending:
            call = self._deadlines.start(key, _WAIT_SECONDS, query)
            self._pending[key] = _Started(call, self.readings, self.session)
        return self._pending[key].call

    def answer(self, key: Hashable) -> Any:
        """Returns or raises the newest result of `ask`. Raises TimeoutError for a call that hangs."""
        call = self._pending[key].call
        call.wait(_WAIT_SECONDS)
        self._collect(key)
        while key not in self._answered and not _hangs(call):  # the first answer has to be waited for
            call = self.ask(key, self._queries[key])
            call.wait_while_progressing(HUNG_SECONDS)
            self._collect(key)
        if _hangs(call):
            self._answered[key] = _Started(Call(HUNG_SECONDS, expired=True), self.readings, self.session)
        elif key in self._pending:
            self._slow.append(call)
        self.oldest_reading = min(self.oldest_reading, self._answered[key].reading)
        return self._answered[key].call.result()

    def seconds_until_hung(self) -> float | None:
        """When the first slow call of this reading would count as hung. None if there is none."""
        return min((max(HUNG_SECONDS - call.silent_seconds, 0) for call in self._slow), default=None)

    def forget(self, *keys: Hashable) -> None:
        """Drops the last results of these keys, so that their next ones are waited for."""
        for key in keys:
            self._answered.pop(key, None)

    def end_session(self, seconds: float) -> None:
        """Call before NVML is shut down. Slow calls get that long to end, and their results do not count."""
        self.session += 1
        end = time.monotonic() + seconds
        for started in tuple(self._pending.values()):
            if not _hangs(started.call):
                started.call.wait_past_deadline(end - time.monotonic())

    def _collect(self, key: Hashable) -> None:
        if key in self._pending and self._pending[key].call.done:
            started = self._pending.pop(key)
            if started.session == self.session:
                self._answered[key] = started


def _hangs(call: Call[Any]) -> bool:
    return not call.done and call.silent_seconds >= HUNG_SECONDS
