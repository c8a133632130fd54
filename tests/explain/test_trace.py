"""What an explanation takes from GPUNodes, the Node's condition and gpuplug's Events."""

import msgspec
import pytest
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.model.gpu_node import AgentInfo, node_status, stopped
from deviceplugin.model.status import AssignmentStatus, GpuStatus, ReleaseStatus, Status

GPUS = [f"GPU-0000000{index}-0000-0000-0000-000000000000" for index in range(5)]


def hold(name, index, state="bound", **fields):
    atoms = (GPUS[index],)
    return AssignmentStatus(id=name, binding="hold", generation="", source="", atoms=atoms, state=state, **fields)


@pytest.fixture
def published():
    gpus = tuple(
        GpuStatus(id=gpu, index=str(index), name=None, fault=fault, owners={}, holds=(), pods=(), processes=())
        for index, (gpu, fault) in enumerate(zip(GPUS, (None, None, None, None, "Xid 79"), strict=True))
    )
    holds = (
        hold("debug", 0, requested_by="ops@example.com", request_reason="a slow kernel", expires_at=1798761600),
        hold("fan", 1, cordon=True),
        hold("next", 2, "waiting", expires_after=7200),
        hold("typo", 0, "refused"),
    )
    leaving = ReleaseStatus((GPUS[3],), "hold", "kubernetes", 0, (), "old")
    return node_status(Status(version=1, gpus=gpus, assignments=holds, releases=(leaving,)), AgentInfo())


def publish(cluster, status, node="node"):
    cluster.objects["gpunodes"].append({"metadata": {"name": node}, "status": msgspec.to_builtins(status)})


@pytest.mark.parametrize(
    ("pod", "boundary"), [("insufficient", "allocation"), ("taken", "allocation"), ("sick", "publication")]
)
def test_a_pending_pod_is_told_what_keeps_the_gpus(cluster, explain, published, pod, boundary):
    publish(cluster, published)
    publish(cluster, published, "not-for-this-pod")
    evidence = explain(pod).boundaries[boundary].evidence
    assert [line for line in evidence.splitlines() if ": GPU " in line] == [
        "node node: GPU 4 is unhealthy: Xid 79",
        "node node: GPU 0 is held by debug until 2027-01-01T00:00:00Z "
        "(requested by ops@example.com; reason: a slow kernel)",
        "node node: GPU 1 is cordoned by fan with no end",
        "node node: GPU 2 is awaited by next for 2h from its bind",
        "node node: GPU 3 waits for the workload of the released hold old",
    ]


def test_the_status_of_an_agent_that_is_gone_is_marked_as_old(cluster, explain, published):
    publish(cluster, stopped(published, "AgentStopped", "the agent has stopped"))
    explain("insufficient").assert_broken("allocation", "its agent is gone (the agent has stopped)", "held by debug")


@pytest.mark.parametrize("lack", ["forbidden", "unserved"])
def test_without_gpu_nodes_the_nodes_condition_is_all_that_is_added(cluster, explain, published, lack):
    before = explain("sick").boundaries["publication"].evidence
    publish(cluster, published)
    getattr(cluster, lack).add("gpunodes")
    unhealthy = {"type": "GpuUnhealthy", "status": "True", "message": "GPU 4: Xid 79"}
    cluster.get("nodes", "node")["status"]["conditions"].append(unhealthy)
    result = explain("sick")
    assert (result.boundaries["publication"].evidence, result.unread) == (f"{before}\nnode node: GPU 4: Xid 79", ())


@pytest.mark.parametrize("pod", ["gone", "stuck"])
def test_an_evicted_pod_is_told_the_hold(cluster, write_kubeconfig, pod):
    message = "evicted, because the hold debug takes GPU 0 (requested by ops@example.com)"
    event = cluster.events(pod)[-1] | {"reason": "EvictedForHold", "message": message}
    cluster.objects["events"].insert(0, event)
    printed = CliRunner().invoke(main, ["explain", pod, "--kubeconfig", write_kubeconfig(), "--context", "test"]).stdout
    assert printed.splitlines()[1].endswith(message)
