"""The kubelet's device checkpoint: who was given what, and which IDs it believes healthy."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.parsing.files import read_file

FILE_NAME = "kubelet_internal_checkpoint"
MAX_BYTES = 64 << 20


class CheckpointError(GpuplugError):
    pass


class PodEntry(Struct, frozen=True):
    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    by_numa: dict[str, list[str] | None] | list[str] | None = msgspec.field(name="DeviceIDs")
    response: bytes | None = msgspec.field(name="AllocResp")

    @property
    def ids(self) -> list[str]:
        groups = self.by_numa.values() if isinstance(self.by_numa, dict) else [self.by_numa]
        return list(dict.fromkeys(device_id for group in groups for device_id in group or ()))


class Checkpoint(Struct, frozen=True):
    entries: list[PodEntry] | None = msgspec.field(name="PodDeviceEntries")
    registered: dict[str, list[str] | None] | None = msgspec.field(name="RegisteredDevices")


class CheckpointFile(Struct, frozen=True, rename="pascal"):
    data: Checkpoint
    checksum: int


def decode_checkpoint(path: str) -> CheckpointFile:
    """Without a look at its checksum."""
    return msgspec.json.decode(read_file(path, MAX_BYTES), type=CheckpointFile)


def read_checkpoint(plugin_dir: str) -> Checkpoint | None:
    """None if there is none. One that cannot be trusted raises CheckpointError: it means "unknown"."""
    path = os.path.join(plugin_dir, FILE_NAME)
    try:
        stored = decode_checkpoint(path)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise CheckpointError(f"cannot read the kubelet's checkpoint {path}: {describe(error)}") from error
    if checksum(stored.data) != stored.checksum:
        raise CheckpointError(f"{path} fails its checksum: it is damaged, or this kubelet has a new format")
    return stored.data


def checksum(checkpoint: Checkpoint) -> int:
    """FNV-1a over the text that Go's spew prints for the kubelet's own types."""
    entries = None if checkpoint.entries is None else map(_entry_text, checkpoint.entries)
    text = (
        f"(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){_list(entries)} "
        f"RegisteredDevices:(map[string][]string){_map(checkpoint.registered, str)}}}"
    )
    value = 2166136261
    for byte in text.encode():
        value = (value ^ byte) * 16777619 & 0xFFFFFFFF
    return value


def _entry_text(entry: PodEntry) -> str:
    if isinstance(entry.by_numa, list):
        ids = f"([]string){_list(entry.by_numa)}"
    else:
        ids = f"(checkpoint.DevicesPerNUMA){_map(entry.by_numa, _numa_order)}"
    return (
        f"{{PodUID:(string){entry.pod_uid} ContainerName:(string){entry.container} "
        f"ResourceName:(string){entry.resource} DeviceIDs:{ids} AllocResp:([]uint8){_list(entry.response)}}}"
    )


def _numa_order(key: str) -> int:
    return int(key) if re.fullmatch("-?[0-9]{1,19}", key) else 0


def _list(items: Iterable[object] | None) -> str:
    return "<nil>" if items is None else f"[{' '.join(map(str, items))}]"


def _map(pairs: Mapping[str, list[str] | None] | None, order: Any) -> str:
    return "<nil>" if pairs is None else "map" + _list(f"{k}:{_list(pairs[k])}" for k in sorted(pairs, key=order))
