"""A kubelet's device manager, on real sockets. It behaves as the real one was seen to."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpc

from deviceplugin.errors import GpuplugError
from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.kubelet.channel import address, dial

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str = "a condition", seconds: float = 20) -> T:
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise GpuplugError(f"gave up waiting for {what} after {seconds:g} s")
        time.sleep(0.02)
    return result


def serve(socket: Path, service: str, method: str, answer: Callable[[bytes, Any], bytes]) -> grpc.Server:
    """Starts a gRPC server that has one method."""
    methods: dict[str, Any] = {method: grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler(service, methods)])
    server.add_insecure_port(address(str(socket)))
    server.start()
    return server


class Connection:
    """One registered resource."""

    def __init__(self, folder: Path, request: api.RegisterRequest, on_list: Callable[[], None]) -> None:
        self.request = request
        self.devices: list[api.Device] | None = None  # None before the first list and after the last
        self._on_list = on_list
        self._channel = dial(str(folder / request.endpoint))
        self.options = self.call("GetDevicePluginOptions", api.Empty(), api.DevicePluginOptions)

    @property
    def healthy(self) -> list[str]:
        return [device.ID for device in self.devices or () if device.health == "Healthy"]

    def call(self, method: str, request: Any, reply: type[T]) -> T:
        call: Any = self._channel.unary_unary(f"/v1beta1.DevicePlugin/{method}")
        return reply.FromString(call(request.SerializeToString(), timeout=10))  # type: ignore[attr-defined,no-any-return]

    def allocate(self, ids: list[str]) -> api.ContainerAllocateResponse:
        request = api.AllocateRequest(container_requests=[api.ContainerAllocateRequest(devices_ids=ids)])
        return self.call("Allocate", request, api.AllocateResponse).container_responses[0]

    def prefer(self, available: list[str], size: int, required: tuple[str, ...] = ()) -> list[str]:
        request = api.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=required, allocation_size=size
        )
        response = self.call("GetPreferredAllocation", request, api.PreferredAllocationResponse)
        return list(response.container_responses[0].deviceIDs)

    def watch(self) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: closed before the stream began
            stream: Any = self._channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")
            for message in stream(b""):
                self.devices = list(api.ListAndWatchResponse.FromString(message).devices)
                self._on_list()
        self.devices = None

    def close(self) -> None:
        self.devices = None
        self._channel.close()


class SimulatedKubelet:
    """Takes registrations, and watches each plugin. Like the real one, it removes every socket when it starts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.socket = folder / "kubelet.sock"
        self.connections: dict[str, Connection] = {}
        self.registrations = 0
        self._server: grpc.Server | None = None

    def start(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for socket in self.folder.glob("*.sock"):
            socket.unlink(missing_ok=True)
        self._server = serve(self.socket, "v1beta1.Registration", "Register", self._register)

    def stop(self) -> None:
        if self._server:
            self._server.stop(0).wait()
        for connection in self.connections.values():
            connection.close()

    def plugin(self, resource: str = "nvidia.com/gpu") -> Connection:
        """Waits until the resource is registered and listed."""

        def listed() -> Connection | None:
            connection = self.connections.get(resource)
            return connection if connection and connection.devices is not None else None

        return wait_for(listed, f"{resource} to register")

    def on_list(self) -> None:
        """Called after each list from a plugin."""

    def _register(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        request = api.RegisterRequest.FromString(data)
        try:
            connection = Connection(self.folder, request, self.on_list)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNKNOWN, "failed to dial device plugin")
        self.connections[request.resource_name] = connection
        self.registrations += 1
        threading.Thread(target=connection.watch, daemon=True).start()
        return b""
