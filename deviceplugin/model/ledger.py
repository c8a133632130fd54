"""The stored formats of ownership: the ledger, the releases and the offers. See docs/dev/ownership.md."""

from collections.abc import Iterable
from typing import Literal

from msgspec import field

from deviceplugin.model.assignments import Assignment, Record, id_problem
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.enums import StrEnum
from deviceplugin.model.limits import Limits, slice_name
from deviceplugin.model.maintenance import MigRecord, RepairRecord
from deviceplugin.model.owners import BINDINGS, KUBELET_PLUGINS, Owner, Owners
from deviceplugin.model.workload import bind_mark, is_bind, name_marks, root_mark


def _check_atoms(texts: Iterable[str]) -> None:
    """A stored file with a malformed atom must fail when it is decoded, and not later in the planner."""
    for text in texts:
        atom(text)


class EventType(StrEnum):
    """The types that this release emits. `Event.type` is plain text, so that a later release's events still open."""

    ALLOCATION_BOUND = "AllocationBound"
    ALLOCATION_RELEASED = "AllocationReleased"
    ALLOCATION_FAILED = "AllocationFailed"
    KUBERNETES_RELEASED = "KubernetesReleased"
    RELEASE_FORCED = "ReleaseForced"
    HOLD_QUEUED = "HoldQueued"
    HOLD_EXPIRING = "HoldExpiring"
    HOLD_EXPIRED = "HoldExpired"
    HOLD_CHANGED = "HoldChanged"
    HOLD_ENDED = "HoldEnded"
    REPAIR_STARTED = "RepairStarted"
    RESET_STARTED = "ResetStarted"
    RESET_SUCCEEDED = "ResetSucceeded"
    RESET_FAILED = "ResetFailed"
    MIG_LAYOUT_CHANGED = "MigLayoutChanged"
    MIG_CONFIG_APPLIED = "MigConfigApplied"
    # The rest are alarms, which stay in the ledger and in `status` for as long as their cause lasts.
    ASSIGNMENTS_UNREADABLE = "AssignmentsUnreadable"
    KUBERNETES_RELEASES_UNREADABLE = "KubernetesReleasesUnreadable"
    KUBERNETES_RELEASE_STUCK = "KubernetesReleaseStuck"
    HOLD_RELEASE_STUCK = "HoldReleaseStuck"
    HOLD_BLOCKED = "HoldBlocked"
    HOST_PROCESS_ON_GPU = "HostProcessOnGpu"
    REPAIR_BLOCKED = "RepairBlocked"
    REPAIR_STOPPED = "RepairStopped"
    MIG_CONFIG_FAILED = "MigConfigFailed"
    REBOOT_REQUIRED = "RebootRequired"


class Event(Record, frozen=True, omit_defaults=True, kw_only=True):
    """One entry of the journal."""

    version: Literal[1]
    sequence: int
    time: float
    type: str  # an `EventType`, unless a later release wrote it
    message: str
    allocation: str | None = None
    reservation: str | None = None
    generation: str | None = None
    atoms: tuple[str, ...] = ()
    reason: str | None = None
    cgroup_parent: str | None = None
    source: str | None = None  # the allocation's file or GPUHold
    requested_by: str | None = None
    request_reason: str | None = None
    user: str | None = None  # who changed or ended the hold
    # These are added when a bind or a release is journaled.
    node: str | None = None
    boot_id: str | None = None
    purpose: str | None = None
    previous_signed: int | None = None
    signature: str | None = None


class OwnerRecord(Record, frozen=True):
    """The ledger's entry for one unit."""

    owner: Owner
    leaving_since: int | None = None  # the sequence number of the ledger that withdrew it from its kubelet plugin
    pci: str | None = None  # to recognise the GPU when the driver no longer shows it
    forced: bool = False  # taken by force, so pods may still be on it
    taken_from: Owner = Owner.KUBERNETES  # the kubelet plugin that had it last, while none has it

    @property
    def offered(self) -> bool:
        return self.owner in KUBELET_PLUGINS and self.leaving_since is None


