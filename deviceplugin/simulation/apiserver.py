"""As much of an API server as gpuplug uses, on loopback."""

import json
import re
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from deviceplugin.simulation.objects import Json, Objects, Reply, matches

_GROUPED = re.compile(
    r"/api(?:s/[^/]+)?/v1/(?:namespaces/([^/]+)/)?(resourceclaims|resourceslices|leases|configmaps)(?:/([^/]+))?.*"
)


class SimulatedApi:
    """Serves one node, its pods and a few other kinds. Tests read and change its attributes directly."""

    def __init__(self, kubeconfig: Path, allocatable: Callable[[], Json], evict: Callable[[str, bool], int]) -> None:
        self.kubeconfig = kubeconfig
        self.allocatable = allocatable
        self.evict = evict
        self.available = True
        self.requests: list[tuple[str, str]] = []
        self.events: list[Json] = []
        self.denied: set[tuple[str, str]] = set()  # verb and resource, for access reviews
        self.node: Json = {"name": "node", "uid": "node", "labels": {}, "annotations": {}}
        self.node_changes: list[Json] = []
        self.node_patches: list[Json] = []
        self.pods: dict[str, Json] = {}
        self.changes: list[Json] = []
        self.objects = {kind: Objects() for kind in ("resourceclaims", "resourceslices", "leases", "configmaps")}
        self.changed = threading.Condition()
        self._server: ThreadingHTTPServer | None = None

    def start(self) -> None:
        if self._server:
            return
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"api": self}))
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        config = {
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{self._server.server_port}"}}],
            "users": [{"name": "it", "user": {"token": "simulated"}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def stop(self) -> None:
        with self.changed:
            self.available = False
            self.changed.notify_all()
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def patch_node(self, metadata: Json) -> None:
        with self.changed:
            merged = {field: self.node[field] | metadata.get(field, {}) for field in ("labels", "annotations")}
            kept = {field: {k: v for k, v in pairs.items() if v is not None} for field, pairs in merged.items()}
            self.node = self.node | kept | {"resourceVersion": str(len(self.node_changes) + 1)}
            self.node_changes.append({"type": "MODIFIED", "object": {"metadata": self.node}})
            self.changed.notify_all()

    def record(self, change: str, pod: Json) -> None:
        with self.changed:
            pod["metadata"]["resourceVersion"] = str(len(self.changes) + 1)
            self.changes.append({"type": change, "object": pod})
            self.pods[pod["metadata"]["uid"]] = pod
            if change == "DELETED":
                del self.pods[pod["metadata"]["uid"]]
            self.changed.notify_all()


class _Handler(BaseHTTPRequestHandler):
    api: SimulatedApi

    def log_message(self, format: str, *args: Any) -> None:
        self.api.requests.append((self.command, self.path))

    def do_GET(self) -> None:
        api = self.api
        if not api.available:
            self._reply(503, {"message": "unavailable"})
        elif _GROUPED.match(self.path):
            self._grouped({})
        elif self.path == "/api/v1/nodes/node":
            self._reply(200, {"metadata": api.node, "status": {"allocatable": api.allocatable()}})
        elif "watch=1" in self.path:
            version = int(self.path.partition("resourceVersion=")[2].partition("&")[0])
            self._watch(api.node_changes if self.path.startswith("/api/v1/nodes") else api.changes, version)
        elif self.path.startswith("/api/v1/nodes?"):
            with api.changed:
                nodes = {"metadata": {"resourceVersion": str(len(api.node_changes))}, "items": [{"metadata": api.node}]}
            self._reply(200, nodes)
        elif self.path.startswith("/api/v1/pods"):
            with api.changed:
                listing = {"metadata": {"resourceVersion": str(len(api.changes))}, "items": list(api.pods.values())}
            self._reply(200, listing)
        else:
            self._reply(404, {"message": f"{self.path} not found"})

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if not self.api.available:
            self._reply(503, {"message": "unavailable"})
        elif _GROUPED.match(self.path):
            self._grouped(body)
        elif urlsplit(self.path).path.endswith("/eviction"):
            options = body["deleteOptions"]
            code = self.api.evict(options["preconditions"]["uid"], "dryRun" in options)
            self._reply(code, {"message": "a disruption budget forbids it" if code == 429 else ""})
        elif self.path == "/api/v1/nodes/node":
            self.api.node_patches.append(body)
            self.api.patch_node(body.get("metadata", {}))
            self._reply(200, {})
        elif self.path.endswith("/selfsubjectaccessreviews"):
            asked = body["spec"]["resourceAttributes"]
            self._reply(201, {"status": {"allowed": (asked["verb"], asked["resource"]) not in self.api.denied}})
        else:
            self.api.events.append(body)
            self._reply(201, body)

    do_PATCH = do_PUT = do_DELETE = do_POST

    def _grouped(self, body: Json) -> None:
        """Serves the kinds that `Objects` stores."""
        url = urlsplit(self.path)
        namespace, kind, name = _GROUPED.findall(url.path)[0]
        objects, query = self.api.objects[kind], dict(parse_qsl(url.query))
        selector = query.get("fieldSelector") or query.get("labelSelector", "")
        if "watch" in query:
            self._watch(objects.changes, int(query["resourceVersion"]), selector)
            return
        with self.api.changed:
            if self.command == "GET":
                reply: Reply = objects.get(namespace, name) if name else (200, objects.listing(selector))
            elif self.command == "PATCH":
                reply = objects.patch(namespace, name, body)
            elif self.command == "DELETE":
                reply = objects.delete(namespace, name)
            else:
                reply = objects.put(body, create=self.command == "POST", dry="dryRun" in query)
            self.api.changed.notify_all()
        self._reply(*reply)

    def _reply(self, code: int, body: Json) -> None:
        self.send_response(code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def _watch(self, changes: list[Json], version: int, selector: str = "") -> None:
        self.send_response(200)
        self.end_headers()
        with self.api.changed:
            while self.api.available:
                try:
                    unsent = (change for change in changes[version:] if matches(change["object"], selector))
                    self.wfile.writelines(json.dumps(change).encode() + b"\n" for change in unsent)
                except OSError:
                    return
                version = len(changes)
                self.api.changed.wait()
