"""Two nodes, run from a laptop: the shipped manifest, its roles and policies, and `kubectl gpuplug`.

The tests share one cluster and run in this order, since the last ones take it apart. Each node has a standing hold on
its GPU 0, which nothing here may end.
"""

import json
import tarfile
import time

import pytest

from deviceplugin.model.objects import API_VERSION, CHANGED_BY, CHANGED_GENERATION, FINALIZER, RELEASED_BY
from deviceplugin.parsing.times import parse_duration, parse_time
from tests.e2e.cluster import FLEET, wait_for
from tests.e2e.fleet import GPUS, MODELS, Fleet, conditions, gpu_hold, gpu_id
from tests.e2e.lab import MANIFESTS
from tests.e2e.rights import NODES
from tests.e2e.second_node import FIRST, SECOND

pytestmark = pytest.mark.cluster(FLEET)

HOLDS, GPU_NODES, REPORTS = (f"/apis/{API_VERSION}/{plural}" for plural in ("gpuholds", "gpunodes", "gpureports"))
STANDING = {FIRST: "standing-1", SECOND: "standing-2"}
DRY = "?dryRun=All"


@pytest.fixture(scope="module")
def fleet(clusters, tmp_path_factory):
    node, fleet = clusters.node(FLEET), None
    try:
        fleet = Fleet(node, tmp_path_factory.mktemp("fleet"))
        spec = {"expiresAfter": "1h", "reason": "a long job", "requestedBy": fleet.operator.name}
        fleet.operator.apply(
            *(gpu_hold(hold, name, devices=[gpu_id(name, 0)], **spec) for name, hold in STANDING.items())
        )
        fleet.viewer.wait("condition=Bound", "gpuholds", "--all")
        yield fleet
    except BaseException:
        print((fleet or node).report())
        raise
    finally:
        if fleet:
            fleet.nodes[SECOND].down()
        clusters.close()


def types(events):
    return [event["type"] for event in events]


def assert_undisturbed(fleet, *names):
    for name in names or STANDING:
        assert fleet.env_of(name, STANDING[name])
        assert types(fleet.journal(name, STANDING[name])) == ["AllocationBound"]
        assert "Traceback" not in fleet.log(name)


def wait_releasing(fleet, hold):
    wait_for("its workload to be named", lambda: "WorkloadRunning" in str(fleet.wait_phase(hold, "Releasing")))


def line_with(text, *words):
    return next((line for line in text.splitlines() if set(words) <= set(line.split())), None)


# Looking


def test_a_viewer_sees_every_node_and_hold(fleet):
    for name, count in GPUS.items():
        fleet.wait_free(name, count - 1)
    shown = fleet.viewer.gpuplug("status", "--all-nodes").stdout
    assert line_with(shown, FIRST, "ready", "A100-PCIE-40GB") and line_with(shown, SECOND, "ready", "T4"), shown
    assert shown.splitlines()[-1] == "2 nodes, 10 GPUs: 8 free, 2 held, 0 unhealthy"
    held = fleet.viewer.json("status", "--all-nodes", "--held")["nodes"]
    assert [[gpu["id"] for gpu in node["gpus"]] for node in held] == [[gpu_id(FIRST, 0)], [gpu_id(SECOND, 0)]]
    assert [node["unchecked"] for node in held] == [[], []]

    shown = fleet.viewer.gpuplug("status", "--node", SECOND).stdout
    assert all(text in shown for text in (SECOND, MODELS[SECOND], STANDING[SECOND], "a long job")), shown
    assert STANDING[FIRST] not in shown

    shown = fleet.viewer.kubectl("get", "gpuholds,gpunodes").stdout
    assert line_with(shown, f"gpuhold.gpuplug.dev/{STANDING[SECOND]}", SECOND, "Bound", fleet.operator.name), shown
    assert line_with(shown, f"gpunode.gpuplug.dev/{SECOND}").split()[1:6] == ["True", "4", "4", "3", "1"]


