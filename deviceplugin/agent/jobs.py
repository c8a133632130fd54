"""Runs the planner's jobs on a thread of their own, since a reset takes long and must delay no move."""

import contextlib
import threading
import time
from collections.abc import Callable

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scanner
from deviceplugin.host.view import HostView
from deviceplugin.maintenance import persistence
from deviceplugin.maintenance.mig.apply import apply_changes
from deviceplugin.maintenance.reset import reset_and_check
from deviceplugin.model.maintenance import Failure, Job, JobState, ResetJob
from deviceplugin.model.status import Problem
from deviceplugin.settings.table import Settings

_SCAN_SECONDS = 120
_RESTORE_SECONDS = 10


class Jobs:
    """`state` is for the next observation. Only the reconcile calls the methods."""

    def __init__(self, settings: Settings, nvml: Nvml, scanner: Scanner, on_change: Callable[[], None]) -> None:
        self._settings, self._nvml, self._scanner, self._on_change = settings, nvml, scanner, on_change
        self._gate = NvmlGate(settings.run_dir)
        self._restoring: threading.Thread | None = None
        self.problems: tuple[Problem, ...] = ()
        self.state: JobState | None = None

    def start(self, job: Job) -> None:
        self.state = JobState(job)
        threading.Thread(target=self._run, args=(job,), name="job", daemon=True).start()

    def forget(self) -> None:
        self.state = None

    def keep_nvml_closed(self, *, closed: bool) -> None:
        if closed:
            self._gate.ask()
        else:
            self._gate.withdraw()

    def restore_persistence(self, view: HostView) -> None:
        """Finishes what a killed reset has left, whether that was ours or a command's."""
        if not (self._restoring and self._restoring.is_alive()) and persistence.is_due(self._settings, view):
            self._restoring = threading.Thread(target=self._restore, name="persistence", daemon=True)
            self._restoring.start()

    def _restore(self) -> None:
        with contextlib.suppress(OSError):  # The next reconcile starts another try.
            while persistence.is_due(self._settings, view := HostView(self._settings)):
                self._report(persistence.restore(self._settings, view))
                time.sleep(_RESTORE_SECONDS if self.problems else 1)
        self._report([])

    def _report(self, messages: list[str]) -> None:
        before, self.problems = self.problems, tuple(map(Problem, messages))
        if self.problems != before:
            self._on_change()

    def _run(self, job: Job) -> None:
        try:
            if isinstance(job, ResetJob):
                reset_and_check(self._settings, self._nvml, job.gpus)
                failures = {}
            else:
                failures = apply_changes(self._settings, self._nvml, job.changes)
        except (GpuplugError, OSError) as error:
            gpus = job.gpus if isinstance(job, ResetJob) else [change.gpu for change in job.changes]
            failures = {gpu.id: Failure(describe(error)) for gpu in gpus}
        with contextlib.suppress(GpuplugError):  # The scan stays outdated then, and no plan is made from it.
            self._scanner.fresh(_SCAN_SECONDS)
        self.state = JobState(job, done=True, failures=failures)
        self._on_change()
