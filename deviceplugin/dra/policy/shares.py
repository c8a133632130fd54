"""Devices that several claims may consume, in an order that makes their shares pack.

The scheduler takes the first device that has room. It tries the devices of a ResourceSlice in their order, but before
Kubernetes 1.36 it tries the slices in a random one. So shared devices go into one slice: with a slice for each, twelve
small claims were spread over six of eight GPUs.

One slice alone fails on 1.34. For the Nth device of a request, that scheduler also tests whether the Nth device of the
slice has room, whichever device it is about to take. So once the first GPU has a share, no claim gets a whole one, and
a count beyond the slice's end crashes the scheduler. There, the slice begins with a placeholder for each position that
a request can have. No DeviceClass selects a placeholder, so it always has room. If the cluster has a class that
might, each device gets a slice of its own instead: shares then work, but do not pack.
"""

import re
from collections.abc import Iterable, Mapping

from deviceplugin.model.claims import DRIVER, PLACEHOLDER, Json
from deviceplugin.parsing.quantities import spell

PLACEHOLDERS = 32  # as many as a claim can have devices
_STEP = 1 << 20
_TESTS_TYPE = re.compile(rf"""\btype['"]?\]?\s*(==|in\b|!=\s*['"]{PLACEHOLDER})""")
_ENDLESS = {"value": "1Ei"}


def shared(entry: Json, capacity: Mapping[str, int], mode: str) -> Json:
    """The entry of a device that several claims may consume."""
    # A capacity without a policy is used up by the first claim, whether it asks for it or not.
    policies = {name: _policy(value, 0, 0, 1) if value else {"value": "0"} for name, value in capacity.items()}
    if memory := capacity.get("memory", 0) // _STEP * _STEP:
        policies["memory"] = _policy(memory, memory, _STEP, _STEP) if mode == "memory" else _policy(memory, 0, 0, _STEP)
    elif mode == "memory":  # nothing would bound the number of claims
        return entry
    if mode.isdecimal():
        policies["shares"] = _policy(int(mode), 1, 1, 1)
    return entry | {"allowMultipleAllocations": True} | ({"capacity": policies} if policies else {})


def _policy(value: int, default: int, least: int, step: int) -> Json:
    limits = {"min": spell(least), "max": spell(value)}
    limits |= {"step": spell(step)} if least + step <= value else {}
    return {"value": spell(value), "requestPolicy": {"default": spell(default), "validRange": limits}}


def may_meet_placeholders(selectors: Iterable[Json]) -> bool:
    """Whether a DeviceClass could select one, or fail on one. It goes by the text, since a daemon has no CEL."""
    text = " ".join(one.get("cel", {}).get("expression", "") for one in selectors)
    is_for_others = "device.driver" in text and DRIVER not in text
    return not (is_for_others or _TESTS_TYPE.search(text))


def placeholders(slice_ending: str, entries: list[Json]) -> list[Json]:
    """They have every capacity of the entries, because a request for one that is missing does not fit."""
    capacity = {name: _ENDLESS for entry in entries for name in entry.get("capacity", ())}
    common = {"attributes": {"type": {"string": PLACEHOLDER}}} | ({"capacity": capacity} if capacity else {})
    return [{"name": f"{PLACEHOLDER}-{slice_ending}-{number}", **common} for number in range(PLACEHOLDERS)]
