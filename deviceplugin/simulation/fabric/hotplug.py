"""Putting a card into a running simulated host, and pulling it out."""

import itertools
import os
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import BadInputError
from deviceplugin.model.inventory import pci_address
from deviceplugin.simulation.machine import Card, SharedState
from deviceplugin.simulation.tree import changing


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
