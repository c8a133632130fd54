"""A small HTTP server that its clients can neither exhaust nor keep from answering a probe.

Anybody who reaches the port can open connections and leave them open. So a client gets no thread, and one loop serves
them all without ever waiting for one. There is a fixed number of them, and a new one pushes an old one out, since
making it wait would starve the kubelet's probe. What takes time to answer is done on a thread of its
route, so that a slow route delays no other.
"""

import collections
import contextlib
import logging
import os
import queue
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from deviceplugin.errors import describe

log = logging.getLogger(__name__)

MAX_CLIENTS = 32
METRICS_TYPE = "text/plain; version=0.0.4"
_MAX_REQUEST_BYTES = 64 << 10
_CLIENT_SECONDS = 30  # from the connection to the last byte of the reply
_ACCEPT_PAUSE_SECONDS = 0.1
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"(\S+) +([^\s?]+)\S* +HTTP/1\.\d\r?\n")


class Reply(NamedTuple):
    code: int
    body: bytes
    content_type: str = "text/plain"

    @classmethod
    def text(cls, code: int, message: str) -> "Reply":
        return cls(code, f"{message}\n".encode(errors="replace"))

    def encode(self, *, with_body: bool) -> bytes:
        head = (
            f"HTTP/1.0 {self.code} {HTTPStatus(self.code).phrase}\r\n"
            f"Content-Type: {self.content_type}; charset=utf-8\r\n"
            f"Content-Length: {len(self.body)}\r\n\r\n"
        )
        return head.encode() + (self.body if with_body else b"")


Routes = Mapping[str, Callable[[], Reply]]  # by path


@dataclass
class _SlowRoute:
    work: queue.SimpleQueue[Future[Reply]] = field(default_factory=queue.SimpleQueue)
    queued: Future[Reply] | None = None

    def answer_later(self) -> Future[Reply]:
        """All who ask before the work begins share it, so the queue stays short and no answer is older than asked."""
        if self.queued is None or self.queued.running() or self.queued.done():
            self.queued = Future()
            self.work.put(self.queued)
        return self.queued


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    host: str
    deadline: float
    received: bytes = b""
    wants_body: bool = True
    awaited: Future[Reply] | None = None
    unsent: bytes = b""


