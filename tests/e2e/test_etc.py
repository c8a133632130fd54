"""The shipped manifest on a node whose /etc is read-only, with a hold of the first release, and its removal.

The tests tell one story on one node, and so run in this order.
"""

import contextlib
import json
import sys

import pytest

from deviceplugin.model.objects import API_VERSION, FINALIZER
from tests.e2e import images
from tests.e2e.cluster import PLUGIN_DIR, REAL_DRIVER, wait_for
from tests.e2e.driver import GPU, TOP, DriverHost, x86_only
from tests.release.trees import extract_release, has_release

pytestmark = [x86_only, pytest.mark.cluster(REAL_DRIVER)]

MANIFEST = (TOP / "manifests/gpuplug.yaml").read_text()
FOLDERS = ("/var/lib/gpuplug", "/run/gpuplug", "/etc/gpuplug", "/etc/cdi", "/run/cdi", PLUGIN_DIR)


@pytest.fixture(scope="module")
def host(clusters, tmp_path_factory):
    clusters.close()
    try:
        host = DriverHost(clusters.node(REAL_DRIVER), tmp_path_factory.mktemp("host"))
        host.install_packages()
        yield host
    finally:
        clusters.close()


@contextlib.contextmanager
def read_only_etc(node):
    """Only the mount is read-only, so runc gives a pod that asks for it a writable one."""
    node.sh("rm -rf /etc/cdi /etc/gpuplug; mount -o remount,bind,ro /etc")
    yield
    node.sh("mount -o remount,bind,rw /etc")


def in_pod(host, *arguments):
    return host.exec("agent", "gpuplug", *arguments)


def holds(node):
    """As gpuplug on the host sees them."""
    status = json.loads(node.gpuplug("status", "-o", "json", check=False).stdout or "{}")
    return {one["id"]: (one["state"], one["source"]) for one in status.get("assignments", ())}


