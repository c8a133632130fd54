"""Unprepares the claims that a kubelet has forgotten, as one does whose state was wiped."""

import logging
import time
from collections.abc import Callable

from deviceplugin.dra.policy.preparation import has_allocation, with_pods_of
from deviceplugin.dra.preparer import Preparer
from deviceplugin.dra.users import is_used
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.claims import Claim, PreparedClaim

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 60


class StaleClaimCleaner:
    """Undoes a prepared claim that has neither its allocation nor a process, at two checks in a row.

    One check is not enough, because the kubelet may yet start the container of a pod that was just deleted.
    """

    def __init__(self, preparer: Preparer, nvml: Nvml, read_claim: Callable[[str], Claim | None]) -> None:
        self._preparer, self._nvml, self._read_claim = preparer, nvml, read_claim
        self._cleaned_at = time.monotonic()
        self._suspects: list[PreparedClaim] = []

    def clean_if_due(self, scan: Scan) -> None:
        self._preparer.finish_unprepared()
        if time.monotonic() - self._cleaned_at >= _PERIOD_SECONDS:
            self._cleaned_at = time.monotonic()
            self.clean(scan)

    def clean(self, scan: Scan) -> None:
        earlier, self._suspects = self._suspects, []
        for record in self._preparer.checkpoint.claims.values():
            # The processes are checked first, so that a claim in use costs the API server nothing.
            if is_used(record, scan, self._nvml) or has_allocation(record, claim := self._read_claim(record.name)):
                continue
            if not is_used(with_pods_of(record, claim), scan, self._nvml):
                self._suspects.append(record)
        with self._preparer.lock:
            for record in self._suspects:
                if record in earlier and self._preparer.checkpoint.claims.get(record.uid) == record:
                    log.warning("claim %s is gone, and the kubelet has not had it unprepared", record.name)
                    self._preparer.undo(record)
