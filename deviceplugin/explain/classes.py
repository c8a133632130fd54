"""Class: the claims, templates and DeviceClasses exist, and their selectors match a device."""

import re
from collections.abc import Iterator

from deviceplugin.explain import requests as demand
from deviceplugin.explain.case import Case, Want
from deviceplugin.explain.matching import OUR_CLASSES, Option
from deviceplugin.explain.report import Finding, broken, few, listed, ok, plural, unknown, unread, waiting
from deviceplugin.explain.snapshot import Unknown, known

_SELECTOR_FAILURE = re.compile(r"CEL (runtime|compile) error")
_NO_CLASS = re.compile(r"device class \S+ does not exist")
_MEND_CLASS = "create the DeviceClass, or make the claim anew with the name of one that exists"
_MEND_SELECTOR = "a claim cannot be edited, so make it anew with a selector that"
_MEND_FAILURE = f"{_MEND_SELECTOR} tests with has() before it reads an attribute, and is spelled as in the slices"


def check(case: Case) -> Iterator[Finding]:
    for resource in case.counted:
        yield ok(f"{resource} comes from a device plugin, and needs no class")
    for resource, name in case.through_dra.items():
        yield ok(f"{resource} is served by DRA, through {f'DeviceClass {name}' if name else 'a DeviceClass'}")
    for entry in demand.entries(case.pod):
        yield _exists(case, entry)
    # A refusal stays on the pod while it waits with an allocation, so it counts only if there may be none.
    said = f"the scheduler says: {case.pod.refusal}"
    if (case.wants or case.seen.unread) and _SELECTOR_FAILURE.search(said):
        yield broken(said, next=_MEND_FAILURE)
    if case.seen.unread and _NO_CLASS.search(said):
        yield broken(said, next=_MEND_CLASS)
    for want in case.wants:
        yield from _matches(case, want)


def _exists(case: Case, entry: demand.Entry) -> Finding:
    namespace = case.seen.namespace
    claim = case.seen.claims.get(entry.claim or "")
    if isinstance(claim, Unknown):
        return unread(claim)
    if claim:
        classes = listed(one.device_class_name for request in claim.requests for one in request.options)
        return ok(f"claim {claim.name} asks for {classes or 'no device'}")
    if case.pod.ended:
        return ok(f"the pod has ended, and claim {entry.claim or entry.name} is gone")
    if entry.claim:
        made = entry.template or not entry.name
        step = "create the pod anew: its claim was deleted" if made else f"create it in the namespace {namespace}"
        return broken(f"ResourceClaim {namespace}/{entry.claim} does not exist", next=step)
    template, name = case.seen.templates.get(entry.template or ""), f"{namespace}/{entry.template}"
    failure = case.seen.last_event("FailedResourceClaimCreation")
    if template is None:
        return broken(f"ResourceClaimTemplate {name} does not exist", next=f"create it in the namespace {namespace}")
    # "not found" is out of date once the template is there.
    if failure and (isinstance(template, Unknown) or "not found" not in failure.message):
        return broken(f"no claim was made from template {name}", str(failure), next="mend what the event names")
    if isinstance(template, Unknown):
        return unread(template)
    step = "if this lasts, check that kube-controller-manager runs"
    return waiting(f"no claim has been made from template {name} yet", next=step)


def _matches(case: Case, want: Want) -> Iterator[Finding]:
    if isinstance(case.seen.classes, Unknown):
        yield unread(case.seen.classes)
    elif missing := [option for option in want if option.device_class is None]:  # even one of several stops the pod
        yield from (_no_class(case, option) for option in missing)
    elif isinstance(case.seen.slices, Unknown):
        yield unread(case.seen.slices)
    elif matching := [option for option in want if option.devices]:
        yield from map(_some_match, matching)
    else:
        yield from map(_no_match, want)


def _no_class(case: Case, option: Option) -> Finding:
    name = option.request.device_class_name
    return broken(
        f"DeviceClass {name}, which {option.label} names, does not exist",
        f"the cluster's classes: {listed(one.metadata.name for one in known(case.seen.classes)) or 'none'}",
        next="apply manifests/dra.yaml" if name in OUR_CLASSES else _MEND_CLASS,
    )


def _some_match(option: Option) -> Finding:
    if option.doubts:
        return unknown(*option.doubts, next="compare the selector with `kubectl get resourceslices -o yaml`")
    return ok(f"{option.label} matches {plural(len(option.devices), 'device')}", *few(option.errors))


def _no_match(option: Option) -> Finding:
    if option.errors:
        return broken(*few(option.errors), next=_MEND_FAILURE)
    if not option.last_devices:
        return broken(f"{option.label} has no device to match", next="mend publication first")
    tried = plural(len(option.last_devices), "device")
    return broken(
        f"{option.label} matches nothing: {option.last_selector} is false for the {tried} that it is tried on",
        *few(_values_tested(option)),
        next=f"compare with `kubectl get resourceslices -o yaml`; {_MEND_SELECTOR} fits",
    )


def _values_tested(option: Option) -> Iterator[str]:
    """What the devices have for each name that occurs in the selector."""
    words = set(re.findall(r"\w+", option.last_selector.split("`", 1)[1].rpartition("`")[0]))
    values: dict[str, list[str]] = {}
    for found in option.last_devices:
        for name in found.device.attributes:
            values.setdefault(name, []).append(found.attribute(name) or "")
        for name, capacity in found.device.capacity.items():
            values.setdefault(name, []).append(capacity.value)
    yield from (f"their {name}: {listed(seen)}" for name, seen in values.items() if name.rpartition("/")[2] in words)
