"""Turns the fabric's list into devices, and those into ResourceSlices."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from deviceplugin.dra.policy.attributes import typed
from deviceplugin.dra.policy.slices import chunks, quantities
from deviceplugin.fabric.types import FAILED, READY, Attachment, FabricConfig, FabricGpu, Pool
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import Json

# Architecture and compute capability, by a word of the product's name.
_MODELS = {
    "V100": ("Volta", "7.0"),
    "T4": ("Turing", "7.5"),
    "A100|A800|A30": ("Ampere", "8.0"),
    "A2|A10|A16|A40": ("Ampere", "8.6"),
    "L4|L40|L40S": ("Ada Lovelace", "8.9"),
    "H100|H200|H800": ("Hopper", "9.0"),
    "B200": ("Blackwell", "10.0"),
}
BINDING = {"bindsToNode": True, "bindingConditions": [READY], "bindingFailureConditions": [FAILED]}


class ListedGpu(Struct, frozen=True):
    """A GPU of the fabric's list that belongs to a pool and has a UUID of its own."""

    pool: Pool
    uuid: str
    gpu: FabricGpu


def pool_name(pool: Pool) -> str:
    """The prefix keeps it apart from a node's own pool, which has the node's name."""
    return f"fabric.{pool.name}"


def device_name(uuid: str) -> str:
    return uuid.lower()


def listed_devices(gpus: Iterable[FabricGpu], config: FabricConfig) -> tuple[dict[str, ListedGpu], list[str]]:
    """The devices by name, and warnings about what is left out. A GPU belongs to the first pool that matches it."""
    found, warnings = [], []
    for gpu in gpus:
        pool = next((p for p in config.pools if p.zone in ("", *gpu.zones) and p.model in ("", gpu.model)), None)
        uuid = config.uuids.get(gpu.id) or gpu.uuid or ""
        if pool and uuid.startswith("GPU-") and Atom.parse(uuid) == Atom(uuid):
            found.append(ListedGpu(pool, uuid, gpu))
        elif pool:
            warnings.append(f"the fabric does not tell the UUID of {gpu.id}, so it is not offered; add it to `uuids`")
    counts = Counter(one.uuid for one in found)
    for uuid, count in counts.items():
        if count > 1:
            warnings.append(f"{count} GPUs have the UUID {uuid}, so none is offered; mend `uuids`")
    for pool in config.pools:
        if all(one.pool != pool for one in found):
            warnings.append(f"pool {pool.name} has no GPU; check its zone and model")
    return {device_name(one.uuid): one for one in found if counts[one.uuid] == 1}, warnings


def pool_slices(devices: Mapping[str, ListedGpu], withdrawn: Collection[str]) -> dict[str, dict[str, Json]]:
    """A withdrawn device keeps its place, so that only its own slice changes."""
    members: dict[str, list[str]] = {}
    for name in sorted(devices):
        members.setdefault(pool_name(devices[name].pool), []).append(name)
    pools: dict[str, dict[str, Json]] = {}
    for pool, names in members.items():
        labels = sorted(devices[names[0]].pool.node_selector.items())
        term = {"matchExpressions": [{"key": key, "operator": "In", "values": [value]} for key, value in labels]}
        for ending, body in chunks([_entry(name, devices[name]) for name in names]).items():
            offered = [entry for entry in body["devices"] if entry["name"] not in withdrawn]
            reach: Json = {"nodeSelector": {"nodeSelectorTerms": [term]}}
            pools.setdefault(pool, {})[ending] = reach | ({"devices": offered} if offered else {})
    return pools


def _entry(name: str, listed: ListedGpu) -> Json:
    product = listed.pool.attributes.get("productName", listed.gpu.model)
    matches = (model for words, model in _MODELS.items() if re.search(rf"\b({words})\b", product))
    family, capability = next(matches, (None, None))
    usual = {"productName": product, "brand": "Nvidia", "architecture": family, "cudaComputeCapability": capability}
    attributes = typed({**usual, **listed.pool.attributes, "type": "gpu", "uuid": listed.uuid, "fabric": True})
    memory = listed.pool.memory or listed.gpu.memory
    capacity = {"capacity": quantities({"memory": memory})} if memory else {}
    return {"name": name, "attributes": attributes, **BINDING, **capacity}


def count_by_state(devices: Mapping[str, ListedGpu], records: Mapping[str, Attachment]) -> dict[tuple[str, str], int]:
    """The number of GPUs by pool and state."""
    others = (one for name, one in devices.items() if name not in records)
    states = Counter((pool_name(one.pool), "free" if one.gpu.state == "free" else "unavailable") for one in others)
    states.update((record.pool, record.state) for record in records.values())
    return dict(states)
