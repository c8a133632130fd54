"""Unprepare: the kubelet gives the devices back before it lets the pod end.

The API shows no event or condition for it, only a pod that does not end.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from deviceplugin.explain.case import Case
from deviceplugin.explain.core import Pod
from deviceplugin.explain.report import Finding, broken, listed, ok, unknown, waiting

# For the containers to be killed and reported, and for a clock that differs from the cluster's.
_PATIENCE_SECONDS = 15


def check(case: Case) -> Iterator[Finding]:
    pod = case.pod
    if not case.node:
        return
    if pod.ended:
        yield ok("the kubelet has ended the pod, and has given its devices back")
        if pod.metadata.deletion_timestamp and pod.metadata.finalizers:
            yield ok(f"only the finalizers {listed(pod.metadata.finalizers)} keep the pod")
    elif due := _due(pod):
        yield _ending(case, due)


def _due(pod: Pod) -> datetime | None:
    """When the pod should have ended: with its last container, or else with its grace period."""
    deadline = pod.metadata.deletion_timestamp
    ends = [status.state.terminated for status in pod.statuses if status.state.terminated]
    succeeded = all(end.reason == "Completed" for end in ends)
    final = deadline or pod.spec.restart_policy == "Never" or (pod.spec.restart_policy == "OnFailure" and succeeded)
    if not final or len(ends) < len(pod.statuses):
        return deadline
    # Containers that ended long before the deletion were waiting for a restart.
    asked = deadline - timedelta(seconds=pod.metadata.deletion_grace_period_seconds) if deadline else None
    return max(filter(None, (asked, *(end.finished_at for end in ends))), default=None)


def _ending(case: Case, due: datetime) -> Finding:
    late = (case.seen.now - due).total_seconds()
    if late < _PATIENCE_SECONDS:
        return waiting("the pod is ending, and the kubelet gives its devices back once its containers have stopped")
    overdue = f"the pod should have ended {late:.0f} s ago"
    if trouble := case.seen.node_trouble(case.node):
        return broken(overdue, trouble, next="bring the node's kubelet back: only it can give the devices back")
    failure = case.seen.last_event("FailedKillPod")
    running = [f"container {status.name} still runs" for status in case.pod.statuses if status.state.running]
    if running or failure:
        step = f"Unprepare comes after the pod has stopped: read the runtime's log on node {case.node}"
        return unknown(overdue, *running, str(failure or ""), next=step)
    if not case.uses_dra:
        return unknown(
            f"{overdue}, but a device plugin has no Unprepare", next=f"read the kubelet's log on {case.node}"
        )
    held = [f"claim {claim.name} is still allocated" for _, claim in case.claims if claim.results]
    return broken(
        f"{overdue}, as happens while Unprepare fails; the API does not show the error",
        *held,
        next=f"check that the DRA driver runs on node {case.node}, and look for Unprepare in the kubelet's log. "
        "Do not force the deletion: that frees the claim while the device is still prepared",
    )
