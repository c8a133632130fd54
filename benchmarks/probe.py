"""A kubelet that shares no code with gpuplug, and the floor: a plugin that does no work at all.

`python probe.py FOLDER` runs the floor, which is the least that a grpcio server can cost on this machine.
"""

import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Fields in wire order. "*" marks a repeated field; a map travels as repeated pairs.
SCHEMA = {
    "Empty": "",
    "Pair": "key:string value:string",
    "Options": "pre_start_required:bool get_preferred_allocation_available:bool",
    "Register": "version:string endpoint:string resource_name:string options:Options",
    "Numa": "ID:int64",
    "Topology": "nodes:*Numa",
    "Device": "ID:string health:string topology:Topology",
    "Devices": "devices:*Device",
    "Ids": "ids:*string",
    "IdLists": "containers:*Ids",
    "Preference": "available:*string must_include:*string size:int32",
    "Preferences": "containers:*Preference",
    "Mount": "container_path:string host_path:string read_only:bool",
    "Node": "container_path:string host_path:string permissions:string",
    "Cdi": "name:string",
    "Answer": "envs:*Pair mounts:*Mount devices:*Node annotations:*Pair cdi_devices:*Cdi",
    "Answers": "containers:*Answer",
}


def _messages() -> dict[str, type]:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="probe.proto", syntax="proto3")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, entry in enumerate(fields.split(), 1):
            key, kind = entry.split(":")
            label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
            added = message.field.add(name=key, number=number, label=label)
            if (kind := kind.lstrip("*")) in SCHEMA:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in SCHEMA}


M = _messages()


def _serve(path: Path, service: str, handlers: dict) -> grpc.Server:
    server = grpc.server(ThreadPoolExecutor(4))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.add_insecure_port(f"unix:{path}")
    server.start()
    return server


def _dial(path: Path) -> grpc.Channel:
    options = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]
    return grpc.insecure_channel(f"unix:{path}", options)


class Plugin:
    """One registered resource, seen from the kubelet's side."""

    def __init__(self, folder: Path, registration):
        self.registration = registration
        self.channel = _dial(folder / registration.endpoint)
        self._allocate = self._method("unary_unary", "Allocate", "Answers")
        self._prefer = self._method("unary_unary", "GetPreferredAllocation", "IdLists")
        self.stream = self._method("unary_stream", "ListAndWatch", "Devices")(M["Empty"]())
        self.devices = list(next(self.stream).devices)
        self.ids = sorted(device.ID for device in self.devices)

    def _method(self, shape, name, reply):
        return getattr(self.channel, shape)(
            f"/v1beta1.DevicePlugin/{name}", lambda m: m.SerializeToString(), M[reply].FromString
        )

    def allocate(self, ids):
        return self._allocate(M["IdLists"](containers=[{"ids": ids}]), timeout=60).containers[0]

    def prefer(self, available, size, must_include=()):
        request = {"available": available, "must_include": must_include, "size": size}
        return list(self._prefer(M["Preferences"](containers=[request]), timeout=120).containers[0].ids)


class Kubelet:
    def __init__(self, folder: Path):
        self.folder = folder
        self.registrations = queue.Queue()
        self.server = None

    def start(self):
        """Starts the way the real one does: every socket in the folder is deleted first."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for socket in self.folder.glob("*.sock"):
            socket.unlink()

        def register(request, _context):
            self.registrations.put(M["Register"].FromString(request))
            return b""

        handlers = {"Register": grpc.unary_unary_rpc_method_handler(register)}
        self.server = _serve(self.folder / "kubelet.sock", "v1beta1.Registration", handlers)

    def stop(self):
        if self.server:
            self.server.stop(0).wait()

    def next_plugin(self, timeout: float) -> Plugin | None:
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0:
            try:
                return Plugin(self.folder, self.registrations.get(timeout=left))
            except (queue.Empty, grpc.RpcError, StopIteration):
                continue
        return None


def floor(folder: Path) -> None:
    def watch(_request, _context):
        yield M["Devices"](devices=[{"ID": "0", "health": "Healthy"}]).SerializeToString()
        time.sleep(3600)

    constant = grpc.unary_unary_rpc_method_handler(lambda *_: b"\n\x00")
    handlers = {"Allocate": constant, "GetPreferredAllocation": constant}
    handlers["GetDevicePluginOptions"] = grpc.unary_unary_rpc_method_handler(lambda *_: b"")
    handlers["ListAndWatch"] = grpc.unary_stream_rpc_method_handler(watch)
    server = _serve(folder / "floor.sock", "v1beta1.DevicePlugin", handlers)
    hello = M["Register"](version="v1beta1", endpoint="floor.sock", resource_name="example.com/x")
    register = _dial(folder / "kubelet.sock").unary_unary("/v1beta1.Registration/Register")
    register(hello.SerializeToString())
    server.wait_for_termination()


if __name__ == "__main__":
    floor(Path(sys.argv[1]))
