"""A real Docker engine from kind.sh, whose host is a simulated Jetson, with the cluster that `make lab` creates."""

import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from csvdiscovery import DEFAULT_FOLDER
from tests.e2e import api
from tests.e2e.cluster import CACHE, GPUPLUG, HERE, PATIENCE, RESOURCE, SLEEP, installing, run, wait_for

TOP = HERE.parents[1]
MANIFESTS = TOP / "manifests"
KIND = HERE / "kind.sh"
WORKER, CONTROL_PLANE = NODES = "gpu-lab-worker", "gpu-lab-control-plane"
IMAGE = "gpuplug:local"
SIMULATED_HOST, SIMULATED_GPUS = "pcie", 4

TEGRA = "/usr/lib/aarch64-linux-gnu/nvidia"
FIRMWARE = ("/lib/firmware/tegra23x/nvdec.bin", "/lib/firmware/tegra23x/twin.bin")
AWKWARD_FILE = "/usr/share/nvidia/a $(touch injected) `b` -c.json"
LISTED_FOLDER = "/opt/tegra-data"

_KIND_CONFIG = {
    "kind": "Cluster",
    "apiVersion": "kind.x-k8s.io/v1alpha4",
    "nodes": [{"role": "control-plane"}, {"role": "worker"}],
    "featureGates": {"DRADeviceBindingConditions": False},  # A test shows what the fabric controller does without it.
    "containerdConfigPatches": ['[plugins."io.containerd.grpc.v1.cri"]\n  enable_cdi = false'],
    # By default each change of what a node offers shows up to 10 s late.
    "kubeadmConfigPatches": [
        "kind: KubeletConfiguration\nnodeStatusUpdateFrequency: 500ms\nnodeStatusReportFrequency: 10s"
    ],
}


@installing("kind")
def install_kind():
    """Also stocks what the Dockerfile installs, because the engine has no route out."""
    if not (CACHE / "kind/node/etc/systemd/journald.conf.d/kind.conf").exists():
        run(KIND, "install", CACHE, "forky", timeout=1800)
    stocked, requirements = CACHE / "kind/stock/requirements.txt", TOP / "requirements.txt"
    if not stocked.exists() or stocked.read_bytes() != requirements.read_bytes():
        run(KIND, "stock", CACHE, "apt", "--no-install-recommends", "python3", "python3-pip", timeout=600)
        run(KIND, "stock", CACHE, "pip", "--requirement", requirements, timeout=600)
        shutil.copy(requirements, stocked)


def simulated_root(host, root):
    run(GPUPLUG, "simulate", "create", "--simulate", host, "--simulate-root", root)
    return root


def documents(path):
    return list(yaml.load_all((MANIFESTS / path).read_text(), yaml.CSafeLoader))


