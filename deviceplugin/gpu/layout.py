"""NVML's answers about how a GPU can be, and is, partitioned. Each function may hang, so callers set a deadline."""

import ctypes
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pynvml

from deviceplugin.gpu import queries
from deviceplugin.gpu.errors import ABSENT
from deviceplugin.model.attributes import MigProfile, Partition, Placement

_PROFILE_NUMBERS = range(18)
_ROOM = 64  # more than any GPU has instances or placements of one profile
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


def listed(query: Callable[..., Any], owner: Any, profile_id: int, item_type: Any) -> list[Any]:
    items, count = (item_type * _ROOM)(), ctypes.c_uint(_ROOM)
    query(owner, profile_id, items, ctypes.byref(count))
    return list(items[: count.value])


def profiles(handle: Any, memory_bytes: int | None) -> tuple[MigProfile, ...]:
    found = []
    for info in _profile_infos(handle):
        query = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
        places = listed(query, handle, info.id, pynvml.c_nvmlGpuInstancePlacement_t)
        name = queries.profile_name(info.sliceCount, info.sliceCount, info.memorySizeMB, memory_bytes)
        counts = ((capacity, getattr(info, field)) for capacity, field in _COUNTS.items())
        found.append(
            MigProfile(
                info.id,
                name + queries.profile_suffix(info.name) if name else info.name.removeprefix("MIG "),
                (("memory", info.memorySizeMB << 20), *counts),
                tuple(Placement(info.id, place.start, place.size) for place in places),
            )
        )
    return tuple(found)


def partitions(handle: Any) -> tuple[Partition, ...]:
    mode = queries.optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not (mode and mode[0]):
        return ()
    devices = [(gi, uuid) for _slot, _device, uuid, gi, _ci in queries.mig_devices(handle)]
    return partitions_of(handle, (info.id for info in _profile_infos(handle)), devices)


def partitions_of(handle: Any, profile_ids: Iterable[int], devices: list[tuple[int, str]]) -> tuple[Partition, ...]:
    """`devices` has the GPU instance and the UUID of each compute instance."""
    found = []
    for profile_id in profile_ids:
        for instance in listed(pynvml.nvmlDeviceGetGpuInstances, handle, profile_id, pynvml.c_nvmlGpuInstance_t):
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            placement = Placement(profile_id, info.placement.start, info.placement.size)
            found.append(Partition(info.id, placement, tuple(uuid for gi, uuid in devices if gi == info.id)))
    return tuple(sorted(found, key=lambda partition: partition.gi))


def _profile_infos(handle: Any) -> list[Any]:
    return supported(partial(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, handle))
