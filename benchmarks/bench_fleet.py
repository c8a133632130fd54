"""GPUHolds, GPUNodes and the fleet view, against the real API server of the end-to-end tests' node."""

import datetime
import itertools
import json
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.fleet_objects import NODES, populate, shipped
from benchmarks.row import Row, can_start_a_node
from deviceplugin.model.objects import API_VERSION
from tests.e2e.cluster import DEFAULT_RUNTIME, GPUPLUG, Node, wait_for, whole_lines
from tests.e2e.holds import GPUS, Host

TRIES = 5
SETTLE_SECONDS = 12  # two of the GPUNode's intervals, for the writes that follow from the last change
IDLE_SECONDS = 60
BUSY_SECONDS = 40
WRITE_INTERVAL = 5
# Runs a command, and prints its wall time, CPU time, peak memory and last line. It is timed on the node.
_MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE).stdout
seconds, used = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([seconds, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, output[-500:].decode()]))
"""


class _Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float
    last_output: str


class _Request(NamedTuple):
    time: float
    verb: str
    resource: str


def _cost(node: Node, *command: object, stdin: str = "") -> _Cost:
    return _Cost(*json.loads(node.run(sys.executable, "-c", _MEASURE, *command, stdin=stdin).stdout))


def _requests(node: Node) -> list[_Request]:
    """The agent's, from the API server's audit log."""
    return [
        _Request(
            datetime.datetime.fromisoformat(entry["requestReceivedTimestamp"].replace("Z", "+00:00")).timestamp(),
            entry["verb"],
            entry.get("objectRef", {}).get("resource", ""),
        )
        for entry in map(json.loads, whole_lines(node.prefix[-1] / "audit.jsonl"))
    ]


def _hold(name: str, **spec: object) -> dict[str, object]:
    return {
        "apiVersion": API_VERSION,
        "kind": "GPUHold",
        "metadata": {"name": name},
        "spec": {"nodeName": "node"} | spec,
    }


def _bind(host: Host) -> float:
    """From the start of `kubectl apply` until `kubectl wait` has seen the condition."""
    script = "kubectl apply -f - && kubectl wait --for=condition=Bound --timeout=60s gpuhold/bench"
    cost = _cost(host.node, "sh", "-c", script, stdin=json.dumps(_hold("bench", devices=host.uuids[:1])))
    host.node.kubectl("delete", "gpuhold", "bench")
    host.node.wait_allocatable(GPUS)
    time.sleep(2)  # so that each try meets an idle agent
    return cost.seconds


def _idle_rows(host: Host) -> Iterator[Row]:
    """A hold that is bound and a pod that runs change nothing, so the node is idle with them."""
    host.node.apply(_hold("idle", devices=host.uuids[-1:], expiresAfter="2h"))
    host.node.kubectl("wait", "--for=condition=Bound", "--timeout=60s", "gpuhold/idle")
    host.node.run_pod("idle", gpus=1)
    time.sleep(SETTLE_SECONDS)
    before = len(_requests(host.node))
    time.sleep(IDLE_SECONDS)
    verbs = [request.verb for request in _requests(host.node)[before:]]
    yield Row(
        f"Fleet: an idle node's requests in {IDLE_SECONDS} s", "requests", len(verbs) - verbs.count("watch"), limit=0
    )
    yield Row("Fleet: watches that it renews in that time", "watches", verbs.count("watch"))


def _busy_rows(host: Host) -> Iterator[Row]:
    """Holds come and go, one change after another."""
    before, end, changes = len(_requests(host.node)), time.monotonic() + BUSY_SECONDS, 0
    while time.monotonic() < end:
        host.node.apply(_hold(f"busy-{changes}", count=1, queue=True))
        host.node.kubectl("delete", "gpuhold", f"busy-{changes - 3}", "--ignore-not-found", "--wait=false")
        changes += 1
        time.sleep(0.3)
    host.node.kubectl("delete", "gpuholds", "--all")
    requests = _requests(host.node)[before:]
    writes = [r.time for r in requests if r.resource == "gpunodes" and r.verb in ("create", "update", "patch")]
    assert len(writes) > 2, "the GPUNode did not follow the changes"
    crowded = max(sum(start <= other < start + WRITE_INTERVAL for other in writes) for start in writes)
    yield Row(f"Fleet: a busy node's GPUNode writes, most in {WRITE_INTERVAL} s", "writes", crowded, limit=1)
    gap = min(later - earlier for earlier, later in itertools.pairwise(writes))
    yield Row("Fleet: the least time between two of them", "s", gap)


def _view_rows(host: Host) -> Iterator[Row]:
    node = host.node
    host.agent.stop()
    kubeconfig = node.audited_kubeconfig(shipped("ClusterRole", "gpuplug-viewer")["rules"])
    # The other nodes have no kubelet, so the controller manager would soon find them unreachable.
    with node.stopped("kube-controller-manager"):
        populate(node)
        before = len(_requests(node))
        view = GPUPLUG, "status", "--all-nodes", "--kubeconfig", kubeconfig
        floor = "kubectl", "get", "--raw", f"/apis/{API_VERSION}/gpunodes"
        tries = [(_cost(node, *view), _cost(node, *floor), _cost(node, *view, "-o", "json")) for _ in range(TRIES)]
    texts, floors, jsons = zip(*tries, strict=True)
    assert all(f"{NODES:,} nodes, {NODES * GPUS:,} GPUs" in cost.last_output for cost in texts), texts[0].last_output
    assert not any("out of date" in cost.last_output for cost in texts), texts[0].last_output
    name, least = f"Fleet: status of {NODES:,} nodes", min(cost.seconds for cost in floors)
    yield Row(name, "s", max(cost.seconds for cost in texts), least, limit=3)
    yield Row(f"{name}, as JSON", "s", max(cost.seconds for cost in jsons), least, limit=3)
    yield Row(f"{name}, the command's CPU time", "s", max(cost.cpu_seconds for cost in texts + jsons))
    yield Row(f"{name}, peak memory", "MiB", max(cost.mebibytes for cost in texts + jsons), limit=200)
    yield Row(f"{name}, requests", "requests", (len(_requests(node)) - before) // len(texts + jsons))


def start(node: Node) -> Host:
    """An agent with the shipped rights, once it has published its GPUNode."""
    node.apply(
        *(shipped("CustomResourceDefinition", f"gpu{kind}.gpuplug.dev") for kind in ("holds", "nodes", "reports"))
    )
    node.kubectl("wait", "--for=condition=Established", "--timeout=60s", "crd", "--all")
    host = Host(node, "--labels", "node", rules=shipped("ClusterRole", "gpuplug")["rules"])
    wait_for("the GPUNode", lambda: node.kubectl("get", "gpunodes", "-o", "name"), pause=0.5)
    return host


def rows() -> Iterator[Row]:
    if not can_start_a_node():
        return
    node = Node(DEFAULT_RUNTIME)
    try:
        node.up()
        host = start(node)
        bound = max(_bind(host) for _ in range(TRIES))
        found = [Row("Fleet: kubectl apply to a bound GPUHold", "s", bound, limit=3)]
        found += [*_idle_rows(host), *_busy_rows(host), *_view_rows(host)]
    finally:
        node.down()
    yield from found
