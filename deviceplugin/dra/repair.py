"""Brings the claims' specs, MPS daemons and leftovers in line with the checkpoint, at every reconcile.

A container that restarts gets its devices from the spec, without a new Prepare. So a spec has to stay true: it is
written again when its GPU's device nodes change, and removed once its device has vanished or has another owner.

A kubelet whose state was wiped never asks for Unprepare, so the claims that it has forgotten are undone here too.
"""

import logging
import time
from collections.abc import Callable, Iterator

from deviceplugin.dra.policy.preparation import has_vanished
from deviceplugin.dra.preparer import Preparer
from deviceplugin.dra.users import is_used
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import Claim, MpsDaemon, PreparedClaim
from deviceplugin.model.owners import Owners

log = logging.getLogger(__name__)

_CLEANUP_SECONDS = 60


def repair(preparer: Preparer, scan: Scan, owners: Owners) -> Iterator[str]:
    """Call under the preparer's lock. Yields a warning for whatever cannot be repaired."""
    checkpoint = preparer.checkpoint
    try:
        if checkpoint.error:
            if preparer.specs.ours():  # each prepared claim has a spec, until its Unprepare or a reboot
                yield checkpoint.error
                return
            checkpoint.set_aside()
        for uid, record in checkpoint.claims.items():
            try:
                if record.completed:
                    _repair_completed(preparer, record, scan, owners)
                else:
                    preparer.roll_back_leftover(uid)
            except (GpuplugError, OSError) as error:
                yield f"claim {record.name}: {describe(error)}"
        preparer.specs.remove_others(checkpoint.claims)
    except OSError as error:
        yield f"cannot check the claims' specs: {describe(error)}"


def _repair_completed(preparer: Preparer, record: PreparedClaim, scan: Scan, owners: Owners) -> None:
    taken = any(owners.is_elsewhere(atom(device.atom)) for device in record.devices)
    if taken or has_vanished(record, scan.inventory):
        preparer.specs.remove(record.uid)
    elif all(owners.may_inject(atom(device.atom)) for device in record.devices):
        preparer.specs.repair(record, scan)
        for change in record.changes:
            if isinstance(change, MpsDaemon):
                preparer.hardware.keep_running(change, scan.view)
    elif preparer.specs.exists(record.uid):  # no ledger was read, so a missing spec may have been taken by a hold
        preparer.specs.repair(record, scan)


class StaleClaimCleaner:
    """Undoes a prepared claim that has neither its allocation nor a process, at two checks in a row.

    One check is not enough, because the kubelet may yet start the container of a pod that was just deleted.
    """

    def __init__(self, preparer: Preparer, nvml: Nvml, read_claim: Callable[[str], Claim | None]) -> None:
        self._preparer, self._nvml, self._read_claim = preparer, nvml, read_claim
        self._cleaned_at = time.monotonic()
        self._suspects: list[PreparedClaim] = []

    def clean_if_due(self) -> None:
        self._preparer.finish_unprepared()
        if time.monotonic() - self._cleaned_at >= _CLEANUP_SECONDS:
            self._cleaned_at = time.monotonic()
            self.clean()

    def clean(self) -> None:
        earlier, self._suspects = self._suspects, []
        for record in self._preparer.checkpoint.claims.values():
            # The processes are checked first, so that a claim in use costs the API server nothing.
            if self._is_used(record) or record.is_allocated_to(claim := self._read_claim(record.name)):
                continue
            if not self._is_used(record.with_pods_of(claim)):
                self._suspects.append(record)
        with self._preparer.lock:
            for record in self._suspects:
                if record in earlier and self._preparer.checkpoint.claims.get(record.uid) == record:
                    log.warning("claim %s is gone, and the kubelet has not had it unprepared", record.name)
                    self._preparer.undo(record)

    def _is_used(self, record: PreparedClaim) -> bool:
        return is_used(record, self._preparer.processes, self._nvml)
