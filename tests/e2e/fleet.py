"""manifests/gpuplug.yaml on two real nodes, and people who have only kubectl and a kubeconfig.

The pods are the DaemonSet's own, with their tokens, probes and rolling update. Only the GPUs are simulated.
"""

import contextlib
import json
import os
import subprocess
import uuid
from pathlib import Path

from deviceplugin.model.objects import API_VERSION
from tests.e2e.cluster import GPUPLUG, PATIENCE, run, wait_for, whole_lines
from tests.e2e.driver import load_checkout
from tests.e2e.holds import STATE, WITNESS, pod
from tests.e2e.lab import documents
from tests.e2e.rights import Caller
from tests.e2e.second_node import FIRST, SECOND, SecondNode

GPUS = {FIRST: 6, SECOND: 4}
MODELS = {FIRST: "NVIDIA A100-PCIE-40GB", SECOND: "Tesla T4"}
_HOST = f"{STATE}/host.json"  # Every container of gpuplug's pod has that folder.
_NOBODY = 65534


def gpu_id(node, index):
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{index}.{node}')}"


def gpu_hold(name, node=FIRST, **spec):
    return {"apiVersion": API_VERSION, "kind": "GPUHold", "metadata": {"name": name}, "spec": {"nodeName": node} | spec}


def conditions(found):
    return {condition["type"]: condition for condition in found.get("status", {}).get("conditions", ())}


def _manifest():
    objects = documents("gpuplug.yaml")
    (daemon_set,) = (one for one in objects if one["kind"] == "DaemonSet")
    env = {"GPUPLUG_SIMULATE": _HOST, "GPUPLUG_HEALTH_QUIET": "1"}
    for container in daemon_set["spec"]["template"]["spec"]["containers"]:
        container["env"] += [{"name": name, "value": value} for name, value in env.items()]
    return objects


class Person:
    """Has one of the shipped roles, and shares only the network with the nodes.

    Their programs run as `nobody`. They may read any file, because Python and kubectl can be in root's home.
    """

    def __init__(self, node, folder, name, role):
        self.name, self.home = f"system:serviceaccount:default:{name}", folder / name
        rbac = "rbac.authorization.k8s.io"
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": role},
            "subjects": [{"apiGroup": rbac, "kind": "User", "name": self.name}],
        }
        admin, named = Caller(node), {"metadata": {"name": name}}
        accounts = "/api/v1/namespaces/default/serviceaccounts"
        admin.do("POST", accounts, named)
        admin.do("POST", f"/apis/{rbac}/v1/clusterrolebindings", named | binding)
        token = admin.do("POST", f"{accounts}/{name}/token", {"spec": {}})["status"]["token"]
        self.requests = Caller(node, token)

        config = json.loads(node.kubectl("config", "view", "--flatten", "-o", "json"))
        config["users"][0]["user"] = {"token": token}
        (self.home / ".kube").mkdir(parents=True)
        (self.home / ".kube/config").write_text(json.dumps(config))
        for path in (self.home, self.home / ".kube"):
            os.chown(path, _NOBODY, _NOBODY)
        programs = f"{Path(GPUPLUG).parent}:{(node._state / 'path').read_text().strip()}"
        self._prefix = [
            *("nsenter", f"--net={node.path('/proc/1/ns/net')}"),
            *("setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"),
            *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
            *("env", "--ignore-environment", f"HOME={self.home}", f"PATH={programs}"),
        ]

    def kubectl(self, *arguments, **options):
        return run(*self._prefix, "kubectl", *arguments, **options)

    def gpuplug(self, *arguments, **options):
        done = self.kubectl("gpuplug", *arguments, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    @contextlib.contextmanager
    def following(self, log, *arguments):
        """Runs a command of gpuplug's that never ends by itself."""
        command = [*self._prefix, "kubectl", "gpuplug", *arguments]
        with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
            try:
                yield
            finally:
                process.kill()

    def json(self, *arguments):
        return json.loads(self.gpuplug(*arguments, "-o", "json").stdout)

    def apply(self, *objects, **options):
        return self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, objects)), **options)

    def wait(self, what, *objects):
        self.kubectl("wait", f"--for={what}", f"--timeout={PATIENCE - 10}s", *objects)


