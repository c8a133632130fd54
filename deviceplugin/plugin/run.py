"""The device plugin's reconciler: observe, decide, act."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from deviceplugin.daemon.gpus import GpuObserver, GpuSnapshot
from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Result
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.summary import summarize, unmet_requirements
from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import OfferedDevice
from deviceplugin.model.report import PluginReport
from deviceplugin.model.sharing import Shapes
from deviceplugin.plugin.endpoints import Endpoints
from deviceplugin.plugin.policy.effective_config import EffectiveConfig, fit
from deviceplugin.plugin.policy.labels import labels
from deviceplugin.plugin.policy.offer import Resource, listed_faults, not_offered, offer, resolvable
from deviceplugin.plugin.specs import PluginSpecs
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_faults import mps_faults
from deviceplugin.sharing.mps_files import mps_status_file
from deviceplugin.sharing.reconciler import ShapeReconciler
from deviceplugin.sharing.shapes import eligible, excluded
from deviceplugin.state.reports import ReportFile

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


_SOON_SECONDS = 0.5
_FIRST_LIST_SECONDS = 0.1


class Plugin(Reconciler):
    """Offers the kubelet the GPUs that the ledger gives to Kubernetes, and keeps their CDI specs true."""

    def __init__(self, config: Reloader, waker: Waker, gpus: GpuObserver) -> None:
        settings, instance = config.settings, gpus.instance
        self._config = config
        self._gpus = gpus
        self.report = PluginReport(version=1, instance=instance, node=settings.own_node)
        self.endpoints = Endpoints(instance, waker.wake)
        self._specs = PluginSpecs(instance)
        self._shapes = ShapeReconciler(settings, instance)
        self._ledger_client = gpus.ledger
        self._report_file = ReportFile(settings, instance)
        self._fit: EffectiveConfig | None = None
        # With thousands of replicas these are not free, so each is kept with what it was made from.
        self._offered: tuple[object, tuple[Resource, ...]] = None, ()
        self._listed: tuple[object, dict[str, tuple[OfferedDevice, ...]]] = None, {}
        self._started = False
        self._notes: tuple[str, ...] = ()
        self._warnings: tuple[str, ...] = ()
        self._ledger_client.acknowledge({})  # From now on, a move waits for us.

    def metrics(self) -> "CollectorRegistry":
        from deviceplugin.daemon.metrics import PluginMetrics

        self.endpoints.meter = metrics = PluginMetrics(lambda: self.report)
        return metrics.registry

    def reload(self, settings: Settings) -> bool:
        self._gpus.scanner.rescan(settings)
        return True

    def close(self, *, stopping: bool) -> None:
        self.endpoints.stop()
        self._ledger_client.close()
        self._report_file.close()

    def watched_folders(self) -> Folders:
        settings = self._config.settings
        folders = [settings.plugin_dir, *map(str, self._ledger_client.folders())]
        if settings.uses_cdi:
            folders += [settings.cdi_dir, settings.cdi_static_dir]
        if settings.sharing.mode == "mps":
            folders.append(str(mps_status_file(settings).parent))
        return folders

    def on_file_change(self) -> None:
        self.endpoints.poke()

    def reconcile(self) -> Result:
        if (gpus := self._gpus.snapshot()) is None:
            return STARTING
        scan, owners = gpus.scan, gpus.owners
        must_exit = not self._started and scan.settings.fail_on_init_error and not scan.settings.fabric
        try:
            if scan.inventory is None or (scan.problem and must_exit):
                self._specs.drop_broken(scan.view, scan.settings)
                raise GpuplugError(str(scan.problem))
            try:
                self._fit = fit(scan.inventory, scan.settings, self._fit, dict(scan.excluded_as))
            except GpuplugError:  # containers still restart, so the names that they were given have to stay true
                self._specs.sync(scan.view, scan.inventory, scan.settings, owners, {})
                raise
        except GpuplugError as error:
            if must_exit or not (self._started or scan.problem):  # the latter: the config does not fit the GPUs
                raise
            self._warnings = (f"{error}\n  Looking again until that changes.",)
            self._publish(())
            unserved: Shapes = {gpu.id: () for gpu in eligible(scan.inventory, scan.settings)} if scan.inventory else {}
            found = labels(scan.inventory, unserved, scan.settings) if scan.inventory else {}
            self._tell(scan, scan.settings, None if scan.no_driver else str(error), found, gpus.faults, {})
        else:
            self._serve(gpus, scan.inventory, self._fit)
        self._started = True
        resync = self._gpus.resync_after()
        return Result(
            requeue_after=min(resync, _SOON_SECONDS) if self._shapes.waiting else resync,
            notes=self._notes,
            warnings=self._warnings,
            not_ready=self.report.not_ready,
        )

    def _serve(self, gpus: GpuSnapshot, inventory: Inventory, fitted: EffectiveConfig) -> None:
        scan, owners = gpus.scan, gpus.owners
        settings, wanted, warnings = fitted.settings, fitted.wanted, [*fitted.warnings]
        shapes = self._shapes.in_force(wanted, inventory, settings, owners, scan.view)
        faults = mps_faults(shapes, settings, owners) | gpus.faults

        defined = self._specs.sync(scan.view, inventory, settings, owners, shapes)
        if (inputs := (inventory, settings, owners, shapes, faults, defined)) != self._offered[0]:
            offered = offer(inventory, settings, owners, shapes, faults)
            self._offered = inputs, tuple(resolvable(r, defined) if settings.uses_cdi else r for r in offered)
        resources = self._offered[1]
        self._publish(resources)

        faults = listed_faults(resources, faults)
        withheld = not_offered(inventory, settings, owners, shapes, resources)
        stranded = self._ledger_client.stranded(gpu.id for gpu in eligible(inventory, settings) if gpu.answers)
        warnings += [f"{gpu} is not offered: {why}" for gpu, why in stranded.items()]
        unhealthy = {where.gpu for where in faults}
        facts = [
            f"GPU {gpu.index} is {gpu.id}, {gpu.name}, healthy" for gpu in inventory.gpus if gpu.id not in unhealthy
        ]
        self._notes = (
            *summarize(scan.view, inventory, settings),
            *facts,
            *(f"offering {len(resource.devices)} x {resource.name}" for resource in resources),
        )
        warnings += [*inventory.warnings, *inventory.gpu_warnings, *unmet_requirements(scan.view, inventory, settings)]
        warnings += [f"{where} is unhealthy: {why}" for where, why in faults.items()]
        warnings += [f"{gpu} keeps its old shape: {why}" for gpu, why in self._shapes.decision.kept.items()]
        self._warnings = tuple(dict.fromkeys([*warnings, *self._gpus.warnings()]))
        # A rollout must not wait for GPUs that are held or broken, only for a plugin that cannot serve.
        no_spec = settings.uses_cdi and not defined and bool(self._shapes.decision.live)
        driver_lost = inventory.warnings if all(gpu.fault for gpu in inventory.gpus) else ()
        not_ready = "; ".join(driver_lost or (self._specs.warnings if no_spec else ())) or None
        found = labels(inventory, wanted, settings)
        self._tell(scan, settings, None if scan.no_driver else not_ready, found, faults, withheld | stranded)

    def _publish(self, resources: tuple[Resource, ...]) -> None:
        self.endpoints.publish(resources)
        if resources != self._listed[0]:
            listed = {
                r.name: tuple(OfferedDevice(key, str(d.atom), d.fault) for key, d in r.devices.items())
                for r in resources
            }
            self._listed = resources, listed
        self._ledger_client.acknowledge(self._listed[1], self._shapes.decision.busy)
        if not self._started:  # whatever else we did now would compete with the first list
            self.endpoints.wait_until_listed(_FIRST_LIST_SECONDS)

    def _tell(
        self,
        scan: Scan,
        settings: Settings,
        not_ready: str | None,
        found: dict[str, str],
        faults: dict[Atom, str],
        withheld: dict[str, str],
    ) -> None:
        resources = self.endpoints.reports()
        unwatched = (f"the kubelet is not watching {r.name}" for r in resources if not r.registered)
        self.report = replace(
            self.report,
            list_strategies=settings.device_list_strategy,
            id_strategy=settings.device_id_strategy,
            pass_device_specs=settings.pass_device_specs,
            resources=resources,
            warnings=(*self._warnings, *self._specs.warnings, *filter(None, [self._config.problem])),
            not_ready=not_ready or (next(unwatched, None) if settings.kubelet_socket else None),
            gpus=scan.indexes,
            labels=found,
            faults={str(where): why for where, why in faults.items()},
            old_shapes=self._shapes.decision.kept,
            missing=scan.missing,
            excluded=excluded(scan.inventory, settings),
            not_offered=withheld,
        )
        self._report_file.write(self.report)
