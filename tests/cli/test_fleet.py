"""`status` and `events` from another machine, before an API server that serves given objects."""

import json
import time
from urllib.parse import parse_qs, urlsplit

import msgspec
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from deviceplugin.cli import main
from deviceplugin.cli.node_text import show_node
from deviceplugin.kube import gpu_nodes, gpu_reports, holds, journal_events
from deviceplugin.kube.client import Client
from deviceplugin.model.gpu_node import AgentInfo, NodeStatus, agent_status, node_status, stopped
from deviceplugin.model.ledger import Event
from deviceplugin.model.status import (
    AssignmentStatus,
    Blocker,
    EndedStatus,
    GpuStatus,
    InstanceStatus,
    MigStatus,
    PodStatus,
    Problem,
    ReleaseStatus,
    Status,
)
from deviceplugin.model.usage import Use, gpu_uses
from deviceplugin.simulation.apiserver import SimulatedApi

NODES, PODS, EVENTS = "api/v1/nodes", "api/v1/namespaces/system/pods", "api/v1/namespaces/default/events"
RUNNING = {"phase": "Running", "containerStatuses": [{"name": "agent", "state": {"running": {}}}]}


def gpu(index, **changes):
    name = f"GPU-{index}"
    idle = {"fault": None, "owners": {name: "kubernetes"}, "holds": (), "pods": (), "processes": ()}
    return GpuStatus(id=name, index=str(index), name="NVIDIA L4", **idle | changes)


def hold(name, *indexes, **changes):
    atoms = tuple(f"GPU-{index}" for index in indexes)
    bound = {"binding": "hold", "generation": "1", "source": f"gpuhold/{name}", "state": "bound"}
    return AssignmentStatus(id=name, atoms=atoms, **bound | changes)


def status(*gpus, **fields):
    return Status(version=1, gpus=gpus, **fields)


def in_use():
    """One GPU each: free, with a pod, held, and unhealthy."""
    now = time.time()
    terms = {"requested_by": "ops@example.com", "request_reason": "fan noise", "expires_at": now + 5430}
    return status(
        gpu(0),
        gpu(1, pods=(PodStatus("ml/train", ("GPU-1",)),)),
        gpu(2, owners={"GPU-2": "hold"}, holds=("debug",)),
        gpu(3, fault="Xid 79"),
        assignments=(hold("debug", 2, requested_at=now - 1830, **terms),),
    )


class Cluster(SimulatedApi):
    def reset(self):
        self.served = {path: {} for path in (NODES, PODS, EVENTS, gpu_nodes.PATH, holds.PATH)}
        self.forbidden, self.tables, self.asked, self.watched = set(), {}, [], []

    def put(self, path, name, **fields):
        self.served[path][name] = {"metadata": {"name": name, "uid": name}} | fields

    def report(self, name, current, change=lambda published: published):
        published = change(node_status(current, AgentInfo(pod=f"system/{name}")))
        self.put(gpu_nodes.PATH, name, status=msgspec.to_builtins(published))
        self.put(NODES, name, status={"conditions": [{"type": "Ready", "status": "True"}]})
        self.put(PODS, name, status=RUNNING)

    def answer(self, _method, target, _body):
        url = urlsplit(target)
        path, query = url.path[1:], parse_qs(url.query)
        self.asked.append(path)
        collection, name = (path, "") if path in self.served else path.rsplit("/", 1)
        if collection in self.forbidden:
            return 403, {"message": "forbidden"}
        if collection not in self.served:
            return 404, {"message": "404 page not found"}
        if name:
            found = self.served[collection].get(name)
            return (200, found) if found else (404, {"message": "not found", "details": {"name": name}})
        if "watch" in query:
            return 200, iter(self.watched)
        if "includeObject" in query:
            columns, *rows = self.tables[path]
            definitions = [{"name": column} for column in columns]
            return 200, {"metadata": {}, "columnDefinitions": definitions, "rows": [{"cells": row} for row in rows]}
        return 200, {"metadata": {}, "items": list(self.served[collection].values())}

    def cli(self, *words, code=0):
        result = CliRunner().invoke(main, [*words, "--kubeconfig", str(self.kubeconfig)], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def rows(self, *words, code=0):
        return [line.split() for line in self.cli(*words, code=code).stdout.splitlines()]

    def fleet(self, *flags):
        return json.loads(self.cli("status", "-A", "-o", "json", *flags).stdout)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("fleet") / "kubeconfig", dict, None)
    started.start()
    yield started
    started.stop()