class Server:
    """Answers GET and HEAD on a listening socket, for at most MAX_CLIENTS clients at a time."""

    def __init__(self, listener: socket.socket, probes: Routes) -> None:
        """`probes` are called in the server's loop, so they must return at once."""
        self._listener, self._probes = listener, probes
        self._new_listeners: collections.deque[socket.socket] = collections.deque()
        self._routes: dict[str, _SlowRoute] = {}
        self._clients: list[_Client] = []  # oldest first
        self._finished = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._selector = selectors.PollSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(self._finished, selectors.EVENT_READ)

    def start(self) -> None:
        threading.Thread(target=self._run, name="http", daemon=True).start()

    def add_routes(self, routes: Routes) -> None:
        """These may take their time, and may be added while the server runs."""
        for path, answer in routes.items():
            route = _SlowRoute()
            threading.Thread(target=self._work_on, args=(route, answer), name="metrics", daemon=True).start()
            self._routes = {**self._routes, path: route}

    def replace_listener(self, listener: socket.socket) -> None:
        self._new_listeners.append(listener)
        os.eventfd_write(self._finished, 1)

    def _work_on(self, route: _SlowRoute, answer: Callable[[], Reply]) -> None:
        while True:
            reply = route.work.get()
            reply.set_running_or_notify_cancel()
            reply.set_result(_guarded(answer))
            os.eventfd_write(self._finished, 1)

    def _run(self) -> None:
        while True:
            timeout = self._clients[0].deadline - time.monotonic() if self._clients else None
            ready = [key for key, _ in self._selector.select(timeout)]
            for key in ready:
                if key.data:
                    self._serve(key.data)
            if any(key.fd == self._finished for key in ready):
                self._collect()
                self._switch_listener()
            # One at a time and last, so that a client whose request has come is never the one to be pushed out.
            if any(key.fileobj is self._listener for key in ready):
                self._accept()
            while self._clients and self._clients[0].deadline <= time.monotonic():
                self._close(self._clients[0])

    def _switch_listener(self) -> None:
        while self._new_listeners:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = self._new_listeners.popleft()
            self._listener.setblocking(False)
            self._selector.register(self._listener, selectors.EVENT_READ)

    def _accept(self) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            self._push_one_out()
        try:
            connection, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # the process is out of descriptors or memory
            if self._clients:
                self._push_one_out()
            else:
                time.sleep(_ACCEPT_PAUSE_SECONDS)
            return
        connection.setblocking(False)
        host = "" if connection.family == socket.AF_UNIX else address[0]
        client = _Client(connection, host, time.monotonic() + _CLIENT_SECONDS)
        self._clients.append(client)
        self._selector.register(connection, selectors.EVENT_READ, client)

    def _push_one_out(self) -> None:
        """The oldest client of the host that has the most, so that a flood displaces only itself."""
        counts = collections.Counter(client.host for client in self._clients)
        self._close(max(self._clients, key=lambda client: counts[client.host]))

    def _serve(self, client: _Client) -> None:
        try:
            if client.unsent:
                self._send(client)
            else:
                self._receive(client)
        except BlockingIOError:
            return
        except OSError:  # a client that hangs up is not our fault
            self._close(client)

    def _receive(self, client: _Client) -> None:
        data = client.connection.recv(_MAX_REQUEST_BYTES)
        client.received += data
        if not data:
            self._close(client)
        elif len(client.received) > _MAX_REQUEST_BYTES:
            self._reply(client, Reply.text(431, "the request is too long"))
        elif _END_OF_HEADERS.search(client.received):
            self._handle(client)

    def _handle(self, client: _Client) -> None:
        request = _REQUEST_LINE.match(client.received)
        if request is None:
            self._reply(client, Reply.text(400, "this is no HTTP/1 request"))
            return
        method, path = request[1], request[2].decode("latin-1")
        client.wants_body = method != b"HEAD"
        if method not in (b"GET", b"HEAD"):
            self._reply(client, Reply.text(501, "use GET or HEAD"))
        elif path in self._routes:
            self._selector.unregister(client.connection)
            client.awaited = self._routes[path].answer_later()
        elif path in self._probes:
            self._reply(client, _guarded(self._probes[path]))
        else:
            *others, last = *self._probes, *self._routes
            self._reply(client, Reply.text(404, f"try {', '.join(others)} or {last}" if others else f"try {last}"))

    def _collect(self) -> None:
        os.eventfd_read(self._finished)
        for client in self._clients:
            if client.awaited and client.awaited.done():
                self._selector.register(client.connection, selectors.EVENT_WRITE, client)
                client.unsent = client.awaited.result().encode(with_body=client.wants_body)
                client.awaited = None

    def _reply(self, client: _Client, reply: Reply) -> None:
        client.unsent = reply.encode(with_body=client.wants_body)
        self._selector.modify(client.connection, selectors.EVENT_WRITE, client)
        self._send(client)

    def _send(self, client: _Client) -> None:
        client.unsent = client.unsent[client.connection.send(client.unsent) :]
        if not client.unsent:
            self._close(client)

    def _close(self, client: _Client) -> None:
        self._clients.remove(client)
        with contextlib.suppress(KeyError):  # it is not watched while it awaits its answer
            self._selector.unregister(client.connection)
        client.connection.close()


def _guarded(answer: Callable[[], Reply]) -> Reply:
    try:
        return answer()
    except Exception as error:  # a request must not be able to end the process
        log.debug("cannot answer a request", exc_info=True)
        return Reply.text(500, describe(error))
