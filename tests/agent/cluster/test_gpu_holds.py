"""Reading GPUHolds, and answering them. The tests run the writer's rounds themselves."""

import threading
import time
from types import SimpleNamespace

import msgspec
import pytest

from deviceplugin.agent.cluster import hold_writer
from deviceplugin.agent.cluster.hold_source import HoldSource, oldest_first
from deviceplugin.agent.cluster.hold_writer import HoldWriter, stored_status
from deviceplugin.kube import watch
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.hold_specs import hold_object
from deviceplugin.kube.holds import PATH, GpuHold
from deviceplugin.kube.watch import NodeCollection
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.objects import CHANGED_BY, CHANGED_GENERATION, FINALIZER, Condition, HoldOutcome, HoldStatus
from deviceplugin.model.status import Blocker
from deviceplugin.simulation.kubelet import wait_for

SPEC = {"nodeName": "node", "devices": ["GPU-a"]}
BOUND = HoldStatus(phase="Bound", conditions=(Condition(type="Bound", status="True", reason="Bound"),))


def hold(spec=SPEC, **metadata):
    defaults = {"name": "job", "uid": "u", "generation": 2, "creationTimestamp": "2027-01-01T00:00:00Z"}
    return msgspec.convert({"metadata": defaults | metadata, "spec": spec}, GpuHold)


def test_an_object_becomes_an_assignment():
    spec = SPEC | {"expiresAfter": "2h", "reason": "fan\x1b[0m", "limits": {"cpuMillis": 500, "hugepages": {"2Mi": 4}}}
    asked = hold_object(hold(spec)).assignment
    assert (asked.id, asked.source, asked.expires_after, asked.requested_at) == ("job", "gpuhold/job", 7200, 1798761600)
    assert (asked.reason, asked.limits.cpu_millis, asked.limits.hugepages) == ("fan\\x1b[0m", 500, ((2 << 20, 4),))
    successor = hold_object(hold(spec, uid="v")).assignment
    assert successor.digest != asked.digest and successor.generation != asked.generation


@pytest.mark.parametrize(("generation", "user"), [("2", "ops@example.com"), ("1", "")])
def test_only_the_edit_that_a_user_signed_is_theirs(generation, user):
    annotations = {CHANGED_BY: "ops@example.com", CHANGED_GENERATION: generation}
    assert hold_object(hold(annotations=annotations)).assignment.changed_by == user


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("force", True),
        ("devices", "GPU-a"),
        ("ifBusy", "kill"),
        ("count", -1),
        ("expiresAfter", "2"),
        ("limits", {"x": 1}),
    ],
)
def test_a_bad_spec_names_its_field(field, value):
    found = hold_object(hold(SPEC | {field: value}))
    assert found.assignment is None and field in found.problem


def test_the_order_is_by_age_and_then_by_arrival():
    holds = [hold(uid="new"), hold(uid="seen"), hold(uid="old", creationTimestamp="2026-01-01T00:00:00Z")]
    assert [one.uid for one in oldest_first(holds, ["seen"])] == ["old", "seen", "new"]


def test_a_condition_keeps_its_time_until_its_status_changes():
    first = stored_status(BOUND, HoldStatus(), "then")
    assert stored_status(BOUND, first, "now") == first
    leaving = HoldStatus(conditions=(Condition(type="Bound", status="False", reason="Released"),))
    assert stored_status(leaving, first, "now").conditions[0].last_transition_time == "now"


def create(server, name, node="node", **metadata):
    server.answer("POST", f"/{PATH}", {"metadata": {"name": name, **metadata}, "spec": SPEC | {"nodeName": node}})


@pytest.mark.parametrize("selects", [True, False])
def test_only_news_of_this_node_s_requests_wakes_the_planner(server, api, selects):
    """An API server before 1.31 answers a selector with 400."""
    server.refuse = lambda _method, target: 400 if "fieldSelector" in target and not selects else None
    create(server, "foreign", "other")
    create(server, "first")
    wakes = []
    source = HoldSource(api.client, "node", lambda: wakes.append(True), lambda: None)
    wait_for(lambda: wakes)
    server.answer("PATCH", f"/{PATH}/first", {"status": {"phase": "Bound"}})
    create(server, "later", "other")
    create(server, "second")
    wait_for(lambda: len(known_or(source.objects, ())) > 1 and len(wakes) > 1)
    assert [one.name for one in source.objects] == ["first", "second"] and len(wakes) == 2
    server.answer("PATCH", f"/{PATH}/first", {"spec": {"reason": "edited"}})
    wait_for(lambda: source.objects[0].assignment.reason == "edited")