@pytest.fixture
def cluster(server):
    server.reset()
    server.report("a", in_use())
    return server


def test_a_status_comes_back_from_a_gpu_node_whole():
    terms = {"requested_by": "team-a", "request_reason": "why", "requested_at": 5.0, "bound_at": 6.0}
    terms |= {"expires_after": 60, "expires_at": 66.0, "queue": True, "cordon": True, "count": 1, "if_busy": "wait"}
    terms |= {"action": "Reset"}
    before = status(
        gpu(0, memory_bytes=1 << 30, instances=(InstanceStatus("GPU-0/gi1/ci0", "MIG-a", "0:0", "1g", "Xid 94"),)),
        gpu(1, pods=None, processes=None, missing=True, excluded=True, fault="lost", old_shape="a", not_offered="b"),
        gpu(2, resets_with=("GPU-0",)),
        node="a",
        mig=MigStatus("all-1g.5gb", "pending", "it waits for ml/train"),
        assignments=(hold("x", 0, queue_position=2, waiting_for=(Blocker("Queued", "behind y", 7.0),), **terms),),
        releases=(ReleaseStatus(("GPU-1",), "hold", "kubernetes", 8.0, (), "y"),),
        ended=(EndedStatus(id="z", generation="1", source="z.yaml", time=9.0, reason="expired"),),
        capabilities=("cdi",),
        evicts=False,
        driver_version="580.1",
    ).with_problems([Problem("wrong", "ApiDenied")])
    sent = msgspec.json.encode(node_status(before, AgentInfo()))
    assert agent_status("a", msgspec.json.decode(sent, type=NodeStatus)) == before


def test_a_node_without_maintenance_publishes_none_of_its_fields():
    sent = msgspec.json.encode(node_status(in_use(), AgentInfo())).decode()
    assert [key for key in ("mig", "action", "resetsWith") if f'"{key}"' in sent] == []


def test_processes_that_come_and_go_change_nothing_in_a_gpu_node():
    def published(*pids):
        busy = gpu(0, pods=(PodStatus("ml/train", ("GPU-0",)),), processes=pids), gpu(1, processes=(*pids, 1))
        leaving = ReleaseStatus(("GPU-0",), "kubernetes", "hold", 1.0, (Blocker("Pods", "it runs", pids=pids),))
        return node_status(status(*busy, releases=(leaving,)), AgentInfo())

    assert published() == published(7, 8)


def test_a_gpu_node_does_not_quote_a_private_file():
    problem = Problem("/etc/gpuplug/assignments.yaml: line 3: so 's3cret' is cut off")
    assert b"s3cret" not in msgspec.json.encode(node_status(status().with_problems([problem]), AgentInfo()))


@pytest.mark.parametrize(
    ("current", "use"),
    [
        (status(gpu(0)), Use.FREE),
        (status(gpu(0, processes=(7,), graphics_only=(7,))), Use.FREE),
        (status(gpu(0), assignments=(hold("x", 0, state="refused"),)), Use.FREE),
        (status(gpu(0, processes=(7,))), Use.BUSY),
        (status(gpu(0), releases=(ReleaseStatus(("GPU-0",), "dra", "kubernetes", 1.0, ()),)), Use.BUSY),
        (status(gpu(0, processes=None)), Use.UNKNOWN),
        (status(gpu(0, pods=None)), Use.UNKNOWN),
        (status(gpu(0), stale=True), Use.UNKNOWN),
        (status(gpu(0, excluded=True)), Use.EXCLUDED),
        (status(gpu(0, instances=(InstanceStatus("GPU-0/gi1/ci0", "MIG-a", "0:0", "1g", "Xid 94"),))), Use.UNHEALTHY),
        (status(gpu(0), assignments=(hold("x", 0, state="waiting"),)), Use.HELD),
        (status(gpu(0), assignments=(hold("x", 0, cordon=True),)), Use.CORDONED),
    ],
)
def test_a_gpu_has_the_same_use_on_its_node_and_in_the_cluster(current, use):
    assert gpu_uses(current) == gpu_uses(agent_status("a", node_status(current, AgentInfo()))) == [use]