class Fleet:
    """Tests act through its people. What it does itself is what hardware, workloads and an admin would do."""

    def __init__(self, node, folder):
        self.node = node
        node.sh(f"mkdir {WITNESS}")
        self.nodes = {FIRST: node, SECOND: SecondNode(node, folder / SECOND)}
        for name, machine in self.nodes.items():
            gpus = [
                {
                    "uuid": gpu_id(name, n),
                    "name": MODELS[name],
                    "memoryMib": 16384,
                    "minor": n,
                    "pci": f"0000:1{n}:00.0",
                }
                for n in range(GPUS[name])
            ]
            machine.path(STATE).mkdir()
            machine.path(_HOST).write_text(json.dumps({"description": name, "gpus": gpus}))
        load_checkout(folder / "image", [GPUPLUG], *self.nodes.values())
        node.apply(*_manifest())
        self.admin = Caller(node)
        self.viewer = Person(node, folder, "viewer", "gpuplug-viewer")
        self.operator = Person(node, folder, "ops", "gpuplug-operator")
        self.colleague = Person(node, folder, "team-a", "gpuplug-operator")
        for name, count in GPUS.items():
            node.wait_allocatable(count, name)

    def report(self):
        objects = self.node.kubectl("get", "gpuplug,pods", "--all-namespaces", "-o", "wide", check=False)
        logs = (f"--- {name}\n{self.log(name)[-6000:]}" for name in self.nodes)
        return "\n".join([objects, *logs, self.node.report()])

    # What a test looks at, without starting a program

    def log(self, name):
        """Of gpuplug's containers that the node still has."""
        texts = []
        for folder, _, files in os.walk(self.nodes[name].path("/var/log/pods")):
            with contextlib.suppress(FileNotFoundError):  # The kubelet removes an old pod's at any time.
                texts += [Path(folder, file).read_text() for file in files if "/kube-system_" in folder]
        return "".join(texts)

    def journal(self, name, hold):
        events = map(json.loads, whole_lines(self.nodes[name].path(f"{STATE}/events.jsonl")))
        return [event for event in events if event.get("allocation") == hold]

    def published(self, name):
        return (self.node.get("gpunode", name) or {}).get("status", {})

    def agent_pod(self, name):
        """Its namespace and name."""
        return self.published(name)["agent"]["pod"].split("/")

    def wait_free(self, name, count):
        wait_for(f"{count} free GPUs on {name}", lambda: self.published(name).get("counts", {}).get("free") == count)

    def hold(self, name):
        """The GPUHold's status."""
        return self.node.get("gpuhold", name).get("status", {})

    def wait_phase(self, name, phase):
        return wait_for(f"{name} to be {phase}", lambda: (status := self.hold(name)).get("phase") == phase and status)

    def wait_event(self, about, reason):
        return wait_for(reason, lambda: self.node.items("event", f"involvedObject.name={about},reason={reason}"))

    def env_of(self, name, hold):
        """Empty unless the hold is bound."""
        return whole_lines(self.nodes[name].path(f"/run/gpuplug/allocations/{hold}.env"))

    # What happens on the nodes

    def run_pod(self, name, node):
        """Returns the index of its GPU."""
        manifest = pod(name, nodeSelector={"kubernetes.io/hostname": node}, terminationGracePeriodSeconds=1)
        self.admin.do("POST", "/api/v1/namespaces/default/pods", manifest)
        (beat, *_) = wait_for(f"{name} to run", lambda: whole_lines(self.node.path(f"{WITNESS}/{name}")))
        return int(beat.split()[1])

    def start_workload(self, name, hold):
        return self.nodes[name].spawn("sleep", "600", env=dict(line.split("=", 1) for line in self.env_of(name, hold)))

    def fault(self, name, *arguments):
        self.nodes[name].gpuplug("simulate", "fault", *arguments, "--simulate", _HOST)

    def power_off_second(self):
        """Its simulated hardware gets the ID of the next boot."""
        second = self.nodes[SECOND]
        second.down()
        root = second.disk / "gpuplug"
        simulated = "--simulate", root / "host.json", "--simulate-root", root / "simulated/host"
        self.node.gpuplug("simulate", "fault", "reboot", *simulated)

    def as_agent(self, name):
        """With a token of the agent's own pod."""
        namespace, own = self.agent_pod(name)
        request = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": own}}}
        answer = self.admin.do("POST", f"/api/v1/namespaces/{namespace}/serviceaccounts/gpuplug/token", request)
        return Caller(self.node, answer["status"]["token"])
