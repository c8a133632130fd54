"""The messages between the agent and its helper.

A connection carries one request and one reply, each as four bytes of length and then JSON. An upgrade restarts the two
processes one after the other, so tags and field names must not change.

No request has a path, a mount or a hook. A CDI spec can do anything as root, so the helper builds each spec itself.
"""

import socket
import struct
import time
from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.tegra_nvmap import ClientList, NoList
from deviceplugin.model.evidence import CheckpointView, PodResourcesView, Process, ProcessQuery
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits

MAX_REQUEST_BYTES = 1 << 20
MAX_REPLY_BYTES = 64 << 20


class _Request(msgspec.Struct, frozen=True, tag_field="do", forbid_unknown_fields=True, kw_only=True):
    version: Literal[1] = 1


class WriteFiles(_Request, frozen=True, tag="WriteFiles"):
    allocation: Allocation
    rescan: bool = False  # The agent has seen the driver change, and the helper may not have yet.


class RemoveFiles(_Request, frozen=True, tag="RemoveFiles"):
    id: str


class ApplySlice(_Request, frozen=True, tag="ApplySlice"):
    id: str
    limits: Limits


class RemoveSlice(_Request, frozen=True, tag="RemoveSlice"):
    id: str


class ReadCheckpoint(_Request, frozen=True, tag="ReadCheckpoint"):
    pass


class ReadPodResources(_Request, frozen=True, tag="ReadPodResources"):
    instances: tuple[str, ...]
    own_dra: bool = False


class ReadProcesses(_Request, frozen=True, tag="ReadProcesses"):
    """Has either `query`, or the two fields that an agent of the first release sends."""

    query: ProcessQuery | UnsetType = UNSET
    environments: bool | UnsetType = UNSET
    active: frozenset[str] | UnsetType | None = UNSET


class ReadOpeners(_Request, frozen=True, tag="ReadOpeners"):
    gpu: str


class ReadTegraClients(_Request, frozen=True, tag="ReadTegraClients"):
    pass


_Change = WriteFiles | RemoveFiles | ApplySlice | RemoveSlice
_Read = ReadCheckpoint | ReadPodResources | ReadProcesses | ReadOpeners | ReadTegraClients
Request = _Change | _Read


class Reply(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Has an error, or the fields that answer the request."""

    error: str | None = None
    done: bool = False
    checkpoint: CheckpointView | None = None
    pod_resources: PodResourcesView | None = None
    foreign_plugins: tuple[str, ...] = msgspec.field(default=(), name="strangers")
    processes: tuple[Process, ...] | None = None
    openers: tuple[int, ...] | None = None
    tegra_clients: ClientList | None = None
    no_tegra_clients: NoList | None = None

    @property
    def request_unknown(self) -> bool:
        """Whether the helper is of a release without that request. It says so only in its decoder's words."""
        return (self.error or "").endswith("at `$.do`")


class FirstReleaseProcess(msgspec.Struct, frozen=True):
    """A process as an agent of the first release reads it."""

    pid: int
    command: str = ""
    pod_uid: str | None = None
    allocation: str | None = None  # its GPUPLUG_ALLOCATION_ID
    sees: frozenset[str] = frozenset()
    slice: str | None = None


class FirstReleaseReply(msgspec.Struct, frozen=True):
    processes: tuple[FirstReleaseProcess, ...]


def decode_request(data: bytes) -> Request:
    request: Request = msgspec.json.decode(data, type=Request)
    if isinstance(request, WriteFiles):  # A stored record ignores unknown fields, and a request must not.
        sent, known = msgspec.json.decode(data)["allocation"], msgspec.to_builtins(request.allocation)
        if unknown := [*sent.keys() - known.keys(), *sent["assignment"].keys() - known["assignment"].keys()]:
            raise GpuplugError(f"the allocation has the unknown field {unknown[0]!r:.80}")
    return request


def peer_uid(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
    return int(struct.unpack("3I", credentials)[1])


def send(connection: socket.socket, message: msgspec.Struct) -> None:
    data = msgspec.json.encode(message)
    connection.sendall(struct.pack(">I", len(data)) + data)


def receive(connection: socket.socket, limit: int, seconds: float) -> bytes:
    """The deadline is for the whole message, so that a trickle cannot keep the other side busy."""
    end = time.monotonic() + seconds

    def exactly(count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            connection.settimeout(max(end - time.monotonic(), 0.001))
            if not (chunk := connection.recv(min(count - len(data), 1 << 16))):
                raise GpuplugError("the message is cut off")
            data += chunk
        return bytes(data)

    (size,) = struct.unpack(">I", exactly(4))
    if size > limit:
        raise GpuplugError(f"the message has {size} bytes", f"allowed: {limit}")
    return exactly(size)
