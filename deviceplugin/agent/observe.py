"""Gathers everything that a pass decides on."""

import logging
import os
import time

from msgspec.structs import replace

from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.gpu_processes import GpuProcessReader
from deviceplugin.agent.host_memory import read_host_memory
from deviceplugin.agent.ledger_file import LedgerFile
from deviceplugin.agent.planner.observation import Capabilities, Observation, Timers, needs_usage
from deviceplugin.agent.privileged.hold_files import HOLD_CDI_VERSION, HoldFiles
from deviceplugin.agent.privileged.operations import PrivilegedOperations
from deviceplugin.agent.slice_cache import SliceCache
from deviceplugin.cdi.spec import allows
from deviceplugin.errors import describe
from deviceplugin.gpu import pci
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.files import list_folder
from deviceplugin.host.live import read_live
from deviceplugin.kube.api import Api
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.resources import Claims, ResourceSlices
from deviceplugin.kube.watch import Watch
from deviceplugin.model.assignments import DesiredState
from deviceplugin.model.atoms import atom
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.claims import Claim, PreparedClaim
from deviceplugin.model.evidence import (
    HIDDEN,
    CheckpointView,
    GpuProcesses,
    Pod,
    Pods,
    Processes,
    ProcessQuery,
    Unknown,
    UsageSnapshot,
)
from deviceplugin.model.ledger import Ledger, Offer, Release, Releases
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
    def __init__(
        self,
        settings: Settings,
        nvml: Nvml,
        root: PrivilegedOperations,
        slices: SliceCache,
        journal_writer: JournalWriter,
        cluster: tuple[Api, Watch[Pod]] | None,
    ) -> None:
        self._settings = settings
        self._paths = Paths(settings)
        self._ledger_file = LedgerFile(self._paths)
        self._context_reader = GpuProcessReader(nvml, root, settings.proc_root)
        self._root = root
        self._slices = slices
        self._journal_writer = journal_writer
        self._hold_files = HoldFiles(self._paths)
        self._cluster = cluster

    def observe(
        self, scan: Scan, timers: Timers, eviction_errors: dict[str, str], wishes: dict[str, AttachRequest] | Unknown
    ) -> Observation:
        """The order matters: a pod that slips past one source is then caught by a later one."""
        began, paths, settings = time.monotonic(), self._paths, self._settings
        ledger, marker = self._ledger_file.load(), os.path.lexists(paths.marker)
        allocations = ledger.allocations if ledger else {}
        departed = {departure.allocation.id for departure in ledger.terminating} if ledger else set()
        described = self._ledger_file.completed(self._hold_files.described())
        present = self._hold_files.present({*allocations, *departed, *described})
        slices = self._slices.existing()
        offers = live_offers(paths)
        checkpoint: CheckpointView | Unknown = _NO_KUBERNETES
        pods: Pods = _NO_KUBERNETES
        if self._cluster:
            checkpoint, pods = self._root.checkpoint(), self._cluster[1].objects
        wanted, look = read_desired_state(paths), None
        # An old process can have become a released hold's job by `exec`, which matters before the next hold binds.
        newest = _NEWEST_BEFORE_A_BIND if _may_bind_after_a_release(wanted, ledger) else 0
        if ledger and needs_usage(ledger, marker):
            look, pods = self._round(began, ledger, offers, pods, marker)
            contexts = self._contexts(scan, ledger)
            active = None if isinstance(pods, Unknown) else frozenset(uid for uid, pod in pods.items() if not pod.ended)
            query = replace(_query(contexts, ledger), pods=True, afresh=began >= timers.afresh_from, active=active)
            processes = self._root.processes(scan, replace(query, newest=newest))
            look = replace(look, ended=time.monotonic())
        else:
            contexts, processes = self.users(scan, ledger, newest)
        addresses = [unit.pci for unit in ledger.units.values() if unit.pci] if ledger else []
        drivers = {address: pci.driver_of(scan.view, address) for address in addresses}
        return Observation(
            now=time.time(),
            clock=time.monotonic(),
            fresh_epoch=os.urandom(8).hex(),
            capabilities=self._abilities(),
            inventory=scan.inventory,
            vfio=frozenset(address for address, driver in drivers.items() if pci.is_vfio(driver)),
            wanted=wanted,
            ledger=ledger,
            releases=self._releases(),
            marker=marker,
            journaled=self._journal_writer.last_sequence(),
            described=described,
            files_present=present,
            files_current=frozenset(
                key
                for key, a in allocations.items()
                if a.state != "waiting" and self._slices.is_current(a) and self._root.has_files(a, scan)
            ),
            offers=offers,
            checkpoint=checkpoint,
            pods=pods,
            contexts=contexts,
            usage=look,
            processes=processes,
            forced=self._forced(),
            timers=timers,
            eviction_errors=eviction_errors,
            mps=mps_gpus(settings),
            reports=self._reports(),
            slices=slices,
            memory=read_host_memory(settings.kernel_root),
            journal_full=self._journal_is_full(),
            prepared=self._prepared(scan),
            wishes=wishes,
            bound=frozenset(filter(drivers.get, drivers)),
        )

    def _prepared(self, scan: Scan) -> tuple[PreparedClaim, ...] | Unknown:
        try:
            return tuple(read_prepared(self._paths.claims, scan.view.boot_id()).values())
        except (stored.DamagedError, OSError) as error:
            return Unknown(describe(error))

    def _journal_is_full(self) -> bool:
        try:
            return not self._journal_writer.make_room()
        except OSError:  # on a full disk it cannot be rewritten; releases must go on all the same
            return True

    def _reports(self) -> tuple[PluginReport, ...]:
        try:
            return (*live_reports(self._settings), *live_reports(self._settings, Owner.DRA))
        except (stored.DamagedError, OSError):  # they only add to the status
            return ()

    def users(self, scan: Scan, ledger: Ledger | None, newest: int = 0) -> tuple[GpuProcesses, Processes]:
        """Asked between passes too: nothing tells when a process starts, and a hand-over then reads only new ones."""
        contexts = self._contexts(scan, ledger)
        return contexts, self._root.processes(scan, replace(_query(contexts, ledger), newest=newest))

    def blind_spots(self, scan: Scan, seen: Observation) -> tuple[str, ...]:
        processes = [f"the host's processes: {seen.processes.why}"] if isinstance(seen.processes, Unknown) else []
        return (*processes, *self._context_reader.blind_spots(scan, seen.contexts))

    def _contexts(self, scan: Scan, ledger: Ledger | None) -> GpuProcesses:
        contexts = self._context_reader.read(scan)
        # A GPU that a sound driver does not have runs nothing. Otherwise nobody knows.
        if ledger and (scan.inventory is None or scan.inventory.warnings):
            listed = {gpu.id for gpu in scan.inventory.gpus} if scan.inventory else set()
            for gpu_id in {atom(name).gpu for name in ledger.units} - listed:
                contexts[gpu_id] = Unknown(f"the driver does not answer for {gpu_id}")
        return contexts

    def _round(
        self, began: float, ledger: Ledger, offers: tuple[Offer, ...] | Unknown, pods: Pods, marker: bool
    ) -> tuple[UsageSnapshot, Pods]:
        look = UsageSnapshot(began=began, ended=began, pod_resources=_NO_KUBERNETES, allocatable=_NO_KUBERNETES)
        if self._cluster is None:
            return look, pods
        api = self._cluster[0]
        if marker or any(unit.leaving_since for unit in ledger.units.values()):
            live = () if isinstance(offers, Unknown) else offers
            own_dra = any(offer.kubelet_plugin == Owner.DRA for offer in live)
            listing, others = self._root.pod_resources([offer.instance for offer in live], own_dra=own_dra)
            allocatable: dict[str, int] | Unknown
            try:
                allocatable = api.allocatable()  # also proves the node's name
                pods = api.pods()[0]
            except ApiError as error:
                allocatable = pods = Unknown(str(error))
            look = replace(look, pod_resources=listing, allocatable=allocatable, foreign_plugins=others)
        if any(unit.leaving_since and unit.owner == Owner.DRA for unit in ledger.units.values()):
            published, claims = _on_dra(api)
            look = replace(look, published=published, claims=claims)
        return look, pods

    def _forced(self) -> frozenset[str]:
        """A request counts only while its command runs, so it cannot force a later release."""
        return frozenset(
            path.stem for path in list_folder(self._paths.forced, "*.force") if read_live(path) is not None
        )

    def _releases(self) -> tuple[Release, ...] | Unknown:
        try:
            found = stored.load(self._paths.releases, Releases)
        except (stored.DamagedError, IsADirectoryError, PermissionError) as error:
            log.error("%s", describe(error))
            return Unknown(describe(error))
        return found.releases if found else ()

    def _abilities(self) -> Capabilities:
        settings, cap = self._settings, self._settings.cdi_max_version
        no_specs = None
        if cap != "auto" and not allows(cap, HOLD_CDI_VERSION):
            no_specs = f"a hold's spec needs CDI {HOLD_CDI_VERSION}, and --cdi-max-version is {cap}; raise it"
        own_pod = (
            f"{settings.pod_namespace}/{settings.pod_name}" if settings.pod_namespace and settings.pod_name else None
        )
        lacking = self._root.lacking()
        return Capabilities(
            kubernetes=not settings.no_kubernetes,
            unprivileged=lacking,
            no_specs=no_specs,
            own_pod=own_pod,
            stuck_after=settings.stuck_after,
            no_slices=self._slices.slices.unavailable(),
            memory_reserve=settings.memory_reserve,
            unassigned=Owner.KUBERNETES if lacking else settings.unassigned,
            node=self._cluster[0].node if self._cluster else "",
        )


