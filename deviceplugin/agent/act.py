"""Carries a plan out."""

import logging
import time

from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.ledger_file import LedgerFile
from deviceplugin.agent.planner.observation import (
    Errand,
    Evict,
    Journal,
    Plan,
    RemoveFiles,
    RemoveMarker,
    RemoveSlice,
    SaveLedger,
    SaveReleases,
    SetReleasesAside,
    Step,
    WriteFiles,
)
from deviceplugin.agent.privileged.operations import PrivilegedOperations
from deviceplugin.agent.slice_cache import SliceCache
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host import files
from deviceplugin.kube.api import Api
from deviceplugin.kube.client import ApiError
from deviceplugin.model.ledger import Event, Releases
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_LEVELS = {"AllocationFailed": logging.ERROR, "ReleaseForced": logging.WARNING}  # what is retried only warns
_ON_THE_NODE = (
    "KubernetesReleaseStuck",
    "KubernetesReleasesUnreadable",
    "HoldReleaseStuck",
    "HoldBlocked",
    "HostProcessOnGpu",
)


class Actor:
    def __init__(
        self,
        paths: Paths,
        root: PrivilegedOperations,
        slices: SliceCache,
        journal_writer: JournalWriter,
        api: Api | None,
    ) -> None:
        self._paths = paths
        self._root = root
        self._slices = slices
        self._journal_writer = journal_writer
        self._api = api
        self._unposted: dict[int, Event] = {}
        self._posted: set[int] = set()
        self.file_errors: dict[str, str] = {}
        self.eviction_errors: dict[str, str] = {}
        self.problems: list[str] = []

    def act(self, plan: Plan, scan: Scan) -> bool:
        """Whether something changed that the next pass should see at once. A failed step raises."""
        self.file_errors, self.problems = {}, []
        self.eviction_errors = {uid: why for uid, why in self.eviction_errors.items() if uid in plan.timers.evicted}
        for step in plan.steps:
            self._step(step)
        done = [self._errand(errand, scan) for errand in plan.errands]
        self._post_alarms(plan)
        return bool(plan.steps) or any(done)

    def _step(self, step: Step) -> None:
        paths = self._paths
        match step:
            case SetReleasesAside():
                files.write_if_changed(paths.marker, b"Remove this file to let GPUs change owner again.\n")
                log.error("kept the unreadable file as %s", stored.set_aside(paths.releases, time.time()))
            case RemoveMarker():
                files.remove(paths.marker)
                log.info("no pod holds a GPU that Kubernetes does not own; removed %s", paths.marker)
            case SaveReleases(()):
                files.remove(paths.releases)
            case SaveReleases(releases):
                files.write_if_changed(paths.releases, stored.encode(Releases(1, releases)), 0o600)
            case SaveLedger(ledger):
                LedgerFile(paths).save(ledger)

    def _errand(self, errand: Errand, scan: Scan) -> bool:
        try:
            match errand:
                case Journal(events):
                    self._journal_writer.append(events)
                    for event in events:
                        level = _LEVELS.get(event.type, logging.WARNING if event.reason else logging.INFO)
                        log.log(level, "%s %s: %s", event.type, event.allocation or "-", event.message)
                case RemoveFiles(allocation_id):
                    self._root.remove_files(allocation_id)
                case RemoveSlice(allocation_id):
                    if not self._root.remove_slice(allocation_id):
                        self.problems.append(f"the slice of {allocation_id} stays until its processes have ended")
                        return False
                case WriteFiles(allocation):
                    self._slices.apply(allocation)
                    self._root.write_files(allocation, scan)
                case Evict(pod) if self._api:
                    self._api.evict(pod)
                    self.eviction_errors.pop(pod.uid, None)
                    log.info("evicted %s", pod.name)
        except (GpuplugError, OSError) as error:
            return self._failed(errand, describe(error))
        return True

    def _failed(self, errand: Errand, why: str) -> bool:
        match errand:
            case Evict(pod):
                news = self.eviction_errors.get(pod.uid) != why
                self.eviction_errors[pod.uid] = why
                return news
            case WriteFiles(allocation):
                self.file_errors[allocation.id] = why
                self.problems.append(f"cannot write the files of {allocation.id}: {why}")
            case RemoveFiles(allocation_id):
                self.problems.append(f"cannot remove the files of {allocation_id}: {why}")
            case RemoveSlice(allocation_id):
                self.problems.append(f"cannot stop the slice of {allocation_id}: {why}")
            case Journal():
                self.problems.append(f"cannot write the journal: {why}")
        return False

    def _post_alarms(self, plan: Plan) -> None:
        if self._api is None or plan.ledger is None:
            return
        raised = {event.sequence: event for event in plan.ledger.alarms.values() if event.type in _ON_THE_NODE}
        self._posted &= raised.keys()
        self._unposted |= {sequence: event for sequence, event in raised.items() if sequence not in self._posted}
        for sequence, event in list(self._unposted.items()):
            try:
                self._api.post_event(event)
            except ApiError as error:
                self.problems.append(f"cannot post {event.type} on the Node: {error}")
                return
            del self._unposted[sequence]
            self._posted.add(sequence)
