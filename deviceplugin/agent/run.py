"""The agent's main loop."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.agent.act import Actor
from deviceplugin.agent.assignments import drop_ins
from deviceplugin.agent.dry_runs import DryRuns
from deviceplugin.agent.events.signing import Signer
from deviceplugin.agent.events.webhook import WebhookSender
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.node import NodeReconciler
from deviceplugin.agent.observe import Observer
from deviceplugin.agent.planner.admission import visible_names
from deviceplugin.agent.planner.fabric import awaited, echoes
from deviceplugin.agent.planner.observation import Observation, Timers
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import report
from deviceplugin.agent.privileged.client import HelperClient
from deviceplugin.agent.privileged.operations import LocalOperations, PrivilegedOperations
from deviceplugin.agent.slice_cache import SliceCache
from deviceplugin.agent.status_file import StatusFile
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.daemon.wake import FolderWatch, Signals, Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.nvml import DriverReplacedError
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.gpu.summary import summarize
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import read_live, try_lock
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.processes import is_running, own_proc
from deviceplugin.host.view import HostView
from deviceplugin.kube.api import Api
from deviceplugin.kube.watch import Watch
from deviceplugin.kubelet.checkpoint import FILE_NAME
from deviceplugin.kubelet.evidence import hidden_processes
from deviceplugin.model.evidence import Processes, Unknown
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import Status
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import mps_status_file
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import reports_folder

log = logging.getLogger(__name__)

_DRIFT_SECONDS = 600
_FIRST_RETRY_SECONDS = 1
_RETRY_SECONDS = 30
_GLANCE_SECONDS = 0.1  # for what no file event tells: a process or a lock that has ended
_MOST_WATCHED = 16
_BREATH_SECONDS = 0.02  # bounds the rate of passes, whatever wakes them


class Agent:
    def __init__(self, settings: Settings, discovery: Discovery, slices: SliceManager) -> None:
        self._settings = settings
        self._paths = paths = Paths(settings)
        self._check_kubelet()
        make_folder(paths.agent_lock.parent)
        if try_lock(paths.agent_lock) is None:
            raise GpuplugError(f"another agent is running: it holds {paths.agent_lock}")
        for folder in (paths.borrows, paths.offers, paths.forced):
            make_folder(folder)
        self._waker = Waker()
        self._signals = Signals(self._waker)
        self._scanner = Scanner(discovery, settings, self._waker.wake)
        self._watch = FolderWatch(self._waker.wake)
        node = settings.own_node
        api = cluster = None
        self._node: NodeReconciler | None = None
        if not settings.no_kubernetes:
            api = Api(settings.kubeconfig, node, "set KUBECONFIG, or on a host without a kubelet use --no-kubernetes")
            cluster = api, Watch(api.checked_pods, api.pod_changes, self._waker.wake)
            self._node = NodeReconciler(settings, api, self._waker.wake)
            cluster[1].tried.wait(10)  # else `ifBusy: refuse` would take stale checkpoint entries for pods
        helper = settings.helper_socket
        root: PrivilegedOperations = HelperClient(helper, paths) if helper else LocalOperations(settings, paths, slices)
        signer = Signer(paths.node_key, node, HostView(settings).boot_id())
        if not root.lacking():
            try:
                signer.key()  # now, so that node.pub can be enrolled before the first hold
            except (GpuplugError, OSError) as error:
                log.warning("no bind or release can be signed: %s", describe(error))
        journal_writer = JournalWriter(paths, signer, settings.journal_size, delivering=bool(settings.events_url))
        self._webhook = WebhookSender(settings, node, journal_writer, self._waker.wake) if settings.events_url else None
        self._slices = SliceCache(slices, root)
        self._observer = Observer(settings, discovery.nvml, root, self._slices, journal_writer, cluster)
        self._actor = Actor(paths, root, self._slices, journal_writer, api)
        self._dry_runs = DryRuns(paths, api) if api else None
        self._status = Status(version=1)
        self._status_file = StatusFile(paths.status)
        self.heartbeat = time.monotonic()
        self._timers = Timers()
        self._seen: Observation | None = None
        self._own_proc = own_proc(settings.proc_root)
        self._ended: set[int] = set()
        self._failing_since: float | None = None
        self._problems = ChangeLog(log)
        self._progress = ChangeLog(log, logging.INFO)
        self._found = ChangeLog(log, logging.INFO)

    def run(self) -> None:
        paths = self._paths
        folders = [
            paths.assignments.parent,
            paths.holds,
            paths.borrows,
            paths.offers,
            paths.forced,
            paths.ledger.parent,
        ]
        folders += [
            paths.dry_runs,
            reports_folder(self._settings),
            reports_folder(self._settings, Owner.DRA),
            mps_status_file(self._settings).parent,
        ]
        if helper := self._settings.helper_socket:  # what failed is tried again as soon as the helper is back
            folders.append(Path(helper).parent)
        try:
            while not self._signals.stop:
                self._watch.follow([*folders, paths.specs, paths.env_files, self._settings.plugin_dir])
                scan = self._scanner.latest
                self._wait(self._pass(scan) if scan else _RETRY_SECONDS, scan)
        finally:
            self._status_file.remove()

    def _check_kubelet(self) -> None:
        checkpoint = os.path.join(self._settings.plugin_dir, FILE_NAME)
        if not self._settings.no_kubernetes:
            return
        try:
            os.lstat(checkpoint)
        except OSError as error:
            if isinstance(error, PermissionError) and self._settings.helper_socket:  # with a helper it could bind
                raise GpuplugError(
                    f"--no-kubernetes is refused, because {checkpoint} is closed to the agent and may show a kubelet",
                    "drop the flag, or remove the kubelet's folder",
                ) from None
            return
        raise GpuplugError(f"--no-kubernetes is refused, because {checkpoint} shows a kubelet", "drop the flag")

    def _pass(self, scan: Scan) -> float:
        """Returns the seconds until the next one is due."""
        if scan.driver_replaced:
            raise DriverReplacedError(str(scan.problem))
        self._check_kubelet()
        if scan.inventory:
            self._found.log(summarize(scan.view, scan.inventory, scan.settings))
        actor, due = self._actor, float(_DRIFT_SECONDS)
        problems = [scan.problem] if scan.problem and not (scan.no_driver and self._settings.fabric) else []
        try:
            for path in drop_ins(self._paths.borrows):
                if read_live(path) is None:
                    with contextlib.suppress(PermissionError):  # a dead one counts for nothing anyway
                        path.unlink(missing_ok=True)
            wishes = self._node.wishes() if self._node else Unknown("there is no Node")
            seen = self._observer.observe(scan, self._timers, actor.eviction_errors, wishes)
            if self._dry_runs:
                self._dry_runs.answer(seen.pods)
            decided = plan(seen)
            self._scanner.expect_removal(dict(decided.ledger.unplugging if decided.ledger else ()))
            self._timers, self._seen = decided.timers, seen
            changed = actor.act(decided, scan)
        except OSError as error:
            self._timers = Timers()
            problems.append(f"no GPU changes owner until this is mended: {describe(error)}")
            status = replace(self._status, problems=tuple(problems), stale=True)
            due = self._retry_in(failed=True)
        else:
            problems += [*actor.problems, *self._standing_problems(seen)]
            status = report(seen, decided, actor.file_errors, problems, lambda key: str(self._paths.env_file(key)))
            blind_spots = self._observer.blind_spots(scan, seen)
            status = replace(status, slice_manager=self._slices.slices.manager(), blind_spots=blind_spots)
            if self._node:
                self._node.echo(echoes(seen, decided))
            self._scanner.expect(awaited(decided.ledger, seen))
            waits = [due, *([0] * changed), self._retry_in(failed=bool(actor.problems))]
            due = min(waits if decided.again_in is None else [*waits, decided.again_in])
        if not self._publish(status, problems):
            due = min(due, _FIRST_RETRY_SECONDS)  # no file event tells that there is room again
        return due

    def _retry_in(self, *, failed: bool) -> float:
        """No file event tells that a disk has room again. The wait grows with the age of the trouble."""
        now = time.monotonic()
        self._failing_since = (self._failing_since or now) if failed else None
        if self._failing_since is None:
            return _DRIFT_SECONDS
        return min(max((now - self._failing_since) / 2, _FIRST_RETRY_SECONDS), _RETRY_SECONDS)

    def _standing_problems(self, seen: Observation) -> Iterator[str]:
        yield from self._node.problems if self._node else ()
        yield from self._webhook.problems if self._webhook else ()
        if seen.capabilities.kubernetes:
            sees_itself = not (self._settings.helper_socket or seen.capabilities.unprivileged)
            hidden = hidden_processes(self._settings.pod_resources_socket) if sees_itself else None
            yield from (source.why for source in (seen.pods, hidden, seen.prepared) if isinstance(source, Unknown))
        for key, allocation in seen.ledger.allocations.items() if seen.ledger and seen.inventory else ():
            if allocation.state == "bound" and visible_names(allocation.parsed, seen.inventory) is None:
                atoms = ", ".join(allocation.atoms)
                yield f"the spec of {key} grants nothing, because the driver does not show all of {atoms}; release it"
        limits = (assignment.limits for assignment in seen.wanted.assignments if assignment.limits)
        if isinstance(seen.memory, Unknown) and any(limit.memory or limit.hugepages for limit in limits):
            yield f"holds are bound without a check of the host's memory: {seen.memory.why}"

    def _publish(self, status: Status, problems: list[str]) -> bool:
        self._status = status
        if failure := self._status_file.write(status):
            problems.append(failure)
        self._problems.log(problems)
        self._progress.log(f"{', '.join(r.atoms)} waits: {b.message}" for r in status.releases for b in r.waiting_for)
        return failure is None

    def _wait(self, seconds: float, scan: Scan | None) -> None:
        now = time.monotonic()
        end, next_look = now + seconds, now + self._settings.scan_interval
        waits = [entry.waiting_for for entry in self._status.releases] + [
            a.waiting_for for a in self._status.assignments
        ]
        # A move goes on only once all of its processes have ended, so it is enough to watch a few.
        pids = {pid for blockers in waits for blocker in blockers[:_MOST_WATCHED] for pid in blocker.pids}
        # NVML can go on listing a process that has ended, or that we cannot see. Its end is news only once.
        self._ended &= pids
        pids -= self._ended
        folder = self._paths.borrows
        borrows = {path for a in self._status.assignments if (path := folder / os.path.basename(a.source)).exists()}
        time.sleep(_BREATH_SECONDS)
        self.heartbeat = now
        while (now := time.monotonic()) < end:
            self.heartbeat = now
            glancing = pids or borrows
            if self._waker.wait(min(end - now, next_look - now, _GLANCE_SECONDS if glancing else _RETRY_SECONDS)):
                return
            self._ended |= {pid for pid in pids if not is_running(self._own_proc, pid)}
            if pids & self._ended or not all(map(read_live, borrows)):
                return
            if time.monotonic() >= next_look:  # keeps the processes in `status` true
                next_look = time.monotonic() + self._settings.scan_interval
                if scan and self._users_have_changed(scan):
                    return
        self._waker.wait(0)

    def _users_have_changed(self, scan: Scan) -> bool:
        if (seen := self._seen) is None:
            return False
        contexts, processes = self._observer.users(scan, seen.ledger)
        return contexts != seen.contexts or _marked(processes) != _marked(seen.processes)


def _marked(processes: Processes) -> set[tuple[int, frozenset[str], bool]] | Unknown:
    if isinstance(processes, Unknown):
        return processes
    return {(process.pid, process.marks, process.bystander) for process in processes if process.marks}
