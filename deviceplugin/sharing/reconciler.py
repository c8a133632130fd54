"""Observes what `reshape.py` decides on, and stores the shapes that it decides."""

import functools
import time

from deviceplugin.host.live import read_live
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.checkpoint import CheckpointSnapshot, checkpoint_snapshot
from deviceplugin.model.atoms import atom, atom_of
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Ledger, Offer
from deviceplugin.model.owners import Owner, Owners, units_of
from deviceplugin.model.sharing import Mode, ShapeMemory, Shapes
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import shapes_file
from deviceplugin.sharing.reshape import AllocatedId, Decision, Observation, PeerDevice, blockers, decide
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import other_plugins
from deviceplugin.state.paths import Paths
from deviceplugin.state.remembered import Remembered


class ShapeReconciler:
    """Brings each GPU of the device plugin to its wanted shape, as soon as no pod is in the way."""

    def __init__(self, settings: Settings, instance: str) -> None:
        self._file = Remembered(shapes_file(settings), ShapeMemory(1))
        self._instance = instance
        self._absent_since: dict[tuple[str, str], float] = {}  # by pod and kubelet
        self.decision = Decision(self._file.value)
        self.waiting = False  # whether the next decision may differ although no event comes

    def reconcile(
        self, wanted: Shapes, inventory: Inventory, settings: Settings, owners: Owners, view: HostView
    ) -> Decision:
        clock = time.monotonic()
        # The sources are read in the order in which a GPU moves through them: a peer's offer, the checkpoint, the
        # ledger. A GPU that has just left one source is then found in a later one.
        due = {share for shape in wanted.values() for share in shape if owners.may_offer(atom(share.atom))}
        peers = [] if due.issubset(self.decision.live) else other_plugins(Paths(settings), self._instance)
        self.waiting = bool(peers)
        checkpoint = checkpoint_snapshot(settings.plugin_dir, cached=True)
        allocated = _allocated_ids(checkpoint, inventory)
        blocking = blockers(wanted, self.decision.memory, allocated)
        ended = self._ended(blocking, clock, settings, view)
        observation = Observation(
            clock=clock,
            owners=owners,
            devices=frozenset(name for gpu in inventory.gpus for name in (gpu.id, *(i.uuid for i in gpu.instances))),
            allocated=allocated,
            checkpoint_error=checkpoint.error,
            ended=frozenset(() if isinstance(ended, Unknown) else ended) | _on_moved_gpus(blocking, settings),
            pods_error=ended.why if isinstance(ended, Unknown) else None,
            peer_devices=tuple(device for peer in peers for device in _offered_by(peer)),
        )
        self.decision = decide(wanted, self.decision, observation)
        self.waiting |= bool(self.decision.withdrawn)
        self._file.keep(self.decision.memory, matters=False)
        return self.decision

    def _ended(
        self, entries: list[AllocatedId], now: float, settings: Settings, view: HostView
    ) -> list[AllocatedId] | Unknown:
        """The entries whose pods have ended. An agent has better evidence, so with one the offer asks it for a move."""
        earlier, self._absent_since = self._absent_since, {}
        if not entries or _has_agent(settings):
            return []
        from deviceplugin.sharing.ended_pods import ended_pods  # seldom needed, and it would delay every start

        ended, self._absent_since = ended_pods(entries, earlier, now, settings, view)
        if isinstance(ended, Unknown):
            return ended
        self.waiting |= len(ended) < len(self._absent_since)
        return [entry for entry in entries if entry.pod in ended]


def _offered_by(peer: Offer) -> list[PeerDevice]:
    return [PeerDevice(name, d.id, atom(d.atom)) for name, devices in peer.resources.items() for d in devices]


def _has_agent(settings: Settings) -> bool:
    try:
        return read_live(Paths(settings).status) is not None
    except OSError:
        return False


def _on_moved_gpus(entries: list[AllocatedId], settings: Settings) -> set[AllocatedId]:
    """Such entries are stale: except by force, the agent takes a unit from Kubernetes only once its pods have ended."""
    try:
        ledger = stored.load(Paths(settings).ledger, Ledger) if entries else None
    except (stored.DamagedError, OSError):
        return set()
    units = {atom(name): unit for name, unit in ledger.units.items()} if ledger else {}
    emptied = {name for name, unit in units.items() if unit.owner != Owner.KUBERNETES and not unit.forced}
    return {entry for entry in entries if units_of(entry.atom, frozenset(units)) & emptied}


@functools.lru_cache(maxsize=1)
def _allocated_ids(checkpoint: CheckpointSnapshot, inventory: Inventory) -> tuple[AllocatedId, ...]:
    """The entries of a checkpoint that fails its checksum count too, because their pods may well be running."""
    allocated = []
    for entry in checkpoint.entries:
        if not entry.resource.startswith("nvidia.com/"):
            continue
        response = entry.allocate_response
        uses_mps = response is not None and "CUDA_MPS_PIPE_DIRECTORY" in response.envs
        for device_id in entry.ids:
            replica = device_id.partition("::")[2]
            mode: Mode = "time-slicing" if replica else "none"
            if (where := atom_of(device_id, inventory)) and (replica or "0").isdecimal():
                allocated.append(
                    AllocatedId(entry.pod_uid, entry.resource, device_id, where, "mps" if uses_mps else mode)
                )
    return tuple(allocated)
