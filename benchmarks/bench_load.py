"""What one node asks of the API server, counted at a stand-in for it."""

import time
from collections.abc import Callable, Iterator
from urllib.parse import parse_qsl, urlsplit

from benchmarks.row import Row
from deviceplugin.agent.cluster.node_writer import MIN_INTERVAL_SECONDS
from deviceplugin.simulation.kubelet import wait_for
from tests.support.dra import DraRig

IDLE_SECONDS = 20
NODES = 5000


def _requests(rig: DraRig, action: Callable[[], object]) -> list[tuple[str, str]]:
    before = len(rig.api.requests)
    action()
    time.sleep(MIN_INTERVAL_SECONDS + 1.5)  # for what follows from it, of which the GPUNode's write is the last
    return rig.api.requests[before:]


def _rows(name: str, requests: list[tuple[str, str]], limit: float | None = None) -> Iterator[Row]:
    writes = sum(method != "GET" for method, _ in requests)
    yield Row(f"API: {name}, reads", "requests", len(requests) - writes, limit=limit)
    yield Row(f"API: {name}, writes", "requests", writes, limit=limit)


def rows() -> Iterator[Row]:
    with DraRig.temporary("a100") as rig:
        del rig.env["GPUPLUG_SCAN_INTERVAL"]

        def start() -> None:
            rig.assign({"id": "plugin", "binding": "kubernetes", "devices": rig.gpus[:4]}, unassigned="dra")
            rig.kubelet.start()
            rig.start("serve")
            rig.start_driver().start_agent()
            wait_for(lambda: len(rig.devices()) == 4, "the slice")

        def hold(gpu: str) -> None:
            rig.cli("hold", "job", "--gpu", gpu)
            rig.cli("release", "job")
            wait_for(lambda: len(rig.devices()) == 4, "the slice")

        def claim() -> None:
            rig.prepare(prepared := rig.claim("gpu-7"))
            rig.unprepare(prepared)
            rig.delete(prepared)

        first = _requests(rig, start)
        yield from _rows("a node's first start", first)
        yield from _rows(f"{IDLE_SECONDS} s at idle", _requests(rig, lambda: time.sleep(IDLE_SECONDS)), limit=0)
        yield from _rows("a claim", _requests(rig, claim))
        rig.assign({"id": "dra", "binding": "dra", "devices": rig.gpus[4:]}, unassigned="kubernetes")
        yield from _rows("a hold of the plugin's GPU", _requests(rig, lambda: hold(rig.gpus[0])))
        rig.assign({"id": "plugin", "binding": "kubernetes", "devices": rig.gpus[:4]}, unassigned="dra")
        yield from _rows("a hold of DRA's GPU", _requests(rig, lambda: hold(rig.gpus[7])))

    watches = [dict(parse_qsl(urlsplit(path).query)) for _, path in first if "watch=1" in path]
    yield Row(f"API: open watches of {NODES:,} nodes", "watches", NODES * len(watches))
    renewals = sum(1 / int(watch["timeoutSeconds"]) for watch in watches)
    yield Row(f"API: renewed watches of {NODES:,} idle nodes", "a second", NODES * renewals)
