"""The plugin's main loop: observe, decide, act."""

import logging
import os
import time

from msgspec.structs import replace

from deviceplugin.daemon.exclusions import Exclusions
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import FolderWatch, Signals, Waker
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.nvml import DriverReplacedError
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.gpu.summary import summarize, unmet_requirements
from deviceplugin.health.files import faults_file
from deviceplugin.health.monitor import Health
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.atoms import Atom
from deviceplugin.model.health import GpuEvent
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import OfferedDevice
from deviceplugin.model.owners import Owner, Owners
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
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.reports import ReportFile

log = logging.getLogger(__name__)

_BACKSTOP_SECONDS = 5
_SOON_SECONDS = 0.5
_FIRST_LIST_SECONDS = 0.1


class Plugin:
    def __init__(self, config: Reloader, discovery: Discovery) -> None:
        settings = config.settings
        instance = os.urandom(4).hex()
        self.heartbeat = time.monotonic()
        self.report = PluginReport(version=1, instance=instance, node=settings.own_node)
        self._waker = Waker()
        self.endpoints = Endpoints(instance, self._waker.wake)
        self._signals = Signals(self._waker)
        self._config = config
        self._health = Health(faults_file(settings), peer=faults_file(settings, Owner.DRA))
        discovery.nvml.listen(self._on_gpu_event)
        self._scanner = Scanner(discovery, settings, self._waker.wake, Exclusions(settings, Owner.KUBERNETES).pinned)
        self._watch = FolderWatch(self._on_file_change)
        self._specs = PluginSpecs(instance)
        self._shapes = ShapeReconciler(settings, instance)
        self._ledger_client = LedgerClient(settings, instance)
        self._report_file = ReportFile(settings, instance)
        self._fit: EffectiveConfig | None = None
        # With thousands of replicas these are not free, so each is kept with what it was made from.
        self._offered: tuple[object, tuple[Resource, ...]] = None, ()
        self._listed: tuple[object, dict[str, tuple[OfferedDevice, ...]]] = None, {}
        self._started = False
        self._facts = ChangeLog(log, logging.INFO)
        self._warnings = ChangeLog(log)

    def run(self) -> None:
        self._ledger_client.acknowledge({})  # from now on, a move waits for us
        try:
            while not self._signals.stop:
                self.heartbeat = time.monotonic()
                if watching := self._started:
                    self._watch.follow(self._folders())
                forced, self._signals.reload = self._signals.reload, False
                if self._config.reload_if_due(forced=forced):
                    self._scanner.rescan(self._config.settings)
                if scan := self._scanner.latest:
                    self._pass(scan)
                if self._started and not watching:  # now that the kubelet has its first list
                    self._watch.follow(self._folders())
                    self._on_file_change()
                due = _SOON_SECONDS if self._shapes.waiting else _BACKSTOP_SECONDS
                self._waker.wait(min(due, self._health.seconds_to_next_return() or due))
        finally:
            self.endpoints.stop()
            self._ledger_client.close()
            self._report_file.close()

    def _folders(self) -> list[str]:
        settings = self._config.settings
        folders = [settings.plugin_dir, *map(str, self._ledger_client.folders()), *self._config.folders()]
        if settings.uses_cdi:
            folders += [settings.cdi_dir, settings.cdi_static_dir]
        if settings.sharing.mode == "mps":
            folders.append(str(mps_status_file(settings).parent))
        return folders

    def _on_file_change(self) -> None:
        self.endpoints.poke()
        self._waker.wake()

    def _on_gpu_event(self, event: GpuEvent | None) -> None:
        if event:
            self._health.events.append(event)
            self._waker.wake()
        if self._started:
            self._scanner.probe()

    def _pass(self, scan: Scan) -> None:
        if scan.driver_replaced:
            raise DriverReplacedError(str(scan.problem))
        owners = self._ledger_client.owners()
        self._scanner.expect_removal(owners.fabric_gpus)
        scan = scan.without(owners.fabric_gpus)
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
            self._warnings.log([f"{error}\n  Looking again until that changes."])
            self._publish(())
            unserved: Shapes = {gpu.id: () for gpu in eligible(scan.inventory, scan.settings)} if scan.inventory else {}
            found = labels(scan.inventory, unserved, scan.settings) if scan.inventory else {}
            self._tell(scan, scan.settings, None if scan.no_driver else str(error), found, self._faults_alone(scan), {})
        else:
            self._serve(scan, scan.inventory, self._fit, owners)
        self._started = True

    def _faults_alone(self, scan: Scan) -> dict[Atom, str]:
        """A config that cannot be served makes no GPU healthy."""
        return self._health.faults(scan.inventory, scan.settings) if scan.inventory else {}

    def _serve(self, scan: Scan, inventory: Inventory, fitted: EffectiveConfig, owners: Owners) -> None:
        settings, wanted, warnings = fitted.settings, fitted.wanted, [*fitted.warnings]
        shapes = self._shapes.in_force(wanted, inventory, settings, owners, scan.view)
        faults = mps_faults(shapes, settings, owners) | self._health.faults(inventory, settings)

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
        self._facts.log(
            [
                *summarize(scan.view, inventory, settings),
                *facts,
                *(f"offering {len(resource.devices)} x {resource.name}" for resource in resources),
            ]
        )
        warnings += [*inventory.warnings, *inventory.gpu_warnings, *unmet_requirements(scan.view, inventory, settings)]
        warnings += [f"{where} is unhealthy: {why}" for where, why in faults.items()]
        warnings += [f"{gpu} keeps its old shape: {why}" for gpu, why in self._shapes.decision.kept.items()]
        self._warnings.log(
            [*warnings, *self._ledger_client.problems.values(), *filter(None, [self._health.memory.problem])]
        )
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
            warnings=(*self._warnings.current, *self._specs.warnings, *filter(None, [self._config.problem])),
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
