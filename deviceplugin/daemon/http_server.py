"""A small HTTP server that its clients can neither exhaust nor keep from answering a probe.

Anybody who reaches the port can open connections and leave them open. So a client gets no thread, and one loop serves
them all without ever waiting for one. There is a fixed number of them, and a new one pushes an old one out, since
making it wait would starve the kubelet's probe. What takes time to answer is done on a second thread.
"""

import collections
import contextlib
import os
import queue
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

MAX_CLIENTS = 32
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

    def __init__(self, listener: socket.socket, answer: Callable[[str], Reply], slow_paths: Collection[str]) -> None:
        """`answer` takes a path and must not raise. Except for `slow_paths`, it must return at once."""
        self._listener, self._answer, self._slow_paths = listener, answer, slow_paths
        self._clients: list[_Client] = []  # oldest first
        self._work: queue.SimpleQueue[tuple[str, Future[Reply]]] = queue.SimpleQueue()
        self._queued: dict[str, Future[Reply]] = {}
        self._finished = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._selector = selectors.PollSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(self._finished, selectors.EVENT_READ)

    def start(self) -> None:
        threading.Thread(target=self._run, name="http", daemon=True).start()
        threading.Thread(target=self._answer_slow_paths, name="metrics", daemon=True).start()

    def _answer_slow_paths(self) -> None:
        while True:
            path, reply = self._work.get()
            reply.set_running_or_notify_cancel()
            reply.set_result(self._answer(path))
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
            # One at a time and last, so that a client whose request has come is never the one to be pushed out.
            if any(key.fileobj is self._listener for key in ready):
                self._accept()
            while self._clients and self._clients[0].deadline <= time.monotonic():
                self._close(self._clients[0])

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
        client = _Client(connection, address[0], time.monotonic() + _CLIENT_SECONDS)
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
        elif path in self._slow_paths:
            self._selector.unregister(client.connection)
            client.awaited = self._answer_later(path)
        else:
            self._reply(client, self._answer(path))

    def _answer_later(self, path: str) -> Future[Reply]:
        """All who ask before the work begins share it, so the queue stays short and no answer is older than asked."""
        queued = self._queued.get(path)
        if queued is None or queued.running() or queued.done():
            queued = self._queued[path] = Future()
            self._work.put((path, queued))
        return queued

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