def test_the_fleet_shows_nodes_holds_faults_and_a_summary(cluster):
    assert cluster.cli("status", "-A").stdout == (
        "NODE  AGENT  MODEL  GPUS  FREE  PODS  HELD  CORDONED  UNHEALTHY\n"
        "a     ready  L4     4     1     1     1     -         1\n\n"
        "NODE  HOLD   STATE  GPUS  REQUESTED BY     AGE  ENDS      REASON\n"
        "a     debug  bound  2     ops@example.com  30m  in 1h30m  fan noise\n\n"
        "a: GPU 3 is unhealthy: Xid 79\n\n"
        "1 node, 4 GPUs: 1 free, 1 with pods, 1 held, 1 unhealthy\n"
    )


def test_filters_list_the_gpus_that_match_any(cluster):
    for flags, indexes in (["--free"], "0"), (["--held"], "2"), (["--unhealthy", "--free"], "03"):
        assert [gpu["index"] for gpu in cluster.fleet(*flags)["nodes"][0]["gpus"]] == list(indexes)
    assert cluster.rows("status", "-A", "--held")[1] == ["a", "2", "L4", "healthy", "held", "debug"]


@pytest.mark.parametrize(
    ("spoil", "why"),
    [
        (
            lambda cluster: cluster.report(
                "a", in_use(), lambda last: stopped(last, "AgentStopped", "the agent has stopped")
            ),
            "the agent has stopped",
        ),
        (lambda cluster: cluster.served[gpu_nodes.PATH]["a"]["status"].pop("conditions"), "no agent has written"),
        (lambda cluster: cluster.served[NODES].clear(), "its Node is deleted"),
        (lambda cluster: cluster.put(NODES, "a"), "its Node is not ready"),
        (lambda cluster: cluster.served[PODS].clear(), "no longer exists"),
        (
            lambda cluster: cluster.put(PODS, "a", status=RUNNING | {"containerStatuses": [{"name": "agent"}]}),
            "not run",
        ),
    ],
)
def test_nothing_is_free_or_healthy_where_the_agent_is_gone(cluster, spoil, why):
    spoil(cluster)
    (node,) = cluster.fleet()["nodes"]
    assert node["agent"] == "gone" and why in node["message"]
    assert [gpu["use"] for gpu in node["gpus"]] == ["unknown", "unknown", "held", "unknown"]
    assert [gpu["health"] for gpu in node["gpus"]] == ["unknown", "unknown", "unknown", "unhealthy"]
    shown = cluster.cli("status", "--node", "a", code=1).stdout
    assert why in shown and " healthy" not in shown


def test_tables_clear_the_nodes_that_are_well_and_the_rest_are_read_whole(cluster):
    names = ["a", *(f"n{number}" for number in range(2, 14))]
    for name in names:
        cluster.report(name, status(gpu(0)))
    cluster.put(NODES, "n2")
    del cluster.served[PODS]["n3"]
    nodes = dict.fromkeys(names, "Ready,SchedulingDisabled") | {"n2": "NotReady"}
    pods = {name: "2/2" for name in names if name != "n3"} | {"n4": "1/2"}  # Its agent is the container that runs.
    cluster.tables[NODES] = [["Name", "Status"], *nodes.items()]
    cluster.tables[PODS] = [["Name", "Ready", "Status"], *([*pod, "Running"] for pod in pods.items())]
    fleet = cluster.fleet()
    assert [node["name"] for node in fleet["nodes"]] == names
    assert [node["name"] for node in fleet["nodes"] if node["agent"] == "gone"] == ["n2", "n3"]
    assert {path for path in cluster.asked if path[-1].isdigit()} == {f"{NODES}/n2", f"{PODS}/n3", f"{PODS}/n4"}

    cluster.tables = {NODES: [[]], PODS: [[]]}  # With no usable table, whole lists give the same answer.
    assert cluster.fleet() == fleet


