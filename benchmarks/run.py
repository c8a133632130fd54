"""gpuplug, or the floor, as a process before the probe's kubelet."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import probe
from deviceplugin.simulation.node import SimulatedNode


class Run:
    def __init__(self, node: SimulatedNode, floor: bool, env: dict[str, str]) -> None:
        self.kubelet = probe.Kubelet(node.kubelet.folder)
        self.process: subprocess.Popen | None = None
        self._log = node.folder / "run.log"
        self._env = {key: value for key, value in node.env.items() if key != "GPUPLUG_SCAN_INTERVAL"} | env
        self._arguments = [probe.__file__, str(self.kubelet.folder)] if floor else ["-m", "deviceplugin", "serve"]
        self.kubelet.folder.mkdir()

    def start(self) -> None:
        with open(self._log, "ab") as log:
            self.process = subprocess.Popen([sys.executable, *self._arguments], env=self._env, stdout=log, stderr=log)

    def plugin(self) -> probe.Plugin:
        """Waits for the next registration and its first list."""
        if plugin := self.kubelet.next_plugin(30):
            return plugin
        raise RuntimeError(f"nothing registered:\n{self._log.read_text()}")

    def first_list(self) -> probe.Plugin:
        self.start()
        return self.plugin()

    def wait_for_log(self, text: str) -> None:
        end = time.monotonic() + 30
        while text not in self._log.read_text():
            if time.monotonic() > end:
                raise RuntimeError(f"{text!r} was never logged:\n{self._log.read_text()}")
            time.sleep(0.05)

    def cpu_milliseconds(self) -> float:
        return cpu_milliseconds(self.process.pid)

    def resident_mib(self) -> float:
        return resident_mib(self.process.pid)


def cpu_milliseconds(pid: int) -> float:
    """Of all threads, those that have ended too."""
    return time.clock_gettime(~pid << 3 | 2) * 1000  # as clock_getcpuclockid(3)


def resident_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


@contextlib.contextmanager
def prepared(*, floor: bool = False, **env: str) -> Iterator[Run]:
    """A simulated 8 x A100 node with default settings, on which neither kubelet nor plugin runs yet."""
    with tempfile.TemporaryDirectory(prefix="gp-") as folder:
        run = Run(SimulatedNode(Path(folder), "a100"), floor, env)
        try:
            yield run
        finally:
            if run.process:
                run.process.kill()
                run.process.wait()
            run.kubelet.stop()