class Allocation(Record, frozen=True):
    """An assignment that the agent has admitted."""

    assignment: Assignment
    atoms: tuple[str, ...]
    visible: tuple[str, ...]  # the names by which CUDA knows the atoms
    state: Literal["waiting", "binding", "bound"] = "waiting"
    binds: tuple[str, ...] = ()  # the ID of this bind, after those whose workload it took over
    since: float | None = None  # when the agent first saw the request; an earlier release recorded neither time
    bound_at: float | None = None

    def __post_init__(self) -> None:
        if problem := id_problem(self.assignment.id):
            raise ValueError(problem)
        if self.assignment.binding not in BINDINGS:
            raise ValueError(f"binding is {self.assignment.binding!r:.80}; allowed: {', '.join(BINDINGS)}")
        _check_atoms(self.atoms)
        if not all(map(is_bind, self.binds)):
            raise ValueError("a bind's ID is malformed")

    @property
    def id(self) -> str:
        return self.assignment.id

    @property
    def binding(self) -> Owner:
        return Owner(self.assignment.binding)

    @property
    def has_files(self) -> bool:
        """Whether its spec and its env file exist or are to be written."""
        return self.state != "waiting"

    @property
    def is_hold(self) -> bool:
        return self.assignment.binding == Owner.HOLD

    @property
    def limits(self) -> Limits | None:
        """Only a hold has limits, because the kubelet limits pods."""
        return self.assignment.limits if self.is_hold else None

    @property
    def expires_at(self) -> float | None:
        length = self.assignment.expires_after
        return None if self.bound_at is None or length is None else self.bound_at + length

    @property
    def slice(self) -> str | None:
        return slice_name(self.id) if self.limits else None

    @property
    def parsed(self) -> tuple[Atom, ...]:
        return tuple(map(atom, self.atoms))

    @property
    def marks(self) -> frozenset[str]:
        """Any one of them makes a process part of this hold's workload."""
        return name_marks(self.id, self.visible) | {root_mark(self.id), *map(bind_mark, self.binds)}


class Released(Record, frozen=True):
    """A hold that has left. A process that was given its marks can still start late."""

    id: str
    atoms: tuple[str, ...]
    marks: tuple[str, ...]
    time: float

    def __post_init__(self) -> None:
        _check_atoms(self.atoms)

    @property
    def parsed(self) -> tuple[Atom, ...]:
        return tuple(map(atom, self.atoms))


class TerminatingAllocation(Record, frozen=True):
    """An allocation that is no longer wanted, and that has not given up its atoms yet."""

    allocation: Allocation
    files_removed: bool = False
    delayed: bool = False  # It is a binding to a kubelet plugin, and its atoms began to leave that plugin.


def holds_in_use(allocations: Iterable[Allocation], terminating: Iterable[TerminatingAllocation]) -> list[Allocation]:
    """The holds that may have a workload: those that have files, and those that are terminating."""
    in_use = [allocation for allocation in allocations if allocation.has_files] + [t.allocation for t in terminating]
    return [allocation for allocation in in_use if allocation.is_hold]


class Refusal(Record, frozen=True):
    """Why an assignment was not admitted. It is stored so that it is reported only once."""

    assignment: Assignment
    reason: str
    message: str


class Queued(Record, frozen=True):
    """A hold that waits behind others. It has passed the checks of its text, and has no atoms yet."""

    assignment: Assignment
    since: float

    def __post_init__(self) -> None:
        if problem := id_problem(self.assignment.id):
            raise ValueError(problem)
        _check_atoms(self.assignment.devices)


def requests_of(allocations: Iterable[Allocation], queue: Iterable[Queued]) -> dict[str, Assignment]:
    """The assignments that are admitted or queued, by id."""
    assignments = [allocation.assignment for allocation in allocations] + [entry.assignment for entry in queue]
    return {assignment.id: assignment for assignment in assignments}


class Ended(Record, frozen=True):
    """A hold that has ended although its source may still ask for it. It has no `env`."""

    assignment: Assignment
    time: float
    reason: Literal["expired", "released", "succeeded", "failed"]  # The last two are the outcomes of an action.
    message: str = ""


