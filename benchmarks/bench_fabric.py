"""The fabric controller before a stand-in API server, with a fabric and a node that take no time of their own."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks import fabric_probe
from benchmarks.row import Row
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.fabric.server import SimulatedFabric
from deviceplugin.simulation.fabric.switch import System
from deviceplugin.simulation.kubelet import wait_for
from tests.support.dra import DraRig

CLAIMS = 16
SIZES = CLAIMS, 1000
IDLE_SECONDS = 65  # more than the slowest timer, the list of the fabric's GPUs


def _start(rig: DraRig, fabric: SimulatedFabric) -> subprocess.Popen:
    redfish = {"url": fabric.config.url, "credentials": fabric.config.credentials}
    file = rig.folder / "fabric.yaml"
    file.write_text(json.dumps({"redfish": redfish, "pools": [{"name": "rack", "nodeSelector": {"rack": "1"}}]}))
    controller, gpus = rig.start("fabric", GPUPLUG_FABRIC_FILE=str(file)), len(fabric.uuids)
    wait_for(lambda: len(rig.devices()) == gpus, "the pool", 120)
    return controller


def _waits(rig: DraRig) -> Iterator[Row]:
    devices = list(rig.devices())
    command = sys.executable, fabric_probe.__file__, rig.api.kubeconfig, "fabric.rack", *devices[-CLAIMS:]
    printed = subprocess.run(command, env=rig.env, stdout=subprocess.PIPE, text=True, check=True).stdout
    own, floor = zip(*(map(float, line.split()) for line in printed.splitlines()), strict=True)
    name = f"Fabric: allocation to ready, {len(devices):,} GPUs"
    yield Row(name, "ms", median(own), median(floor), limit=1000)
    yield Row(f"{name}, worst", "ms", max(own), max(floor), limit=1000)


def _idle(rig: DraRig, controller: subprocess.Popen) -> Iterator[Row]:
    def cpu_milliseconds() -> float:
        return time.clock_gettime(~controller.pid << 3 | 2) * 1000  # as clock_getcpuclockid(3)

    before, cpu = len(rig.api.requests), cpu_milliseconds()
    time.sleep(IDLE_SECONDS)
    writes = [path for method, path in rig.api.requests[before:] if method != "GET"]
    renewals = sum("/leases/" in path for path in writes)
    if controller.poll() is not None or not renewals:
        raise RuntimeError(f"the controller does not lead:\n{rig.log('fabric')}")
    name = f"Fabric: {IDLE_SECONDS} s at idle, {len(rig.devices()):,} GPUs"
    resident = Path(f"/proc/{controller.pid}/status").read_text().partition("VmRSS:")[2].split()[0]
    yield Row(f"{name}, writes", "requests", len(writes) - renewals, 0, limit=0)
    yield Row(f"{name}, Lease renewals", "requests", renewals, int(IDLE_SECONDS // Settings().fabric_lease))
    yield Row(f"{name}, CPU", "millicores", (cpu_milliseconds() - cpu) / IDLE_SECONDS)
    yield Row(f"{name}, resident memory", "MiB", int(resident) / 1024)


def rows() -> Iterator[Row]:
    for gpus in SIZES:
        with (
            DraRig.temporary("empty") as rig,
            contextlib.closing(SimulatedFabric(rig.folder / "fabric", [System("node")], gpus=gpus)) as fabric,
        ):
            controller = _start(rig, fabric)
            yield from _waits(rig)
            if gpus == max(SIZES):
                yield from _idle(rig, controller)
