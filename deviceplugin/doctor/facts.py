"""Reads what the checks need to know about the node."""

import contextlib
import os
from collections.abc import Callable
from functools import cached_property

from deviceplugin.agent.status_file import read_status
from deviceplugin.doctor.running_runtime import FoundRuntime, find_runtime
from deviceplugin.doctor.runtime_config import Runtime, local_path
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.host.view import HostView
from deviceplugin.kubelet import cri
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import Status
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports


class NodeFacts:
    """The input of every check. Each fact is read once, when a check first asks for it."""

    def __init__(self, settings: Settings, discovery: Discovery, open_device_node: Callable[[str], None]) -> None:
        self.settings = settings
        self.paths = Paths(settings)
        self.view = HostView(settings)
        self.open_device_node = open_device_node
        self._discovery = discovery

    @cached_property
    def discovered(self) -> Inventory | NoGpuError:
        if NvmlGate(self.settings.run_dir).is_asked():  # Opening NVML could make that work fail.
            raise GpuplugError("NVML is closed for a reset, a MIG change or a driver swap", "try again afterwards")
        try:
            return self._discovery.scan(self.view, self.settings)
        except NoGpuError as error:
            return error

    @property
    def inventory(self) -> Inventory | None:
        return self.discovered if isinstance(self.discovered, Inventory) else None

    @cached_property
    def reports(self) -> list[PluginReport]:
        return live_reports(self.settings)

    @cached_property
    def plugin(self) -> PluginReport:
        """The running plugin's report. Without a plugin, one that is made up from our own settings."""
        assumed = PluginReport(
            version=1,
            instance="",
            list_strategies=self.settings.device_list_strategy,
            id_strategy=self.settings.device_id_strategy,
            pass_device_specs=self.settings.pass_device_specs,
        )
        return next((report for report in self.reports if report.list_strategies), assumed)

    @property
    def uses_cdi(self) -> bool:
        return any(strategy.startswith("cdi-") for strategy in self.plugin.list_strategies)

    @cached_property
    def status(self) -> Status | None:
        return read_status(self.paths.status)

    @cached_property
    def found_runtime(self) -> FoundRuntime | GpuplugError:
        try:
            return find_runtime(self.view.host)
        except GpuplugError as error:
            return error

    @property
    def runtime(self) -> Runtime | None:
        return self.found_runtime.runtime if isinstance(self.found_runtime, FoundRuntime) else None

    @cached_property
    def running_pods(self) -> tuple[cri.RunningPod, ...] | None:
        """The container runtime's list, which needs neither /proc nor the API server. None if it is unknown."""
        if isinstance(self.found_runtime, FoundRuntime) and self.found_runtime.socket:
            with contextlib.suppress(GpuplugError):
                return cri.running_pods(self.found_runtime.socket)
        return None

    def is_read_by(self, runtime: Runtime, folder: str) -> bool:
        """Whether a folder of this process is one of the runtime's CDI folders, under whatever name."""
        return any(_is_same(folder, local_path(self.view.host, theirs)) for theirs in runtime.cdi_folders)

    @property
    def in_agent_pod(self) -> bool:
        """Whether our own mounts and service account are known to be the agent's."""
        return bool(self.settings.pod_name)


def _is_same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