def test_a_missing_crd_is_a_problem_only_for_a_node_with_holds_from_objects(server, api):
    server.refuse = lambda _method, _target: 404
    source = HoldSource(api.client, "node", lambda: None, lambda: None)
    wait_for(lambda: isinstance(source.objects, Unknown) and source.objects.http_status == 404)
    assert source.problems() == []
    source.in_use = True
    assert "stay as they are" in source.problems()[0].message


@pytest.mark.parametrize(
    ("code", "optional", "rare"), [(404, True, True), (403, True, True), (404, False, False), (503, True, False)]
)
def test_only_what_is_not_installed_is_retried_rarely(monkeypatch, code, optional, rare):
    delays = []

    def refuse():
        if len(delays) == 10:
            threading.Event().wait()  # A watch has no other end.
        raise ApiError("refused", code=code)

    def sleep(seconds):
        if threading.current_thread() in others:
            time.sleep(seconds)
        else:
            delays.append(seconds)

    others = threading.enumerate()
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: 0, sleep=sleep))
    watch.Watch(refuse, None, lambda: None, optional=lambda: optional)
    wait_for(lambda: len(delays) == 10)
    assert delays[0] < 2 and (delays[-1] > 100) == rare


class Writing:
    """A writer whose watch is brought up to date by `look`."""

    def __init__(self, server, api):
        self.server, self.stored, self.node_is_gone = server, server.objects["gpuholds"].items, False
        self._collection = NodeCollection(api.client, PATH, GpuHold, "node")
        self.writer = HoldWriter(api.client, lambda: self.seen, lambda: self.node_is_gone, lambda: None)

    def look(self):
        self.seen = self._collection.all()[0]

    def judge(self, action="keep", status=BOUND):
        self.look()
        self.writer.publish(
            tuple(map(hold_object, self.seen.values())), dict.fromkeys(self.seen, HoldOutcome(status, action))
        )

    def round(self):
        """Returns the methods of its requests."""
        self.server.requests.clear()
        self.writer.run_once()
        return [method for method, _ in self.server.requests]

    def finalizers(self, name="job"):
        return self.stored["", name]["metadata"].get("finalizers")


@pytest.fixture
def writing(server, api):
    create(server, "job", finalizers=["example.com/other"])
    return Writing(server, api)


def test_each_thing_is_written_once_and_another_s_finalizer_stays(writing):
    writing.judge()
    assert writing.round() == ["PATCH", "PUT"]
    assert writing.finalizers() == ["example.com/other", FINALIZER]
    assert writing.round() == []  # while the watch lags
    writing.look()
    assert writing.round() == []
    writing.judge("delete")
    assert writing.round() == ["DELETE"]
    writing.judge("keep")
    assert writing.round() == []
    writing.judge("let go")
    assert writing.round() == ["PATCH"] and writing.finalizers() == ["example.com/other"]


@pytest.mark.parametrize("watch_lags", [True, False])
def test_a_hold_that_was_lengthened_at_the_last_moment_is_not_deleted(server, writing, watch_lags):
    writing.judge()
    writing.round()
    writing.judge("delete")
    server.answer("PATCH", f"/{PATH}/job", {"spec": {"expiresAfter": "3h"}})
    if not watch_lags:
        writing.look()
    assert writing.round() == (["DELETE"] if watch_lags else [])
    assert "deletionTimestamp" not in writing.stored["", "job"]["metadata"] and not writing.writer.problems


def test_progress_is_paced_but_a_new_phase_is_not(writing, monkeypatch):
    def writes(now, phase, blocker):
        monkeypatch.setattr(hold_writer, "time", SimpleNamespace(monotonic=lambda: now))
        writing.judge(status=HoldStatus(phase=phase, waiting_for=(Blocker("WorkloadRunning", blocker),)))
        return "PUT" in writing.round()

    assert writes(0, "Waiting", "a") and not writes(0.5, "Waiting", "b")
    assert writes(2, "Waiting", "b") and writes(2, "Releasing", "b")


def test_one_object_s_failure_delays_no_other(server, writing):
    create(server, "next")
    server.refuse = lambda _method, target: 500 if "/job" in target else None
    writing.judge()
    writing.round()
    assert writing.stored["", "next"]["status"]["phase"] == "Bound"
    assert "cannot answer the GPUHold job" in writing.writer.problems[0].message

    server.refuse = lambda _method, _target: None
    wait_for(lambda: writing.round() and not writing.writer.problems)
    assert FINALIZER in writing.finalizers()


def test_without_its_node_the_agent_drops_its_finalizers(writing):
    writing.judge()
    writing.round()
    writing.look()
    writing.node_is_gone = True
    writing.round()
    assert writing.finalizers() == ["example.com/other"]
