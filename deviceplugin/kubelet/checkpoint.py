"""The one reader of the kubelet's device checkpoint: which pod has which IDs, and which IDs are registered.

The reader only reports what it found. What a missing or damaged checkpoint means is up to each caller: the agent's
evidence is unknown (`kubelet/evidence.py`), a GPU keeps its shape (`sharing/reconciler.py`), and a spec keeps the names
that it has (`plugin/specs.py`).
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Struct

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import FileIdentity, identity
from deviceplugin.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from deviceplugin.parsing.files import read_file

FILE_NAME = "kubelet_internal_checkpoint"
MAX_BYTES = 64 << 20


class CheckpointError(GpuplugError):
    """The checkpoint cannot be trusted."""


class PodEntry(Struct, frozen=True, dict=True):
    """The devices of one resource that the kubelet has allocated to one container."""

    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    by_numa: dict[str, list[str] | None] | list[str] | None = msgspec.field(name="DeviceIDs")
    response: bytes | None = msgspec.field(name="AllocResp")

    @property
    def ids(self) -> list[str]:
        groups = self.by_numa.values() if isinstance(self.by_numa, dict) else [self.by_numa]
        return list(dict.fromkeys(device_id for group in groups for device_id in group or ()))

    @functools.cached_property
    def allocate_response(self) -> ContainerAllocateResponse | None:
        """The plugin's answer, which the kubelet replays at each start of the container. None if it is damaged."""
        try:
            return ContainerAllocateResponse.FromString(self.response or b"")
        except DecodeError:
            return None


class Checkpoint(Struct, frozen=True):
    """The data as Go wrote it. None and empty stay apart, because their checksums differ."""

    entries: list[PodEntry] | None = msgspec.field(name="PodDeviceEntries")
    registered: dict[str, list[str] | None] | None = msgspec.field(name="RegisteredDevices")


class CheckpointFile(Struct, frozen=True, rename="pascal"):
    data: Checkpoint
    checksum: int


class CheckpointSnapshot(Struct, frozen=True, eq=False):
    """One reading of the file. It is compared by identity, so it is a cheap key for what is derived from it."""

    data: Checkpoint | None = None  # None if the file is missing or cannot be decoded
    error: str | None = None  # why it is not to be trusted; a missing file is no error

    @property
    def entries(self) -> list[PodEntry]:
        return (self.data.entries or []) if self.data else []


def checkpoint_snapshot(plugin_dir: str, *, cached: bool) -> CheckpointSnapshot:
    """With `cached`, the file is decoded again only when its inode, time or size has changed."""
    path = os.path.join(plugin_dir, FILE_NAME)
    try:
        return _decode_once(path, identity(path)) if cached else _decode(path)
    except FileNotFoundError:
        return CheckpointSnapshot()
    except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
        return CheckpointSnapshot(error=f"cannot read the kubelet's checkpoint {path}: {describe(error)}")


def read_checkpoint(plugin_dir: str) -> Checkpoint | None:
    """The checkpoint as evidence: never from the cache, None if there is none, and CheckpointError if it is damaged."""
    snapshot = checkpoint_snapshot(plugin_dir, cached=False)
    if snapshot.error:
        raise CheckpointError(snapshot.error)
    return snapshot.data


@functools.lru_cache(maxsize=1)
def _decode_once(path: str, _identity: FileIdentity | None) -> CheckpointSnapshot:
    return _decode(path)


def _decode(path: str) -> CheckpointSnapshot:
    stored = msgspec.json.decode(read_file(path, MAX_BYTES), type=CheckpointFile)
    error = f"{path} fails its checksum: it is damaged, or this kubelet has a new format"
    return CheckpointSnapshot(stored.data, None if checksum(stored.data) == stored.checksum else error)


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
