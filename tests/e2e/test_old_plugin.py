"""The device plugin's main scenes on a Kubernetes that has no resource.k8s.io/v1, and what dra.yaml does there."""

import json

import pytest

from deviceplugin.kubelet.pod_cgroups import pods_with_cgroups
from tests.e2e import test_plugin
from tests.e2e.cluster import OLD, wait_for
from tests.e2e.dra import UnservedDraHost
from tests.e2e.holds import GPUS
from tests.e2e.test_plugin import image as image

pytestmark = pytest.mark.cluster(OLD)

NO_API = "the cluster has no resource.k8s.io/v1"


def test_pods_see_their_own_gpu_and_not_their_neighbours(node, image):
    test_plugin.test_pods_see_their_own_gpu_and_not_their_neighbours(node, image, "envvar,cdi-cri")


def test_killed_plugin_leaves_pods_running_and_new_ones_start(node, image):
    test_plugin.test_killed_plugin_leaves_pods_running_and_new_ones_start(node, image, "a100")


def test_the_processes_of_dra_yaml_leave_the_gpus_with_the_plugin_and_say_why(node):
    host = UnservedDraHost(node)
    host.wait_kept(NO_API)
    assert NO_API in node.gpuplug("status").stdout
    steps = json.loads(node.gpuplug("doctor", "--simulate", host.simulated, "-o", "json", check=False).stdout)["steps"]
    assert [f["code"] for f in steps["DRA"] if NO_API in f["evidence"]] == ["dra-not-ready"]
    assert host.run_pod("served") == [0]

    assert host.hold("job", 1).wait() == 0
    node.gpuplug("release", "job")
    wait_for("the held GPU to return to the plugin", lambda: host.advertised() == set(range(GPUS)))
    host.wait_kept(NO_API)
    host.quit("served")


def test_a_pod_has_a_cgroup_until_it_has_ended(node):
    cgroups = str(node.path("/sys/fs/cgroup"))
    uid = node.run_pod("brief", command=["sh", "-c", "until [ -e /quit ]; do sleep 0.1; done"])["metadata"]["uid"]
    assert uid in pods_with_cgroups(cgroups)
    node.exec("brief", "touch", "/quit", check=False)
    wait_for("the cgroup to go", lambda: uid not in pods_with_cgroups(cgroups))
