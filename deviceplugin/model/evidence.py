"""What the sources say about who uses a GPU. Each can be Unknown, and unknown never means free."""

from msgspec import Struct

from deviceplugin.model.claims import Claim
from deviceplugin.model.inventory import GpuProcess

# The PID of a context whose process is outside our PID namespace. The kernel shows such a process as 0, too.
HIDDEN = 0


class Unknown(Struct, frozen=True):
    why: str


class Grant(Struct, frozen=True):
    """The kubelet gave a device to a pod."""

    pod: str  # its UID in the checkpoint; its namespace/name in pod-resources
    device_id: str


class CheckpointView(Struct, frozen=True):
    grants: tuple[Grant, ...]
    registered: frozenset[str]


class PodResourcesView(Struct, frozen=True):
    grants: tuple[Grant, ...]
    pods: frozenset[str]
    kubelet: str  # differs after a restart
    claims: tuple[Grant, ...] = ()  # of the DRA driver's name; `device_id` is the claim's namespace/name


class Pod(Struct, frozen=True):
    uid: str  # as the node knows it: for a static pod, its hash
    name: str  # namespace/name
    phase: str
    static: bool = False
    grace_ends: float | None = None  # set once it is being deleted
    claims: tuple[str, ...] = ()  # namespace/name

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class Process(Struct, frozen=True, kw_only=True):
    pid: int
    command: str = ""
    pod_uid: str | None = None
    marks: frozenset[str] = frozenset()  # see model/workload.py
    sees: frozenset[str] = frozenset()  # GPUs whose node is in its /dev; looked up only if its pod has ended
    slice: str | None = None  # the hold in whose slice it is
    bystander: bool = False  # it can use a GPU only by starting another process
    outside: bool = False  # of our PID namespace, so its PID is the outer host's

    @property
    def is_mps(self) -> bool:
        return self.command.startswith("nvidia-cuda-mps")

    @property
    def name(self) -> str:
        return f"{'host ' if self.outside else ''}process {self.pid} ({self.command})"


class ProcessQuery(Struct, frozen=True):
    """Which processes are asked for, beside those of holds."""

    pids: frozenset[int] = frozenset()
    pods: bool = False  # those of pods
    without_marks: bool = False  # whether an answer is still of use if the marks cannot be read
    newest: int = 0  # how many of the latest processes are read afresh
    afresh: bool = False  # nothing may come from an earlier reading
    active: frozenset[str] | None = None  # the UIDs of the pods that have not ended, if they are known

    def has_ended(self, pod_uid: str) -> bool:
        return self.active is not None and pod_uid not in self.active


class UsageSnapshot(Struct, frozen=True, kw_only=True):
    """One fresh look at the costly sources, taken only while a GPU is about to change hands."""

    began: float
    ended: float
    pod_resources: PodResourcesView | Unknown
    allocatable: dict[str, int] | Unknown
    foreign_plugins: tuple[str, ...] = ()  # live sockets of GPU plugins that have no offer file
    # Asked of the API server only while something leaves DRA.
    published: frozenset[str] | Unknown = frozenset()  # the devices in this node's slices
    claims: tuple[Claim, ...] | Unknown = ()  # those allocated on this node


Processes = tuple[Process, ...] | Unknown
Pods = dict[str, Pod] | Unknown
GpuProcesses = dict[str, tuple[GpuProcess, ...] | Unknown]  # by GPU; no entry where NVML cannot list processes
