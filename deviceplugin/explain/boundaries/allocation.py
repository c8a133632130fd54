"""Allocation: the scheduler finds free devices and binds the pod to their node."""

import re
from collections import Counter
from collections.abc import Iterator

from deviceplugin.explain import requests
from deviceplugin.explain.availability import Unavailable
from deviceplugin.explain.core import condition
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.matching import Option
from deviceplugin.explain.report import Finding, abridged, broken, listed, ok, plural, unread, waiting
from deviceplugin.explain.resource import Claim
from deviceplugin.explain.snapshot import known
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
    findings = [
        *_binding(facts),
        *(finding for options in facts.pending_requests for finding in _shortage(facts, options)),
        *(_insufficient(facts, name) for name in facts.plugin_resources if _is_insufficient(name, message)),
    ]
    yield from findings
    quoted = f"the scheduler says: {message}" if message else ""
    if any(finding.state == "broken" for finding in findings):
        yield ok(quoted)
    elif any(finding.state == "waiting" for finding in findings):
        return  # The scheduler's message from before the allocation stays on the pod until the pod is bound.
    elif gates := listed(gate.name for gate in facts.pod.spec.scheduling_gates):
        yield waiting(f"the pod has the scheduling gates {gates}", next="wait for the controller that set them")
    elif _ABOUT_CLAIMS.search(message) or any(_is_insufficient(name, message) for name in facts.dra_resources):
        yield _unschedulable(facts, quoted)
    elif message:
        yield waiting(quoted, next="devices are not what the scheduler lacks: mend what it names")
    else:
        yield waiting("the scheduler has not placed the pod yet", next="if this lasts, check that the scheduler runs")


def _is_insufficient(resource: str, message: str) -> bool:
    """The name must end there: nvidia.com/gpu is not nvidia.com/gpu.shared."""
    return bool(re.search(rf"Insufficient {re.escape(resource)}(?![\w-]|\.\w)", message))


def _insufficient(facts: PodFacts, resource: str) -> Finding:
    """Explains the scheduler's "Insufficient" for a device plugin's resource."""
    needed = facts.plugin_resources[resource]
    offered = {name: count for name, node in facts.eligible_nodes.items() if (count := node.allocatable(resource))}
    used: dict[str, dict[str, int]] = {name: {} for name in offered}  # by node, then by pod
    for pod in known(facts.snapshot.other_pods):
        if pod.spec.node_name in used and (taken := requests.extended_resources(pod).get(resource)):
            used[pod.spec.node_name][f"{pod.metadata.namespace}/{pod.metadata.name}"] = taken
    with_room = [name for name, count in offered.items() if count - sum(used[name].values()) >= needed]
    if with_room and not isinstance(facts.snapshot.other_pods, Unknown):
        return waiting(
            f"node {listed(with_room)} has enough {resource} free, "
            f"but the scheduler says: {facts.pod.scheduler_message}",
            next="mend what else it names, such as a taint that the pod does not tolerate",
        )
    nodes = (
        f"node {name} has {count}" + (f", used by {listed(used[name])}" if used[name] else "")
        for name, count in offered.items()
    )
    too_many = offered and max(offered.values()) < needed
    step = "ask for fewer" if too_many else "wait for pods that use it to end, or add GPUs"
    step += "; `gpuplug status --all-nodes` shows GPUs that are held or unhealthy"
    return broken(f"the pod needs {needed} of {resource} on one node", *abridged(nodes), next=step)


def _shortage(facts: PodFacts, options: list[Option]) -> Iterator[Finding]:
    """Reports only a certain shortage: too few devices are free even if every unevaluated selector is true."""
    if isinstance(facts.snapshot.other_claims, Unknown):
        yield unread(facts.snapshot.other_claims)
    matching = [option for option in options if option.devices]
    if any(_most_free_on_a_node(facts, option) >= option.request.count for option in matching):
        return
    for option in matching:
        summary = f"{option.label} finds no free device"
        if free := _most_free_on_a_node(facts, option):
            needed = plural(option.request.count, "device")
            summary = f"{option.label} needs {needed}, and no node has more than {free} free"
        reasons = _unavailable(facts, option)
        step = "; ".join(dict.fromkeys(one.remedy for one in reasons)) or "ask for fewer devices, or widen the selector"
        yield broken(summary, *abridged(one.reason for one in reasons), next=step)


def _unavailable(facts: PodFacts, option: Option) -> list[Unavailable]:
    return [why for device in option.devices if (why := facts.usage.why_unavailable(device, option.request))]


def _most_free_on_a_node(facts: PodFacts, option: Option) -> int:
    free = Counter(device.node for device in facts.usage.available(option.devices, option.request))
    # A device without a node of its own counts for every node.
    return free.pop("", 0) + max(free.values(), default=0)


def _unschedulable(facts: PodFacts, message: str) -> Finding:
    """The scheduler cannot allocate the claims, although each request alone could be met, as far as we can see."""
    options = [option for options in facts.pending_requests for option in options]
    constraints = [
        f"claim {claim.name} needs devices with {'the same' if one.match_attribute else 'different'} "
        f"{one.match_attribute or one.distinct_attribute}"
        for claim in facts.unallocated_claims
        for one in claim.spec.devices.constraints
    ]
    certain = [] if facts.snapshot.unread else [option for option in options if not option.unevaluated]
    free = listed(found.slice.pool.name for one in certain for found in facts.usage.available(one.devices, one.request))
    return broken(
        message,
        f"there are free devices that match in pool {free}" if free else "",
        *constraints,
        *abridged(why.reason for option in options for why in _unavailable(facts, option)),
        next="all requests and constraints must be met at once, on a node that takes the pod: "
        "loosen one, free devices, or mend what else the scheduler names",
    )


def _binding(facts: PodFacts) -> Iterator[Finding]:
    """A device with binding conditions has to be made ready before the pod is bound."""
    claims = facts.claims.values()
    results = [(claim, result) for claim in claims for result in claim.results if result.binding_conditions]
    yield from (_binding_state(claim, result) for claim, result in results)
    # Within seconds of a failure the claim is allocated again, which wipes its conditions. The event remains.
    failures = [event for event in known(facts.snapshot.events) if _BINDING_FAILED.search(event.message)]
    if failures and (facts.pending_requests or any(_unmet_conditions(claim, result) for claim, result in results)):
        yield broken(
            "binding has failed before, and the scheduler tries again, possibly with the same device",
            str(failures[-1]),
            next="mend what the event names, or withdraw the device so that another is chosen",
        )


def _unmet_conditions(claim: Claim, result: DeviceResult) -> list[str]:
    conditions = claim.conditions_of(result)
    return [name for name in result.binding_conditions if condition(conditions, name).status != "True"]


def _binding_state(claim: Claim, result: DeviceResult) -> Finding:
    conditions = claim.conditions_of(result)
    shown = [f"condition {one.type} is {one.status} ({one.reason}): {one.message}" for one in conditions]
    step = f"read the log of the controller that publishes pool {result.pool}"
    if failed := [name for name in result.binding_failure_conditions if condition(conditions, name).status == "True"]:
        return broken(f"{result} has failed to bind: {listed(failed)}", *shown, next=step)
    if pending := _unmet_conditions(claim, result):
        return waiting(f"{result} waits for {listed(pending)}", *shown, next=f"if this lasts, {step}")
    return waiting(f"{result} is ready, and the scheduler is about to bind the pod", *shown)
