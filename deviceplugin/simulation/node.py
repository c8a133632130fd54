"""A whole simulated node in one folder, on which the real commands run as real processes."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from deviceplugin.agent.status_file import read_status
from deviceplugin.errors import GpuplugError
from deviceplugin.model.status import Status
from deviceplugin.settings.table import SETTINGS
from deviceplugin.simulation.cluster import SimulatedCluster
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.kubelet import wait_for

_LOG_TAIL = 2000  # characters


class SimulatedNode:
    """A simulated host and kubelet, with the variables that point every gpuplug command at them."""

    cluster_type = SimulatedCluster

    def __init__(self, folder: Path, host: str) -> None:
        self.folder = folder
        self.host = SimulatedHost(host, folder / "host")
        self.kubelet = self.cluster_type(folder)
        self.cdi_dir = folder / "run/cdi"
        self._processes: list[subprocess.Popen[bytes]] = []
        ours = {variable for setting in SETTINGS.values() for variable in setting.variables}
        self.env = {key: value for key, value in os.environ.items() if key not in ours} | {
            "GPUPLUG_SIMULATE": host,
            "GPUPLUG_SIMULATE_ROOT": str(self.host.root),
            "GPUPLUG_SCAN_INTERVAL": "0.2",
            "GPUPLUG_HEALTH_QUIET": "0.3",
            "MPS_ROOT": str(folder / "mps"),
            "KUBELET_SOCKET": str(self.kubelet.socket),
            "GPUPLUG_CDI_DIR": str(self.cdi_dir),
            "GPUPLUG_CDI_STATIC_DIR": str(folder / "etc/cdi"),
            "GPUPLUG_STATE_DIR": str(folder / "state"),
            "GPUPLUG_RUN_DIR": str(folder / "run/gpuplug"),
            "GPUPLUG_CONFIG_DIR": str(folder / "etc/gpuplug"),
            "GPUPLUG_PROC_ROOT": str(self.kubelet.proc.root),
            "GPUPLUG_POD_RESOURCES_SOCKET": str(self.kubelet.pod_resources_socket),
            "KUBECONFIG": str(self.kubelet.api.kubeconfig),
            "KUBELET_PLUGINS_DIRECTORY_PATH": str(folder / "dra"),
            "KUBELET_REGISTRAR_DIRECTORY_PATH": str(folder / "registry"),
            "NODE_NAME": "node",
            "no_proxy": "127.0.0.1",
        }

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, host: str, **options: object) -> Iterator["SimulatedNode"]:
        """In a folder that is short enough for Unix sockets."""
        folder = Path(tempfile.mkdtemp(prefix="gp-"))
        try:
            with contextlib.closing(cls(folder, host, **options)) as node:
                yield node
        finally:
            # A killed command's `nvidia-smi` may still be making files here. Once the folder has moved, it cannot.
            with tempfile.TemporaryDirectory(prefix="gp-") as trash:
                folder.rename(Path(trash, "node"))

    def start(self, *arguments: str, **env: str) -> subprocess.Popen[bytes]:
        """Starts a command in the background. Its output goes to `log(command)`."""
        with open(self.folder / f"{arguments[0]}.log", "ab") as log:
            process = subprocess.Popen(
                _command(arguments), env=self.env | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._processes.append(process)
        return process

    def run(self, *arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            _command(arguments), env=self.env | env, capture_output=True, text=True, timeout=60, check=False
        )

    def start_agent(self, **env: str) -> subprocess.Popen[bytes]:
        """Starts the API server and an agent, and waits until the agent knows the GPUs."""
        self.kubelet.api.start()
        agent = self.start("agent", **env)
        try:
            wait_for(lambda: self.status().gpus, "the agent")
        except GpuplugError as error:
            raise GpuplugError(f"{error}. Its log ends:\n{self.log('agent')[-_LOG_TAIL:]}") from None
        return agent

    def status(self) -> Status:
        return read_status(self.folder / "run/gpuplug/status.json") or Status(version=1)

    def log(self, command: str) -> str:
        return (self.folder / f"{command}.log").read_text()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self.kubelet.close()


def _command(arguments: tuple[str, ...]) -> list[str]:
    return [sys.executable, "-m", "deviceplugin", *arguments]
