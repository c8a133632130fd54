"""`gpuplug labels` against the real API server, with only the rights that it is documented to need."""

import json

from tests.e2e.cluster import PLUGIN_DIR, wait_for

CHOICE = "nvidia.com/device-plugin.config"
FOLDER = "/run/labeller"
RULES = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch", "patch"]}]
SLICED = {"sharing": {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 3}]}}}


def labels(node):
    found = node.get("node", "node")["metadata"]["labels"]
    return {key.removeprefix("nvidia.com/"): value for key, value in found.items()}


def start_labeller(node, name, kubeconfig, port):
    """Like a pod, it has state and run folders of its own."""
    env = {
        "CONFIG_FILE_SRCDIR": f"{FOLDER}/configs",
        "GPUPLUG_STATE_DIR": f"{FOLDER}/{name}/state",
        "GPUPLUG_RUN_DIR": f"{FOLDER}/{name}/run",
        "GPUPLUG_METRICS_ADDRESS": f"127.0.0.1:{port}",
    }
    process = node.start("labels", "--simulate", "pcie", "--kubeconfig", kubeconfig, "--node-name", "node", env=env)
    probe = "curl", "--fail", "--silent", "--noproxy", "*", f"http://127.0.0.1:{port}/readyz"
    wait_for(f"the {name} labeller to be ready", lambda: node.run(*probe, check=False).returncode == 0)
    return process


def test_labels_alone_through_an_upgrade(node):
    """The node gets its chosen config's labels and no GPU. A second labeller joins, and takes over unnoticed."""
    node.sh(f"mkdir -p {FOLDER}/configs; cd {FOLDER}/configs; : >default; cat >sliced", stdin=json.dumps(SLICED))
    node.kubectl("label", "node", "node", f"{CHOICE}=sliced")
    kubeconfig, sockets = node.audited_kubeconfig(RULES), node.sh(f"ls {PLUGIN_DIR}")
    old = start_labeller(node, "old", kubeconfig, 9471)
    first = labels(node)
    assert (first["gpu.product"], first["gpu.count"], first["gpu.replicas"]) == ("NVIDIA-L40S-SHARED", "4", "3")

    new = start_labeller(node, "new", kubeconfig, 9472)
    assert old.stop() == 0
    assert labels(node) | {"gfd.timestamp": first["gfd.timestamp"]} == first

    node.kubectl("label", "node", "node", f"{CHOICE}-")
    wait_for("the default config's labels", lambda: labels(node)["gpu.replicas"] == "1")
    assert new.stop() == 0
    assert labels(node)["gpu.product"] == "NVIDIA-L40S"
    assert (node.allocatable(), node.sh(f"ls {PLUGIN_DIR}")) == (0, sockets)
    assert node.sh(f"find {FOLDER} -name owners.json -o -name offers; find /run/cdi /etc/cdi -type f") == ""

    ours = node.get("node", "node")["metadata"]["annotations"]["gpuplug.dev/labels"].split(",")
    node.kubectl("label", "node", "node", *(f"{key}-" for key in ours))
    node.kubectl("annotate", "node", "node", "gpuplug.dev/labels-")
    node.sh(f"rm -r {FOLDER}")
