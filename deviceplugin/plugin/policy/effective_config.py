"""Settings, fitted to the hardware."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.sharing import Shapes
from deviceplugin.plugin.policy.offer import missing_imex
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import is_named, wanted_shapes


class EffectiveConfig(Struct, frozen=True):
    settings: Settings
    wanted: Shapes
    warnings: tuple[str, ...]


def fit(
    inventory: Inventory,
    settings: Settings,
    last: EffectiveConfig | None = None,
    excluded_as: Mapping[str, str] | None = None,
) -> EffectiveConfig:
    """A reloaded config that does not fit the hardware is as bad as one that does not parse: `last` stays.

    `excluded_as` has the index that the operator wrote, for each exclusion that has become a GPU's ID.
    """
    try:
        return _fit(inventory, settings, excluded_as or {})
    except GpuplugError as error:
        if last is None or last.settings == settings:
            raise
        earlier = _fit(inventory, last.settings, excluded_as or {})
        return replace(earlier, warnings=(f"keeping the last good config: {error}", *earlier.warnings))


def _fit(inventory: Inventory, settings: Settings, excluded_as: Mapping[str, str]) -> EffectiveConfig:
    imex = missing_imex(inventory, settings)
    if imex and settings.imex_required:
        raise GpuplugError(imex)
    wanted, warnings = wanted_shapes(inventory, settings)
    return EffectiveConfig(
        settings, wanted, (*filter(None, [imex]), *_unmatched(inventory, settings, excluded_as), *warnings)
    )


def _unmatched(inventory: Inventory, settings: Settings, excluded_as: Mapping[str, str]) -> Iterator[str]:
    for name in settings.exclude_devices:
        if any(is_named(gpu, (name,)) for gpu in inventory.gpus):
            continue
        if name in excluded_as:
            yield f"exclude-devices: {excluded_as[name]} means {name}, which is no longer here"
        else:
            yield f"exclude-devices: no GPU is {name}"
