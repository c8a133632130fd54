"""Fills a real API server with a fleet: for each node a Node, an agent's pod, a GPUNode and a GPUHold."""

import functools
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import msgspec
import yaml

from deviceplugin.kube import gpu_nodes, holds
from deviceplugin.model.claims import Json
from deviceplugin.model.gpu_node import AgentInfo, node_status
from deviceplugin.model.objects import API_VERSION, source_of
from deviceplugin.model.status import AssignmentStatus, GpuStatus, PodStatus, Status
from deviceplugin.parsing.times import time_text
from tests.e2e.cluster import Node
from tests.e2e.holds import GPUS

NODES = 1000
_MANIFEST = Path(__file__).parent.parent / "manifests" / "gpuplug.yaml"
_PODS = "api/v1/namespaces/kube-system/pods"
_IMAGES = 50  # as many as a kubelet lists by default


@functools.cache
def shipped(kind: str, name: str) -> Json:
    documents = filter(None, yaml.load_all(_MANIFEST.read_text(), yaml.CSafeLoader))
    return next(one for one in documents if (one["kind"], one["metadata"]["name"]) == (kind, name))


def _status(name: str, now: float) -> Status:
    """Five GPUs have a pod, one is held, and two are free."""
    ids = [f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{name}.{index}')}" for index in range(GPUS)]
    gpus = tuple(
        GpuStatus(
            id=gpu,
            index=str(index),
            name="NVIDIA A100-SXM4-80GB",
            memory_bytes=80 << 30,
            fault=None,
            owners={gpu: "hold" if index == 0 else "kubernetes"},
            holds=(name,) if index == 0 else (),
            pods=(PodStatus(f"team-a/train-{gpu[4:17]}", (gpu,)),) if index > 2 else (),
            processes=(),
        )
        for index, gpu in enumerate(ids)
    )
    hold = AssignmentStatus(
        id=name,
        binding="hold",
        generation="1",
        source=source_of(name),
        atoms=(ids[0],),
        state="bound",
        env_file=f"/run/gpuplug/allocations/{name}.env",
        requested_by="ops@example.com",
        request_reason="fan noise",
        requested_at=now,
        bound_at=now,
    )
    return Status(version=1, gpus=gpus, assignments=(hold,), capabilities=("cdi",), driver_version="580.65.06")


def _add(api: httpx2.Client, real_node: Json, name: str) -> None:
    def send(method: str, path: str, body: Json) -> Json:
        response = api.request(method, path, json=body)
        assert response.status_code < 300, response.text
        return response.json()

    now, named = time.time(), {"metadata": {"name": name}}
    images = [{"names": [f"example.com/image-{n}@sha256:{n:064x}", f"example.com/image-{n}:1"]} for n in range(_IMAGES)]
    send("POST", "api/v1/nodes", named | {"status": real_node["status"] | {"images": images}})

    template = shipped("DaemonSet", "gpuplug")["spec"]["template"]
    spec = template["spec"] | {"nodeName": name, "serviceAccountName": "default"}
    pod = send("POST", _PODS, {"metadata": template["metadata"] | named["metadata"], "spec": spec})
    running = {"ready": True, "state": {"running": {"startedAt": time_text(now)}}}
    containers = [{"name": one["name"], "image": one["image"]} | running for one in spec["containers"]]
    send("PUT", f"{_PODS}/{name}/status", pod | {"status": {"phase": "Running", "containerStatuses": containers}})

    status = _status(name, now)
    published = msgspec.to_builtins(node_status(status, AgentInfo(version="1", pod=f"kube-system/{name}")))
    for condition in published["conditions"]:
        condition["lastTransitionTime"] = time_text(now)
    send("POST", gpu_nodes.PATH, named | {"apiVersion": API_VERSION, "kind": "GPUNode", "status": published})
    wanted = {"nodeName": name, "devices": [status.gpus[0].id], "reason": "fan noise"}
    send("POST", holds.PATH, named | {"apiVersion": API_VERSION, "kind": "GPUHold", "spec": wanted})


def populate(node: Node) -> None:
    """The real node's GPUNode is removed, so that there are exactly `NODES`."""
    node.kubectl("delete", "gpunodes", "--all")
    transport = httpx2.HTTPTransport(uds=str(node.prefix[-1] / "api.sock"))
    with (
        httpx2.Client(transport=transport, base_url="http://localhost", timeout=60) as api,
        ThreadPoolExecutor(4) as pool,
    ):
        add = functools.partial(_add, api, node.get("node", "node"))
        list(pool.map(add, (f"gpu-{number}" for number in range(NODES))))