def test_a_check_that_rights_do_not_allow_is_named(cluster):
    cluster.forbidden = {NODES, holds.PATH}
    shown = cluster.cli("status", "-A").stdout
    assert "a: may be out of date: you may not read Nodes" in shown
    assert "GPUHolds that no agent has answered are not shown" in shown


@pytest.mark.parametrize(
    "garbled", [[], {"gpus": 3}, {"gpus": [{"id": "what", "index": "0", "health": "Healthy"}]}], ids=str
)
def test_a_garbled_gpu_node_spoils_only_its_own_row(cluster, garbled):
    cluster.put(gpu_nodes.PATH, "b", status=garbled)
    rows = cluster.rows("status", "-A")
    assert [row[:4] for row in rows[1:3]] == [["a", "ready", "L4", "4"], ["b", "garbled", "-", "?"]]
    assert "its GPUNode cannot be read" in cluster.cli("status", "--node", "b", code=1).stderr


def test_a_hold_that_no_agent_has_answered_is_shown_and_its_gpu_is_not_free(cluster):
    cluster.put(holds.PATH, "debug", spec={"nodeName": "a", "devices": ["GPU-2"]})
    cluster.put(holds.PATH, "new", spec={"nodeName": "a", "devices": ["GPU-0"]})
    cluster.put(holds.PATH, "typo", spec={"nodeName": "aa", "count": 2, "reason": "\x1b[2J\nforged"})
    shown = cluster.cli("status", "-A").stdout
    rows = [line.split()[:5] for line in shown.splitlines()]
    assert ["a", "new", "unanswered", "0", "-"] in rows and ["aa", "typo", "unanswered", "any", "2"] in rows
    assert "1 node, 4 GPUs: 0 free" in shown and "aa: no agent has reported" in shown
    assert shown.count("debug") == 1 and "\nforged" not in shown


def test_an_object_is_newer_than_its_gpu_node_and_a_refused_edit_shows(cluster):
    refusal = {"type": "Accepted", "status": "False", "reason": "InvalidAssignment", "message": "cpus is '9-2'"}
    spec = {"nodeName": "a", "devices": ["GPU-2"], "reason": "edited"}
    cluster.put(holds.PATH, "debug", spec=spec, status={"phase": "Bound", "conditions": [refusal]})
    rows = [row for row in cluster.rows("status", "-A") if row[:2] == ["a", "debug"]]
    assert [(row[2], row[-1]) for row in rows] == [("bound", "edited"), ("refused", "edited")]
    assert "debug is refused (invalid-assignment): cpus is '9-2'" in cluster.cli("status", "--node", "a").stdout


def test_a_node_shows_its_models_queue_cordons_and_ended_holds(cluster):
    asked = (
        hold("fan", 0, cordon=True, if_busy="wait"),
        hold("out", 1, cordon=True, state="waiting"),
        hold("next", 0, 1, state="waiting", queue_position=1, expires_after=7200),
    )
    ended = (EndedStatus(id="old", generation="1", source="old.yaml", time=time.time() - 130, reason="expired"),)
    cordoned = gpu(0, owners={"GPU-0": "hold"}, holds=("fan",))
    cluster.report("a", status(cordoned, replace(gpu(1), name="Tesla T4"), assignments=asked, ended=ended))
    rows = cluster.rows("status", "--node", "a")
    assert rows[0] == ["node", "a:", "2", "GPUs"]
    assert [row[:3] for row in rows[3:5]] == [["0", "GPU-0", "L4"], ["1", "GPU-1", "Tesla"]]
    assert rows[3][4] == "cordon"
    assert rows[7:11] == [
        ["fan", "cordoned", "0", "-"],
        ["out", "draining", "1", "-"],
        ["next", "queued", "#1", "0,1", "after", "2h"],
        ["old", "expired", "-", "2m", "ago"],
    ]


def test_a_node_shows_its_mig_config_and_marks_maintenance(cluster):
    """The fleet names only the nodes that do not have their layout."""
    own = hold("gpuplug.mig.0", 0, source="agent", state="waiting", action="Repartition")
    cluster.report("a", status(gpu(0), assignments=(own,), mig=MigStatus("mine", "pending", "ml/train is in the way")))
    cluster.report("b", status(gpu(0), mig=MigStatus("all-disabled", "success")))
    assert ["gpuplug.mig.0", "waiting", "(repartition)", "0"] in cluster.rows("status", "--node", "a")
    assert "\nMIG config all-disabled: success\n" in cluster.cli("status", "--node", "b").stdout
    notes = [line for line in cluster.cli("status", "-A").stdout.splitlines() if "MIG config" in line]
    assert notes == ["a: MIG config mine: pending (ml/train is in the way)"]


