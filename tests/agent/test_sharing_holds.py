"""Holds that people share a node with, and cordons: from the node's files, and through the API server."""

import os
import signal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deviceplugin.agent import client, dry_run_files
from deviceplugin.holds import messages
from deviceplugin.kube.client import Client
from deviceplugin.simulation.kubelet import wait_for

REMOTE = "--node", "node"
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


@pytest.fixture
def people(node, monkeypatch):
    """Runs commands as `people.user`, who is whoever called sudo on the node, and the API server's user from afar."""
    api, route = node.kubelet.api, node.kubelet.api._route
    state = SimpleNamespace(user="team-a", node_is_ready=True, holds=api.objects["gpuholds"].items)

    def routed(method, target, body):
        if target.endswith("/selfsubjectreviews"):
            return 201, {"status": {"userInfo": {"username": state.user}}}
        code, reply = route(method, target, body)
        if (method, target) == ("GET", "/api/v1/nodes/node") and state.node_is_ready:
            return code, reply | {"status": reply["status"] | READY}
        return code, reply

    def run(*words, code=0):
        timeout = () if "--timeout" in words else ("--timeout", "30")
        return node.cli(*words, *timeout, code=code).output

    monkeypatch.setattr(api, "_route", routed)
    monkeypatch.setattr("deviceplugin.holds.files.FileStore.user", property(lambda _: state.user))
    monkeypatch.setattr("deviceplugin.holds.objects.ObjectStore.poll_seconds", 0.05)
    wait_for(lambda: published(node).get("gpus"), "the GPUNode")
    state.run = run
    yield state
    for _, name in list(state.holds):
        api.answer("DELETE", f"/apis/gpuplug.dev/v1alpha1/gpuholds/{name}", {})


def published(node):
    return node.kubelet.api.objects["gpunodes"].items.get(("", "node"), {}).get("status", {})


@pytest.mark.parametrize("where", [REMOTE, ()], ids=["objects", "files"])
def test_two_people_share_a_gpu(node, people, where):
    """One lends it, and the other lengthens that hold, gives up in the queue, cordons behind it, and ends it."""
    run = people.run
    if where:
        wait_for(lambda: published(node).get("counts", {}).get("free") == 4, "the GPUNode to be up to date")
    terms = "--for", "2h", "--reason", "fan\x1b noise", "--if-busy", "wait"
    assert f"lent holds {node.gpus[1]}\n  ends: " in run("hold", "lent", "--gpu", "1", *terms, *where)

    people.user = "team-b"
    output = run("hold", "lent", "--for", "4h", *where)
    assert "changing lent, which belongs to team-a (fan  noise)" in output and "in 4h\n" in output
    lent = node.assignment("lent", "bound")
    assert (lent.requested_by, lent.if_busy, lent.expires_after) == ("team-a", "wait", 4 * 3600)
    assert "lent is the hold of team-a; choose another name" in run("hold", "lent", "--count", "1", *where, code=1)
    people.user = "team-a"
    assert "would end at" in run("hold", "lent", "--gpu", "1", "--dry-run", *where)
    assert "already holds" in run("hold", "lent", "--count", "1", *where, code=1)
    people.user = "team-b"

    ask = "hold", "next", "--gpu", "1", *where
    for dry_run in (["--dry-run"], []):
        assert "refused (overlap)" in run(*ask, *dry_run, code=1)
    assert run(*ask, "--queue", "--dry-run").startswith("would queue behind hold lent\n")
    assert "The request is taken back" in run(*ask, "--queue", "--timeout", "0.1", code=1)
    wait_for(lambda: not client.is_assigned(node.status(), "next"), "the request to go")

    assert "hold lent keeps it for now" in run("cordon", "--gpu", "1", *where)
    assert "is uncordoned; hold lent still has it" in run("uncordon", "--gpu", "1", *where)
    assert "ending lent, which belongs to team-a" in run("release", "lent", *where)
    by_others = [(event["type"], event["user"]) for event in node.events("lent") if "user" in event]
    assert by_others[-2:] == [("HoldChanged", "team-b"), ("HoldEnded", "team-b")]


