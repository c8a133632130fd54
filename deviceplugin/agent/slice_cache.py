"""Knows which systemd slices have their limits, without asking systemd in every reconcile."""

from deviceplugin.agent.privileged.operations import PrivilegedOperations
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits


class SliceCache:
    """Remembers the limits that this process has applied to each hold's systemd slice."""

    def __init__(self, systemd: SliceManager, privileged: PrivilegedOperations) -> None:
        self.systemd, self._privileged = systemd, privileged
        self._applied: dict[str, Limits] = {}  # After a restart this is empty, so all limits are applied again.

    def existing(self) -> frozenset[str]:
        found = self.systemd.existing()
        self._applied = {key: limits for key, limits in self._applied.items() if key in found}
        return found

    def is_current(self, allocation: Allocation) -> bool:
        return allocation.limits in (None, self._applied.get(allocation.id))

    def apply(self, allocation: Allocation) -> None:
        if allocation.limits and not self.is_current(allocation):
            self._applied.pop(allocation.id, None)  # A failure can leave the slice half changed.
            self._privileged.apply_slice(allocation.id, allocation.limits)
            self._applied[allocation.id] = allocation.limits
