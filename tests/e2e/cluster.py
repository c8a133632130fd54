"""A real one-node cluster, from node.sh, with gpuplug processes running beside its kubelet."""

import contextlib
import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from signal import SIGCONT

import pytest

from tests.e2e import api

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuplug"
GPUPLUG = str(Path(sys.executable).with_name("gpuplug"))

SUITES = {"containerd1": "trixie", "containerd2": "forky"}
DEFAULT_RUNTIME = "containerd1"
on_both_runtimes = pytest.mark.parametrize("node", SUITES, indirect=True)

# install.sh brings the first version. `make e2e KUBERNETES=1.33` runs another wherever a cluster names none.
BUNDLED_KUBERNETES, OLD_KUBERNETES = "1.34", "1.33"
KUBERNETES = os.environ.get("KUBERNETES") or BUNDLED_KUBERNETES

# The gates that tests rely on, each with the minor versions in which it can be set. Their defaults change in 1.36, so
# every cluster sets all of them. Whoever runs a version after 1.37 has to look up which gates it has locked.
_SETTABLE = {
    "DRAConsumableCapacity": range(34, 38),
    "DRADeviceBindingConditions": range(34, 38),
    "DRADeviceTaints": range(33, 38),
    "DRAExtendedResource": range(34, 37),
    "DRAPartitionableDevices": range(33, 38),
    "ResourceHealthStatus": range(31, 38),
}
# No component starts with one of these on while the gate that it needs is off. Each has the version that turns it on.
_DEPENDENT = {
    "DRADeviceTaintRules": ("DRADeviceTaints", 37),
    "DRAFractionalCapacityRange": ("DRAConsumableCapacity", 37),
    "ResourceHealthStatusMessage": ("ResourceHealthStatus", 36),
}

# Each cluster's runtime, the gates that are on, and its version. Consumable capacity upsets the scheduler of 1.34, so
# it is apart.
PLAIN, GATED, SHARES, REAL_DRIVER, OLD, FLEET = "containerd1", "containerd2", "shares", "driver", "old", "fleet"
_DRA_GATES = "DRADeviceBindingConditions", "DRAPartitionableDevices", "DRADeviceTaints", "DRAExtendedResource"
CLUSTERS = {
    PLAIN: ("containerd1", ()),
    GATED: ("containerd2", (*_DRA_GATES, "ResourceHealthStatus")),
    SHARES: ("containerd2", ("DRAConsumableCapacity", "DRAExtendedResource")),
    REAL_DRIVER: ("containerd2", ()),  # its tests install a driver on the node
    OLD: ("containerd1", (), OLD_KUBERNETES),
    FLEET: ("containerd1", ()),  # its tests stop the API server, and leave gpuplug installed
}

RESOURCE = "nvidia.com/gpu"
BUSYBOX = "localhost/busybox:1"
PLUGIN_DIR = "/var/lib/kubelet/device-plugins"
MANIFESTS = "/etc/kubernetes/manifests"
# Process 1 ignores a signal that it does not handle, and each deletion would wait for the grace period.
SLEEP = ["sh", "-c", "trap exit TERM; sleep 86400 & wait"]
_PATHS = {
    "node": "/api/v1/nodes",
    "pod": "/api/v1/namespaces/{}/pods",
    "event": "/api/v1/namespaces/{}/events",
    "poddisruptionbudget": "/apis/policy/v1/namespaces/{}/poddisruptionbudgets",
    "serviceaccount": "/api/v1/namespaces/{}/serviceaccounts",
    "resourceclaim": "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims",
    "resourceslice": "/apis/resource.k8s.io/v1/resourceslices",
    "customresourcedefinition": "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    "gpuhold": "/apis/gpuplug.dev/v1alpha1/gpuholds",
    "gpunode": "/apis/gpuplug.dev/v1alpha1/gpunodes",
}
PATIENCE = 120  # seconds; only a failing test waits this long


def wait_for(what, look, timeout=PATIENCE, pause=0.05):
    """Returns the first true value of `look()`."""
    deadline = time.monotonic() + timeout
    while not (value := look()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
    return value


def run(*command, check=True, stdin="", timeout=PATIENCE):
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=timeout, check=False)
    assert not (check and done.returncode), f"{shlex.join(words)} exited {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def feature_gates(version, on=()):
    """Whether each gate is on, for those that this version of Kubernetes can set."""
    assert set(on) <= _SETTABLE.keys(), f"add {set(on) - _SETTABLE.keys()} to the gates that tests rely on"
    minor = int(version.split(".")[1])
    gates = {gate: gate in on for gate, minors in _SETTABLE.items() if minor in minors}
    return gates | {gate: needs in on for gate, (needs, since) in _DEPENDENT.items() if minor >= since}


