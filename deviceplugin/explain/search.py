"""Searches, as the scheduler does, for one node whose devices meet all the requests and constraints at once."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from deviceplugin.explain.availability import DeviceUsage
from deviceplugin.explain.matching import Option
from deviceplugin.explain.resource import PublishedDevice

Requests = Sequence[Sequence[Option]]
_Chosen = tuple[tuple[Option, PublishedDevice], ...]

_MOST_STEPS = 5000  # on one node; the combinations of MIG devices can run into billions


def fits(requests: Requests, usage: DeviceUsage) -> bool | None:
    """None if the search takes too long."""
    by_node: dict[str, dict[str, list[PublishedDevice]]] = {"": {}}
    for option in (option for options in requests for option in options):
        for found in option.devices:
            by_node.setdefault(found.node, {}).setdefault(option.label, []).append(found)
    anywhere = by_node.pop("")
    for own in by_node.values() or [{}]:
        here = [[replace(o, devices=own.get(o.label, []) + anywhere.get(o.label, [])) for o in one] for one in requests]
        for step, done in enumerate(_meet(here, (), usage)):
            if done or step == _MOST_STEPS:
                return done or None
    return False


def _meet(requests: Requests, chosen: _Chosen, usage: DeviceUsage) -> Iterator[bool]:
    """Yields False for each device that it tries, and True once every request is met."""
    if not requests:
        yield True
    for option in requests[0] if requests else ():
        count = max(len(option.devices), 1) if option.request.allocation_mode == "All" else option.request.count
        free = [found for found in option.devices if not usage.why_unavailable(found, option.request)]
        yield from _pick(replace(option, devices=free), count, requests[1:], chosen, usage)


def _pick(option: Option, count: int, rest: Requests, chosen: _Chosen, usage: DeviceUsage) -> Iterator[bool]:
    if count == 0:
        yield from _meet(rest, chosen, usage)
        return
    for index in range(len(option.devices) - count + 1):
        yield False
        found = option.devices[index]
        if _keeps_constraints(option, found, chosen) and not usage.why_unavailable(found, option.request):
            after = usage._replace(uses=usage.uses.new_child())
            after.record(found, option.request.capacity.get("requests", {}), option.label)
            later = replace(option, devices=option.devices[index + 1 :])
            yield from _pick(later, count - 1, rest, (*chosen, (option, found)), after)


def _keeps_constraints(option: Option, found: PublishedDevice, chosen: _Chosen) -> bool:
    for constraint in option.constraints:
        value = found.attribute(constraint.attribute)
        others = (one.attribute(constraint.attribute) for by, one in chosen if constraint in by.constraints)
        if value is None or any((other == value) != bool(constraint.match_attribute) for other in others):
            return False
    return True
