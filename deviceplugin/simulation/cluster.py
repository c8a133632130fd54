"""Pods on the simulated kubelet, and the traces that they leave: checkpoint, pod-resources, API, /proc."""

import datetime
import threading
import time
import uuid
from pathlib import Path

import grpc
import msgspec
from msgspec import Struct

from deviceplugin.host.files import write_if_changed
from deviceplugin.kubelet import checkpoint
from deviceplugin.kubelet.api import deviceplugin_pb2, podresources_pb2
from deviceplugin.model.claims import Json
from deviceplugin.simulation.apiserver import Reply, SimulatedApi
from deviceplugin.simulation.kubelet import SimulatedKubelet, serve
from deviceplugin.simulation.proc import SimulatedProc

_GRACE_SECONDS = 30


class SimulatedPod(Struct, kw_only=True):
    """A pod with one container, which has one process."""

    name: str
    uid: str
    resource: str
    ids: list[str]
    response: deviceplugin_pb2.ContainerAllocateResponse
    pid: int
    active: bool = True


class SimulatedCluster(SimulatedKubelet):
    """A kubelet that runs pods, with its API server and its /proc. A subclass can choose richer types."""

    api_type = SimulatedApi
    pod_type = SimulatedPod
    seconds_to_stop = 0.3

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "plugins")
        self.pod_resources_socket = folder / "pod-resources/kubelet.sock"
        self.pod_resources_socket.parent.mkdir(exist_ok=True)
        self.proc = SimulatedProc(folder / "proc")
        self.api = self.api_type(folder / "kubeconfig", self._allocatable, self.evict)
        self.pods: dict[str, SimulatedPod] = {}  # ended ones too: the real checkpoint keeps them for a while
        self._lock = threading.Lock()
        self._closed = False
        self._lister: grpc.Server | None = None

    def start(self) -> None:
        super().start()
        self._lister = serve(self.pod_resources_socket, "v1.PodResourcesLister", "List", self._list)

    def stop(self) -> None:
        super().stop()
        if self._lister:
            self._lister.stop(0).wait()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.stop()
        self.api.stop()

    def run_pod(self, name: str, ids: list[str], resource: str = "nvidia.com/gpu") -> SimulatedPod:
        response, uid = self.plugin(resource).allocate(ids), str(uuid.uuid4())
        pid = self.proc.spawn("python", f"/kubepods/besteffort/pod{uid}/main")
        pod = self.pods[uid] = self.pod_type(name=name, uid=uid, resource=resource, ids=ids, response=response, pid=pid)
        self.on_list()
        self.api.record("pods", "ADDED", _manifest(pod))
        return pod

    def delete_pod(self, pod: SimulatedPod) -> None:
        with self._lock:
            if pod.active and not self._closed:
                pod.active = False
                self.proc.end(pod.pid)
                self.api.record("pods", "DELETED", _manifest(pod))

    def on_list(self) -> None:
        with self._lock:
            entries = [
                checkpoint.PodEntry(pod.uid, "main", pod.resource, {"-1": pod.ids}, pod.response.SerializeToString())
                for pod in list(self.pods.values())
            ]
            data = checkpoint.Checkpoint(entries or None, {n: c.healthy for n, c in list(self.connections.items())})
            stored = msgspec.json.encode(checkpoint.CheckpointFile(data, checkpoint.checksum(data)))
            if not self._closed:
                write_if_changed(self.folder / checkpoint.FILE_NAME, stored)

    def _allocatable(self) -> dict[str, str]:
        return {name: str(len(connection.healthy)) for name, connection in list(self.connections.items())}

    def evict(self, options: Json) -> Reply:
        pod = self.pods.get(options["preconditions"]["uid"])
        if pod is None or not pod.active:
            return 404, {"message": "there is no such pod"}
        ends = datetime.datetime.fromtimestamp(time.time() + _GRACE_SECONDS, datetime.timezone.utc)
        self.api.record("pods", "MODIFIED", _manifest(pod, deletionTimestamp=ends.isoformat()))
        timer = threading.Timer(self.seconds_to_stop, self.delete_pod, [pod])
        timer.daemon = True
        timer.start()
        return 201, {}

    def resources_of(self, pod: SimulatedPod) -> podresources_pb2.PodResources:
        namespace, name = pod.name.split("/")
        listed = podresources_pb2.PodResources(name=name, namespace=namespace)
        listed.containers.add(name="main").devices.add(resource_name=pod.resource, device_ids=pod.ids)
        return listed

    def _list(self, _request: bytes, _context: grpc.ServicerContext) -> bytes:
        listed = [self.resources_of(pod) for pod in list(self.pods.values()) if pod.active]
        return podresources_pb2.ListPodResourcesResponse(pod_resources=listed).SerializeToString()


def _manifest(pod: SimulatedPod, **metadata: str) -> Json:
    namespace, name = pod.name.split("/")
    metadata = {"name": name, "namespace": namespace, "uid": pod.uid, **metadata}
    return {"metadata": metadata, "status": {"phase": "Running"}}
