"""Whether the device plugin could serve the GPUs once they have their layouts. `sharing/shapes.py` has its rules."""

from collections.abc import Mapping, Sequence

from deviceplugin.errors import BadInputError
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import Layout
from deviceplugin.model.report import PluginReport

_USE_MIXED = "or set the plugin's mig-strategy to mixed"


def check_servable(layouts: Mapping[str, Layout], gpus: Sequence[Gpu], plugin: PluginReport) -> None:
    """Raises for layouts under which the plugin would offer nothing on the whole node."""
    served = [gpu for gpu in gpus if gpu.responds and gpu.id not in plugin.excluded]
    after = {gpu.index: layouts.get(gpu.id) or _present(gpu) for gpu in served}
    if plugin.mig_strategy == "single":
        profiles = {profile for layout in after.values() for profile, count in layout.devices if count}
        if len({layout.enabled for layout in after.values()}) > 1 or len(profiles) > 1:
            problem = "mig-strategy is single, and the GPUs would differ in their MIG mode or their profiles"
            raise BadInputError(problem, f"give them all the same profile, {_USE_MIXED}")
    with_mig = [index for index, layout in after.items() if layout.enabled]
    if plugin.uses_mps and plugin.mig_strategy != "mixed" and with_mig:
        problem = f"sharing.mps cannot share GPU {with_mig[0]} once it has MIG on"
        raise BadInputError(problem, f"use timeSlicing, {_USE_MIXED}")


def strategy_warning(layouts: Mapping[str, Layout], plugin: PluginReport) -> str:
    """The instances may be meant for holds or claims, so this is no refusal."""
    if plugin.mig_strategy == "none" and any(layout.devices for layout in layouts.values()):
        return "the device plugin offers no instance, and each of its GPUs whole, until its mig-strategy is mixed"
    return ""


def _present(gpu: Gpu) -> Layout:
    return Layout(gpu.mig_enabled, tuple((instance.profile, 1) for instance in gpu.instances))
