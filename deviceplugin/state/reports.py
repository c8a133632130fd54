"""The kubelet plugins' reports for `status` and `doctor`, each a live file."""

import contextlib
from pathlib import Path

from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored


def reports_folder(settings: Settings, kubelet_plugin: Owner = Owner.KUBERNETES) -> Path:
    return Path(settings.run_dir, "plugins" if kubelet_plugin == Owner.KUBERNETES else kubelet_plugin)


class ReportFile:
    """One plugin's report. A plugin that lacks the run folder still serves, so failures here are ignored."""

    def __init__(self, settings: Settings, instance: str, kubelet_plugin: Owner = Owner.KUBERNETES) -> None:
        folder = reports_folder(settings, kubelet_plugin)
        self._file = LiveFile(folder / f"{instance}.json")
        with contextlib.suppress(OSError):
            for path in folder.glob("*.json"):
                if read_live(path) is None:
                    path.unlink()

    def write(self, report: PluginReport) -> None:
        with contextlib.suppress(OSError):
            self._file.write(stored.encode(report))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.remove()


def live_reports(settings: Settings, kubelet_plugin: Owner = Owner.KUBERNETES) -> list[PluginReport]:
    found = ((path, read_live(path)) for path in sorted(reports_folder(settings, kubelet_plugin).glob("*.json")))
    return [stored.decode(data, PluginReport, path) for path, data in found if data]