def _may_bind_after_a_release(wanted: DesiredState, ledger: Ledger | None) -> bool:
    """While a hold is leaving, the reading that ends its release covers every process."""
    if ledger is None or ledger.terminating or not ledger.released:
        return False
    settled = {key for key, allocation in ledger.allocations.items() if allocation.state != "waiting"}
    refused = [refusal.assignment for refusal in ledger.refusals.values()]
    return any(assignment.id not in settled and assignment not in refused for assignment in wanted.assignments)


def _query(contexts: GpuProcesses, ledger: Ledger | None) -> ProcessQuery:
    known = (listed for listed in contexts.values() if not isinstance(listed, Unknown))
    pids = frozenset(context.pid for listed in known for context in listed) - {HIDDEN}
    return ProcessQuery(pids, without_marks=ledger is None or not (ledger.terminating or ledger.released))


def _on_dra(api: Api) -> tuple[frozenset[str] | Unknown, tuple[Claim, ...] | Unknown]:
    """Slices first: a claim that is allocated after their devices are gone is one that Prepare refuses."""
    try:
        slices = ResourceSlices.of_node(api.client, api.node).all()[0].values()
        claims = tuple(claim for claim in Claims(api.client).allocated() if claim.node == api.node)
    except ApiError as error:
        if error.code == 404:  # a cluster without DRA
            return frozenset(), ()
        return Unknown(str(error)), Unknown(str(error))
    return frozenset(name for one in slices for name in one.devices), claims
