"""Notices the changes that no file event reports: a process that starts or ends, and a borrow that dies."""

import os
import time
from pathlib import Path

from deviceplugin.agent.observe import Observer
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.live import read_live
from deviceplugin.host.processes import is_running, own_proc
from deviceplugin.model.evidence import Processes, Unknown
from deviceplugin.model.status import Status
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

_BUSY_SECONDS = 0.1
_IDLE_SECONDS = 30
_MOST_POLLED = 16  # A move goes on only once all of its processes have ended, so it is enough to poll a few.


class Poller:
    """Cheap checks between two reconciles, which decide whether the next one is due early."""

    def __init__(self, settings: Settings, observer: Observer) -> None:
        self._settings, self._observer = settings, observer
        self._own_proc = own_proc(settings.proc_root)
        self._borrows_folder = Paths(settings).borrows
        self._awaited_pids: set[int] = set()
        self._ended_pids: set[int] = set()
        self._borrows: set[Path] = set()
        self._next_full_check = 0.0
        self.observed: Observation | None = None  # the latest, to compare the processes with

    def follow(self, status: Status) -> float:
        """Chooses what to poll after a reconcile, and returns the poll interval."""
        waits = [release.waiting_for for release in status.releases] + [a.waiting_for for a in status.assignments]
        pids = {pid for blockers in waits for blocker in blockers[:_MOST_POLLED] for pid in blocker.pids}
        # NVML can go on listing a process that has ended, or that we cannot see. Its end must start only one reconcile.
        self._ended_pids &= pids
        self._awaited_pids = pids - self._ended_pids
        files = (self._borrows_folder / os.path.basename(assignment.source) for assignment in status.assignments)
        self._borrows = {path for path in files if path.exists()}
        self._next_full_check = time.monotonic() + self._settings.scan_interval
        return min(
            self._settings.scan_interval, _BUSY_SECONDS if self._awaited_pids or self._borrows else _IDLE_SECONDS
        )

    def has_changed(self, scan: Scan | None) -> bool:
        ended = {pid for pid in self._awaited_pids if not is_running(self._own_proc, pid)}
        self._ended_pids |= ended
        if ended or not all(map(read_live, self._borrows)):
            return True
        if time.monotonic() < self._next_full_check or scan is None or self.observed is None:
            return False
        # Once in each scan interval, all processes are compared. This keeps those in the status true.
        self._next_full_check = time.monotonic() + self._settings.scan_interval
        gpu_processes, processes = self._observer.users(scan, self.observed.ledger)
        return gpu_processes != self.observed.gpu_processes or _marked(processes) != _marked(self.observed.processes)


def _marked(processes: Processes) -> set[object] | Unknown:
    """The processes of holds, reduced to what the planner decides on."""
    if isinstance(processes, Unknown):
        return processes
    return {(process.pid, process.marks, process.bystander) for process in processes if process.marks}
