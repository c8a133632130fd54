"""Brings the claims' specs, MPS daemons and leftovers in line with the checkpoint, at every reconcile.

A container that restarts gets its devices from the spec, without a new Prepare. So a spec has to stay true: it is
written again when its GPU's device nodes change, and removed once its device has vanished or has another owner.
"""

from collections.abc import Iterator

from deviceplugin.dra.policy.preparation import has_vanished
from deviceplugin.dra.preparer import Preparer
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import MpsDaemon, PreparedClaim
from deviceplugin.model.owners import Owners, units_of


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
    listed = owners.offered | owners.leaving | owners.elsewhere
    taken = any(units_of(atom(device.atom), listed) & owners.elsewhere for device in record.devices)
    if taken or has_vanished(record, scan.inventory):
        preparer.specs.remove(record.uid)
    elif all(owners.may_inject(atom(device.atom)) for device in record.devices):
        preparer.specs.repair(record, scan)
        for change in record.changes:
            if isinstance(change, MpsDaemon):
                preparer.hardware.keep_running(change, scan.view)
    elif preparer.specs.exists(record.uid):  # no ledger was read, so a missing spec may have been taken by a hold
        preparer.specs.repair(record, scan)
