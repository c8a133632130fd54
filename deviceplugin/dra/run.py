"""The DRA driver's reconciler: it publishes the node's devices, and keeps the prepared claims true.

The order of a reconcile matters. The ResourceSlices are written before the offer, so that a GPU which is leaving DRA
is gone from the scheduler's view by the time the agent reads the acknowledgement. If that write fails, the offer is
written all the same: the agent reads the ResourceSlices itself, and Prepare checks the ledger.

The offer also says whether a pod could get a GPU through this driver. Until it could, the agent gives it none.
"""

import logging
import os
import time
from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.daemon.gpus import GpuObserver, GpuSnapshot
from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Registry, Result
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.dra.policy.allocatable import Allocatable, Offered
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.health import health_of_devices
from deviceplugin.dra.policy.publication import Publication, publication
from deviceplugin.dra.policy.slices import node_pool
from deviceplugin.dra.policy.taints import Taints, fault_taints, reported_faults, setup_taints
from deviceplugin.dra.preflight import preflight
from deviceplugin.dra.preparer import Preparer
from deviceplugin.dra.probe import probe
from deviceplugin.dra.repair import StaleClaimCleaner, repair
from deviceplugin.dra.sockets import Sockets
from deviceplugin.dra.specs import host_requirements, specs_error
from deviceplugin.dra.unplug import Unplugger, answering_gpus
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.summary import summarize
from deviceplugin.kube.api import Api
from deviceplugin.kube.pools import Pools
from deviceplugin.kube.publisher import Publisher
from deviceplugin.kube.resources import Claims, ResourceSlices
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import DRIVER, Json
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport, ResourceReport
from deviceplugin.settings.gates import enabled_gates
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import excluded
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import ReportFile

log = logging.getLogger(__name__)

_NO_OFFER = "offering 0 devices; the agent gives DRA its GPUs, by `unassigned: dra` or `binding: dra`"


def singleton(settings: Settings) -> Singleton:
    return Singleton("`gpuplug dra`", Paths(settings).dra_lock, lambda: preflight(settings))


