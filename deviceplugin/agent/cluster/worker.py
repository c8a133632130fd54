"""A thread that writes to the API server, so that a slow one never delays the agent's reconcile."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from http import HTTPStatus

from msgspec import Struct

from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.backoff import Backoff
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.watch import NOT_INSTALLED, rare_retries, usual_retries
from deviceplugin.model.status import Problem

_RESYNC_SECONDS = 600


class _Failure(Struct, frozen=True):
    problem: Problem | None
    backoff: Backoff
    refused: bool  # whether the retries are the rare ones
    retry_at: float


class Worker(ABC):
    """Compares what should be with what is, each time that it is woken, and writes the difference."""

    def __init__(self, name: str, on_problems: Callable[[], None]) -> None:
        self.problems: tuple[Problem, ...] = ()
        self._name, self._on_problems = name, on_problems
        self._waker = Waker()
        self._lock = threading.Lock()
        self._closed = False
        self._next_round = 0.0
        self._failures: dict[object, _Failure] = {}
        self._earlier_failures: dict[object, _Failure] = {}

    @abstractmethod
    def work(self) -> None:
        """One round. Whatever can fail goes through `attempt`."""

    def leave(self, reason: str, message: str) -> None:  # noqa: B027
        """Takes back what stops being true without an agent. Raises ApiError."""

    def start(self) -> None:
        threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def wake(self) -> None:
        self._waker.wake()

    def close(self, reason: str, message: str) -> None:
        """Waits for the round in progress, so that nothing is written after `leave`."""
        self._closed = True
        with self._lock:
            self.leave(reason, message)

    def again_at(self, when: float) -> None:
        """Asks for another round by that monotonic time."""
        self._next_round = min(self._next_round, when)

    def attempt(
        self, key: object, what: str, action: Callable[[], object], *, not_before: float = 0, optional: bool = False
    ) -> None:
        """Runs the action, or leaves it to a later round. After a failure, only actions with the same key wait.

        An `optional` action needs a right that an earlier release's manifest lacks, so a refusal is no problem.
        """
        failure = self._earlier_failures.get(key)
        due = max(not_before, failure.retry_at if failure else 0)
        if due <= time.monotonic():
            try:
                action()
            except (GpuplugError, OSError) as error:
                failure = _after(failure, what, error, optional=optional)
                due = failure.retry_at
            else:
                return
        if failure:
            self._failures[key] = failure
        self.again_at(due)

    def run_once(self) -> float:
        """Returns the seconds until the next round."""
        self._next_round = time.monotonic() + _RESYNC_SECONDS
        self._earlier_failures, self._failures = self._failures, {}
        with self._lock:
            if not self._closed:
                self.work()
        problems = tuple(dict.fromkeys(failure.problem for failure in self._failures.values() if failure.problem))
        if problems != self.problems:
            self.problems = problems
            self._on_problems()
        return self._next_round - time.monotonic()

    def _run(self) -> None:
        while True:
            self._waker.wait(self.run_once())


def _after(earlier: _Failure | None, what: str, error: GpuplugError | OSError, *, optional: bool) -> _Failure:
    code = error.code if isinstance(error, ApiError) else None
    refused = optional and code in NOT_INSTALLED
    if earlier and earlier.refused == refused:
        backoff = earlier.backoff
    else:
        backoff = rare_retries() if refused else usual_retries()
    # A conflict or a missing object only means that the watch has yet to bring somebody's change.
    quiet = refused or code in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
    problem = None if quiet else Problem.of_request(f"cannot {what}: {describe(error)}", code)
    return _Failure(problem, backoff, refused, time.monotonic() + backoff.next_delay())
