"""Carries out the actions of a plan."""

import logging
import time
from collections.abc import Callable

from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.jobs import Jobs
from deviceplugin.agent.ledger_file import LedgerFile
from deviceplugin.agent.planner import actions
from deviceplugin.agent.planner.actions import BestEffortAction, OrderedAction, Plan
from deviceplugin.agent.privileged.operations import PrivilegedOperations, SliceCache
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host import files
from deviceplugin.kube.api import Api
from deviceplugin.model.ledger import EventType, Releases
from deviceplugin.model.status import Problem, ProblemKind
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

# Any other event is a warning if it has a reason, because the agent goes on trying.
_LEVELS: dict[str, int] = {EventType.ALLOCATION_FAILED: logging.ERROR, EventType.RELEASE_FORCED: logging.WARNING}


class Actor:
    """Carries out plans, and keeps their failures for the status and the next observation."""

    def __init__(
        self,
        paths: Paths,
        privileged: PrivilegedOperations,
        slices: SliceCache,
        journal_writer: JournalWriter,
        jobs: Jobs,
        api: Api | None,
        on_eviction: Callable[[actions.Evict], None] | None = None,
    ) -> None:
        self._paths = paths
        self._privileged = privileged
        self._slices = slices
        self._journal_writer = journal_writer
        self._jobs = jobs
        self._api = api
        self._on_eviction = on_eviction
        self.file_errors: dict[str, str] = {}  # by allocation id
        self.eviction_errors: dict[str, str] = {}  # by pod UID
        self.problems: list[Problem] = []

    def act(self, plan: Plan, scan: Scan) -> bool:
        """Returns whether something changed that a reconcile should observe at once. A failed ordered action raises."""
        self.file_errors, self.problems = {}, []
        self.eviction_errors = {uid: why for uid, why in self.eviction_errors.items() if uid in plan.timers.evicted}
        if plan.ledger:  # This comes first, since the next ledger is what wakes the other processes.
            self._jobs.keep_nvml_closed(closed=plan.close_nvml)
        for action in plan.ordered:
            self._do(action)
        done = [self._try(action, scan) for action in plan.best_effort]
        return bool(plan.ordered) or any(done)

    def _do(self, action: OrderedAction) -> None:
        paths = self._paths
        match action:
            case actions.EnterSafeMode():
                files.write_if_changed(paths.safe_mode, b"Remove this file to let GPUs change owner again.\n")
                log.error("kept the unreadable file as %s", stored.set_aside(paths.releases, time.time()))
            case actions.LeaveSafeMode():
                files.remove(paths.safe_mode)
                log.info("no pod holds a GPU that Kubernetes does not own; removed %s", paths.safe_mode)
            case actions.SaveReleases(()):
                files.remove(paths.releases)
            case actions.SaveReleases(releases):
                files.write_if_changed(paths.releases, stored.encode(Releases(1, releases)), 0o600)
            case actions.SaveLedger(ledger):
                LedgerFile(paths).save(ledger)

    def _try(self, action: BestEffortAction, scan: Scan) -> bool:
        """Returns whether something changed."""
        try:
            match action:
                case actions.AppendToJournal(events):
                    self._journal_writer.append(events)
                    for event in events:
                        level = _LEVELS.get(event.type, logging.WARNING if event.reason else logging.INFO)
                        log.log(level, "%s %s: %s", event.type, event.allocation or "-", event.message)
                case actions.RemoveFiles(allocation_id):
                    self._privileged.remove_files(allocation_id)
                case actions.RemoveSlice(allocation_id):
                    if not self._privileged.remove_slice(allocation_id):
                        message = f"the slice of {allocation_id} stays until its processes have ended"
                        self.problems.append(Problem(message, ProblemKind.SLICE_NOT_REMOVED))
                        return False
                case actions.WriteFiles(allocation):
                    self._slices.apply(allocation)
                    self._privileged.write_files(allocation, scan)
                case actions.StartJob(job):
                    self._jobs.start(job)
                case actions.ForgetJob():
                    self._jobs.forget()
                case actions.Evict(pod) if self._api:
                    # The API server also accepts the eviction of a pod that somebody else has deleted.
                    if self._api.evict(pod) and pod.grace_ends is None and self._on_eviction:
                        self._on_eviction(action)
                    self.eviction_errors.pop(pod.uid, None)
                    log.info("evicted %s", pod.name)
        except (GpuplugError, OSError) as error:
            return self._failed(action, describe(error))
        return True

    def _failed(self, action: BestEffortAction, why: str) -> bool:
        """Records a failure. Only a new eviction error counts as a change, since the planner makes it a blocker."""
        match action:
            case actions.Evict(pod):
                is_new = self.eviction_errors.get(pod.uid) != why
                self.eviction_errors[pod.uid] = why
                return is_new
            case actions.WriteFiles(allocation):
                self.file_errors[allocation.id] = why
                self.problems.append(Problem(f"cannot write the files of {allocation.id}: {why}"))
            case actions.RemoveFiles(allocation_id):
                self.problems.append(Problem(f"cannot remove the files of {allocation_id}: {why}"))
            case actions.RemoveSlice(allocation_id):
                message = f"cannot stop the slice of {allocation_id}: {why}"
                self.problems.append(Problem(message, ProblemKind.SLICE_NOT_REMOVED))
            case actions.AppendToJournal():
                self.problems.append(Problem(f"cannot write the journal: {why}"))
        return False
