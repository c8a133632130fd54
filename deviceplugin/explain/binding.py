"""Binding conditions: an allocated device that has to be made ready before the pod is bound."""

import re
from collections.abc import Iterator

from deviceplugin.explain.case import Case
from deviceplugin.explain.core import condition
from deviceplugin.explain.report import Finding, broken, listed, waiting
from deviceplugin.explain.resource import Claim, Result
from deviceplugin.explain.snapshot import known

_GAVE_UP = re.compile(r"binding (failed|timeout)")


def check(case: Case) -> Iterator[Finding]:
    results = [(claim, result) for _, claim in case.claims for result in claim.results if result.binding_conditions]
    yield from (_state(claim, result) for claim, result in results)
    # Within seconds of a failure the claim is allocated anew, which wipes its conditions. The event remains.
    failures = [event for event in known(case.seen.events) if _GAVE_UP.search(event.message)]
    if failures and (case.wants or any(_pending(claim, result) for claim, result in results)):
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
    device = f"{result.device} in pool {result.pool}"
    step = f"read the log of the controller that publishes pool {result.pool}"
    if failed := [name for name in result.binding_failure_conditions if condition(conditions, name).status == "True"]:
        return broken(f"{device} has failed to bind: {listed(failed)}", *shown, next=step)
    if pending := _pending(claim, result):
        return waiting(f"{device} waits for {listed(pending)}", *shown, next=f"if this lasts, {step}")
    return waiting(f"{device} is ready, and the scheduler is about to bind the pod", *shown)