def test_a_mig_config_cannot_drive_the_terminal_or_pose_as_another_line(capsys):
    show_node(status(gpu(0), mig=MigStatus("a\x1b[2J", "failed", "no such name\nproblem: made up")), 0)
    assert "\nMIG config a [2J: failed (no such name problem: made up)\n" in capsys.readouterr().out


def test_only_the_agents_own_answer_makes_a_gpu_free(cluster, monkeypatch):
    idle = status(gpu(0, owners={"GPU-0": "none"}))
    cluster.report("a", idle)
    check = "status", "--node", "a", "--check-free", "0"
    assert "is free" not in cluster.cli(*check, code=1).output  # This cluster has no GPUReports.
    answers = [idle, idle, status(replace(idle.gpus[0], processes=(77,)))]
    monkeypatch.setattr(gpu_reports, "ask_agent", lambda *_: msgspec.json.encode(answers.pop()))
    assert "compute on it: 77" in cluster.cli(*check, code=1).stderr
    cluster.cli(*check)
    cluster.put(holds.PATH, "new", spec={"nodeName": "a", "devices": ["GPU-0"]})
    assert "hold new waits for it" in cluster.cli(*check, code=1).stderr


def test_errors_name_the_cause(cluster):
    cluster.put(NODES, "cpu")
    assert "there is no node b" in cluster.cli("status", "--node", "b", code=1).stderr
    assert "there is no node b" in cluster.cli("events", "--node", "b", code=1).stderr
    assert "no agent has reported from the node cpu" in cluster.cli("status", "--node", "cpu", code=1).stderr
    assert "add --all-nodes" in cluster.cli("status", "--free", code=2).stderr
    assert "cannot go with" in cluster.cli("status", "-A", "--check-free", "0", code=2).stderr
    assert "name it with --node" in cluster.cli("events", code=2).stderr
    cluster.forbidden = {gpu_nodes.PATH}
    assert "gpuplug-viewer" in cluster.cli("status", "-A", code=1).stderr
    cluster.forbidden.clear()
    del cluster.served[gpu_nodes.PATH]
    assert "CustomResourceDefinitions" in cluster.cli("status", "--node", "a", code=1).stderr


def posted(name, line):
    return {"metadata": {"name": name, "uid": name, "annotations": {"gpuplug.dev/event": line}}}


def event(sequence):
    who = {"requested_by": "team-a", "request_reason": "fan\nnoise"}
    return Event(version=1, sequence=sequence, time=float(sequence), type="AllocationBound", message="bound", **who)


def test_events_of_another_node_are_the_lines_that_it_prints_itself(cluster, tmp_path):
    lines = [msgspec.json.encode(event(number)).decode() for number in (2, 3)]
    (tmp_path / "events.jsonl").write_text("\n".join(lines))
    cluster.served[EVENTS] = {name: posted(name, line) for name, line in zip("abc", ["{", *lines[::-1]], strict=True)}
    for output in ("json", "text"):
        remote = cluster.cli("events", "--node", "a", "-o", output)
        assert remote.stdout == CliRunner().invoke(main, ["events", "--state-dir", str(tmp_path), "-o", output]).stdout
    assert remote.stdout.count("bound; requested by team-a; reason: fan noise\n") == 2
    assert "events that are not shown: 1" in remote.stderr


def test_following_goes_on_after_an_outage_and_gives_each_new_event_once(cluster):
    old, new = (posted(str(number), msgspec.json.encode(event(number)).decode()) for number in (1, 2))
    cluster.served[EVENTS], cluster.watched = {"1": old}, [{"type": "ADDED", "object": new}]
    cluster.forbidden = {EVENTS}
    events = journal_events.follow(
        Client(str(cluster.kubeconfig)), "a", [event(1)], lambda _: cluster.forbidden.clear()
    )
    assert next(events) == event(2)
