"""A node with a pod on every GPU and MIG instance, and an agent with the rights and policies of manifests/gpuplug.yaml.

Each pod's process has a context on its simulated device. So the simulated driver refuses to destroy, reset or unload
what a pod still uses.
"""

import contextlib
import itertools
import json
import time
from pathlib import Path
from typing import NamedTuple

from deviceplugin.kubelet.checkpoint import FILE_NAME
from deviceplugin.model.mig import CONFIG_LABEL, STATE_LABEL
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.machine import Process, SharedState
from deviceplugin.simulation.tree import changing
from tests.e2e.cluster import HERE, PLUGIN_DIR, RESOURCE, wait_for, whole_lines
from tests.e2e.fleet import Person
from tests.e2e.holds import STATE
from tests.e2e.lab import documents
from tests.e2e.rights import NODE, NODES, Caller

L40S, SPLIT, HOPPER, AMPERE = 1, 2, 3, 4  # by index; GPU 0 is another L40S
LARGE, MEDIUM = "nvidia.com/mig-3g.40gb", "nvidia.com/mig-2g.20gb"
USUAL = {RESOURCE: 4, LARGE: 1, MEDIUM: 1}  # what the node offers under the MIG config `usual`
HOST = HERE / "hosts/maintained.yaml"
_HARDWARE = f"{STATE}/simulated/maintained"
_ENV = {
    "GPUPLUG_SIMULATE": HOST,
    "GPUPLUG_SCAN_INTERVAL": 0.5,
    "GPUPLUG_HEALTH_QUIET": 1,
    "GPUPLUG_MIG_CONFIG_FILE": HERE / "hosts/mig-configs.yaml",
    "MIG_STRATEGY": "mixed",
    "DEVICE_LIST_STRATEGY": "cdi-cri",
}
_OPERATOR = "maintainer"


class Tenant(NamedTuple):
    """A running pod, with all that has to stay as it is unless its own device is maintained."""

    name: str
    uid: str
    container: str
    resource: str
    device: str  # the UUID of its GPU or MIG instance
    gpu: int


def _rights():
    return [one for one in documents("gpuplug.yaml") if one["kind"] != "DaemonSet"]


