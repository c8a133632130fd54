"""Fabric-attached GPUs, as the controller knows them."""

import re
from typing import Literal, Protocol

from msgspec import Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.model.assignments import Record
from deviceplugin.model.attach import AttachStatus

READY, FAILED = "FabricDeviceReady", "FabricDeviceFailed"
_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})")


class FabricGpu(Struct, frozen=True, kw_only=True):
    """One GPU, as the fabric lists it."""

    id: str  # the fabric's own name for it
    uuid: str | None  # as NVML spells it: GPU-…, in lower case
    model: str = ""
    memory: int | None = None  # bytes
    zones: tuple[str, ...] = ()
    state: Literal["free", "attached", "busy", "failed"] = "free"  # busy: changing, or reserved by somebody else
    node: str | None = None  # where it is attached: a node's name, or else the fabric's name for that host
    restriction: str = ""  # why it is busy even when no host has it, in words that follow "it is"


def nvml_uuid(text: str | None) -> str | None:
    """The UUID as NVML spells it, or None. Firmware reports all zeros or all ones when it does not know."""
    match = _UUID.fullmatch((text or "").strip().lower())
    if not match or set("".join(match.groups())) in ({"0"}, {"f"}):
        return None
    return "-".join(("GPU", *match.groups()))


class FabricError(GpuplugError):
    """A failure that may be temporary, so the call is made again."""


class FabricRefusedError(FabricError):
    """The fabric has answered that it cannot be done."""


class Backend(Protocol):
    """One kind of fabric. Calls come from several threads, each for another GPU. Each ends in bounded time."""

    def list(self) -> tuple[FabricGpu, ...]: ...

    def attach(self, gpu_id: str, node: str) -> None:
        """Returns once the GPU is attached there, also if it was before. Never takes it from another host."""

    def detach(self, gpu_id: str, node: str) -> None:
        """Returns once the GPU is not attached there, also if it never was. Never takes it from another host."""

    def close(self) -> None:
        """Ends the calls that are under way, and logs out."""


class RedfishConfig(Struct, frozen=True):
    url: str
    credentials: str  # a folder with the files `username` and `password`, as a Secret is mounted
    ca_file: str = ""
    insecure: bool = False  # TLS is not verified
    # By node, its ComputerSystem's Id. For any other node, a system's Id, HostName or Name is the node's name.
    systems: dict[str, str] = {}
    client: str = ""  # the `Client` of the blocks that are assigned to us; empty: the login's user name


class Pool(Struct, frozen=True):
    """Which of the fabric's GPUs are offered together, and to which nodes."""

    name: str
    node_selector: dict[str, str]
    zone: str = ""  # empty: any
    model: str = ""  # empty: any
    attributes: dict[str, str] = {}
    memory: int | None = None


class FabricConfig(Struct, frozen=True):
    backend: RedfishConfig | tuple[str, ...]  # or a command
    pools: tuple[Pool, ...]
    uuids: dict[str, str] = {}  # by the fabric's name, for GPUs whose UUID it does not report


Phase = Literal["announcing", "attaching", "arriving", "attached", "releasing", "detaching", "resting"]


class Attachment(Record, frozen=True, kw_only=True):
    """The controller's record of one GPU, from before its attach until after its detach."""

    version: Literal[1]
    pool: str
    device: str
    gpu: str  # the fabric's name for it
    uuid: str
    node: str
    token: str  # new for each attach, so that a node's status of an earlier one does not count
    phase: Phase
    since: float
    claim: str = ""  # namespace/name and UID of the last one that needed it
    claim_uid: str = ""
    idle_since: float | None = None
    failure: str = ""
    retry_at: float | None = None  # when its rest ends; stored, because only the controller knows --fabric-retry

    @property
    def state(self) -> str:
        return self.phase if self.idle_since is None else "idle"

    def own_status(self, status: AttachStatus | None) -> AttachStatus | None:
        """A node's status, unless it is about an earlier attach."""
        return status if status and status.token == self.token else None


class Condition(Struct, frozen=True):
    """A binding condition of a claim's device. The scheduler holds the pod back until READY or FAILED is true."""

    type: str
    status: bool
    reason: str
    message: str


class AllocatedDevice(Struct, frozen=True, kw_only=True):
    """A fabric GPU that the scheduler has allocated to a claim, for one node."""

    claim: str  # namespace/name
    uid: str
    node: str
    allocated_at: float | None
    pool: str
    device: str
    admin: bool = False
    condition: Condition | None = None  # the last that we set

    @property
    def ready(self) -> bool:
        return self.condition is not None and (self.condition.type, self.condition.status) == (READY, True)

    @property
    def failed(self) -> bool:
        return self.condition is not None and (self.condition.type, self.condition.status) == (FAILED, True)


class FabricReport(Struct, frozen=True, kw_only=True):
    """A controller's state, for its metrics, probes and log."""

    leads: bool = False
    states: dict[tuple[str, str], int] = {}  # GPUs, by pool and phase
    records: tuple[Attachment, ...] = ()
    waiting: int = 0  # allocated devices that are neither ready nor failed
    events: dict[str, int] = {}  # since it began to lead
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
