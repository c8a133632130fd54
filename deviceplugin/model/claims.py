"""DRA claims: as the API server has them, and as the node has prepared them."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom
from deviceplugin.model.attributes import Placement

DRIVER = "gpu.nvidia.com"
CLAIM_KIND = f"k8s.{DRIVER}/claim"
PLACEHOLDER = "placeholder"  # the type of a published device that is no GPU, and the start of its name
DeviceType = Literal["gpu", "mig", "vfio"]
CONFIG_KINDS = {"gpu": "GpuConfig", "mig": "MigDeviceConfig", "vfio": "VfioDeviceConfig"}  # by a device's type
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


class OpaqueConfig(Struct, frozen=True):
    """One opaque device config of an allocation, not yet parsed."""

    from_claim: bool  # else from its class
    requests: tuple[str, ...]
    parameters: Any


class Claim(Struct, frozen=True):
    """A ResourceClaim, with only this driver's results and configs."""

    uid: str
    name: str  # namespace/name
    results: tuple[Result, ...] = ()
    configs: tuple[OpaqueConfig, ...] = ()
    pods: tuple[str, ...] = ()  # the UIDs of the pods for which it is reserved, alone or as a group
    node: str | None = None  # where the allocation binds it to one
    pod_claim_name: str | None = None  # of a claim from a template: its name in the pod's `resourceClaims`


class MpsConfig(Record, frozen=True):
    thread_percentage: int | None = None
    memory: int | None = None
    memory_by_device: tuple[tuple[str, int], ...] = ()  # by UUID or index
    multi_user: bool = False


class DeviceConfig(Record, frozen=True, omit_defaults=True):
    """What the winning opaque config asks for one device."""

    time_slice: int | None = None
    mps: MpsConfig | None = None
    iommufd: bool = False
    iommu_api: bool = False


class _Change(Record, frozen=True, tag_field="change"):
    """Something that Prepare does to the node. It is stored before it is done, with what undoing it takes."""

    target: str  # claims with changes of one type and target share them, and the last to go undoes them


class MigMode(_Change, frozen=True, tag="mig-mode"):
    """MIG mode was turned on. Its target is the GPU."""


class MigPartition(_Change, frozen=True, tag="mig-instance"):
    """A MIG instance was made. `gi` and `uuid` are stored as soon as the driver has given them."""

    gpu: str
    placement: Placement
    gi: int | None = None
    uuid: str | None = None


class ComputeMode(_Change, frozen=True, tag="compute-mode"):
    """The compute mode was set. Its target is the GPU."""

    earlier: int


class TimeSlice(_Change, frozen=True, tag="time-slice"):
    """The time slice was set. Its target is the GPU."""


class MpsDaemon(_Change, frozen=True, tag="mps"):
    """An MPS daemon was started. Its target is its folder."""

    devices: tuple[str, ...]
    commands: tuple[str, ...]
    multi_user: bool = False


class PciFunction(Record, frozen=True):
    """Another function of a GPU's card, such as its audio, as it was before it went to VFIO."""

    pci: str
    driver: str | None = None
    override: str = ""  # its `driver_override` in sysfs


class VfioBinding(_Change, frozen=True, tag="vfio"):
    """The GPU was bound to VFIO. Its target is the PCI address."""

    persistent: bool = False  # The first release noted here that persistence has to be turned on again.
    # These are no changes of their own, because an earlier release cannot read a file with a change that it lacks.
    functions: tuple[PciFunction, ...] = ()


Change = MigMode | MigPartition | ComputeMode | TimeSlice | MpsDaemon | VfioBinding


class PreparedDevice(Record, frozen=True, kw_only=True):
    """One device of a prepared claim."""

    name: str
    pool: str
    request: str
    type: DeviceType
    atom: str  # for a MIG instance that is made on demand: its GPU, until it exists
    uuid: str | None  # by which CUDA and the host's requirements know it, once it exists
    config: DeviceConfig = DeviceConfig()
    group: int = 0  # the number of its config entry; devices with the same number share an MPS daemon
    placement: Placement | None = None  # of a MIG instance that is made on demand
    pci: str | None = None
    admin: bool = False
    share: str | None = None

    def __post_init__(self) -> None:
        atom(self.atom)

    @property
    def gpu(self) -> str:
        return atom(self.atom).gpu

    @property
    def main_request(self) -> str:
        return without_subrequest(self.request)


class ClaimMetadata(Record, frozen=True):
    """What a claim's metadata files say beyond its record. It is stored, since they are repaired without the API."""

    pod_claim_name: str | None = None
    attributes: dict[str, Json] = {}  # by pool/name, as in a ResourceSlice


class PreparedClaim(Record, frozen=True, kw_only=True):
    """The checkpoint's record of one claim, from the start of its Prepare until everything is undone."""

    uid: str
    name: str
    pods: tuple[str, ...]
    devices: tuple[PreparedDevice, ...]
    changes: tuple[Change, ...] = ()
    completed: bool = False
    unprepared: bool = False  # the kubelet is done with it, and it is kept only for a pod that may still run
    metadata: ClaimMetadata | None = None  # only if it was prepared under the gate DeviceMetadata

    @property
    def owned(self) -> tuple[PreparedDevice, ...]:
        """The devices that the claim has for itself, which leaves out those with admin access."""
        return tuple(device for device in self.devices if not device.admin)

    def is_allocated_to(self, claim: Claim | None) -> bool:
        """Whether the claim still has these devices. A claim keeps its UID when it is freed and allocated again."""
        given = {result.address for result in claim.results} if claim and claim.uid == self.uid else set()
        return given == {f"{device.pool}/{device.name}" for device in self.devices}

    def with_pods_of(self, claim: Claim | None) -> "PreparedClaim":
        """Adds the claim's present pods to the record's, because both may be on the record's devices.

        The kubelet gives a later pod its cached response, even under a new allocation, and earlier pods may still run.
        """
        later = claim.pods if claim and claim.uid == self.uid else ()
        return replace(self, pods=tuple(dict.fromkeys((*self.pods, *later))))


class PreparedClaims(Record, frozen=True):
    """`claims.json`."""

    version: Literal[1]
    boot_id: str = ""
    claims: dict[str, PreparedClaim] = {}


def without_subrequest(request: str) -> str:
    """The request as the pod names it. An allocation appends the subrequest that firstAvailable has chosen."""
    return request.partition("/")[0]


def is_placeholder(device: str) -> bool:
    """Whether a device of ours with this name is no GPU. `dra/policy/shares.py` says why such devices exist."""
    return device.startswith(PLACEHOLDER)


def claim_spec_name(claim_uid: str) -> str:
    return f"{CLAIM_KIND.replace('/', '-')}_{claim_uid}.json"


def cdi_name(claim_uid: str, device: str) -> str:
    return f"{claim_uid}-{device}"
