"""The planner's output: a plan, and the small idempotent actions in it. `plan.py` explains their order."""

import math

from msgspec import Struct

from deviceplugin.agent.planner.observation import Timers
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.evidence import Pod
from deviceplugin.model.ledger import Allocation, Event, Ledger, Release
from deviceplugin.model.maintenance import Job
from deviceplugin.model.status import Blocker


class EnterSafeMode(Struct, frozen=True):
    """Writes `releasing.unreadable`, and then sets the unreadable `releasing.json` aside."""


class LeaveSafeMode(Struct, frozen=True):
    """Removes `releasing.unreadable`."""


class SaveReleases(Struct, frozen=True):
    releases: tuple[Release, ...]


class SaveLedger(Struct, frozen=True):
    ledger: Ledger


class AppendToJournal(Struct, frozen=True):
    events: tuple[Event, ...]


class RemoveFiles(Struct, frozen=True):
    allocation_id: str


class RemoveSlice(Struct, frozen=True):
    """Stops a hold's systemd slice, unless a process is in it."""

    allocation_id: str


class WriteFiles(Struct, frozen=True):
    """Makes the allocation's systemd slice, if it has limits, and then writes its spec and its env file."""

    allocation: Allocation


class Evict(Struct, frozen=True):
    pod: Pod
    cause: Assignment | None = None  # the assignment that wants the GPU, if one does
    atom: str = ""


class StartJob(Struct, frozen=True):
    job: Job


class ForgetJob(Struct, frozen=True):
    """The ledger has the job's outcome."""


# If one of these fails, nothing after it may happen.
OrderedAction = EnterSafeMode | LeaveSafeMode | SaveReleases | SaveLedger
# If one of these fails, the others go on, and a later reconcile plans it again.
BestEffortAction = AppendToJournal | RemoveFiles | RemoveSlice | WriteFiles | Evict | StartJob | ForgetJob
# A move that goes on, with what it waits for.
PendingRelease = tuple[Release, tuple[Blocker, ...]]


class Plan(Struct, frozen=True, kw_only=True):
    """What one reconcile has to do, and the state that results."""

    ordered: tuple[OrderedAction, ...] = ()
    best_effort: tuple[BestEffortAction, ...] = ()
    ledger: Ledger | None = None  # as it is stored once the ordered actions are done
    pending: tuple[PendingRelease, ...] = ()
    waiting: dict[str, tuple[Blocker, ...]] = {}  # what keeps each allocation from binding, by its id
    kept_from_dra: tuple[str, ...] = ()  # the units that wait for a DRA driver which can serve them
    close_nvml: bool = False  # whether every gpuplug process is to keep it closed
    timers: Timers = Timers()
    requeue_after: float = math.inf  # seconds until the next reconcile is due, even if nothing changes
