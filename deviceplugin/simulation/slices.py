"""A simulated host's systemd slices, each a JSON file."""

from pathlib import Path

import msgspec

from deviceplugin.host import files
from deviceplugin.host.process_table import read_processes
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.limits import Limits, slice_name, slice_owner
from deviceplugin.simulation.machine import SharedState


class RecordedSlices:
    """Stands in for systemd: records each hold's limits, and enforces none."""

    def __init__(self, state: SharedState, proc_root: str) -> None:
        self._state, self._proc_root = state, proc_root
        self._folder = state.root / "slices"

    def manager(self) -> str:
        return "simulated"

    def unavailable(self) -> str | None:
        return None if self._state.read().systemd else "limits need systemd on cgroup v2, which this host lacks"

    def existing(self) -> frozenset[str]:
        return frozenset(filter(None, (slice_owner(path.name) for path in self._folder.glob("*.json"))))

    def apply(self, allocation_id: str, limits: Limits) -> None:
        files.write_if_changed(self.record(allocation_id), msgspec.json.encode(limits))

    def remove(self, allocation_id: str) -> bool:
        running = read_processes(self._proc_root)
        if isinstance(running, Unknown) or any(process.slice == allocation_id for process in running):
            return False
        files.remove(self.record(allocation_id))
        return True

    def record(self, allocation_id: str) -> Path:
        return self._folder / f"{slice_name(allocation_id)}.json"
