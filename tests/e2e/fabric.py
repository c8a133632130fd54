"""manifests/fabric.yaml's processes and rights on two real nodes, with a simulated fabric between them."""

import contextlib
import json
import sys

from deviceplugin.simulation.machine import SharedState
from tests.e2e.cluster import HERE, wait_for
from tests.e2e.dra import DraHost, claim, claimant, request
from tests.e2e.holds import WITNESS
from tests.e2e.lab import documents
from tests.e2e.second_node import FIRST, SECOND, SecondNode
from tests.support.fabric import ObservedFolder

NAMESPACE = "gpuplug-fabric"
POOL = "fabric.rack"
POOLS = [{"name": "rack", "nodeSelector": {"kubernetes.io/os": "linux"}}]


def controller_rights():
    """The controller's namespace, account and roles, with the agent's roles, one of which it shares."""
    found = (one for one in documents("fabric.yaml") if one["kind"] not in ("DaemonSet", "Deployment"))
    return [one for one in found if one["metadata"]["name"].startswith(NAMESPACE) or one["kind"].endswith("Role")]


class FabricHost(DraHost):
    """The first node gives its own GPUs to DRA. The second has none, and would give any to the device plugin."""

    def __init__(self, node, folder, gpus):
        self._folder, self.controllers = folder, []
        env = {"GPUPLUG_FABRIC": "true", "DEVICE_LIST_STRATEGY": "cdi-cri", "GPUPLUG_SCAN_INTERVAL": 1}
        super().__init__(node, HERE / "hosts/pair.yaml", env=env)
        self.second = SecondNode(node, folder / SECOND)
        env |= {"GPUPLUG_SIMULATE": "empty", "GPUPLUG_SIMULATE_ROOT": folder / "empty"}
        self.second.gpuplug("simulate", "create", env=env)
        self.second.start("serve", env=env)
        for command in ("agent", "dra"):
            self.second.start(command, "--kubeconfig", self.kubeconfig, env=env)
        self._machines = {FIRST: self._hardware, SECOND: SharedState(folder / "empty")}

        self.fabric = ObservedFolder(folder / "fabric")
        systems = f"--system={FIRST}=/var/lib/gpuplug/simulated/pair", f"--system={SECOND}={folder}/empty"
        served = node.start("simulate", "fabric", "--folder", self.fabric.folder, "--gpus", gpus, "--tls", *systems)
        wait_for("the fabric", lambda: "https://" in served.log)
        reach = self.fabric.config
        redfish = {"url": reach.url, "credentials": reach.credentials, "caFile": reach.ca_file}
        (folder / "fabric.yaml").write_text(json.dumps({"redfish": redfish, "pools": POOLS}))
        config = json.loads(self.kubeconfig.read_text())
        config["users"][0]["user"]["token"] = node.kubectl("-n", NAMESPACE, "create", "token", NAMESPACE).strip()
        (folder / "kubeconfig").write_text(json.dumps(config))
        self._histories = [
            node.spawn("kubectl", "get", kind, "--watch", "-o", "jsonpath=" + what + '{"\\n"}')
            for kind, what in (
                ("resourceslices", "{.spec.pool.name} {.spec.devices[*].attributes.uuid.string}"),
                ("nodes", r"{.status.capacity.nvidia\.com/gpu}"),
            )
        ]

    def _before_agent(self):
        self.node.apply(*controller_rights())
        super()._before_agent()

    def report(self):
        logs = (f"--- {SECOND}\n{log[-4000:]}" for log in self.second.logs())
        return "\n".join([super().report(), *logs, *map(str, self.fabric.log()), str(self.records())])

    def uninstall(self):
        assert self.second.is_whole(), self.report()
        logs = [*self.second.logs(), *(one.log for one in self.controllers)]
        self.node.delete_pods()
        self.second.down()
        self.node.kubectl("delete", "node", SECOND)
        super().uninstall()
        own = "\n".join(map(json.dumps, controller_rights()))
        self.node.kubectl("delete", "--ignore-not-found", "--wait=false", "-f", "-", stdin=own)
        assert not [line for log in logs for line in log.splitlines() if "forbidden" in line or "Traceback" in line]

    # The controller

    def start_controller(self, *flags, mishap=None):
        own = "--fabric-file", self._folder / "fabric.yaml", "--kubeconfig", self._folder / "kubeconfig"
        own += "--fabric-idle", "1", *flags
        node = self.node
        started = node.spawn(sys.executable, HERE / "mortal.py", mishap, *own) if mishap else node.start("fabric", *own)
        self.controllers.append(started)
        return started

    def records(self):
        """By the fabric's name of each GPU."""
        maps = self.node._read(f"/api/v1/namespaces/{NAMESPACE}/configmaps")["items"]
        texts = filter(None, (one["data"].get("attachment.json") for one in maps))
        return {record["gpu"]: record for record in map(json.loads, texts)}

    def phase(self, gpu):
        return self.records().get(gpu, {}).get("phase")

    def wait_phase(self, gpu, phase):
        wait_for(f"{gpu} to be {phase}", lambda: self.phase(gpu) == phase)

    def place(self, gpu):
        """As `status --fabric` tells it."""
        gpus = json.loads(self.node.gpuplug("status", "--fabric", "-o", "json").stdout)["gpus"]
        return next(one for one in gpus if one["id"] == self.fabric.uuids[gpu])

    def uncordon(self, gpu):
        """With the controller's own rights, as through `kubectl exec`."""
        flags = "--fabric", "--gpu", self.fabric.uuids[gpu], "--kubeconfig", self._folder / "kubeconfig"
        return self.node.gpuplug("uncordon", *flags).stdout

    def offered(self):
        slices = self.node.items("resourceslice", "spec.nodeName=")
        names = {device["name"] for one in slices for device in one["spec"].get("devices", ())}
        return {gpu for gpu in self.fabric.uuids if self.device(gpu) in names}

    # GPUs

    def device(self, gpu):
        return self.fabric.uuids[gpu].lower()

    def minors(self, gpu):
        """By each node that has the card."""
        cards = ((node, card) for node, machine in self._machines.items() for card in machine.read_uncached().gpus)
        return {node: card.minor for node, card in cards if card.uuid == self.fabric.uuids[gpu]}

    def log(self, gpu):
        return [move for move in self.fabric.log() if move.gpu == gpu]

    def is_free(self, gpu):
        annotations = (self.node.get("node", name)["metadata"]["annotations"] for name in self._machines)
        return not (self.phase(gpu) or self.minors(gpu) or any(self.fabric.uuids[gpu] in str(a) for a in annotations))

    def moves_once_free(self, gpu):
        wait_for(f"nothing to be left of {gpu}'s attach", lambda: self.is_free(gpu))
        for move in self.log(gpu):
            assert (move.bound_to, move.pids) == (None, ()), f"{gpu} was pulled while the node used it"
        return [f"{move.action} {move.node} {move.outcome}" for move in self.log(gpu)]

    def offered_by_nodes(self):
        """Each UUID that was ever in a node's own pool, and each count that the device plugin ever gave."""
        assert all(watch.running for watch in self._histories)
        slices, counts = (watch.log for watch in self._histories)
        pools = (line.split() for line in slices.splitlines())
        return {uuid for pool, *uuids in pools if pool != POOL for uuid in uuids}, set(counts.split())

    # Pods

    def claim_for(self, name, *gpus):
        uuids = json.dumps([self.fabric.uuids[gpu] for gpu in gpus])
        return claim(name, request(where=f"device.attributes['gpu.nvidia.com'].uuid in {uuids}"))

    def want(self, name, node, *gpus, **spec):
        """A witness on that node, whose claim takes any one of these GPUs."""
        pinned = claimant(name, nodeSelector={"kubernetes.io/hostname": node}, **spec)
        self.node.apply(self.claim_for(name, *gpus), pinned)

    def wait_using(self, name, gpu, node):
        assert {node: self.wait_beat(name)} == {where: [minor] for where, minor in self.minors(gpu).items()}

    @contextlib.contextmanager
    def unkillable(self, name):
        """Of a witness on the first node. The kubelet's signals go through the container's shim."""
        witness = self.node.run("pgrep", "--oldest", "--full", f"{WITNESS}/{name}$").stdout.strip()
        shim = self.node.run("ps", "-o", "ppid=", witness).stdout.strip()
        self.node.run("kill", "-STOP", shim)
        try:
            yield
        finally:
            self.node.run("kill", "-CONT", shim)

    def condition(self, name):
        entries = self.claim_of(name)["status"].get("devices", ())
        return next((condition for entry in entries for condition in entry["conditions"]), {})

    def wait_told(self, name, text):
        wait_for(f"{name}'s claim to say {text!r}", lambda: text in self.condition(name).get("message", ""))

    def is_bound(self, name):
        return "nodeName" in self.node.get("pod", name)["spec"]

    def reasons(self, name):
        self.wait_event(name, "Scheduled: Successfully")
        uid = self.node.get("pod", name)["metadata"]["uid"]
        return {event["reason"] for event in self.node.items("event", f"involvedObject.uid={uid}")}
