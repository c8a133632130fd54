"""The alarm for a host process on a GPU that pods have. Nothing can stop such a process from starting."""

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.reasons import PROCESSES, WORKLOAD, summary
from deviceplugin.agent.planner.workload import intruders
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import KUBELET_PLUGINS

_LASTING_SECONDS = 2  # a pod's last context, or its memory, can outlast its process for a moment


def report_intruders(draft: Draft) -> None:
    seen, units = draft.seen, frozenset(draft.units)
    holds = draft.holds_in_use()
    excluded = {gpu_id for report in seen.reports for gpu_id in report.excluded}  # kept for the host's own use
    for name in (
        name for name, unit in draft.units.items() if unit.owner in KUBELET_PLUGINS and name.gpu not in excluded
    ):
        key = f"intruders {name}"
        raised = draft.before.alarms.get(key)
        if raised and (isinstance(seen.processes, Unknown) or isinstance(seen.contexts.get(name.gpu), Unknown)):
            draft.alarms[key] = raised
            continue
        found = list(intruders(name, units, holds, seen))
        if found and any(is_active(holder.uid, seen.pods) for holder in holders_of(name, units, seen)):
            # Where PIDs cannot be matched, a hidden process may be the pod's own.
            found = [blocker for blocker in found if blocker.reason != PROCESSES]
        if not found:
            continue
        since = draft.timers.intruded[key] = seen.timers.intruded.get(key, seen.clock)
        if raised or seen.clock - since >= _LASTING_SECONDS:
            message = f"{name} belongs to pods, but {summary(found)}"
            draft.alarm(key, "HostProcessOnGpu", WORKLOAD, message, (str(name),))
        else:
            draft.look_again(since + _LASTING_SECONDS - seen.clock + 0.005)
