"""The alarm for a host process on a GPU that pods have. Nothing can stop such a process from starting."""

from deviceplugin.agent.planner.draft import TIMER_SLACK, Draft
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.reasons import PROCESSES, WORKLOAD, summary
from deviceplugin.agent.planner.workload import intruders
from deviceplugin.model.events import EventType
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import KUBELET_PLUGINS

_GRACE_SECONDS = 2  # A pod's CUDA context, or its memory, can outlast its process for a moment.


def report_intruders(draft: Draft) -> None:
    observed, units, holds = draft.observed, frozenset(draft.units), draft.holds_in_use()
    excluded = {gpu_id for report in observed.reports for gpu_id in report.excluded}  # kept for the host's own use
    for unit, entry in draft.units.items():
        if entry.owner not in KUBELET_PLUGINS or unit.gpu in excluded:
            continue
        key = f"intruders {unit}"
        raised, on_gpu = draft.before.alarms.get(key), observed.gpu_processes.get(unit.gpu)
        if raised and (isinstance(observed.processes, Unknown) or isinstance(on_gpu, Unknown)):
            draft.alarms[key] = raised
            continue
        found = list(intruders(unit, units, holds, observed))
        if found and any(is_active(holder.uid, observed.pods) for holder in holders_of(unit, units, observed)):
            # Where PIDs cannot be matched, a hidden process may be the pod's own.
            found = [blocker for blocker in found if blocker.reason != PROCESSES]
        if not found:
            continue
        age = draft.elapsed(key)
        if raised or age >= _GRACE_SECONDS:
            message = f"{unit} belongs to pods, but {summary(found)}"
            draft.alarm(key, EventType.HOST_PROCESS_ON_GPU, WORKLOAD, message, (str(unit),))
        else:
            draft.requeue(_GRACE_SECONDS - age + TIMER_SLACK)
