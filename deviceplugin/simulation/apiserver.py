"""As much of an API server as the agent uses, on loopback."""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Hashable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from deviceplugin.model.claims import Json

Reply = tuple[int, Json | Iterator[Json]]  # the status, and the body or the events of a watch


class Store:
    """The objects of one kind, and their changes for watches. Use it under the server's lock."""

    def __init__(self) -> None:
        self.items: dict[Hashable, Json] = {}
        self.changes: list[Json] = []

    def record(self, change: str, key: Hashable, body: Json) -> None:
        body["metadata"]["resourceVersion"] = str(len(self.changes) + 1)
        self.changes.append({"type": change, "object": body})
        self.items[key] = body
        if change == "DELETED":
            del self.items[key]

    def listing(self) -> Json:
        return {"metadata": {"resourceVersion": str(len(self.changes))}, "items": list(self.items.values())}


class SimulatedApi:
    """Serves one node and its pods. `evict` answers an eviction, given its DeleteOptions."""

    def __init__(self, kubeconfig: Path, allocatable: Callable[[], Json], evict: Callable[[Json], Reply]) -> None:
        self.kubeconfig = kubeconfig
        self.allocatable, self.evict = allocatable, evict
        self.objects = {"nodes": Store(), "pods": Store()}
        self.changed = threading.Condition()  # also the lock for `objects`
        self._stopped = False
        self._server: ThreadingHTTPServer | None = None
        self.node: Json = {"name": "node", "uid": "node", "labels": {}, "annotations": {}}  # its metadata
        self.conditions: dict[str, Json] = {}  # the node's, by type
        self.record_node("ADDED")

    def start(self) -> None:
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
            self._stopped = True
            self.changed.notify_all()
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def record(self, kind: str, change: str, body: Json) -> None:
        with self.changed:
            self.objects[kind].record(change, body["metadata"]["uid"], body)
            self.changed.notify_all()

    def patch_node(self, metadata: Json) -> None:
        with self.changed:
            merged = {field: self.node[field] | metadata.get(field, {}) for field in ("labels", "annotations")}
            kept = {field: {k: v for k, v in pairs.items() if v is not None} for field, pairs in merged.items()}
            self.node = self.node | kept
            self.record_node("MODIFIED")

    def record_node(self, change: str) -> None:
        self.record("nodes", change, {"metadata": self.node, "status": {"conditions": list(self.conditions.values())}})

    def answer(self, method: str, target: str, body: Json) -> Reply:
        url = urlsplit(target)
        if url.path == "/api/v1/nodes/node":
            if method == "PATCH":
                self.patch_node(body.get("metadata", {}))
            return 200, {"metadata": self.node, "status": {"allocatable": self.allocatable()}}
        if url.path == "/api/v1/nodes/node/status":
            with self.changed:
                self.conditions |= {condition["type"]: condition for condition in body["status"]["conditions"]}
                self.record_node("MODIFIED")
            return 200, {}
        if url.path.endswith("/eviction"):
            return self.evict(body["deleteOptions"])
        if method != "GET":  # an Event, which nobody reads back
            return 201, body
        if (store := self.objects.get(url.path.removeprefix("/api/v1/"))) is None:
            return 404, {"message": f"{target} not found"}
        return self.list_or_watch(store, dict(parse_qsl(url.query)))

    def list_or_watch(self, store: Store, query: dict[str, str]) -> Reply:
        if "watch" in query:
            return 200, self._changes_after(store, int(query["resourceVersion"]))
        with self.changed:
            return 200, store.listing()

    def _changes_after(self, store: Store, version: int) -> Iterator[Json]:
        for position in itertools.count(version):
            with self.changed:
                while position >= len(store.changes) and not self._stopped:
                    self.changed.wait()
            if self._stopped:
                return
            yield store.changes[position]


class _Handler(BaseHTTPRequestHandler):
    api: SimulatedApi

    def _serve(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        code, reply = self.api.answer(self.command, self.path, body)
        with contextlib.suppress(OSError):  # the client has hung up
            self.send_response(code)
            self.end_headers()
            for document in [reply] if isinstance(reply, dict) else reply:
                self.wfile.write(json.dumps(document).encode() + b"\n")

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = _serve

    def log_message(self, *_: Any) -> None:
        """Keeps the requests out of the demo's output."""
