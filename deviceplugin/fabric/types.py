"""Fabric-attached GPUs, as the controller knows them."""

from typing import Literal, Protocol

from msgspec import Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.model.assignments import Record

READY, FAILED = "FabricDeviceReady", "FabricDeviceFailed"


class FabricGpu(Struct, frozen=True, kw_only=True):
    id: str  # the fabric's own name for it
    uuid: str | None  # as NVML spells it: GPU-…, in lower case
    model: str = ""
    memory: int | None = None  # bytes
    zones: tuple[str, ...] = ()
    state: Literal["free", "attached", "busy", "failed"] = "free"  # busy: changing, or reserved by somebody else
    node: str | None = None  # where it is attached: a node's name, or else the fabric's name for that host


class FabricError(GpuplugError):
    """May pass, so the call is made again."""


class FabricRefusedError(FabricError):
    """The fabric has answered that it cannot be done."""


class Backend(Protocol):
    """Calls come from several threads, each for another GPU. Each returns or raises within a bounded time."""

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
    systems: dict[
        str, str
    ] = {}  # by node, its ComputerSystem's Id; otherwise its Id, HostName or Name is the node's name


class Pool(Struct, frozen=True):
    name: str
    node_selector: dict[str, str]
    zone: str = ""  # empty: any
    model: str = ""  # empty: any
    attributes: dict[str, str] = {}
    memory: int | None = None


class FabricConfig(Struct, frozen=True):
    backend: RedfishConfig | tuple[str, ...]  # or a command
    pools: tuple[Pool, ...]
    uuids: dict[str, str] = {}  # by the fabric's name, where it does not tell NVML's


Phase = Literal["announcing", "attaching", "arriving", "attached", "releasing", "detaching", "resting"]


class Attachment(Record, frozen=True, kw_only=True):
    """The controller's record of one GPU, from before its attach until after its detach."""

    version: Literal[1]
    pool: str
    device: str
    gpu: str  # the fabric's name for it
    uuid: str
    node: str
    token: str  # new for each attach, so that no old echo counts
    phase: Phase
    since: float
    claim: str = ""  # namespace/name and UID of the last one that needed it
    claim_uid: str = ""
    idle_since: float | None = None
    failure: str = ""

    @property
    def state(self) -> str:
        return self.phase if self.idle_since is None else "idle"


class Condition(Struct, frozen=True):
    type: str
    status: bool
    reason: str
    message: str


class Demand(Struct, frozen=True, kw_only=True):
    """One allocation of one fabric GPU."""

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
    """What a controller says of itself."""

    leads: bool = False
    states: dict[tuple[str, str], int] = {}  # GPUs, by pool and phase
    records: tuple[Attachment, ...] = ()
    waiting: int = 0  # allocations without a verdict
    events: dict[str, int] = {}  # since it began to lead
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
