"""Settings, fitted to the hardware."""

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.allocation.offer import missing_imex, pin_exclusions
from deviceplugin.allocation.shapes import wanted_shapes
from deviceplugin.model.errors import GpuplugError
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.sharing import Shapes
from deviceplugin.settings.table import Settings


class Fit(Struct, frozen=True):
    given: Settings
    settings: Settings  # with each exclusion as its GPU's ID
    wanted: Shapes
    warnings: tuple[str, ...]


def fit(inventory: Inventory, settings: Settings, last: Fit | None = None) -> Fit:
    """A reloaded config that does not fit the hardware is as bad as one that does not parse: `last` stays."""
    try:
        return _fit(inventory, settings)
    except GpuplugError as error:
        if last is None or last.given == settings:
            raise
        earlier = _fit(inventory, last.given)
        return replace(earlier, warnings=(f"keeping the last good config: {error}", *earlier.warnings))


def _fit(inventory: Inventory, given: Settings) -> Fit:
    imex = missing_imex(inventory, given)
    if imex and given.imex_required:
        raise GpuplugError(imex)
    exclusions = pin_exclusions(inventory, given.exclude_devices, {})
    settings = replace(given, exclude_devices=tuple(exclusions.values()))
    wanted, warnings = wanted_shapes(inventory, settings)
    unmatched = [f"exclude-devices: no GPU is {name}" for name in given.exclude_devices if name not in exclusions]
    return Fit(given, settings, wanted, (*filter(None, [imex]), *unmatched, *warnings))