def test_a_viewer_cannot_hold_and_nobody_gets_a_shell(fleet):
    for command in (("hold", "mine", "--gpu", 1), ("release", STANDING[FIRST]), ("support-bundle",)):
        done = fleet.viewer.gpuplug(*command, "--node", FIRST, check=False)
        assert done.returncode == 1 and "gpuplug-operator" in done.stderr, done.stderr
    assert fleet.viewer.requests.send("POST", HOLDS, gpu_hold("mine", count=1)).status_code == 403
    namespace, pod = fleet.agent_pod(FIRST)
    assert fleet.operator.requests.send("POST", f"/api/v1/namespaces/{namespace}/pods/{pod}/exec").status_code == 403
    forged = {"status": {"phase": "Refused"}}
    assert fleet.operator.requests.send("PATCH", f"{HOLDS}/{STANDING[FIRST]}/status", forged).status_code == 403


def test_top_takes_a_role_of_its_own_and_then_shows_every_node(fleet):
    fleet.fault(SECOND, "reading", 0, "temperature", 77)
    refused = fleet.viewer.gpuplug("top", "--all-nodes", check=False)
    assert refused.returncode == 1 and refused.stderr.startswith(f"gpuplug: {FIRST}, {SECOND}: you may not reach")
    fleet.node.sh(refused.stderr.partition("with: ")[2])
    namespace, pod = fleet.agent_pod(FIRST)
    proxy = f"/api/v1/namespaces/{namespace}/pods/{pod}/proxy/healthz"
    wait_for("the binding to count", lambda: fleet.viewer.requests.send("GET", proxy).is_success)
    assert fleet.viewer.requests.send("POST", proxy).status_code == 403
    assert fleet.operator.requests.send("GET", proxy).status_code == 403

    def read_whole():  # On a busy machine, a GPU's first reading can miss its deadline.
        found = fleet.viewer.json("top", "--all-nodes")["nodes"]
        return not any("error" in gpu for node in found for gpu in node["gpus"]) and found

    nodes = wait_for("every GPU's figures", read_whole)
    assert {node["node"]: len(node["gpus"]) for node in nodes} == GPUS
    assert [node["gpus"][0]["figures"]["temperatureCelsius"] for node in nodes] == [30, 77]
    holders = [(one["name"], one["requestedBy"]) for node in nodes for one in node["gpus"][0]["holders"]]
    assert holders == [(hold, fleet.operator.name) for hold in STANDING.values()]
    shown = fleet.viewer.gpuplug("top", "--node", SECOND).stdout
    assert line_with(shown, "0", "T4", "0%", "77C") and line_with(shown, "hold", STANDING[SECOND]), shown


def test_the_doctor_and_a_support_bundle_come_without_a_shell(fleet):
    done = fleet.operator.gpuplug("doctor", "--node", SECOND, "-o", "json", check=False)
    assert json.loads(done.stdout)["steps"] and done.returncode == 0, done.stdout + done.stderr
    archive = fleet.operator.home / "bundle.tar.gz"
    fleet.operator.gpuplug("support-bundle", "--node", SECOND, "--file", archive)
    with tarfile.open(archive) as opened:
        files = {one.name.partition("/")[2]: opened.extractfile(one).read().decode() for one in opened if one.isfile()}
    assert "doctor.json" in files and gpu_id(SECOND, 0) in files["status.json"]
    assert any(name.startswith("logs/") and STANDING[SECOND] in text for name, text in files.items()), files.keys()
    key = fleet.nodes[SECOND].path("/var/lib/gpuplug/node.key").read_text().splitlines()[1]
    assert not any(key in text for text in files.values())
    assert fleet.admin.do("GET", REPORTS)["items"] == []


# Holding


def test_a_cordon_leaves_a_pod_running_and_a_drain_evicts_it_and_says_why(fleet):
    operator, index = fleet.operator, fleet.run_pod("tenant", SECOND)
    gpu = "--node", SECOND, "--gpu", index
    assert "is cordoned" in operator.gpuplug("cordon", *gpu, "--reason", "fan noise").stdout
    fleet.node.wait_allocatable(GPUS[SECOND] - 2, SECOND)
    assert "deletionTimestamp" not in fleet.node.get("pod", "tenant")["metadata"]

    wait_for("the GPUNode to show the pod", lambda: fleet.published(SECOND)["gpus"][index].get("pods"))
    drained = operator.gpuplug("drain", *gpu).stdout
    assert "evicts default/tenant" in drained and "is drained" in drained, drained
    fleet.node.wait_gone("pod", "tenant")
    (event,) = fleet.wait_event("tenant", "EvictedForHold")
    assert all(text in event["message"] for text in ("cordon-second-", operator.name, "fan noise")), event
    assert "fan noise" in fleet.viewer.gpuplug("explain", "tenant", check=False).stdout

    assert "is uncordoned" in operator.gpuplug("uncordon", *gpu).stdout
    fleet.node.wait_allocatable(GPUS[SECOND] - 1, SECOND)


