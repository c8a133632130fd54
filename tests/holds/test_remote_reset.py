"""`reset --node` before an API server, in which a script stands for the agent."""

import signal

import msgspec
import pytest
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.errors import GpuplugError
from deviceplugin.holds import specs, waiting
from deviceplugin.holds.objects import ObjectStore
from deviceplugin.holds.remote_reset import reset_remotely
from deviceplugin.kube.client import Client
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.gpu_node import AgentInfo, node_status, stopped
from deviceplugin.model.status import RESETS, SHARED_HOLDS, Status
from tests.holds.test_requests import gpu
from tests.support.apiserver import ApiServer, CustomStore

REQUEST = Assignment(id="reset-1", devices=("GPU-1", "GPU-0"), action="Reset")
KEY = "", REQUEST.id
WAITING = {"phase": "Waiting", "waitingFor": [{"reason": "PodsHoldDevices", "message": "ml/train holds it"}]}


def ended(phase, condition, message=""):
    truth = "False" if phase == "Refused" else "True"
    return {"phase": phase, "conditions": [{"type": condition, "status": truth, "reason": phase, "message": message}]}


SUCCEEDED = ended("Succeeded", "Complete")


class Cluster(ApiServer):
    """Before each read of the GPUHold, the next of `steps` becomes its status, or is called."""

    def reset(self):
        self.holds = self.objects["gpuholds"] = CustomStore()
        self.steps, self.asked, self.refuse = [], None, lambda _method, _target: None
        self.publish()

    def publish(self, capabilities=(SHARED_HOLDS, RESETS), change=lambda published: published):
        published = node_status(Status(version=1, gpus=(gpu(0), gpu(1)), capabilities=capabilities), AgentInfo())
        self.objects["gpunodes"] = CustomStore()
        body = {"metadata": {"name": "node"}, "status": msgspec.to_builtins(change(published))}
        self.objects["gpunodes"].put(body, create=True)

    def answer(self, method, target, body):
        if target.startswith("/api/v1/nodes/node"):
            return 200, {"metadata": {"name": "node"}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}}
        if target.endswith("/selfsubjectreviews"):
            return 201, {"status": {"userInfo": {"username": "ops"}}}
        if method == "GET" and target.endswith(REQUEST.id) and KEY in self.holds.items and self.steps:
            self.asked, step = self.holds.items[KEY]["spec"], self.steps.pop(0)
            if callable(step):
                step()
            else:
                self.holds.patch(*KEY, {"status": None})
                self.holds.patch(*KEY, {"status": step})
        return super().answer(method, target, body)

    def store(self):
        return ObjectStore(Client(str(self.kubeconfig), ""), "node")

    def reset_gpus(self, *steps, timeout=60):
        self.steps = list(steps)
        reset_remotely(self.store(), REQUEST, timeout)

    def add_reset(self, status):
        body = {"metadata": {"name": REQUEST.id}, "spec": specs.spec_of(REQUEST, "node"), "status": status}
        self.holds.put(body, create=True)

    def cli(self, *words):
        return CliRunner().invoke(main, [*words, "--node", "node", "--kubeconfig", str(self.kubeconfig)])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = Cluster(tmp_path_factory.mktemp("reset") / "kubeconfig")
    started.start()
    yield started
    started.stop()


@pytest.fixture
def cluster(server, monkeypatch):
    monkeypatch.setattr(ObjectStore, "poll_seconds", 0)
    monkeypatch.setattr(waiting, "_ROUTINE_SECONDS", 0)
    server.reset()
    return server


def test_it_asks_shows_each_wait_and_leaves_no_object(cluster, capsys):
    cluster.reset_gpus({}, WAITING, {"phase": "Bound"}, {"phase": "Releasing"}, SUCCEEDED)
    wanted = {"devices": ["GPU-0", "GPU-1"], "action": "Reset", "ifBusy": "evict", "requestedBy": "ops"}
    assert cluster.asked == {"nodeName": "node", **wanted}
    assert capsys.readouterr().err == "waiting: ml/train holds it\nwaiting: the agent is doing the reset\n"
    assert (cluster.steps, cluster.holds.items) == ([], {})


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (ended("Failed", "Complete", "nvidia-smi exited 255\x1b"), "the reset has failed: nvidia-smi exited 255 "),
        (ended("Refused", "Accepted", "Xorg has it open"), "the reset is refused: Xorg has it open"),
        ({"phase": "Failed"}, "the reset has failed: the agent gives no cause"),
    ],
)
def test_a_failure_has_the_agents_words_and_leaves_no_object(cluster, status, message):
    with pytest.raises(GpuplugError) as raised:
        cluster.reset_gpus(status)
    assert (str(raised.value), cluster.holds.items) == (message, {})


def test_a_timeout_takes_the_request_back(cluster):
    with pytest.raises(GpuplugError, match="timed out after 0 s: ml/train holds it\nThe request is taken back"):
        cluster.reset_gpus(WAITING, timeout=0)
    assert not cluster.holds.items


def test_a_signal_takes_the_request_back(cluster, monkeypatch):
    monkeypatch.setattr(ObjectStore, "progress", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(GpuplugError, match="interrupted by SIGTERM\nThe request is taken back"):
        cluster.reset_gpus()
    assert not cluster.holds.items


def test_an_object_that_somebody_deletes_is_no_success(cluster):
    with pytest.raises(GpuplugError, match="released before its outcome was known"):
        cluster.reset_gpus({"phase": "Bound"}, lambda: cluster.holds.delete(*KEY))


def test_an_object_that_cannot_be_deleted_is_named_and_hides_no_success(cluster, capsys):
    cluster.refuse = lambda method, _target: 500 if method == "DELETE" else None
    cluster.reset_gpus(SUCCEEDED)
    assert "`kubectl delete gpuhold reset-1`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda cluster: cluster.publish((SHARED_HOLDS,)), "capability holds.reset.*run `sudo gpuplug reset`"),
        (lambda cluster: cluster.publish(change=lambda last: stopped(last, "Stopped", "")), "is gone.*start it"),
        (lambda cluster: setattr(cluster.holds, "admit", drop_action), "too old to ask for a reset; upgrade"),
    ],
    ids=["a helper", "no agent", "an old schema"],
)
def test_nothing_is_created_where_no_reset_would_follow(cluster, spoil, message):
    spoil(cluster)
    with pytest.raises(GpuplugError, match=message):
        cluster.reset_gpus(SUCCEEDED)
    assert not cluster.holds.changes


def drop_action(body):
    del body["spec"]["action"]


@pytest.mark.parametrize("phase", ["Succeeded", "Failed"])
def test_a_reset_that_has_ended_is_no_hold(cluster, phase):
    cluster.add_reset(ended(phase, "Complete"))
    store = cluster.store()
    assert (store.status.assignments, store.read(REQUEST.id)) == ((), None)
    shown = cluster.cli("status")
    assert shown.exit_code == 0 and REQUEST.id not in shown.output


def test_a_reset_under_way_is_marked_and_cannot_become_a_plain_hold(cluster):
    cluster.add_reset(WAITING)
    assert "reset-1  waiting (reset)  0,1" in cluster.cli("status").output
    refused = cluster.cli("hold", REQUEST.id, "--for", "1h")
    assert refused.exit_code == 1 and "is for maintenance (Reset)" in refused.output
