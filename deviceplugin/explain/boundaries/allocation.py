"""Allocation: the scheduler finds free devices and binds the pod to their node."""

import re
from collections.abc import Iterator

from deviceplugin.explain.core import condition
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.observe import known
from deviceplugin.explain.report import Finding, abridged, broken, listed, never, ok, unread, waiting
from deviceplugin.explain.resource import Claim
from deviceplugin.explain.shortage import shortages
from deviceplugin.kube.resources import DeviceResult
from deviceplugin.model.evidence import Unknown

_ABOUT_CLAIMS = re.compile(r"cannot allocate all claims|resourceclaim|DynamicResources|allocate devices", re.IGNORECASE)
_BINDING_FAILED = re.compile(r"binding (failed|timeout)")


def check(facts: PodFacts) -> Iterator[Finding]:
    for claim in facts.claims.values():
        if claim.results:
            yield ok(f"claim {claim.name} has {listed(map(str, claim.results))}")
    yield from (unread(claim) for claim in facts.snapshot.claims.values() if isinstance(claim, Unknown))
    yield from _with_node(facts) if facts.node else _without_node(facts)


def _with_node(facts: PodFacts) -> Iterator[Finding]:
    pod = facts.pod
    if pod.status.reason.removeprefix("OutOf") in facts.plugin_resources:
        step = "create the pod again without spec.nodeName, so that the scheduler waits for a free GPU"
        yield broken(f"the kubelet refused the pod ({pod.status.reason}): {pod.status.message}", next=step)
    if facts.unallocated_claims and not pod.ended:
        names = listed(claim.name for claim in facts.unallocated_claims)
        yield broken(
            f"claim {names} is not allocated, though the pod is on node {facts.node}",
            next="only the scheduler allocates claims: create the pod again with a nodeSelector in place of nodeName",
        )
    else:
        yield ok(f"the pod is bound to node {facts.node}")


def _without_node(facts: PodFacts) -> Iterator[Finding]:
    message = facts.pod.scheduler_message
    findings = [_insufficient(facts, name) for name in facts.plugin_resources if _is_insufficient(name, message)]
    findings += _binding(facts)
    if facts.options and isinstance(facts.snapshot.other_claims, Unknown):
        findings.append(unread(facts.snapshot.other_claims))
    # A selector of which we cannot tell may be the cause, so nothing else is blamed.
    in_doubt = any(option.unevaluated for option in facts.options)
    if not in_doubt and all(any(option.devices for option in options) for options in facts.pending_requests):
        findings += shortages(facts.pending_requests, facts.usage)
    yield from findings
    quoted = f"the scheduler says: {message}" if message else ""
    refused = next((name for name in facts.dra_resources if _is_insufficient(name, message)), "")
    hosts = [facts.eligible_nodes[found.node] for found in facts.reachable if found.node in facts.eligible_nodes]
    if any(finding.state == "broken" for finding in findings):
        yield ok(quoted)
    elif any(finding.state == "waiting" for finding in findings):
        return  # The scheduler's message from before the allocation stays on the pod until the pod is bound.
    elif gates := listed(gate.name for gate in facts.pod.spec.scheduling_gates):
        yield waiting(f"the pod has the scheduling gates {gates}", next="wait for the controller that set them")
    elif not facts.snapshot.name:
        yield waiting("the scheduler allocates a claim only for a pod", next="create a pod that names the claim")
    elif in_doubt and facts.is_refused:
        yield broken(quoted, next="check the selector first: whether anything else is in the way depends on it")
    elif hosts and all(node.is_on_134 and refused in node.status.allocatable for node in hosts):
        summary = f"Kubernetes 1.34 leaves {refused} to the device plugin where the Node lists it, even at 0"
        yield never(summary, quoted, next="ask with a claim, or take the name off the Node as `gpuplug doctor` says")
    elif refused or _ABOUT_CLAIMS.search(message):
        step = "free devices may be on a node that refuses the pod: mend what else the scheduler names"
        yield broken(quoted, "no shortage of devices is known", next=step)
    elif message:
        yield waiting(quoted, next="devices are not what the scheduler lacks: mend what it names")
    else:
        yield waiting("the scheduler has not placed the pod yet", next="if this lasts, check that the scheduler runs")


def _is_insufficient(resource: str, message: str) -> bool:
    """The name must end there: nvidia.com/gpu is not nvidia.com/gpu.shared."""
    return bool(re.search(rf"Insufficient {re.escape(resource)}(?![\w-]|\.\w)", message))


def _insufficient(facts: PodFacts, resource: str) -> Finding:
    """Explains the scheduler's "Insufficient" for a device plugin's resource."""
    needed, offered = facts.plugin_resources[resource], facts.advertised(resource)
    used: dict[str, dict[str, int]] = {name: {} for name in offered}  # by node, then by pod
    for pod in known(facts.snapshot.other_pods):
        if pod.spec.node_name in used and (taken := pod.extended_resources.get(resource)):
            used[pod.spec.node_name][f"{pod.metadata.namespace}/{pod.metadata.name}"] = taken
    with_room = [name for name, count in offered.items() if count - sum(used[name].values()) >= needed]
    if with_room and not isinstance(facts.snapshot.other_pods, Unknown):
        summary = f"node {listed(with_room)} has enough {resource} free"
        return waiting(summary, f"the scheduler says: {facts.pod.scheduler_message}", next="mend what else it names")
    nodes = (f"node {name} has {count}, used by {listed(used[name]) or 'no pod'}" for name, count in offered.items())
    evidence = f"the pod needs {needed} of {resource} on one node", *abridged(nodes)
    if needed <= (most := max(offered.values(), default=needed)):
        return broken(*evidence, next="wait for its users to end", outlook="wait" if offered else None, missing=1)
    in_dra = resource in facts.class_for and any(found.node not in offered for found in facts.reachable)
    return broken(*evidence, next=f"ask for at most {most}", outlook=None if in_dra else "never", missing=needed - most)


def _binding(facts: PodFacts) -> Iterator[Finding]:
    """A device with binding conditions has to be made ready before the pod is bound."""
    states = [
        _binding_state(claim, r) for claim in facts.claims.values() for r in claim.results if r.binding_conditions
    ]
    yield from states
    # Within seconds of a failure the claim is allocated again, which wipes its conditions. The event remains.
    failures = [event for event in known(facts.snapshot.events) if _BINDING_FAILED.search(event.message)]
    if failures and (facts.pending_requests or any(state.next for state in states)):  # A ready device has no step.
        yield broken(
            "binding has failed before, and the scheduler tries again, possibly with the same device",
            str(failures[-1]),
            next="mend what the event names, or withdraw the device so that another is chosen",
        )


def _binding_state(claim: Claim, result: DeviceResult) -> Finding:
    conditions = claim.conditions_of(result)
    shown = [f"condition {one.type} is {one.status} ({one.reason}): {one.message}" for one in conditions]
    step = f"read the log of the controller that publishes pool {result.pool}"
    if failed := [name for name in result.binding_failure_conditions if condition(conditions, name).status == "True"]:
        return broken(f"{result} has failed to bind: {listed(failed)}", *shown, next=step)
    if pending := [name for name in result.binding_conditions if condition(conditions, name).status != "True"]:
        return waiting(f"{result} waits for {listed(pending)}", *shown, next=f"if this lasts, {step}")
    return waiting(f"{result} is ready, and the scheduler is about to bind the pod", *shown)
