"""Keeps one resource served on a socket, and registered with the kubelet.

Binding, registering and being watched are one attempt. When any part ends, all end and the next attempt
starts afresh, so a kubelet restart, a late kubelet, a deleted socket and a dropped stream are one case.

In a rolling update two plugins, each the other's *peer*, serve the resource, and the kubelet calls the one that
registered last. Before 1.37, the end of either's stream makes it drop that one too, and it fails every pod that it
admits until the next registration. But it drops only a client that is in its table of clients, and a registration that
fails removes the resource from that table while the calls and the streams go on. So:

1. A plugin that has registered beside a peer follows that with a registration that fails.
2. When a peer has ended, the other registers again, without closing anything. That puts it back into the table, so
   that the kubelet notices its end in turn.

From 1.37 the kubelet tells plugins apart by their sockets, and both steps are harmless.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import grpc

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.backoff import Backoff
from deviceplugin.host.files import FileIdentity, identity
from deviceplugin.host.logs import ChangeLog
from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.kubelet.channel import Meter, dial
from deviceplugin.plugin.policy.offer import Resource
from deviceplugin.plugin.service import OPTIONS, Service
from deviceplugin.plugin.sockets import Peers, Sockets, has_one_ended

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 2
_FIRST_RETRY_SECONDS = 0.02
_LAST_RETRY_SECONDS = 5
_REGISTER_SECONDS = 15  # the kubelet dials back for up to 10
_STEADY_SECONDS = 1  # an attempt that lasts this long resets the back-off
_SETTLE_SECONDS = 0.5
_MAX_STREAMS = 4  # each registration of an attempt adds a stream, which keeps one of the server's threads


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
        self._sockets = Sockets(Path(resource.settings.plugin_dir).absolute(), instance, resource.name)
        self._path = self._sockets.new_path()
        self._registered = False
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
        return self._registered and service is not None and service.streams > 0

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
        folder = self._sockets.folder
        if not os.access(folder, os.W_OK):
            raise GpuplugError(f"cannot make a socket in {folder}", "run as root, with that folder mounted")
        self._path.unlink(missing_ok=True)
        with self._lock:
            service = self._service = Service(self.resource, self._on_stream_change, self.listed.set)
        try:
            with self._sockets.serving(service.handler(self._meter)) as self._path:
                if reason := self._serve(service, kubelet):
                    log.info("%s; registering %s again", reason, self.resource.name)
        finally:
            self._registered = False

    def _serve(self, service: Service, kubelet: FileIdentity | None) -> str | None:
        """Returns why the attempt is over; None when asked to stop."""
        peers = self._register()
        is_newest = any(peers.values())
        watched_by = time.monotonic() + _REGISTER_SECONDS
        while not self._stopping:
            if identity(self._kubelet) != kubelet:
                return "the kubelet restarted"
            if not self._path.exists():
                return "our socket was deleted"
            if self._kubelet and (service.lost_stream or (not service.streams and time.monotonic() > watched_by)):
                return "the kubelet is not watching"
            before, peers = peers, self._peers(peers)
            if has_one_ended(before, peers):
                if service.streams >= _MAX_STREAMS:
                    return "other plugins keep coming and going"
                log.info("the other plugin for %s has ended; registering again", self.resource.name)
                if is_newest:  # The kubelet calls us already, and has to see the other's stream end first.
                    self._pause(_SETTLE_SECONDS, kubelet)
                peers = self._register()
                is_newest = any(peers.values())
            else:
                is_newest = is_newest and peers == before
                self._wait(_RESYNC_SECONDS)
        return None

    def _peers(self, before: Peers) -> Peers:
        try:
            return self._sockets.peers() if self._kubelet else {}
        except OSError:  # A shortage of descriptors is no reason to give up a registration.
            return before

    def _register(self) -> Peers:
        """Gives our socket a new name, and tells the kubelet. Returns the peers that we registered beside."""
        self._sockets.clear_dead()
        self._path = self._path.replace(self._sockets.new_path())
        if self._kubelet:
            if (refusal := self._call_register(self._path)) is not None:
                raise GpuplugError(f"{self._kubelet} answers: {refusal}")
            if self._meter:
                self._meter.registered(self.resource.name)
        self._problems.log([])
        log.info("%s is %s on %s", self.resource.name, "registered" if self._kubelet else "served", self._path)
        peers = self._peers({})
        if any(peers.values()):
            log.info("another plugin serves %s too; the kubelet now calls this one", self.resource.name)
            with self._sockets.serving() as without_service:
                self._call_register(without_service)  # It fails, which is its purpose: see the top of this file.
        self._registered = True
        self._on_change()
        return peers

    def _call_register(self, path: Path) -> str | None:
        """Returns the kubelet's refusal."""
        request = api.RegisterRequest(
            version="v1beta1", endpoint=path.name, resource_name=self.resource.name, options=OPTIONS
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
            return None if call.code() == grpc.StatusCode.OK else str(call.details())
