"""Queries for how a GPU can be, and is, partitioned. Each function may hang, so callers set a deadline."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pynvml

from deviceplugin.gpu import queries
from deviceplugin.gpu.errors import ABSENT
from deviceplugin.model.attributes import MigProfile, Partition, Placement
from deviceplugin.model.inventory import MigInstance

_PROFILE_NUMBERS = range(18)
_MAX_ITEMS = 64  # more than any GPU has instances or placements of one profile
_NO_SUCH_PROFILE = (*ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_COUNTS = {
    "multiprocessors": "multiprocessorCount",
    "copyEngines": "copyEngineCount",
    "decoders": "decoderCount",
    "encoders": "encoderCount",
    "jpegEngines": "jpegCount",
    "ofaEngines": "ofaCount",
}


def supported(describe: Callable[[int], Any]) -> list[Any]:
    """The profiles that exist. Later calls take a profile's `id`, not the number by which it is asked for."""
    found = []
    for number in _PROFILE_NUMBERS:
        try:
            found.append(describe(number))
        except pynvml.NVMLError as error:
            if error.value not in _NO_SUCH_PROFILE:
                raise
    return found


def listed(query: Callable[..., Any], parent: Any, profile_id: int, item_type: Any) -> list[Any]:
    """Calls a query that fills an array."""
    items, count = (item_type * _MAX_ITEMS)(), ctypes.c_uint(_MAX_ITEMS)
    query(parent, profile_id, items, ctypes.byref(count))
    return list(items[: count.value])


def profiles(handle: Any, memory_bytes: int | None) -> tuple[MigProfile, ...]:
    return tuple(_profile(handle, info, memory_bytes) for info in _profile_infos(handle))


def _profile(handle: Any, info: Any, memory_bytes: int | None) -> MigProfile:
    query = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    places = listed(query, handle, info.id, pynvml.c_nvmlGpuInstancePlacement_t)
    name = info.name.removeprefix("MIG ")
    if memory_bytes:
        name = queries.profile_name(info.sliceCount, info.sliceCount, info.memorySizeMB, memory_bytes, info.name)
    counts = ((capacity, getattr(info, field)) for capacity, field in _COUNTS.items())
    placements = tuple(Placement(info.id, place.start, place.size) for place in places)
    return MigProfile(info.id, name, (("memory", info.memorySizeMB << 20), *counts), placements, info.instanceCount)


def partitions(handle: Any) -> tuple[Partition, ...]:
    if not queries.mig_mode(handle):
        return ()
    devices = list(queries.mig_devices(handle))
    return partitions_of(handle, (info.id for info in _profile_infos(handle)), devices)


def partitions_of(
    handle: Any, profile_ids: Iterable[int], devices: Sequence[queries.MigDevice | MigInstance]
) -> tuple[Partition, ...]:
    found = []
    for profile_id in profile_ids:
        for instance in listed(pynvml.nvmlDeviceGetGpuInstances, handle, profile_id, pynvml.c_nvmlGpuInstance_t):
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            placement = Placement(profile_id, info.placement.start, info.placement.size)
            found.append(Partition(info.id, placement, tuple(one.uuid for one in devices if one.gi == info.id)))
    return tuple(sorted(found, key=lambda partition: partition.gi))


def _profile_infos(handle: Any) -> list[Any]:
    return supported(partial(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle))
