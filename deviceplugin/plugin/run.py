"""The reconciler of `gpuplug serve`.

One reconcile takes a GPU snapshot, and then works in this order:

1. The shapes in force are decided and stored, because the CDI names and the device IDs follow from them.
2. The CDI specs are written. A device is offered only once a runtime could inject it.
3. The offer goes to the gRPC handlers. Only then is the ledger acknowledged, because the agent takes that as proof
   that no further Allocate hands out a GPU that is leaving.
4. The report comes last, so that it does not delay the kubelet's first list.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from msgspec.structs import replace

from deviceplugin.cdi.folders import static_folder
from deviceplugin.daemon.gpus import GpuObserver, GpuSnapshot
from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Registry, Result
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.summary import summarize, unmet_requirements
from deviceplugin.model.claims import claim_spec_name
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.report import PluginReport
from deviceplugin.plugin.endpoints import Endpoints
from deviceplugin.plugin.policy.effective_config import EffectiveConfig, effective_config
from deviceplugin.plugin.policy.offer import Observation, Resource, decide_offer, offered_devices
from deviceplugin.plugin.policy.report import Findings, not_ready, serving_findings, serving_problem, waiting_findings
from deviceplugin.plugin.specs import PluginSpecs
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_faults import mps_faults
from deviceplugin.sharing.mps_files import mps_status_file
from deviceplugin.sharing.reconciler import ShapeReconciler
from deviceplugin.sharing.shapes import eligible, excluded
from deviceplugin.state.ledger_client import other_plugins
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import ReportFile

_RESHAPE_POLL_SECONDS = 0.5
_FIRST_LIST_SECONDS = 0.1

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _cache_last(decide: Callable[_P, _T]) -> Callable[_P, _T]:
    """Like `lru_cache(1)`, for arguments that cannot be hashed. With it, an idle reconcile decides almost nothing."""
    last: tuple[object, _T] | None = None

    def cached(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        nonlocal last
        if last is None or last[0] != (args, kwargs):
            last = (args, kwargs), decide(*args, **kwargs)
        return last[1]

    return cached


_effective_config_of = _cache_last(effective_config)
_decide_offer = _cache_last(decide_offer)
_offered_devices = _cache_last(offered_devices)
_serving_findings = _cache_last(serving_findings)


class Plugin(Reconciler):
    """Offers the kubelet the GPUs that the ledger gives to Kubernetes, and keeps their CDI specs true."""

    ignored_files = ("claims.json", "claims.reserve", claim_spec_name("*"))  # the DRA driver writes them for each pod

    def __init__(self, config: Reloader, waker: Waker, gpus: GpuObserver) -> None:
        self._config = config
        self._gpus = gpus
        self.report = PluginReport(version=1, instance=gpus.instance, node=config.settings.own_node)
        self.endpoints = Endpoints(gpus.instance, waker.wake)
        self._specs = PluginSpecs(gpus.instance)
        self._shapes = ShapeReconciler(config.settings, gpus.instance)
        self._report_file = ReportFile(config.settings, gpus.instance)
        self._effective: EffectiveConfig | None = None
        self._started = False
        self._notes: tuple[str, ...] = ()
        gpus.ledger.acknowledge({})  # From now on, a move waits for us.

    def metrics(self) -> Registry:
        from deviceplugin.daemon.metrics import PluginMetrics

        self.endpoints.meter = metrics = PluginMetrics(lambda: self.report)
        return metrics.registry

    def reload(self, settings: Settings) -> bool:
        self._gpus.scanner.rescan(settings)
        return True

    def close(self, *, stopping: bool) -> None:
        self.endpoints.stop()
        self._gpus.ledger.close()
        self._report_file.close()

    def watched_folders(self) -> Folders:
        settings = self._config.settings
        folders = [settings.plugin_dir, *map(str, self._gpus.ledger.folders())]
        if settings.uses_cdi:
            folders += [settings.cdi_dir, str(static_folder(settings))]
        if settings.sharing.mode == "mps":
            folders.append(str(mps_status_file(settings).parent))
        return folders

    def on_file_change(self) -> None:
        self.endpoints.wake()

    def reconcile(self) -> Result:
        if (gpus := self._gpus.snapshot()) is None:
            return STARTING
        scan = gpus.scan
        # Maintenance may be what mends the node, and its move waits for a running plugin.
        may_exit = not (self._started or gpus.owners.in_maintenance)
        needs_driver = may_exit and scan.settings.fail_on_init_error and not scan.settings.fabric
        try:
            if scan.inventory is None or (scan.problem and needs_driver):
                self._specs.drop_broken(scan.view, scan.settings)
                raise GpuplugError(str(scan.problem))
            self._effective = self._effective_config(gpus, scan.inventory)
        except GpuplugError as error:
            # The first reconcile is fatal if the GPUs do not fit the config, or if a driver is required and missing.
            bad_first_config = may_exit and not scan.problem
            if needs_driver or bad_first_config:
                raise
            self._publish(())
            findings = waiting_findings(scan.inventory, scan.settings, gpus.faults, str(error))
            self._report(gpus, scan.settings, findings)
        else:
            findings = self._serve(gpus, scan.inventory, self._effective)
            self._report(gpus, self._effective.settings, findings)
        self._started = True
        resync = self._gpus.resync_after()
        return Result(
            requeue_after=min(resync, _RESHAPE_POLL_SECONDS) if self._shapes.waiting else resync,
            notes=self._notes,
            warnings=findings.warnings,
            not_ready=self.report.not_ready,
        )

    def _effective_config(self, gpus: GpuSnapshot, inventory: Inventory) -> EffectiveConfig:
        try:
            excluded_as, changing = dict(gpus.scan.excluded_as), gpus.owners.repartitioning
            return _effective_config_of(inventory, gpus.scan.settings, self._effective, excluded_as, changing)
        except GpuplugError:  # Containers still restart, so the CDI names that they were given have to stay true.
            self._specs.sync(gpus.scan.view, inventory, gpus.scan.settings, gpus.owners, {})
            raise

    def _serve(self, gpus: GpuSnapshot, inventory: Inventory, config: EffectiveConfig) -> Findings:
        settings, owners, view = config.settings, gpus.owners, gpus.scan.view
        shapes = self._shapes.reconcile(config.wanted, inventory, settings, owners, view)
        faults = mps_faults(shapes.offered, settings, owners) | gpus.faults
        defined = self._specs.sync(view, inventory, settings, owners, shapes.offered)
        observation = Observation(inventory, config, owners, shapes, faults, defined)
        resources = _decide_offer(observation)
        # The kubelet calls the plugin that registered last, so a broken update must not register beside a working one.
        is_broken_newcomer = not self.endpoints.reports() and serving_problem(observation, self._specs.warnings)
        if is_broken_newcomer and self._peer_serves():
            resources = ()
        self._publish(resources)

        stranded = self._gpus.ledger.stranded(gpu.id for gpu in eligible(inventory, settings) if gpu.responds)
        unmet = unmet_requirements(view, inventory, settings)
        findings = _serving_findings(observation, resources, stranded, unmet, self._specs.warnings)
        self._notes = (*summarize(view, inventory, settings), *findings.notes)
        return replace(findings, warnings=tuple(dict.fromkeys([*findings.warnings, *self._gpus.warnings()])))

    def _peer_serves(self) -> bool:
        peers = other_plugins(Paths(self._config.settings), self._gpus.instance)
        return any(not device.fault for peer in peers for devices in peer.resources.values() for device in devices)

    def _publish(self, resources: tuple[Resource, ...]) -> None:
        self.endpoints.publish(resources)
        self._gpus.ledger.acknowledge(_offered_devices(resources), self._shapes.decision.busy)
        if not self._started:  # Whatever else we did now would compete with the first list.
            self.endpoints.wait_until_listed(_FIRST_LIST_SECONDS)

    def _report(self, gpus: GpuSnapshot, settings: Settings, findings: Findings) -> None:
        scan, resources = gpus.scan, self.endpoints.reports()
        self.report = replace(
            self.report,
            list_strategies=settings.device_list_strategy,
            id_strategy=settings.device_id_strategy,
            pass_device_specs=settings.pass_device_specs,
            resources=resources,
            # The specs and the config log their own warnings, so those are not among the findings.
            warnings=tuple(filter(None, (*findings.warnings, *self._specs.warnings, self._config.problem))),
            not_ready=not_ready(findings, resources, settings, has_no_gpus=scan.no_driver and not self._peer_serves()),
            gpus=scan.indexes,
            labels=findings.labels,
            faults={str(where): why for where, why in findings.faults.items()},
            old_shapes=self._shapes.decision.kept,
            missing=scan.missing,
            excluded=excluded(scan.inventory, settings),
            not_offered=findings.not_offered,
            needs_reset=gpus.needs_reset,
            mig_strategy=settings.mig_strategy,
            uses_mps=settings.sharing.mode == "mps",
        )
        self._report_file.write(self.report)
