"""Decides the effective config: the latest settings that can be served on these GPUs."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import IMEX_NODE, Inventory
from deviceplugin.model.sharing import Shapes
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import eligible, is_named, wanted_shapes


class EffectiveConfig(Struct, frozen=True):
    """Settings that can be served, with the shapes that they ask for."""

    settings: Settings
    wanted: Shapes
    warnings: tuple[str, ...]


def effective_config(
    inventory: Inventory,
    settings: Settings,
    last: EffectiveConfig | None = None,
    excluded_as: Mapping[str, str] | None = None,
    repartitioning: frozenset[str] = frozenset(),
) -> EffectiveConfig:
    """A reloaded config that cannot be served on these GPUs is treated like one that does not parse: `last` stays.

    `excluded_as` has the index that the operator wrote, for each exclusion that has become a GPU's ID.
    """
    try:
        return _checked(inventory, settings, excluded_as or {}, repartitioning)
    except GpuplugError as error:
        if last is None or last.settings == settings:
            raise
        earlier = _checked(inventory, last.settings, excluded_as or {}, repartitioning)
        return replace(earlier, warnings=(f"keeping the last good config: {error}", *earlier.warnings))


def _checked(
    inventory: Inventory, settings: Settings, excluded_as: Mapping[str, str], repartitioning: frozenset[str]
) -> EffectiveConfig:
    warnings = []
    if "imex-channel" in settings.enabled_classes - inventory.classes:
        problem = f"IMEX channel 0 is configured, but {IMEX_NODE} is no device node"
        error = GpuplugError(problem, "create it, or unset the channel")
        if settings.imex_required:
            raise error
        warnings.append(str(error))
    for name in settings.exclude_devices:
        if any(is_named(gpu, (name,)) for gpu in inventory.gpus):
            continue
        if name in excluded_as:
            warnings.append(f"exclude-devices: {excluded_as[name]} means {name}, which is no longer here")
        else:
            warnings.append(f"exclude-devices: no GPU is {name}")
    wanted, shape_warnings = _shapes(inventory, settings, repartitioning)
    return EffectiveConfig(settings, wanted, (*warnings, *shape_warnings))


def _shapes(inventory: Inventory, settings: Settings, repartitioning: frozenset[str]) -> tuple[Shapes, list[str]]:
    """Under the strategy `single`, a GPU with the old MIG layout must not keep the others from being served."""
    try:
        return wanted_shapes(inventory, settings)
    except GpuplugError:
        if not repartitioning:
            raise
    behind = [gpu for gpu in eligible(inventory, settings) if gpu.id in repartitioning]
    others = replace(inventory, gpus=tuple(gpu for gpu in inventory.gpus if gpu not in behind))
    wanted, warnings = wanted_shapes(others, settings)
    warnings += (f"GPU {gpu.index} offers nothing until it has its new MIG layout" for gpu in behind)
    return wanted | {gpu.id: () for gpu in behind}, warnings