class Ledger(Record, frozen=True, kw_only=True):
    """`owners.json`: who owns each unit, and all else that has to change in the same write."""

    version: Literal[1]
    epoch: str  # differs when a lost ledger is rebuilt, so that old acknowledgements do not count
    sequence: int  # grows by one with each write
    units: dict[str, OwnerRecord]
    allocations: dict[str, Allocation] = {}
    terminating: tuple[TerminatingAllocation, ...] = field(default=(), name="departures")
    refusals: dict[str, Refusal] = {}
    unassigned: str | None = None  # as last read from the main file; empty if that names no owner
    alarms: dict[str, Event] = {}  # those that are raised now, by a key that names their cause
    events: tuple[Event, ...] = ()  # carried here until the journal has them
    last_event: int = 0
    fabric: dict[str, AttachRequest] = {}  # by UUID, the GPUs that the fabric has attached or is about to
    released: tuple[Released, ...] = ()  # the latest, oldest first
    queue: tuple[Queued, ...] = ()  # in order
    ended: dict[str, Ended] = {}
    id_clashes: dict[str, str] = {}  # `refusals` goes by id, so a GPUHold whose id is taken is here, by its digest
    warned: dict[str, float] = {}  # by hold, the expiry of which the journal has warned
    mig: MigRecord | None = None
    repairs: dict[str, RepairRecord] = {}  # by GPU

    def __post_init__(self) -> None:
        _check_atoms(self.units)

    @property
    def requests(self) -> dict[str, Assignment]:
        return requests_of(self.allocations.values(), self.queue)

    @property
    def refused(self) -> dict[str, Assignment]:
        return {key: refusal.assignment for key, refusal in self.refusals.items()}

    def view(self, kubelet_plugin: Owner) -> Owners:
        owned = frozenset(atom(name) for name, entry in self.units.items() if entry.owner == kubelet_plugin)
        offered = owned & {atom(name) for name, entry in self.units.items() if entry.offered}
        elsewhere = frozenset(map(atom, self.units)) - owned
        requests = (*self.requests.values(), *(old.allocation.assignment for old in self.terminating))
        return Owners(
            offered,
            owned - offered,
            elsewhere,
            fabric=frozenset(self.fabric.items()),
            unplugging=self.unplugging,
            partitioned=frozenset(self.mig.placements if self.mig else ()),
            repartitioning=frozenset(self.mig.changing if self.mig else ()),
            in_maintenance=any(request.action for request in requests),
        )

    @property
    def holds_in_use(self) -> list[Allocation]:
        return holds_in_use(self.allocations.values(), self.terminating)

    @property
    def unplugging(self) -> frozenset[tuple[str, str | None]]:
        """The fabric GPUs that have made their move to nobody, with their PCI address."""
        going = {uuid: self.units.get(uuid) for uuid, request in self.fabric.items() if request.state == "release"}
        return frozenset((uuid, u.pci) for uuid, u in going.items() if u and u.owner == Owner.NOBODY and not u.forced)


class Holder(Record, frozen=True):
    """A pod that was given a unit."""

    uid: str
    name: str | None = None  # namespace/name
    devices: tuple[str, ...] = ()  # the kubelet's IDs, or a claim's atoms, by which it holds the unit


class Release(Record, frozen=True, rename={"source": "from", "if_busy": "ifBusy"}, kw_only=True):
    """The record of a move that has begun and not ended."""

    atoms: tuple[str, ...]
    generation: str
    time: float
    source: Owner
    to: Owner
    holders: tuple[Holder, ...] = ()  # every one that was seen since the move began
    if_busy: str = "evict"
    allocation: Allocation | None = None  # the hold that is terminating
    # The rest is read only to rebuild a lost ledger.
    reported: bool = False  # That hold's files are gone, and the journal says so.
    bindings: tuple[Allocation, ...] = ()  # removed bindings to the kubelet plugin, reported when the move ends

    def __post_init__(self) -> None:
        _check_atoms(self.atoms)
        if not self.atoms:
            raise ValueError("a release names no atom")


class Releases(Record, frozen=True):
    """`releasing.json`."""

    version: Literal[1]
    releases: tuple[Release, ...]


class OfferedDevice(Record, frozen=True):
    id: str
    atom: str
    fault: str | None = None


class Offer(Record, frozen=True, kw_only=True):
    """What one kubelet plugin offers now. This is how it acknowledges a ledger."""

    version: Literal[1]
    instance: str
    epoch: str | None = None
    sequence: int = 0  # of the ledger that it has applied
    resources: dict[str, tuple[OfferedDevice, ...]] = {}
    reshape: tuple[str, ...] = ()  # GPUs that it wants emptied, to offer them in another shape
    kubelet_plugin: Owner = field(default=Owner.KUBERNETES, name="frontEnd")
    places: dict[str, str] = {}  # the atom of each DRA device, by pool/name, also of those that it withholds
    not_ready: str | None = None  # why the DRA driver must not be given more GPUs
