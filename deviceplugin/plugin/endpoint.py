"""Keeps one resource served on a socket, and registered with the kubelet.

Binding, registering and being watched are one attempt. When any part ends, all end and the next attempt
starts afresh, so a kubelet restart, a late kubelet, a deleted socket and a dropped stream are one case.
"""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host.backoff import Backoff
from deviceplugin.host.files import FileIdentity, identity
from deviceplugin.host.logs import ChangeLog
from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.kubelet.channel import MAX_SOCKET_PATH, Meter, address, dial, listener_pid
from deviceplugin.plugin.policy.offer import Resource
from deviceplugin.plugin.service import OPTIONS, Service

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 2
_FIRST_RETRY_SECONDS = 0.02
_LAST_RETRY_SECONDS = 5
_REGISTER_SECONDS = 15  # the kubelet dials back for up to 10
_STEADY_SECONDS = 1  # an attempt that lasts this long resets the back-off
_SPARE_DIGITS = 4  # room in a socket's path for its number to grow
_NUMBERS = itertools.count(1)  # for resources whose shortened names are alike, and for attempts


class Endpoint:
    """The socket of one resource, and the thread that registers it again whenever that is needed."""

    def __init__(
        self,
        resource: Resource,
        instance: str,
        meter: Meter | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.listed = threading.Event()  # set when a kubelet first has our devices
        self._meter = meter
        self._on_change = on_change
        self.resource = resource
        self._kubelet = resource.settings.kubelet_socket
        self._folder = Path(resource.settings.plugin_dir).absolute()
        self._instance = instance
        short_name = resource.name.rpartition("/")[2][:32]
        self._path = self._folder / f"gpuplug-{instance}-{short_name}-{next(_NUMBERS)}.sock"
        if len(bytes(self._path)) + _SPARE_DIGITS > MAX_SOCKET_PATH:
            raise BadInputError(f"{self._folder} is too long for a Unix socket", "set a shorter --kubelet-socket")
        self._service: Service | None = None
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self._stopping = False
        self._problems = ChangeLog(log)
        self._thread = threading.Thread(target=self._run, name=resource.name, daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        service = self._service
        return service is not None and service.streams > 0

    def update(self, resource: Resource) -> None:
        """Once this returns, no new call is answered from an earlier offer."""
        with self._lock:
            self.resource = resource
            if self._service:
                self._service.update(resource)

    def wake(self) -> None:
        self._woken.set()

    def _on_stream_change(self) -> None:
        self.wake()
        self._on_change()

    def stop(self) -> None:
        self._stopping = True
        self.wake()
        self._thread.join(2)
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _run(self) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
        while not self._stopping:
            kubelet, started = identity(self._kubelet), time.monotonic()
            if self._kubelet and kubelet is None:
                self._problems.log([f"waiting for the kubelet: {self._kubelet} does not exist (--kubelet-socket)"])
                self._pause(_LAST_RETRY_SECONDS, kubelet)
                continue
            try:
                self._attempt(kubelet)
            except (GpuplugError, OSError) as error:
                self._problems.log([f"{self.resource.name} is not registered, retrying: {describe(error)}"])
            if time.monotonic() - started > _STEADY_SECONDS:
                backoff.reset()
            self._pause(backoff.next_delay(), kubelet)
            if identity(self._kubelet) != kubelet:
                backoff.reset()

    def _pause(self, seconds: float, kubelet: FileIdentity | None) -> None:
        """Waits for so long, or until there is a new kubelet."""
        end = time.monotonic() + seconds
        while not self._stopping and identity(self._kubelet) == kubelet and (left := end - time.monotonic()) > 0:
            self._wait(min(left, _RESYNC_SECONDS))

    def _wait(self, seconds: float) -> None:
        self._woken.wait(seconds)
        self._woken.clear()

    def _attempt(self, kubelet: FileIdentity | None) -> None:
        if not os.access(self._folder, os.W_OK):
            raise GpuplugError(f"cannot make a socket in {self._folder}", "run as root, with that folder mounted")
        self._clear_dead_sockets()
        # gRPC unlinks the path that it bound, at a moment that we cannot choose. Under the real name, that could hit
        # the next attempt's socket, or one that a starting kubelet is about to delete. So it binds a temporary name.
        bound = self._folder / f"gpuplug-{self._instance}-{next(_NUMBERS)}.tmp"
        with self._lock:
            service = self._service = Service(self.resource, self._on_stream_change, self.listed.set)
        workers = ThreadPoolExecutor(8)
        server = grpc.server(workers, [service.handler(self._meter)])
        try:
            try:
                server.add_insecure_port(address(str(bound)))
            except RuntimeError as error:
                raise GpuplugError(f"cannot make a socket in {self._folder}") from error
            server.start()
            bound.replace(self._path)
            if self._kubelet:
                self._register()
            self._problems.log([])
            log.info("%s is %s on %s", self.resource.name, "registered" if self._kubelet else "served", self._path)
            if reason := self._serve(service, kubelet):
                log.info("%s; registering %s again", reason, self.resource.name)
        finally:
            server.stop(0).wait(1)
            workers.shutdown(wait=False)
            bound.unlink(missing_ok=True)

    def _register(self) -> None:
        request = api.RegisterRequest(
            version="v1beta1", endpoint=self._path.name, resource_name=self.resource.name, options=OPTIONS
        )
        with dial(self._kubelet) as channel:
            register: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            register = channel.unary_unary("/v1beta1.Registration/Register")
            kubelet = identity(self._kubelet)
            call = register.future(request.SerializeToString(), timeout=_REGISTER_SECONDS)
            call.add_done_callback(lambda _: self.wake())
            while not call.done():
                if self._stopping or identity(self._kubelet) != kubelet:
                    raise GpuplugError("interrupted")
                self._wait(_RESYNC_SECONDS)
            if call.code() != grpc.StatusCode.OK:
                raise GpuplugError(f"{self._kubelet} answers: {call.details()}")
        if self._meter:
            self._meter.registered(self.resource.name)

    def _serve(self, service: Service, kubelet: FileIdentity | None) -> str | None:
        """Returns why the attempt is over; None when asked to stop."""
        watched_by = time.monotonic() + _REGISTER_SECONDS
        while not self._stopping:
            if identity(self._kubelet) != kubelet:
                return "the kubelet restarted"
            if not self._path.exists():
                return "our socket was deleted"
            if self._kubelet and not service.streams and (service.was_watched or time.monotonic() > watched_by):
                return "the kubelet is not watching"
            self._wait(_RESYNC_SECONDS)
        return None

    def _clear_dead_sockets(self) -> None:
        for path in self._folder.glob("gpuplug-*"):
            is_ours = path.name.startswith(f"gpuplug-{self._instance}-")
            with contextlib.suppress(OSError):
                if not is_ours and path.is_socket() and listener_pid(str(path)) is None:
                    path.unlink()
