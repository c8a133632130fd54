"""What stats cost the agent, for a scrape and while nobody asks. The simulated driver's time is included."""

import contextlib
import http.client
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.row import Row
from benchmarks.run import cpu_milliseconds, resident_mib
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.machine import Process
from tests.support.node import Node

GPUS = 8
PODS = 100
SCRAPES = 15
SHARED_SECONDS = 1.05  # after which a scrape gets a reading of its own
SETTLE_SECONDS = 11  # past the first idle sample
IDLE_SECONDS = 60
AGENT = ("-m", "deviceplugin", "agent")
FLOOR = (str(Path(__file__).with_name("agent_without_stats.py")), "agent")


class _Agent:
    """An agent with default settings, on a node whose pods share its GPUs and have one working process each."""

    def __init__(self, stack: contextlib.ExitStack, pods: int, command: tuple[str, ...] = AGENT, **env: str) -> None:
        self._pods = pods
        node = stack.enter_context(Node.temporary("a100"))  # Its API server has the CRDs, as the manifests' has.
        del node.env["GPUPLUG_SCAN_INTERVAL"]
        _fill(node, pods)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._address = f"127.0.0.1:{free.getsockname()[1]}"
        env = node.env | {"GPUPLUG_METRICS_ADDRESS": self._address} | env
        process = stack.enter_context(subprocess.Popen([sys.executable, *command], env=env, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)
        self.pid = process.pid
        wait_for(lambda: sum(len(gpu.pods or ()) for gpu in node.status().gpus) == pods, "the agent", 60)

    def scrape(self) -> float:
        """The agent's CPU time for it."""
        with contextlib.closing(http.client.HTTPConnection(self._address, timeout=30)) as connection:
            before = cpu_milliseconds(self.pid)
            connection.request("GET", "/metrics/gpus")
            text = connection.getresponse().read().decode()
            used = cpu_milliseconds(self.pid) - before
        if text.count("\ngpuplug_pod_gpu_utilization_ratio{") != self._pods:
            raise RuntimeError(f"the scrape lacks pods:\n{text[-2000:]}")
        return used


def _fill(node: Node, pods: int) -> None:
    config = node.folder / "config.json"
    sharing = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": max(2, pods // GPUS + 1)}]}}
    config.write_text(json.dumps({"version": "v1", "sharing": sharing}))
    node.kubelet.start()
    node.kubelet.api.start()
    node.start("serve", CONFIG_FILE=str(config))
    devices = sorted(node.kubelet.plugin().healthy, key=lambda device: int(device.partition("::")[2]))
    started = [node.kubelet.run_pod(f"team-a/job-{number}", [devices[number]]) for number in range(pods)]
    with node.host.changing() as machine:
        for card in machine.gpus:
            pids = (pod.pid for pod in started if pod.ids[0].startswith(card.uuid))
            card.processes = [Process(pid, memory_mib=200, utilization=1) for pid in pids]


def _scrapes() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        # Without scans, nothing else uses the CPU during a scrape.
        agents = [_Agent(stack, pods, GPUPLUG_SCAN_INTERVAL="3600") for pods in (PODS, 10 * PODS)]
        time.sleep(SETTLE_SECONDS)
        rounds = []
        for _ in range(SCRAPES):
            rounds.append([agent.scrape() for agent in agents])
            time.sleep(SHARED_SECONDS)
    few, many = map(statistics.median, zip(*rounds, strict=True))
    yield Row(f"Scrape of {GPUS} GPUs with {PODS} pods, CPU", "ms", few, limit=25)
    yield Row("Scrape with ten times the pods, CPU", "ms", many, few, ratio_limit=10)


def _unasked() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        pairs = {pods: [_Agent(stack, pods, command) for command in (AGENT, FLOOR)] for pods in (GPUS, PODS)}
        pids = [agent.pid for pair in pairs.values() for agent in pair]
        time.sleep(SETTLE_SECONDS)
        before = {pid: cpu_milliseconds(pid) for pid in pids}
        time.sleep(IDLE_SECONDS)
        millicores = {pid: (cpu_milliseconds(pid) - before[pid]) / IDLE_SECONDS for pid in pids}
        for pods, (agent, floor) in pairs.items():
            name = f"Agent that nobody scrapes, {pods} pods"
            limit = 2 if pods == GPUS else None  # With many processes, watching them costs more than that by itself.
            yield Row(name, "millicores", millicores[agent.pid], millicores[floor.pid], limit=limit)
            yield Row(f"{name}: memory for stats", "MiB", resident_mib(agent.pid) - resident_mib(floor.pid), limit=3)


def rows() -> Iterator[Row]:
    yield from _scrapes()
    yield from _unasked()
