"""What the agent has decided, as it is stored."""

from typing import Literal

from msgspec import field

from deviceplugin.model.assignments import Assignment, Record, id_problem
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.limits import Limits, slice_name
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner, Owners
from deviceplugin.model.workload import bind_mark, is_bind, name_marks, root_mark


class Event(Record, frozen=True, omit_defaults=True, kw_only=True):
    version: Literal[1]
    sequence: int
    time: float
    type: str
    message: str
    allocation: str | None = None
    reservation: str | None = None
    generation: str | None = None
    atoms: tuple[str, ...] = ()
    reason: str | None = None
    cgroup_parent: str | None = None
    # Added when a bind or a release is journaled.
    node: str | None = None
    boot_id: str | None = None
    purpose: str | None = None
    previous_signed: int | None = None
    signature: str | None = None


class OwnerRecord(Record, frozen=True):
    """A GPU, or a GPU instance whose owner differs from its GPU's."""

    owner: Owner
    leaving_since: int | None = None  # the ledger number that withdrew it from its front end
    pci: str | None = None  # to recognise the GPU when the driver no longer shows it
    forced: bool = False  # taken by force, so pods may still be on it
    taken_from: Owner = Owner.KUBERNETES  # the front end of those pods

    @property
    def offered(self) -> bool:
        return self.owner in KUBELET_PLUGINS and self.leaving_since is None


class Allocation(Record, frozen=True):
    """An assignment that passed its checks. It has files from `binding` on."""

    assignment: Assignment
    atoms: tuple[str, ...]
    visible: tuple[str, ...]  # the names by which CUDA knows the atoms
    state: Literal["waiting", "binding", "bound"] = "waiting"
    binds: tuple[str, ...] = ()  # the ID of this bind, after those whose workload it took over

    def __post_init__(self) -> None:
        if problem := id_problem(self.assignment.id):
            raise ValueError(problem)
        for text in self.atoms:
            atom(text)
        if not all(map(is_bind, self.binds)):
            raise ValueError("a bind's ID is malformed")

    @property
    def id(self) -> str:
        return self.assignment.id

    @property
    def is_hold(self) -> bool:
        return self.assignment.binding == Owner.HOLD

    @property
    def limits(self) -> Limits | None:
        """Only a hold has a slice: the kubelet limits pods."""
        return self.assignment.limits if self.is_hold else None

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
        for text in self.atoms:
            atom(text)


class TerminatingAllocation(Record, frozen=True):
    """An allocation that is no longer wanted, and whose atoms are still claimed."""

    allocation: Allocation
    files_removed: bool = False
    delayed: bool = False  # a binding to a front end, which its atoms leave


class Refusal(Record, frozen=True):
    assignment: Assignment
    reason: str
    message: str


class Ledger(Record, frozen=True, kw_only=True):
    version: Literal[1]
    epoch: str  # differs when a lost ledger is rebuilt, so that old acknowledgements do not count
    sequence: int
    units: dict[str, OwnerRecord]
    allocations: dict[str, Allocation] = {}
    terminating: tuple[TerminatingAllocation, ...] = field(default=(), name="departures")
    refusals: dict[str, Refusal] = {}
    unassigned: str | None = None  # as last read from the main file; empty if that does not say
    alarms: dict[str, Event] = {}  # conditions that are raised now
    events: tuple[Event, ...] = ()  # carried here until the journal has them
    last_event: int = 0
    fabric: dict[str, AttachRequest] = {}  # by UUID, the GPUs that the fabric has attached or is about to
    released: tuple[Released, ...] = ()  # the latest, oldest first

    def __post_init__(self) -> None:
        for text in self.units:
            atom(text)

    def view(self, kubelet_plugin: Owner) -> Owners:
        owned = frozenset(atom(name) for name, unit in self.units.items() if unit.owner == kubelet_plugin)
        offered = owned & {atom(name) for name, unit in self.units.items() if unit.offered}
        elsewhere = frozenset(map(atom, self.units)) - owned
        return Owners(offered, owned - offered, elsewhere, False, frozenset(self.fabric.items()), self.unplugging)

    @property
    def holds_in_use(self) -> list[Allocation]:
        """Those that have files, and those that are leaving."""
        holds = [*self.allocations.values(), *(departure.allocation for departure in self.terminating)]
        return [hold for hold in holds if hold.is_hold and hold.state != "waiting"]

    @property
    def unplugging(self) -> frozenset[tuple[str, str | None]]:
        """The fabric GPUs that have made their move to nobody, with their PCI address."""
        going = {uuid: self.units.get(uuid) for uuid, wish in self.fabric.items() if wish.state == "release"}
        return frozenset((uuid, u.pci) for uuid, u in going.items() if u and u.owner == Owner.NOBODY and not u.forced)


class Holder(Record, frozen=True):
    uid: str
    name: str | None = None  # namespace/name
    devices: tuple[str, ...] = ()  # the kubelet's IDs, or a claim's atoms, by which it holds the unit


class Release(Record, frozen=True, rename={"source": "from", "if_busy": "ifBusy"}, kw_only=True):
    """A move that has begun and not ended."""

    atoms: tuple[str, ...]
    generation: str
    time: float
    source: str
    to: str
    holders: tuple[Holder, ...] = ()
    if_busy: str = "evict"
    allocation: Allocation | None = None  # the hold that is leaving
    # The rest is read only to rebuild a lost ledger.
    reported: bool = False  # that hold's files are gone, and the journal says so
    bindings: tuple[Allocation, ...] = ()  # removed bindings to the front end, which are reported when this ends

    def __post_init__(self) -> None:
        if not [atom(text) for text in self.atoms]:
            raise ValueError("a release names no atom")


class Releases(Record, frozen=True):
    version: Literal[1]
    releases: tuple[Release, ...]


class OfferedDevice(Record, frozen=True):
    id: str
    atom: str
    fault: str | None = None


class Offer(Record, frozen=True, kw_only=True):
    """What one front end serves now."""

    version: Literal[1]
    instance: str
    epoch: str | None = None
    sequence: int = 0  # of the ledger that it has applied
    resources: dict[str, tuple[OfferedDevice, ...]] = {}
    reshape: tuple[str, ...] = ()  # GPUs that it wants emptied, to offer them in another shape
    kubelet_plugin: Owner = field(default=Owner.KUBERNETES, name="frontEnd")
    places: dict[str, str] = {}  # the atom of each DRA device, by pool/name, also of those that it withholds
