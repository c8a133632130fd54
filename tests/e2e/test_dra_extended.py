"""Pods that ask for nvidia.com/gpu, under the DeviceClasses of dra.yaml as they are shipped.

Only 1.34 runs here, where the plugin has to give up the name. That later versions use DRA beside a plugin that offers
no GPU rests on their source. test_dra.py has the cluster without the gate.
"""

import json
import shutil

import pytest
import yaml

from deviceplugin.kubelet.checkpoint import FILE_NAME
from tests.e2e.cluster import GATED, HERE, KUBERNETES, PLUGIN_DIR, RESOURCE, wait_for
from tests.e2e.dra import GPU_CLASS
from tests.e2e.holds import pod
from tests.e2e.lab import MANIFESTS

pytestmark = pytest.mark.cluster(GATED)

HOST, DRIVER_FLAGS = HERE / "hosts/pair.yaml", ()
RENAMED = f"{RESOURCE}-plugin"


def give_the_gpus_to(dra, owner):
    """What gpuplug.yaml and dra.yaml do with a variable of the agent."""
    text = json.dumps({"version": "v1", "unassigned": owner, "assignments": []})
    dra.node.sh("mkdir -p /etc/gpuplug; cd /etc/gpuplug; cat >.new; mv .new assignments.yaml", stdin=text)


def rename_the_plugin(dra):
    assert dra.plugin.stop() == 0
    flags = "--simulate", dra.simulated, "--device-list-strategy", "cdi-cri"
    dra.plugin = dra.node.start("serve", *flags, env={"GPUPLUG_RESOURCE_NAME": RENAMED})
    wait_for("the plugin to register", lambda: " is registered" in dra.plugin.log)


def make_the_node_forget(dra):
    """By the doctor's command. A kubelet that has lost its checkpoint stands in for the five minutes."""
    node, before = dra.node, {one["metadata"]["uid"] for one in dra.slices()}
    wait_for("the plugin to give up the name", lambda: not any(node.path(PLUGIN_DIR).glob("*-gpu-[0-9]*.sock")))
    assert "five minutes" in dra.doctor()["gpu-name-listed"]["fix"]
    with node.stopped("kubelet"):
        node.path(f"{PLUGIN_DIR}/{FILE_NAME}").unlink()
    wait_for("the kubelet to wipe the slices", lambda: before.isdisjoint(s["metadata"]["uid"] for s in dra.slices()))
    dra.wait_published()
    node.sh(dra.doctor()["gpu-name-listed"]["fix"].split("`")[1])


@pytest.fixture
def named(dra):
    """DRA serves the name."""
    if KUBERNETES == "1.34" and RESOURCE in dra.node.get("node", "node")["status"]["allocatable"]:
        rename_the_plugin(dra)
        make_the_node_forget(dra)
    return dra


@pytest.mark.skipif(KUBERNETES != "1.34", reason="only 1.34 needs these steps")
def test_the_doctors_steps_take_a_node_with_a_running_pod_over_to_dra(dra):
    give_the_gpus_to(dra, "kubernetes")
    (gpu,) = dra.run_pod("old")
    give_the_gpus_to(dra, "dra")
    dra.node.wait_allocatable(0)
    dra.wait_published(without=[f"gpu-{gpu}"])
    dra.create(pod("new", 2))
    dra.node.wait_unschedulable("new")
    assert f"GPUPLUG_RESOURCE_NAME={RENAMED}" in dra.doctor()["gpu-name-listed"]["fix"]

    rename_the_plugin(dra)
    dra.wait_blocked(gpu, "default/old holds it")
    assert dra.wait_beat("old") == [gpu]
    dra.quit("old")
    dra.wait_published()
    make_the_node_forget(dra)
    assert dra.wait_beat("new") == [0, 1]
    assert dra.users(gpu, dra.beats("new")[0].time) == {"new"}
    assert set(dra.doctor()) == {"ok"}


def test_such_a_pod_is_shown_as_its_gpus_user_and_a_hold_evicts_it(named):
    dra, node = named, named.node
    (gpu,) = dra.run_pod("counted", terminationGracePeriodSeconds=1)
    claim = node.wait_running("counted")["status"]["extendedResourceClaimStatus"]["resourceClaimName"]
    assert dra.explain("counted")["firstBroken"] is None
    assert [one["name"] for one in dra.status()["gpus"][gpu]["pods"]] == ["default/counted"]
    (shown,) = json.loads(node.gpuplug("top", "--simulate", dra.simulated, "-o", "json").stdout)["nodes"]
    (holder,) = shown["gpus"][gpu]["holders"]
    assert (holder["name"], holder["containers"], holder["claims"]) == ("counted", ["counted"], [claim])

    node.gpuplug("hold", "train", "--gpu", gpu, "--if-busy", "evict")
    (bound,) = dra.events("AllocationBound", 0, gpu)
    node.wait_gone("pod", "counted")
    assert dra.users(gpu, bound["time"]) == set()
    node.gpuplug("release", "train")


@pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")
def test_the_chart_leaves_the_name_to_another_class_and_the_doctor_tells_of_both(dra):
    def chart():
        flags = "--namespace", "kube-system", "--set", "dra.enabled=true", "--dry-run=server", "--take-ownership"
        text = dra.node.run(shutil.which("helm"), "template", "r", MANIFESTS / "helm/gpuplug", *flags).stdout
        (ours,) = (one for one in yaml.safe_load_all(text) if one and one["metadata"]["name"] == GPU_CLASS)
        return ours["spec"].get("extendedResourceName"), "Warning: The DeviceClass theirs has the name" in text

    theirs = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "theirs"}}
    assert chart() == (RESOURCE, False)
    dra.node.apply(theirs | {"spec": {"extendedResourceName": RESOURCE}})
    try:
        assert chart() == (None, True)
        assert f"{GPU_CLASS}, theirs" in dra.doctor()["gpu-name-twice"]["evidence"]
    finally:
        dra.node.delete(theirs)
