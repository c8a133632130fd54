"""`gpuplug reset --node`: asks that node's agent for the reset in a GPUHold, and waits for the outcome."""

from collections.abc import Sequence

import click

from deviceplugin.agent.client import Interrupt, InterruptedWaitError, interruptible
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.holds.objects import ObjectStore
from deviceplugin.holds.requests import attributed, check_request
from deviceplugin.holds.waiting import Deadline, cause_of, follow
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.objects import HoldStatus
from deviceplugin.model.status import RESETS, Blocker
from deviceplugin.parsing.text import printable

_RESETTING = Blocker("Resetting", "the agent is doing the reset")


def reset_remotely(store: ObjectStore, request: Assignment, timeout: float | None) -> None:
    """Returns once the GPUs are reset and given back. The GPUHold is deleted, whatever the outcome."""
    _require_able_agent(store)
    request = attributed(store, request, None)
    check_request(store, request)
    if not store.keeps_action(request):
        problem = "the cluster's CustomResourceDefinition of GPUHolds is too old to ask for a reset"
        raise GpuplugError(problem, "upgrade the chart or the manifest that installed it")
    with interruptible():
        try:
            store.write(request)
            _wait_for_success(store, request, Deadline(timeout))
        except (InterruptedWaitError, Interrupt) as error:
            rest = "The request is taken back, but the agent finishes a reset that has begun."
            raise GpuplugError(f"{cause_of(error)}\n{rest}" if _delete(store, request) else cause_of(error)) from error
        except (GpuplugError, OSError):
            _delete(store, request)
            raise
        _delete(store, request)


def _require_able_agent(store: ObjectStore) -> None:
    if store.gone:
        raise GpuplugError(store.gone, "start it, since only the agent can reset a GPU for another machine")
    if RESETS not in store.status.capabilities:
        problem = f"the agent of {store.status.node} does not have the capability {RESETS}"
        causes = "it has a helper, is of an earlier release or has not found its GPUs yet"
        raise GpuplugError(f"{problem}: {causes}", "upgrade it, or run `sudo gpuplug reset` on that node")


def _wait_for_success(store: ObjectStore, request: Assignment, deadline: Deadline) -> None:
    def waiting_for() -> Sequence[Blocker] | None:
        shown = store.progress(request)
        if not isinstance(shown, HoldStatus):
            return shown
        if shown.phase == "Refused":
            raise GpuplugError(f"the reset is refused: {_message(shown, 'Accepted')}")
        if shown.phase == "Failed":
            raise GpuplugError(f"the reset has failed: {_message(shown, 'Complete')}")
        if shown.phase == "Succeeded":
            return None
        return shown.waiting_for or ([_RESETTING] if shown.phase == "Bound" else [])

    follow(waiting_for, deadline, store.poll_seconds)


def _message(shown: HoldStatus, condition_type: str) -> str:
    messages = (condition.message for condition in shown.conditions if condition.type == condition_type)
    return printable(next(messages, "")) or "the agent gives no cause"


def _delete(store: ObjectStore, request: Assignment) -> bool:
    """A failure is only shown, because it must not hide the outcome of the reset."""
    try:
        return store.take_back(request)
    except (GpuplugError, OSError) as error:
        problem = f"the GPUHold {request.id} may still exist, as it cannot be deleted: {describe(error)}"
        click.echo(printable(f"{problem}; `kubectl delete gpuhold {request.id}` removes it"), err=True)
        return False
