"""The GPU snapshot: what `serve` and `dra` both decide on, so that they cannot disagree about a GPU.

The agent takes each GPU's faults and exclusion from their reports, which they make from this snapshot.
"""

import time

from msgspec import Struct

from deviceplugin.daemon.exclusions import Exclusions
from deviceplugin.daemon.wake import Waker
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.health.files import faults_file
from deviceplugin.health.monitor import Health
from deviceplugin.health.policy import needing_reset
from deviceplugin.model.atoms import Atom
from deviceplugin.model.health import GpuEvent, HealthMemory
from deviceplugin.model.owners import NOTHING, Owner, Owners
from deviceplugin.settings.table import Settings
from deviceplugin.state.ledger_client import LedgerClient

_RESYNC_SECONDS = 5
_LAYOUT_SECONDS = 60  # for which a GPU that has lost its MIG mode waits for the agent, in case none comes


class GpuSnapshot(Struct, frozen=True, kw_only=True):
    """The node's GPUs at one moment. In the scan's settings, each excluded index is pinned to its GPU."""

    scan: Scan
    owners: Owners
    faults: dict[Atom, str]
    health: HealthMemory  # the history behind `faults`

    @property
    def needs_reset(self) -> tuple[str, ...]:
        inventory = self.scan.inventory
        return needing_reset(self.health, inventory, self.scan.settings) if inventory and self.faults else ()


class GpuObserver:
    """Scans the GPUs, listens for their Xids, follows the ledger, and puts the three together."""

    def __init__(self, settings: Settings, discovery: Discovery, waker: Waker, owner: Owner, instance: str) -> None:
        peer = Owner.DRA if owner == Owner.KUBERNETES else Owner.KUBERNETES
        self.instance = instance
        self.ledger = LedgerClient(settings, instance, owner)
        self._owner, self._waker = owner, waker
        self._health = Health(faults_file(settings, owner), peer=faults_file(settings, peer))
        self._started = False
        self._owners = NOTHING  # of the last snapshot
        self._whole_since: dict[str, float] = {}  # by GPU that has lost its MIG mode
        discovery.nvml.listen(self._on_gpu_event)
        self.scanner = Scanner(discovery, settings, waker.wake, Exclusions(settings, owner).pinned)

    def snapshot(self) -> GpuSnapshot | None:
        """None until the first scan has ended."""
        if self.scanner.current() is None:
            return None
        # A unit can come back from maintenance as other devices, so it is offered only by a scan from after that.
        # The ledger is read first and the scan last, so that the scan cannot be older than the test says.
        owners = self.ledger.owners()
        if self.scanner.is_outdated:
            owners = owners.held_back_by(self._owners)
        scan = self.scanner.current()
        assert scan is not None
        self._owners = owners = self._awaiting_layouts(owners, scan)
        if self._owner == Owner.KUBERNETES:  # a fabric GPU is only ever DRA's
            self.scanner.expect_removal(owners.fabric_gpus)
            scan = scan.without(owners.fabric_gpus)
        self._started = True
        return self.assess(scan, owners)

    def _awaiting_layouts(self, owners: Owners, scan: Scan) -> Owners:
        """A reboot or a new driver can turn MIG off, and a pod that got the whole GPU would keep it from its layout."""
        gpus, now = scan.inventory.gpus if scan.inventory and owners.partitioned else (), time.monotonic()
        whole = (gpu.id for gpu in gpus if gpu.id in owners.partitioned and gpu.responds and not gpu.mig_enabled)
        self._whole_since = {gpu_id: self._whole_since.get(gpu_id, now) for gpu_id in whole}
        waiting = frozenset(
            Atom(gpu_id) for gpu_id, since in self._whole_since.items() if now - since < _LAYOUT_SECONDS
        )
        return owners.held_back_by(Owners(leaving=waiting)) if waiting else owners

    def assess(self, scan: Scan, owners: Owners) -> GpuSnapshot:
        faults = self._health.faults(scan.inventory, scan.settings) if scan.inventory else {}
        return GpuSnapshot(scan=scan, owners=owners, faults=faults, health=self._health.known)

    def warnings(self) -> list[str]:
        """What cannot be read or stored."""
        return [*self.ledger.problems.values(), *filter(None, [self._health.memory.problem])]

    def resync_after(self) -> float:
        """Seconds until a snapshot may differ although no event has come, as when a fault's quiet period ends."""
        return min(_RESYNC_SECONDS, self._health.seconds_to_next_return() or _RESYNC_SECONDS)

    def _on_gpu_event(self, event: GpuEvent | None) -> None:
        if event:
            self._health.events.append(event)
            self._waker.wake()
        if self._started:
            self.scanner.probe()
