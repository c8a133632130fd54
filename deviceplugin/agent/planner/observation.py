"""The input and the output of a pass."""

import math

from msgspec import Struct

from deviceplugin.model.assignments import DesiredState
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.claims import PreparedClaim
from deviceplugin.model.evidence import CheckpointView, GpuProcesses, Pod, Pods, Processes, Unknown, UsageSnapshot
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Allocation, Event, Ledger, Offer, Release
from deviceplugin.model.limits import HostMemory
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import Blocker


class Capabilities(Struct, frozen=True, kw_only=True):
    kubernetes: bool = True
    unprivileged: str | None = None  # what the agent may not do
    no_specs: str | None = None  # why no hold can have a spec
    own_pod: str | None = None
    stuck_after: float = 300
    no_slices: str | None = None  # why no hold can have limits
    memory_reserve: int = 0
    unassigned: str = Owner.KUBERNETES  # unless the main file says
    node: str = ""


class Timers(Struct, frozen=True, kw_only=True):
    """Kept between passes, in memory only: losing them only makes a move wait again."""

    clean: dict[str, tuple[float, str]] = {}  # since when a move has looked free, and under which kubelet
    acknowledged: dict[str, float] = {}
    evicted: dict[str, float] = {}  # the last attempt, by pod UID
    forcing: dict[str, float] = {}  # since when force has waited for the plugin
    blocked: dict[str, float] = {}  # since when a hold has waited for a host process
    intruded: dict[str, float] = {}  # since when a host process has been on a unit that pods have
    afresh_from: float = math.inf  # from when a round can confirm that a hold has left, and must read every process


class Observation(Struct, frozen=True, kw_only=True):
    now: float  # Unix time, for records
    clock: float  # monotonic, for waits
    fresh_epoch: str
    capabilities: Capabilities
    inventory: Inventory | None
    vfio: frozenset[str]  # PCI addresses
    wanted: DesiredState
    ledger: Ledger | None
    releases: tuple[Release, ...] | Unknown
    marker: bool
    journaled: int
    described: dict[str, Allocation]  # what the hold specs on disk say
    files_present: frozenset[str]
    files_current: frozenset[str]
    offers: tuple[Offer, ...] | Unknown
    checkpoint: CheckpointView | Unknown
    pods: Pods  # fresh where there is a round
    contexts: GpuProcesses
    usage: UsageSnapshot | None
    processes: Processes = ()  # those of holds and those with a context; in a round, also those of pods
    timers: Timers = Timers()
    eviction_errors: dict[str, str] = {}  # by pod UID
    mps: frozenset[str] | Unknown = frozenset()  # GPUs that may have a daemon or its compute mode
    slices: frozenset[str] = frozenset()  # by allocation id
    memory: HostMemory | Unknown = Unknown("it was not read")
    journal_full: bool = False
    reports: tuple[PluginReport, ...] = ()
    prepared: tuple[PreparedClaim, ...] | Unknown = ()  # read after the round's claims
    wishes: dict[str, AttachRequest] | Unknown = Unknown("the agent runs without --fabric")
    bound: frozenset[str] = frozenset()  # the PCI addresses of the ledger that have a kernel driver
    forced: frozenset[str] = frozenset()  # the holds for which `release --force` is running

    def answers(self, gpu_id: str) -> bool:
        gpu = self.inventory.gpu(gpu_id) if self.inventory else None
        return gpu is not None and gpu.answers


class SetReleasesAside(Struct, frozen=True):
    pass


class RemoveMarker(Struct, frozen=True):
    pass


class SaveReleases(Struct, frozen=True):
    releases: tuple[Release, ...]


class SaveLedger(Struct, frozen=True):
    ledger: Ledger


class Journal(Struct, frozen=True):
    events: tuple[Event, ...]


class RemoveFiles(Struct, frozen=True):
    allocation_id: str


class RemoveSlice(Struct, frozen=True):
    """Does nothing while a process is in it."""

    allocation_id: str


class WriteFiles(Struct, frozen=True):
    """The slice, if it has one, then the spec, then the env file."""

    allocation: Allocation


class Evict(Struct, frozen=True):
    pod: Pod


# If one of these fails, nothing after it may happen.
Step = SetReleasesAside | RemoveMarker | SaveReleases | SaveLedger
# These fail alone.
Errand = Journal | RemoveFiles | RemoveSlice | WriteFiles | Evict


class Plan(Struct, frozen=True, kw_only=True):
    steps: tuple[Step, ...] = ()
    errands: tuple[Errand, ...] = ()
    ledger: Ledger | None = None  # once the steps are done
    pending: tuple[tuple[Release, tuple[Blocker, ...]], ...] = ()
    waiting: dict[str, tuple[Blocker, ...]] = {}  # by allocation
    timers: Timers = Timers()
    again_in: float | None = None


def needs_usage(ledger: Ledger | None, marker: bool) -> bool:
    if ledger is None:
        return False
    return marker or bool(ledger.terminating) or any(unit.leaving_since for unit in ledger.units.values())