class Driver(Reconciler):
    """Publishes the devices of the GPUs that the ledger gives to DRA, and keeps prepared claims true."""

    min_interval = 0.05
    # Prepare and Unprepare cause events before they end, and a reconcile would take the interpreter from them.
    event_delay = 0.01

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery) -> None:
        gates = enabled_gates(settings.feature_gates, settings.consumable_shares)
        self._api = Api(settings.kubeconfig, settings.own_node, as_node=settings.impersonate_node)
        self.report = PluginReport(version=1, instance=f"dra-{os.urandom(4).hex()}", node=self._api.node)
        self._settings = settings
        self._features = Features(gates, settings.consumable_shares)
        self._report_file = ReportFile(settings, self.report.instance, Owner.DRA)
        discovery.nvml.with_attributes = True
        self._gpus = GpuObserver(settings, discovery, waker, Owner.DRA, self.report.instance)
        self._resource_slices = ResourceSlices.of_node(self._api.client, self._api.node)
        claims = Claims(self._api.client, self._api.pods)
        self._preparer = Preparer(settings, discovery.nvml, self._gpus.scanner, claims, self._gpus.ledger)
        self._cleaner = StaleClaimCleaner(self._preparer, discovery.nvml, claims.get)
        self._unplugger = Unplugger(self._preparer.hardware)
        self.sockets = Sockets(settings, self._preparer, waker.wake)
        self._publisher = Publisher(self._resource_slices, waker.wake)
        self._unregistered_since: float | None = None
        self._gpus.ledger.acknowledge({}, not_ready="`gpuplug dra` is starting")  # From now on, a move waits for us.

    def metrics(self) -> Registry:
        from deviceplugin.daemon.metrics import PluginMetrics

        self.sockets.meter = metrics = PluginMetrics(lambda: self.report)
        return metrics.registry

    def close(self, *, stopping: bool) -> None:
        self.sockets.close()
        self._gpus.ledger.close()
        self._report_file.close()

    def watched_folders(self) -> Folders:
        sockets = self.sockets.service.parent, self.sockets.registration.parent
        return [*sockets, self._settings.cdi_dir, *self._gpus.ledger.folders()]

    def reconcile(self) -> Result:
        self.sockets.keep_open()
        scanner, checkpoint = self._gpus.scanner, self._preparer.checkpoint

        # Observe. Under the lock, the scan and the checkpoint agree on which MIG instances are ours.
        with self._preparer.lock:
            if (gpus := self._gpus.snapshot()) is None:
                return STARTING
            owners = gpus.owners
            warnings = list(repair(self._preparer, gpus.scan, owners))
            scanner.expect_removal(dict(owners.unplugging))
            unplug_errors = self._unplugger.unplug(gpus.scan, owners)
            scan = scanner.latest or gpus.scan  # both steps can have changed the hardware
            prepared = tuple(checkpoint.claims.values())
        not_yet_here = owners.fabric_gpus.difference(answering_gpus(scan))
        scanner.expect([uuid for uuid in not_yet_here if owners.may_offer(Atom(uuid))])
        if scan is not gpus.scan:
            gpus = self._gpus.assess(scan, owners)

        # Decide. With a damaged checkpoint, any device may be in use. Without specs, none reaches a container.
        taints, node_error = _taints(gpus), checkpoint.error or specs_error(scan)
        unregistered = self.sockets.problem  # read once, because a worker thread changes it
        step = publication(self._unregistered_for(registered=unregistered is None))
        usable = replace(owners, offered=frozenset()) if node_error or step == "withdraw" else owners
        allocatable = Allocatable(scan.inventory, scan.settings, usable, prepared)

        # Act. The health comes first, because the API server may be slow.
        owned = replace(allocatable, owners=owners)  # A pod's device has a health even while none may be published.
        self.sockets.health.update(health_of_devices(self._api.node, owned, self._features, taints))
        error = self._publish(step, allocatable, taints) or node_error
        not_ready = error or unregistered
        offer = allocatable.offer(self._features, taints)
        # An older claim may name a device that the cluster's gates no longer let us publish, so these ignore the gates.
        places = {f"{self._api.node}/{d.name}": str(d.atom) for d in allocatable.local(self._preparer.features)}
        self._gpus.ledger.acknowledge({DRIVER: offer}, places=places, not_ready=not_ready)
        try:
            self._cleaner.clean_if_due()
        except (GpuplugError, OSError) as failure:
            log.warning("cannot look for forgotten claims: %s", describe(failure))
        warnings += filter(None, [error, unregistered if step == "withdraw" else None])
        warnings += [f"{where} is unhealthy: {taint.reason}" for where, taint in taints.items()]
        warnings += [f"{uuid}: {why}" for uuid, why in unplug_errors.items()]
        faults = reported_faults(taints, gpus.faults, owners) | unplug_errors
        return self._report(gpus, offer, not_ready, warnings, faults)

    def _unregistered_for(self, *, registered: bool) -> float | None:
        """A kubelet that restarts does not end the registration, so the slices stay."""
        now = time.monotonic()
        self._unregistered_since = None if registered else self._unregistered_since or now
        return None if self._unregistered_since is None else now - self._unregistered_since

    def _publish(self, step: Publication, allocatable: Allocatable, taints: Taints) -> str | None:
        """Returns why the ResourceSlices may be out of date."""

        def desired() -> Pools:
            return node_pool(self._api.node, allocatable.to_publish(self._features), taints, self._features)

        try:
            if step == "leave":
                self._publisher.check()
            else:
                self._publisher.sync(desired, self._probe, self._slice_metadata)
        except GpuplugError as error:
            return f"cannot publish the devices: {error}"
        return None

    def _probe(self) -> None:
        if self._publisher.published_on is None:  # With no GPU to publish yet, only a dry run shows that we may write.
            self._resource_slices.would_keep({"nodeName": self._api.node})
        self._features = probe(self._api.client, self._resource_slices, self._api.node, self._features)

    def _slice_metadata(self) -> Json:
        node = {"apiVersion": "v1", "kind": "Node", "name": self._api.node, "uid": self._api.node_uid()}
        return {"ownerReferences": [node | {"controller": True}]}

    def _report(
        self, gpus: GpuSnapshot, offer: Offered, not_ready: str | None, warnings: list[str], faults: dict[str, str]
    ) -> Result:
        scan = gpus.scan
        healthy = sum(device.fault is None for device in offer)
        resource = ResourceReport(DRIVER, healthy, len(offer) - healthy, registered=self.sockets.problem is None)
        notes = [f"offering {healthy} devices" if offer or self._settings.fabric else _NO_OFFER]
        no_gpu = None if scan.no_driver and self._settings.fabric else scan.problem
        warnings += filter(None, [no_gpu, *self._gpus.warnings()])
        if scan.inventory:
            notes = [*summarize(scan.view, scan.inventory, scan.settings), *notes]
            warnings += _inventory_warnings(scan.inventory, self._features)
        if self._publisher.published_on is not None:  # until then, the cluster's gates are unknown
            warnings += self._features.shortfalls()
        self.report = report = replace(
            self.report,
            resources=(resource,),
            warnings=tuple(dict.fromkeys(warnings)),
            not_ready=not_ready or (None if scan.no_driver else scan.problem),
            gpus=scan.indexes,
            faults=faults,
            missing=scan.missing,
            excluded=excluded(scan.inventory, scan.settings),
            needs_reset=gpus.needs_reset,
            dynamic_mig=self._preparer.features.dynamic_mig,
        )
        self._report_file.write(report)
        resync = self._gpus.resync_after()
        return Result(requeue_after=resync, notes=tuple(notes), warnings=report.warnings, not_ready=report.not_ready)


def _taints(gpus: GpuSnapshot) -> Taints:
    if (inventory := gpus.scan.inventory) is None:
        return {}
    setup = setup_taints(inventory, host_requirements(gpus.scan).unavailable, gpus.owners.fabric_gpus)
    return setup | fault_taints(inventory, gpus.scan.settings, gpus.faults, gpus.health)


def _inventory_warnings(inventory: Inventory, features: Features) -> Iterator[str]:
    yield from (*inventory.warnings, *inventory.gpu_warnings)
    for gpu in inventory.gpus:
        if features.dynamic_mig and gpu.responds and gpu.mig_enabled and not gpu.attributes.profiles:
            yield f"GPU {gpu.index} offers no MIG instances on demand, because this driver does not list its profiles"