class MaintainedHost:
    def __init__(self, node, folder):
        self.node, self.tenants, self.began = node, [], time.time()
        self._names, self._processes = (f"tenant-{number}" for number in itertools.count()), []
        self._admin = Caller(node)
        node.apply(*_rights())
        self._operator = Person(node, folder, _OPERATOR, "gpuplug-operator")
        self._kubeconfig = self._agent_kubeconfig(folder)
        self.gpuplug("simulate", "create")
        self._hardware = SharedState(node.path(_HARDWARE))
        self.label(CONFIG_LABEL, "usual")
        self.start_plugin()
        self.start_agent()

    def _agent_kubeconfig(self, folder):
        node = self.node
        bound = "--bound-object-kind=Node", f"--bound-object-name={NODE}"
        token = node.kubectl("-n", "kube-system", "create", "token", "gpuplug", *bound).strip()
        config = json.loads(node.kubectl("config", "view", "--flatten", "-o", "json"))
        config["users"][0]["user"] = {"token": token}
        (folder / "agent.kubeconfig").write_text(json.dumps(config))
        cordon = "PATCH", f"{NODES}/{NODE}?dryRun=All", {"spec": {"unschedulable": True}}
        wait_for("the policies to be enforced", lambda: "Policy" in Caller(node, token).send(*cordon).text)
        return folder / "agent.kubeconfig"

    def uninstall(self):
        node = self.node
        node.reset()
        node.delete(*_rights())
        node.kubectl("delete", "serviceaccount,clusterrolebinding", _OPERATOR, "--wait=false")
        self._admin.do("DELETE", "/api/v1/namespaces/default/events")
        metadata = node.get("node", NODE)["metadata"]
        ours = {
            kind: {key: None for key in metadata[kind] if key.startswith(("nvidia.com/", "gpuplug.dev/"))}
            for kind in ("labels", "annotations")
        }
        self._admin.do("PATCH", f"{NODES}/{NODE}", {"metadata": ours})

    def report(self):
        return "\n".join([json.dumps(self.status()), *map(str, self.tenants), self.node.report()])

    # gpuplug

    def gpuplug(self, *arguments, **options):
        return self.node.gpuplug(*arguments, env=_ENV, **options)

    def reset_from_laptop(self, gpu):
        """The command goes by the GPUNode, which can show the hold of an earlier job for a few seconds more."""
        wait_for("the GPUNode to show no hold", lambda: not self.node.get("gpunode", NODE)["status"].get("holds"))
        return self._operator.gpuplug("reset", gpu, "--node", NODE)

    def start(self, *arguments):
        self._processes.append(self.node.start(*arguments, env=_ENV))
        return self._processes[-1]

    def start_plugin(self):
        self.plugin = self.start("serve")

    def start_agent(self, *flags):
        rights = "--kubeconfig", self._kubeconfig, "--labels", "node"
        self.agent = self.start("agent", *rights, "--mig-manager=true", "--auto-repair=true", *flags)

    def restart_agent(self, *flags):
        assert self.agent.stop() == 0
        self.start_agent(*flags)

    def complaints(self):
        lines = (line for process in self._processes for line in process.log.splitlines())
        return [line for line in lines if "Traceback" in line or "forbidden" in line]

    def status(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self.node.path("/run/gpuplug/status.json").read_text())
        return {}

    def wait_blocked_by(self, tenant):
        def blockers():
            return [blocker["message"] for one in self.status()["releases"] for blocker in one["waitingFor"]]

        wait_for(f"a move to wait for {tenant.name}", lambda: f"default/{tenant.name} holds it" in blockers())

    def journal(self, gpu):
        """The types of this scene's events about a GPU or its instances."""
        events = map(json.loads, whole_lines(self.node.path(f"{STATE}/events.jsonl")))
        uuid = self.card(gpu).uuid
        return [event["type"] for event in events if event["time"] >= self.began and uuid in str(event.get("atoms"))]

    # Hardware

    def machine(self):
        return self._hardware.read_uncached()

    def card(self, gpu):
        return self.machine().gpus[gpu]

    def without_persistence(self):
        return [gpu for gpu, card in enumerate(self.machine().gpus) if not card.persistent]

    def changing(self):
        return changing(self._hardware)

    def fault(self, name, *arguments):
        with self.changing() as machine:
            inject(machine, name, tuple(map(str, arguments)))

    def stop_persistenced(self):
        """No container starts while the plugin's spec still mounts the daemon's socket."""
        self.fault("stop-persistenced")
        mounting = "grep", "-rq", "nvidia-persistenced/socket", "/run/cdi"
        wait_for("the specs to lose the socket", lambda: self.node.run(*mounting, check=False).returncode == 1)

    def reboot(self):
        """Afterwards the kubelet runs again, but no pod and no process of gpuplug's."""
        with self.node.stopped("kubelet"):
            self.agent.kill()
            self.plugin.kill()
            self.node.run("kill", "-KILL", *(self._pid_in(tenant.container) for tenant in self.tenants))
            self.node.sh("rm -rf /run/gpuplug /run/cdi/*")
            self.fault("reboot")
        self.node.delete_pods()
        self.tenants = []

    # The Node

    def labels(self):
        return self.node.get("node", NODE)["metadata"]["labels"]

    def label(self, key, value):
        self._admin.do("PATCH", f"{NODES}/{NODE}", {"metadata": {"labels": {key: value}}})

    def wait_mig(self, config, state):
        """Returns the message. The status names the config, so that the label of the one before is not taken for it."""

        def reached():
            found = self.status().get("mig") or {}
            told = found.get("config"), found.get("state"), self.labels().get(STATE_LABEL)
            return told == (config, state, state) and found

        return wait_for(f"the MIG config {config} to be {state}", reached).get("message")

    def offered(self):
        allocatable = self.node.get("node", NODE)["status"]["allocatable"]
        return {name: int(n) for name, n in allocatable.items() if name.startswith("nvidia.com/") and n != "0"}

    def wait_offered(self, counts):
        wait_for(f"the node to offer {counts}", lambda: self.offered() == counts)

    def wait_event(self, reason):
        """The messages of the Node's Events with that reason."""
        selector = f"involvedObject.kind=Node,involvedObject.name={NODE},reason={reason}"
        return [event["message"] for event in wait_for(reason, lambda: self.node.items("event", selector))]

    # Pods

    def ask_for(self, resource):
        """Returns the new pod's name."""
        name = next(self._names)
        self.node.create_pod(name, resources={"limits": {resource: 1}})
        return name

    def move_in(self, name):
        """Waits until the pod runs, and gives its process a context on its device."""
        pod = self.node.wait_running(name)
        uid, container = pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["containerID"]
        resource, device = self._grants()[uid]
        pid = self._pid_in(container)
        with self.changing() as machine:
            for gpu, card in enumerate(machine.gpus):
                places = {card.uuid: (None, None)} | {one.uuid: (one.gi, one.ci) for one in card.mig or ()}
                if device in places:
                    card.processes.append(Process(pid, "compute", *places[device]))
                    self.tenants.append(Tenant(name, uid, container, resource, device, gpu))
        assert self.tenants[-1].name == name, f"{name} got {device}, which the hardware lacks"
        assert self.node.path(f"/proc/{pid}/root/dev/nvidia{self.tenants[-1].gpu}").exists()
        return self.tenants[-1]

    def run_pod(self, resource):
        return self.move_in(self.ask_for(resource))

    def fill(self, counts):
        """Starts pods until each resource has that many."""
        had = [tenant.resource for tenant in self.tenants]
        wanted = (resource for resource, count in counts.items() for _ in range(count - had.count(resource)))
        for name in [self.ask_for(resource) for resource in wanted]:
            self.move_in(name)

    def tenant(self, gpu, resource=RESOURCE):
        (found,) = (tenant for tenant in self.tenants if (tenant.gpu, tenant.resource) == (gpu, resource))
        return found

    def finish(self, *tenants):
        for tenant in tenants:
            self._admin.do("DELETE", f"/api/v1/namespaces/default/pods/{tenant.name}")
        self._wait_gone(tenants)

    def wait_evicted(self, *tenants):
        self._wait_gone(tenants)
        for tenant in tenants:
            selector = f"involvedObject.uid={tenant.uid},source=gpuplug"
            wait_for(f"{tenant.name} to be told why", lambda selector=selector: self.node.items("event", selector))

    def _wait_gone(self, tenants):
        for tenant in tenants:
            self.node.wait_gone("pod", tenant.name)
            self.tenants.remove(tenant)

    def assert_undisturbed(self):
        """Every pod that the scene has not seen off still runs its first container, on a device that still exists."""
        grants = self._grants()
        devices = {one.uuid for card in self.machine().gpus for one in (card.mig if card.mig is not None else [card])}
        for tenant in self.tenants:
            pod = self.node.get("pod", tenant.name)
            assert pod and "deletionTimestamp" not in pod["metadata"], f"{tenant} was evicted"
            (status,) = pod["status"]["containerStatuses"]
            found = pod["metadata"]["uid"], status["containerID"], status["restartCount"], pod["status"]["phase"]
            assert found == (tenant.uid, tenant.container, 0, "Running")
            assert self._pid_in(tenant.container)
            assert grants[tenant.uid] == (tenant.resource, tenant.device)
            assert tenant.device in devices

    def _grants(self):
        """By pod, the resource and the device that the kubelet has given it."""
        entries = json.loads(self.node.path(f"{PLUGIN_DIR}/{FILE_NAME}").read_text())["Data"]["PodDeviceEntries"]
        return {
            entry["PodUID"]: (entry["ResourceName"], *itertools.chain(*entry["DeviceIDs"].values()))
            for entry in entries or ()
        }

    def _pid_in(self, container):
        """The container's first process, as the node numbers it."""
        pids = []
        for folder in self.node.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if container.rpartition("/")[2] in Path(folder, "cgroup").read_text():
                    pids.append(int(folder.name))
        assert pids, f"{container} has no process"
        return min(pids)
