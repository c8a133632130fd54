"""Prepare and Unprepare.

    (nothing) --stored--> started --each change stored, then made; spec written--> completed
        ^--each change undone, then dropped--'  <------------Unprepare----------------'

The kubelet can ask for Unprepare while a pod still runs: after a forced deletion, or for a claim that pods share. It
is told that all went well, and the record stays completed, marked as unprepared, until those pods have ended.

All work is done under one lock. So whoever holds it and finds a started record has found a leftover.
"""

import contextlib
import functools
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from msgspec.structs import replace

from deviceplugin.dra import allocatable
from deviceplugin.dra.checkpoint import Records
from deviceplugin.dra.hardware import Hardware, same_change
from deviceplugin.dra.permission import require_leave
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.preparation import NotYetError, has_allocation, resolve, with_pods_of
from deviceplugin.dra.specs import ClaimSpecs
from deviceplugin.dra.users import PodProcesses, is_used
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.host.view import HostView
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.resources import Claims
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import DRIVER, Change, Claim, MpsDaemon, PreparedClaim
from deviceplugin.model.ledger import Release, Releases
from deviceplugin.model.owners import NOTHING, Owner, Owners, units_of
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_UID = re.compile(r"[0-9A-Za-z][0-9A-Za-z-]{0,63}")  # it goes into paths
_PATIENCE_SECONDS = 15
_RETRY_SECONDS = 0.25
_ROLLBACK_SECONDS = 30


