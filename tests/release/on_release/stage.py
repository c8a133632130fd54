"""A busy simulated node, on which either tree's commands run.

The scripts of this folder run with the extracted release as their path. Every `deviceplugin` and `tests` name that
they import is the release's, so none of these imports may follow a module that moves.
"""

import contextlib
import json
import os
import shlex
import socket
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.dra.rig import ALL_GATES, config

from deviceplugin.kubelet.channel import listener_pid
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.proc import SimulatedProc
from tests.fabric.rig import FabricRig

RELEASE = os.environ["PYTHONPATH"]
HELD, BUSY, LEAVING, SLICED, SPLIT, PASSED, CLAIM_MPS, FAULTY, SHARED, MIG, FREE = range(11)
UUIDS = [f"GPU-11111111-2222-4333-8444-{position:012}" for position in range(11)]
DAEMONS = ("serve", "agent", "dra", "mps", "fabric")
RESERVED = []


def host_file(folder):
    model = {"name": "NVIDIA H100 PCIe", "memoryMib": 81559, "computeCapability": [8, 9], "numa": 0}
    gpus = [model | {"uuid": uuid, "minor": n, "pci": f"0000:{n + 32:02x}:00.0"} for n, uuid in enumerate(UUIDS)]
    for position in (SPLIT, MIG):  # only these can do MIG, since each adds dozens of devices to every pass
        gpus[position]["computeCapability"] = [9, 0]
    gpus[MIG]["mig"] = [{"uuid": "MIG-11111111-2222-4333-8444-555555555555", "gi": 2, "slices": 3, "memoryMib": 40192}]
    path = folder / "host.json"
    path.write_text(json.dumps({"description": "A GPU for each use", "gpus": gpus}))
    return str(path)


def free_port():
    """It stays bound and does not listen, so that a daemon can listen on it, and no other test is given it."""
    RESERVED.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


