"""Deadlines for calls that cannot be cancelled, such as those into the driver.

Each call runs on a worker thread, and only the caller's wait ends at the deadline. The call goes on, so its key stays
taken until it returns: a GPU that hangs then costs one thread, however often it is asked.
"""

import math
import threading
import time
from collections.abc import Callable, Hashable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
_Outcome = tuple[Any, Exception | None]

_thread = threading.local()


class Call(Generic[T]):
    """A call that runs on a worker thread. An `expired` one stands for a call that has already timed out."""

    def __init__(self, seconds: float, *, expired: bool = False) -> None:
        self.expired = expired
        self.abandoned = False  # set by a caller, for the call to stop at its next step
        self._seconds = seconds
        self._progress_at = -math.inf if expired else time.monotonic()
        self._end = self._progress_at + seconds
        self._outcome: _Outcome | None = None
        self._running = threading.Lock()  # held until the end; an Event costs several times as much
        self._running.acquire()

    @property
    def done(self) -> bool:
        return self._outcome is not None

    @property
    def silent_seconds(self) -> float:
        """The time since its start, or since its thread last called `note_progress`."""
        return time.monotonic() - self._progress_at

    def wait(self, seconds: float) -> None:
        self.wait_past_deadline(min(seconds, self._end - time.monotonic()))

    def wait_past_deadline(self, seconds: float) -> None:
        if not self.done and self._running.acquire(timeout=max(seconds, 0)):
            self._running.release()

    def wait_while_progressing(self, silence: float) -> None:
        while not self.done and (left := silence - self.silent_seconds) > 0:
            self.wait_past_deadline(left)

    def result(self) -> T:
        self.wait(self._seconds)
        if self._outcome is None:
            raise TimeoutError(f"no answer from the driver in {self._seconds:g} s")
        value, error = self._outcome
        if error is not None:
            raise error
        return cast(T, value)

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def finish(self, outcome: _Outcome) -> None:
        self._outcome = outcome
        self._running.release()


_Job = tuple[Hashable, Callable[[], Any], Call[Any]]


def note_progress() -> None:
    """Records that the call on this thread, if there is one, does not hang."""
    if call := getattr(_thread, "call", None):
        call.note_progress()


def is_abandoned() -> bool:
    """Whether the call on this thread, if there is one, should take no further step."""
    call = getattr(_thread, "call", None)
    return call is not None and call.abandoned


class Deadlines:
    """Runs calls on worker threads. A key whose last call is still running gets no new call.

    Threads are reused: starting one for each call would cost more than the calls of a scan.
    """

    def __init__(self) -> None:
        self._running: set[Hashable] = set()
        self._idle: list[SimpleQueue[_Job]] = []

    def call(self, key: Hashable, seconds: float, function: Callable[[], T]) -> T:
        return self.start(key, seconds, function).result()

    def start(self, key: Hashable, seconds: float, function: Callable[[], T]) -> Call[T]:
        if key in self._running:
            return Call(seconds, expired=True)
        call = Call[T](seconds)
        worker = self._worker()
        self._running.add(key)
        worker.put((key, function, call))
        return call

    def _worker(self) -> SimpleQueue[_Job]:
        try:
            return self._idle.pop()
        except IndexError:
            jobs: SimpleQueue[_Job] = SimpleQueue()
            threading.Thread(target=self._work, args=(jobs,), name="nvml", daemon=True).start()
            return jobs

    def _work(self, jobs: SimpleQueue[_Job]) -> None:
        while True:
            key, function, call = jobs.get()
            _thread.call = call
            outcome: _Outcome
            try:
                outcome = function(), None
            except Exception as error:
                outcome = None, error
            self._running.discard(key)
            self._idle.append(jobs)
            call.finish(outcome)
