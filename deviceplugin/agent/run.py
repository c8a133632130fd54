"""The agent's reconciler: observe, plan, act."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.agent.act import Actor
from deviceplugin.agent.cluster.link import ClusterLink
from deviceplugin.agent.dry_runs import DryRuns
from deviceplugin.agent.events.signing import Signer
from deviceplugin.agent.events.webhook import WebhookSender
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.jobs import Jobs
from deviceplugin.agent.observe import Observer
from deviceplugin.agent.planner.fabric import awaited_gpus
from deviceplugin.agent.planner.observation import Observation, Timers
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import hold_problems, report
from deviceplugin.agent.poller import Poller
from deviceplugin.agent.privileged.client import HelperClient
from deviceplugin.agent.privileged.operations import LocalOperations, SliceCache
from deviceplugin.agent.request_files import clear_away
from deviceplugin.agent.stats.routes import StatsSocket, stats_routes
from deviceplugin.agent.stats.service import StatsService
from deviceplugin.agent.status_file import StatusFile, announcement, read_status
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.daemon.http_server import Routes
from deviceplugin.daemon.own_node import store_choice
from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Registry, Result
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.gpu.summary import summarize
from deviceplugin.host.files import make_folder
from deviceplugin.host.view import HostView
from deviceplugin.kube.api import Api
from deviceplugin.kube.watch import Watch
from deviceplugin.kubelet.checkpoint import FILE_NAME
from deviceplugin.kubelet.evidence import hidden_processes
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import Owner
from deviceplugin.model.stats import STATS_ROUTE
from deviceplugin.model.status import Problem, ProblemKind, Status
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import mps_status_file
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import reports_folder

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 600
_FIRST_RETRY_SECONDS = 1
_RETRY_SECONDS = 30
_NO_CLUSTER = Unknown("the agent runs without Kubernetes")


def singleton(settings: Settings) -> Singleton:
    paths = Paths(settings)
    return Singleton("agent", paths.agent_lock, lambda: _preflight(settings), announcement(paths.status))


def _preflight(settings: Settings) -> None:
    if settings.no_kubernetes:
        return
    api = Api(settings.kubeconfig, settings.own_node, as_node=settings.impersonate_node)
    api.checked_pods()
    # The plugin beside us may not start without the choice, and the running agent may not have the configs to make it.
    if settings.config_choices:
        for node in api.own_node.all()[0].values():
            with contextlib.suppress(GpuplugError):  # The last good choice stays, and the plugin tells if none does.
                store_choice(settings, node)


class Agent(Reconciler):
    """Moves GPUs between owners. It is the only writer of the ledger."""

    min_interval = 0.02
    event_delay = 0.005  # Prepare changes `claims.json`, and with few cores a reconcile would delay its answer.

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery, slices: SliceManager) -> None:
        self._settings = settings
        self._paths = paths = Paths(settings)
        self._check_kubelet()
        for folder in (paths.borrows, paths.offers, paths.forced, paths.release_requests):
            make_folder(folder)
        helper = settings.helper_socket
        privileged = HelperClient(helper, paths) if helper else LocalOperations(settings, paths, slices)
        stats_reader = StatsReader(discovery.nvml, privileged.tegra_clients)
        stats_reader.follow_xids()
        discovery.nvml.with_attributes = settings.mig_manager
        self._scanner = Scanner(discovery, settings, waker.wake)
        self._jobs = Jobs(settings, discovery.nvml, self._scanner, waker.wake)
        node = settings.own_node
        api = pod_watch = None
        if not settings.no_kubernetes:
            advice = "set KUBECONFIG, or on a host without a kubelet use --no-kubernetes"
            api = Api(settings.kubeconfig, node, advice, as_node=settings.impersonate_node)
            pod_watch = Watch(api.checked_pods, api.pods.changes, waker.wake)
        signer = Signer(paths.node_key, node, HostView(settings).boot_id())
        if not privileged.missing_privileges():
            try:
                signer.key()  # Make the key now, so that node.pub can be enrolled before the first hold.
            except (GpuplugError, OSError) as error:
                log.warning("no bind or release can be signed: %s", describe(error))
        journal_writer = JournalWriter(paths, signer, settings.journal_size, delivering=bool(settings.events_url))
        self._webhook = WebhookSender(settings, node, journal_writer, waker.wake) if settings.events_url else None
        self._systemd_slices = SliceCache(slices, privileged)
        self._cluster = ClusterLink(settings, api, journal_writer, waker.wake) if api else None
        if pod_watch:
            pod_watch.tried.wait(10)  # Without the pods, `ifBusy: refuse` would trust stale checkpoint entries.
        pods = (api, pod_watch) if api and pod_watch else None
        self._observer = Observer(settings, discovery.nvml, privileged, self._systemd_slices, journal_writer, pods)
        on_eviction = self._cluster.events.evicted if self._cluster else None
        self._actor = Actor(paths, privileged, self._systemd_slices, journal_writer, self._jobs, api, on_eviction)
        self._dry_runs = DryRuns(paths, api) if api else None
        self._status = Status(version=1)
        self._status_file = StatusFile(paths.status)
        self._timers = Timers()
        self._poller = Poller(settings, self._observer)
        self._failing_since: float | None = None
        interval = settings.idle_sample_interval
        self._stats = StatsService(stats_reader, node, waker.wake, tracks_idle=bool(interval))
        if interval:
            self._stats.start_idle_samples(interval)
        self._stats_socket = StatsSocket(paths.stats_socket, self.routes()[STATS_ROUTE])

    def metrics(self) -> Registry:
        from deviceplugin.agent.metrics import agent_registry

        return agent_registry(self._settings.own_node, lambda: read_status(self._paths.status) or Status(version=1))

    def routes(self) -> Routes:
        return stats_routes(self._stats)

    def close(self, *, stopping: bool) -> None:
        self._status_file.remove()
        self._stats_socket.remove()
        if self._cluster:
            self._cluster.close(stopping=stopping)

    def watched_folders(self) -> Folders:
        paths, settings = self._paths, self._settings
        yield from (*paths.agent_folders(), paths.borrows, paths.forced, paths.release_requests, paths.dry_runs)
        yield from (paths.ledger.parent, paths.env_files, paths.offers, settings.plugin_dir)
        yield from (reports_folder(settings), reports_folder(settings, Owner.DRA), mps_status_file(settings).parent)
        yield from self._observer.maintenance.folders()
        if settings.helper_socket:  # What has failed is tried again as soon as the helper is back.
            yield Path(settings.helper_socket).parent

    def _check_kubelet(self) -> None:
        """With --no-kubernetes a hold waits for no pod, which is unsafe wherever a kubelet may run."""
        checkpoint = os.path.join(self._settings.plugin_dir, FILE_NAME)
        if not self._settings.no_kubernetes:
            return
        try:
            os.lstat(checkpoint)
        except OSError as error:
            # Alone, an unprivileged agent binds nothing. With a helper, it could bind a hold over an unseen pod.
            if isinstance(error, PermissionError) and self._settings.helper_socket:
                raise GpuplugError(
                    f"--no-kubernetes is refused, because {checkpoint} is closed to the agent and may show a kubelet",
                    "drop the flag, or remove the kubelet's folder",
                ) from None
            return
        raise GpuplugError(f"--no-kubernetes is refused, because {checkpoint} shows a kubelet", "drop the flag")

    def reconcile(self) -> Result:
        # These two are read before the scan, which is then at least as new as they say.
        job, scan_outdated = self._jobs.state, self._scanner.is_outdated
        if (scan := self._scanner.current()) is None:
            return STARTING
        self._check_kubelet()
        # A node that gets its GPUs from a fabric has no driver until the first one is attached.
        problems = [Problem(scan.problem)] if scan.problem and not (scan.no_driver and self._settings.fabric) else []
        try:
            labels = self._cluster.node.maintenance_labels() if self._cluster else {}
            observed = replace(self._observe(scan), job=job, scan_outdated=scan_outdated, node_labels=labels)
            decided = plan(observed)
            self._timers = decided.timers
            self._scanner.expect_removal(dict(decided.ledger.unplugging if decided.ledger else ()))
            changed = self._actor.act(decided, scan)
            if observed.capabilities.resets and not observed.capabilities.missing_privileges:
                self._jobs.restore_persistence(scan.view)
        except OSError as error:
            self._timers = Timers()
            problems.append(Problem(f"no GPU changes owner until this is mended: {describe(error)}"))
            self._status = replace(self._status, stale=True).with_problems(problems)
            return self._publish(scan, problems, self._retry_delay(failed=True))
        problems += [*self._actor.problems, *self._jobs.problems, *self._standing_problems(observed)]
        status = report(
            observed, decided, self._actor.file_errors, problems, lambda key: str(self._paths.env_file(key))
        )
        # While NVML is closed on purpose, every GPU would be a blind spot.
        is_closed = scan_outdated or self._scanner.is_outdated
        blind_spots = self._status.blind_spots if is_closed else self._observer.blind_spots(scan, observed)
        self._status = replace(status, slice_manager=self._systemd_slices.systemd.manager(), blind_spots=blind_spots)
        if self._cluster:
            self._cluster.reconciled(observed, decided, self._status)
        self._scanner.expect(awaited_gpus(decided.ledger, observed))
        delay = min(_RESYNC_SECONDS, decided.requeue_after, self._retry_delay(failed=bool(self._actor.problems)))
        return self._publish(scan, problems, 0 if changed else delay)

    def poll(self) -> bool:
        return self._poller.has_changed(self._scanner.latest)

    def _observe(self, scan: Scan) -> Observation:
        """Also clears away spent request files and answers dry runs, which needs no plan."""
        requests = self._cluster.node.attach_requests() if self._cluster else _NO_CLUSTER
        holds = self._cluster.holds.objects if self._cluster else _NO_CLUSTER
        observed = None
        try:
            observed = self._observer.observe(scan, self._timers, self._actor.eviction_errors, requests, holds)
        finally:
            self._stats.observed(scan, observed)
        clear_away(self._paths, observed.ledger)
        if self._dry_runs:
            self._dry_runs.answer(observed.pods)
        self._poller.observed = observed
        return observed

    def _publish(self, scan: Scan, problems: list[Problem], requeue_after: float) -> Result:
        """Writes the status, and polls for what it waits for."""
        self._stats_socket.ensure()  # It comes first, so that whoever finds a status finds the socket too.
        if failure := self._status_file.write(self._status):
            problems.append(Problem(failure))
            requeue_after = min(requeue_after, _FIRST_RETRY_SECONDS)
        if self._cluster:
            self._cluster.publish(self._status)
        summary = summarize(scan.view, scan.inventory, scan.settings) if scan.inventory else ()
        progress = (f"{', '.join(r.atoms)} waits: {b.message}" for r in self._status.releases for b in r.waiting_for)
        return Result(
            requeue_after=requeue_after,
            notes=(*summary, *progress),
            warnings=tuple(problem.message for problem in problems),
            not_ready="starting" if failure and not read_status(self._paths.status) else None,
            poll_interval=self._poller.follow(self._status),
        )

    def _retry_delay(self, *, failed: bool) -> float:
        """No file event reports that a disk has room again, so a failure is retried by a timer.

        The delay grows with the age of the failure. A `Backoff` would grow with each reconcile, and a burst of
        unrelated events would push it to its limit at once.
        """
        now = time.monotonic()
        self._failing_since = (self._failing_since or now) if failed else None
        if self._failing_since is None:
            return _RESYNC_SECONDS
        return min(max((now - self._failing_since) / 2, _FIRST_RETRY_SECONDS), _RETRY_SECONDS)

    def _standing_problems(self, observed: Observation) -> Iterator[Problem]:
        """The problems that no action of this reconcile caused."""
        if self._cluster:
            yield from self._cluster.problems()
        if self._webhook:
            yield from (Problem(message, ProblemKind.EVENTS_UNDELIVERED) for message in self._webhook.problems)
        if observed.capabilities.kubernetes:
            reads_proc = not (self._settings.helper_socket or observed.capabilities.missing_privileges)
            hidden = hidden_processes(self._settings.pod_resources_socket) if reads_proc else None
            sources = (observed.pods, hidden, observed.prepared)
            yield from (Problem.of_request(s.why, s.http_status) for s in sources if isinstance(s, Unknown))
        yield from hold_problems(observed)
