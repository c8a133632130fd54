"""The GPUNode and the Node's condition."""

import json
import time
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from deviceplugin.agent.cluster import worker
from deviceplugin.agent.cluster.node_condition import NodeConditionWriter, health_condition, next_condition
from deviceplugin.agent.cluster.node_writer import GpuNodeWriter, publishable
from deviceplugin.kube.api import Node
from deviceplugin.kube.gpu_nodes import PATH
from deviceplugin.model.gpu_node import AgentInfo, node_status
from deviceplugin.model.status import AssignmentStatus, GpuStatus, InstanceStatus, Problem, Status
from deviceplugin.simulation.kubelet import wait_for

GPU = GpuStatus(id="GPU-a", index="0", name="T4", fault=None, owners={}, holds=(), pods=(), processes=())
STATUS = Status(version=1, gpus=(GPU,), driver_version="1")
UNCHECKED = replace(STATUS, gpus=(replace(GPU, health_unknown=True),))
AGENT = AgentInfo(version="1", pod="kube-system/old")


class Publishing:
    def __init__(self, server, api):
        self.server, self.node = server, Node("first", {}, {})
        self.writer = GpuNodeWriter(api.client, "node", AGENT, lambda: self.node, lambda: None, lambda: None)
        self.writer.publish(STATUS)
        self.until(lambda: self.stored)

    @property
    def stored(self):
        return self.server.objects["gpunodes"].items.get(("", "node"))

    def writes(self):
        return sum(method in ("POST", "PUT") for method, _ in self.server.requests)

    def until(self, condition):
        wait_for(lambda: self.writer.run_once() and condition())


@pytest.fixture
def publishing(server, api):
    return Publishing(server, api)


def set_clock(monkeypatch, now):
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: now))


def test_the_gpu_node_is_written_only_for_news_and_not_within_5_seconds(server, api, monkeypatch):
    began = time.monotonic()
    publishing = Publishing(server, api)
    set_clock(monkeypatch, began + 4.99)
    publishing.writer.publish(replace(STATUS, driver_version="2"))
    publishing.writer.run_once()
    assert publishing.writes() == 1

    set_clock(monkeypatch, began + 1000)
    publishing.writer.publish(replace(STATUS, gpus=(replace(GPU, processes=(7,), graphics_only=(7,)),)))
    publishing.until(lambda: publishing.writer.run_once() > 60)
    before = publishing.writes()
    publishing.writer.run_once()
    assert publishing.writes() == before and publishing.stored["metadata"]["resourceVersion"] == "1"


def test_the_gpu_node_follows_its_node_and_undoes_edits(server, publishing, monkeypatch):
    def until(condition):
        def later():
            set_clock(monkeypatch, worker.time.monotonic() + 60)
            return condition()

        publishing.until(later)

    server.answer("PATCH", f"/{PATH}/node", {"metadata": {"labels": {"rack": "1"}}, "status": {"driverVersion": "x"}})
    until(lambda: publishing.stored["status"]["driverVersion"] == "1")
    publishing.node = Node("second", {}, {})
    until(lambda: publishing.stored["metadata"]["ownerReferences"][0]["uid"] == "second")
    assert publishing.stored["metadata"]["labels"] == {"rack": "1"}
    server.answer("DELETE", f"/{PATH}/node", {})
    until(lambda: publishing.stored)


@pytest.mark.parametrize(("pod", "ready"), [(AGENT.pod, "False"), ("kube-system/new", "True")])
def test_an_agent_that_stops_says_so_unless_it_has_a_successor(server, publishing, pod, ready, monkeypatch):
    server.answer("PATCH", f"/{PATH}/node", {"status": {"agent": {"pod": pod}}})
    publishing.writer.close("AgentStopped", "the agent has stopped")
    set_clock(monkeypatch, time.monotonic() + 60)
    writes = publishing.writes()
    publishing.writer.run_once()
    assert publishing.stored["status"]["conditions"][0]["status"] == ready and publishing.writes() == writes


def test_a_gpu_node_is_bounded_and_keeps_the_bound_holds():
    refused = AssignmentStatus(id="r", binding="hold", generation="g" * 30000, source="f", atoms=(), state="refused")
    holds = (*(replace(refused, id=f"r{n}") for n in range(500)), replace(refused, id="mine", state="bound"))
    status = publishable(node_status(replace(STATUS, assignments=holds), AGENT))
    assert len(msgspec.json.encode(status)) < 140_000 and status.holds[-1].id == "mine"
    assert status.problems[-1].message.startswith(f"{len(holds) - len(status.holds)} more holds")


def test_a_gpu_node_quotes_no_private_file():
    status = STATUS.with_problems([Problem("env 'TOKEN=secret' is no variable name")])
    assert "secret" not in json.dumps(msgspec.to_builtins(publishable(node_status(status, AGENT))))


@pytest.mark.parametrize(
    ("status", "unhealthy", "healthy"),
    [
        (STATUS, "False", "True"),
        (UNCHECKED, "Unknown", "Unknown"),
        (replace(STATUS, stale=True), "Unknown", "Unknown"),
        (replace(STATUS, gpus=()), "Unknown", "Unknown"),
        (replace(STATUS, gpus=(replace(GPU, missing=True, health_unknown=True),)), "True", "False"),
    ],
)
def test_unknown_is_never_healthy(status, unhealthy, healthy):
    """The Node's condition and the GPUNode agree."""
    published = node_status(status, AGENT)
    assert (health_condition(status).status, published.conditions[1].status) == (unhealthy, healthy)
    assert published.counts.healthy == (healthy == "True")


def test_the_condition_names_each_fault_and_outlasts_a_restart_of_the_plugin():
    instances = (
        InstanceStatus("GPU-b/gi1/ci0", "MIG-1", "1:0", "1g", "Xid 95"),
        InstanceStatus("GPU-b/gi2/ci0", "", "", ""),
    )
    gpus = replace(GPU, fault="Xid 48"), replace(GPU, id="GPU-b", instances=instances)
    faulty = next_condition(health_condition(replace(STATUS, gpus=gpus)), None, "then")
    assert faulty.message == "GPU 0 (GPU-a): Xid 48; MIG instance 1:0 (GPU-b/gi1/ci0): Xid 95"
    assert next_condition(health_condition(UNCHECKED), faulty, "now") is None
    assert next_condition(health_condition(STATUS), faulty, "now").status == "False"


def test_the_condition_needs_no_right_and_is_unknown_without_an_agent(server, api):
    writer = NodeConditionWriter(api, lambda: api.own_node.all()[0]["node"], lambda: None)
    writer.publish(health_condition(STATUS))
    writer.run_once()
    assert writer.run_once() > 60 and server.conditions["GpuUnhealthy"]["status"] == "False"
    writer.close("AgentStopped", "the agent has stopped")
    assert server.conditions["GpuUnhealthy"]["status"] == "Unknown"

    server.refuse = lambda method, _target: 403 if method == "PATCH" else None
    refused = NodeConditionWriter(api, lambda: Node("node", {}, {}), lambda: None)
    refused.publish(health_condition(STATUS))
    refused.run_once()
    assert server.requests[-1][0] == "PATCH" and refused.problems == ()
