"""Prepare: the kubelet asks the DRA driver, or at admission the device plugin, to set the devices up."""

import re
from collections.abc import Iterator

from deviceplugin.explain.core import LONG_AGO, Event, condition
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, broken, ok, unknown, unread, waiting
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.evidence import Unknown

_FAILED = "FailedPrepareDynamicResources"
# The kubelet does these only after Prepare has succeeded.
_LATER_STEPS = ("FailedCreatePodSandBox", "Pulling", "Pulled", "Created", "Started")
_NO_DRIVER = re.compile(r"is not registered|not found in the list of registered|code = Unavailable")


def check(facts: PodFacts) -> Iterator[Finding]:
    if not facts.node:
        return
    rejected = f"the kubelet refused the pod ({facts.pod.status.reason}): {facts.pod.status.message}"
    if facts.pod.status.reason == "UnexpectedAdmissionError":
        step = f"run `gpuplug doctor` on node {facts.node}, then create the pod again: it is not retried"
        yield broken(rejected, next=step)
    elif facts.pod.ended and facts.pod.status.reason and not facts.pod.statuses:
        yield unknown(rejected)
    elif facts.uses_dra:
        yield _prepared(facts)
    elif facts.pod.statuses:
        yield ok("the kubelet has admitted the pod, so the device plugin has answered")
    else:
        yield _not_yet(facts, "the kubelet has not admitted the pod yet")


def _prepared(facts: PodFacts) -> Finding:
    pod, snapshot = facts.pod, facts.snapshot
    failure, progress = snapshot.last_event(_FAILED), snapshot.last_event(*_LATER_STEPS)
    has_sandbox = condition(pod.status.conditions, "PodReadyToStartContainers").status == "True"
    if has_sandbox or any(status.state.running for status in pod.statuses):
        return ok("the pod has started, which the kubelet allows only after Prepare")
    # A pod that once ran is prepared again after a reboot, so a failure counts only if it came after the last start.
    starts = [s.terminated.started_at for one in pod.statuses for s in (one.state, one.last_state) if s.terminated]
    last_success = max(filter(None, [*starts, progress.time if progress else LONG_AGO]))
    if failure and failure.time > last_success:
        return broken(str(failure), next=_remedy(facts, failure))
    if last_success > LONG_AGO:
        return ok("the kubelet has gone on to start the pod, which it does only after Prepare")
    if isinstance(snapshot.events, Unknown):
        return unread(snapshot.events)
    if pod.ended:
        return unknown("the pod ended without a container having started, and no event says why")
    # Volumes are mounted before Prepare, so their failure may be what holds it up.
    earlier = snapshot.last_event("FailedMount", "FailedAttachVolume", "NetworkNotReady")
    return _not_yet(facts, "the kubelet has reported neither success nor failure", str(earlier or ""))


def _not_yet(facts: PodFacts, *evidence: str) -> Finding:
    if problem := facts.snapshot.node_problem(facts.node):
        return broken(problem, *evidence, next="bring the node's kubelet back, or create the pod again")
    return waiting(*evidence, next=f"if this lasts, read the kubelet's log on node {facts.node}")


def _remedy(facts: PodFacts, failure: Event) -> str:
    drivers = {result.driver for result in facts.results}
    driver = "`gpuplug dra`" if drivers == {DRIVER} else "the DRA driver"
    if _NO_DRIVER.search(failure.message):
        return f"the kubelet cannot reach {driver} on node {facts.node}: check that it runs there, and read its log"
    return f"mend what the event names; the log of {driver} on node {facts.node} has more. The kubelet tries again"
