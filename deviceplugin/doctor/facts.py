"""The node under examination. Each fact is read once, when a check first asks for it."""

import os
from functools import cached_property

from deviceplugin.agent.status_file import read_status
from deviceplugin.doctor.running_runtime import FoundRuntime, find_runtime
from deviceplugin.doctor.runtime_config import Runtime
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.host.view import HostView
from deviceplugin.kubelet import cri
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import Status
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports


class NodeFacts:
    def __init__(self, settings: Settings, discovery: Discovery) -> None:
        self.settings = settings
        self.paths = Paths(settings)
        self.view = HostView(settings)
        self._discovery = discovery

    @cached_property
    def discovered(self) -> Inventory | NoGpuError:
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
        """How the running plugin answers; without one, how it would under our own settings."""
        own = self.settings
        assumed = PluginReport(
            version=1,
            instance="",
            list_strategies=own.device_list_strategy,
            id_strategy=own.device_id_strategy,
            pass_device_specs=own.pass_device_specs,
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
    def running_pods(self) -> tuple[cri.RunningPod, ...] | Unknown:
        """By the container runtime, which needs neither the host's processes nor the API server."""
        found = self.found_runtime
        if not isinstance(found, FoundRuntime):
            return Unknown(str(found))
        try:
            return cri.running_pods(found.socket) if found.socket else Unknown(found.unconfirmed)
        except GpuplugError as error:
            return Unknown(str(error))

    def on_host(self, folder: str) -> str:
        """Where this process finds the host's folder of that name, which need not exist."""
        host = self.view.host
        return host.local(host.resolve(folder) or folder)

    def is_read_by(self, runtime: Runtime, folder: str) -> bool:
        """Whether a folder of this process is one of the runtime's CDI folders, under whatever name."""
        return any(_is_same(folder, self.on_host(theirs)) for theirs in runtime.cdi_folders)

    @property
    def in_agent_pod(self) -> bool:
        """Only then are our own mounts and account known to be the agent's."""
        return bool(self.settings.pod_name)


def _is_same(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
