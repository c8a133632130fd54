"""Keeps the meaning of excluded indexes in one file, which the plugin and the DRA driver share."""

import logging
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.allocation.exclusions import follow_pins
from deviceplugin.gpu.known import known_file
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.logs import Changes
from deviceplugin.model.errors import describe
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.known import Pin, Pins
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored

log = logging.getLogger(__name__)


def exclusions_file(settings: Settings) -> Path:
    gpus = known_file(settings)
    return Path(gpus.parent, gpus.name.replace("gpus", "exclusions", 1))


class Exclusions:
    def __init__(self, settings: Settings, front_end: str) -> None:
        self._path = exclusions_file(settings)
        self._front_end = front_end
        self._pins: dict[str, Pin] = {}
        self._problems = Changes(log)

    def pinned(self, inventory: Inventory, settings: Settings) -> Settings:
        """The same settings, with each excluded index replaced by its GPU's ID."""
        problems, on_disk = [], None
        try:
            on_disk = (stored.load(self._path, Pins) or Pins(1)).indexes
        except (stored.DamagedError, OSError) as error:
            problems.append(f"{describe(error)}; writing it anew")
        # The file wins, so that two processes that matched an index at different moments come to agree.
        own = {index: pin for index, pin in self._pins.items() if index in settings.exclude_devices}
        self._pins = follow_pins(own | (on_disk or {}), inventory, settings.exclude_devices, self._front_end)
        try:
            if self._pins != on_disk:
                write_if_changed(self._path, stored.encode(Pins(1, self._pins)))
        except OSError as error:
            problems.append(
                f"cannot write {describe(error)}, so an excluded index may mean another GPU after a restart; "
                "exclude by UUID or PCI address"
            )
        self._problems.say(problems)
        names = (self._pins[name].gpu if name in self._pins else name for name in settings.exclude_devices)
        return replace(settings, exclude_devices=tuple(names))