def whole_lines(path):
    """Of a file that is being appended to, or is yet to be made."""
    return path.read_text().split("\n")[:-1] if path.exists() else []


@contextlib.contextmanager
def installing(name):
    """Waits for another process that is installing the same, so tests can start beside `make e2e-tools`."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def installed(name, script, *arguments, last):
    """The cache folder that `script` fills. `last` is the file that it makes last."""
    folder = CACHE / name
    with installing(name):
        if not (folder / last).exists():
            run(HERE / script, folder, *arguments, timeout=1200)
    return folder


def tools_for(runtime):
    return installed(f"node-{SUITES[runtime]}", "install.sh", SUITES[runtime], last="cni")


def kubernetes_programs(version):
    return installed(f"kubernetes-{version}", "install-kubernetes.sh", version, last="bin/kubelet") / "bin"


class Process:
    """A background command on the node."""

    def __init__(self, node, command, log):
        self._node, self.log_path = node, log
        pid_file = log.with_suffix(".pid")
        wrapper = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', pid_file]
        with log.open("w") as output:
            self._child = subprocess.Popen(
                [*node.prefix, *wrapper, *command], stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT
            )
        self.pid = int(wait_for(f"{log.stem} to start", lambda: pid_file.exists() and pid_file.read_text()))

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def running(self):
        return self._child.poll() is None

    def signal(self, name):
        self._node.run("kill", f"-{name}", self.pid, check=False)

    def resume(self):
        """nsenter stops when its child does, and goes on only if it is told to as well."""
        self.signal("CONT")
        self._child.send_signal(SIGCONT)

    def wait(self):
        return self._child.wait(PATIENCE)

    def stop(self, signal="TERM"):
        """Returns the exit status."""
        if self.running:
            self.signal(signal)
            self._child.send_signal(SIGCONT)
        return self.wait()

    def kill(self):
        self.stop("KILL")


class Node:
    def __init__(self, runtime, gates=(), kubernetes=KUBERNETES):
        self.runtime, self.gates, self.kubernetes = runtime, feature_gates(kubernetes, gates), kubernetes
        self._folder = Path(tempfile.mkdtemp(prefix="gp-e2e-"))
        self._state = self._folder / "node"
        self.prefix = [HERE / "node.sh", "exec", self._state]
        self._processes = []
        self._images = {BUSYBOX}

    def up(self):
        tools = tools_for(self.runtime)
        env = {"FEATURE_GATES": ",".join(f"{gate}={json.dumps(on)}" for gate, on in self.gates.items())}
        if self.gates.get("DRADeviceTaints"):  # else the scheduler waits for DeviceTaintRules, and places no pod
            env["RUNTIME_CONFIG"] = "resource.k8s.io/v1alpha3=true"
        if self.kubernetes != BUNDLED_KUBERNETES:
            env["KUBERNETES_BIN"] = kubernetes_programs(self.kubernetes)
        done = run(*_with(env), HERE / "node.sh", "up", tools, self._state, check=False, timeout=3 * PATIENCE)
        assert done.returncode == 0, done.stderr + _tails(self._state.glob("*.log"), 15)
        info = self.get("node", "node")["status"]["nodeInfo"]
        for version in (info["kubeletVersion"], self._read("/version")["gitVersion"]):
            assert f"{version}.".startswith(f"v{self.kubernetes}."), f"{version} runs in place of {self.kubernetes}"
        version = info["containerRuntimeVersion"]
        assert version.replace("://", "").startswith(self.runtime), f"Debian {SUITES[self.runtime]} now has {version}"
        wait_for("the default account", lambda: self.get("serviceaccount", "default"))

    def down(self):
        if (self._state / "unshare.pid").exists():
            run(HERE / "node.sh", "down", self._state)
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._folder)

    def reset(self):
        """Leaves no pod, no process and no file of gpuplug's for the next test."""
        for process in self._processes:  # first, so that the Node forgets the GPUs while the pods end
            process.kill()
            process.log_path.with_suffix(".pid").unlink()
        self._processes.clear()
        self.delete_pods()
        self.sh("rm -rf /etc/gpuplug /run/gpuplug /var/lib/gpuplug /etc/cdi/* /run/cdi/*")
        self.wait_allocatable(0)

    def report(self):
        events = self.kubectl("get", "events", "--sort-by=.lastTimestamp", check=False).splitlines()[-20:]
        pods = self.kubectl("get", "pods", check=False)
        own = _tails((process.log_path for process in self._processes), 60)
        system = _tails((self._state / f"{name}.log" for name in ("kubelet", "containerd")), 12)
        return "\n".join([pods, *events, own, system])

    # Commands and files

    def run(self, *command, **options):
        return run(*self.prefix, *command, **options)

    def sh(self, script, **options):
        return self.run("sh", "-ec", script, **options).stdout

    def path(self, path):
        """Where this process finds a file of the node. Absolute links on the way lead out of the node."""
        outer = (self._state / "unshare.pid").read_text().strip()
        return Path(f"/proc/{outer}/root", str(path).lstrip("/"))

    def gpuplug(self, *arguments, env=None, **options):
        return self.run(*_with(env), GPUPLUG, *arguments, **options)

    def spawn(self, *command, env=None):
        log = self._folder / f"{len(self._processes)}-{Path(command[0]).name}.log"
        self._processes.append(Process(self, [*_with(env), *map(str, command)], log))
        return self._processes[-1]

    def start(self, *arguments, env=None):
        """Starts `gpuplug ARGUMENTS` in the background."""
        return self.spawn(GPUPLUG, *arguments, env=env)

    def serve(self, host, *flags, gpus, strategy="cdi-cri"):
        """Starts the plugin on a simulated host, and waits until the node offers `gpus` GPUs."""
        plugin = self.start("serve", "--simulate", host, "--device-list-strategy", strategy, *flags)
        self.wait_allocatable(gpus)
        return plugin

    def kill_component(self, name):
        """Kills the kubelet, containerd or the like, and waits until node.sh has started another."""
        pid_file = self._state / f"{name}.pid"
        old = pid_file.read_text().strip()
        self.run("kill", "-KILL", old)
        wait_for(f"a new {name}", lambda: pid_file.read_text().strip() not in ("", old))

    @contextlib.contextmanager
    def stopped(self, name):
        """The component is dead inside the block, and starts again after it."""
        off = self._state / f"{name}.off"
        off.touch()
        try:
            self.run("kill", "-KILL", (self._state / f"{name}.pid").read_text().strip())
            yield
        finally:
            off.unlink()

    @contextlib.contextmanager
    def frozen_shim(self, uid):
        """Nobody can end that pod's processes inside the block. A frozen containerd would stop the kubelet's loop."""
        parents = {}
        for folder in self.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if uid in (folder / "cgroup").read_text():
                    parents[folder.name] = (folder / "stat").read_text().rpartition(")")[2].split()[1]
        (pid,) = set(parents.values()) - set(parents)
        self.run("kill", "-STOP", pid)
        try:
            yield
        finally:
            self.run("kill", "-CONT", pid)

    def load_image(self, rootfs, name=None, env=()):
        name = name or f"localhost/{rootfs.name}:1"
        if name not in self._images:
            run(
                *_with({"IMAGE_ENV": json.dumps(env)} if env else {}),
                HERE / "node.sh",
                "image",
                self._state,
                name,
                rootfs,
            )
            self._images.add(name)
        return name

    # Kubernetes

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def get(self, kind, name, namespace="default"):
        """The object, or None."""
        return self._read(f"{_PATHS[kind].format(namespace)}/{name}")

    def items(self, kind, fields):
        return self._read(_PATHS[kind].format("default"), fieldSelector=fields)["items"]

    def _read(self, path, **query):
        return self._request("GET", path, **query)

    def _request(self, method, path, body=None, **query):
        return api.request(self._state / "api.sock", method, path, body, **query)

    def create(self, manifest):
        """Returns the new object."""
        path = _PATHS[manifest["kind"].lower()].format("default")
        return self._request("POST", path, manifest, fieldValidation="Strict")

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def delete(self, *objects):
        """Of these only pods and CRDs go later. kubectl's own wait would take a third of a second for each object."""
        self.kubectl("delete", "--wait=false", "-f", "-", stdin="\n".join(map(json.dumps, objects)))
        for one in objects:
            if (kind := one["kind"].lower()) in ("pod", "customresourcedefinition"):
                self.wait_gone(kind, one["metadata"]["name"], one["metadata"].get("namespace", "default"))

    def wait_gone(self, kind, name, namespace="default"):
        wait_for(f"the {kind} {name} to go", lambda: not self.get(kind, name, namespace))

    def audited_kubeconfig(self, rules):
        """The path of a kubeconfig that has only these RBAC rules, and whose requests `audit` returns."""
        rbac, named = "rbac.authorization.k8s.io", {"metadata": {"name": "audited"}}
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "audited"},
            "subjects": [{"kind": "ServiceAccount", "name": "audited", "namespace": "default"}],
        }
        items = [
            {"apiVersion": "v1", "kind": "ServiceAccount", **named},
            {"apiVersion": f"{rbac}/v1", "kind": "ClusterRole", "rules": rules, **named},
            {"apiVersion": f"{rbac}/v1", "kind": "ClusterRoleBinding", **binding, **named},
        ]
        self.apply(*items)
        config = json.loads(self.kubectl("config", "view", "--flatten", "-o", "json"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", "audited").strip()}
        path = self._folder / "audited.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def audit(self):
        """Each request as (verb, URI)."""
        entries = map(json.loads, whole_lines(self._state / "audit.jsonl"))
        return [(entry["verb"], entry["requestURI"]) for entry in entries]

    def allocatable(self, name="node"):
        return int(self.get("node", name)["status"]["allocatable"].get(RESOURCE, 0))

    def wait_allocatable(self, count, name="node"):
        wait_for(f"{count} allocatable GPUs", lambda: self.allocatable(name) == count)

    def create_pod(self, name, gpus=0, *, image=BUSYBOX, **container):
        """A pod that sleeps. Further keywords are fields of its container."""
        main = {"name": "main", "image": image, "imagePullPolicy": "Never", "command": SLEEP}
        if gpus:
            main["resources"] = {"limits": {RESOURCE: gpus}}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name},
            "spec": {
                "containers": [main | container],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,  # with 0, the object would go before its container
                "automountServiceAccountToken": False,
            },
        }
        self.create(pod)

    def wait_running(self, name, namespace="default"):
        def running():
            pod = self.get("pod", name, namespace)
            assert pod["status"]["phase"] in ("Pending", "Running"), f"{name} ended: {pod['status']}"
            return pod["status"]["phase"] == "Running" and pod

        return wait_for(f"{name} to run", running)

    def wait_unschedulable(self, name):
        def refused():
            conditions = self.get("pod", name)["status"].get("conditions", [])
            return any(f"Insufficient {RESOURCE}" in condition.get("message", "") for condition in conditions)

        wait_for(f"the scheduler to find no GPU for {name}", refused)

    def run_pod(self, name, gpus=0, **options):
        self.create_pod(name, gpus, **options)
        return self.wait_running(name)

    def delete_pod(self, name):
        assert self.delete_pods(fieldSelector=f"metadata.name={name}"), f"there is no pod {name}"

    def delete_pods(self, namespace="default", **selectors):
        """Returns their UIDs once they have gone. With the namespace None, it looks in all."""
        path = _PATHS["pod"].format(namespace) if namespace else "/api/v1/pods"

        def found():
            return {pod["metadata"]["uid"]: pod["metadata"] for pod in self._read(path, **selectors)["items"]}

        doomed = found()
        for metadata in doomed.values():
            self._request("DELETE", f"{_PATHS['pod'].format(metadata['namespace'])}/{metadata['name']}")
        wait_for("the deleted pods to go", lambda: doomed.keys().isdisjoint(found()))
        return set(doomed)

    def exec(self, pod, *command, **options):
        return self.kubectl("exec", pod, "--", *command, **options)

    def gpu_nodes(self, pod, *flags):
        """The /dev/nvidiaN that a pod sees. The flags are kubectl's."""
        return self.kubectl(
            "exec", pod, *flags, "--", "find", "/dev", "-maxdepth", "1", "-name", "nvidia[0-9]*"
        ).split()


def _with(env):
    return ["env", *(f"{name}={value}" for name, value in (env or {}).items())]


def _tails(paths, count):
    return "\n".join(
        "\n".join([f"--- {path.name}", *path.read_text(errors="replace").splitlines()[-count:]]) for path in paths
    )
