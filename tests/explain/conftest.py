"""An API server that answers from objects recorded on a real cluster.

recorded.json is one moment of Kubernetes 1.34.3 and containerd 1.7, with hand-made slices and scripted drivers, less
the fields that nothing reads. Each pod is named after its fate.
"""

import json
import re
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

import msgspec
import pytest

from deviceplugin.explain.checks import explain_target
from deviceplugin.kube.client import ApiError, Client

RECORDING = Path(__file__).with_name("recorded.json")


class Cluster:
    def __init__(self):
        self.objects = msgspec.json.decode(RECORDING.read_bytes())
        self.now = datetime.fromisoformat(self.objects.pop("time"))
        self.objects |= {"gpunodes": [], "jobs": [], "deployments": []}
        self.forbidden, self.unserved, self.paths = set(), set(), []

    def get(self, resource, name):
        return next((one for one in self.objects[resource] if one["metadata"]["name"] == name), None)

    def remove(self, resource, name):
        self.objects[resource].remove(self.get(resource, name))

    def events(self, pod):
        return [event for event in self.objects["events"] if event["involvedObject"]["name"] == pod]

    def request(self, claim):
        return self.get("resourceclaims", claim)["spec"]["devices"]["requests"][0]["exactly"]

    def answer(self, url):
        path, query = urlsplit(url).path, parse_qs(urlsplit(url).query)
        self.paths.append(path)
        parts = re.sub("^/(api|apis/[^/]+)/[^/]+/", "", path).split("/")
        namespace, parts = (parts[1], parts[2:]) if parts[0] == "namespaces" else ("default", parts)
        resource, name = parts[0], unquote("".join(parts[1:]))
        if resource in self.forbidden:
            return 403, {"message": f'{resource} is forbidden: User "someone" cannot read it'}
        if resource in self.unserved:
            return 404, {"message": "the server could not find the requested resource"}
        if name:
            found = namespace == "default" and self.get(resource, name)
            status = {"message": f'{resource} "{name}" not found', "details": {"name": name, "kind": resource}}
            return (200, found) if found else (404, status)
        items = self.objects[resource]
        if resource == "events":
            items = self.events(query["fieldSelector"][0].rpartition("involvedObject.name=")[2])
        if resource == "pods" and "labelSelector" in query:
            wanted = {tuple(one.split("=")) for one in query["labelSelector"][0].split(",")}
            items = [pod for pod in items if wanted <= pod["metadata"].get("labels", {}).items()]
        if resource == "pods" and "fieldSelector" in query:
            items = [pod for pod in items if f"status.phase!={pod['status']['phase']}" not in query["fieldSelector"][0]]
        return 200, {"metadata": {}, "items": items if namespace == "default" else []}


class Handler(BaseHTTPRequestHandler):
    """Any method but GET gets 501."""

    def do_GET(self):
        code, body = self.server.cluster.answer(self.path)
        self.send_response(code)
        self.end_headers()
        self.wfile.write(msgspec.json.encode(body))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def write_kubeconfig(server, tmp_path_factory):
    # With nothing to verify, the client spends no time on loading certificates.
    address = {"server": f"http://127.0.0.1:{server.server_port}", "insecure-skip-tls-verify": True}

    def write(**context):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", **context}}],
            "users": [{"name": "test", "user": {}}],
            "clusters": [{"name": "test", "cluster": address}],
        }
        path = tmp_path_factory.mktemp("explain") / "kubeconfig"
        path.write_text(json.dumps(config))
        return str(path)

    return write


class DirectClient(Client):
    """The same answers without a socket, for speed."""

    def __init__(self, cluster):
        self._cluster = cluster

    def _send(self, method, path, _seconds, params=None, **_):
        assert method == "GET"
        code, body = self._cluster.answer(f"/{path}?{urlencode(params or {})}")
        if code != 200:
            raise ApiError(body["message"], code=code, name=body.get("details", {}).get("name", ""))
        return msgspec.json.encode(body)


@pytest.fixture
def cluster(server):
    server.cluster = Cluster()
    return server.cluster


class Result:
    """An explanation, with its boundaries by name."""

    def __init__(self, explanation):
        self.first_broken, self.devices, self.unread = explanation.first_broken, explanation.devices, explanation.unread
        self.pod, self.warnings = explanation.pod, explanation.warnings
        self.boundaries = {boundary.name: boundary for boundary in explanation.boundaries}
        self.states = {boundary.name: boundary.state for boundary in explanation.boundaries}

    def assert_broken(self, name, *evidence):
        assert self.first_broken == name, self.boundaries
        self.assert_state(name, "broken", *evidence)
        assert self.boundaries[name].next

    def assert_step(self, outlook, step):
        found = self.boundaries[self.first_broken]
        assert (found.outlook, step in found.next) == (outlook, True), found

    def assert_state(self, name, state, *evidence):
        boundary = self.boundaries[name]
        assert boundary.state == state, boundary
        assert [text for text in evidence if text not in boundary.evidence] == [], boundary


@pytest.fixture
def explain(cluster):
    return lambda name, kind="pod": Result(explain_target(DirectClient(cluster), "default", kind, name, cluster.now))
