"""Reads everything that a reconcile decides on."""

import logging
import os
import time

from msgspec.structs import replace

from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.gpu_processes import GpuProcessReader
from deviceplugin.agent.host_memory import read_host_memory
from deviceplugin.agent.ledger_file import LedgerFile
from deviceplugin.agent.observe_maintenance import MaintenanceReader
from deviceplugin.agent.planner.objects import with_objects
from deviceplugin.agent.planner.observation import Capabilities, Observation, RepairLimits, Timers, needs_usage
from deviceplugin.agent.pod_lists import PacedPodLists
from deviceplugin.agent.privileged.hold_files import HOLD_CDI_VERSION, HoldFiles
from deviceplugin.agent.privileged.operations import PrivilegedOperations, SliceCache
from deviceplugin.agent.request_files import read_release_requests
from deviceplugin.cdi.spec import allows
from deviceplugin.errors import describe
from deviceplugin.gpu import pci
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.files import list_folder
from deviceplugin.host.live import read_live
from deviceplugin.kube.api import Api
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.resources import PodClaims, ResourceSlices
from deviceplugin.kube.watch import Watch
from deviceplugin.model.assignments import DesiredState
from deviceplugin.model.atoms import atom
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.claims import Claim, PreparedClaim, is_placeholder
from deviceplugin.model.evidence import (
    HIDDEN,
    GpuProcesses,
    Pod,
    Pods,
    Processes,
    ProcessQuery,
    Unknown,
    UsageSnapshot,
    known_or,
)
from deviceplugin.model.ledger import Ledger, Offer, Release, Releases
from deviceplugin.model.objects import HoldObject
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import mps_gpus
from deviceplugin.state import stored
from deviceplugin.state.claims import read_prepared
from deviceplugin.state.ledger_client import live_offers
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports

log = logging.getLogger(__name__)

_NEWEST_BEFORE_A_BIND = 1000
_NO_KUBERNETES = Unknown("the agent runs with --no-kubernetes")


