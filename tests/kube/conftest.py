"""An API server on loopback that gives scripted answers."""

import contextlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest

from deviceplugin.kube.client import Client
from deviceplugin.simulation.fabric.certificate import server_context


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, secure = self.server, isinstance(self.connection, ssl.SSLSocket)
        asked = SimpleNamespace(
            path=self.path,
            query=dict(parse_qsl(urlsplit(self.path).query)),
            token=self.headers.get("Authorization", "").removeprefix("Bearer "),
            impersonates=self.headers.get("Impersonate-User"),
            groups=self.headers.get_all("Impersonate-Group"),
            certificate=self.connection.getpeercert(binary_form=True) if secure else None,
            port=self.client_address[1],
        )
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.asked.append(asked)
        code, body, headers = server.script.pop(0) if server.script else (200, {}, {})
        data = json.dumps(body).encode() + b"\n"
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, kubeconfig):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kubeconfig, self.asked, self.script = kubeconfig, [], []
        self.cluster = {"server": f"http://127.0.0.1:{self.server_port}"}

    def secure(self, trusted_clients):
        context = server_context(self.kubeconfig.with_name("server.pem"))
        context.verify_mode = ssl.CERT_OPTIONAL
        for certificate in trusted_clients:
            context.load_verify_locations(certificate)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.cluster = {"server": f"https://127.0.0.1:{self.server_port}", "certificate-authority": "server.pem"}

    def answer(self, code, body=None, retry_after=None):
        self.script.append((code, body or {}, {} if retry_after is None else {"Retry-After": retry_after}))

    def config(self, user=None, **cluster):
        return {
            "clusters": [{"name": "it", "cluster": self.cluster | cluster}],
            "users": [{"name": "it", "user": user or {"token": "fixed"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }

    def client(self, user=None, **cluster):
        self.kubeconfig.write_text(json.dumps(self.config(user, **cluster)))
        return Client(str(self.kubeconfig))


@pytest.fixture
def make_server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as stack:

        def make(trusted_clients=None):
            server = stack.enter_context(Server(tmp_path / "kubeconfig"))
            if trusted_clients is not None:
                server.secure(trusted_clients)
            threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield make


@pytest.fixture
def server(make_server):
    return make_server()
