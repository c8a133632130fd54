"""The two sockets that the kubelet dials: one registers the driver, and the other serves claims."""

import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from deviceplugin.dra.health_stream import HEALTH_SERVICES, HealthStream
from deviceplugin.dra.preparer import Preparer
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host.files import FileIdentity, identity, make_folder
from deviceplugin.kubelet.api import dra_pb2, registration_pb2
from deviceplugin.kubelet.channel import MAX_SOCKET_PATH, Handler, Meter, address, listener_pid, timed
from deviceplugin.model.claims import CLAIM_KIND, DRIVER, cdi_name
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_WORKERS = 32  # a Prepare that waits for another claim must leave room for that one's Unprepare
_GRACE_SECONDS = 5

_Methods = dict[str, "grpc.RpcMethodHandler[bytes, bytes]"]


def registration_socket(settings: Settings) -> Path:
    return Path(settings.registrar_dir, f"{DRIVER}-reg.sock")


class Sockets:
    """Serves the kubelet's gRPC calls on worker threads, and hands each claim to the preparer."""

    def __init__(self, settings: Settings, preparer: Preparer, on_change: Callable[[], None]) -> None:
        self.meter: Meter | None = None
        self.problem: str | None = "the kubelet has not registered the driver yet"
        self.service = Path(settings.kubelet_plugins_dir, DRIVER, "dra.sock")
        self.registration = registration_socket(settings)
        self.health = HealthStream()
        self._preparer, self._on_change = preparer, on_change
        self._servers: list[grpc.Server] = []
        self._bound: list[FileIdentity | None] = []
        self._workers = ThreadPoolExecutor(_WORKERS)
        for path in (self.service, self.registration):
            if len(bytes(path)) > MAX_SOCKET_PATH:
                raise BadInputError(f"{path} is too long for a Unix socket", "give the kubelet a shorter folder")
        # NVIDIA's driver adds its pod's UID to the name during a rolling update.
        for path in self.service.parent.glob("dra*.sock"):
            if listener_pid(str(path)) is not None:
                raise GpuplugError(f"another driver for {DRIVER} listens on {path}", "stop it")

    def keep_open(self) -> None:
        """A kubelet that restarts finds the sockets by itself, so they are made again only if one is gone."""
        if self._bound == [identity(self.service), identity(self.registration)]:
            return
        self.close()
        self.problem = f"the kubelet has not found {self.registration}; check --kubelet-registrar-directory-path"
        calls: dict[str, Handler] = {"NodePrepareResources": self._prepare, "NodeUnprepareResources": self._unprepare}
        watch: _Methods = {"NodeWatchResources": grpc.unary_stream_rpc_method_handler(self.health.watch)}
        services = {"k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": self._unary(calls)}
        self._serve(self.service, services | dict.fromkeys(HEALTH_SERVICES, watch))
        calls = {"GetInfo": self._info, "NotifyRegistrationStatus": self._notified}
        self._serve(self.registration, {"pluginregistration.Registration": self._unary(calls)})
        self._bound = [identity(self.service), identity(self.registration)]

    def close(self) -> None:
        self.health.end_streams()
        while self._servers:  # gRPC removes the sockets, the watched one first
            self._servers.pop().stop(_GRACE_SECONDS).wait()

    def _unary(self, calls: dict[str, Handler]) -> _Methods:
        return {
            name: grpc.unary_unary_rpc_method_handler(timed(call, name, self.meter)) for name, call in calls.items()
        }

    def _serve(self, path: Path, services: dict[str, _Methods]) -> None:
        make_folder(path.parent)
        path.unlink(missing_ok=True)
        handlers = [grpc.method_handlers_generic_handler(name, methods) for name, methods in services.items()]
        server = grpc.server(self._workers, handlers)
        try:
            server.add_insecure_port(address(str(path)))
        except RuntimeError as error:
            raise GpuplugError(f"cannot make the socket {path}", "run as root, with that folder mounted") from error
        os.chmod(path, 0o600)
        server.start()
        self._servers.append(server)

    def _info(self, _request: bytes, _context: grpc.ServicerContext) -> bytes:
        info = registration_pb2.PluginInfo(type="DRAPlugin", name=DRIVER, endpoint=str(self.service))
        info.supported_versions.extend(["v1.DRAPlugin", *HEALTH_SERVICES])
        return info.SerializeToString()

    def _notified(self, data: bytes, _context: grpc.ServicerContext) -> bytes:
        status = registration_pb2.RegistrationStatus.FromString(data)
        self.problem = None if status.plugin_registered else f"the kubelet refuses the driver: {status.error}"
        log.log(logging.WARNING if self.problem else logging.INFO, "%s", self.problem or f"{DRIVER} is registered")
        if self.meter and status.plugin_registered:
            self.meter.registered(DRIVER)
        self._on_change()
        return b""

    def _prepare(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        response = dra_pb2.NodePrepareResourcesResponse()
        asked_at = time.monotonic()
        for claim in dra_pb2.NodePrepareResourcesRequest.FromString(data).claims:
            result, name = response.claims[claim.uid], f"{claim.namespace}/{claim.name}"
            try:
                record = self._preparer.prepare(claim.uid, name, asked_at, context.is_active)
            except (GpuplugError, OSError) as error:
                result.error = _failure("prepare", claim, error)
                continue
            for device in record.devices:
                result.devices.add(
                    request_names=[device.main_request],
                    pool_name=device.pool,
                    device_name=device.name,
                    cdi_device_ids=[f"{CLAIM_KIND}={cdi_name(record.uid, device.name)}"],
                    share_id=device.share,
                )
        self._on_change()
        return response.SerializeToString()

    def _unprepare(self, data: bytes, _context: grpc.ServicerContext) -> bytes:
        response = dra_pb2.NodeUnprepareResourcesResponse()
        for claim in dra_pb2.NodeUnprepareResourcesRequest.FromString(data).claims:
            result = response.claims[claim.uid]
            try:
                self._preparer.unprepare(claim.uid)
            except (GpuplugError, OSError) as error:
                result.error = _failure("unprepare", claim, error)
        self._on_change()
        return response.SerializeToString()


def _failure(verb: str, claim: dra_pb2.Claim, error: Exception) -> str:
    why = describe(error).encode(errors="replace").decode()  # a process's name can be any bytes
    log.warning("cannot %s claim %s/%s: %s", verb, claim.namespace, claim.name, why)
    return why
