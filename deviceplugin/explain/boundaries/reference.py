"""Reference: a container gets a claim's devices only if its `resources.claims` names the claim."""

from collections.abc import Iterator

from deviceplugin.explain import requests
from deviceplugin.explain.core import ClaimEntry
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, broken, listed, ok
from deviceplugin.explain.resource import Claim
from deviceplugin.model.claims import DRIVER


def check(facts: PodFacts) -> Iterator[Finding]:
    for container in facts.pod.containers:
        for resource, count in requests.limits(container).items():
            yield ok(f"container {container.name} asks for {count} of {resource}")
    for entry in facts.entries:
        if entry.name:
            yield from _references(facts, entry, facts.claims.get(entry))


def _references(facts: PodFacts, entry: ClaimEntry, claim: Claim | None) -> Iterator[Finding]:
    names = [request.name for request in claim.requests] if claim else []
    references = [
        (c.name, used.request) for c in facts.pod.containers for used in c.resources.claims if used.name == entry.name
    ]
    for container, request in references:
        if request and claim and request not in names:
            yield broken(
                f"container {container} refers to the request {request}, which claim {claim.name} does not have",
                next=f"create the pod again with one of its requests: {listed(names)}",
            )
        else:
            yield ok(f"container {container} refers to {f'request {request} of ' if request else ''}claim {entry.name}")
    if references:
        if unused := listed(name for name in names if not requests.containers_using(facts.pod, entry, name)):
            yield ok(f"no container refers to request {unused} of claim {entry.name}")
    elif claim and claim.results and all(result.driver != DRIVER for result in claim.results):
        # A network driver, for one, works on the whole pod.
        yield ok(f"no container refers to claim {entry.name}, which has no GPU")
    else:
        yield broken(
            f"the pod lists the claim {entry.name}, but no container refers to it, so none gets its devices",
            next=f"add `resources: {{claims: [{{name: {entry.name}}}]}}` to the container, and create the pod again",
        )
