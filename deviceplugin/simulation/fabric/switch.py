"""Which GPU is attached to which host, and the tasks that plug one in or pull it out."""

import itertools
import os
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.model.inventory import pci_address
from deviceplugin.simulation.fabric.folder import FabricFolder, Move
from deviceplugin.simulation.machine import Card, SharedState
from deviceplugin.simulation.tree import changing

Action = Literal["attach", "detach"]
MODEL, MEMORY_MIB, _COMPUTE_CAPABILITY = "NVIDIA L40S", 46068, (8, 9)  # as in the host `pcie`
_HANG_SECONDS = 0.02


class Options(Struct, frozen=True):
    """How the simulated fabric behaves, and which of Redfish's optional features it has."""

    gpus: int = 4
    zones: Mapping[str, Sequence[str]] = {}  # the nodes that each reaches; GPUs are dealt out in turn
    attach_seconds: float = 0
    detach_seconds: float = 0
    retry_after: int | None = None
    session_seconds: float = 1800
    page_size: int = 50
    actions: bool = True
    tasks: bool = True
    expand: bool = True
    tls: bool = False
    port: int = 0


class System(Struct, frozen=True):
    """A host that the fabric reaches. Without a root, only the fabric knows of an attach."""

    node: str
    root: Path | None = None
    proc_root: Path = Path("/proc")

    def uuids(self) -> list[str]:
        if self.root is None:
            return []
        if not (state := SharedState(self.root)).path.exists():
            fix = f"run `gpuplug simulate create --simulate empty --simulate-root {self.root}`"
            raise BadInputError(f"{self.root} holds no simulated host", fix)
        return [card.uuid for card in state.read().gpus]

    def plug(self, card: Card) -> None:
        if self.root is None:
            return
        with changing(SharedState(self.root)) as machine:
            minors = {other.minor for other in machine.gpus}
            addresses = {pci_address(other.pci) for other in machine.gpus if other.pci}
            ports = (f"{1 + n // 255:04x}:{1 + n % 255:02x}:00.0" for n in itertools.count())
            minor = next(n for n in itertools.count() if n not in minors)
            pci = next(port for port in ports if port not in addresses)
            machine.hot_plugs += 1
            machine.gpus.append(
                replace(card, minor=minor, pci=pci, hot_plug=machine.hot_plugs, persistent=machine.persistenced)
            )

    def pull(self, uuids: tuple[str, ...]) -> tuple[str | None, tuple[int, ...]]:
        """Removes the card even if it is in use. Returns the driver and the live processes that it had."""
        if self.root is None:
            return None, ()
        with changing(SharedState(self.root)) as machine:
            card = next((card for card in machine.gpus if card.uuid in uuids), None)
            if card is None:
                return None, ()
            machine.gpus.remove(card)
        return card.bound_to, tuple(p.pid for p in card.processes if os.path.exists(f"{self.proc_root}/{p.pid}"))


class Block(Struct):
    """A GPU of the fabric, which Redfish calls a resource block."""

    id: str
    zone: str
    node: str | None = None
    composing: bool = False

    @property
    def uuid(self) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, self.id)}"

    @property
    def wrong_uuid(self) -> str:
        return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'not {self.id}')}"


class Task(Struct):
    """An attach or a detach that has begun."""

    id: str
    ended: threading.Event
    failure: str = ""


class ConflictError(Exception):
    """The GPU's state does not allow the attach or detach."""


class Switch:
    """The fabric's state. Callers hold `lock`, so that what they have checked is still true when they start a task."""

    def __init__(self, folder: FabricFolder, systems: Sequence[System], options: Options) -> None:
        self.folder, self.options = folder, options
        self.lock = threading.Lock()
        self.systems = {system.node: system for system in systems}
        if len(self.systems) < len(systems):
            raise BadInputError("two systems have the same node name", "give each its own")
        self.zones = options.zones or {"zone-0": tuple(self.systems)}
        for zone, nodes in self.zones.items():
            if unknown := sorted(set(nodes) - self.systems.keys()):
                raise BadInputError(f"zone {zone} names the node {unknown[0]!r}, which is no system", "add it as one")
        names = list(self.zones)
        self.blocks = {f"gpu-{n}": Block(f"gpu-{n}", names[n % len(names)]) for n in range(options.gpus)}
        left_attached = {card: system.node for system in systems for card in system.uuids()}
        for block in self.blocks.values():
            block.node = left_attached.get(block.uuid) or left_attached.get(block.wrong_uuid)
        self.tasks: dict[str, Task] = {}
        self._closed = threading.Event()

    def start(self, action: Action, block: Block, node: str) -> Task:
        now = time.time()
        move = Move(action=action, gpu=block.id, node=node, outcome="refused", started=now, ended=now)
        if objection := self._objection(action, block, node):
            self.folder.note(move)
            raise ConflictError(f"{block.id} {objection}")
        block.composing = True
        task = Task(str(len(self.tasks) + 1), threading.Event())
        self.tasks[task.id] = task
        threading.Thread(target=self._run, args=(task, block, move), daemon=True).start()
        return task

    def _objection(self, action: Action, block: Block, node: str) -> str | None:
        if block.composing:
            return "is being composed"
        if action == "detach":
            return None if block.node == node else "is no part of this system"
        if block.node:
            return "is in use"
        return None if node in self.zones[block.zone] else "is in another zone than this system"

    def _run(self, task: Task, block: Block, move: Move) -> None:
        self._closed.wait(self.options.attach_seconds if move.action == "attach" else self.options.detach_seconds)
        while self.folder.has("hang", block.id) and not self._closed.is_set():
            self._closed.wait(_HANG_SECONDS)
        with self.lock:
            try:
                move = self._carry_out(move, block)
            except (GpuplugError, OSError) as error:
                task.failure = describe(error)
            block.composing = False
            if not self._closed.is_set():
                self.folder.note(replace(move, outcome="failed" if task.failure else "done", ended=time.time()))
            task.ended.set()

    def _carry_out(self, move: Move, block: Block) -> Move:
        system = self.systems[move.node]
        if self._closed.is_set() or self.folder.has(f"fail-{move.action}", block.id):
            raise GpuplugError(f"the switch could not {move.action} {block.id}")
        if move.action == "detach":
            bound_to, pids = system.pull((block.uuid, block.wrong_uuid))
            block.node = None
            return replace(move, bound_to=bound_to, pids=pids)
        if not self.folder.has("no-show", block.id):
            shown = block.wrong_uuid if self.folder.has("wrong-uuid", block.id) else block.uuid
            system.plug(Card(uuid=shown, name=MODEL, memory_mib=MEMORY_MIB, compute_capability=_COMPUTE_CAPABILITY))
        block.node = system.node
        return move

    def close(self) -> None:
        with self.lock:
            self._closed.set()
