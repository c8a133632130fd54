"""Feeds events, probes and requests to clear into the health decision, and remembers the outcome."""

import contextlib
import logging
import time
from collections import deque
from pathlib import Path

from deviceplugin.health import policy as health
from deviceplugin.health.files import read_cleared
from deviceplugin.model.atoms import Atom
from deviceplugin.model.health import GpuEvent, HealthMemory
from deviceplugin.model.inventory import Inventory
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.remembered import Remembered

log = logging.getLogger(__name__)

_SOONEST_SECONDS = 0.1  # Without an inventory nothing is assessed, so an overdue return would make a busy loop.


class Health:
    """One kubelet plugin's queue of GPU events, and its file of faults."""

    def __init__(self, path: Path, peer: Path | None = None) -> None:
        """`peer` is the other kubelet plugin's file."""
        self._peer = peer
        self.events: deque[GpuEvent] = deque()
        self.memory = Remembered(path, HealthMemory(1))
        self.known = self.memory.value  # with the peer's lasting faults added
        self._last_logged: list[GpuEvent] = []
        self._assessed_at = 0.0

    def faults(self, inventory: Inventory, settings: Settings) -> dict[Atom, str]:
        events = list(dict.fromkeys(self.events.popleft() for _ in range(len(self.events))))
        for event in events:
            if event not in self._last_logged:
                log.info("%s reports %s", event.atom, event.reason)
        self._last_logged = events or self._last_logged
        # A GPU that has just appeared can send events before a scan lists it, so those stay queued.
        self.events.extend(e for e in events if not any(health.is_about(e, gpu) for gpu in inventory.gpus))
        self._assessed_at = now = time.time()
        cleared = read_cleared(settings)
        self.known = memory = health.assess(self.memory.value, inventory, events, cleared, settings, now)
        if memory.gpus or self.memory.value.gpus:
            self.memory.keep(memory, matters=True)
        with contextlib.suppress(stored.DamagedError, OSError):  # The peer warns of its own file.
            if self._peer and (theirs := stored.load(self._peer, HealthMemory)):
                self.known = health.with_faults_of_peer(memory, theirs, cleared, settings)
        return health.reasons(self.known, inventory, settings)

    def seconds_to_next_return(self) -> float | None:
        due = health.next_return(self.memory.value, self._assessed_at)
        return None if due is None else max(due - time.time(), _SOONEST_SECONDS)
