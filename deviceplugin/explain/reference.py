"""Reference: a container gets a claim's devices only if its `resources.claims` names the claim."""

from collections.abc import Iterator

from deviceplugin.explain import requests as demand
from deviceplugin.explain.case import Case
from deviceplugin.explain.report import Finding, broken, listed, ok
from deviceplugin.explain.resource import Claim
from deviceplugin.model.claims import DRIVER


def check(case: Case) -> Iterator[Finding]:
    for container in case.pod.containers:
        for resource, count in demand.limits(container).items():
            yield ok(f"container {container.name} asks for {count} of {resource}")
    claims = {entry.name: claim for entry, claim in case.claims}
    for entry in (entry for entry in demand.entries(case.pod) if entry.name):
        yield from _references(case, entry, claims.get(entry.name))


def _references(case: Case, entry: demand.Entry, claim: Claim | None) -> Iterator[Finding]:
    requests = [request.name for request in claim.requests] if claim else []
    references = [
        (c.name, used.request) for c in case.pod.containers for used in c.resources.claims if used.name == entry.name
    ]
    for container, request in references:
        if request and claim and request not in requests:
            yield broken(
                f"container {container} refers to the request {request}, which claim {claim.name} does not have",
                next=f"create the pod anew with one of its requests: {listed(requests)}",
            )
        else:
            yield ok(f"container {container} refers to {f'request {request} of ' if request else ''}claim {entry.name}")
    if references:
        if unused := listed(request for request in requests if not demand.users(case.pod, entry, request)):
            yield ok(f"no container refers to request {unused} of claim {entry.name}")
    elif claim and claim.results and all(result.driver != DRIVER for result in claim.results):
        # A network driver, for one, works on the whole pod.
        yield ok(f"no container refers to claim {entry.name}, which has no GPU")
    else:
        yield broken(
            f"the pod lists the claim {entry.name}, but no container refers to it, so none gets its devices",
            next=f"add `resources: {{claims: [{{name: {entry.name}}}]}}` to the container, and create the pod anew",
        )
