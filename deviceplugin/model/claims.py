"""DRA claims: as the API server has them, and as the node has prepared them."""

from typing import Any, Literal

from msgspec import Struct

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom
from deviceplugin.model.attributes import Placement

DRIVER = "gpu.nvidia.com"
CLAIM_KIND = f"k8s.{DRIVER}/claim"
DeviceType = Literal["gpu", "mig", "vfio"]
Json = dict[str, Any]


class Result(Struct, frozen=True):
    """One device that the scheduler gave to a claim."""

    request: str  # `main`, or `main/sub` with firstAvailable
    pool: str
    device: str
    admin: bool = False
    share: str | None = None

    @property
    def address(self) -> str:
        return f"{self.pool}/{self.device}"


class Opaque(Struct, frozen=True):
    from_claim: bool  # else from its class
    requests: tuple[str, ...]
    parameters: Any


class Claim(Struct, frozen=True):
    """A ResourceClaim, with only this driver's results and configs."""

    uid: str
    name: str  # namespace/name
    results: tuple[Result, ...] = ()
    configs: tuple[Opaque, ...] = ()
    pods: tuple[str, ...] = ()  # the UIDs for which it is reserved
    node: str | None = None  # where the allocation binds it to one


class MpsConfig(Record, frozen=True):
    thread_percentage: int | None = None
    memory: int | None = None
    memory_by_device: tuple[tuple[str, int], ...] = ()  # by UUID or index
    multi_user: bool = False


class DeviceConfig(Record, frozen=True, omit_defaults=True):
    time_slice: int | None = None
    mps: MpsConfig | None = None
    iommufd: bool = False
    iommu_api: bool = False


class _Change(Record, frozen=True, tag_field="change"):
    """Something that Prepare does to the node. It is stored before it is done, with what undoing it takes."""

    target: str  # claims with changes of one type and target share them, and the last to go undoes them


class MigMode(_Change, frozen=True, tag="mig-mode"):
    pass


class MigPartition(_Change, frozen=True, tag="mig-instance"):
    gpu: str
    placement: Placement
    gi: int | None = None
    uuid: str | None = None


class ComputeMode(_Change, frozen=True, tag="compute-mode"):
    earlier: int


class TimeSlice(_Change, frozen=True, tag="time-slice"):
    pass


class MpsDaemon(_Change, frozen=True, tag="mps"):
    """Its target is its folder."""

    devices: tuple[str, ...]
    commands: tuple[str, ...]
    multi_user: bool = False


class VfioBinding(_Change, frozen=True, tag="vfio"):
    """Its target is the PCI address."""

    persistent: bool = False


Change = MigMode | MigPartition | ComputeMode | TimeSlice | MpsDaemon | VfioBinding


class PreparedDevice(Record, frozen=True, kw_only=True):
    name: str
    pool: str
    request: str
    type: DeviceType
    atom: str  # for a MIG instance that is made on demand: its GPU, until it exists
    uuid: str | None  # by which the CDI catalogue and CUDA know it, once it exists
    config: DeviceConfig = DeviceConfig()
    group: int = 0  # devices of one claim that got the same entry of its config
    placement: Placement | None = None  # of such an instance
    pci: str | None = None
    admin: bool = False
    share: str | None = None

    def __post_init__(self) -> None:
        atom(self.atom)

    @property
    def gpu(self) -> str:
        return atom(self.atom).gpu


class PreparedClaim(Record, frozen=True, kw_only=True):
    uid: str
    name: str
    pods: tuple[str, ...]
    devices: tuple[PreparedDevice, ...]
    changes: tuple[Change, ...] = ()
    completed: bool = False
    unprepared: bool = False  # the kubelet is done with it, and it is kept only for a pod that may still run

    @property
    def owned(self) -> tuple[PreparedDevice, ...]:
        """Admin access makes no owner."""
        return tuple(device for device in self.devices if not device.admin)


class PreparedClaims(Record, frozen=True):
    """`claims.json`."""

    version: Literal[1]
    boot_id: str = ""
    claims: dict[str, PreparedClaim] = {}


def cdi_name(claim_uid: str, device: str) -> str:
    return f"{claim_uid}-{device}"
