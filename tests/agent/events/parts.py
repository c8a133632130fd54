"""A journal's writer, and a receiver on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from deviceplugin.agent.events.signing import Signer
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.model.ledger import Event


def writer(paths, cap=1 << 20, *, delivering=False):
    return JournalWriter(paths, Signer(paths.node_key, "node", "boot"), cap, delivering=delivering)


def made(*numbers, kind="AllocationBound", message="job is bound"):
    return [
        Event(version=1, sequence=number, time=1798184202.25, type=kind, message=message, allocation="job")
        for number in numbers
    ]


class Receiver:
    """Keeps its port, and what it has taken, when it is stopped and started."""

    def __init__(self, tls=None):
        self.taken, self.refused, self.paths = [], [], set()
        self.status, self.token, self.port = 204, None, 0
        self._tls = tls

    @property
    def numbers(self):
        return [event["sequence"] for event in self.taken]

    @contextlib.contextmanager
    def running(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.status if self.headers["Authorization"] == receiver.token else 401
                (receiver.taken if status in (204, None) else receiver.refused).append(event)
                receiver.paths.add(self.path)
                if status:  # None: the acknowledgement is lost
                    self.send_response(status)
                    self.send_header("Location", "/elsewhere")
                    self.end_headers()

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", self.port), Handler) as server:
            self.port = server.server_port
            if self._tls:
                server.socket = self._tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
