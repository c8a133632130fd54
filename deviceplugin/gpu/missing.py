"""What becomes of a GPU that the driver no longer shows: whether it was replaced, and which numbers are still its."""

import os
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.gpu import pci
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import PCI_ADDRESS, Gpu


def driver_bindings(view: HostView) -> dict[str, str]:
    """By PCI address, a name for each GPU's present binding to NVIDIA's kernel driver.

    The driver gives a GPU its minor when it binds it. sysfs makes a new link, with a new inode, for each binding.
    """
    folder, boot = f"{pci.DRIVERS}/{pci.NVIDIA}", view.boot_id()
    bindings = {}
    for address in filter(PCI_ADDRESS.fullmatch, pci.names_in(view, folder)):
        try:
            bindings[address] = f"{boot}/{os.lstat(view.kernel.local(f'{folder}/{address}')).st_ino}"
        except OSError:  # it is being unbound
            continue
    return bindings


def replaced(before: Sequence[Gpu], found: Sequence[Gpu], on_bus: Collection[str]) -> set[str]:
    """The earlier GPUs whose place a new one has taken. A GPU that was here at the same time replaces none."""
    earlier, present = {gpu.id for gpu in before}, {gpu.id for gpu in found}
    missing = [gpu for gpu in before if gpu.id not in present]
    new_addresses = {gpu.pci for gpu in found if gpu.pci and gpu.id not in earlier}
    gone = {gpu.id for gpu in missing if gpu.pci in new_addresses}
    if not earlier & present:  # a virtual machine can come back from a stop with other GPUs at other addresses
        vacated = [gpu.id for gpu in missing if gpu.remembered and gpu.id not in gone and gpu.pci not in on_bus]
        gone.update(vacated[: max(len(found) - len(gone), 0)])
    return gone


def without_stale_numbers(gpu: Gpu, found: Sequence[Gpu], before: Mapping[str, str], now: Mapping[str, str]) -> Gpu:
    """A missing GPU loses its minor, and with it every device node, as soon as that may be another GPU's.

    `before` and `now` are the driver's bindings at the last scan and at this one.
    """
    addresses = {other.pci for other in found if other.pci}
    numbered = {other.pci for other in found if other.minor is not None}
    still_bound = gpu.pci is not None and gpu.pci in now and now[gpu.pci] == before.get(gpu.pci)
    unknown_minors = any(binding != before.get(at) and at not in numbered for at, binding in now.items())
    taken = gpu.pci in addresses or any(other.minor == gpu.minor for other in found)
    if gpu.minor is None or taken or (unknown_minors and not still_bound):
        instances = tuple(replace(instance, capability_nodes=()) for instance in gpu.instances)
        return replace(gpu, minor=None, pci=None if gpu.pci in addresses else gpu.pci, instances=instances)
    return gpu
