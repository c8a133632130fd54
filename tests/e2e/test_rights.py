"""The rights and admission policies of manifests/fabric.yaml, under the tokens that the kubelet gives to pods.

The real processes show that every write they need is allowed. Single requests then show what is denied.
"""

import pytest

from deviceplugin.fabric.records import FABRIC_LABELS
from deviceplugin.model.attach import REQUESTS_ANNOTATION, STATUS_ANNOTATION
from deviceplugin.model.mig import STATE_ANNOTATION, STATE_LABEL
from deviceplugin.model.objects import API_VERSION
from tests.e2e.cluster import GATED, wait_for
from tests.e2e.dra import DRIVER, claim, claimant, request
from tests.e2e.rights import NODE, NODES, OTHER, TOKEN, Caller, ConfinedHost

pytestmark = pytest.mark.cluster(GATED)

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
CLAIMS = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
EVENTS = "/api/v1/namespaces/default/events"
HOLDS = f"/apis/{API_VERSION}/gpuholds"
COUNT = "nvidia.com/gpu.count"
BEYOND_METADATA = [
    {"spec": {"unschedulable": True}},
    {"spec": {"taints": [{"key": "held", "effect": "NoSchedule"}]}},
    {"metadata": {"finalizers": ["example.com/keep"]}},
    {"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": OTHER, "uid": "1"}]}},
]


def labelled(key, value="1"):
    return {"metadata": {"labels": {key: value}}}


def annotated(key, value="{}"):
    return {"metadata": {"annotations": {key: value}}}


def event_about(kind, name):
    about = {"apiVersion": "v1", "kind": kind, "name": name, "namespace": "default" if kind == "Pod" else ""}
    return {"metadata": {"generateName": "test-"}, "involvedObject": about}


def slice_of(node, *, pool=None, name=None, driver=DRIVER, labels=None):
    """Without a node, one that every node can use."""
    pool = pool or node
    spec = {"driver": driver, "pool": {"name": pool, "generation": 1, "resourceSliceCount": 1}}
    spec |= {"nodeName": node} if node else {"allNodes": True}
    return {"metadata": {"name": name or f"{pool}-{DRIVER}-test", "labels": labels}, "spec": spec}


@pytest.fixture(scope="module")
def host(clusters, tmp_path_factory):
    with clusters.installed(GATED, ConfinedHost, tmp_path_factory.mktemp("rights")) as host:
        yield host


