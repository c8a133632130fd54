"""The simulated fabric on a loopback port."""

import contextlib
import secrets
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import msgspec

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import write_if_changed
from deviceplugin.simulation.fabric.folder import Description, FabricFolder
from deviceplugin.simulation.fabric.service import Reply, Request, Service
from deviceplugin.simulation.fabric.switch import Options, Switch, System

_USERNAME = "gpuplug"


class SimulatedFabric(FabricFolder):
    """A Redfish service that attaches GPUs to `systems`, until it is closed. Takes `Options` as keywords."""

    def __init__(self, folder: Path, systems: Sequence[System], **options: Any) -> None:
        super().__init__(folder)
        chosen, password = Options(**options), secrets.token_hex(12)
        self.switch = Switch(self, systems, chosen)
        self.service = Service(self.switch, _USERNAME, password)
        try:
            self._server = _Server(chosen.port, self.service.answer)
        except OSError as error:
            raise GpuplugError(f"cannot listen on port {chosen.port}: {describe(error)}", "choose another") from error
        credentials, ca_file = self.folder / "credentials", self.folder / "tls.crt"
        write_if_changed(credentials / "username", _USERNAME.encode(), 0o600)
        write_if_changed(credentials / "password", password.encode(), 0o600)
        if chosen.tls:
            from deviceplugin.simulation.fabric.certificate import server_context

            self._server.tls = server_context(ca_file)
        threading.Thread(target=self._server.serve_forever, name="fabric", daemon=True).start()
        url = f"{'https' if chosen.tls else 'http'}://127.0.0.1:{self._server.server_port}"
        uuids = {block.id: block.uuid for block in self.switch.blocks.values()}
        self.publish(Description(1, url, str(credentials), str(ca_file) if chosen.tls else "", uuids))

    def close(self) -> None:
        self.switch.close()
        self._server.close()


class _Server(ThreadingHTTPServer):
    """Passes each HTTP request on a loopback port to the simulated Redfish service."""

    request_queue_size = 128

    def __init__(self, port: int, answer: Callable[[Request], Reply]) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self.tls: ssl.SSLContext | None = None
        self._connections: set[socket.socket] = set()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with (
            contextlib.suppress(OSError),  # the client hung up, or distrusts the certificate
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as connection,
        ):
            self._connections.add(connection)
            try:
                super().finish_request(connection, client_address)
            finally:
                self._connections.discard(connection)

    def close(self) -> None:
        for open_socket in (self.socket, *self._connections):
            with contextlib.suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def _serve(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        if not (length := headers.get("content-length", "0")).isdecimal() or len(length) > 6:
            self.send_error(400, "Content-Length must be a number below 1000000")
            return
        reply = self.server.answer(Request(self.command, self.path, headers, self.rfile.read(int(length))))
        body = b"" if reply.body is None else msgspec.json.encode(reply.body)
        self.send_response(reply.status)
        usual = {"Content-Type": "application/json", "OData-Version": "4.0", "Content-Length": str(len(body))}
        for name, value in (usual | reply.headers).items():
            self.send_header(name, value)
        if self.close_connection:  # or the client may send its next request into it
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PATCH = do_DELETE = _serve

    def log_message(self, *_: Any) -> None:
        """Keeps the requests out of the command's output."""
