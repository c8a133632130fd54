"""Which GPU an excluded index means. Indexes shift when a GPU drops out, and can change at a reboot."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from deviceplugin.model.inventory import Inventory
from deviceplugin.model.known import Pin
from deviceplugin.model.owners import Owner
from deviceplugin.sharing.shapes import is_named


def follow_pins(
    pins: Mapping[str, Pin], inventory: Inventory, excluded: Collection[str], kubelet_plugin: Owner
) -> dict[str, Pin]:
    """An index keeps the GPU that it first matched, for as long as any kubelet plugin excludes it."""
    wanted = [name for name in excluded if name.isdecimal()]
    followed = {}
    for index, pin in pins.items():
        if index not in wanted and (others := tuple(name for name in pin.kubelet_plugins if name != kubelet_plugin)):
            followed[index] = replace(pin, kubelet_plugins=others)
    gpu_ids = {index: _successor(index, pin, inventory) or pin.gpu for index, pin in pins.items()}
    # While no GPU answers, the indexes are those of an earlier time.
    due = wanted if any(gpu.responds for gpu in inventory.gpus) else [index for index in wanted if index in pins]
    for index, gpu_id in pin_exclusions(inventory, due, gpu_ids).items():
        pin, gpu = pins.get(index, Pin(gpu_id)), inventory.gpu(gpu_id)
        if gpu:
            peers = {*pin.peers, *(other.id for other in inventory.gpus)}
            pin = replace(pin, gpu=gpu_id, pci=gpu.pci or pin.pci, peers=tuple(sorted(peers)))
        followed[index] = replace(pin, kubelet_plugins=tuple(sorted({*pin.kubelet_plugins, kubelet_plugin})))
    return dict(sorted(followed.items()))


def pin_exclusions(inventory: Inventory, wanted: Collection[str], pinned: dict[str, str]) -> dict[str, str]:
    """Each exclusion's GPU. Once found it is kept, because indexes shift when a GPU drops out."""
    working_last = sorted(inventory.gpus, key=lambda gpu: gpu.responds)  # A working GPU may have a lost one's index.
    found = {name: gpu.id for name in wanted for gpu in working_last if is_named(gpu, (name,))}
    return {name: pinned.get(name) or found[name] for name in wanted if name in pinned or name in found}


def _successor(index: str, pin: Pin, inventory: Inventory) -> str | None:
    """The new GPU that has taken the place of an excluded one: its slot, or else its index."""
    if inventory.gpu(pin.gpu):
        return None
    newcomers = [gpu for gpu in inventory.gpus if gpu.responds and gpu.id not in pin.peers]
    in_slot = [gpu.id for gpu in newcomers if gpu.pci and gpu.pci == pin.pci]
    at_index = [gpu.id for gpu in newcomers if gpu.index == index]
    return next(iter(in_slot or at_index), None)
