"""Prepares and unprepares claims. Each claim has a record in the checkpoint:

    (nothing) --stored--> started --each change stored, then made; spec written--> completed
        ^--each change undone, then dropped--'  <------------Unprepare----------------'

Prepare works in this order:

1. It stores the record, and only then checks the ledger for the last time. The agent marks a GPU as leaving before it
   reads the checkpoint, so at least one of the two sees the other, and the GPU cannot get a second owner.
2. It stores each change to the hardware before it makes it, with all that undoing it takes.
3. It writes the CDI spec, which is what lets a container have the devices.
4. It marks the record as completed, and only then responds to the kubelet.

Most claims change no hardware, and have only GPUs that are not leaving. Step 1 stores such a record as completed, which
spares the second write to the disk. After a kill its spec is missing at worst, and the kubelet's next call checks the
ledger again before it is answered.

Undoing goes backwards: the spec first, then each change from the last to the first, then the record.

A kill at any point is safe, because the checkpoint always covers at least what was done, and undoing a change that
was never made is harmless. Until its record is dropped, a device goes to no other claim and counts as in use.

All work is done under one lock, and Prepare never releases it while its record is only started. So whoever holds the
lock and finds a started record has found the leftover of a kill or of a failed undo. At each reconcile, `repair.py`
rolls such leftovers back, and keeps the specs and MPS daemons of completed claims true.

The kubelet can ask for Unprepare while a pod still runs: after a forced deletion, or for a claim that pods share. The
call succeeds, but the record stays completed, marked as unprepared, until those pods have ended. A pod
without a process need not have ended: CRI-O runs no pause process, so one that waits to restart a container has none.
"""

import contextlib
import functools
import logging
import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from msgspec.structs import replace

from deviceplugin.dra.hardware import Hardware, same_change
from deviceplugin.dra.metadata import MetadataFiles
from deviceplugin.dra.policy.allocatable import Allocatable
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.metadata import with_metadata
from deviceplugin.dra.policy.preparation import (
    NotYetError,
    has_vanished,
    is_prepared_as_allocated,
    needs_only_a_spec,
    require_permission,
    resolve,
)
from deviceplugin.dra.specs import ClaimSpecs
from deviceplugin.dra.users import PodProcesses, is_used
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.host.view import HostView
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.resources import Claims
from deviceplugin.model.claims import DRIVER, Change, Claim, PreparedClaim
from deviceplugin.model.ledger import Release, Releases
from deviceplugin.model.owners import NOTHING, Owner
from deviceplugin.settings.gates import DEVICE_METADATA, enabled_gates
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.claims import Checkpoint
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_UID = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}")  # it goes into paths
_TIMEOUT_SECONDS = 15  # Prepare waits this long for an obstacle that may pass, such as a GPU that is still moving.
_RETRY_SECONDS = 0.25
_ROLLBACK_RETRY_SECONDS = 30  # each try can hold the lock for seconds


