"""Lays devices out as the bodies of ResourceSlices."""

from collections.abc import Iterable, Mapping

from deviceplugin.dra.policy.devices import Device
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.taints import Taints, taint_of
from deviceplugin.model.claims import Json
from deviceplugin.parsing.quantities import spell

_PER_SLICE = 64  # the limit for devices with taints or counters
_STEP = 1 << 20


def quantities(numbers: Mapping[str, int]) -> Json:
    return {name: {"value": spell(number)} for name, number in numbers.items()}


def chunks(entries: list[Json]) -> dict[str, Json]:
    starts = range(0, len(entries), _PER_SLICE)
    return {str(number): {"devices": entries[at : at + _PER_SLICE]} for number, at in enumerate(starts)}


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
        if taint := taint_of(device, taints):
            if not features.taints:
                continue
            value = {"value": taint.value} if taint.value else {}
            entry["taints"] = [{"key": taint.key, "effect": "NoSchedule", **value}]
        if name := device.counter_set:
            entry["consumesCounters"] = [{"counterSet": name, "counters": quantities(device.consumes)}]
            own = name.removesuffix("-counter-set")
            slices.setdefault(own, {"devices": []})["devices"].append(entry)
            home = slices.setdefault(own if features.counters == "together" else name, {})
            home["sharedCounters"] = [{"name": name, "counters": quantities(device.counters)}]
        elif features.sharing:  # alone, since the scheduler of 1.34 mixes up the capacities of a slice's devices
            slices[device.name] = {"devices": [_shared(entry, device, features.shares)]}
        else:
            plain.append(entry)
    return chunks(plain) | slices


def _policy(value: int, default: int, least: int, step: int) -> Json:
    limits = {"min": spell(least), "max": spell(value)}
    limits |= {"step": spell(step)} if least + step <= value else {}
    return {"value": spell(value), "requestPolicy": {"default": spell(default), "validRange": limits}}


def _shared(entry: Json, device: Device, mode: str) -> Json:
    """The entry of a device that several claims may consume."""
    # A capacity without a policy is used up by the first claim, whether it asks for it or not.
    capacity = {name: _policy(value, 0, 0, 1) if value else {"value": "0"} for name, value in device.capacity.items()}
    if memory := device.capacity.get("memory", 0) // _STEP * _STEP:
        capacity["memory"] = _policy(memory, memory, _STEP, _STEP) if mode == "memory" else _policy(memory, 0, 0, _STEP)
    elif mode == "memory":  # nothing would bound the number of claims
        return entry
    if mode.isdecimal():
        capacity["shares"] = _policy(int(mode), 1, 1, 1)
    return entry | {"allowMultipleAllocations": True} | ({"capacity": capacity} if capacity else {})
