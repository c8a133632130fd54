"""From a GPU's plan to what has to be held for it. The agent and `gpuplug mig` decide alike."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.maintenance.mig.placement import Usage, plan_gpu
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.maintenance import LayoutChange
from deviceplugin.model.mig import ConfigEntry, Layout


def plan_change(
    gpu: Gpu, layout: Layout, usage: Usage, inventory: Inventory, reset_peers: Mapping[str, Sequence[str]]
) -> LayoutChange | None:
    """None if a pinned instance is in the way. Raises if the layout can never fit."""
    if (plan := plan_gpu(gpu, layout, usage)) is None:
        return None
    change = LayoutChange(gpu=gpu, layout=layout, plan=plan, remembered=usage.remembered)
    peers = reset_peers.get(gpu.id, ()) if change.needs_reset else ()
    return replace(change, peers=tuple(other for other in inventory.gpus if other.id in peers))


def is_named(gpu: Gpu, entries: Sequence[ConfigEntry] | None) -> bool:
    """Whether a config may apply to a GPU of which only the index is known. None stands for a built-in config."""
    return entries is None or any(one.indexes is None or gpu.index in map(str, one.indexes) for one in entries)


def with_shifted_index(gpus: Sequence[Gpu], entries: Sequence[ConfigEntry]) -> dict[str, str]:
    """The GPUs that a config by index may mistake for another, each with the GPU whose absence is the cause.

    The driver closes the gap that a GPU leaves, and a missing GPU keeps its last index. So one index then shows twice.
    """
    if all(entry.indexes is None for entry in entries):
        return {}
    present = {int(gpu.index): gpu for gpu in gpus if gpu.responds and gpu.index.isdecimal()}
    away = (gpu for gpu in gpus if not gpu.responds and gpu.index in map(str, present))
    if (first := min(away, key=lambda gpu: int(gpu.index), default=None)) is None:
        return {}
    return {gpu.id: first.id for index, gpu in present.items() if index >= int(first.index)}