class Preparer:
    def __init__(
        self,
        settings: Settings,
        node: str,
        gates: frozenset[str],
        nvml: Nvml,
        scanner: Scanner,
        claims: Claims,
        ledger_client: LedgerClient,
    ) -> None:
        self.lock = threading.Condition()
        self.node = node
        self.possible = Features(gates, counters="together")  # whatever the cluster lets us publish
        self._paths = Paths(settings)
        self._nvml, self._scanner, self._claims, self._ledger_client = nvml, scanner, claims, ledger_client
        self._hardware = Hardware(settings, nvml, scanner)
        self._specs = ClaimSpecs(settings.cdi_dir)
        self._processes = PodProcesses(settings)
        self._failed_rollbacks: dict[str, tuple[float, str]] = {}
        self._records = Records(self._paths.claims, HostView(settings).boot_id())
        if not self.damage:  # NVML can take a minute to answer, and a spec of an earlier boot must not wait for that
            with contextlib.suppress(OSError):  # `tend` tries again, and reports it
                self._specs.remove_others(self.records)

    @property
    def records(self) -> dict[str, PreparedClaim]:
        return self._records.claims

    @property
    def damage(self) -> str | None:
        return self._records.damage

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
                    if not _may_pass(error) or time.monotonic() > asked_at + _PATIENCE_SECONDS:
                        raise
                self.lock.wait(_RETRY_SECONDS)
            self.finish_unprepared()  # one of those may be what is in the way
            if isinstance(claim, ApiError):
                claim = self._read(uid, name)

    def unprepare(self, uid: str) -> None:
        known = self.records.get(uid)
        if known and known.completed and known.unprepared:
            return
        claim = self._read(uid, known.name) if known and known.completed else None
        with self.lock:
            if record := self.records.get(uid):
                if why := self._undo_unless_used(record, claim):
                    log.warning("claim %s keeps its devices for now, though it is unprepared: %s", record.name, why)
            elif self.damage and _UID.fullmatch(uid):
                self._specs.remove(uid)

    def finish_unprepared(self) -> None:
        """Undoes the claims that were kept for their pods, once those have ended. Call without the lock."""
        for record in (record for record in self.records.values() if record.completed and record.unprepared):
            if self._processes.in_use(record):  # first, so that waiting costs the API server nothing
                continue
            claim = self._read(record.uid, record.name)
            with self.lock:
                if self.records.get(record.uid) is record:  # else it has been prepared again meanwhile
                    try:
                        self._undo_unless_used(record, claim)
                    except (GpuplugError, OSError) as error:  # the main loop tries again
                        log.warning("cannot undo claim %s: %s", record.name, describe(error))

    def undo(self, record: PreparedClaim) -> None:
        """Call under the lock, for a claim that no pod uses."""
        self._roll_back(record.uid)
        log.info("unprepared claim %s", record.name)

    def tend(self, scan: Scan, owners: Owners) -> Iterator[str]:
        """Call under the lock. Ends what a kill left half done, and mends specs and daemons. Yields what it cannot."""
        try:
            yield from self._tend(scan, owners)
        except OSError as error:
            yield f"cannot check the claims' specs: {describe(error)}"

    def _tend(self, scan: Scan, owners: Owners) -> Iterator[str]:
        if self.damage:
            if self._specs.ours():  # each prepared claim has one, until its Unprepare or a reboot
                yield self.damage
                return
            self._records.start_afresh()
        for uid, record in self.records.items():
            try:
                if record.completed:
                    self._maintain(record, scan, owners)
                else:
                    self._end_leftover(uid)
            except (GpuplugError, OSError) as error:
                yield f"claim {record.name}: {describe(error)}"
        self._specs.remove_others(self.records)

    def _undo_unless_used(self, record: PreparedClaim, claim: Claim | GpuplugError | None) -> str | None:
        """Returns why the claim stays. Only the API server knows the pods that came to share it after its Prepare."""
        record, why = with_pods_of(record, claim if isinstance(claim, Claim) else None), None
        if record.completed and record.owned:
            why = self._processes.in_use(record)
            # A later pod keeps the allocation, and with it the device. But it would lose what Prepare has changed.
            if why is None and record.changes and isinstance(claim, ApiError):
                why = f"whether other pods share it is unknown: {claim}"
        if why:
            self._records.keep(replace(record, unprepared=True))
        else:
            self.undo(record)
        return why

    def _read(self, uid: str, name: str) -> Claim | GpuplugError:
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
        """The stored answer, if there is one that still holds. It needs no API server."""
        if (record := self.records.get(uid)) is None:
            return None
        scan = self._scan()
        record = with_pods_of(record, claim if isinstance(claim, Claim) else None)
        if isinstance(claim, Claim) and not has_allocation(record, claim):
            if is_used(record, scan, self._nvml):
                why = "a process still has its earlier devices; end the pods that got them"
                raise NotYetError(f"claim {record.name} is allocated anew, and {why}")
        elif record.completed and not _has_vanished(record, scan):
            self._records.keep(record := replace(record, unprepared=False))
            self._require_leave(record)
            self._specs.write(record, scan)
            return record
        self._roll_back(uid)
        return None

    def _prepare(self, claim: Claim | GpuplugError) -> PreparedClaim:
        if isinstance(claim, GpuplugError):
            raise claim
        if self.damage:
            raise GpuplugError(self.damage)
        scan, others = self._scan(), tuple(self.records.values())
        if scan.inventory is None:
            raise NotYetError(str(scan.problem))
        owners = ledger.view(Owner.DRA) if (ledger := self._ledger_client.ledger()) else NOTHING
        devices = {
            f"{self.node}/{device.name}": device for device in allocatable.devices(scan, owners, self.possible, others)
        }
        devices |= allocatable.fabric_devices(scan, owners)
        record = resolve(claim, devices, others, self.possible.gates)
        self._require_leave(record)  # spares the disk while we wait
        self._records.keep(record)
        try:
            self._require_leave(record)
            self._complete(record, scan, [change for other in others for change in other.changes])
        except (GpuplugError, OSError):
            with contextlib.suppress(GpuplugError, OSError):  # the main loop tries again
                self._roll_back(claim.uid)
            raise
        log.info("prepared claim %s: %s", record.name, ", ".join(device.name for device in record.devices))
        return self.records[claim.uid]

    def _require_leave(self, record: PreparedClaim) -> None:
        def releases() -> tuple[Release, ...]:
            return (stored.load(self._paths.releases, Releases) or Releases(1, ())).releases

        require_leave(record, self._ledger_client.ledger(), releases, self._claims.get)

    def _complete(self, record: PreparedClaim, scan: Scan, theirs: list[Change]) -> None:
        note = functools.partial(self._note, record.uid)
        # VFIO comes last, since it closes NVML.
        made = {d: self._hardware.make(d, scan, theirs, note) for d in record.devices if d.type != "vfio"}
        record = replace(record, devices=tuple(made.get(device, device) for device in record.devices))
        self._hardware.share(record, scan, theirs, note)
        for device in (device for device in record.devices if device.type == "vfio"):
            self._hardware.make(device, scan, theirs, note)
        if any(device.placement or device.pci for device in record.devices):
            scan = self._hardware.rescan()
        self._specs.write(record, scan)
        self._records.keep(replace(record, changes=self.records[record.uid].changes, completed=True))

    def _note(self, uid: str, change: Change) -> None:
        record = self.records[uid]
        changes = [change if same_change(change, old) else old for old in record.changes]
        self._records.keep(replace(record, changes=tuple(dict.fromkeys([*changes, change]))))

    def _roll_back(self, uid: str) -> None:
        self._specs.remove(uid)
        theirs = [change for other in self.records.values() if other.uid != uid for change in other.changes]
        record = self.records[uid]
        for left in range(len(record.changes), 0, -1):
            self._records.keep(replace(record, changes=record.changes[:left], completed=False))
            if not any(same_change(record.changes[left - 1], other) for other in theirs):
                self._hardware.undo(record.changes[left - 1], self._scan().view)
        self._records.drop(uid)
        self._failed_rollbacks.pop(uid, None)
        self.lock.notify_all()

    def _end_leftover(self, uid: str) -> None:
        tried_at, why = self._failed_rollbacks.get(uid, (0, ""))
        if why and time.monotonic() - tried_at < _ROLLBACK_SECONDS:  # a try can hold the lock for seconds
            raise GpuplugError(why)
        try:
            self._roll_back(uid)
        except (GpuplugError, OSError) as error:
            self._failed_rollbacks[uid] = time.monotonic(), describe(error)
            raise

    def _maintain(self, record: PreparedClaim, scan: Scan, owners: Owners) -> None:
        listed = owners.offered | owners.leaving | owners.elsewhere
        taken = any(units_of(atom(device.atom), listed) & owners.elsewhere for device in record.devices)
        if taken or _has_vanished(record, scan):  # a container that restarts must not get what is now another's
            self._specs.remove(record.uid)
            return
        if not all(owners.may_inject(atom(device.atom)) for device in record.devices):
            if self._specs.exists(record.uid):  # no ledger was read, and a hold may have taken the spec away
                self._specs.repair(record, scan)
            return
        self._specs.repair(record, scan)
        for change in (change for change in record.changes if isinstance(change, MpsDaemon)):
            self._hardware.keep_running(change, scan.view)


def _may_pass(error: GpuplugError) -> bool:
    if isinstance(error, ApiError):
        return error.code is None or error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= 500
    return isinstance(error, NotYetError)


def _has_vanished(record: PreparedClaim, scan: Scan) -> bool:
    """A reset or a reload of the driver ends MIG instances, whose numbers and nodes then go to others."""
    for device in (device for device in record.devices if device.type == "mig"):
        gpu = scan.inventory.gpu(device.gpu) if scan.inventory else None
        if gpu and not gpu.fault and all(instance.uuid != device.uuid for instance in gpu.instances):
            return True
    return False