def nodes_of(node, spec):
    """Empty while the spec is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        devices = json.loads(node.path(spec).read_text())["devices"]
        return {n.get("hostPath", n["path"]) for one in devices for n in one["containerEdits"].get("deviceNodes", ())}
    return set()


def refusal(node):
    done = node.gpuplug("uninstall", check=False)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr


def gpuplugs_metadata(node):
    metadata = node.get("node", "node")["metadata"]
    return {key for key in (*metadata["labels"], *metadata["annotations"]) if "nvidia" in key or "gpuplug" in key}


def conditions(node):
    return {condition["type"] for condition in node.get("node", "node")["status"]["conditions"]}


def test_a_read_only_etc_serves_a_pod_and_a_hold_that_outlives_a_reboot(host, roots):
    node = host.node
    with read_only_etc(node):
        host.deploy(MANIFEST)
        node.wait_allocatable(1)
        node.run_pod("job", 1, image=node.load_image(roots["debian"]))
        assert images.probe(node, "job", "/dev/nvidia0")["devices"] == {"/dev/nvidia0": images.ALLOWED}
        assert "use --hold-store state" in node.gpuplug("hold", "train", "--gpu", "0", check=False).stderr

        in_pod(host, "hold", "train", "--gpu", "0", "--timeout", "60")
        bound = {"train": ("bound", "/var/lib/gpuplug/assignments.d/train.yaml")}
        assert holds(node) == bound
        assert nodes_of(node, "/run/cdi/gpuplug-train.json") == {"/dev/nvidia0"}

        host.stop_pod()
        node.sh("rm -r /run/gpuplug")  # With what `deploy` removes, this is what a reboot takes.
        host.deploy(MANIFEST)
        wait_for("the spec", lambda: nodes_of(node, "/run/cdi/gpuplug-train.json") == {"/dev/nvidia0"})
        wait_for("the hold", lambda: holds(node) == bound)
        assert node.allocatable() == 0
        node.gpuplug("release", "train", "--timeout", "60")
        node.wait_allocatable(1)
        assert not any(node.path(path).exists() for path in ("/run/cdi/gpuplug-train.json", "/etc/cdi", "/etc/gpuplug"))
        host.stop_pod()


@pytest.mark.skipif(not has_release(), reason="the first release is not in this checkout's history")
def test_a_hold_of_the_first_release_stays_bound_and_is_repaired_and_released(host, tmp_path):
    """The release runs on the host, and the new pod starts beside it and takes over."""
    node, spec = host.node, "/etc/cdi/gpuplug-old.json"
    node.sh("find /var/lib/gpuplug -maxdepth 1 -type f -delete; rm -rf /run/gpuplug")
    env = extract_release(tmp_path).env | {"GPUPLUG_SIMULATE": host.folder / "gpu.json", "NODE_NAME": "node"}
    release = "env", "-C", tmp_path, sys.executable, "-m", "deviceplugin"
    old = [node.spawn(*release, command, env=env) for command in ("serve", "agent")]
    node.wait_allocatable(1)
    wait_for("its agent", lambda: GPU in node.gpuplug("status", "-o", "json", check=False).stdout)
    assert node.spawn(*release, "hold", "old", "--gpu", "0", "--timeout", "60", env=env).wait() == 0
    node.sh("echo 'assignments: []' >/etc/gpuplug/v2.yaml; ln -s /etc/gpuplug/v2.yaml /etc/gpuplug/assignments.yaml")

    host.deploy(MANIFEST)
    assert [process.stop() for process in old] == [0, 0]
    wait_for("the real node in its spec", lambda: nodes_of(node, spec) == {"/dev/nvidia0"})
    wait_for("the hold", lambda: holds(node) == {"old": ("bound", "/etc/gpuplug/assignments.d/old.yaml")})
    wait_for("no problem", lambda: json.loads(in_pod(host, "status", "-o", "json"))["problems"] == [])
    node.path(spec).write_text("{")
    wait_for("the repair", lambda: nodes_of(node, spec) == {"/dev/nvidia0"})
    assert '"AllocationReleased"' not in in_pod(host, "events", "-o", "json")

    in_pod(host, "release", "old", "--timeout", "60")
    assert node.sh("find /etc/cdi /etc/gpuplug/assignments.d -type f") == ""
    node.wait_allocatable(1)


def test_uninstall_refuses_and_then_leaves_only_what_is_not_gpuplugs(host):
    node = host.node
    node.kubectl("apply", "-f", "-", stdin=MANIFEST)
    node.wait_allocatable(1)
    wait_for("the labels", lambda: "nvidia.com/gpu.count" in gpuplugs_metadata(node))
    node.kubectl("label", "node", "node", "nvidia.com/device-plugin.config=admins")
    node.sh("mkdir -p /etc/gpuplug /etc/cdi; cd /etc/gpuplug; rm -f *.yaml; echo 'assignments: []' >assignments.yaml")
    generate = (
        "cdi",
        "generate",
        "--simulate",
        "t4",
        "--simulate-root",
        host.folder / "t4",
        "--kind",
        "admin.example/gpu",
    )
    node.gpuplug(*generate, "--output", "/etc/cdi/gpuplug-admins.json")
    in_pod(host, "hold", "train", "--gpu", "0", "--timeout", "60")
    pod = host.pod()["metadata"]["uid"]

    assert "node: the hold train is bound; release it" in refusal(node)
    assert host.pod()["metadata"]["uid"] == pod and holds(node)["train"][0] == "bound"

    in_pod(host, "release", "train", "--timeout", "60")
    node.run_pod("job", 1)
    assert "node: the pod default/job has a GPU" in refusal(node)
    node.delete_pod("job")

    # A driver on the host shows only once the pods have stopped, and they then start again.
    driver = node.spawn("flock", "--no-fork", "/var/lib/gpuplug/dra.lock", "sleep", "600")
    assert "node: still running: `gpuplug dra`;" in refusal(node)
    driver.kill()
    node.kubectl("-n", "kube-system", "rollout", "status", "daemonset", "--timeout=100s")
    node.wait_allocatable(1)
    assert host.pod()["metadata"]["uid"] != pod

    orphan = {"metadata": {"name": "orphan", "finalizers": [FINALIZER]}, "spec": {"nodeName": "deleted", "count": 1}}
    node.apply({"apiVersion": API_VERSION, "kind": "GPUHold", **orphan})
    wait_for("the condition", lambda: "GpuUnhealthy" in conditions(node))
    node.gpuplug("uninstall", "--context", "node")
    wait_for("the CRDs to go", lambda: not node.kubectl("get", "customresourcedefinitions", "-o", "name"))
    assert conditions(node) & {"Ready", "GpuUnhealthy"} == {"Ready"}
    assert gpuplugs_metadata(node) == {"nvidia.com/device-plugin.config"}
    assert node.kubectl("-n", "kube-system", "get", "daemonsets,pods", "-o", "name") == ""
    left = node.run("find", *FOLDERS, "-mindepth", "1", "-maxdepth", "1", check=False).stdout.split()
    assert set(left) == {
        "/var/lib/gpuplug/hardware",  # this test's simulated GPU
        "/etc/gpuplug/assignments.yaml",
        "/etc/cdi/gpuplug-admins.json",
        f"{PLUGIN_DIR}/kubelet.sock",
        f"{PLUGIN_DIR}/kubelet_internal_checkpoint",
    }
    assert not node.path("/run/gpuplug").exists()