def test_a_count_picks_idle_gpus_and_a_deletion_waits_for_the_workload_before_the_queue_moves(fleet):
    operator, colleague, busy = fleet.operator, fleet.colleague, fleet.run_pod("bystander", FIRST)
    operator.gpuplug("hold", "debug", "--node", FIRST, "--count", 2, "--for", "2h", "--reason", "a crash")
    status = fleet.hold("debug")
    assert len(set(status["devices"]) - {gpu_id(FIRST, 0), gpu_id(FIRST, busy)}) == 2
    assert parse_time(status["expiresAt"], "") - parse_time(status["boundAt"], "") == 7200
    workload = fleet.start_workload(FIRST, "debug")

    colleague.gpuplug("hold", "next", "--node", FIRST, "--gpu", status["devices"][0], "--queue", "--no-wait")
    assert fleet.wait_phase("next", "Waiting")["queuePosition"] == 1
    assert f"belongs to {operator.name}" in colleague.gpuplug("hold", "debug", "--node", FIRST, "--for", "3h").stderr

    operator.kubectl("delete", "gpuhold", "debug", "--wait=false")
    wait_releasing(fleet, "debug")
    assert fleet.hold("next")["phase"] == "Waiting"
    assert workload.running and fleet.node.allocatable() == GPUS[FIRST] - 3
    workload.stop()
    fleet.node.wait_gone("gpuhold", "debug")
    colleague.wait("condition=Bound", "gpuhold/next")

    assert f"belongs to {colleague.name}" in operator.gpuplug("release", "next", "--node", FIRST).stderr
    fleet.node.wait_gone("gpuhold", "next")
    assert "deletionTimestamp" not in fleet.node.get("pod", "bystander")["metadata"]
    fleet.admin.do("DELETE", "/api/v1/namespaces/default/pods/bystander")

    def posted():
        lines = fleet.viewer.gpuplug("events", "--node", FIRST, "-o", "json").stdout.splitlines()
        events = list(map(json.loads, lines))
        return fleet.journal(FIRST, "next")[-1] in events and events

    told = wait_for("the Node's Events", posted)
    for hold, change, user in (("debug", "HoldChanged", colleague), ("next", "HoldEnded", operator)):
        own = [event for event in told if event.get("allocation") == hold]
        assert own == fleet.journal(FIRST, hold)
        assert {"AllocationBound", "AllocationReleased"} < set(types(own))
        assert any(event["type"] == change and user.name in event["message"] for event in own), own


def test_an_unhealthy_gpu_is_named_on_its_node_and_in_the_fleet(fleet):
    def condition(name):
        return conditions(fleet.node.get("node", name))["GpuUnhealthy"]

    fleet.fault(SECOND, "lose", 3)
    fleet.viewer.wait("condition=Healthy=False", f"gpunode/{SECOND}")
    wait_for("the condition", lambda: condition(SECOND)["status"] == "True")
    assert gpu_id(SECOND, 3) in condition(SECOND)["message"] and condition(FIRST)["status"] == "False"
    (node,) = fleet.viewer.json("status", "--all-nodes", "--unhealthy")["nodes"]
    assert [gpu["id"] for gpu in node["gpus"]] == [gpu_id(SECOND, 3)]
    fleet.wait_event(SECOND, "GpuUnhealthy")
    fleet.fault(SECOND, "mend", 3)
    wait_for("the condition to clear", lambda: condition(SECOND)["status"] == "False")


# Bad objects