class TestWhatTheProcessesNeed:
    def test_the_agent_labels_its_node_and_removes_a_label_of_its_own(self, host):
        wait_for("the labels", lambda: host.metadata()["labels"].get(COUNT) == "2")
        stale = "nvidia.com/mig-1g.5gb.engines.copy"
        listed = host.metadata()["annotations"]["gpuplug.dev/labels"]
        metadata = {"labels": {stale: "1", COUNT: "9"}, "annotations": {"gpuplug.dev/labels": f"{listed},{stale}"}}
        host.as_admin.do("PATCH", f"{NODES}/{NODE}", {"metadata": metadata})
        wait_for("the stale label to go", lambda: stale not in host.metadata()["labels"])
        assert host.metadata()["labels"][COUNT] == "2"
        assert not host.refusals()

    def test_a_fabric_gpu_is_attached_for_a_pod_and_detached_after_it(self, host):
        (uuid,) = host.fabric.uuids.values()
        wait_for("the fabric's pool", lambda: host.published("") == {uuid})
        host.node.apply(claim("far", request(uuid=uuid)), claimant("far"))
        assert host.wait_beat("far")
        assert {REQUESTS_ANNOTATION, STATUS_ANNOTATION} <= host.metadata()["annotations"].keys()
        host.quit("far")
        wait_for("the detach", lambda: [move.action for move in host.fabric.log()] == ["attach", "detach"])
        wait_for("both annotations to go", lambda: uuid not in str(host.metadata()["annotations"]))
        wait_for("the controller's Event", lambda: "FabricGpuAttached" in host.event_reasons())
        assert not host.refusals()

    def test_a_hold_waits_while_eviction_is_off_and_evicts_once_it_is_on(self, host):
        wait_for("the node's pool", lambda: host.published(NODE) == set(host.uuids))
        host.node.apply(claim("near", request(uuid=host.uuids[0])), claimant("near"))
        host.wait_beat("near")
        host.restart_agent("--no-eviction")
        hold = host.hold("job", 0)
        host.wait_blocked(0, "default/near holds it, and the agent runs with --no-eviction")
        wait_for("the slice to be updated", lambda: host.published(NODE) == {host.uuids[1]})
        assert "deletionTimestamp" not in host.node.get("pod", "near")["metadata"]
        assert hold.running and host.status()["evicts"] is False
        host.restart_agent()
        wait_for("the hold", lambda: host.status()["assignments"][0]["state"] == "bound")
        wait_for("the evicted pod to go", lambda: not host.node.get("pod", "near"))
        assert not host.refusals()

    def test_the_driver_and_the_controller_delete_slices_that_they_no_longer_want(self, host):
        left = slice_of(NODE, pool="nvidias-pool"), slice_of("", pool="fabric.old", labels=FABRIC_LABELS)
        names = [host.as_admin.do("POST", SLICES, body)["metadata"]["name"] for body in left]
        wait_for("them to go", lambda: not any(host.node.get("resourceslice", name) for name in names))
        assert not host.refusals()

    def test_the_agent_posts_an_event(self, host):
        host.fault("xid", 1, 119)
        wait_for("the Event", lambda: "GpuUnhealthy" in host.event_reasons())
        assert not host.refusals()

    def test_the_plugin_gets_no_token(self, host):
        look = "-n", "kube-system", "exec", "stand-in", "-c", "plugin", "--", "ls", TOKEN
        assert "No such file" in host.node.run("kubectl", *look, check=False).stderr


