"""What the agent's own holds have in common."""

import hashlib
from collections.abc import Iterable, Sequence

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.reasons import CHECKING
from deviceplugin.model.assignments import OWN_SOURCE, Action, Assignment
from deviceplugin.model.atoms import Atom, any_overlap
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.owners import Owner

_RETRY_SECONDS = 10  # No event reports that a process has closed a GPU.


def own_hold(hold_id: str, action: Action, devices: Sequence[str], *, evict: bool, reason: str) -> Assignment:
    return Assignment(
        id=hold_id,
        devices=tuple(devices),
        if_busy="evict" if evict else "wait",
        queue=True,
        action=action,
        reason=reason,
        source=OWN_SOURCE,
        digest=hashlib.sha256(",".join(devices).encode()).hexdigest()[:16],
    )


def requested(draft: Draft, action: Action | None = None) -> list[Assignment]:
    """The agent's own holds that are admitted or queued."""
    return [one for one in draft.requests().values() if one.source == OWN_SOURCE and action in (None, one.action)]


def any_left(draft: Draft, action: Action) -> bool:
    """Whether one of the agent's own holds is asked for, or has not given its GPUs back yet."""
    leaving = (terminating.allocation.assignment for terminating in draft.terminating)
    return bool(requested(draft, action)) or any((old.source, old.action) == (OWN_SOURCE, action) for old in leaving)


def others_on(draft: Draft, gpu_ids: Iterable[str], but: str) -> list[Allocation]:
    """The allocations on these GPUs, also the terminating ones, apart from the hold `but`."""
    whole = [Atom(gpu_id) for gpu_id in gpu_ids]
    allocations = (*draft.allocations.values(), *(terminating.allocation for terminating in draft.terminating))
    return [other for other in allocations if other.id != but and any_overlap(other.parsed, whole)]


def is_managed(draft: Draft, gpu: Gpu) -> bool:
    """An excluded GPU is kept for the host's own use, and a fabric's is only lent to the node."""
    return gpu.id not in draft.fabric and not any(gpu.id in report.excluded for report in draft.observed.reports)


def ask_for_blockers(draft: Draft, gpu_ids: Iterable[str]) -> list[str]:
    """Has the next observation look for what would make a reset fail, and returns what the last one has found."""
    found, wanted = draft.observed.reset_blockers, list(gpu_ids)
    draft.timers.to_check.update(wanted)
    if not all(gpu_id in found for gpu_id in wanted):
        draft.requeue(0)
        return [CHECKING.message]
    if blockers := [blocker for gpu_id in wanted for blocker in found[gpu_id]]:
        draft.requeue(_RETRY_SECONDS)
    return blockers


def is_ready(draft: Draft, hold_id: str) -> bool:
    """Whether a job may work on the hold's units. A rebuilt ledger has bound holds whose units are still a plugin's."""
    stored, hold = draft.before.allocations.get(hold_id), draft.allocations.get(hold_id)
    if not (stored and hold) or not stored.state == hold.state == "bound" or stored.atoms != hold.atoms:
        return False
    entries = (draft.units[unit] for unit in draft.units_under(hold))
    is_empty = all(entry.owner == Owner.HOLD and not entry.forced for entry in entries)
    return is_empty and not any(any_overlap(old.allocation.parsed, hold.parsed) for old in draft.terminating)
