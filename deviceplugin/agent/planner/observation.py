"""The planner's input: everything that one reconcile has read."""

import math

from msgspec import Struct

from deviceplugin.model.assignments import DesiredState
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.claims import PreparedClaim
from deviceplugin.model.evidence import CheckpointView, GpuProcesses, Pods, Processes, Unknown, UsageSnapshot
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.ledger import Allocation, Event, Ledger, Offer, Release, Released
from deviceplugin.model.limits import HostMemory
from deviceplugin.model.maintenance import JobState
from deviceplugin.model.mig import MigConfigs
from deviceplugin.model.objects import HoldObject
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport


class RepairLimits(Struct, frozen=True, kw_only=True):
    per_day: int  # resets of one GPU
    max_faulty: int  # If more GPUs need a reset at once, none gets one.
    delay: float  # seconds for which a fault has to last, in which every GPU is probed


class Capabilities(Struct, frozen=True, kw_only=True):
    """What the agent can do on this node, and the settings that the planner needs."""

    kubernetes: bool = True
    evicts: bool = True
    missing_privileges: str | None = None  # why the agent can make no hold at all
    specs_error: str | None = None  # why no hold can have a spec
    limits_error: str | None = None  # why no hold can have limits
    own_pod: str | None = None  # namespace/name
    stuck_after: float = 300
    memory_reserve: int = 0
    unassigned: Owner = Owner.KUBERNETES  # applies unless the main assignments file names another owner
    node: str = ""
    resets: bool = True  # False for an agent with a helper, which lacks the root that a job needs.
    mig_if_busy: str = ""  # empty unless the agent makes MIG layouts
    repairs: RepairLimits | None = None


class Timers(Struct, frozen=True, kw_only=True):
    """Monotonic times that one reconcile hands to the next. A timer that a reconcile does not renew starts again.

    They are kept in memory, because losing them only makes a move wait longer.
    """

    free_since: dict[str, tuple[float, str]] = {}  # when each move first looked free, and under which kubelet
    started: dict[str, float] = {}  # when each condition of `Draft.elapsed` became true
    evicted: dict[str, float] = {}  # the last attempt, by pod UID
    reread_from: float = math.inf  # A usage snapshot from then on can end a hold, so it must reread every process.
    to_check: set[str] = set()  # the GPUs for which the next observation looks for what blocks a reset


class Observation(Struct, frozen=True, kw_only=True):
    """All that the planner knows. A source that could not be read is `Unknown`."""

    now: float  # Unix time, for what is stored
    clock: float  # monotonic time, for timers
    random_id: str  # the epoch of a new ledger, and the seed of new binds' IDs
    capabilities: Capabilities
    timers: Timers = Timers()

    # The hardware.
    inventory: Inventory | None
    pci_with_driver: frozenset[str] = frozenset()  # the PCI addresses in the ledger that have a kernel driver
    pci_on_vfio: frozenset[str]  # those whose driver is VFIO
    memory: HostMemory | Unknown = Unknown("it was not read")
    scan_outdated: bool = False  # NVML has been closed since the inventory was read, so the hardware may have changed.
    reset_peers: dict[str, tuple[str, ...]] = {}  # by GPU, the others that its reset has to include
    reset_blockers: dict[str, tuple[str, ...]] = {}  # for each GPU of `timers.to_check`

    # What is wanted.
    desired: DesiredState  # from the files and the objects
    hold_objects: tuple[HoldObject, ...] | Unknown = ()
    attach_requests: dict[str, AttachRequest] | Unknown = Unknown("the agent runs without --fabric")
    forced_releases: frozenset[str] = frozenset()  # the holds for which `release --force` is running
    node_labels: dict[str, str] | Unknown = {}  # those that ask for maintenance
    mig_configs: MigConfigs | Unknown = {}

    # The results of earlier actions. The sets hold allocation ids.
    ledger: Ledger | None
    releases: tuple[Release, ...] | Unknown
    safe_mode: bool
    journaled: int  # the sequence number of the journal's last event
    journal_full: bool = False
    hold_specs: dict[str, Allocation]  # the allocations that the specs on disk describe
    files_present: frozenset[str]
    files_current: frozenset[str]  # Their files and systemd slice match the stored allocation.
    systemd_slices: frozenset[str] = frozenset()
    eviction_errors: dict[str, str] = {}  # by pod UID
    job: JobState | None = None

    # The kubelet plugins, and the evidence of who uses a GPU.
    offers: tuple[Offer, ...] | Unknown
    reports: tuple[PluginReport, ...] = ()
    kubelet_version: str = ""  # empty if unknown
    checkpoint: CheckpointView | Unknown
    pods: Pods  # from the watch, or from a new list while a unit leaves a kubelet plugin
    usage: UsageSnapshot | None
    gpu_processes: GpuProcesses
    processes: Processes = ()  # those of holds and those on a GPU; with a usage snapshot, also those of pods
    prepared: tuple[PreparedClaim, ...] | Unknown = ()  # read after the usage snapshot's claims
    mps: frozenset[str] | Unknown = frozenset()  # the GPUs that may have an MPS daemon or its compute mode

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.inventory.gpus if self.inventory else ()

    @property
    def released(self) -> tuple[Released, ...]:
        return self.ledger.released if self.ledger else ()

    def gpu_responds(self, gpu_id: str) -> bool:
        return any(gpu.id == gpu_id and gpu.responds for gpu in self.gpus)

    def unjournaled(self, ledger: Ledger) -> tuple[Event, ...]:
        return tuple(event for event in ledger.events if event.sequence > self.journaled)


def needs_usage(ledger: Ledger, safe_mode: bool) -> bool:
    """A usage snapshot is costly, so it is taken only while something waits for a unit to be free."""
    return safe_mode or bool(ledger.terminating) or any(entry.leaving_since for entry in ledger.units.values())