class TestANodesToken:
    @pytest.mark.parametrize("patch", [labelled(COUNT), annotated(STATUS_ANNOTATION), *BEYOND_METADATA[:1]], ids=str)
    def test_another_node_is_denied(self, host, patch):
        assert "may change no other Node" in host.as_agent.denial("PATCH", f"{NODES}/{OTHER}", patch)

    @pytest.mark.parametrize(
        ("key", "value"),
        [
            ("nvidia.com/device-plugin.config", "other"),
            ("nvidia.com/mig.config", "all-1g.5gb"),
            ("nvidia.com/gpu.deploy.driver", "false"),
            ("nvidia.com/gpu.count.more", "1"),
            ("other.nvidia.com/gpu.count", "1"),
            ("node-role.kubernetes.io/control-plane", ""),
            ("kubernetes.io/hostname", OTHER),
            ("kubernetes.io/hostname", None),
        ],
    )
    def test_a_foreign_label_is_denied(self, host, key, value):
        assert f"the label {key} " in host.as_agent.denial("PATCH", f"{NODES}/{NODE}", labelled(key, value))

    def test_the_state_of_its_mig_layout_is_allowed(self, host):
        for state, config in ("pending", "all-1g.5gb"), (None, None):
            metadata = {"labels": {STATE_LABEL: state}, "annotations": {STATE_ANNOTATION: config}}
            stored = host.as_agent.do("PATCH", f"{NODES}/{NODE}", {"metadata": metadata})["metadata"]
            assert stored["labels"].get(STATE_LABEL) == state

    def test_removing_every_label_is_denied(self, host):
        assert "the label " in host.as_agent.denial("PATCH", f"{NODES}/{NODE}", {"metadata": {"labels": None}})

    @pytest.mark.parametrize("key", [REQUESTS_ANNOTATION, "example.com/note"])
    def test_a_foreign_annotation_is_denied(self, host, key):
        assert f"the annotation {key} " in host.as_agent.denial("PATCH", f"{NODES}/{NODE}", annotated(key))

    @pytest.mark.parametrize("patch", BEYOND_METADATA, ids=str)
    def test_the_rest_of_its_node_is_denied(self, host, patch):
        assert "may not change a Node's spec" in host.as_agent.denial("PATCH", f"{NODES}/{NODE}", patch)

    @pytest.mark.parametrize(("kind", "name"), [("Node", OTHER), ("Pod", NODE)])
    def test_an_event_about_something_else_is_denied(self, host, kind, name):
        assert "only about that Node" in host.as_agent.denial("POST", EVENTS, event_about(kind, name))

    @pytest.mark.parametrize(
        "body",
        [slice_of(OTHER), slice_of("", pool="fabric.forged"), slice_of(NODE, driver="example.com")],
        ids=["node", "fabric", "driver"],
    )
    def test_anothers_slice_is_denied(self, host, body):
        assert all("only its own slices" in message for message in each_write(host, host.as_agent, body))

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            (slice_of(NODE, pool=OTHER, name=f"{NODE}-{DRIVER}-test"), "named after that node"),
            (slice_of(NODE, name=f"{OTHER}-{DRIVER}-0"), "named after that node"),
            (slice_of(NODE, labels=FABRIC_LABELS), "may not have the label"),
        ],
        ids=["pool", "name", "label"],
    )
    def test_a_slice_that_poses_as_anothers_is_denied(self, host, body, message):
        assert message in host.as_agent.denial("POST", SLICES, body)

    def test_a_node_with_very_many_labels_stays_within_the_cost_limits(self, host):
        foreign = [f"feature.node.kubernetes.io/{'x' * 50}-{number}" for number in range(2000)]
        own = [f"nvidia.com/mig-{number}g.5gb.sharing-strategy" for number in range(300)]

        def patch(caller, keys, value, fields):
            caller.do("PATCH", f"{NODES}/{NODE}", {"metadata": {field: dict.fromkeys(keys, value) for field in fields}})

        patch(host.as_admin, foreign, "true", ["labels", "annotations"])
        try:
            patch(host.as_agent, own, "none", ["labels"])
            patch(host.as_agent, own, None, ["labels"])
        finally:
            patch(host.as_admin, foreign + own, None, ["labels", "annotations"])


class TestTheControllersToken:
    @pytest.mark.parametrize("patch", [annotated(STATUS_ANNOTATION), labelled(COUNT)], ids=str)
    def test_the_agents_side_is_denied(self, host, patch):
        assert "only the annotation" in host.as_controller.denial("PATCH", f"{NODES}/{OTHER}", patch)

    @pytest.mark.parametrize("patch", BEYOND_METADATA, ids=str)
    def test_the_rest_of_a_node_is_denied(self, host, patch):
        assert "may not change a Node's spec" in host.as_controller.denial("PATCH", f"{NODES}/{NODE}", patch)

    def test_an_event_about_a_pod_is_denied(self, host):
        assert "only about Nodes" in host.as_controller.denial("POST", EVENTS, event_about("Pod", "any"))

    @pytest.mark.parametrize(
        "body",
        [
            slice_of(OTHER, pool="fabric.rack"),
            slice_of("", pool=OTHER, name="fabric.test"),
            slice_of("", pool="fabric.rack", name="test"),
            slice_of("", pool="fabric.rack", driver="example.com"),
        ],
        ids=["node", "pool", "name", "driver"],
    )
    def test_anothers_slice_is_denied(self, host, body):
        assert all("its own pools" in message for message in each_write(host, host.as_controller, body))

    def test_the_rest_of_a_claims_status_is_denied(self, host):
        device = {"driver": DRIVER, "pool": OTHER, "device": "gpu-0"}
        allocated = {"allocation": {"devices": {"results": [device | {"request": "gpu"}]}}}
        path = f"{CLAIMS}/{host.as_admin.do('POST', CLAIMS, claim('theirs'))['metadata']['name']}/status"
        assert "fabric devices" in host.as_controller.denial("PATCH", path, {"status": allocated})
        host.as_admin.do("PATCH", path, {"status": allocated})
        reserved = {"reservedFor": [{"resource": "pods", "name": "any", "uid": "1"}]}
        for status in ({"allocation": None}, reserved, {"devices": [device]}):
            assert "fabric devices" in host.as_controller.denial("PATCH", path, {"status": status})
        # A write of the status leaves the claim's metadata as it is.
        assert "labels" not in host.as_controller.do("PATCH", path, labelled("any"))["metadata"]


