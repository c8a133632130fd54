"""Readies fabric GPUs for their detach, once the ledger has given them to nobody."""

import logging
import time

from deviceplugin.dra.hardware import Hardware
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.pci import driver_of
from deviceplugin.gpu.scanner import Scan
from deviceplugin.health.files import request_clear
from deviceplugin.model.owners import Owners

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30  # each try closes NVML on the whole node


class Unplugger:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._failures: dict[str, tuple[float, str]] = {}
        self._unbound: set[str] = set()

    def unplug(self, scan: Scan, owners: Owners) -> dict[str, str]:
        """Call under the preparer's lock. Returns, by GPU, why it still has its driver."""
        bound = {uuid: pci for uuid, pci in owners.unplugging if pci and driver_of(scan.view, pci)}
        # Whatever has the address of one that was unbound is another GPU, also before NVML can name it.
        answering = {gpu.id for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.answers}
        self._unbound = {u for u, _ in owners.unplugging if u not in bound or u in self._unbound - answering}
        bound = {uuid: pci for uuid, pci in bound.items() if uuid not in self._unbound}
        now = time.monotonic()
        self._failures = {u: f for u, f in self._failures.items() if u in bound and now - f[0] < _RETRY_SECONDS}
        for uuid in sorted(
            uuid for uuid in bound.keys() - self._failures.keys() if not _has_successor(uuid, bound[uuid], scan)
        ):
            gpu = scan.inventory.gpu(uuid) if scan.inventory else None
            try:
                if not _has_successor(uuid, bound[uuid], fresh := self._hardware.rescan()):
                    self._hardware.unplug(bound[uuid], gpu.node if gpu else None, fresh.view)
                    self._unbound.add(uuid)
                    log.info("%s is ready to be detached", uuid)
                    request_clear(scan.settings, [uuid], "reset")  # it returns without its faults, if ever
                    self._hardware.rescan()
            except (GpuplugError, OSError) as error:
                self._failures[uuid] = time.monotonic(), f"it cannot be readied for its detach: {describe(error)}"
        return {uuid: why for uuid, (_, why) in self._failures.items()}


def _has_successor(uuid: str, pci: str, scan: Scan) -> bool:
    """The fabric reuses addresses."""
    return any(
        gpu.answers and gpu.pci == pci and gpu.id != uuid for gpu in (scan.inventory.gpus if scan.inventory else ())
    )
