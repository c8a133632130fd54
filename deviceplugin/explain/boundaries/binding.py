"""Binding conditions: an allocated device that has to be made ready before the pod is bound."""

import re
from collections.abc import Iterator

from deviceplugin.explain.core import condition
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, broken, listed, waiting
from deviceplugin.explain.resource import Claim, Result
from deviceplugin.explain.snapshot import known

_BINDING_FAILED = re.compile(r"binding (failed|timeout)")


def check(facts: PodFacts) -> Iterator[Finding]:
    claims = facts.claims.values()
    results = [(claim, result) for claim in claims for result in claim.results if result.binding_conditions]
    yield from (_state(claim, result) for claim, result in results)
    # Within seconds of a failure the claim is allocated again, which wipes its conditions. The event remains.
    failures = [event for event in known(facts.snapshot.events) if _BINDING_FAILED.search(event.message)]
    if failures and (facts.pending_requests or any(_pending(claim, result) for claim, result in results)):
        yield broken(
            "binding has failed before, and the scheduler tries again, possibly with the same device",
            str(failures[-1]),
            next="mend what the event names, or withdraw the device so that another is chosen",
        )


def _pending(claim: Claim, result: Result) -> list[str]:
    conditions = claim.status_of(result).conditions or ()
    return [name for name in result.binding_conditions if condition(conditions, name).status != "True"]


def _state(claim: Claim, result: Result) -> Finding:
    conditions = claim.status_of(result).conditions or ()
    shown = [f"condition {one.type} is {one.status} ({one.reason}): {one.message}" for one in conditions]
    step = f"read the log of the controller that publishes pool {result.pool}"
    if failed := [name for name in result.binding_failure_conditions if condition(conditions, name).status == "True"]:
        return broken(f"{result} has failed to bind: {listed(failed)}", *shown, next=step)
    if pending := _pending(claim, result):
        return waiting(f"{result} waits for {listed(pending)}", *shown, next=f"if this lasts, {step}")
    return waiting(f"{result} is ready, and the scheduler is about to bind the pod", *shown)