class TestAGpuHoldWithAnAction:
    """Its node is the one without an agent, so nothing is reset."""

    @staticmethod
    def reset(**changes):
        spec = {"nodeName": OTHER, "devices": ["GPU-0", "GPU-1"], "action": "Reset"} | changes
        return {"apiVersion": API_VERSION, "kind": "GPUHold", "metadata": {"name": "reset-1"}, "spec": spec}

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"action": "Repartition"}, "supported values"),
            ({"devices": ["GPU-0", "GPU-1/gi1/ci0"]}, "for whole GPUs"),
            ({"devices": ["GPU-0/slot1"]}, "for whole GPUs"),
            ({"devices": None, "count": 1}, "for whole GPUs"),
            ({"cordon": True}, "remove cordon"),
            ({"expiresAfter": "1h"}, "remove cordon"),
            ({"limits": {"memory": "1Gi"}}, "remove cordon"),
        ],
        ids=str,
    )
    def test_what_does_not_fit_it_is_invalid(self, host, changes, message):
        response = host.as_admin.send("POST", f"{HOLDS}?dryRun=All", self.reset(**changes))
        assert response.status_code == 422 and message in response.text, response.text

    @pytest.mark.parametrize(("first", "then"), [("Reset", None), (None, "Reset")])
    def test_it_is_immutable_and_the_object_can_complete(self, host, first, then):
        path = f"{HOLDS}/reset-1"
        assert host.as_admin.do("POST", HOLDS, self.reset(action=first, cordon=False))["spec"].get("action") == first
        try:
            assert "action is immutable" in host.as_admin.send("PATCH", path, {"spec": {"action": then}}).text
            for phase in ("Succeeded", "Failed"):
                host.as_admin.do("PATCH", f"{path}/status", {"status": {"phase": phase}})
        finally:
            host.as_admin.do("DELETE", path)


def each_write(host, caller, body):
    """The denials of a create, an update and a delete of one slice."""
    path = f"{SLICES}/{body['metadata']['name']}"
    messages = [caller.denial("POST", SLICES, body)]
    stored = host.as_admin.do("POST", SLICES, body)
    try:
        stored["spec"]["pool"]["generation"] += 1
        return [*messages, caller.denial("PUT", path, stored), caller.denial("DELETE", path)]
    finally:
        host.as_admin.do("DELETE", path)


def test_a_token_without_a_node_is_told_why_in_the_agents_status(host):
    create = "-n", "kube-system", "create", "token", "gpuplug"
    unbound = Caller(host.node, host.node.kubectl(*create).strip())
    for path, body in ((SLICES, slice_of(NODE)), (EVENTS, event_about("Node", NODE))):
        assert "the token names no node" in unbound.denial("POST", path, body)

    host.restart_agent("--kubeconfig", host.kubeconfig_with("unbound", unbound.token))

    def denials():
        return [problem["message"] for problem in host.status()["problemDetails"] if problem["kind"] == "ApiDenied"]

    wait_for("the denial", lambda: any("the Node's labels" in one and "names no node" in one for one in denials()))

    # The message's advice works.
    bound = host.node.kubectl(*create, "--bound-object-kind", "Node", "--bound-object-name", NODE).strip()
    Caller(host.node, bound).do("POST", EVENTS, event_about("Node", NODE))
