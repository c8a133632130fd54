"""The end of a hold that its source still asks for, and the journal's account of who changed or ended whose hold.

A hold ends by itself when it expires. One from a GPUHold also ends when it is released on the node, which must work
with no API server. The ledger remembers either until the source has dropped the request, or it would be admitted again.

Expiry goes by the wall clock, because it has to outlast a reboot. It is an ordinary release, and kills nothing.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.agent.planner.admission import has_silent_source
from deviceplugin.agent.planner.draft import TIMER_SLACK, Draft
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.ledger import Ended, EventType, TerminatingAllocation
from deviceplugin.model.objects import is_from_object
from deviceplugin.parsing.text import one_line
from deviceplugin.parsing.times import duration_text, time_text

_LONGEST_WARNING_SECONDS = 600
_WARNING_SHARE = 0.25  # of a hold that is too short for that
# A change of these is journaled, under its key in a file. Only the names are, because `env` may be secret.
_TERMS = {
    "devices": "devices",
    "count": "count",
    "if_busy": "ifBusy",
    "queue": "queue",
    "cordon": "cordon",
    "force": "force",
    "expires_after": "expiresAfter",
    "reason": "reason",
    "requested_by": "requestedBy",
    "reservation": "reservation",
    "limits": "limits",
    "env": "env",
    "action": "action",
}


def follow_ended(draft: Draft) -> None:
    """Forgets the ended holds that their sources no longer ask for, and adds those that were released on the node."""
    desired = draft.observed.desired
    wanted = {assignment.id: assignment for assignment in desired.assignments}
    is_silent = has_silent_source(desired)
    draft.ended = {
        key: ended
        for key, ended in draft.ended.items()
        if (_is_still_asked(ended, wanted[key]) if key in wanted else is_silent(ended.assignment))
    }
    for key, request in (draft.before.refused | draft.requests()).items():
        if key in desired.released_by and is_from_object(request.source) and (key in wanted or is_silent(request)):
            draft.ended[key] = Ended(request, draft.observed.now, "released")


def _is_still_asked(ended: Ended, wanted: Assignment) -> bool:
    """Otherwise it is a new request. An edit of the reason, or of another hold in the file, must evict no pod."""
    old = ended.assignment
    is_longer = old.expires_after and (wanted.expires_after is None or wanted.expires_after > old.expires_after)
    # The agent deletes an expired object. It may see an edit of one only long afterwards, when pods have the GPUs.
    if is_longer and not is_from_object(old.source):
        return False
    same_gpus = (set(old.devices), old.count) == (set(wanted.devices), wanted.count)
    return same_gpus and (old.source, old.requested_at) == (wanted.source, wanted.requested_at)


def report_changes(draft: Draft, before: dict[str, Assignment]) -> None:
    """Journals what anybody but its requester has done to a hold. `before` has the requests before admission."""
    after = draft.requests()
    for key, old in before.items():
        new = after.get(key)
        user = new.changed_by if new else draft.observed.desired.released_by.get(key, "")
        if not old.requested_by or user == old.requested_by:
            continue
        who, whose = one_line(user) or "somebody", f"the hold of {one_line(old.requested_by)}"
        if new and (changed := ", ".join(_changed_terms(old, new))):
            draft.emit(EventType.HOLD_CHANGED, f"{who} changed {changed} in {whose}", old, old.devices, user=user)
        # A file also goes when its own command gives up, and an object also when somebody uses plain kubectl.
        elif not new and (user or (is_from_object(old.source) and key not in draft.refusals)):
            draft.emit(EventType.HOLD_ENDED, f"{who} ended {whose}", old, old.devices, user=user)


def _changed_terms(old: Assignment, new: Assignment) -> Iterator[str]:
    return (key for field, key in _TERMS.items() if getattr(old, field) != getattr(new, field))


def expire(draft: Draft) -> None:
    """Warns of each hold's end once, and releases the holds that have reached it."""
    now = draft.observed.now
    for key, stored in list(draft.allocations.items()):
        request = stored.assignment
        if not stored.has_files or request.expires_after is None:
            continue
        # An earlier release did not record the bind, so such a hold counts from when it was given an end.
        bound_at = now if stored.bound_at is None else stored.bound_at
        hold = draft.allocations[key] = replace(stored, bound_at=bound_at)
        end = bound_at + request.expires_after
        warn_at = end - min(request.expires_after * _WARNING_SHARE, _LONGEST_WARNING_SECONDS)
        if now >= end:
            del draft.allocations[key]
            draft.terminating.append(TerminatingAllocation(hold))
            draft.ended[key] = Ended(replace(request, env={}), now, "expired")
            message = (
                f"expired after {duration_text(request.expires_after)}; its GPUs move on once its workload has left"
            )
            draft.emit(EventType.HOLD_EXPIRED, message, request, hold.atoms)
            continue
        if now >= warn_at:
            draft.warned[key] = end
            if draft.before.warned.get(key) != end:
                message = f"expires in {duration_text(end - now)}, at {time_text(end)}"
                draft.emit(EventType.HOLD_EXPIRING, message, request, hold.atoms)
        draft.requeue((end if now >= warn_at else warn_at) - now + TIMER_SLACK)
