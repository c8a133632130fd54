"""The agent's reconciler: observe, plan, act."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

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
from deviceplugin.agent.status_file import StatusFile, read_status
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Result
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.gpu.summary import summarize
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import read_live, try_lock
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

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 600
_FIRST_RETRY_SECONDS = 1
_RETRY_SECONDS = 30
_POLL_SECONDS = 0.1  # for what no file event tells: a process or a lock that has ended
_MOST_WATCHED = 16


class Agent(Reconciler):
    """Moves GPUs between owners. It is the only writer of the ledger."""

    min_interval = 0.02

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery, slices: SliceManager) -> None:
        self._settings = settings
        self._paths = paths = Paths(settings)
        self._check_kubelet()
        make_folder(paths.agent_lock.parent)
        if try_lock(paths.agent_lock) is None:
            raise GpuplugError(f"another agent is running: it holds {paths.agent_lock}")
        for folder in (paths.borrows, paths.offers, paths.forced):
            make_folder(folder)
        self._scanner = Scanner(discovery, settings, waker.wake)
        node = settings.own_node
        api = cluster = None
        self._node: NodeReconciler | None = None
        if not settings.no_kubernetes:
            api = Api(settings.kubeconfig, node, "set KUBECONFIG, or on a host without a kubelet use --no-kubernetes")
            cluster = api, Watch(api.checked_pods, api.pod_changes, waker.wake)
            self._node = NodeReconciler(settings, api, waker.wake)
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
        self._webhook = WebhookSender(settings, node, journal_writer, waker.wake) if settings.events_url else None
        self._slices = SliceCache(slices, root)
        self._observer = Observer(settings, discovery.nvml, root, self._slices, journal_writer, cluster)
        self._actor = Actor(paths, root, self._slices, journal_writer, api)
        self._dry_runs = DryRuns(paths, api) if api else None
        self._status = Status(version=1)
        self._status_file = StatusFile(paths.status)
        self._timers = Timers()
        self._seen: Observation | None = None
        self._own_proc = own_proc(settings.proc_root)
        self._awaited_pids: set[int] = set()
        self._ended: set[int] = set()
        self._borrows: set[Path] = set()
        self._next_usage_check = 0.0
        self._failing_since: float | None = None

    def metrics(self) -> "CollectorRegistry":
        from deviceplugin.agent.metrics import agent_registry

        return agent_registry(lambda: read_status(self._paths.status) or Status(version=1))

    def close(self, *, stopping: bool) -> None:
        self._status_file.remove()

    def watched_folders(self) -> Folders:
        paths, settings = self._paths, self._settings
        yield from (paths.assignments.parent, paths.holds, paths.borrows, paths.forced, paths.dry_runs)
        yield from (paths.ledger.parent, paths.specs, paths.env_files, paths.offers, settings.plugin_dir)
        yield from (reports_folder(settings), reports_folder(settings, Owner.DRA), mps_status_file(settings).parent)
        if settings.helper_socket:  # What has failed is tried again as soon as the helper is back.
            yield Path(settings.helper_socket).parent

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

    def reconcile(self) -> Result:
        if (scan := self._scanner.current()) is None:
            return STARTING
        self._check_kubelet()
        actor, due = self._actor, float(_RESYNC_SECONDS)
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
        self._status = status
        if failure := self._status_file.write(status):
            problems.append(failure)
            due = min(due, _FIRST_RETRY_SECONDS)  # No file event tells that there is room again.
        found = summarize(scan.view, scan.inventory, scan.settings) if scan.inventory else ()
        progress = (f"{', '.join(r.atoms)} waits: {b.message}" for r in status.releases for b in r.waiting_for)
        self._choose_what_to_poll()
        polling = self._awaited_pids or self._borrows
        return Result(
            requeue_after=due,
            notes=(*found, *progress),
            warnings=tuple(problems),
            not_ready="starting" if failure and not read_status(self._paths.status) else None,
            poll_interval=min(self._settings.scan_interval, _POLL_SECONDS if polling else _RETRY_SECONDS),
        )

    def _retry_in(self, *, failed: bool) -> float:
        """No file event tells that a disk has room again. The wait grows with the age of the trouble."""
        now = time.monotonic()
        self._failing_since = (self._failing_since or now) if failed else None
        if self._failing_since is None:
            return _RESYNC_SECONDS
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

    def _choose_what_to_poll(self) -> None:
        status = self._status
        waits = [release.waiting_for for release in status.releases] + [a.waiting_for for a in status.assignments]
        # A move goes on only once all of its processes have ended, so it is enough to watch a few.
        pids = {pid for blockers in waits for blocker in blockers[:_MOST_WATCHED] for pid in blocker.pids}
        # NVML can go on listing a process that has ended, or that we cannot see. Its end is news only once.
        self._ended &= pids
        self._awaited_pids = pids - self._ended
        files = (self._paths.borrows / os.path.basename(assignment.source) for assignment in status.assignments)
        self._borrows = {path for path in files if path.exists()}
        self._next_usage_check = time.monotonic() + self._settings.scan_interval

    def poll(self) -> bool:
        ended = {pid for pid in self._awaited_pids if not is_running(self._own_proc, pid)}
        self._ended |= ended
        if ended or not all(map(read_live, self._borrows)):
            return True
        if time.monotonic() < self._next_usage_check or (scan := self._scanner.latest) is None:
            return False
        self._next_usage_check = time.monotonic() + self._settings.scan_interval
        return self._users_have_changed(scan)  # This keeps the processes in `status` true.

    def _users_have_changed(self, scan: Scan) -> bool:
        if (seen := self._seen) is None:
            return False
        contexts, processes = self._observer.users(scan, seen.ledger)
        return contexts != seen.contexts or _marked(processes) != _marked(seen.processes)


def _marked(processes: Processes) -> set[tuple[int, frozenset[str], bool]] | Unknown:
    if isinstance(processes, Unknown):
        return processes
    return {(process.pid, process.marks, process.bystander) for process in processes if process.marks}