class Lab:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="gp-kind-"))
        self._state = self.folder / "engine"
        self._head_start = self._proxy = None
        self.first_run = ""

    def get_ready(self):
        """Does in the background what needs no cluster: it starts the engine, and builds what `make lab` will."""

        def work():
            self._start_engine()
            self.run("docker", "build", "--tag", IMAGE, TOP, timeout=900)
            if shutil.which("nvcc"):
                self.run("make", "-C", TOP / "examples/cuda-check", "image", timeout=900)

        threads = ThreadPoolExecutor(1)
        self._head_start = threads.submit(work)
        threads.shutdown(wait=False)

    def _start_engine(self):
        install_kind()
        run(KIND, "up", CACHE, self._state, timeout=3 * PATIENCE)
        self._become_a_jetson()

    def up(self):
        if self._head_start:
            self._head_start.result()
        else:
            self._start_engine()
        config = self.folder / "kind.yaml"
        config.write_text(json.dumps(_KIND_CONFIG))
        self.first_run = self.make_lab(f"SIMULATE={SIMULATED_HOST}", f"KIND_CONFIG={config}").stdout
        self.kubectl("taint", "node", CONTROL_PLANE, "node-role.kubernetes.io/control-plane-")
        proxy = [KIND, "exec", self._state, "kubectl", "proxy", "--unix-socket", self.folder / "api.sock"]
        self._proxy = subprocess.Popen(proxy, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
        assert "Starting to serve" in self._proxy.stdout.readline()

    def down(self):
        if self._head_start:
            self._head_start.exception()  # waits for its end
        if (self._state / "unshare.pid").exists():
            run(KIND, "down", self._state)
        if self._proxy:
            self._proxy.communicate()
        shutil.rmtree(self.folder)

    def _become_a_jetson(self):
        """The engine has a /dev of its own, and overlays on /etc, /opt and /usr."""
        root = simulated_root("orin", self.folder / "orin")
        os.link(f"{root}{FIRMWARE[0]}", f"{root}{FIRMWARE[1]}")
        for path in (AWKWARD_FILE, f"{LISTED_FOLDER}/deep/table.bin"):
            Path(f"{root}{path}").parent.mkdir(parents=True)
            Path(f"{root}{path}").write_text("data")
        Path(f"{root}{DEFAULT_FOLDER}/l4t.csv").write_text(
            f"\ufefflib, {AWKWARD_FILE}\r\n# a comment\r\n\r\nlib, /usr/lib/absent.so\r\n"
            f" LIB ,/lib/firmware/tegra23x/tw*.bin  # a hard link\r\ndir, {LISTED_FOLDER}"
        )
        assert os.path.realpath("/lib") == "/usr/lib"
        (root / "lib/firmware").rename(root / "usr/lib/firmware")
        self.add_to_host(root, "dev", "etc", "opt", "usr")

    def add_to_host(self, root, *folders):
        self.run("sh", "-ec", 'tar -C "$0" -c "$@" | tar -xp --no-overwrite-dir -C /', root, *folders)

    def report(self):
        commands = (
            ("get", "pods", "--all-namespaces", "-o", "wide"),
            ("events", "--all-namespaces", "--types", "Warning"),
            ("-n", "kube-system", "logs", "-l", "app.kubernetes.io/name", "--all-containers", "--prefix", "--tail=25"),
        )
        return "\n".join(self.kubectl(*command, check=False) for command in commands)

    # Commands

    def run(self, *command, **options):
        return run(KIND, "exec", self._state, *command, **options)

    def make_lab(self, *variables, **options):
        return self.run("make", "-C", TOP, "lab", "KIND_IMAGE=kind-node:local", *variables, timeout=900, **options)

    def enable(self, *arguments, **options):
        return self.run(TOP / "scripts/enable-gpu-in-kind.sh", *arguments, **options)

    def on(self, node, *command, **options):
        return self.run("docker", "exec", "--interactive", node, *command, **options).stdout

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--ignore-not-found", "-o", "json") or "null")

    def _read(self, path, **query):
        return api.request(self.folder / "api.sock", "GET", path, **query)

    def pods(self, namespace="default", **selectors):
        return self._read(f"/api/v1/namespaces/{namespace}/pods", **selectors)["items"]

    def pod(self, name):
        """The object, or None."""
        return self._read(f"/api/v1/namespaces/default/pods/{name}")

    def containerd_starts(self):
        return [self.on(node, "systemctl", "show", "--property=InvocationID", "containerd") for node in NODES]

    # gpuplug

    def apply(self, objects):
        self.kubectl("apply", "-f", "-", stdin=yaml.safe_dump_all(objects))

    def wait_rolled_out(self, name="gpuplug"):
        self.kubectl("-n", "kube-system", "rollout", "status", f"daemonset/{name}", f"--timeout={PATIENCE - 10}s")
        wait_for("the old pods to go", lambda: not any("deletionTimestamp" in p["metadata"] for p in self._plugins()))

    def uninstall(self):
        """Removes every plugin, and what the agent remembers of the simulated GPUs."""
        self.kubectl("-n", "kube-system", "delete", "daemonsets", "-l", "app.kubernetes.io/name")
        wait_for("the plugins to go", lambda: not self.plugin_pods())
        for node in NODES:
            self.on(node, "sh", "-c", "! grep -qs GPU- /var/lib/gpuplug/owners.json || rm /var/lib/gpuplug/*.json")
        self.wait_allocatable(0, 0)

    def plugin_pods(self):
        return {pod["spec"]["nodeName"]: pod for pod in self._plugins() if "nodeName" in pod["spec"]}

    def _plugins(self):
        return self.pods("kube-system", labelSelector="app.kubernetes.io/name")

    def in_plugin_pod(self, node, *command, **options):
        name = self.plugin_pods()[node]["metadata"]["name"]
        return self.run("kubectl", "-n", "kube-system", "exec", name, "--", *command, **options)

    def plugin_log(self, node):
        name = self.plugin_pods()[node]["metadata"]["name"]
        return self.kubectl("-n", "kube-system", "logs", name, "--all-containers")

    def allocatable(self):
        nodes = (self._read(f"/api/v1/nodes/{name}") for name in NODES)
        return tuple(int(node["status"]["allocatable"].get(RESOURCE, 0)) for node in nodes)

    def wait_allocatable(self, worker, control_plane=None):
        def reached():
            now = self.allocatable()
            return now[0] == worker and control_plane in (None, now[1])

        wait_for(f"{worker} GPUs on the worker and {control_plane} on the control plane", reached)

    # Pods

    def start_sleeper(self, name, gpus, node=WORKER):
        (pod,) = documents("examples/inspect.yaml")
        pod["metadata"]["name"] = name
        pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
        pod["spec"]["containers"][0] |= {"image": IMAGE, "command": SLEEP, "resources": {"limits": {RESOURCE: gpus}}}
        self.apply([pod])
        return self.wait_phase(name, "Running")

    def wait_phase(self, name, phase):
        def reached():
            pod = self.pod(name)
            now = pod["status"]["phase"]
            assert now in (phase, "Pending", "Running"), f"{name} is {now}: {self.kubectl('logs', name, check=False)}"
            return now == phase and pod

        return wait_for(f"{name} to be {phase}", reached)

    def run_example(self, name, phase="Succeeded"):
        """Returns the pod's log."""
        self.kubectl("apply", "-f", MANIFESTS / f"examples/{name}.yaml")
        self.wait_phase(name, phase)
        return self.kubectl("logs", name)