@pytest.mark.parametrize(
    ("name", "spec", "cause"),
    [
        ("x" * 64, {"count": 1}, "at most 63 characters"),
        ("tegra", {"count": 1}, "a device's CDI name"),
        ("bad", {}, "exactly one of devices"),
        ("bad", {"count": 1, "devices": [gpu_id(FIRST, 1)]}, "exactly one of devices"),
        ("bad", {"devices": ["3"]}, "not an index"),
        ("bad", {"count": 0}, "greater than or equal to 1"),
        ("bad", {"count": 1, "nodeName": "GPU 7"}, "must name a Node"),
        ("bad", {"count": 1, "ifBusy": "force"}, "supported values"),
        ("bad", {"count": 1, "reason": "é" * 513}, "more than 512 characters"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_the_schema_refuses_a_malformed_hold_with_the_cause(fleet, name, spec, cause):
    response = fleet.operator.requests.send("POST", HOLDS, gpu_hold(name, **spec))
    assert response.status_code == 422 and cause in response.json()["message"], response.text


@pytest.mark.parametrize("text", ["1s", "1H 30m", "3650d", "87600h", "3650d1s", "0s", "", "90", "1.5h", "30m1h", "-1h"])
def test_the_schema_takes_the_durations_that_the_agent_reads(fleet, text):
    response = fleet.operator.requests.send("POST", HOLDS + DRY, gpu_hold("timed", count=1, expiresAfter=text))
    if response.is_success:
        assert parse_duration(text, "it")
    else:
        assert "as in 2h or 1h30m" in response.text
        with pytest.raises(ValueError, match="allowed"):
            parse_duration(text, "it")


@pytest.mark.parametrize(
    "spec",
    [{"nodeName": SECOND}, {"devices": [gpu_id(FIRST, 1)]}, {"count": 1, "devices": None}, {"requestedBy": None}],
    ids=lambda spec: next(iter(spec)),
)
def test_what_a_hold_takes_and_who_asked_is_immutable(fleet, spec):
    response = fleet.operator.requests.send("PATCH", f"{HOLDS}/{STANDING[FIRST]}", {"spec": spec})
    assert response.status_code == 422 and f"{next(iter(spec))} is immutable" in response.text


def test_a_hold_that_the_agent_refuses_has_the_reason_and_harms_no_other(fleet):
    taken, idle = [gpu_id(FIRST, 0)], [gpu_id(FIRST, 5)]
    forced = gpu_hold("forced", devices=taken, force=True, env={"LD_PRELOAD": "/lib.so"})
    assert 'unknown field "spec.force"' in fleet.operator.apply(forced, check=False).stderr
    assert not {"force", "env"} & fleet.operator.requests.do("POST", HOLDS, forced)["spec"].keys()
    fleet.operator.apply(
        gpu_hold("elsewhere", devices=[gpu_id(SECOND, 1)]),
        gpu_hold("unreadable", devices=idle, limits={"memory": "lots"}),
        gpu_hold("greedy", count=9),
        gpu_hold("sound", devices=idle, reason="é" * 512),
    )
    causes = {"forced": STANDING[FIRST], "elsewhere": gpu_id(SECOND, 1), "unreadable": "lots", "greedy": "has 6"}
    for name, cause in causes.items():
        assert cause in conditions({"status": fleet.wait_phase(name, "Refused")})["Accepted"]["message"]
    fleet.wait_phase("sound", "Bound")
    fleet.operator.kubectl("delete", "gpuholds", *causes, "sound")
    assert_undisturbed(fleet)


def test_an_object_with_the_id_of_a_nodes_hold_is_refused_even_after_that_has_ended(fleet):
    fleet.node.gpuplug("hold", "taken", "--gpu", "5")
    fleet.operator.apply(gpu_hold("taken", devices=[gpu_id(FIRST, 4)]))
    assert "is already used in" in conditions({"status": fleet.wait_phase("taken", "Refused")})["Accepted"]["message"]
    fleet.node.gpuplug("release", "taken")
    fleet.wait_free(FIRST, GPUS[FIRST] - 1)
    assert fleet.hold("taken")["phase"] == "Refused"
    assert types(fleet.journal(FIRST, "taken")) == ["AllocationBound", "AllocationReleased"]
    fleet.operator.kubectl("delete", "gpuhold", "taken")


def test_a_garbled_gpunode_has_no_free_gpu_and_hides_no_other_node(fleet):
    status = fleet.published(FIRST) | {"gpus": [{"id": "what", "index": "0", "health": "Healthy"}]}
    garbled = {"apiVersion": API_VERSION, "kind": "GPUNode", "metadata": {"name": "odd"}, "status": status}
    fleet.admin.do("POST", GPU_NODES, garbled)
    shown = {node["name"]: node for node in fleet.viewer.json("status", "--all-nodes")["nodes"]}
    fleet.admin.do("DELETE", f"{GPU_NODES}/odd")
    assert {name: node["agent"] for name, node in shown.items()} == {FIRST: "ready", SECOND: "ready", "odd": "garbled"}
    assert shown["odd"]["summary"]["free"] == 0


# Admission


@pytest.fixture
def agent(fleet):
    return fleet.as_agent(FIRST)


class TestANodesToken:
    def test_another_nodes_objects_are_denied(self, fleet, agent):
        other = f"{HOLDS}/{STANDING[SECOND]}"
        question = {"metadata": {"name": "question"}, "spec": {"nodeName": "absent", "type": "Doctor"}}
        fleet.admin.do("POST", REPORTS, {"apiVersion": API_VERSION, "kind": "GPUReport", **question})
        for request in (
            ("DELETE", other),
            ("PATCH", other, {"metadata": {"finalizers": None}}),
            ("PUT", f"{other}/status", fleet.admin.do("GET", other) | {"status": {"phase": "Refused"}}),
            ("PATCH", f"{REPORTS}/question/status", {"status": {"phase": "Failed"}}),
            ("DELETE", f"{REPORTS}/question"),
        ):
            assert "only answer what is asked of that node" in agent.denial(*request)
        fleet.admin.do("DELETE", f"{REPORTS}/question")
        new = {"apiVersion": API_VERSION, "kind": "GPUNode", "metadata": {"name": "third"}}
        assert "no other GPUNode" in agent.denial("POST", GPU_NODES, new)
        stored = fleet.admin.do("POST", GPU_NODES, new)
        assert "no other GPUNode" in agent.denial("PUT", f"{GPU_NODES}/third", stored | {"status": {"stale": True}})
        fleet.admin.do("DELETE", f"{GPU_NODES}/third")

    @pytest.mark.parametrize(
        "patch",
        [
            {"spec": {"expiresAfter": "9h"}},
            {"metadata": {"labels": {"team": "a"}}},
            {"metadata": {"annotations": {"note": "a"}}},
            {"metadata": {"finalizers": [FINALIZER, "example.com/keep"]}},
            {"metadata": {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"}]}},
        ],
        ids=str,
    )
    def test_the_rest_of_its_own_hold_is_denied(self, agent, patch):
        assert "only the status" in agent.denial("PATCH", f"{HOLDS}/{STANDING[FIRST]}", patch)

    def test_it_cannot_ask_for_a_hold(self, agent):
        assert agent.send("POST", HOLDS, gpu_hold("own", count=1)).status_code == 403

    @pytest.mark.parametrize(
        ("node", "patch"),
        [
            (SECOND, {"status": {"conditions": [{"type": "GpuUnhealthy", "status": "True"}]}}),
            (FIRST, {"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
            (FIRST, {"status": {"conditions": [{"type": "Ready", "$patch": "delete"}]}}),
            (FIRST, {"status": {"capacity": {"example.com/thing": "1"}}}),
            (FIRST, {"status": {"addresses": None}}),
            (FIRST, {"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}),
            (FIRST, {"metadata": {"annotations": {"note": "a"}}}),
        ],
        ids=str,
    )
    def test_the_rest_of_a_nodes_status_is_denied(self, agent, node, patch):
        message = agent.denial("PATCH", f"{NODES}/{node}/status", patch, "strategic-merge")
        assert ("only the condition GpuUnhealthy" if node == FIRST else "no other Node") in message

    @pytest.mark.parametrize(
        ("kind", "namespace", "reason", "host"),
        [
            ("Pod", "default", "Killing", FIRST),
            ("Pod", "default", "EvictedForHold", SECOND),
            ("GPUHold", "default", "AllocationBound", SECOND),
            ("Node", "kube-system", "AllocationBound", FIRST),
            ("Secret", "default", "EvictedForHold", FIRST),
        ],
    )
    def test_a_foreign_event_is_denied(self, agent, kind, namespace, reason, host):
        about = {"kind": kind, "name": FIRST, "namespace": namespace}
        event = {"involvedObject": about, "reason": reason, "source": {"component": "gpuplug", "host": host}}
        path = f"/api/v1/namespaces/{namespace}/events"
        assert "may post Events only" in agent.denial("POST", path, {"metadata": {"generateName": "test-"}, **event})


def test_nobody_writes_a_hold_in_anothers_name(fleet):
    operator, colleague = fleet.operator, fleet.colleague
    posing = gpu_hold("posing", count=1, requestedBy=operator.name)
    assert f"set it to {colleague.name}" in colleague.requests.denial("POST", HOLDS, posing)

    def annotated(annotations):
        return "PATCH", f"{HOLDS}/signed", {"metadata": {"annotations": annotations}}

    operator.requests.do("POST", HOLDS, gpu_hold("signed", "absent", count=1))
    for key in (CHANGED_BY, RELEASED_BY):
        assert f"{key} must be the caller" in colleague.requests.denial(*annotated({key: operator.name}))
    operator.requests.do(*annotated({CHANGED_BY: operator.name, CHANGED_GENERATION: "1"}))
    colleague.requests.do(*annotated({"note": "another's stamp may stay"}))
    assert f"{CHANGED_BY} must be the caller" in colleague.requests.denial(*annotated({CHANGED_GENERATION: "2"}))
    operator.requests.do("DELETE", f"{HOLDS}/signed")


def test_changing_or_ending_anothers_hold_with_plain_kubectl_is_warned_of(fleet):
    def warning(person, method, body=None):
        response = person.requests.send(method, f"{HOLDS}/{STANDING[FIRST]}{DRY}", body)
        assert response.is_success, response.text
        return response.headers.get("Warning", "")

    change, owner = {"spec": {"reason": "mine now"}}, fleet.operator
    assert f"changing a hold of {owner.name}" in warning(fleet.colleague, "PATCH", change)
    assert f"ending a hold of {owner.name}" in warning(fleet.colleague, "DELETE")
    signed = {"metadata": {"annotations": {CHANGED_BY: fleet.colleague.name, CHANGED_GENERATION: "2"}}}
    assert warning(fleet.colleague, "PATCH", change | signed) == ""
    assert warning(owner, "PATCH", change) == warning(owner, "DELETE") == ""


def test_the_agents_have_had_every_right_that_they_needed(fleet):
    """This comes before the outage: an API server that has just started refuses until it has read the roles."""
    for name, hold in STANDING.items():
        lines = fleet.log(name).splitlines()
        assert any(hold in line for line in lines)
        assert not [line for line in lines if "forbidden" in line]


# Time, outages and restarts


def expiry(fleet, name, hold):
    return next((event for event in fleet.journal(name, hold) if event["type"] == "HoldExpired"), None)


def shorten(fleet, name, bound):
    """Makes a hold end in a few seconds, counted from the bind in that status. Returns when."""
    start = parse_time(bound["boundAt"], "")
    seconds = round(time.time() - start) + 4
    fleet.operator.requests.do("PATCH", f"{HOLDS}/{name}", {"spec": {"expiresAfter": f"{seconds}s"}})

    def is_taken():
        found = fleet.node.get("gpuhold", name)
        return not found or found["status"]["observedGeneration"] > bound["observedGeneration"]

    wait_for("the agent to take the change", is_taken)
    return start + seconds


def test_a_rollout_ends_no_hold_and_the_new_agent_keeps_its_time(fleet):
    fleet.operator.apply(gpu_hold("timed", count=1, expiresAfter="1h"))
    bound = fleet.wait_phase("timed", "Bound")
    old = {name: fleet.agent_pod(name) for name in GPUS}
    binds = {name: fleet.env_of(name, hold) for name, hold in STANDING.items()}

    def wait_replaced(name):
        wait_for(f"a new agent on {name}", lambda: fleet.agent_pod(name) != old[name])

    fleet.node.kubectl("-n", "kube-system", "rollout", "restart", "daemonset/gpuplug")
    wait_replaced(FIRST)
    assert fleet.hold("timed") == bound
    end = shorten(fleet, "timed", bound)
    fleet.node.wait_gone("gpuhold", "timed")
    assert expiry(fleet, FIRST, "timed")["time"] >= end
    wait_replaced(SECOND)
    fleet.viewer.wait("condition=Ready", "gpunodes", "--all")
    assert {name: fleet.env_of(name, hold) for name, hold in STANDING.items()} == binds
    assert_undisturbed(fleet)


@pytest.fixture
def followed_events(fleet, tmp_path):
    """Returns what `events --follow` has printed of the first node so far."""
    log = tmp_path / "events.log"
    with fleet.viewer.following(log, "events", "--node", FIRST, "--follow"):
        wait_for("the earlier events", lambda: "AllocationBound" in log.read_text())
        yield log.read_text


def test_an_outage_and_a_reboot_end_only_the_holds_whose_time_runs_out_and_kill_nothing(fleet, followed_events):
    """The first node runs through an outage of the API server, and the second is without power meanwhile."""
    operator, standing = fleet.operator, fleet.hold(STANDING[SECOND])
    brief = {"brief": FIRST, "overnight": SECOND}
    operator.apply(*(gpu_hold(hold, name, count=1, expiresAfter="1h") for hold, name in brief.items()))
    bound = {hold: fleet.wait_phase(hold, "Bound") for hold in brief}
    workload = fleet.start_workload(FIRST, "brief")
    ends = {hold: shorten(fleet, hold, bound[hold]) for hold in brief}
    fleet.power_off_second()

    with fleet.node.stopped("kube-apiserver"):
        done = fleet.viewer.gpuplug("status", "--all-nodes", check=False)
        assert done.returncode == 1 and "cannot be reached" in done.stderr
        assert wait_for("the expiry", lambda: expiry(fleet, FIRST, "brief"))["time"] >= ends["brief"]
        assert_undisturbed(fleet, FIRST)
    wait_for("the API server", lambda: fleet.admin.send("GET", "/readyz").is_success)
    wait_for("the other's end", lambda: time.time() > ends["overnight"] + 1)
    fleet.nodes[SECOND].up()

    wait_releasing(fleet, "brief")
    assert workload.running
    workload.stop()
    for hold, name in brief.items():
        fleet.node.wait_gone("gpuhold", hold)
        assert expiry(fleet, name, hold)
    wait_for("the late Event", lambda: '"brief"' in str(fleet.wait_event(FIRST, "HoldExpired")))
    wait_for("the follower to catch up", lambda: line_with(followed_events(), "HoldExpired", "brief:"))
    assert "trying again" in followed_events() and followed_events().count("brief: expired") == 1
    assert_undisturbed(fleet, FIRST)

    wait_for("the standing hold's files", lambda: fleet.env_of(SECOND, STANDING[SECOND]))
    after = fleet.wait_phase(STANDING[SECOND], "Bound")
    assert [after[key] for key in ("devices", "expiresAt")] == [standing[key] for key in ("devices", "expiresAt")]
    assert "AllocationReleased" not in types(fleet.journal(SECOND, STANDING[SECOND]))


def test_a_hold_is_warned_before_its_end_and_can_be_lengthened(fleet):
    """The warning comes a quarter of its time before the end, and by now the standing hold is old."""
    name = STANDING[FIRST]
    age = time.time() - parse_time(fleet.hold(name)["boundAt"], "")
    fleet.operator.requests.do("PATCH", f"{HOLDS}/{name}", {"spec": {"expiresAfter": f"{round(age * 1.3)}s"}})
    fleet.viewer.wait("condition=Expiring", f"gpuhold/{name}")
    fleet.operator.gpuplug("hold", name, "--node", FIRST, "--for", "1h")
    assert conditions(fleet.node.get("gpuhold", name))["Expiring"]["status"] == "False"
    fleet.wait_event(name, "HoldExpiring")


# Taking things away


def test_the_objects_of_a_deleted_node_can_be_removed(fleet):
    fleet.power_off_second()
    fleet.admin.do("DELETE", f"{NODES}/{SECOND}")
    fleet.node.wait_gone("gpunode", SECOND)
    assert STANDING[SECOND] in fleet.viewer.gpuplug("status", "--all-nodes").stdout
    fleet.operator.gpuplug("release", STANDING[SECOND], "--node", SECOND)
    fleet.node.wait_gone("gpuhold", STANDING[SECOND])


def test_deleting_the_manifest_ends_no_hold(fleet):
    crd = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/gpuholds.gpuplug.dev{DRY}"
    wait_for("the policy to find the kind", lambda: not fleet.admin.send("DELETE", crd).is_success)
    namespace, pod = fleet.agent_pod(FIRST)
    done = fleet.node.run("kubectl", "delete", "--wait=false", "-f", MANIFESTS / "gpuplug.yaml", check=False)
    assert done.returncode == 1 and "still exists, so its CRD stays" in done.stderr
    fleet.node.wait_gone("pod", pod, namespace)
    assert "deletionTimestamp" not in fleet.node.get("gpuhold", STANDING[FIRST])["metadata"]
    assert fleet.env_of(FIRST, STANDING[FIRST])
