"""A GPU changes owner on the end-to-end tests' real node, with default settings. The worst of several tries counts."""

import os
import time
from collections.abc import Callable, Iterator

from benchmarks.row import Row, can_start_a_node
from tests.e2e.cluster import DEFAULT_RUNTIME, GPUPLUG, Node, wait_for
from tests.e2e.holds import GPUS, Host

TRIES = 5
CROWD = 20_000
WAITING_SECONDS = 20
GPU = 0  # the one that a pod gets first


def _when(what: str, look: Callable[[], object]) -> float:
    wait_for(what, look, pause=0.01)
    return time.time()


def _bound(host: Host) -> bool:
    return any(assignment["state"] == "bound" for assignment in host.status()["assignments"])


def _idle(host: Host) -> float:
    """The whole `gpuplug hold` command. It is timed on the node, since getting there is slow among many processes."""
    script = 'date +%s.%N && "$@" >&2 && date +%s.%N'
    start, end = host.node.run("sh", "-c", script, "sh", GPUPLUG, "hold", "bench", "--gpu", GPU).stdout.split()
    return float(end) - float(start)


def _busy(host: Host, name: str) -> float:
    """From the last heartbeat of an evicted pod, which ends by itself within its grace period."""
    assert host.run_pod(name, terminationGracePeriodSeconds=600) == [GPU]
    host.node.gpuplug("hold", "bench", "--gpu", GPU, "--no-wait")
    host.wait_blocked(GPU, f"evicting default/{name}")
    host.wait_beat(name, 5)
    host.quit(name)
    return _when("the hold to be bound", lambda: _bound(host)) - host.beats(name)[-1].time


def _back(host: Host) -> float:
    """From the end of a released hold's last process until the kubelet has recorded the GPU as healthy."""
    workload = host.node.spawn("sh", "-c", "echo up; exec sleep 600", env={"GPUPLUG_ALLOCATION_ID": "bench"})
    wait_for("the workload to start", lambda: workload.log)
    host.node.gpuplug("release", "bench", "--no-wait")
    host.wait_blocked(GPU, "of hold bench still runs")
    start = time.time()
    workload.signal("TERM")
    seconds = _when("the GPU to be advertised", lambda: GPU in host.advertised()) - start
    host.node.wait_allocatable(GPUS)
    return seconds


def _crowd(host: Host) -> None:
    """Idle processes on the node, which end with it."""
    script = f"for _ in $(seq {CROWD}); do sleep 3600 & done; echo up; wait"
    crowd = host.node.spawn("busybox", "sh", "-c", script)
    wait_for("the crowd to start", lambda: crowd.log, timeout=600)
    time.sleep(15)  # the agent reads each process when it is new


def _waiting(host: Host) -> float:
    """The agent's share of a core, in percent, while a release waits for one process."""

    def cpu_seconds() -> float:
        fields = host.node.run("cat", f"/proc/{host.agent.pid}/stat").stdout.rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    workload = host.node.spawn("sleep", "600", env={"GPUPLUG_ALLOCATION_ID": "bench"})
    host.node.gpuplug("release", "bench", "--no-wait")
    host.wait_blocked(GPU, "of hold bench still runs")
    start, before = time.time(), cpu_seconds()
    time.sleep(WAITING_SECONDS)
    share = 100 * (cpu_seconds() - before) / (time.time() - start)
    workload.signal("TERM")
    host.node.wait_allocatable(GPUS)
    return share


def _crowded_rows(host: Host) -> list[Row]:
    _crowd(host)
    idle, waiting = [], []
    for _ in range(2):
        idle.append(_idle(host))
        waiting.append(_waiting(host))
    return [
        Row(f"Hand-over among {CROWD:,} processes: idle GPU", "s", max(idle), limit=3),
        Row(f"Hand-over among {CROWD:,} processes: a waiting release", "% of a core", max(waiting), limit=5),
    ]


def rows() -> Iterator[Row]:
    if not can_start_a_node():
        return
    idle, busy, back = [], [], []
    node = Node(DEFAULT_RUNTIME)
    try:
        node.up()
        host = Host(node)
        for number in range(TRIES):
            idle.append(_idle(host))
            back.append(_back(host))
            busy.append(_busy(host, f"busy-{number}"))
            back.append(_back(host))
        crowded = _crowded_rows(host)
    finally:
        node.down()
    yield Row("Hand-over: idle GPU", "s", max(idle), limit=3)
    yield Row("Hand-over: busy GPU, after its last process", "s", max(busy), limit=3)
    yield Row("Hand-over: advertised again, once free", "s", max(back), limit=1)
    yield from crowded
