"""Prepare: the kubelet asks the DRA driver, or at admission the device plugin, to set the devices up."""

import re
from collections.abc import Iterator

from deviceplugin.explain.case import Case
from deviceplugin.explain.core import LONG_AGO, Event, condition
from deviceplugin.explain.report import Finding, broken, ok, unknown, unread, waiting
from deviceplugin.explain.snapshot import Unknown
from deviceplugin.model.claims import DRIVER

_FAILED = "FailedPrepareDynamicResources"
# The kubelet does these only after Prepare has succeeded.
_LATER_STEPS = ("FailedCreatePodSandBox", "Pulling", "Pulled", "Created", "Started")
_NO_DRIVER = re.compile(r"is not registered|not found in the list of registered|code = Unavailable")


def check(case: Case) -> Iterator[Finding]:
    if not case.node:
        return
    if case.pod.status.reason == "UnexpectedAdmissionError":
        yield _not_admitted(case)
    elif case.pod.ended and case.pod.status.reason and not case.pod.statuses:
        yield unknown(f"the kubelet refused the pod ({case.pod.status.reason}): {case.pod.status.message}")
    elif case.uses_dra:
        yield _prepared(case)
    elif case.pod.statuses:
        yield ok("the kubelet has admitted the pod, so the device plugin has answered")
    else:
        yield _not_yet(case, "the kubelet has not admitted the pod yet")


def _not_admitted(case: Case) -> Finding:
    said = f"the kubelet refused the pod (UnexpectedAdmissionError): {case.pod.status.message}"
    return broken(said, next=f"run `gpuplug doctor` on node {case.node}, then create the pod anew: it is not retried")


def _prepared(case: Case) -> Finding:
    pod, seen = case.pod, case.seen
    failure, progress = seen.last_event(_FAILED), seen.last_event(*_LATER_STEPS)
    has_sandbox = condition(pod.status.conditions, "PodReadyToStartContainers").status == "True"
    if has_sandbox or any(status.state.running for status in pod.statuses):
        return ok("the pod has started, which the kubelet allows only after Prepare")
    # A pod that once ran is prepared anew after a reboot, so only the order of events tells.
    starts = [s.terminated.started_at for one in pod.statuses for s in (one.state, one.last_state) if s.terminated]
    last_success = max(filter(None, [*starts, progress.time if progress else LONG_AGO]))
    if failure and failure.time > last_success:
        return broken(str(failure), next=_remedy(case, failure))
    if last_success > LONG_AGO:
        return ok("the kubelet has gone on to start the pod, which it does only after Prepare")
    if isinstance(seen.events, Unknown):
        return unread(seen.events)
    if pod.ended:
        return unknown("the pod ended without a container having started, and no event says why")
    return _not_yet(case, "the kubelet has reported neither success nor failure", *_earlier_trouble(case))


def _earlier_trouble(case: Case) -> list[str]:
    """Volumes are mounted before Prepare."""
    event = case.seen.last_event("FailedMount", "FailedAttachVolume", "NetworkNotReady")
    return [str(event)] if event else []


def _not_yet(case: Case, *evidence: str) -> Finding:
    if trouble := case.seen.node_trouble(case.node):
        return broken(trouble, *evidence, next="bring the node's kubelet back, or create the pod anew")
    return waiting(*evidence, next=f"if this lasts, read the kubelet's log on node {case.node}")


def _remedy(case: Case, failure: Event) -> str:
    drivers = {result.driver for _, claim in case.claims for result in claim.results}
    driver = "`gpuplug dra`" if drivers == {DRIVER} else "the DRA driver"
    if _NO_DRIVER.search(failure.message):
        return f"the kubelet cannot reach {driver} on node {case.node}: check that it runs there, and read its log"
    return f"mend what the event names; the log of {driver} on node {case.node} has more. The kubelet tries again"
