"""The agent's status: `status.json`, which is also the output of `gpuplug status -o json`."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.enums import StrEnum
from deviceplugin.model.inventory import GpuProcess, MigInstance
from deviceplugin.model.owners import Owner

MPS_RUNNING = "MpsRunning"
EXCLUDED = "excluded"
SHARED_HOLDS = "holds.shared"  # the capability of an agent that knows requesters, expiry, counts, cordons and the queue
MAINTENANCE_HOLDS = "holds.maintenance"  # that of an agent that knows a hold's action
RESETS = "holds.reset"  # that of an agent that can reset a GPU itself


class Blocker(Record, frozen=True):
    """One reason why a move waits."""

    reason: str
    message: str
    until: float | None = None  # the end of a grace period, in Unix time
    pids: tuple[int, ...] = ()  # the processes whose end the agent polls for


class ProblemKind(StrEnum):
    """The problems that a reader of the status tells apart. The kind of an alarm is its `EventType`."""

    API_DENIED = "ApiDenied"
    DRA_UNAVAILABLE = "DraUnavailable"
    EVENTS_UNDELIVERED = "EventsUndelivered"
    MEMORY_UNCHECKED = "MemoryUnchecked"
    SLICE_NOT_REMOVED = "SliceNotRemoved"
    SPEC_WITHDRAWN = "SpecWithdrawn"


class Problem(Record, frozen=True):
    """Something that is wrong with the agent or its node."""

    message: str
    kind: str | None = None  # plain text, so that a later release's status still opens
    atoms: tuple[str, ...] = ()  # those of an alarm

    @classmethod
    def of_request(cls, message: str, http_status: int | None) -> "Problem":
        return cls(message, ProblemKind.API_DENIED if http_status in (401, 403) else None)


class PodStatus(Record, frozen=True):
    name: str
    atoms: tuple[str, ...]
    static: bool = False


class InstanceStatus(Record, frozen=True):
    atom: str
    uuid: str
    index: str
    profile: str
    fault: str | None = None
    processes: tuple[int, ...] | None = None  # those of its GPU that may be on this instance

    @classmethod
    def of(
        cls, gpu_id: str, instance: MigInstance, faults: dict[str, str], on_gpu: tuple[GpuProcess, ...] | None = None
    ) -> "InstanceStatus":
        own = Atom(gpu_id, instance.gi, instance.ci)
        fault = next((why for where, why in faults.items() if atom(where).overlaps(own)), None)
        pids = {process.pid for process in on_gpu or () if Atom(gpu_id, process.gi, process.ci).overlaps(own)}
        processes = None if on_gpu is None else tuple(sorted(pids))
        return cls(str(own), instance.uuid, instance.index, instance.profile, fault, processes)


class GpuStatus(Record, frozen=True, kw_only=True):
    id: str
    index: str
    name: str | None
    fault: str | None
    owners: dict[str, str]  # by unit
    holds: tuple[str, ...]
    pods: tuple[PodStatus, ...] | None  # None if unknown
    processes: tuple[int, ...] | None
    instances: tuple[InstanceStatus, ...] = ()
    old_shape: str | None = None  # why the config does not apply to it yet
    graphics_only: tuple[int, ...] = ()  # those of `processes` that have no compute context, such as Xorg
    missing: bool = False  # listed only because it was here before
    excluded: bool = False
    not_offered: str | None = None  # why the kubelet plugin that owns it lists no device of it
    late_processes: tuple[Blocker, ...] = ()  # of holds that have left it, or why that is unknown
    memory_bytes: int | None = None
    health_unknown: bool = False  # Only a kubelet plugin listens for Xids, and no ready one reports on this GPU.
    resets_with: tuple[str, ...] = ()  # the NVLink peers without which it cannot be reset

    def shown_owner(self, unit: str) -> str:
        """An excluded GPU stays a kubelet plugin's in the ledger, but no new pod gets it."""
        owner = self.owners.get(unit) or self.owners.get(self.id, Owner.NOBODY)
        return EXCLUDED if self.excluded and owner != Owner.HOLD else owner


class AssignmentStatus(Record, frozen=True, kw_only=True):
    id: str
    binding: str
    generation: str
    source: str
    atoms: tuple[str, ...]
    state: Literal["waiting", "bound", "refused"]
    reason: str | None = None
    message: str | None = None
    waiting_for: tuple[Blocker, ...] = ()
    env_file: str | None = None
    cgroup_parent: str | None = None
    if_busy: str = "evict"
    count: int = 0
    queue: bool = False
    cordon: bool = False
    queue_position: int | None = None  # from 1, while it waits behind other holds
    requested_by: str = ""
    request_reason: str = ""
    requested_at: float | None = None  # as the request says, or else when the agent admitted it
    bound_at: float | None = None
    expires_after: int | None = None
    expires_at: float | None = None
    action: str = ""


class EndedStatus(Record, frozen=True, kw_only=True):
    """A hold that has expired, was released on the node or has done its action, and that its source still asks for."""

    id: str
    generation: str
    source: str
    time: float
    reason: Literal["expired", "released", "succeeded", "failed"]


class ReleaseStatus(Record, frozen=True, rename={"source": "from", "waiting_for": "waitingFor"}):
    atoms: tuple[str, ...]
    source: str
    to: str
    since: float
    waiting_for: tuple[Blocker, ...]
    allocation: str | None = None


class FabricStatus(Record, frozen=True):
    id: str
    pool: str
    device: str
    state: str
    waiting_for: str = ""


class MigStatus(Record, frozen=True):
    """How far the node is with the MIG config that its label names."""

    config: str
    state: str
    message: str = ""  # what it waits for, or why it has failed


class Status(Record, frozen=True, kw_only=True):
    version: Literal[1]
    gpus: tuple[GpuStatus, ...] = ()
    assignments: tuple[AssignmentStatus, ...] = ()
    releases: tuple[ReleaseStatus, ...] = ()
    problems: tuple[str, ...] = ()
    problem_details: tuple[Problem, ...] = ()  # the same problems, with their kinds
    capabilities: tuple[str, ...] = ()
    slice_manager: str | None = None
    fabric: tuple[FabricStatus, ...] = ()
    stale: bool = False  # The last reconcile failed, so the lists are older, or empty after a restart.
    blind_spots: tuple[str, ...] = ()  # what the agent cannot see from where it runs, each with its remedy
    node: str = ""  # empty without Kubernetes
    late_holds: tuple[str, ...] = ()  # the holds that have left, but of which a process runs
    evicts: bool = True  # false under --no-eviction
    ended: tuple[EndedStatus, ...] = ()
    driver_version: str | None = None
    mig: MigStatus | None = None

    def with_problems(self, problems: Sequence[Problem]) -> "Status":
        return replace(self, problems=tuple(p.message for p in problems), problem_details=tuple(problems))

    def detailed_problems(self) -> tuple[Problem, ...]:
        """An agent of an earlier release gives only the messages, so its problems have no kind."""
        return self.problem_details or tuple(map(Problem, self.problems))
