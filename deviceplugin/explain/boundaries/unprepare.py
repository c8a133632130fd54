"""Unprepare: the kubelet gives the devices back before it lets the pod end.

The API shows no event or condition for it, only a pod that does not end.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from deviceplugin.errors import GpuplugError
from deviceplugin.explain.core import Pod
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.observe import Snapshot, known
from deviceplugin.explain.report import Finding, broken, listed, ok, unknown, unread, waiting
from deviceplugin.model.evidence import Unknown

# Containers take a while to be killed and reported, and our clock may differ from the cluster's.
_TOLERANCE_SECONDS = 15
_LAST_EVENTS = 4


def check(facts: PodFacts) -> Iterator[Finding]:
    pod = facts.pod
    if not facts.node:
        return
    if pod.ended:
        yield ok("the kubelet has ended the pod, and has given its devices back")
        if pod.metadata.deletion_timestamp and pod.metadata.finalizers:
            yield ok(f"only the finalizers {listed(pod.metadata.finalizers)} keep the pod")
    elif due := _expected_end(pod):
        yield _ending(facts, due)


def _expected_end(pod: Pod) -> datetime | None:
    """When the pod should have ended: with its last container, or else with its grace period."""
    deadline = pod.metadata.deletion_timestamp
    ends = [status.state.terminated for status in pod.statuses if status.state.terminated]
    succeeded = all(end.reason == "Completed" for end in ends)
    final = deadline or pod.spec.restart_policy == "Never" or (pod.spec.restart_policy == "OnFailure" and succeeded)
    if not final or len(ends) < len(pod.statuses):
        return deadline
    # Containers that ended long before the deletion were waiting for a restart.
    deleted_at = deadline - timedelta(seconds=pod.metadata.deletion_grace_period_seconds) if deadline else None
    return max(filter(None, (deleted_at, *(end.finished_at for end in ends))), default=None)


def _ending(facts: PodFacts, due: datetime) -> Finding:
    late = (facts.snapshot.now - due).total_seconds()
    if late < _TOLERANCE_SECONDS:
        return waiting("the pod is ending, and the kubelet gives its devices back once its containers have stopped")
    overdue = f"the pod should have ended {late:.0f} s ago"
    if problem := facts.snapshot.node_problem(facts.node):
        return broken(overdue, problem, next="bring the node's kubelet back: only it can give the devices back")
    failure = facts.snapshot.last_event("FailedKillPod")
    running = [f"container {status.name} still runs" for status in facts.pod.statuses if status.state.running]
    if running or failure:
        step = f"Unprepare comes after the pod has stopped: read the runtime's log on node {facts.node}"
        return unknown(overdue, *running, str(failure or ""), next=step)
    if not facts.uses_dra:
        step = f"read the kubelet's log on {facts.node}"
        return unknown(f"{overdue}, but a device plugin has no Unprepare", next=step)
    allocated = [f"claim {claim.name} is still allocated" for claim in facts.claims.values() if claim.results]
    return broken(
        f"{overdue}, as happens while Unprepare fails; the API does not show the error",
        *allocated,
        next=f"check that the DRA driver runs on node {facts.node}, and look for Unprepare in the kubelet's log. "
        "Do not force the deletion: that frees the claim while the device is still prepared",
    )


def check_deleted_pod(snapshot: Snapshot) -> Iterator[Finding]:
    """Checks the claims and events that a pod has left behind. Raises GpuplugError if there are none."""
    name, events = snapshot.name, known(snapshot.events)
    others = known(snapshot.other_claims)
    claims = [one for one in others if any(user.is_pod and user.name == name for user in one.status.reserved_for)]
    if not (claims or events):
        remedy = "; ".join(("check its name and -n", *snapshot.unread))
        raise GpuplugError(f"there is no pod {name} in the namespace {snapshot.namespace}", remedy)
    for claim in claims:
        step = "if this lasts, check that kube-controller-manager runs: it frees the claims of deleted pods"
        yield broken(f"claim {claim.name} is still reserved for the pod", next=step)
    if isinstance(snapshot.other_claims, Unknown):
        yield unread(snapshot.other_claims)
    elif not claims:
        evidence = "no claim is reserved for the pod; whether its devices were unprepared shows only on its node"
        yield unknown(evidence, next="if it was deleted by force, see `gpuplug status` there")
    yield unknown(*map(str, events[-_LAST_EVENTS:]))
