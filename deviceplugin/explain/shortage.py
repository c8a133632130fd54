"""Tells requests that can never fit from those that must wait, by trying them on an idle cluster too."""

from collections import ChainMap
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from msgspec.structs import replace

from deviceplugin.explain.availability import DeviceUsage
from deviceplugin.explain.matching import Option
from deviceplugin.explain.report import Finding, abridged, broken, listed, never, plural
from deviceplugin.explain.resource import Constraint, PublishedDevice, qualified
from deviceplugin.explain.search import Requests, fits


def shortages(requests: Requests, usage: DeviceUsage) -> Iterator[Finding]:
    """Nothing unless it is certain that the requests do not fit now."""
    if fits(requests, usage) is not False:
        return
    options, idle = [option for one in requests for option in one], DeviceUsage(usage.pools, ChainMap(), idle=True)
    loose, labels = _only(requests, ()), listed(option.label for option in options)
    if (later := fits(requests, idle)) is not False:
        usable = ((d, one.request) for one in options for d in one.devices if not idle.why_unavailable(d, one.request))
        reasons = [why for found, request in usable if (why := usage.why_unavailable(found, request))]
        evidence = f"too few devices are free for {labels}", *abridged(why.reason for why in reasons)
        step = "; ".join(dict.fromkeys(why.remedy for why in reasons)) or "wait for other claims to be freed"
        yield broken(*evidence, next=step, outlook="wait" if later else None, missing=1)
    elif alone := [option for one in loose if fits([one], idle) is False for option in one if option.devices]:
        yield from (_too_large(option, idle) for option in alone)
    elif fits(loose, idle) is False:
        summary = f"no node has the devices for all of these at once: {labels}"
        yield never(summary, next="ask for fewer devices in all, or spread the requests over several pods", missing=1)
    else:
        constraints = list(dict.fromkeys(one for option in options for one in option.constraints))
        culprits = [one for one in constraints if fits(_only(requests, [one]), idle) is False] or constraints
        yield from (_unmet(one, [d for o in options if one in o.constraints for d in o.devices]) for one in culprits)


def _only(requests: Requests, kept: Collection[Constraint]) -> Requests:
    return [[replace(o, constraints=tuple(c for c in o.constraints if c in kept)) for o in one] for one in requests]


def _too_large(option: Option, idle: DeviceUsage) -> Finding:
    request, most = option.request, 0
    while fits([[replace(option, request=replace(request, allocation_mode="ExactCount", count=most + 1))]], idle):
        most += 1
    if most:
        needed = "all the devices that match" if request.allocation_mode == "All" else plural(request.count, "device")
        summary = f"{option.label} needs {needed} on one node, and no node can give more than {most}"
        return never(summary, next=f"ask for a count of at most {most}", missing=max(request.count - most, 0))
    misfits = [why for found in option.devices if (why := idle.why_unavailable(found, request))]
    step = max(misfits, key=lambda why: why.offered).remedy
    return never(f"no device can serve {option.label}", *abridged(why.reason for why in misfits), next=step)


def _unmet(constraint: Constraint, devices: list[PublishedDevice]) -> Finding:
    name, alike = constraint.attribute, "the same" if constraint.match_attribute else "different"
    summary, step = f"claim {constraint.claim} needs devices with {alike} {name}", "take that constraint out"
    if values := listed(filter(None, (found.attribute(name) for found in devices))):
        return never(f"{summary}, and no node has enough: {values}", next=f"{step}, or ask for fewer", missing=1)
    names = {qualified(own, found.slice.driver) for found in devices for own in found.device.attributes}
    if meant := get_close_matches(name, names, n=1, cutoff=0.9):
        step = f"put `{meant[0]}` in the constraint"
    return never(f"{summary}, which none of them has", f"they have {', '.join(sorted(names))}", next=step)
