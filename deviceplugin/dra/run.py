"""The DRA driver's reconciler: observe, decide, act."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from deviceplugin.daemon.gpus import GpuObserver, GpuSnapshot
from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Result
from deviceplugin.daemon.wake import Waker
from deviceplugin.dra import allocatable
from deviceplugin.dra.cleanup import StaleClaimCleaner
from deviceplugin.dra.hardware import Hardware
from deviceplugin.dra.policy.devices import Device
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.slices import node_slices
from deviceplugin.dra.policy.taints import Unfit, unfit_atoms, unfitness
from deviceplugin.dra.preparer import Preparer
from deviceplugin.dra.probe import probe
from deviceplugin.dra.sockets import Sockets
from deviceplugin.dra.unplug import Unplugger
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.summary import summarize
from deviceplugin.health.policy import reasons
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import try_lock
from deviceplugin.kube.api import Api
from deviceplugin.kube.publisher import Pools, Publisher
from deviceplugin.kube.resources import Claims, ResourceSlices
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import DRIVER, PreparedClaim
from deviceplugin.model.ledger import OfferedDevice
from deviceplugin.model.owners import Owner, Owners
from deviceplugin.model.report import PluginReport, ResourceReport
from deviceplugin.settings.gates import enabled_gates
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import excluded
from deviceplugin.state.reports import ReportFile

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger(__name__)

_KUBELET_SECONDS = 3  # it looks for new drivers once a second


class Driver(Reconciler):
    """Publishes the devices of the GPUs that the ledger gives to DRA, and keeps prepared claims true."""

    min_interval = 0.05

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery) -> None:
        gates, node = enabled_gates(settings.feature_gates, settings.consumable_shares), settings.own_node
        self._api = Api(settings.kubeconfig, node)
        make_folder(Path(settings.state_dir))
        if try_lock(lock := Path(settings.state_dir, "dra.lock")) is None:
            raise GpuplugError(f"another `gpuplug dra` is running: it holds {lock}")
        self.report = PluginReport(version=1, instance=f"dra-{os.urandom(4).hex()}", node=node)
        self._settings = settings
        self._features = Features(gates, settings.consumable_shares)
        self._probed_at = -1  # the publisher's connection
        self._report_file = ReportFile(settings, self.report.instance, Owner.DRA)
        discovery.nvml.with_attributes = True
        self._gpus = GpuObserver(settings, discovery, waker, Owner.DRA, self.report.instance)
        self._scanner, self._ledger_client = self._gpus.scanner, self._gpus.ledger
        claims, self._slices = Claims(self._api.client), ResourceSlices.of_node(self._api.client, node)
        self._preparer = Preparer(settings, node, gates, discovery.nvml, self._scanner, claims, self._ledger_client)
        self._cleaner = StaleClaimCleaner(self._preparer, discovery.nvml, claims.get)
        self._unplugger = Unplugger(Hardware(settings, discovery.nvml, self._scanner))
        self.sockets = Sockets(settings, self._preparer, waker.wake)
        self._publisher = Publisher(self._slices, waker.wake)
        self._sockets_opened = False
        self._ledger_client.acknowledge({})  # From now on, a move waits for us.

    def metrics(self) -> "CollectorRegistry":
        from deviceplugin.daemon.metrics import PluginMetrics

        self.sockets.meter = metrics = PluginMetrics(lambda: self.report)
        return metrics.registry

    def close(self, *, stopping: bool) -> None:
        self.sockets.close()
        self._ledger_client.close()
        self._report_file.close()

    def watched_folders(self) -> Folders:
        sockets = self.sockets.service.parent, self.sockets.registration.parent
        return [*sockets, self._settings.cdi_dir, *self._ledger_client.folders()]

    def reconcile(self) -> Result:
        self.sockets.keep_open()
        if not self._sockets_opened:
            # A pod that is placed before the kubelet knows the driver fails its Prepare, and waits a minute or more.
            self.sockets.noticed.wait(_KUBELET_SECONDS)
            self._sockets_opened = True
        # Under the lock, the scan and the records agree on which MIG instances are ours.
        with self._preparer.lock:
            if (gpus := self._gpus.snapshot()) is None:
                return STARTING
            scan, owners = gpus.scan, gpus.owners
            warnings = list(self._preparer.tend(scan, owners))
            self._scanner.expect_removal(dict(owners.unplugging))
            stuck = self._unplugger.unplug(scan, owners)
            scan, prepared = self._scanner.latest or scan, tuple(self._preparer.records.values())
        here = {gpu.id for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.answers}
        self._scanner.expect([uuid for uuid in owners.fabric_gpus - here if owners.may_offer(Atom(uuid))])
        if scan is not gpus.scan:
            gpus = self._gpus.assess(scan, owners)
        unhealthy, unfit = gpus.faults, self._unfit(gpus)
        listed, failure = self._offer(
            scan, replace(owners, offered=frozenset()) if self._preparer.damage else owners, prepared, unfit
        )
        try:
            self._cleaner.sweep_if_due(scan)
        except (GpuplugError, OSError) as error:
            log.warning("cannot look for forgotten claims: %s", describe(error))
        warnings += [f"{where} is unhealthy: {why.why}" for where, why in unfit.items()]
        warnings += [f"{uuid}: {why}" for uuid, why in stuck.items()]
        # What only DRA has against a GPU, such as the lack of a spec, says nothing of a GPU that another owner has.
        ours = {where for where in unfit if where.gpu in owners.fabric_gpus or owners.may_offer(where)}
        faults = {str(where): why.why for where, why in unfit.items() if where in unhealthy or where in ours} | stuck
        return self._tell(scan, listed, failure or self._preparer.damage, warnings, faults)

    def _offer(
        self, scan: Scan, owners: Owners, prepared: tuple[PreparedClaim, ...], unfit: dict[Atom, Unfit]
    ) -> tuple[tuple[OfferedDevice, ...], str | None]:
        """Tells the cluster, then the agent. Returns the devices, and why the cluster may not know."""

        def own() -> list[Device]:
            return [d for d in allocatable.devices(scan, owners, self._features, prepared) if owners.may_offer(d.atom)]

        failure = None
        try:
            self._publish(lambda: self._pools(own(), unfit))
        except GpuplugError as error:
            failure = f"cannot publish the devices: {error}"
        attached = [
            device for device in allocatable.fabric_devices(scan, owners).values() if owners.may_offer(device.atom)
        ]
        listed = tuple(
            OfferedDevice(d.name, str(d.atom), why.why if (why := unfitness(d, unfit)) else None)
            for d in (*own(), *attached)
        )
        known = allocatable.devices(scan, owners, self._preparer.possible, prepared)
        self._ledger_client.acknowledge(
            {DRIVER: listed}, places={f"{self._api.node}/{d.name}": str(d.atom) for d in known}
        )
        return listed, failure

    def _publish(self, pools: Callable[[], Pools]) -> None:
        """Probes before each write, since a gate of the cluster can be turned off at any time."""
        connection, node = self._publisher.connections, self._api.node
        if connection != self._probed_at or not self._publisher.is_current(pools()):
            self._features = probe(self._slices, node, self._features)
            owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": self._api.node_uid(), "controller": True}
            self._publisher.publish(pools(), {"ownerReferences": [owner]})
            self._probed_at = connection

    def _unfit(self, gpus: GpuSnapshot) -> dict[Atom, Unfit]:
        scan, owners, faults = gpus.scan, gpus.owners, gpus.faults
        if scan.inventory is None:
            return {}
        memory, unchecked = gpus.health, replace(self._settings, check_nvlink_fabric=False)
        only_fabric = faults.keys() - reasons(memory, scan.inventory, unchecked).keys()
        split = (gpu.id for gpu in scan.inventory.gpus if gpu.mig_enabled and gpu.id in owners.fabric_gpus)
        faults = {Atom(uuid): "MIG mode is on, and a fabric GPU is given whole; turn it off" for uuid in split} | faults
        return unfit_atoms(scan.inventory, faults, memory, allocatable.catalogue(scan).unavailable, only_fabric)

    def _pools(self, offered: list[Device], unfit: dict[Atom, Unfit]) -> Pools:
        bodies = node_slices(offered, unfit, self._features)
        return {self._api.node: {ending: {"nodeName": self._api.node} | body for ending, body in bodies.items()}}

    def _tell(
        self,
        scan: Scan,
        listed: tuple[OfferedDevice, ...],
        failure: str | None,
        warnings: list[str],
        faults: dict[str, str],
    ) -> Result:
        unhealthy = sum(device.fault is not None for device in listed)
        advice = "; the agent gives DRA its GPUs, by `unassigned: dra` or `binding: dra`"
        found = summarize(scan.view, scan.inventory, scan.settings) if scan.inventory else ()
        notes = (
            *found,
            f"offering {len(listed) - unhealthy} devices{'' if listed or self._settings.fabric else advice}",
        )
        no_gpu = None if scan.no_driver and self._settings.fabric else scan.problem
        warnings += filter(None, [failure, no_gpu, *self._gpus.warnings()])
        if inventory := scan.inventory:
            warnings += [*inventory.warnings, *inventory.gpu_warnings]
            warnings += [
                f"GPU {gpu.index} offers no MIG instances on demand, because this driver does not list its profiles"
                for gpu in inventory.gpus
                if self._features.dynamic_mig and gpu.answers and gpu.mig_enabled and not gpu.attributes.profiles
            ]
        if self._probed_at >= 0:
            warnings += self._features.shortfalls()
        resource = ResourceReport(DRIVER, len(listed) - unhealthy, unhealthy, self.sockets.problem is None)
        not_ready = failure or self.sockets.problem or (None if scan.no_driver else scan.problem)
        self.report = PluginReport(
            version=1,
            instance=self.report.instance,
            resources=(resource,),
            warnings=tuple(dict.fromkeys(warnings)),
            not_ready=not_ready,
            gpus=scan.indexes,
            faults=faults,
            node=self.report.node,
            missing=scan.missing,
            excluded=excluded(scan.inventory, scan.settings),
        )
        self._report_file.write(self.report)
        return Result(
            requeue_after=self._gpus.resync_after(), notes=notes, warnings=self.report.warnings, not_ready=not_ready
        )
