"""Allocation: the scheduler finds free devices and binds the pod to their node."""

import re
from collections import Counter
from collections.abc import Iterator

from deviceplugin.explain import binding
from deviceplugin.explain import requests as demand
from deviceplugin.explain.case import Case, Want, allocatable
from deviceplugin.explain.matching import Option
from deviceplugin.explain.report import Finding, broken, few, listed, ok, plural, unread, waiting
from deviceplugin.explain.snapshot import Unknown, known

_ABOUT_CLAIMS = re.compile(r"cannot allocate all claims|resourceclaim|DynamicResources|allocate devices", re.IGNORECASE)


def check(case: Case) -> Iterator[Finding]:
    for _, claim in case.claims:
        if claim.results:
            devices = listed(f"{result.device} in pool {result.pool}" for result in claim.results)
            yield ok(f"claim {claim.name} has {devices}")
    yield from (unread(claim) for claim in case.seen.claims.values() if isinstance(claim, Unknown))
    yield from _with_node(case) if case.node else _without_node(case)


def _with_node(case: Case) -> Iterator[Finding]:
    pod = case.pod
    if pod.status.reason.removeprefix("OutOf") in case.counted:
        step = "create the pod anew without spec.nodeName, so that the scheduler waits for a free GPU"
        yield broken(f"the kubelet refused the pod ({pod.status.reason}): {pod.status.message}", next=step)
    unallocated = [] if pod.ended else [claim.name for _, claim in case.claims if claim.status.allocation is None]
    if unallocated:
        yield broken(
            f"claim {listed(unallocated)} is not allocated, though the pod is on node {case.node}",
            next="only the scheduler allocates claims: create the pod anew with a nodeSelector in place of nodeName",
        )
    else:
        yield ok(f"the pod is bound to node {case.node}")


def _without_node(case: Case) -> Iterator[Finding]:
    refusal = case.pod.refusal
    findings = [
        *binding.check(case),
        *(finding for want in case.wants for finding in _shortage(case, want)),
        *(_insufficient(case, name) for name in case.counted if _is_insufficient(name, refusal)),
    ]
    yield from findings
    said = f"the scheduler says: {refusal}" if refusal else ""
    if any(finding.state == "broken" for finding in findings):
        yield ok(said)
    elif any(finding.state == "waiting" for finding in findings):
        return  # a refusal from before the allocation stays on the pod until it is bound
    elif gates := listed(gate.name for gate in case.pod.spec.scheduling_gates):
        yield waiting(f"the pod has the scheduling gates {gates}", next="wait for the controller that set them")
    elif _ABOUT_CLAIMS.search(refusal) or any(_is_insufficient(name, refusal) for name in case.through_dra):
        yield _refused(case, said)
    elif refusal:
        yield waiting(said, next="devices are not what the scheduler lacks: mend what it names")
    else:
        yield waiting("the scheduler has not placed the pod yet", next="if this lasts, check that the scheduler runs")


def _is_insufficient(resource: str, refusal: str) -> bool:
    """The name must end there: nvidia.com/gpu is not nvidia.com/gpu.shared."""
    return bool(re.search(rf"Insufficient {re.escape(resource)}(?![\w-]|\.\w)", refusal))


def _insufficient(case: Case, resource: str) -> Finding:
    evidence = [f"the pod needs {case.counted[resource]} of {resource} on one node"]
    offering = {name: count for name, node in (case.nodes or {}).items() if (count := allocatable(node, resource))}
    holders: dict[str, dict[str, int]] = {}
    for pod in known(case.seen.other_pods):
        if used := demand.counted(pod).get(resource):
            holders.setdefault(pod.spec.node_name, {})[f"{pod.metadata.namespace}/{pod.metadata.name}"] = used
    roomy = [
        name
        for name, count in offering.items()
        if count - sum(holders.get(name, {}).values()) >= case.counted[resource]
    ]
    if roomy and not isinstance(case.seen.other_pods, Unknown):
        return waiting(
            f"node {listed(roomy)} has enough {resource} free, but the scheduler says: {case.pod.refusal}",
            next="mend what else it names, such as a taint that the pod does not tolerate",
        )
    for_each_node = (
        f"node {name} has {count}" + (f", used by {listed(holders[name])}" if name in holders else "")
        for name, count in offering.items()
    )
    evidence += few(for_each_node)
    too_many = offering and max(offering.values()) < case.counted[resource]
    step = "ask for fewer" if too_many else "wait for pods that use it to end, or add GPUs"
    return broken(*evidence, next=f"{step}; `gpuplug status` on a node shows GPUs that are held or unhealthy")


def _shortage(case: Case, want: Want) -> Iterator[Finding]:
    """Only what is certain: there are too few even if every selector that was not evaluated is true."""
    if isinstance(case.seen.other_claims, Unknown):
        yield unread(case.seen.other_claims)
    options = [option for option in want if option.devices]
    if all(_most_free_on_a_node(case, option) < option.request.count for option in options):
        for option in options:
            free, obstacles = _most_free_on_a_node(case, option), _obstacles(case, option)
            fact = (
                f"{option.label} needs {plural(option.request.count, 'device')}, and no node has more than {free} free"
            )
            steps = dict.fromkeys(obstacles.values()) or {"ask for fewer devices, or widen the selector": None}
            yield broken(
                fact if free else f"{option.label} finds no free device", *few(obstacles), next="; ".join(steps)
            )


def _obstacles(case: Case, option: Option) -> dict[str, str]:
    return dict(filter(None, (case.usage.obstacle(found, option.request) for found in option.devices)))


def _most_free_on_a_node(case: Case, option: Option) -> int:
    free = Counter(found.node for found in option.devices if not case.usage.obstacle(found, option.request))
    return free.pop("", 0) + max(free.values(), default=0)


def _refused(case: Case, said: str) -> Finding:
    """Each request could be met alone, as far as can be seen here."""
    obstacles = {fact: step for want in case.wants for one in want for fact, step in _obstacles(case, one).items()}
    constraints = [
        f"claim {claim.name} needs devices with {'the same' if one.match_attribute else 'different'} "
        f"{one.match_attribute or one.distinct_attribute}"
        for _, claim in case.claims
        for one in claim.spec.devices.constraints
        if claim.status.allocation is None
    ]
    free = listed(
        found.slice.pool.name
        for want in case.wants
        for one in want
        for found in one.devices
        if not (one.doubts or case.seen.unread or case.usage.obstacle(found, one.request))
    )
    return broken(
        said,
        f"there are free devices that match in pool {free}" if free else "",
        *constraints,
        *few(obstacles),
        next="all requests and constraints must be met at once, on a node that takes the pod: "
        "loosen one, free devices, or mend what else the scheduler names",
    )
