"""The order of `gpuplug uninstall` on several nodes. tests/e2e/test_etc.py runs it on a real cluster of one."""

import msgspec
import pytest

from deviceplugin.errors import GpuplugError
from deviceplugin.kube.client import ApiError
from deviceplugin.model.objects import FINALIZER
from deviceplugin.uninstall import cluster, objects
from deviceplugin.uninstall.cluster import Uninstaller, unlabelling
from deviceplugin.uninstall.pods import STILL_RUNNING

LABELLED = {"gpuplug.dev/labels": "nvidia.com/gpu.count"}
NO_IMAGE = {"waiting": {"reason": "ImagePullBackOff"}}


def exits(code, message=""):
    return {"terminated": {"exitCode": code, "message": message}}


class Cluster:
    """Stands for the API client. A node's pods end with its `answers` in turn, and after those as an idle node's."""

    context = "lab"

    def __init__(self, **answers):
        self.answers, self.selector, self.pods, self.steps = answers, {}, {}, []
        template = {"containers": [{"command": ["gpuplug", "serve"]}], "volumes": [], "nodeSelector": self.selector}
        metadata = {"name": "gpuplug", "namespace": "gpu", "uid": "1"}
        self.daemon_set = {"metadata": metadata, "spec": {"selector": {}, "template": {"spec": template}}}
        self.nodes = [{"metadata": {"name": name, "annotations": dict(LABELLED)}} for name in ("a", "b")]
        self.holds, self.deleted, self.denials = None, [], 0  # It has no CRDs until it has a list of holds.

    def add_hold(self, name, node):
        self.holds = self.holds or {}
        self.holds[name] = {"metadata": {"name": name, "finalizers": [FINALIZER]}, "spec": {"nodeName": node}}

    def items(self, path, kind, _selector=None):
        if path.endswith("gpuholds"):
            if self.holds is None:
                raise ApiError("no such resource", code=404)
            return [msgspec.convert(hold, kind) for hold in self.holds.values()], ""
        found = {"daemonsets": [self.daemon_set], "nodes": self.nodes, "pods": list(self.pods.values())}
        return found[path.rpartition("/")[2]], ""

    def request(self, method, _path, _reply, json=None):
        if method == "GET":
            return self.daemon_set
        node = json["spec"]["nodeName"]
        if "--dry-run" not in json["spec"]["containers"][0]["command"]:
            self.steps.append(f"clear {node}")
        state = (self.answers.get(node) or [exits(0 if self.selector else STILL_RUNNING)]).pop(0)
        status = {"phase": "Pending" if "waiting" in state else "Failed", "containerStatuses": [{"state": state}]}
        self.pods[node] = json | {"metadata": {"name": node}, "status": status}
        return self.pods[node]

    def patch(self, path, body):
        if "gpuholds" in path:
            self.holds[path.rpartition("/")[2]]["metadata"] |= body["metadata"]
            return
        if "nodes" in path:
            self.steps.append(f"unlabel {path[-1]}")
            return
        change = body["spec"]["template"]["spec"]["nodeSelector"]
        self.selector.clear()
        self.selector |= {key: value for key, value in change.items() if value}
        self.steps.append("stop" if self.selector else "start")

    def find(self, path, _reply, _method):
        collection, name = path.split("/")[-2:]
        if collection == "pods":
            del self.pods[name]
        elif collection == "daemonsets":
            self.steps.append("delete")
        elif collection == "gpuholds":
            assert not self.holds.pop(name)["metadata"]["finalizers"]
        elif self.denials:
            self.denials -= 1
            raise ApiError("a GPUHold still exists", code=403)
        else:
            self.deleted.append(name)

    def uninstall(self, *skipped):
        Uninstaller(self, skipped, 60, lambda _: None).uninstall()


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(cluster, "_POLL_SECONDS", 0)
    monkeypatch.setattr(objects, "_PAUSE_SECONDS", 0)


def test_a_check_names_what_would_go_and_where():
    said = []
    Uninstaller(Cluster(), (), 60, said.append).check()
    assert said == ["found the DaemonSet gpu/gpuplug in lab", "checking every node"]


def test_files_and_labels_go_only_once_the_pods_have_stopped():
    idle = Cluster()
    idle.uninstall()
    assert (idle.steps, idle.pods) == (["stop", "clear a", "clear b", "unlabel a", "unlabel b", "delete"], {})


