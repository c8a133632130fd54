"""Waits for the agent's answer, shows what it waits for, and takes a request back if the wait fails."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

import click

from deviceplugin.agent.client import Interrupt, InterruptedWaitError, describe_blocker, interruptible
from deviceplugin.agent.planner.reasons import PODS, QUEUED, WORKLOAD
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.holds.store import HoldStore
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.parsing.text import printable

NO_AGENT = "NoAgent"
_SHOWN_AT_ONCE = (PODS, WORKLOAD, QUEUED)
_ROUTINE_SECONDS = 2  # The routine steps of a move take less, and are not worth showing.


class Deadline:
    """The end of a command's --timeout, which bounds all of its waits together."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.end = math.inf if seconds is None else time.monotonic() + seconds


def follow(waiting_for: Callable[[], Sequence[Blocker] | None], deadline: Deadline, poll_seconds: float) -> None:
    """Polls until `waiting_for` returns None, and shows each blocker that it returns once."""
    shown: set[str] = set()
    since: dict[str, float] = {}
    while (blockers := waiting_for()) is not None:
        now = time.monotonic()
        since = {blocker.message: since.get(blocker.message, now) for blocker in blockers}
        for blocker in blockers:
            worth_showing = blocker.reason in _SHOWN_AT_ONCE or now - since[blocker.message] >= _ROUTINE_SECONDS
            if worth_showing and blocker.message not in shown:
                shown.add(blocker.message)
                click.echo(f"waiting: {printable(describe_blocker(blocker))}", err=True)
        if now > deadline.end:
            why = "; ".join(map(describe_blocker, blockers)) or "the agent has not answered"
            raise InterruptedWaitError(f"timed out after {deadline.seconds:g} s: {printable(why)}")
        time.sleep(poll_seconds)


def problems_of(status: Status) -> list[Blocker]:
    return [Blocker("Problem", problem) for problem in status.problems]


def cause_of(error: Exception | Interrupt) -> str:
    return str(error) if isinstance(error, Interrupt) else describe(error)


@contextlib.contextmanager
def requesting(store: HoldStore, request: Assignment, *, is_change: bool) -> Iterator[None]:
    """Stores the request for good, but restores the earlier one if the block fails or is interrupted."""
    with interruptible():
        try:
            store.write(request)
            yield
        except (GpuplugError, OSError, Interrupt) as error:
            cause = cause_of(error)
            try:
                is_taken_back = store.take_back(request)
            except (GpuplugError, OSError) as failure:
                problem = f"{cause}\nThe request may still stand, as it cannot be taken back: {describe(failure)}"
                raise GpuplugError(problem, f"see {store.status_command}") from error
            if not is_taken_back:
                raise
            rest = f" {request.id} stays as it was." if is_change else ""
            raise GpuplugError(f"{cause}\nThe request is taken back.{rest}") from error


def is_bound(answer: AssignmentStatus) -> bool:
    return answer.state == "bound" and not answer.waiting_for  # With a blocker, its files are still the old ones.


def wait_until(
    store: HoldStore, request: Assignment, deadline: Deadline, is_done: Callable[[AssignmentStatus], bool] = is_bound
) -> AssignmentStatus:
    """Returns the answer that `is_done` accepts. Raises if the request is refused."""
    answers: list[AssignmentStatus] = []

    def waiting_for() -> Sequence[Blocker] | None:
        answer = store.answer(request)
        if not isinstance(answer, AssignmentStatus):
            return answer
        if answer.state == "refused":
            raise GpuplugError(printable(f"{request.id} is refused ({answer.reason}): {answer.message}"))
        if is_done(answer):
            answers.append(answer)
            return None
        if own := next(filter(store.is_caller, answer.waiting_for), None):
            raise GpuplugError(
                f"{request.id} would wait for this command itself: {own.message}. Start it from a shell that "
                "is not that hold's, or use `gpuplug release --force` with that hold's id"
            )
        place = [Blocker(QUEUED, f"number {answer.queue_position} in the queue")] if answer.queue_position else []
        return [*place, *answer.waiting_for]

    follow(waiting_for, deadline, store.poll_seconds)
    return answers[0]


@contextlib.contextmanager
def releasing(store: HoldStore) -> Iterator[None]:
    try:
        with interruptible():
            yield
    except InterruptedWaitError as error:
        raise GpuplugError(f"{error}\nThe release goes on", f"{store.status_command} shows it.") from error


def wait_until_released(store: HoldStore, hold_id: str, deadline: Deadline) -> bool:
    """Returns whether the workload has left. It cannot have if this command is part of it."""
    has_left = True

    def waiting_for() -> Sequence[Blocker] | None:
        nonlocal has_left
        blockers = store.leaving(hold_id)
        has_left = not any(b.reason == WORKLOAD and store.is_caller(b, hold_id) for b in blockers or ())
        return blockers if has_left else None

    with releasing(store):
        follow(waiting_for, deadline, store.poll_seconds)
    return has_left
