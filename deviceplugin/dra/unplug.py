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
    """Unbinds each released fabric GPU from its kernel driver, and never a later GPU at the same PCI address."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._failures: dict[str, tuple[float, str]] = {}  # by GPU, when to try again and what went wrong
        self._unbound: set[str] = set()

    def unplug(self, scan: Scan, owners: Owners) -> dict[str, str]:
        """Call under the preparer's lock. Returns, by GPU, why it still has its driver."""
        bound = {uuid: pci for uuid, pci in owners.unplugging if pci and driver_of(scan.view, pci)}
        # Once a GPU is unbound, whatever has its address is another GPU, unless NVML names it as the same one.
        still_unbound = self._unbound.difference(answering_gpus(scan))
        self._unbound = {uuid for uuid, _ in owners.unplugging if uuid not in bound or uuid in still_unbound}
        due, now = bound.keys() - self._unbound, time.monotonic()
        self._failures = {uuid: (at, why) for uuid, (at, why) in self._failures.items() if uuid in due and now < at}
        for uuid in sorted(due - self._failures.keys()):
            try:
                self._unplug(uuid, bound[uuid], scan)
            except (GpuplugError, OSError) as error:
                why = f"it cannot be readied for its detach: {describe(error)}"
                self._failures[uuid] = time.monotonic() + _RETRY_SECONDS, why
        return {uuid: why for uuid, (_, why) in self._failures.items()}

    def _unplug(self, uuid: str, pci: str, scan: Scan) -> None:
        if _has_successor(uuid, pci, scan) or _has_successor(uuid, pci, fresh := self._hardware.rescan()):
            return
        gpu = scan.inventory.gpu(uuid) if scan.inventory else None
        self._hardware.unplug(pci, gpu.node if gpu else None, fresh.view)
        self._unbound.add(uuid)
        log.info("%s is ready to be detached", uuid)
        request_clear(scan.settings, [uuid], "reset")  # if the GPU returns, it does so without its faults
        self._hardware.rescan()


def answering_gpus(scan: Scan) -> dict[str, str | None]:
    """The PCI address of each GPU that the driver answers for."""
    return {gpu.id: gpu.pci for gpu in scan.inventory.gpus if gpu.responds} if scan.inventory else {}


def _has_successor(uuid: str, pci: str, scan: Scan) -> bool:
    """Whether another GPU has this address now. The fabric reuses addresses."""
    return any(address == pci and other != uuid for other, address in answering_gpus(scan).items())
