"""Class: the claims, templates and DeviceClasses exist, and their selectors match a device."""

import re
from collections.abc import Iterator

from deviceplugin.explain.core import ClaimEntry
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.matching import OUR_CLASSES, Option
from deviceplugin.explain.report import Finding, abridged, broken, listed, ok, plural, unknown, unread, waiting
from deviceplugin.explain.snapshot import known
from deviceplugin.model.evidence import Unknown

_SELECTOR_FAILURE = re.compile(r"CEL (runtime|compile) error")
_NO_CLASS = re.compile(r"device class \S+ does not exist")
_FIX_CLASS = "create the DeviceClass, or make the claim again with the name of one that exists"
_FIX_SELECTOR = "a claim cannot be edited, so make it again with a selector that"
_FIX_FAILURE = f"{_FIX_SELECTOR} tests with has() before it reads an attribute, and is spelled as in the slices"


def check(facts: PodFacts) -> Iterator[Finding]:
    for resource in facts.plugin_resources:
        yield ok(f"{resource} comes from a device plugin, and needs no class")
    for resource, name in facts.dra_resources.items():
        yield ok(f"{resource} is served by DRA, through {f'DeviceClass {name}' if name else 'a DeviceClass'}")
    for entry in facts.entries:
        yield _exists(facts, entry)
    # The scheduler's message outlasts the allocation, so it counts only while a request may be unallocated.
    message = f"the scheduler says: {facts.pod.scheduler_message}"
    if (facts.pending_requests or facts.snapshot.unread) and _SELECTOR_FAILURE.search(message):
        yield broken(message, next=_FIX_FAILURE)
    if facts.snapshot.unread and _NO_CLASS.search(message):
        yield broken(message, next=_FIX_CLASS)
    for options in facts.pending_requests:
        yield from _matches(facts, options)


def _exists(facts: PodFacts, entry: ClaimEntry) -> Finding:
    namespace = facts.snapshot.namespace
    create_it = f"create it in the namespace {namespace}"
    claim = facts.snapshot.claims.get(entry.claim or "")
    if isinstance(claim, Unknown):
        return unread(claim)
    if claim:
        classes = listed(one.device_class_name for request in claim.requests for one in request.options)
        return ok(f"claim {claim.name} asks for {classes or 'no device'}")
    if facts.pod.ended:
        return ok(f"the pod has ended, and claim {entry.claim or entry.name} is gone")
    if entry.claim:
        generated = entry.template or not entry.name
        step = "create the pod again: its claim was deleted" if generated else create_it
        return broken(f"ResourceClaim {namespace}/{entry.claim} does not exist", next=step)
    template = facts.snapshot.templates.get(entry.template or "")
    name = f"{namespace}/{entry.template}"
    failure = facts.snapshot.last_event("FailedResourceClaimCreation")
    if template is None:
        return broken(f"ResourceClaimTemplate {name} does not exist", next=create_it)
    # An event that says "not found" is out of date once the template exists.
    if failure and (isinstance(template, Unknown) or "not found" not in failure.message):
        return broken(f"no claim was made from template {name}", str(failure), next="mend what the event names")
    if isinstance(template, Unknown):
        return unread(template)
    step = "if this lasts, check that kube-controller-manager runs"
    return waiting(f"no claim has been made from template {name} yet", next=step)


def _matches(facts: PodFacts, options: list[Option]) -> Iterator[Finding]:
    if isinstance(facts.snapshot.classes, Unknown):
        yield unread(facts.snapshot.classes)
    elif missing := [option for option in options if option.device_class is None]:
        # One missing class stops the pod, even if the request has other options.
        yield from (_no_class(facts, option) for option in missing)
    elif isinstance(facts.snapshot.slices, Unknown):
        yield unread(facts.snapshot.slices)
    elif matching := [option for option in options if option.devices]:
        yield from map(_some_match, matching)
    else:
        yield from map(_no_match, options)


def _no_class(facts: PodFacts, option: Option) -> Finding:
    name = option.request.device_class_name
    return broken(
        f"DeviceClass {name}, which {option.label} names, does not exist",
        f"the cluster's classes: {listed(one.metadata.name for one in known(facts.snapshot.classes)) or 'none'}",
        next="apply manifests/dra.yaml" if name in OUR_CLASSES else _FIX_CLASS,
    )


def _some_match(option: Option) -> Finding:
    if option.unevaluated:
        return unknown(*option.unevaluated, next="compare the selector with `kubectl get resourceslices -o yaml`")
    return ok(f"{option.label} matches {plural(len(option.devices), 'device')}", *abridged(option.errors))


def _no_match(option: Option) -> Finding:
    if option.errors:
        return broken(*abridged(option.errors), next=_FIX_FAILURE)
    if not option.last_devices:
        return broken(f"{option.label} has no device to match", next="mend publication first")
    tried = plural(len(option.last_devices), "device")
    return broken(
        f"{option.label} matches nothing: {option.last_selector} is false for the {tried} that it is tried on",
        *abridged(_values_tested(option)),
        next=f"compare with `kubectl get resourceslices -o yaml`; {_FIX_SELECTOR} fits",
    )


def _values_tested(option: Option) -> list[str]:
    """The rejected devices' values of each attribute or capacity that the selector names."""
    words = set(re.findall(r"\w+", option.last_expression))
    values: dict[str, list[str]] = {}
    for found in option.last_devices:
        for name in found.device.attributes:
            values.setdefault(name, []).append(found.attribute(name) or "")
        for name, capacity in found.device.capacity.items():
            values.setdefault(name, []).append(capacity.value)
    return [f"their {name}: {listed(values[name])}" for name in values if name.rpartition("/")[2] in words]
