"""Completing a recording after a check."""

import contextlib

import msgspec
from msgspec.structs import replace

from deviceplugin.cdi.sources import class_requirements, find_requirements
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import queries
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.recording.calls import Recorder
from deviceplugin.simulation.recording.files import capture
from deviceplugin.simulation.recording.format import Recording

_FIGURES_SECONDS = 60


def finish_recording(recorder: Recorder, view: HostView, discovery: Discovery, settings: Settings) -> bytes:
    """Asks what the other commands would ask too. A host on which that fails is the one most worth recording."""
    description, toolkit = "A recorded host on which no GPU was found", None
    with contextlib.suppress(GpuplugError):
        inventory = discovery.scan(view, settings)
        names = ", ".join(dict.fromkeys(gpu.name or "unnamed" for gpu in inventory.gpus))
        description = f"A recorded host with {len(inventory.gpus)} x {names}, driver {inventory.driver_version}"
        if inventory.toolkit:
            toolkit = ".".join(map(str, inventory.toolkit.version or ["unknown"]))
        discovery.nvml.processes_of_each((gpu.id for gpu in inventory.gpus), queries.processes_and_hidden)
        StatsReader(discovery.nvml, seconds=_FIGURES_SECONDS).read(
            Scan(settings=settings, view=view, inventory=inventory)
        )
        for name in inventory.classes:
            class_requirements(view, name)
        find_requirements(view, inventory, replace(settings, cdi_source="discover"))
    discovery.nvml.close()
    recording = Recording(1, description, toolkit, recorder.calls, capture(view, settings))
    return msgspec.json.format(msgspec.json.encode(recording), indent=1) + b"\n"
