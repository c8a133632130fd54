"""One scan for a command, which has no scanner that would keep to the NVML gate for it."""

import contextlib
from collections.abc import Iterator

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.backoff import wait_until
from deviceplugin.host.view import HostView
from deviceplugin.maintenance.reset import CLOSE_SECONDS
from deviceplugin.settings.table import Settings


@contextlib.contextmanager
def scanned(settings: Settings, discovery: Discovery) -> Iterator[Scan]:
    """NVML is open until the block ends. The scan always has an inventory."""
    gate = NvmlGate(settings.run_dir)
    try:
        if not wait_until(gate.enter, CLOSE_SECONDS):
            raise GpuplugError("a reset or a driver swap keeps NVML closed", "try again when it has ended")
        with contextlib.closing(discovery.nvml):
            view = HostView(settings)
            yield Scan(settings=settings, view=view, inventory=discovery.scan(view, settings))
    finally:
        gate.leave()
