"""Lays devices out as the bodies of ResourceSlices."""

from collections.abc import Iterable, Mapping

from deviceplugin.dra.policy.devices import Device
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.shares import PLACEHOLDERS, placeholders, shared
from deviceplugin.dra.policy.taints import Taints, taint_of
from deviceplugin.model.claims import Json
from deviceplugin.parsing.quantities import spell

_PER_SLICE = 64  # the limit for devices with taints or counters


def quantities(numbers: Mapping[str, int]) -> Json:
    return {name: {"value": spell(number)} for name, number in numbers.items()}


def chunks(entries: list[Json], size: int = _PER_SLICE) -> dict[str, Json]:
    starts = range(0, len(entries), size)
    return {str(number): {"devices": entries[at : at + size]} for number, at in enumerate(starts)}


def node_pool(node: str, devices: Iterable[Device], taints: Taints, features: Features) -> dict[str, dict[str, Json]]:
    """A node's own pool has the node's name."""
    bodies = node_slices(devices, taints, features)
    return {node: {ending: {"nodeName": node} | body for ending, body in bodies.items()}}


def node_slices(devices: Iterable[Device], taints: Taints, features: Features) -> dict[str, Json]:
    """The bodies, by the ending of each ResourceSlice's name."""
    slices: dict[str, Json] = {}
    plain = []
    for device in devices:
        entry: Json = {"name": device.name, "attributes": device.attributes}
        entry |= {"capacity": quantities(device.capacity)} if device.capacity else {}
        if taint := taint_of(device.atom, device.type, taints):
            if not features.taints:
                continue
            value = {"value": taint.value} if taint.value else {}
            entry["taints"] = [{"key": taint.key, "effect": taint.effect, **value}]
        if name := device.counter_set:
            entry["consumesCounters"] = [{"counterSet": name, "counters": quantities(device.consumes)}]
            own = name.removesuffix("-counter-set")
            slices.setdefault(own, {"devices": []})["devices"].append(entry)
            home = slices.setdefault(own if features.counters == "together" else name, {})
            home["sharedCounters"] = [{"name": name, "counters": quantities(device.counters)}]
        else:
            plain.append(shared(entry, device.capacity, features.shares) if features.sharing else entry)
    return _without_counters(plain, features) | slices


def _without_counters(entries: list[Json], features: Features) -> dict[str, Json]:
    if features.share_layout == "one slice":
        return chunks(entries)
    if features.share_layout == "a slice each":
        return {entry["name"]: {"devices": [entry]} for entry in entries}
    bodies = chunks(entries, _PER_SLICE - PLACEHOLDERS)
    return {end: {"devices": placeholders(end, body["devices"]) + body["devices"]} for end, body in bodies.items()}
