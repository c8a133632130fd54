"""Keeps the meaning of excluded indexes in one file, which the plugin and the DRA driver share."""

import logging
from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.daemon.pins import follow_pins
from deviceplugin.errors import describe
from deviceplugin.gpu.known import file_about_gpus
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.known import Pin, Pins
from deviceplugin.model.owners import Owner
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored

log = logging.getLogger(__name__)


class Exclusions:
    """Pins each excluded index to the GPU that it first matched, so that a renumbering excludes no other GPU."""

    def __init__(self, settings: Settings, kubelet_plugin: Owner) -> None:
        self._path = file_about_gpus(settings, "exclusions")
        self._kubelet_plugin = kubelet_plugin
        self._pins: dict[str, Pin] = {}
        self._is_stored = False
        self._problems = ChangeLog(log)

    def pinned(self, inventory: Inventory, settings: Settings) -> Settings:
        """The same settings, with each excluded index replaced by its GPU's ID."""
        problems, on_disk = [], None
        try:
            found = stored.load(self._path, Pins)
            if found is None and self._is_stored:  # Somebody has removed the file, to match the indexes again.
                self._pins = {}
            on_disk = found.indexes if found else {}
            self._is_stored = found is not None
        except (stored.DamagedError, OSError) as error:
            problems.append(f"{describe(error)}; writing it again")
        # The file wins, so that two processes that matched an index at different moments come to agree.
        own = {index: pin for index, pin in self._pins.items() if index in settings.exclude_devices}
        self._pins = follow_pins(own | (on_disk or {}), inventory, settings.exclude_devices, self._kubelet_plugin)
        try:
            if self._pins != on_disk:
                write_if_changed(self._path, stored.encode(Pins(1, self._pins)))
                self._is_stored = True
        except OSError as error:
            problems.append(
                f"cannot write {describe(error)}, so an excluded index may mean another GPU after a restart; "
                "exclude by UUID or PCI address"
            )
        self._problems.log([*problems, *self._shifted(inventory, settings)])
        names = (self._pins[name].gpu if name in self._pins else name for name in settings.exclude_devices)
        return replace(settings, exclude_devices=tuple(names))

    def _shifted(self, inventory: Inventory, settings: Settings) -> Iterator[str]:
        for index, pin in self._pins.items():
            gpu = inventory.gpu(pin.gpu)
            holders = [other.id for other in inventory.gpus if other.responds and other.index == index]
            if index in settings.exclude_devices and pin.gpu not in holders and (holders or (gpu and gpu.responds)):
                yield (
                    f"exclude-devices: {index} still means {pin.gpu}, which no longer has that index; "
                    f"to match it again, remove {self._path}"
                )
