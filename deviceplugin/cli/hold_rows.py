"""The table of holds, which the views of one node and of the fleet share."""

from collections.abc import Iterator, Sequence

from deviceplugin.agent.forecast import keeps_pods_off
from deviceplugin.cli.table import NONE
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import AssignmentStatus, Status
from deviceplugin.model.usage import UNANSWERED
from deviceplugin.parsing.times import duration_text

HEADER = ("HOLD", "STATE", "GPUS", "REQUESTED BY", "AGE", "ENDS", "REASON")
OPTIONAL = ("REQUESTED BY", "AGE", "ENDS", "REASON")


def hold_rows(status: Status, now: float) -> Iterator[tuple[str, ...]]:
    """The holds that are asked for, then those that are leaving, then those that have ended but are still asked for."""
    for hold in status.assignments:
        if hold.binding == Owner.HOLD:
            gpus = gpu_names(hold.atoms, status) or (f"any {hold.count}" if hold.count else NONE)
            age = NONE if hold.requested_at is None else _brief(now - hold.requested_at)
            requester, reason = hold.requested_by or NONE, hold.request_reason or NONE
            yield hold.id, _marked_state(hold), gpus, requester, age, _end(hold, now), reason
    ended = {hold.id: hold for hold in status.ended}
    for release in status.releases:
        if release.allocation:
            why = ended.pop(release.allocation, None)
            end = f"{_brief(now - why.time)} ago" if why else NONE
            yield release.allocation, "releasing", gpu_names(release.atoms, status), NONE, NONE, end, NONE
    for over in ended.values():
        yield over.id, over.reason, NONE, NONE, NONE, f"{_brief(now - over.time)} ago", NONE


def gpu_names(atoms: Sequence[str], status: Status) -> str:
    """By index, as `--gpu` takes them. A missing GPU's index may be another's by now, so it keeps its UUID."""
    indexes = {gpu.id: gpu.index for gpu in status.gpus if not gpu.missing}
    parts = (name.partition("/") for name in atoms)
    return ",".join(indexes.get(gpu, gpu) + slash + rest for gpu, slash, rest in parts)


def _marked_state(hold: AssignmentStatus) -> str:
    """A hold with an action is maintenance, and gives its GPUs to no workload."""
    return f"{_state(hold)} ({hold.action.lower()})" if hold.action else _state(hold)


def _state(hold: AssignmentStatus) -> str:
    if hold.state == "refused":
        return hold.state
    if any(blocker.reason == UNANSWERED for blocker in hold.waiting_for):
        return "unanswered"
    if not hold.cordon:
        return f"queued #{hold.queue_position}" if hold.queue_position else hold.state
    if hold.if_busy == "evict":
        return "drained" if hold.state == "bound" else "draining"
    return "cordoned" if keeps_pods_off(hold) else "cordoning"


def _end(hold: AssignmentStatus, now: float) -> str:
    if hold.expires_at is not None:
        return f"in {_brief(hold.expires_at - now)}" if hold.expires_at > now else "overdue"
    if hold.expires_after is not None and hold.state == "waiting":
        return f"after {_brief(hold.expires_after)}"
    return NONE


def _brief(seconds: float) -> str:
    """Seconds are noise once there are minutes."""
    return duration_text(seconds if seconds < 60 else round(seconds) // 60 * 60, units=2)