class Preparer:
    """Owns the checkpoint, the claims' specs and their hardware changes. The kubelet's calls come on worker threads."""

    def __init__(self, settings: Settings, nvml: Nvml, scanner: Scanner, claims: Claims, ledger: LedgerClient) -> None:
        self.lock = threading.Condition()
        # Prepare knows every device that our gates allow, whatever the cluster lets us publish.
        self.features = Features(enabled_gates(settings.feature_gates, settings.consumable_shares), counters="together")
        self.hardware = Hardware(settings, nvml, scanner)
        self._node = settings.own_node
        self._paths = Paths(settings)
        self.specs = ClaimSpecs(settings.cdi_dir, MetadataFiles(self._paths.device_metadata))
        self._nvml, self._scanner, self._claims, self._ledger_client = nvml, scanner, claims, ledger
        self.processes = PodProcesses(settings)
        self._failed_rollbacks: dict[str, tuple[float, str]] = {}  # by UID, when and why
        self.checkpoint = Checkpoint(self._paths.claims, HostView(settings).boot_id())
        # NVML can take a minute to answer, and the specs of an earlier boot must not stay for that long.
        if not self.checkpoint.error:
            with contextlib.suppress(OSError):  # `repair` tries again, and reports it
                self.specs.remove_others(self.checkpoint.claims)

    def prepare(self, uid: str, name: str, asked_at: float, is_awaited: Callable[[], bool]) -> PreparedClaim:
        """`asked_at` is when the kubelet's call began, whose deadline all its claims share."""
        if not _UID.fullmatch(uid):
            raise GpuplugError(f"{uid!r:.80} is no UID")
        claim = self._read(uid, name)
        while True:
            with self.lock:
                if not is_awaited():  # its Unprepare may have come already
                    raise GpuplugError("the kubelet has given up the call")
                try:
                    return self._repeat(uid, claim) or self._prepare(claim)
                except GpuplugError as error:
                    if not _is_temporary(error) or time.monotonic() > asked_at + _TIMEOUT_SECONDS:
                        raise
                self.lock.wait(_RETRY_SECONDS)
            self.finish_unprepared()  # such a claim may have the device that this one waits for
            if isinstance(claim, ApiError):
                claim = self._read(uid, name)

    def unprepare(self, uid: str) -> None:
        known = self.checkpoint.claims.get(uid)
        if known and known.completed and known.unprepared:
            return
        claim, shared = self._read_with_sharers(known) if known and known.completed else (None, None)
        with self.lock:
            if record := self.checkpoint.claims.get(uid):
                if why := self._undo_unless_used(record, claim, shared):
                    log.warning("claim %s keeps its devices for now, though it is unprepared: %s", record.name, why)
            elif self.checkpoint.error and _UID.fullmatch(uid):
                self.specs.remove(uid)

    def finish_unprepared(self) -> None:
        """Undoes the claims that were kept for their pods, once those have ended. Call without the lock."""
        for record in self.checkpoint.claims.values():
            # The processes are checked first, so that waiting for a running pod costs the API server nothing.
            if not (record.completed and record.unprepared) or self.processes.in_use(record):
                continue
            claim, shared = self._read_with_sharers(record)
            with self.lock:
                if self.checkpoint.claims.get(record.uid) is record:  # else it has been prepared again meanwhile
                    try:
                        self._undo_unless_used(record, claim, shared)
                    except (GpuplugError, OSError) as error:  # the next reconcile tries again
                        log.warning("cannot undo claim %s: %s", record.name, describe(error))

    def undo(self, record: PreparedClaim) -> None:
        """Call under the lock, for a claim that no pod uses."""
        self._roll_back(record.uid)
        log.info("unprepared claim %s", record.name)

    def roll_back_leftover(self, uid: str) -> None:
        """Call under the lock, for a started record. For a while after a failure, it only repeats the error."""
        tried_at, why = self._failed_rollbacks.get(uid, (0, ""))
        if why and time.monotonic() - tried_at < _ROLLBACK_RETRY_SECONDS:
            raise GpuplugError(why)
        try:
            self._roll_back(uid)
        except (GpuplugError, OSError) as error:
            self._failed_rollbacks[uid] = time.monotonic(), describe(error)
            raise

    def _undo_unless_used(
        self, record: PreparedClaim, claim: Claim | GpuplugError | None, shared: str | None
    ) -> str | None:
        """Returns why the claim stays. Only the API server knows the pods that came to share it after its Prepare."""
        record = record.with_pods_of(claim if isinstance(claim, Claim) else None)
        why = None
        if record.completed and record.owned:
            why = shared or self.processes.in_use(record)
            # Another pod may have joined the claim. The scheduler keeps the device reserved for that pod, but undoing
            # the changes would take its MIG instance or MPS daemon away.
            if why is None and record.changes and isinstance(claim, ApiError):
                why = f"whether other pods share it is unknown: {claim}"
        if why:
            self.checkpoint.save(replace(record, unprepared=True))
        else:
            self.undo(record)
        return why

    def _read_with_sharers(self, record: PreparedClaim) -> tuple[Claim | GpuplugError, str | None]:
        """The claim and, if several pods have had it, why one of them may still start a container with it."""
        claim = self._read(record.uid, record.name)
        if (
            not isinstance(claim, Claim)
            or not record.is_allocated_to(claim)
            or len(record.with_pods_of(claim).pods) < 2
        ):
            return claim, None
        try:
            pods = [pod for pod in self._claims.node_pods() if pod.uid in claim.pods]
        except ApiError as error:
            return claim, f"whether the pods that share it have ended is unknown: {error}"
        active = [pod.name for pod in pods if not pod.ended and pod.grace_ends is None]
        return claim, f"pod {active[0]} shares it and has not ended" if active else None

    def _read(self, uid: str, name: str) -> Claim | GpuplugError:
        """Returns the error instead of raising it, because a claim that is already prepared needs no API server."""
        try:
            claim = self._claims.get(name)
        except ApiError as error:
            return error
        if claim is None or claim.uid != uid:
            return GpuplugError(f"claim {name} with UID {uid} no longer exists")
        return claim if claim.results else GpuplugError(f"claim {name} is not allocated a device of {DRIVER}")

    def _scan(self) -> Scan:
        if self._scanner.latest is None:
            raise NotYetError("the driver has not answered yet")
        return self._scanner.latest

    def _repeat(self, uid: str, claim: Claim | GpuplugError) -> PreparedClaim | None:
        """The claim's record, if it is prepared already and that still holds. A record that does not is rolled back."""
        if (record := self.checkpoint.claims.get(uid)) is None:
            return None
        scan = self._scan()
        record = record.with_pods_of(claim if isinstance(claim, Claim) else None)
        if isinstance(claim, Claim) and not is_prepared_as_allocated(record, claim):
            if is_used(record, self.processes, self._nvml):
                problem = f"claim {record.name} is allocated again, and a process still has its earlier devices"
                raise NotYetError(problem, "end the pods that got them")
        elif record.completed and not has_vanished(record, scan.inventory):
            record = replace(record, unprepared=False)
            self.checkpoint.save(record)
            self._require_permission(record)
            self.specs.write(record, scan)
            return record
        self._roll_back(uid)
        return None

    def _prepare(self, claim: Claim | GpuplugError) -> PreparedClaim:
        if isinstance(claim, GpuplugError):
            raise claim
        if self.checkpoint.error:
            raise GpuplugError(self.checkpoint.error)
        scan, others = self._scan(), tuple(self.checkpoint.claims.values())
        if scan.inventory is None:
            raise NotYetError(str(scan.problem))
        owners = ledger.view(Owner.DRA) if (ledger := self._ledger_client.ledger()) else NOTHING
        allocatable = Allocatable(scan.inventory, scan.settings, owners, others)
        devices = {f"{self._node}/{device.name}": device for device in allocatable.local(self.features)}
        devices |= allocatable.attached()
        record = resolve(claim, devices, others, self.features.gates)
        if DEVICE_METADATA in self.features.gates:
            record = with_metadata(record, claim, devices)
        if needs_only_a_spec(record, owners):
            record = replace(record, completed=True)
        else:
            self._require_permission(record)  # this early check only spares the disk while Prepare retries
        self.checkpoint.save(record)
        try:
            self._require_permission(record)
            if record.completed:
                self.specs.write(record, scan)
            else:
                self._complete(record, scan, [change for other in others for change in other.changes])
        except (GpuplugError, OSError):
            with contextlib.suppress(GpuplugError, OSError):  # `repair` tries again
                self._roll_back(claim.uid)
            raise
        log.info("prepared claim %s: %s", record.name, ", ".join(device.name for device in record.devices))
        return self.checkpoint.claims[claim.uid]

    def _require_permission(self, record: PreparedClaim) -> None:
        def releases() -> tuple[Release, ...]:
            return (stored.load(self._paths.releases, Releases) or Releases(1, ())).releases

        require_permission(record, self._ledger_client.ledger(), releases, self._claims.get, self._claims.node_pods)

    def _complete(self, record: PreparedClaim, scan: Scan, theirs: list[Change]) -> None:
        store = functools.partial(self._store_change, record.uid)
        made = {d: self.hardware.make(d, scan, theirs, store) for d in record.devices if d.type != "vfio"}
        record = replace(record, devices=tuple(made.get(device, device) for device in record.devices))
        self.hardware.share(record, scan, theirs, store)
        passed_through = [device.pci for device in record.devices if device.pci]
        for device in record.devices:
            if device.type == "vfio":  # VFIO comes last, because it closes NVML
                self.hardware.make(device, scan, theirs, store, passed_through)
        if any(device.placement or device.pci for device in record.devices):
            scan = self.hardware.rescan()
        self.specs.write(record, scan)
        self.checkpoint.save(replace(record, changes=self.checkpoint.claims[record.uid].changes, completed=True))

    def _store_change(self, uid: str, change: Change) -> None:
        record = self.checkpoint.claims[uid]
        # A change is stored before it is made and again with its result, which then takes the place of the first.
        changes = [change if same_change(change, old) else old for old in record.changes]
        self.checkpoint.save(replace(record, changes=tuple(dict.fromkeys([*changes, change]))))

    def _roll_back(self, uid: str) -> None:
        self.specs.remove(uid)
        theirs = [change for other in self.checkpoint.claims.values() if other.uid != uid for change in other.changes]
        record = self.checkpoint.claims[uid]
        # The newest change goes first. The checkpoint lists what is still to be undone, in case we are killed.
        for position, change in reversed(list(enumerate(record.changes, 1))):
            self.checkpoint.save(replace(record, changes=record.changes[:position], completed=False))
            if not any(same_change(change, other) for other in theirs):
                self.hardware.undo(change, self._scan().view)
        self.checkpoint.drop(uid)
        self._failed_rollbacks.pop(uid, None)
        self.lock.notify_all()


def _is_temporary(error: GpuplugError) -> bool:
    if isinstance(error, ApiError):
        return error.code is None or error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= 500
    return isinstance(error, NotYetError)
