"""Read-only calls to the running container runtime, over CRI."""

from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from msgspec import Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.kubelet.api import cri_pb2 as api
from deviceplugin.kubelet.channel import dial

_CALL_SECONDS = 5
_SERVICE = "/runtime.v1.RuntimeService"
_Reply = TypeVar("_Reply", bound=Message)


class RunningPod(Struct, frozen=True):
    uid: str
    name: str  # with its namespace
    handler: str  # that of its runtime class, or empty


def runtime_version(socket: str) -> str:
    return _call(socket, "Version", api.VersionRequest(), api.VersionResponse).runtime_version


def runtime_config(socket: str) -> str:
    """The config that the runtime has loaded, as JSON in a form of its own. Empty if it reports none."""
    return _call(socket, "Status", api.StatusRequest(verbose=True), api.StatusResponse).info.get("config", "")


def running_pods(socket: str) -> tuple[RunningPod, ...]:
    sandboxes = _call(socket, "ListPodSandbox", api.ListPodSandboxRequest(), api.ListPodSandboxResponse).items
    return tuple(
        RunningPod(one.metadata.uid, f"{one.metadata.namespace}/{one.metadata.name}", one.runtime_handler)
        for one in sandboxes
        if one.state == api.SANDBOX_READY
    )


def _call(socket: str, method: str, request: Message, reply: type[_Reply]) -> _Reply:
    try:
        with dial(socket) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"{_SERVICE}/{method}")
            return reply.FromString(call(request.SerializeToString(), timeout=_CALL_SECONDS))
    except grpc.RpcError as error:
        raise GpuplugError(f"no container runtime answers on {socket} ({error.code().name})") from None
    except DecodeError:
        raise GpuplugError(f"the answer on {socket} is not that of a container runtime") from None
