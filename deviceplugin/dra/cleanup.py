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

_SWEEP_SECONDS = 60


class StaleClaimCleaner:
    def __init__(self, preparer: Preparer, nvml: Nvml, read_claim: Callable[[str], Claim | None]) -> None:
        self._preparer, self._nvml, self._read_claim = preparer, nvml, read_claim
        self._swept_at = time.monotonic()
        self._suspects: list[PreparedClaim] = []

    def sweep_if_due(self, scan: Scan) -> None:
        self._preparer.finish_unprepared()
        if time.monotonic() - self._swept_at >= _SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            self.sweep(scan)

    def sweep(self, scan: Scan) -> None:
        """Only what looked abandoned at the last sweep too: the kubelet may yet start a deleted pod's container."""
        earlier, self._suspects = self._suspects, []
        for record in self._preparer.records.values():
            # The processes first, so that a claim at work costs the API server nothing.
            if is_used(record, scan, self._nvml) or has_allocation(record, claim := self._read_claim(record.name)):
                continue
            if not is_used(with_pods_of(record, claim), scan, self._nvml):
                self._suspects.append(record)
        with self._preparer.lock:
            for record in self._suspects:
                if record in earlier and self._preparer.records.get(record.uid) == record:
                    log.warning("claim %s is gone, and the kubelet has not had it unprepared", record.name)
                    self._preparer.undo(record)
