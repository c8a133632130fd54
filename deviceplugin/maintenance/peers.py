"""Which GPUs can only be reset together."""

from deviceplugin.model.inventory import NVLINK_SCORE, Gpu, Inventory

_AMPERE = (8, 0)


def reset_peers(inventory: Inventory, *, fabric_manager: bool) -> dict[str, tuple[str, ...]]:
    """By GPU, the others that its reset has to include. A GPU that can be reset alone is left out."""
    groups: dict[str, frozenset[str]] = {}
    dependent = {gpu.id for gpu in inventory.gpus if _needs_its_peers(gpu, fabric_manager=fabric_manager)}
    for first, second, score in inventory.links if dependent else ():
        if score >= NVLINK_SCORE and (first in dependent or second in dependent):
            group = groups.get(first, frozenset({first})) | groups.get(second, frozenset({second}))
            groups |= dict.fromkeys(group, group)
    return {
        gpu_id: tuple(gpu.id for gpu in inventory.gpus if gpu.id in group and gpu.id != gpu_id)
        for gpu_id, group in groups.items()
    }


def _needs_its_peers(gpu: Gpu, *, fabric_manager: bool) -> bool:
    """A GPU that has joined a clique has a Fabric Manager, even if that runs on the switches and not on this host."""
    is_old = gpu.compute_capability is not None and gpu.compute_capability < _AMPERE
    return is_old or not (fabric_manager or gpu.clique)