def test_cordon_drain_and_uncordon_mean_what_kubectl_means(node, people):
    run, pod = people.run, node.kubelet.run_pod("ml/guarded", [node.gpus[2]])
    pod.protected = True
    assert "is cordoned" in run("cordon", "--gpu", "2", "--reason", "fan noise")
    assert node.gpus[2] not in node.kubelet.plugin().healthy and pod.active
    assert "is already cordoned" in run("cordon", "--gpu", "2")
    assert "would wait for ml/guarded: a disruption budget" in run("drain", "--gpu", "2", "--dry-run")

    output = run("drain", "--gpu", "2", "--timeout", "0.1", code=1)
    assert "which evicts ml/guarded" in output and "The drain has stopped" in output
    (stored,) = node.paths.holds.iterdir()
    assert 'ifBusy: "wait"' in stored.read_text() and "fan noise" in stored.read_text() and pod.active

    node.kubelet.delete_pod(pod)
    assert "is drained" in run("drain", "--gpu", "2")
    assert "is cordoned" in run("cordon", "--gpu", "2", "--reason", "new fan")
    assert 'ifBusy: "evict"' in stored.read_text()
    assert "is uncordoned" in run("uncordon", "--gpu", "2")
    assert "is already uncordoned" in run("uncordon", "--gpu", "2")
    node.offers(0, 1, 2, 3)


def test_ctrl_c_during_a_request_takes_it_back(node, people, monkeypatch):
    """The object has been made, but the command never sees the reply."""
    request = Client.request

    def interrupted(self, method, path, *arguments, **options):
        reply = request(self, method, path, *arguments, **options)
        if method == "POST" and path.endswith("gpuholds"):
            assert people.holds
            signal.raise_signal(signal.SIGINT)
        return reply

    monkeypatch.setattr(Client, "request", interrupted)
    output = people.run("hold", "brief", "--gpu", "0", *REMOTE, code=1)
    assert "interrupted by SIGINT\nThe request is taken back" in output
    wait_for(lambda: not people.holds, "the object to go")


def test_an_objects_hold_is_released_on_the_node_without_the_api_server(node, people, monkeypatch):
    people.run("hold", "far", "--gpu", "3", "--no-wait", *REMOTE)
    wait_for(lambda: client.is_assigned(node.status(), "far"), "the agent to see it")
    assert "change it with --node node" in people.run("hold", "far", "--for", "1h", code=1)
    with monkeypatch.context() as patched:
        patched.setattr(Client, "__init__", None)
        assert "far is released" in people.run("release", "far")
    wait_for(lambda: not people.holds, "the agent to delete the object")


def test_a_refused_object_does_not_shield_a_files_hold_of_its_name(node, people):
    refused = {"metadata": {"name": "twin"}, "spec": {"nodeName": "node", "devices": ["GPU-gone"]}}
    node.kubelet.api.answer("POST", "/apis/gpuplug.dev/v1alpha1/gpuholds", refused)
    node.assignment("twin", "refused")
    node.assign({"id": "twin", "devices": [node.gpus[0]]}, path=node.paths.holds / "twin.yaml")
    node.assignment("twin", "bound")
    assert "twin is released" in people.run("release", "twin")
    assert not node.paths.spec("twin").exists()
    people.run("release", "twin", *REMOTE)


def test_other_nodes_and_missing_rights(node, people, monkeypatch):
    """A name is cluster-wide, a gone agent's indexes do not count, and a deleted Node's hold can be removed."""
    api, run = node.kubelet.api, people.run
    metadata = {"name": "left", "finalizers": ["gpuplug.dev/release"]}
    api.objects["gpuholds"].put({"metadata": metadata, "spec": {"nodeName": "old", "count": 1}}, create=True)
    for command in (("hold", "left", "--gpu", "0"), ("release", "left")):
        assert "is on the node old, and a hold's name is cluster-wide" in run(*command, *REMOTE, code=1)
    assert "the Node old does not exist" in run("release", "left", "--node", "old") and not people.holds

    with monkeypatch.context() as patched:
        patched.setattr(api, "refuse", lambda method, target: (method, target[-8:]) == ("POST", "gpuholds") and 403)
        assert "needs the ClusterRole gpuplug-operator" in run("hold", "x", "--gpu", "0", *REMOTE, code=1)
    people.node_is_ready = False
    assert "so its indexes may be wrong" in run("hold", "x", "--gpu", "0", *REMOTE, code=1)
    assert "nothing can be foreseen" in run("hold", "x", "--gpu", node.gpus[0], "--dry-run", *REMOTE, code=1)
    assert not people.holds


