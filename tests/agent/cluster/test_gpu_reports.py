"""GPUReports from both ends: a command asks, and the agent's threads answer."""

import json
import threading

import msgspec
import pytest
from click.testing import CliRunner

from deviceplugin.agent.cluster import reports
from deviceplugin.agent.status_file import StatusFile
from deviceplugin.cli import main
from deviceplugin.cli.agent import as_variables
from deviceplugin.errors import GpuplugError
from deviceplugin.kube import gpu_reports
from deviceplugin.kube.client import Client
from deviceplugin.model.gpu_node import AgentInfo, node_status, stopped
from deviceplugin.model.gpu_report import MAX_DATA_BYTES, ReportStatus
from deviceplugin.model.status import Status
from deviceplugin.settings.resolve import resolve
from deviceplugin.simulation.kubelet import wait_for
from tests.support.apiserver import ApiServer

RUNNING = node_status(Status(version=1), AgentInfo())


class Cluster:
    def __init__(self, api):
        self.api, self.client = api, Client(str(api.kubeconfig))
        self.stored = api.objects["gpureports"].items
        self.refusals = {("GET", "/api/v1/nodes/node"): 403}  # so only the GPUNode tells whether the agent is gone
        api.refuse = lambda *request: self.refusals.get(request)

    def publish(self, status):
        body = {"metadata": {"name": "node"}, "status": msgspec.to_builtins(status)}
        self.api.objects["gpunodes"].put(body, create=True)

    def serve(self, make_answer):
        reports.ReportServer(self.client, "node", make_answer).start()

    def create(self, name, kind="Doctor", node="node", **more):
        body = {"metadata": {"name": name}, "spec": {"nodeName": node, "type": kind}, **more}
        self.client.request("POST", gpu_reports.PATH, object, json=body)

    def status(self, name):
        return self.stored["", name].get("status", {})

    def reaches(self, name, phase):
        wait_for(lambda: self.status(name).get("phase") == phase, f"{name} to be {phase}")

    def cli(self, *arguments):
        flags = "--node", "node", "--kubeconfig", str(self.api.kubeconfig), "--context", "it"
        return CliRunner().invoke(main, [*arguments, *flags], catch_exceptions=False, color=True)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_reports, "_POLL_SECONDS", 0.01)
    api = ApiServer(tmp_path / "kubeconfig")
    api.start()
    yield Cluster(api)
    api.stop()


def succeeded(data):
    return ReportStatus(phase="Succeeded", data=data)


def test_the_commands_show_the_agents_answers_and_leave_no_object(cluster, tmp_path):
    finding = {"level": "failure", "code": "no-driver", "evidence": "none\x1b]0;title\x07", "fix": "load it"}
    diagnosis = {"version": 1, "firstBrokenStep": "driver", "steps": {"driver": [finding]}}
    answers = {"Doctor": json.dumps(diagnosis).encode(), "SupportBundle": bytes(range(256))}
    cluster.publish(RUNNING)
    cluster.serve(lambda kind: succeeded(answers[kind]))

    as_json, as_text = cluster.cli("doctor", "-o", "json"), cluster.cli("doctor")
    assert (as_json.exit_code, json.loads(as_json.stdout)) == (1, diagnosis)
    assert as_text.stdout.endswith("The first broken step is: driver\n") and "\x1b]" not in as_text.stdout
    assert cluster.cli("support-bundle", "--file", str(tmp_path / "bundle")).exit_code == 0
    assert (tmp_path / "bundle").read_bytes() == answers["SupportBundle"]
    answers["Doctor"] = b'{"version": 2}'
    assert "use the same release" in cluster.cli("doctor").output
    assert not cluster.stored


@pytest.mark.parametrize(
    ("status", "refusal", "error"),
    [
        (stopped(RUNNING, "AgentStopped", "the agent has stopped"), None, "the agent of node is gone"),
        (RUNNING, None, "the agent of node has not answered"),
        (RUNNING, 403, "ClusterRole gpuplug-operator"),
        (RUNNING, 404, "CustomResourceDefinitions"),
    ],
)
def test_a_command_says_why_there_is_no_answer(cluster, monkeypatch, status, refusal, error):
    monkeypatch.setattr(gpu_reports, "_NOTICE_SECONDS", 0)
    cluster.publish(status)
    cluster.refusals["POST", f"/{gpu_reports.PATH}"] = refusal
    with pytest.raises(GpuplugError, match=error):
        gpu_reports.ask_agent(cluster.client, "node", "Doctor")
    assert not cluster.stored