@pytest.mark.parametrize(
    ("answers", "reason", "steps"),
    [
        ([exits(1, "a hold")], "b: a hold", []),
        ([NO_IMAGE], "b: the pod cannot start: ImagePullBackOff.*--skip-node", []),
        ([exits(STILL_RUNNING), exits(1, "a late hold")], "b: a late hold", ["stop", "start"]),
        ([exits(STILL_RUNNING), exits(STILL_RUNNING, "on the host")], "b: on the host", ["stop", "start"]),
    ],
)
def test_one_nodes_refusal_leaves_every_node_as_it_was(answers, reason, steps):
    busy = Cluster(b=answers)
    with pytest.raises(GpuplugError, match=f"nothing is removed:\n  {reason}"):
        busy.uninstall()
    assert (busy.steps, busy.selector, busy.pods) == (steps, {}, {})


def test_a_gpu_of_the_fabric_is_an_obstacle():
    busy = Cluster()
    busy.nodes[0]["metadata"]["annotations"]["gpuplug.dev/fabric"] = "{}"
    with pytest.raises(GpuplugError, match="a: the fabric has a GPU"):
        busy.uninstall()


def test_a_gpuhold_is_an_obstacle_unless_its_node_is_gone_or_skipped():
    held = Cluster()
    held.add_hold("unseen", "b")
    held.add_hold("orphan", "deleted")
    with pytest.raises(GpuplugError, match=r"nothing is removed:\n  b: the GPUHold unseen exists; release it$"):
        held.uninstall()
    assert (held.steps, held.deleted, len(held.holds)) == ([], [], 2)
    held.denials = 2
    held.uninstall("b")
    crds = [f"{plural}.gpuplug.dev" for plural in ("gpuholds", "gpunodes", "gpureports")]
    assert (held.holds, held.deleted) == ({}, [*crds, "gpuplug-viewer", "gpuplug-operator", "gpuplug-top"])


def test_a_crd_that_may_not_be_deleted_keeps_the_daemon_set_for_another_attempt():
    denied = Cluster()
    denied.denials = 1000
    with pytest.raises(ApiError, match="still exists"):
        denied.uninstall()
    assert "delete" not in denied.steps


def test_a_failed_removal_keeps_the_daemon_set_for_another_attempt():
    failing = Cluster(b=[exits(STILL_RUNNING), exits(0), exits(1, "no room")])
    with pytest.raises(GpuplugError, match="run this again:\n  b: no room"):
        failing.uninstall()
    assert failing.steps == ["stop", "clear a", "clear b"]
    failing.uninstall()
    assert failing.steps[-1] == "delete"


def test_a_skipped_node_loses_only_its_labels():
    broken = Cluster(b=[NO_IMAGE])
    with pytest.raises(GpuplugError, match="no node 'c'"):
        broken.uninstall("c")
    broken.uninstall("b")
    assert broken.steps == ["stop", "clear a", "unlabel a", "unlabel b", "delete"]


def test_only_listed_labels_of_nvidias_domain_are_removed():
    annotations = {"gpuplug.dev/labels": "nvidia.com/gpu.count,kubernetes.io/hostname", "other": "1"}
    patch = {"labels": {"nvidia.com/gpu.count": None}, "annotations": {"gpuplug.dev/labels": None}}
    assert unlabelling({"metadata": {"annotations": annotations}}) == {"metadata": patch}
    assert unlabelling({"metadata": {"labels": {"nvidia.com/gpu.count": "1"}}}) is None


def test_the_mig_state_goes_only_where_gpuplug_wrote_it():
    labels = {"nvidia.com/mig.config": "mine", "nvidia.com/mig.config.state": "success"}
    patch = {"labels": {"nvidia.com/mig.config.state": None}, "annotations": {"gpuplug.dev/mig-state": None}}
    ours = {"labels": labels, "annotations": {"gpuplug.dev/mig-state": "mine"}}
    assert unlabelling({"metadata": ours}) == {"metadata": patch}
    nvidias = unlabelling({"metadata": {"labels": labels, "annotations": LABELLED}})
    assert list(nvidias["metadata"]["labels"]) == ["nvidia.com/gpu.count"]


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_the_record_of_a_reset_is_no_obstacle_and_goes_too(phase):
    idle = Cluster()
    idle.add_hold("reset-1", "a")
    idle.holds["reset-1"]["status"] = {"phase": phase}
    idle.uninstall()
    assert idle.holds == {}