class Receiver(BaseHTTPRequestHandler):
    """Takes the agent's events."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.headers["Gpuplug-Node"], json.loads(body)))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_arguments):
        pass


def in_background(handler):
    server = HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


class FullerProc(SimulatedProc):
    """With the entries of a real /proc that the release did not read, and later trees do."""

    def __init__(self, root):
        super().__init__(root)
        (root / "self").mkdir()

    def spawn(self, command, cgroup="/user.slice", **env):
        pid = next(self._pids)
        started = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
        entries = {
            "stat": f"{pid} ({command}) S 1 {'0 ' * 17}{started}\n",
            "status": "Uid:\t0\t0\t0\t0\n",
            "limits": "Max file locks            unlimited            unlimited            locks\n",
            "comm": f"{command}\n",
            "cmdline": f"{command}\0",
            "cgroup": f"0::{cgroup}\n",
            "environ": "".join(f"{key}={value}\0" for key, value in env.items()),
        }
        draft = self.root / f".{pid}"
        (draft / "fd").mkdir(parents=True)
        for name, text in entries.items():
            (draft / name).write_text(text)
        draft.rename(self.root / str(pid))
        return pid


class Stage(FabricRig):
    def __init__(self, folder, tree):
        os.chdir(folder)  # away from the release, since `python -m` looks here before PYTHONPATH
        super().__init__(folder, host_file(folder), gpus=2)
        self.fabric.close()  # it could not read a host that a later tree has changed, so each tree runs its own
        self.kubelet.proc = FullerProc(self.kubelet.proc.root)
        self.running, self.ports, self.claims = {}, {}, []
        self.receiver = in_background(Receiver)
        self.receiver.received = []
        self.env |= {
            "HOME": str(folder),
            "FEATURE_GATES": ALL_GATES,
            "CONFIG_FILE_SRCDIR": str(folder / "configs"),
            "GPUPLUG_EVENTS_URL": f"http://127.0.0.1:{self.receiver.server_port}/events",
            # An alarm keeps its first reason, so it must come after the plugin has acknowledged, also under load.
            "GPUPLUG_STUCK_AFTER": "8",
            "GPUPLUG_SCAN_INTERVAL": "1",
        }
        shared = {"name": "nvidia.com/gpu", "rename": "shared", "replicas": 2, "devices": [UUIDS[SHARED]]}
        self.write("configs/default", {})
        self.write(
            "configs/chosen", {"gpuplug": {"perDeviceConfig": True}, "sharing": {"mps": {"resources": [shared]}}}
        )
        self.api.patch_node({"labels": {"nvidia.com/device-plugin.config": "chosen", "rack": "1"}})
        self.kubelet.start()
        self.install(tree)

    def install(self, tree):
        """Commands that start from now on are those of `tree`, and so is the simulated hardware."""
        self.env["PYTHONPATH"] = tree
        with tempfile.TemporaryDirectory() as pattern:
            self.do("simulate", "create", "--simulate=t4", "--simulate-root", pattern)
            for program in Path(pattern, "usr/bin").iterdir():  # these run without our environment
                text = program.read_text().replace("\n", f"\nexport PYTHONPATH={shlex.quote(tree)}\n", 1)
                (copy := self.host.root / "usr/bin" / program.name).write_text(text)
                copy.chmod(0o755)

    def _start_fabric(self):
        description = self.folder / "fabric/fabric.json"
        description.unlink()
        system = f"--system=node={self.host.root}"
        self.running["switch"] = self.start("simulate", "fabric", f"--folder={description.parent}", system, "--gpus=2")
        wait_for(description.exists, "the fabric")
        redfish = {key: self.read(description)[key] for key in ("url", "credentials")}
        self.write("fabric.yaml", {"redfish": redfish, "pools": [{"name": "rack", "nodeSelector": {"rack": "1"}}]})

    def write(self, name, document):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.folder / "draft").write_text(json.dumps(document))
        (self.folder / "draft").replace(path)

    def read(self, name):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / name).read_bytes())
        return {}

    def journal(self):
        return [json.loads(line) for line in self.paths.journal.read_text().split("\n")[:-1]]

    def do(self, *arguments, **env):
        done = self.run(*map(str, arguments), **env)
        assert done.returncode == 0, (arguments, done.stdout, done.stderr)
        return done.stdout

    def start_daemons(self, *names):
        if "fabric" in names:
            self._start_fabric()
        for name in names:
            self.ports[name] = free_port()
            self.running[name] = self.start(name, GPUPLUG_METRICS_ADDRESS=f"127.0.0.1:{self.ports[name]}")
        if "dra" in names:
            wait_for(lambda: listener_pid(self.registration) == self.running["dra"].pid, "the DRA driver")
            self.register()
        wait_for(lambda: self.status().gpus, "the agent")

    def stop_daemons(self, *names):
        for name in names:
            self.running[name].terminate()
        codes = [self.running[name].wait(30) for name in names]
        if "fabric" in names:
            self.stop_daemons("switch")
        return codes

    def fill(self):
        """Starts every daemon, and gives each GPU the use that it is named after."""
        claimed = [UUIDS[position] for position in (SLICED, SPLIT, PASSED, CLAIM_MPS)]
        assignments = [{"id": "claims", "binding": "dra", "devices": claimed}, {"id": "wrong", "devices": ["GPU-0"]}]
        self.write(
            "etc/gpuplug/assignments.yaml",
            {"version": "v1", "generation": 42, "unassigned": "kubernetes", "assignments": assignments},
        )
        self.start_daemons(*DAEMONS)
        self.assignment("claims", "bound")
        wait_for(lambda: self.kubelet.plugin("nvidia.com/shared").healthy, "the MPS daemon")
        self._prepare_claims()
        self._hold()
        self.do("simulate", "fault", "xid", FAULTY, 79)
        wait_for(lambda: self.gpu(FAULTY).fault and UUIDS[FAULTY] not in self.kubelet.plugin().healthy, "the fault")
        self.wait_until_delivered()

    def _prepare_claims(self):
        mps = {"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "10Gi"}
        slicing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
        iommu = {"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}
        wanted = {
            f"gpu-{SLICED}": [config("GpuConfig", sharing=slicing)],
            f"gpu-{SPLIT}-mig-1g10gb-19-0": [],
            f"gpu-{CLAIM_MPS}": [config("GpuConfig", sharing={"strategy": "MPS", "mpsConfig": mps})],
            f"gpu-vfio-{PASSED}": [config("VfioDeviceConfig", iommu=iommu)],
        }
        wait_for(lambda: {*wanted, *self.names} <= set(self.devices()), "the ResourceSlices")
        self.told(attached := self.allocate(0), "Ready")
        self.claims = [attached, *(self.claim(device, configs=configs) for device, configs in wanted.items())]
        for claim in self.claims:
            self.prepare(claim)

    def _hold(self):
        limits = "--cpus=0", "--cpu-millis=500", "--memory=4Gi", "--mems=0", "--hugepages=1Gi=1"
        options = "--reservation=rsv-17", "--env=NCCL_DEBUG=INFO", "--no-wait"
        self.do("hold", "train", "--gpu", UUIDS[HELD], *options, *limits)

        wait_for(lambda: UUIDS[BUSY] in self.kubelet.plugin().healthy, "the GPU for a pod")
        self.pod = self.kubelet.run_pod("ml/train-0", [UUIDS[BUSY]])
        self.do("hold", "next", "--gpu", UUIDS[BUSY], "--if-busy=wait", "--no-wait")

        self.do("hold", "old", "--gpu", UUIDS[LEAVING])
        self.assignment("train", "bound")
        self.workload = self.kubelet.proc.spawn("python", GPUPLUG_ALLOCATION_ID="old")
        self.do("simulate", "fault", "use", LEAVING, self.workload)
        self.do("release", "old", "--no-wait")
        wait_for(lambda: self.blockers() == {"PodsHoldDevices", "WorkloadRunning"}, "both releases to wait")
        wait_for(lambda: self.read("state/owners.json")["alarms"], "a release to be stuck")

    def gpu(self, position):
        return next(gpu for gpu in self.status().gpus if gpu.id == UUIDS[position])

    def blockers(self):
        return {blocker.reason for release in self.status().releases for blocker in release.waiting_for}

    def wait_until_delivered(self):
        def is_delivered():
            return self.read("state/journal.json").get("delivered") == self.read("state/owners.json")["lastEvent"]

        wait_for(is_delivered, "the events to be delivered")


@contextlib.contextmanager
def staged(tree):
    """Shows the daemons' logs after a failure."""
    with tempfile.TemporaryDirectory(prefix="gp-") as folder, contextlib.closing(Stage(Path(folder), tree)) as stage:
        try:
            yield stage
        except Exception:
            for log in stage.folder.glob("*.log"):
                print(f"--- {log.name}\n{log.read_text()[-1500:]}", file=sys.stderr)
            print(stage.status().assignments, stage.status().releases, stage.status().problems, file=sys.stderr)
            raise
