"""Reference: a container gets a claim's devices only if its `resources.claims` names the claim."""

from collections.abc import Iterator

from deviceplugin.explain.core import ClaimEntry
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, broken, listed, ok
from deviceplugin.explain.resource import Claim
from deviceplugin.model.claims import CONFIG_KINDS, DRIVER


def check(facts: PodFacts) -> Iterator[Finding]:
    for container in facts.pod.containers:
        for resource, count in container.gpu_limits.items():
            yield ok(f"container {container.name} asks for {count} of {resource}")
    for entry in facts.pod.claim_entries:
        if entry.name and facts.pod.containers:
            yield from _references(facts, entry, facts.claims.get(entry))


def _references(facts: PodFacts, entry: ClaimEntry, claim: Claim | None) -> Iterator[Finding]:
    names = [request.name for request in claim.spec.devices.requests] if claim else []
    references = [(c.name, r.request) for c in facts.pod.containers for r in c.resources.claims if r.name == entry.name]
    for container, request in references:
        if request and claim and request not in names:
            yield broken(
                f"container {container} refers to the request {request}, which claim {claim.name} does not have",
                next=f"create the pod again with one of its requests: {listed(names)}",
            )
        else:
            yield ok(f"container {container} refers to {f'request {request} of ' if request else ''}claim {entry.name}")
    if references:
        if unused := listed(name for name in names if not facts.pod.containers_using(entry, name)):
            yield ok(f"no container refers to request {unused} of claim {entry.name}")
    elif claim and claim.results and all(result.driver != DRIVER for result in claim.results):
        # A network driver, for one, works on the whole pod.
        yield ok(f"no container refers to claim {entry.name}, which has no GPU")
    else:
        yield broken(
            f"the pod lists the claim {entry.name}, but no container refers to it, so none gets its devices",
            next=f"add `resources: {{claims: [{{name: {entry.name}}}]}}` to the container, and create the pod again",
        )


def unused_configs(facts: PodFacts) -> Iterator[str]:
    """Those that refer to none of their claim's devices, which Kubernetes and drivers pass over in silence."""
    for claim in facts.claims.values():
        options = (one for one in facts.options if one.label.endswith(f" {claim.name}"))
        devices = [found for option in options for found in option.devices]
        devices += [facts.published[result.key] for result in claim.results if result.key in facts.published]
        drivers = {found.slice.driver for found in devices}
        kinds = {
            CONFIG_KINDS.get(found.attribute("type") or "", "") for found in devices if found.slice.driver == DRIVER
        }
        for opaque in (one["opaque"] for one in claim.spec.devices.config if devices and one.get("opaque")):
            kind = opaque["parameters"].get("kind") if isinstance(opaque.get("parameters"), dict) else None
            problem = f"a config of claim {claim.name} applies to nothing"
            if opaque["driver"] not in drivers:
                yield f"{problem}: change its driver from {opaque['driver']} to {listed(sorted(drivers))}"
            elif opaque["driver"] == DRIVER and kind in CONFIG_KINDS.values() and kind not in kinds:
                yield f"{problem}: change its kind from {kind} to {listed(sorted(kinds))}"
