"""The evidence of who uses a GPU. Each source can be Unknown, and unknown never means free."""

from typing import TypeVar

from msgspec import Struct

from deviceplugin.model.claims import Claim
from deviceplugin.model.inventory import GpuProcess

# The PID of a GPU process that is outside our PID namespace. The kernel shows such a process as 0, too.
HIDDEN = 0

T = TypeVar("T")
D = TypeVar("D")


class Unknown(Struct, frozen=True):
    """Stands for a source that cannot be read, or cannot see everything."""

    why: str
    http_status: int | None = None  # if the API server has refused the request


def known_or(source: T | Unknown, default: D) -> T | D:
    """Never the only use of a source in a test for "free", where an unknown source has to be a blocker."""
    return default if isinstance(source, Unknown) else source


class Grant(Struct, frozen=True):
    """The kubelet gave a device to a pod."""

    pod: str  # its UID in the checkpoint; its namespace/name in pod-resources
    device_id: str
    container: str = ""  # known from the checkpoint only
    claim: str = ""  # namespace/name, if the device came by one


class CheckpointView(Struct, frozen=True):
    """What the kubelet's checkpoint says about GPUs."""

    grants: tuple[Grant, ...]
    registered: frozenset[str]  # the device IDs that the kubelet can give to pods


class PodResourcesView(Struct, frozen=True):
    """What the kubelet's pod-resources API says about GPUs."""

    grants: tuple[Grant, ...]
    pods: frozenset[str]  # every pod that it lists, as namespace/name
    kubelet: str  # differs after a restart
    claims: tuple[Grant, ...] = ()  # of the DRA driver's name; `device_id` is the claim's namespace/name


class Pod(Struct, frozen=True):
    uid: str  # as the node knows it: for a static pod, its hash
    name: str  # namespace/name
    phase: str
    static: bool = False
    grace_ends: float | None = None  # set once it is being deleted
    claims: tuple[str, ...] = ()  # namespace/name
    claim_containers: tuple[tuple[str, str], ...] = ()  # each of those claims with a container that asks for it
    init_containers: tuple[str, ...] = ()

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class Process(Struct, frozen=True, kw_only=True):
    """A process in `/proc`, with what ties it to a pod or a hold."""

    pid: int
    command: str = ""
    pod_uid: str | None = None
    marks: frozenset[str] = frozenset()  # see model/workload.py
    sees: frozenset[str] = frozenset()  # GPUs whose node is in its /dev; looked up only if its pod has ended
    slice: str | None = None  # the id of the hold in whose systemd slice it is
    bystander: bool = False  # It can use a GPU only by starting another process, as a shell at its prompt does.
    outside: bool = False  # It is outside our PID namespace, so its PID is the outer host's.

    @property
    def is_mps(self) -> bool:
        return self.command.startswith("nvidia-cuda-mps")

    @property
    def name(self) -> str:
        return f"{'host ' if self.outside else ''}process {self.pid} ({self.command})"


class ProcessQuery(Struct, frozen=True):
    """Which processes to read, beside those of holds, and how much of an earlier reading may be reused."""

    pids: frozenset[int] = frozenset()
    pods: bool = False  # those of pods
    without_marks: bool = False  # whether the result is still of use if the marks cannot be read
    newest: int = 0  # how many of the latest processes are read again
    afresh: bool = False  # whether every process is read again
    active: frozenset[str] | None = None  # the UIDs of the pods that have not ended, if they are known

    def has_ended(self, pod_uid: str) -> bool:
        return self.active is not None and pod_uid not in self.active


class UsageSnapshot(Struct, frozen=True, kw_only=True):
    """One new reading of the costly sources, taken only while a GPU is about to change owner."""

    began: float  # monotonic, like `ended`
    ended: float
    pod_resources: PodResourcesView | Unknown
    allocatable: dict[str, int] | Unknown  # from the Node's status, by resource
    foreign_plugins: tuple[str, ...] = ()  # live sockets of GPU plugins that have no offer file
    next_list_in: float | None = None  # seconds; set where a slow API server was spared the list of the pods
    # The API server is asked for these only while a unit leaves DRA.
    published: frozenset[str] | Unknown = frozenset()  # the devices in this node's ResourceSlices
    claims: tuple[Claim, ...] | Unknown = ()  # those allocated on this node

    @property
    def kubelet(self) -> str:
        """A value that changes when the kubelet restarts."""
        return "" if isinstance(self.pod_resources, Unknown) else self.pod_resources.kubelet


Processes = tuple[Process, ...] | Unknown
Pods = dict[str, Pod] | Unknown
GpuProcesses = dict[str, tuple[GpuProcess, ...] | Unknown]  # by GPU; no entry where NVML cannot list processes
