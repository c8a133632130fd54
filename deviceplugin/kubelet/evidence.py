"""The kubelet's evidence of who has which GPU: its checkpoint, its pod resources, and other plugins' sockets."""

import os
import time
from collections.abc import Iterable
from pathlib import Path

import grpc

from deviceplugin.errors import describe
from deviceplugin.host.backoff import Backoff
from deviceplugin.host.files import identity, list_folder
from deviceplugin.kubelet.api import podresources_pb2 as api
from deviceplugin.kubelet.channel import MAX_REPLY_BYTES, dial, is_too_large, listener_pid
from deviceplugin.kubelet.checkpoint import FILE_NAME, CheckpointError, read_checkpoint
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.evidence import CheckpointView, Grant, PodResourcesView, Unknown

_LIST_SECONDS = 3
_RATE_LIMIT_RETRIES = 3  # all clients of the socket share 100 calls a second
_GPU_SOCKETS = ("gpuplug-*.sock", "nvidia-gpu*.sock", "nvidia-mig*.sock", "nvidia.sock", "nvidiaGPU*.sock")


def _is_gpu(resource: str, device_id: str) -> bool:
    # Resources can be renamed, and NVIDIA's network adapters use the same domain.
    return resource.startswith(("nvidia.com/gpu", "nvidia.com/mig-")) or device_id.startswith(("GPU-", "MIG-"))


def checkpoint_view(plugin_dir: str) -> CheckpointView | Unknown:
    try:
        checkpoint = read_checkpoint(plugin_dir)
    except CheckpointError as error:
        return Unknown(str(error))
    if checkpoint is None:
        return Unknown(f"{os.path.join(plugin_dir, FILE_NAME)} does not exist; check --kubelet-socket")
    entries, registered = checkpoint.entries or (), checkpoint.registered or {}
    return CheckpointView(
        tuple(Grant(e.pod_uid, i, e.container) for e in entries for i in e.ids if _is_gpu(e.resource, i)),
        frozenset(i for resource, ids in registered.items() for i in ids or () if _is_gpu(resource, i)),
    )


def pod_resources_view(socket: str) -> PodResourcesView | Unknown:
    """Call only after the checkpoint was read: List makes the kubelet forget pods that are not active."""
    kubelet = identity(socket)
    try:
        pods = api.ListPodResourcesResponse.FromString(_list_pod_resources(socket)).pod_resources
    except grpc.RpcError as error:
        if is_too_large(error):
            return Unknown(
                f"the kubelet's list of pod resources on {socket} is larger than {MAX_REPLY_BYTES >> 20} MiB; "
                "look for pods with very many devices"
            )
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            return Unknown(f"the kubelet is over a limit on {socket} ({error.details()}); look for a busy client of it")
        return Unknown(f"the kubelet does not answer on {socket} ({error.code().name}); check --pod-resources-socket")
    if identity(socket) != kubelet:
        return Unknown("the kubelet has just restarted")
    names = [f"{pod.namespace}/{pod.name}" for pod in pods]
    grants, claims = [], []
    for name, pod in zip(names, pods, strict=True):
        for container in pod.containers:
            for row in container.devices:
                grants += [Grant(name, i) for i in row.device_ids if _is_gpu(row.resource_name, i)]
            for claim in container.dynamic_resources:
                if any(device.driver_name == DRIVER for device in claim.claim_resources):
                    claims.append(Grant(name, f"{claim.claim_namespace}/{claim.claim_name}"))
    return PodResourcesView(tuple(grants), frozenset(names), str(kubelet), tuple(dict.fromkeys(claims)))


def _list_pod_resources(socket: str) -> bytes:
    backoff = Backoff(0.025, 0.1, jitter=True)
    with dial(socket) as channel:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary("/v1.PodResourcesLister/List")
        for _ in range(_RATE_LIMIT_RETRIES):
            try:
                return call(b"", timeout=_LIST_SECONDS)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED or is_too_large(error):
                    raise
            time.sleep(backoff.next_delay())
        return call(b"", timeout=_LIST_SECONDS)


def hidden_processes(socket: str) -> Unknown | None:
    """If the kubelet is outside our PID namespace, so are its pods."""
    try:
        if listener_pid(socket) == 0:
            return Unknown("the host's processes cannot be seen; give the agent's pod hostPID: true")
    except OSError as error:
        return Unknown(f"cannot tell whether the host's processes can be seen: {describe(error)}")
    return None


def foreign_plugins(plugin_dir: str, instances: list[str]) -> tuple[str, ...]:
    """The live sockets of GPU plugins other than `instances`."""
    ours = tuple(f"gpuplug-{instance}-" for instance in instances)
    sockets = (path for pattern in _GPU_SOCKETS for path in list_folder(Path(plugin_dir), pattern))
    return _live(path for path in sockets if not path.name.startswith(ours))


def dra_drivers(kubelet_dirs: Iterable[str]) -> tuple[str, ...]:
    """The live sockets of DRA drivers that have our name, as NVIDIA's has."""
    folders = (Path(folder, "plugins", DRIVER) for folder in set(kubelet_dirs))
    return _live(path for folder in folders for path in list_folder(folder, "dra*.sock"))


def _live(sockets: Iterable[Path]) -> tuple[str, ...]:
    return tuple(filter(_may_be_live, sorted(map(str, sockets))))


def _may_be_live(path: str) -> bool:
    try:
        return listener_pid(path) is not None
    except OSError:  # Unknown never means free.
        return True
