"""What the kernel does when one of the PCI bus's files in sysfs is written."""

import errno
import os
import re

from deviceplugin.gpu.pci import DEVICES, DRIVERS, NVIDIA, is_vfio
from deviceplugin.gpu.sysfs import write_file
from deviceplugin.model.inventory import pci_address
from deviceplugin.simulation.machine import COMPANION_DRIVERS, Card, Companion, Machine, SharedState
from deviceplugin.simulation.tree import changing


def write(state: SharedState, path: str, text: str) -> None:
    if not os.path.exists(f"{state.root}{path}"):
        raise _error(errno.ENOENT)
    if match := re.fullmatch(rf"{DEVICES}/([^/]+)/driver_override", path):
        with changing(state) as machine:
            _device(machine, match[1]).driver_override = text or None
    elif match := re.fullmatch(rf"{DRIVERS}/(([^/]+)/(bind|unbind))", path):
        call, driver, verb = match.groups()
        if isinstance(code := state.read().troubled_calls.get(call), int):
            raise _error(code)
        state.stall(call, "before")
        with changing(state) as machine:
            if verb == "bind":
                _bind(machine, _device(machine, text), driver)
            else:
                _unbind(state, _device(machine, text), driver)
        state.stall(call, "after")
    else:
        write_file(f"{state.root}{path}", text)


def _bind(machine: Machine, device: Card | Companion, driver: str) -> None:
    own = NVIDIA if isinstance(device, Card) else COMPANION_DRIVERS[device.kind]
    if (device.driver_override or own) != driver:  # A VFIO driver takes a device only by its override.
        raise _error(errno.ENODEV)
    if device.bound_to:
        raise _error(errno.EBUSY)
    if is_vfio(driver) and not machine.iommu:
        raise _error(errno.EINVAL)
    device.bound_to = driver


def _unbind(state: SharedState, device: Card | Companion, driver: str) -> None:
    if device.bound_to != driver:
        raise _error(errno.ENODEV)
    if isinstance(device, Card) and driver == NVIDIA and _is_busy(state, device):
        raise _error(errno.EBUSY)
    device.bound_to = None


def _is_busy(state: SharedState, card: Card) -> bool:
    return card.persistent or card.virtual_functions > 0 or state.nvml_is_open()


def _device(machine: Machine, pci: str) -> Card | Companion:
    for card in machine.gpus:
        devices: list[Card | Companion] = [card, *card.companions]
        for device in devices:
            if device.pci and pci_address(device.pci) == pci and card.condition != "gone":
                return device
    raise _error(errno.ENODEV)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
