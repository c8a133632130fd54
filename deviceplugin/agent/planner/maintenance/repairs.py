"""Drains and resets a GPU whose fault needs a reset, within three bounds.

1. One GPU is repaired at a time.
2. A GPU is reset only so often in 24 hours.
3. If many GPUs need a reset at once, none gets one, because the cause is then hardly in the GPUs.

A GPU that has met the second or the third bound is *stopped* until its fault has ended, which takes a person or a
reboot. The kubelet plugins keep it out meanwhile, as they do any unhealthy GPU.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.maintenance.own_holds import (
    any_left,
    ask_for_blockers,
    is_managed,
    others_on,
    own_hold,
    requested,
)
from deviceplugin.agent.planner.observation import Observation, RepairLimits
from deviceplugin.agent.planner.reasons import CHECKING
from deviceplugin.model.assignments import Action, Assignment
from deviceplugin.model.atoms import atom
from deviceplugin.model.inventory import TEGRA, WSL, Gpu
from deviceplugin.model.ledger import EventType
from deviceplugin.model.maintenance import RepairRecord

_DAY_SECONDS = 24 * 3600
_BY_HAND = "find the cause, and then use `gpuplug reset` or `gpuplug health clear`"


def request(draft: Draft, *, paused: bool) -> list[Assignment]:
    observed, limits = draft.observed, draft.observed.capabilities.repairs
    if limits is None:
        draft.repairs = {}
        return []
    needing = {gpu_id for report in observed.reports for gpu_id in report.needs_reset} - {TEGRA, WSL}
    in_job = observed.job.job.holds if observed.job else ()
    faulty = [gpu for gpu in observed.gpus if gpu.id in needing and is_managed(draft, gpu)]
    # The fault of a GPU that was just reset shows for a moment longer, and GPUs that fail together show one by one.
    lasting = [
        gpu for gpu in faulty if _hold_id(gpu) not in in_job and draft.has_lasted(f"faulty {gpu.id}", limits.delay)
    ]
    _forget(draft)
    _stop(draft, faulty, lasting, limits)
    if paused:
        return []
    current = [hold for hold in requested(draft, Action.RESET) if hold.id not in in_job]
    holds = [hold for hold in current if _goes_on(draft, hold.devices[0], needing, limits)]
    for gpu in lasting:
        if not _may_be_reset(draft, gpu.id, limits) or any(gpu.id in hold.devices for hold in current):
            continue
        if obstacles := _obstacles(draft, gpu):
            if obstacles != [CHECKING.message]:
                _report_blocked(draft, gpu, obstacles[0])
        elif holds or any_left(draft, Action.RESET):
            _wait_for_turn(draft, gpu)
        else:
            holds.append(_hold_for(draft, gpu))
    return holds


def report_starts(draft: Draft) -> None:
    """Call after admission, which can put a hold off for any number of reconciles."""
    indexes = {gpu.id: gpu.index for gpu in draft.observed.gpus}
    for hold in (hold for hold in requested(draft, Action.RESET) if hold.id not in draft.before.requests):
        message = f"GPU {indexes.get(hold.devices[0], hold.devices[0])} is drained for a reset"
        draft.emit(EventType.REPAIR_STARTED, message, hold, hold.devices)


def _hold_id(gpu: Gpu) -> str:
    return f"gpuplug.repair.{gpu.index}"


def _faults_of(gpu_id: str, observed: Observation) -> list[str] | None:
    """None while no kubelet plugin reports on the GPU."""
    reports = [report for report in observed.reports if gpu_id in report.gpus]
    faults = [why for report in reports for where, why in report.faults.items() if atom(where).gpu == gpu_id]
    return faults if reports else None


def _forget(draft: Draft) -> None:
    """Drops the resets of more than a day ago, and the stop of each GPU that is healthy again or has been replaced."""
    observed, kept = draft.observed, {}
    for gpu_id, record in draft.repairs.items():
        times = tuple(time for time in record.times if observed.now - time < _DAY_SECONDS)
        is_gone = observed.inventory is not None and observed.inventory.gpu(gpu_id) is None
        is_mended = is_gone or _faults_of(gpu_id, observed) == []
        kept[gpu_id] = RepairRecord(times) if is_mended else replace(record, times=times)
    draft.repairs = {gpu_id: record for gpu_id, record in kept.items() if record != RepairRecord()}


def _stop(draft: Draft, faulty: list[Gpu], lasting: list[Gpu], limits: RepairLimits) -> None:
    is_many = len(faulty) > limits.max_faulty or any(record.with_others for record in draft.repairs.values())
    for gpu in faulty:
        record = draft.repairs.get(gpu.id, RepairRecord())
        if record.stopped:
            continue
        if is_many:
            why = f"more than {limits.max_faulty} of the node's GPUs have needed a reset at once"
            draft.repairs[gpu.id] = replace(record, stopped=why, with_others=True)
        elif gpu in lasting and len(record.times) >= limits.per_day:
            why = f"it has had {len(record.times)} repair(s) in 24 hours, which is the limit, and is unhealthy again"
            draft.repairs[gpu.id] = replace(record, stopped=why)
    for gpu in draft.observed.gpus:
        if why := draft.repairs.get(gpu.id, RepairRecord()).stopped:
            message = f"GPU {gpu.index} stays out, and is not repaired: {why}; {_BY_HAND}"
            draft.alarm(f"repair stopped {gpu.id}", EventType.REPAIR_STOPPED, "RepairStopped", message, (gpu.id,))


def _may_be_reset(draft: Draft, gpu_id: str, limits: RepairLimits) -> bool:
    record = draft.repairs.get(gpu_id, RepairRecord())
    return not record.stopped and len(record.times) < limits.per_day


def _goes_on(draft: Draft, gpu_id: str, needing: set[str], limits: RepairLimits) -> bool:
    """A repair is called off when its fault ends, but not when the kubelet plugin merely restarts."""
    is_needed = gpu_id in needing or _faults_of(gpu_id, draft.observed) is None
    return is_needed and _may_be_reset(draft, gpu_id, limits)


def _obstacles(draft: Draft, gpu: Gpu) -> list[str]:
    """What is in the way of the GPU's own reset. A MIG change is not, since it gives way."""
    if draft.observed.reset_peers.get(gpu.id):
        return [f"its NVLink peers would have to be drained and reset too; `gpuplug reset {gpu.index}` does that"]
    for other in others_on(draft, [gpu.id], _hold_id(gpu)):
        if other.is_hold and other.assignment.action != Action.REPARTITION:
            return [f"hold {other.id} has it"]
    return ask_for_blockers(draft, [gpu.id])


def _wait_for_turn(draft: Draft, gpu: Gpu) -> None:
    """The repair that is ahead can take for ever, as when a disruption budget protects its pod."""
    if draft.has_lasted(f"turn {gpu.id}", draft.observed.capabilities.stuck_after):
        _report_blocked(draft, gpu, "the repair of another GPU has not ended, and only one runs at a time")


def _report_blocked(draft: Draft, gpu: Gpu, why: str) -> None:
    message = f"GPU {gpu.index} cannot be repaired yet: {why}"
    draft.alarm(f"repair blocked {gpu.id}", EventType.REPAIR_BLOCKED, "RepairBlocked", message, (gpu.id,))


def _hold_for(draft: Draft, gpu: Gpu) -> Assignment:
    cause = (_faults_of(gpu.id, draft.observed) or ["a fault"])[0].partition(";")[0]
    return own_hold(_hold_id(gpu), Action.RESET, [gpu.id], evict=True, reason=f"repair after: {cause}")
