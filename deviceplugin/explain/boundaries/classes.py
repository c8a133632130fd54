"""Class: the claims, templates and DeviceClasses exist, and their selectors match a device."""

import re
from collections.abc import Iterator

from deviceplugin.explain.core import ClaimEntry
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.matching import OUR_CLASSES, Option
from deviceplugin.explain.observe import known
from deviceplugin.explain.report import Finding, abridged, broken, listed, never, ok, plural, unknown, unread, waiting
from deviceplugin.explain.resource import ExactRequest, expressions
from deviceplugin.explain.suggestions import nearest, suggest
from deviceplugin.kube.client import PartialObject
from deviceplugin.model.claims import DRIVER, PLACEHOLDER
from deviceplugin.model.evidence import Unknown

_ABOUT_CLASSES = re.compile(r"CEL (runtime|compile) error|device class \S+ does not exist")
_HOW_TO_GET = {
    "mig.nvidia.com": "make MIG instances with `gpuplug mig apply`",
    "vfio.gpu.nvidia.com": "run `gpuplug dra` with --feature-gates PassthroughSupport=true",
}
_SKIP_PLACEHOLDERS = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type != '{PLACEHOLDER}'"


def check(facts: PodFacts) -> Iterator[Finding]:
    for resource in facts.plugin_resources:
        yield ok(f"{resource} comes from a device plugin, and needs no class")
    for resource, name in facts.dra_resources.items():
        yield ok(f"{resource} is served by DRA, through {f'DeviceClass {name}' if name else 'a DeviceClass'}")
    for entry in facts.pod.claim_entries:
        yield _exists(facts, entry)
    findings = [finding for options in facts.pending_requests for finding in _matches(facts, options)]
    yield from findings
    # The scheduler's message outlasts the allocation, so it counts only while a request may be unallocated.
    unexplained = facts.snapshot.unread or any(finding.state == "unknown" for finding in findings)
    if unexplained and _ABOUT_CLASSES.search(facts.pod.scheduler_message):
        yield never(f"the scheduler says: {facts.pod.scheduler_message}", next="mend what it names in a new claim")


def _exists(facts: PodFacts, entry: ClaimEntry) -> Finding:
    namespace = facts.snapshot.namespace
    create_it = f"create it in the namespace {namespace}"
    claim = facts.snapshot.claims.get(entry.claim or "")
    if isinstance(claim, Unknown):
        return unread(claim)
    if claim:
        classes = listed(one.device_class_name for request in claim.spec.devices.requests for one in request.options)
        return ok(f"claim {claim.name} asks for {classes or 'no device'}")
    if facts.pod.ended:
        return ok(f"the pod has ended, and claim {entry.claim or entry.name} is gone")
    if entry.claim:
        generated = entry.template or not entry.name
        step = "create the pod again: its claim was deleted" if generated else create_it
        if not generated and isinstance(facts.snapshot.templates.get(entry.claim), PartialObject):
            step = "that is a template's name: create the pod again with it in `resourceClaimTemplateName`"
        return never(f"ResourceClaim {namespace}/{entry.claim} does not exist", next=step)
    template = facts.snapshot.templates.get(entry.template or "")
    name = f"{namespace}/{entry.template}"
    failure = facts.snapshot.last_event("FailedResourceClaimCreation")
    if template is None:
        is_claim = any(one.name == name for one in known(facts.snapshot.other_claims))
        step = "that is a claim's name: create the pod again with it in `resourceClaimName`" if is_claim else create_it
        return never(f"ResourceClaimTemplate {name} does not exist", next=step)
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
    elif "CEL runtime error" in facts.pod.scheduler_message and any(option.errors for option in options):
        # The scheduler gives up at the first device on which a selector fails, whatever else would match.
        yield from (_no_match(facts, option) for option in options if option.errors)
    elif matching := [option for option in options if option.devices]:
        yield from map(_some_match, matching)
        # Placeholders come first in their ResourceSlice. They lack the attribute of a constraint, which rules them out.
        first = matching[0]
        if (found := first.devices[0]).is_placeholder and not (first.constraints or first.unevaluated):
            yield broken(f"{first.label} can get {found}, which is no GPU", next=_step_for_class(facts, first))
    else:
        yield from (_no_match(facts, option) for option in options if option.tried)


def _no_class(facts: PodFacts, option: Option) -> Finding:
    name, step = option.request.device_class_name, "create it, or ask for one of those"
    if meant := nearest(name, facts.classes):
        step = f"ask for the class `{meant}`"
    others = listed(facts.classes) or "none"
    evidence = f"DeviceClass {name}, which {option.label} names, does not exist", f"there are: {others}"
    return never(*evidence, next="apply manifests/dra.yaml" if name in OUR_CLASSES else step)


def _some_match(option: Option) -> Finding:
    if option.unevaluated:
        return unknown(*option.unevaluated, next="compare the selector with `kubectl get resourceslices -o yaml`")
    return ok(f"{option.label} matches {plural(len(option.devices), 'device')}", *abridged(option.errors))


def _no_match(facts: PodFacts, option: Option) -> Finding:
    tried = plural(len(option.tried), "device")
    lines, example = suggest(option.suspect, option.errors, option.tried)
    step = f"make the claim again {f'with a selector such as `{example}`' if example else 'without that selector'}"
    if option.suspect not in expressions(option.request.selectors):
        step = _step_for_class(facts, option)
    if option.errors:
        return never(*abridged(option.errors), *lines, next=step)
    summary = f"{option.label} matches nothing: the selector `{option.suspect}` is false for {tried}"
    return never(summary, *lines, next=step, missing=1)


def _step_for_class(facts: PodFacts, option: Option) -> str:
    name = option.request.device_class_name
    step = _HOW_TO_GET.get(name, f"mend the selector of DeviceClass {name}")
    if _meets_placeholders(option):
        step = f"give DeviceClass {name} the first selector `{_SKIP_PLACEHOLDERS}`"
    others = {one: facts.matched(Option("", ExactRequest(one))) for one in facts.classes if one != name}
    usable = listed(one for one, found in others.items() if found.devices and not _meets_placeholders(found))
    return f"{step}, or ask for a class that has devices: {usable}" if usable else step


def _meets_placeholders(option: Option) -> bool:
    """Whether it would get one, or its selector fails on one."""
    fails = any(f" fails on {PLACEHOLDER}-" in error for error in option.errors)
    return fails or any(found.is_placeholder for found in option.devices)
