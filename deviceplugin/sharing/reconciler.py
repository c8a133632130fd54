"""Gathers what `allocation.reshape` decides on, and stores what it decides."""

import contextlib
import functools
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from deviceplugin.host.files import FileIdentity, identity
from deviceplugin.host.live import read_live
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from deviceplugin.kubelet.checkpoint import FILE_NAME, CheckpointError, decode_checkpoint, read_checkpoint
from deviceplugin.model.atoms import Atom, atom, atom_of
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.owners import Owner, Owners, units_of
from deviceplugin.model.sharing import Mode, ShapeMemory, Shapes
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import shapes_file
from deviceplugin.sharing.reshape import Decision, Held, Sight, blockers, decide
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import other_plugins
from deviceplugin.state.paths import Paths
from deviceplugin.state.remembered import Remembered


class ShapeReconciler:
    def __init__(self, settings: Settings, instance: str) -> None:
        self._file = Remembered(shapes_file(settings), ShapeMemory(1))
        self._instance = instance
        self._looks_ended: dict[tuple[str, str], float] = {}  # by pod and kubelet, since when
        self.decision = Decision(self._file.value)
        self.waiting = False  # for time to pass

    def in_force(
        self, wanted: Shapes, inventory: Inventory, settings: Settings, owners: Owners, view: HostView
    ) -> Shapes:
        clock, last, self.waiting = time.monotonic(), self.decision, False
        # Other plugins first, and the ledger last: what has left an earlier source is then in a later one.
        settled = {*last.live} >= {s for shape in wanted.values() for s in shape if owners.may_offer(atom(s.atom))}
        rivals = () if settled else self._rivals(settings)
        held, doubt = _held(settings.plugin_dir, identity(Path(settings.plugin_dir, FILE_NAME)), inventory)
        blocking = blockers(wanted, last.memory, held)
        ended = self._ended(blocking, clock, settings, view)
        blind = ended.why if isinstance(ended, Unknown) else None
        stale = frozenset(() if isinstance(ended, Unknown) else ended) | _given_away(blocking, settings)
        devices = frozenset(name for gpu in inventory.gpus for name in (gpu.id, *(i.uuid for i in gpu.instances)))
        self.decision = decide(
            wanted,
            last,
            Sight(
                clock=clock,
                owners=owners,
                devices=devices,
                held=held,
                doubt=doubt,
                ended=stale,
                blind=blind,
                rivals=rivals,
            ),
        )
        self.waiting |= bool(self.decision.withdrawn)
        self._file.keep(self.decision.memory, matters=False)
        return self.decision.offered

    def _rivals(self, settings: Settings) -> tuple[tuple[str, str, Atom], ...]:
        others = other_plugins(Paths(settings), self._instance)
        self.waiting |= bool(others)
        return tuple((name, d.id, atom(d.atom)) for o in others for name, listed in o.resources.items() for d in listed)

    def _ended(self, entries: list[Held], now: float, settings: Settings, view: HostView) -> list[Held] | Unknown:
        """Our own test, for a node without an agent. An agent knows more, and is asked for a move instead."""
        since, self._looks_ended = self._looks_ended, {}
        if not entries or _has_agent(settings):
            return []
        from deviceplugin.sharing.ended_pods import ended_pods  # seldom needed, and it would delay every start

        ended, self._looks_ended = ended_pods(entries, since, now, settings, view)
        if isinstance(ended, Unknown):
            return ended
        self.waiting |= len(ended) < len(self._looks_ended)
        return [entry for entry in entries if entry.pod in ended]


def _has_agent(settings: Settings) -> bool:
    try:
        return read_live(Paths(settings).status) is not None
    except OSError:
        return False


def _given_away(entries: Collection[Held], settings: Settings) -> set[Held]:
    """Except by force, the agent takes a unit from Kubernetes only once its pods have ended."""
    try:
        ledger = stored.load(Paths(settings).ledger, Ledger) if entries else None
    except (stored.DamagedError, OSError):
        return set()
    units = {atom(name): unit for name, unit in ledger.units.items()} if ledger else {}
    emptied = {name for name, unit in units.items() if unit.owner != Owner.KUBERNETES and not unit.forced}
    return {entry for entry in entries if units_of(entry.atom, frozenset(units)) & emptied}


@functools.lru_cache(maxsize=1)
def _held(plugin_dir: str, _identity: FileIdentity | None, inventory: Inventory) -> tuple[tuple[Held, ...], str | None]:
    """The checkpoint's entries, and why they may be incomplete. One that fails its checksum still names holders."""
    checkpoint, doubt, held = None, None, []
    try:
        checkpoint = read_checkpoint(plugin_dir)
    except CheckpointError as error:
        doubt = str(error)
        with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError, RecursionError):
            checkpoint = decode_checkpoint(str(Path(plugin_dir, FILE_NAME))).data
    for entry in (checkpoint and checkpoint.entries) or ():
        if not entry.resource.startswith("nvidia.com/"):
            continue
        uses_mps = False
        with contextlib.suppress(DecodeError):
            uses_mps = "CUDA_MPS_PIPE_DIRECTORY" in ContainerAllocateResponse.FromString(entry.response or b"").envs
        for device_id in entry.ids:
            replica = device_id.partition("::")[2]
            mode: Mode = "mps" if uses_mps else "time-slicing" if replica else "none"
            if (placed := atom_of(device_id, inventory)) and (replica or "0").isdecimal():
                held.append(Held(entry.pod_uid, entry.resource, device_id, placed, mode))
    return tuple(held), doubt