def test_bad_arguments_change_nothing(node, people):
    for words, cause in (
        (("hold", "x", "--gpu", "0", "--force", *REMOTE), "two owners"),
        (("release", "x", "--force", *REMOTE), "two owners"),
        (("hold", "x", "--gpu", "0", "--env", "A=b", *REMOTE), "every viewer can read"),
        (("hold", "Upper", "--gpu", "0", *REMOTE), "lower-case"),
        (("hold", "x", "--gpu", "0", "--context", "prod"), "name it with --node"),
        (("drain", "--gpu", "0", "--node-name", "other"), "use --node"),
        (("hold", "x", "--gpu", "0", "--count", "1"), "both given"),
        (("hold", "x", "--gpu", "0", "--for", "2"), "as in 2h"),
        (("hold", "x", "--for", "2h"), "no hold x to change"),
        (("cordon", "--gpu", "0/slot1"), "only a part"),
    ):
        assert cause in people.run(*words, code=2)
    assert not people.holds and not list(node.paths.holds.glob("*"))


def test_release_clears_an_expired_hold_that_its_file_still_asks_for(node):
    path = node.paths.holds / "old.yaml"
    node.assign({"id": "old", "devices": [node.gpus[0]], "expiresAfter": "1s"}, path=path)
    wait_for(lambda: node.status().ended, "the expiry")
    assert "no hold old to change" in node.cli("hold", "old", "--for", "1h", code=2).stderr
    assert "old is released" in node.cli("release", "old").stdout and not path.exists()


def test_the_requester_on_the_node(node, monkeypatch):
    """It is whoever called sudo, which counts only for root."""
    monkeypatch.setenv("SUDO_USER", "team-a")
    node.cli("hold", "mine", "--count", "1", "--no-wait")
    assert ('requestedBy: "team-a"' in (node.paths.holds / "mine.yaml").read_text()) == (os.geteuid() == 0)


def test_a_dry_run_names_the_pod_that_a_budget_protects_and_evicts_none(node, monkeypatch):
    """On the node it has no credentials, and asks the agent what the API server would say."""
    guarded, plain = (node.kubelet.run_pod(f"ml/{name}", [node.gpus[n]]) for n, name in enumerate(["guarded", "plain"]))
    guarded.protected = True
    wait_for(lambda: all(gpu.pods for gpu in node.status().gpus[:2]), "the agent to see the pods")
    ask = "hold", "job", "--gpu", "0,1", "--dry-run"
    first, second = node.cli(*ask).output.splitlines()
    assert first.startswith("would wait for ml/guarded: a disruption budget blocks its eviction")
    assert second == "would evict ml/plain"
    assert node.cli(*ask, "--force").output.startswith("would take it by force from ml/guarded: a disruption budget")

    guarded.protected = False
    assert node.cli(*ask).output == "would evict ml/guarded\nwould evict ml/plain\n"
    assert guarded.active and plain.active and not list(node.paths.dry_runs.iterdir())
    assert not any("deletionTimestamp" in pod["metadata"] for pod in node.kubelet.api.pods.values())

    with monkeypatch.context() as patched:
        forecast = messages.foresee
        patched.setattr(messages, "foresee", lambda request, status: forecast(request, replace(status, evicts=False)))
        assert node.cli(*ask).output.endswith("would wait for ml/plain (the agent runs with --no-eviction)\n")

    monkeypatch.setattr(node.kubelet.api, "evict", lambda _options: (403, {"message": ""}))
    assert "ml/plain: its eviction fails (the API server answers 403" in node.cli(*ask).output

    def closed(*_):
        raise PermissionError

    monkeypatch.setattr(dry_run_files, "try_evictions", closed)
    assert "budget blocks is not checked: only root may ask the agent" in node.cli(*ask).stderr
