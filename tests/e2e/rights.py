"""The processes of manifests/fabric.yaml on the real node, each with the token of a pod of its shipped account."""

import json

import httpx2

from deviceplugin.model.claims import DRIVER
from tests.e2e.cluster import BUSYBOX, HERE, PATIENCE, SLEEP, wait_for
from tests.e2e.fabric import NAMESPACE, POOLS
from tests.e2e.holds import STATE, Host
from tests.e2e.lab import documents
from tests.support.fabric import ObservedFolder

NODE, OTHER = "node", "other"
NODES = "/api/v1/nodes"
TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_WORKLOADS = "DaemonSet", "Deployment"


def _shipped(*kinds):
    return [one for one in documents("fabric.yaml") if one["kind"] in kinds]


def _rights():
    return [one for one in documents("fabric.yaml") if one["kind"] not in (*_WORKLOADS, "Namespace")]


def _stand_in(workload):
    """A pod that sleeps, with the workload's account and containers, and of its volumes only the token's."""
    shipped = workload["spec"]["template"]["spec"]
    volumes = [volume for volume in shipped["volumes"] if "projected" in volume]
    names = {volume["name"] for volume in volumes}
    containers = [
        {
            "name": container["name"],
            "image": BUSYBOX,
            "command": SLEEP,
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [mount for mount in container["volumeMounts"] if mount["name"] in names],
        }
        for container in shipped["containers"]
    ]
    kept = "serviceAccountName", "automountServiceAccountToken", "securityContext"
    spec = {field: shipped[field] for field in kept if field in shipped}
    spec |= {"containers": containers, "volumes": volumes, "nodeName": NODE, "terminationGracePeriodSeconds": 1}
    metadata = {"name": "stand-in", "namespace": workload["metadata"]["namespace"]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class Caller:
    """Sends single requests through the node's `kubectl proxy`, which adds the admin's token only if there is none."""

    def __init__(self, node, token=None):
        self._socket, self.token = str(node._state / "api.sock"), token

    def send(self, method, path, body=None, patch="merge"):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        if method == "PATCH":
            headers["Content-Type"] = f"application/{patch}-patch+json"
        with httpx2.Client(transport=httpx2.HTTPTransport(uds=self._socket), timeout=PATIENCE) as client:
            return client.request(method, f"http://localhost{path}", json=body, headers=headers)

    def do(self, method, path, body=None):
        response = self.send(method, path, body)
        assert response.is_success, response.text
        return response.json()

    def denial(self, method, path, body=None, patch="merge"):
        """The message with which a policy denies the request. A refusal by RBAC, or a policy's error, is not one."""
        response = self.send(method, path, body, patch)
        assert response.status_code == httpx2.codes.FORBIDDEN and "denied request: " in response.text, response.text
        return response.json()["message"].partition("denied request: ")[2]


class ConfinedHost(Host):
    """The node gives its two GPUs to DRA, and the fabric has one more. The Node `other` has no kubelet."""

    def __init__(self, node, folder):
        self.node, self._folder = node, folder
        self._pods = [_stand_in(workload) for workload in _shipped(*_WORKLOADS)]
        wait_for("an earlier test's namespace to go", lambda: not self._namespace_is_ending())
        node.kubectl("delete", "events", "--field-selector", "source=gpuplug", "--wait=false")  # an earlier test's
        other = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": OTHER}}
        node.apply(*_shipped("Namespace"), *_rights(), other, *self._pods)
        self.as_admin = Caller(node)
        self.as_agent = Caller(node, self._token_of("kube-system", "agent"))
        self.as_controller = Caller(node, self._token_of(NAMESPACE, "fabric"))
        self._wait_enforced()
        env = {"GPUPLUG_FABRIC": "true", "GPUPLUG_SCAN_INTERVAL": 1, "GPUPLUG_HEALTH_QUIET": 1}
        kubeconfig = self.kubeconfig_with("agent", self.as_agent.token)
        flags = "--unassigned", "dra", "--labels", "node", "--kubeconfig", kubeconfig
        super().__init__(node, *flags, env=env, simulated=str(HERE / "hosts/pair.yaml"), rules=[])

    def _namespace_is_ending(self):
        return "Terminating" in self.node.kubectl("get", "namespace", NAMESPACE, "--ignore-not-found")

    def _token_of(self, namespace, container):
        self.node.wait_running("stand-in", namespace)
        return self.node.kubectl("-n", namespace, "exec", "stand-in", "-c", container, "--", "cat", TOKEN)

    def kubeconfig_with(self, name, token):
        config = json.loads(self.node.kubectl("config", "view", "--flatten", "-o", "json"))
        config["users"][0]["user"] = {"token": token}
        path = self._folder / f"{name}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def _wait_enforced(self):
        """The API server loads policies a moment after they are stored, and a write before that would prove nothing."""

        def is_denied(caller):
            return (
                "Policy" in caller.send("PATCH", f"{NODES}/{NODE}?dryRun=All", {"spec": {"unschedulable": True}}).text
            )

        wait_for("the policies to be enforced", lambda: is_denied(self.as_agent) and is_denied(self.as_controller))

    def _before_agent(self):
        node, folder = self.node, self._folder
        kubeconfig = self.kubeconfig_with("dra", self._token_of("kube-system", "dra"))
        self.driver = node.start("dra", "--simulate", self.simulated, "--kubeconfig", kubeconfig, env=self._env)
        self.fabric = ObservedFolder(folder / "fabric")
        system = f"--system={NODE}={STATE}/simulated/pair"
        wait_for("the simulated host", node.path(f"{STATE}/simulated/pair").exists)
        served = node.start("simulate", "fabric", "--folder", self.fabric.folder, "--gpus", 1, "--tls", system)
        wait_for("the fabric", lambda: "https://" in served.log)
        reach = self.fabric.config
        redfish = {"url": reach.url, "credentials": reach.credentials, "caFile": reach.ca_file}
        (folder / "fabric.yaml").write_text(json.dumps({"redfish": redfish, "pools": POOLS}))
        kubeconfig = self.kubeconfig_with("fabric", self.as_controller.token)
        flags = "--fabric-file", folder / "fabric.yaml", "--kubeconfig", kubeconfig, "--fabric-idle", 1
        self.controller = node.start("fabric", *flags)

    def restart_agent(self, *flags):
        assert self.agent.stop() == 0
        usual, self._flags = self._flags, [*self._flags, *flags]
        self.start_agent()
        self._flags = usual

    def refusals(self):
        processes = self.agent, self.driver, self.controller
        return [line for process in processes for line in process.log.splitlines() if "forbidden" in line]

    def metadata(self):
        return self.node.get("node", NODE)["metadata"]

    def slices(self, node):
        return self.node.items("resourceslice", f"spec.driver={DRIVER},spec.nodeName={node}")

    def published(self, node):
        """The UUIDs in a node's slices, or with "" in the fabric's."""
        devices = (device for found in self.slices(node) for device in found["spec"].get("devices", ()))
        return {device["attributes"]["uuid"]["string"] for device in devices}

    def event_reasons(self):
        return {event["reason"] for event in self.node.items("event", f"involvedObject.name={NODE},source=gpuplug")}

    def report(self):
        return self.node.report()

    def uninstall(self):
        """The namespace stays, because its deletion is slow and would get in the next test's way."""
        node = self.node
        node.kubectl("delete", "pods,resourceclaims", "--all")
        node.reset()
        node.delete(*self._pods, *_rights())
        node.kubectl("-n", NAMESPACE, "delete", "leases,configmaps", "--all")
        node.kubectl("delete", "resourceslices", "--all")
        node.kubectl("delete", "node", OTHER)
        node.sh(f"rm -rf /var/lib/kubelet/plugins/{DRIVER} /var/lib/kubelet/plugins_registry/{DRIVER}*")