def test_one_report_is_made_at_a_time_and_only_for_this_node(cluster):
    made, may_end = [], threading.Event()

    def make_answer(kind):
        made.append(kind)
        if kind == "SupportBundle":
            may_end.wait()
        return succeeded(b"")

    cluster.create("elsewhere", node="other")
    cluster.create("slow", "SupportBundle")
    cluster.serve(make_answer)
    wait_for(lambda: made, "the first report to start")
    for name in ("given-up", "second"):
        cluster.create(name)
        cluster.reaches(name, "Running")
    cluster.client.request("DELETE", gpu_reports.report_path("given-up"), object)
    cluster.create("status", "Status")
    cluster.reaches("status", "Succeeded")
    assert made == ["SupportBundle", "Status"]

    may_end.set()
    cluster.reaches("second", "Succeeded")
    assert (made, cluster.status("elsewhere")) == (["SupportBundle", "Status", "Doctor"], {})


def test_a_report_that_an_earlier_agent_began_is_not_made_again(cluster):
    made = []
    cluster.create("begun", status={"phase": "Running"})
    cluster.serve(made.append)
    cluster.reaches("begun", "Failed")
    assert "restarted" in cluster.status("begun")["message"] and not made


def test_a_report_that_was_left_behind_is_deleted(cluster, monkeypatch):
    monkeypatch.setattr(reports, "_KEEP_SECONDS", 0.05)
    cluster.create("left", status={"phase": "Succeeded"})
    cluster.create("elsewhere", node="other", status={"phase": "Succeeded"})
    cluster.serve(succeeded)
    wait_for(lambda: list(cluster.stored) == [("", "elsewhere")], "the report to go")


def test_an_answer_that_the_api_server_refuses_becomes_a_failure(cluster):
    cluster.api.objects["gpureports"].admit = lambda body: "data" in body.get("status", {}) and "too large"
    cluster.publish(RUNNING)
    cluster.serve(lambda _: succeeded(b"archive"))
    with pytest.raises(GpuplugError, match=r"could not answer: its answer of 7 bytes was refused.*too large"):
        gpu_reports.ask_agent(cluster.client, "node", "SupportBundle")


def answer(script, kind="Doctor", status_file=None):
    """A shell script stands for gpuplug."""
    return reports.answer(["/bin/sh", "-c", script, "gpuplug"], {"PATH": "/usr/bin:/bin"}, status_file, kind)


@pytest.mark.parametrize(
    ("script", "kind", "message"),
    [
        ("echo no https://example.com/secret >&2; exit 1", "Doctor", "exits 1: no https://example.com/[hidden]"),
        ("echo half; exit 2", "SupportBundle", "exits 2: it prints no reason"),
        (f"head -c {MAX_DATA_BYTES + 1} /dev/zero", "SupportBundle", "too many for an object"),
        ("echo {}", "--help", "no report of the type '--help'"),
    ],
)
def test_a_command_that_gives_no_answer_is_a_failure(script, kind, message):
    status = answer(script, kind)
    assert (status.phase, status.data) == ("Failed", b"") and message in status.message


def test_a_child_has_the_settings_of_the_agents_flags():
    flags = {"stuck_after": ("1", "7"), "cdi_disable_hooks": ("chmod", "update-ldcache"), "no_eviction": ()}
    environ = {"GPUPLUG_STUCK_AFTER": "3", "GPUPLUG_NO_EVICTION": "true"}
    groups = "agent", "cdi"
    assert resolve(groups, {}, environ | as_variables(flags)).settings == resolve(groups, flags, environ).settings


def test_a_command_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(reports, "ANSWER_SECONDS", 0.01)
    assert "has not ended" in answer("exec sleep 1000").message


def test_a_diagnosis_and_a_status_lose_what_they_quote(tmp_path):
    status_file = StatusFile(tmp_path / "status.json")
    status_file.write(Status(version=1, problems=("env 'A=secret' is no variable name",)))
    status = msgspec.json.decode(answer("", "Status", tmp_path / "status.json").data, type=Status)
    status_file.remove()
    assert status.problems == ("env [hidden] is no variable name",)
    assert answer("""echo '["Bearer secret"]'; exit 1""") == succeeded(b'["Bearer [hidden]"]')
