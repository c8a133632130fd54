"""A namespace, and Nodes without a kubelet, on which the real scheduler judges many pods at once.

A pod that is bound to such a Node never starts, so it costs nothing and goes at once.
"""

import json
import sys

from tests.e2e.cluster import BUSYBOX, wait_for

NAMESPACE = "mistakes"
HOSTNAME = "kubernetes.io/hostname"
_LABEL = "test/stage"
_VERSIONS = {"Resource": "resource.k8s.io/v1", "Device": "resource.k8s.io/v1", "Job": "batch/v1", "Deploy": "apps/v1"}
_CLUSTER_WIDE = "Node", "ResourceSlice", "DeviceClass"
_KINDS = "Job", "Deployment", "ReplicaSet", "ResourceClaimTemplate", "ResourceClaim", "Pod", *_CLUSTER_WIDE
# One process runs the command for all the targets, since its start takes longer than its work.
_EXPLAIN = """
import sys
from click.testing import CliRunner
from deviceplugin.cli import main
for target in sys.argv[2:]:
    done = CliRunner().invoke(main, ["explain", target, "-n", sys.argv[1], "-o", "json"], catch_exceptions=False)
    assert done.stdout, done.stderr
    print(done.stdout.replace("\\n", ""))
"""


def manifest(kind, name, spec, **metadata):
    prefix = kind.replace("ReplicaSet", "Deploy")
    version = next((version for start, version in _VERSIONS.items() if prefix.startswith(start)), "v1")
    labels = {_LABEL: ""} | metadata.pop("labels", {})
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels, **metadata}, "spec": spec}


def node_object(name):
    room = {"pods": "500", "cpu": "8", "memory": "64Gi"}
    status = {"capacity": room, "allocatable": dict(room), "conditions": [{"type": "Ready", "status": "True"}]}
    return manifest("Node", name, {}, labels={HOSTNAME: name}) | {"status": status}


def pod_spec(node, **source):
    """`source` names the claim or the template."""
    return {
        "containers": [{"name": "main", "image": BUSYBOX, "resources": {"claims": [{"name": "gpu"}]}}],
        "resourceClaims": [{"name": "gpu", **source}],
        "nodeSelector": {HOSTNAME: node},
        "tolerations": [{"key": f"node.kubernetes.io/{k}", "operator": "Exists"} for k in ("not-ready", "unreachable")],
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
    }


def refusal(pod):
    """The scheduler's reason, if it has found no node."""
    conditions = pod["status"].get("conditions", ())
    return next((one["message"] for one in conditions if one["type"] == "PodScheduled" and one.get("message")), "")


class Stage:
    def __init__(self, node):
        self.node, self._request = node, node._request
        labels = {"resource.kubernetes.io/admin-access": "true"}
        node.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}})
        wait_for("the namespace's account", lambda: node.get("serviceaccount", "default", NAMESPACE))

    def _path(self, kind, name=""):
        version = manifest(kind, "", {})["apiVersion"]
        scope = "" if kind in _CLUSTER_WIDE else f"/namespaces/{NAMESPACE}"
        plural = kind.lower() + ("es" if kind.endswith("s") else "s")
        return f"/{'api' if version == 'v1' else 'apis'}/{version}{scope}/{plural}/{name}".rstrip("/")

    def create(self, *objects):
        for one in objects:
            self._request("POST", self._path(one["kind"]), one, fieldValidation="Strict")

    def items(self, kind):
        """By name. Of the kinds without a namespace, only the stage's own."""
        selector = {"labelSelector": _LABEL} if kind in _CLUSTER_WIDE else {}
        return {one["metadata"]["name"]: one for one in self._request("GET", self._path(kind), **selector)["items"]}

    def delete(self, kind, name):
        """Takes a claim's finalizer off, since the controller would need a tenth of a second for each."""
        path = self._path(kind, name)
        self._request("DELETE", path, propagationPolicy="Background", gracePeriodSeconds=0)

        def gone():
            if (found := self._request("GET", path)) and kind == "ResourceClaim":
                try:
                    self._request("PUT", path, found | {"metadata": found["metadata"] | {"finalizers": []}})
                except AssertionError as error:
                    assert " 409 " in str(error), error
            return not found

        wait_for(f"the {kind} {name} to go", gone, pause=0.005)

    def clear(self):
        for kind in _KINDS:
            for name in self.items(kind):
                self.delete(kind, name)

    def explain(self, *targets):
        printed = self.node.run(sys.executable, "-c", _EXPLAIN, NAMESPACE, *targets).stdout
        return [json.loads(line) for line in printed.splitlines()]
