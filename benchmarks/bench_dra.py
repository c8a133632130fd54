"""Prepare for a whole GPU on the end-to-end tests' real node, whose other seven GPUs are prepared too."""

import sys
import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks import dra_floor
from benchmarks.row import Row, can_start_a_node, milliseconds
from deviceplugin.kubelet.api import dra_pb2 as api
from deviceplugin.kubelet.channel import dial
from tests.e2e.cluster import DEFAULT_RUNTIME, SLEEP, Node, wait_for
from tests.e2e.dra import DRIVER, DraHost, claim, claimant

CALLS = 200
MEASURED = "measured"
TARGET = 1.3
PAUSE_SECONDS = 0.05  # so that what one call sets off in the driver and the agent does not fall on the floor's turn
SOCKET, FLOOR_SOCKET = f"/var/lib/kubelet/plugins/{DRIVER}/dra.sock", "/run/floor.sock"


def _call(node: Node, socket: str, verb: str, metadata: dict[str, str]) -> Callable[[], None]:
    """As the kubelet would make it."""
    question, answer = (getattr(api, f"Node{verb}Resources{part}") for part in ("Request", "Response"))
    path = f"/{dra_floor.SERVICE}/Node{verb}Resources"
    method = dial(str(node.path(socket))).unary_unary(path, question.SerializeToString, answer.FromString)
    asked = question(claims=[{key: metadata[key] for key in ("namespace", "name", "uid")}])

    def call() -> None:
        (reply,) = method(asked, timeout=45).claims.values()
        if reply.error:
            raise RuntimeError(reply.error)

    return call


def _after_a_pause(call: Callable[[], None]) -> float:
    time.sleep(PAUSE_SECONDS)
    return milliseconds(call)


def _measure(node: Node) -> list[float]:
    dra = DraHost(node, "a100")
    others = [f"pod-{number}" for number in range(1, len(dra.uuids))]
    for name in others:
        pod = claimant(name)
        pod["spec"]["containers"][0]["command"] = SLEEP
        node.apply(claim(name), pod)
    # This pod waits for its volume, so it has no process. With one, Unprepare would undo nothing.
    pod = claimant(MEASURED)
    pod["spec"]["volumes"].append({"name": "missing", "configMap": {"name": "missing"}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "missing", "mountPath": "/missing"})
    node.apply(claim(MEASURED), pod)
    for name in others:
        node.wait_running(name)
    dra.results(MEASURED)
    floor = node.spawn(sys.executable, dra_floor.__file__, FLOOR_SOCKET, dra.kubeconfig, "/var/lib")
    wait_for("the floor", lambda: "serving" in floor.log)

    metadata = dra.claim_of(MEASURED)["metadata"]
    turns = (SOCKET, "Prepare"), (SOCKET, "Unprepare"), (FLOOR_SOCKET, "Prepare")
    calls = [_call(node, socket, verb, metadata) for socket, verb in turns]
    samples = [[_after_a_pause(call) for call in calls] for _ in range(CALLS)]
    reads = sum(uri.endswith(f"/resourceclaims/{MEASURED}") for _, uri in node.audit())
    if reads < len(calls) * CALLS:
        raise RuntimeError(f"only {reads} of {len(calls) * CALLS} calls read the claim")
    if (undone := dra.driver.log.count(f"unprepared claim default/{MEASURED}")) != CALLS:
        raise RuntimeError(f"only {undone} of {CALLS} calls undid the claim")
    return [median(column) for column in zip(*samples, strict=True)]


def rows() -> Iterator[Row]:
    if not can_start_a_node():
        return
    node = Node(DEFAULT_RUNTIME)
    try:
        node.up()
        prepare, unprepare, floor = _measure(node)
    finally:
        node.down()
    yield Row("DRA: Prepare, a whole GPU", "ms", prepare, floor, ratio_limit=TARGET)
    yield Row("DRA: Unprepare", "ms", unprepare, floor, ratio_limit=TARGET)