class Observer:
    """Reads the files, the kubelet, the API server, `/proc` and NVML into one `Observation`."""

    def __init__(
        self,
        settings: Settings,
        nvml: Nvml,
        privileged: PrivilegedOperations,
        slices: SliceCache,
        journal_writer: JournalWriter,
        cluster: tuple[Api, Watch[Pod]] | None,
    ) -> None:
        self._settings = settings
        self._paths = Paths(settings)
        self._ledger_file = LedgerFile(self._paths)
        self._gpu_process_reader = GpuProcessReader(nvml, privileged, settings.proc_root)
        self._privileged = privileged
        self._slices = slices
        self._journal_writer = journal_writer
        self._hold_files = HoldFiles(self._paths)
        self._api = cluster[0] if cluster else None
        self._pod_watch = cluster[1] if cluster else None
        self._pod_lists = PacedPodLists()
        self._pod_claims: PodClaims | None = None
        self.maintenance = MaintenanceReader(settings)

    def observe(
        self,
        scan: Scan,
        timers: Timers,
        eviction_errors: dict[str, str],
        requests: dict[str, AttachRequest] | Unknown,
        hold_objects: tuple[HoldObject, ...] | Unknown = _NO_KUBERNETES,
    ) -> Observation:
        """Reads the sources in the order in which a pod passes them: the offers, the kubelet, and then the processes.

        So a pod that one source does not show yet, or that slips past it, is caught by a later one.
        """
        began = time.monotonic()
        ledger = self._ledger_file.load()
        safe_mode = os.path.lexists(self._paths.safe_mode)
        allocations = ledger.allocations if ledger else {}
        terminating = {old.allocation.id for old in ledger.terminating} if ledger else set()
        hold_specs = self._ledger_file.with_variables(self._hold_files.described())
        present = self._hold_files.present({*allocations, *terminating, *hold_specs})
        slices = self._slices.existing()
        offers = live_offers(self._paths)
        checkpoint = self._privileged.checkpoint() if self._api else _NO_KUBERNETES
        pods = self._pod_watch.objects if self._pod_watch else _NO_KUBERNETES
        desired = with_objects(self._requested_in_files(ledger), hold_objects, ledger)
        # An old process can have become a released hold's job by `exec`, which matters before the next hold binds.
        newest = _NEWEST_BEFORE_A_BIND if _may_bind_after_a_release(desired, ledger) else 0
        if ledger and needs_usage(ledger, safe_mode):
            usage, pods = self._usage_snapshot(began, ledger, offers, pods, safe_mode)
            gpu_processes = self._gpu_processes(scan, ledger)
            active = None if isinstance(pods, Unknown) else frozenset(uid for uid, pod in pods.items() if not pod.ended)
            query = replace(_query(gpu_processes, ledger, newest), pods=True, active=active)
            processes = self._privileged.processes(scan, replace(query, afresh=began >= timers.reread_from))
            usage = replace(usage, ended=time.monotonic())
        else:
            usage = None
            gpu_processes, processes = self.users(scan, ledger, newest)
        addresses = [entry.pci for entry in ledger.units.values() if entry.pci] if ledger else []
        drivers = {address: pci.driver_of(scan.view, address) for address in addresses}
        return Observation(
            now=time.time(),
            clock=time.monotonic(),
            random_id=os.urandom(8).hex(),
            capabilities=self._capabilities(),
            inventory=scan.inventory,
            pci_on_vfio=frozenset(address for address, driver in drivers.items() if pci.is_vfio(driver)),
            desired=desired,
            hold_objects=hold_objects,
            ledger=ledger,
            releases=self._releases(),
            safe_mode=safe_mode,
            journaled=self._journal_writer.last_sequence(),
            hold_specs=hold_specs,
            files_present=present,
            files_current=frozenset(
                key
                for key, a in allocations.items()
                if a.has_files and self._slices.is_current(a) and self._privileged.has_files(a, scan)
            ),
            offers=offers,
            checkpoint=checkpoint,
            pods=pods,
            gpu_processes=gpu_processes,
            usage=usage,
            processes=processes,
            forced_releases=self._forced_releases(),
            timers=timers,
            eviction_errors=eviction_errors,
            mps=mps_gpus(self._settings),
            reports=self._reports(),
            kubelet_version=self._api.kubelet_version if self._api else "",
            systemd_slices=slices,
            memory=read_host_memory(self._settings.kernel_root),
            journal_full=self._journal_is_full(),
            prepared=self._prepared(scan),
            attach_requests=requests,
            reset_peers=self.maintenance.reset_peers(scan),
            reset_blockers=self.maintenance.reset_blockers(scan, timers.to_check),
            mig_configs=self.maintenance.mig_configs(),
            pci_with_driver=frozenset(address for address, driver in drivers.items() if driver),
        )

    def _requested_in_files(self, ledger: Ledger | None) -> DesiredState:
        """`release` says who it is before it removes a hold's file, so that is read second."""
        desired = read_desired_state(self._paths)
        return replace(desired, released_by=read_release_requests(self._paths, ledger))

    def _prepared(self, scan: Scan) -> tuple[PreparedClaim, ...] | Unknown:
        try:
            return tuple(read_prepared(self._paths.claims, scan.view.boot_id()).values())
        except (stored.DamagedError, OSError) as error:
            return Unknown(describe(error))

    def _journal_is_full(self) -> bool:
        try:
            return not self._journal_writer.make_room()
        except OSError:  # On a full disk the journal cannot be rewritten, and releases must go on all the same.
            return True

    def _reports(self) -> tuple[PluginReport, ...]:
        try:
            return (*live_reports(self._settings), *live_reports(self._settings, Owner.DRA))
        except (stored.DamagedError, OSError):  # No move depends on the reports.
            return ()

    def users(self, scan: Scan, ledger: Ledger | None, newest: int = 0) -> tuple[GpuProcesses, Processes]:
        """The processes on each GPU, and those of holds.

        This is polled between reconciles too, because no event reports a new process. Each process is read only once,
        so the polling also leaves few to read when a move begins.
        """
        gpu_processes = self._gpu_processes(scan, ledger)
        return gpu_processes, self._privileged.processes(scan, _query(gpu_processes, ledger, newest))

    def blind_spots(self, scan: Scan, observed: Observation) -> tuple[str, ...]:
        processes = (
            [f"the host's processes: {observed.processes.why}"] if isinstance(observed.processes, Unknown) else []
        )
        return (*processes, *self._gpu_process_reader.blind_spots(scan, observed.gpu_processes))

    def _gpu_processes(self, scan: Scan, ledger: Ledger | None) -> GpuProcesses:
        gpu_processes = self._gpu_process_reader.read(scan)
        # Nothing runs on a GPU that a working driver does not have. With a faulty driver, that is unknown.
        if ledger and (scan.inventory is None or scan.inventory.warnings):
            listed = {gpu.id for gpu in scan.inventory.gpus} if scan.inventory else set()
            for gpu_id in {atom(name).gpu for name in ledger.units} - listed:
                gpu_processes[gpu_id] = Unknown(f"the driver does not answer for {gpu_id}")
        return gpu_processes

    def _usage_snapshot(
        self, began: float, ledger: Ledger, offers: tuple[Offer, ...] | Unknown, pods: Pods, safe_mode: bool
    ) -> tuple[UsageSnapshot, Pods]:
        """Also lists the pods again while a unit leaves a kubelet plugin, because the watch may be behind."""
        usage = UsageSnapshot(began=began, ended=began, pod_resources=_NO_KUBERNETES, allocatable=_NO_KUBERNETES)
        if self._api is None:
            return usage, pods
        old_owners = {entry.owner for entry in ledger.units.values() if entry.leaving_since}
        if safe_mode or old_owners:
            live = known_or(offers, ())
            own_dra = any(offer.kubelet_plugin == Owner.DRA for offer in live)
            listing, others = self._privileged.pod_resources([offer.instance for offer in live], own_dra=own_dra)
            allocatable: dict[str, int] | Unknown
            try:
                allocatable = self._api.allocatable()  # A wrong node name fails here, but would list no pods below.
            except ApiError as error:
                allocatable = pods = Unknown(str(error), error.code)
            else:
                pods, next_list_in = self._pod_lists.read(self._api.pods.all, pods)
                usage = replace(usage, next_list_in=next_list_in)
            usage = replace(usage, pod_resources=listing, allocatable=allocatable, foreign_plugins=others)
        if Owner.DRA in old_owners:
            published, claims = self._dra_usage(self._api, pods)
            usage = replace(usage, published=published, claims=claims)
        return usage, pods

    def _dra_usage(self, api: Api, pods: Pods) -> tuple[frozenset[str] | Unknown, tuple[Claim, ...] | Unknown]:
        """The devices in this node's ResourceSlices, and the claims that its pods have on it.

        The DRA driver refuses to prepare a leaving GPU for a pod that this has missed because it came too late.
        """
        self._pod_claims = self._pod_claims or PodClaims(api.client)
        try:
            slices = ResourceSlices.of_node(api.client, api.node).all()[0].values()
            claims = self._pod_claims.read(known_or(pods, {}).values())
        except ApiError as error:
            if error.code == 404:  # The cluster has no DRA.
                return frozenset(), ()
            return Unknown(str(error)), Unknown(str(error))
        published = frozenset(name for one in slices for name in one.devices if not is_placeholder(name))
        return published, pods if isinstance(pods, Unknown) else tuple(c for c in claims if c.node == api.node)

    def _forced_releases(self) -> frozenset[str]:
        """A request counts only while its command runs, so it cannot force a later release."""
        requests = list_folder(self._paths.forced, "*.force")
        return frozenset(path.stem for path in requests if read_live(path) is not None)

    def _releases(self) -> tuple[Release, ...] | Unknown:
        try:
            found = stored.load(self._paths.releases, Releases)
        except (stored.DamagedError, IsADirectoryError, PermissionError) as error:
            log.error("%s", describe(error))
            return Unknown(describe(error))
        return found.releases if found else ()

    def _capabilities(self) -> Capabilities:
        settings, cap = self._settings, self._settings.cdi_max_version
        specs_error = None
        if cap != "auto" and not allows(cap, HOLD_CDI_VERSION):
            specs_error = f"a hold's spec needs CDI {HOLD_CDI_VERSION}, and --cdi-max-version is {cap}; raise it"
        missing_privileges = self._privileged.missing_privileges()
        repairs = RepairLimits(
            per_day=settings.auto_repair_limit,
            max_faulty=settings.auto_repair_max_faulty,
            delay=2 * settings.scan_interval + 1,
        )
        return Capabilities(
            kubernetes=not settings.no_kubernetes,
            evicts=not settings.no_eviction,
            missing_privileges=missing_privileges,
            specs_error=specs_error,
            own_pod=settings.own_pod,
            stuck_after=settings.stuck_after,
            limits_error=self._slices.systemd.unavailable(),
            memory_reserve=settings.memory_reserve,
            unassigned=Owner.KUBERNETES if missing_privileges else Owner(settings.unassigned),
            node=self._api.node if self._api else "",
            resets=not settings.helper_socket,
            mig_if_busy=settings.mig_if_busy if settings.mig_manager else "",
            repairs=repairs if settings.auto_repair else None,
        )


def _may_bind_after_a_release(desired: DesiredState, ledger: Ledger | None) -> bool:
    """A terminating hold does not count, because the usage snapshot that ends its release rereads every process."""
    if ledger is None or ledger.terminating or not ledger.released:
        return False
    settled = {key for key, allocation in ledger.allocations.items() if allocation.has_files} | ledger.ended.keys()
    refused = list(ledger.refused.values())
    return any(assignment.id not in settled and assignment not in refused for assignment in desired.assignments)


def _query(gpu_processes: GpuProcesses, ledger: Ledger | None, newest: int) -> ProcessQuery:
    pids = frozenset(process.pid for on_gpu in gpu_processes.values() for process in known_or(on_gpu, ())) - {HIDDEN}
    return ProcessQuery(
        pids, newest=newest, without_marks=ledger is None or not (ledger.terminating or ledger.released)
    )
