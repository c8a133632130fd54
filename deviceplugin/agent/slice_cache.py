"""Knows which slices have their limits, without asking systemd on every pass."""

from deviceplugin.agent.privileged.operations import PrivilegedOperations
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits


class SliceCache:
    def __init__(self, slices: SliceManager, root: PrivilegedOperations) -> None:
        self.slices, self._root = slices, root
        self._applied: dict[str, Limits] = {}  # empty after a restart, so each is then applied once more

    def existing(self) -> frozenset[str]:
        found = self.slices.existing()
        self._applied = {key: limits for key, limits in self._applied.items() if key in found}
        return found

    def is_current(self, allocation: Allocation) -> bool:
        return allocation.limits in (None, self._applied.get(allocation.id))

    def apply(self, allocation: Allocation) -> None:
        if allocation.limits and not self.is_current(allocation):
            self._applied.pop(allocation.id, None)
            self._root.apply_slice(allocation.id, allocation.limits)
            self._applied[allocation.id] = allocation.limits
