"""The simulated API server, with gpuplug's own kinds and those of DRA and the fabric, and a record of its requests."""

import copy
import itertools
import re
import uuid
from urllib.parse import parse_qsl, urlsplit

from deviceplugin.kube.client import timestamp
from deviceplugin.simulation.apiserver import SimulatedApi, Store

_WRITABLE = ("deviceclasses", "resourceclaims", "resourceslices", "leases", "configmaps")
_CUSTOM = ("gpuholds", "gpunodes", "gpureports")
_WRITABLE_PATH = re.compile(
    rf"/api(?:s/[^/]+)?/v1\w*/(?:namespaces/([^/]+)/)?({'|'.join(_WRITABLE + _CUSTOM)})(?:/([^/]+))?.*"
)


class ApiServer(SimulatedApi):
    """Tests read and change its attributes directly."""

    def __init__(self, kubeconfig, allocatable=dict, evict=lambda _options: (404, {})):
        super().__init__(kubeconfig, allocatable, evict)
        self.objects |= {kind: WritableStore() for kind in _WRITABLE} | {kind: CustomStore() for kind in _CUSTOM}
        self.pods = self.objects["pods"].items
        self.node_changes = self.objects["nodes"].changes
        self.node_patches = []
        self.events = []
        self.version = "v1.37.0"
        self.requests = []  # the method and target of each, once its reply is decided
        self.denied = set()  # verb and resource, for access reviews
        self.refuse = lambda _method, _target: None  # may return the HTTP status with which a request fails

    def start(self):
        if not self._server:  # each start of an agent asks for it
            super().start()

    def answer(self, method, target, body):
        code = self.refuse(method, target)
        reply = (code, {"message": "refused"}) if code else self._route(method, target, body)
        self.requests.append((method, target))
        return reply

    def _route(self, method, target, body):
        url = urlsplit(target)
        if match := _WRITABLE_PATH.match(url.path):
            namespace, kind, name = match.groups("")
            if kind in _CUSTOM and method == "PUT" and url.path.endswith("/status"):
                with self.changed:  # Such an update takes only the status, and the version as its condition.
                    stored = self.objects[kind].items.get((namespace, name), body)
                version = {"resourceVersion": body["metadata"]["resourceVersion"]}
                body = stored | {"metadata": stored["metadata"] | version, "status": body["status"]}
            return self._serve(self.objects[kind], method, (namespace, name), dict(parse_qsl(url.query)), body)
        if url.path == "/version":
            return 200, {"gitVersion": self.version}
        if url.path == "/apis/gpuplug.dev/v1alpha1":
            return 200, {"resources": [{"name": kind} for kind in _CUSTOM]}
        if url.path.endswith("/selfsubjectaccessreviews"):
            asked = body["spec"]["resourceAttributes"]
            return 201, {"status": {"allowed": (asked["verb"], asked["resource"]) not in self.denied}}
        if method != "GET" and url.path == "/api/v1/nodes/node":
            self.node_patches.append(body)
        elif method != "GET" and url.path.endswith("/events"):
            if any(event["metadata"]["name"] == body["metadata"]["name"] for event in self.events):
                return 409, {"message": "the Event exists"}
            self.events.append(body)
        return super().answer(method, target, body)

    def _serve(self, store, method, key, query, body):
        namespace, name = key
        if method == "GET" and not name:
            return self._selected(store, query)
        with self.changed:
            if method == "GET":
                reply = store.get(namespace, name)
            elif method == "PATCH":
                reply = store.patch(namespace, name, body)
            elif method == "DELETE":
                reply = store.delete(namespace, name, **body.get("preconditions", {}))
            else:
                reply = store.put(body, create=method == "POST", dry="dryRun" in query)
            self.changed.notify_all()
        return reply

    def _selected(self, store, query):
        selector = query.get("fieldSelector") or query.get("labelSelector", "")
        code, found = self.list_or_watch(store, query)
        if "watch" in query:
            return code, (change for change in found if _matches(change["object"], selector))
        return code, found | {"items": [item for item in found["items"] if _matches(item, selector)]}


class WritableStore(Store):
    """Objects that clients create, change and delete, by namespace and name."""

    def __init__(self):
        super().__init__()
        self.admit = lambda _body: None  # may drop fields, or return why the object is invalid
        self._numbers = itertools.count()

    def get(self, namespace, name):
        found = self.items.get((namespace, name))
        return (200, found) if found else (404, {"message": f"{name} not found"})

    def put(self, body, *, create, dry=False):
        body = copy.deepcopy(body)
        metadata = body["metadata"]
        key = metadata.get("namespace", ""), metadata.setdefault("name", f"generated-{next(self._numbers)}")
        old = self.items.get(key)
        if old is None and not create:
            return self.get(*key)
        version = old and old["metadata"]["resourceVersion"]
        if old and (create or metadata.get("resourceVersion", version) != version):
            return 409, {"message": f"{key[1]} exists, or has been modified"}
        if why := self.admit(body):
            return 422, {"message": why}
        metadata["uid"] = (old or body)["metadata"].get("uid") or str(uuid.uuid4())
        if not dry:
            self.record("MODIFIED" if old else "ADDED", key, body)
        return 201 if create else 200, body

    def patch(self, namespace, name, patch):
        code, found = self.get(namespace, name)
        return self.put(_merged(found, patch), create=False) if code == 200 else (code, found)

    def delete(self, namespace, name, **preconditions):
        code, found = self.get(namespace, name)
        if code == 200 and not preconditions.items() <= found["metadata"].items():
            return 409, {"message": f"{name} has been modified"}
        if code == 200:
            self.record("DELETED", (namespace, name), copy.deepcopy(found))
        return code, found


class CustomStore(WritableStore):
    """Adds generations, the times of creation and deletion, and finalizers."""

    def record(self, change, key, body):
        metadata, old = body["metadata"], self.items.get(key)
        if change == "DELETED" and metadata.get("finalizers"):
            change = "MODIFIED"
            metadata.setdefault("deletionTimestamp", timestamp())
        elif "deletionTimestamp" in metadata and not metadata.get("finalizers"):
            change = "DELETED"
        metadata.setdefault("creationTimestamp", timestamp())
        metadata["generation"] = old["metadata"]["generation"] + (_wanted(old) != _wanted(body)) if old else 1
        super().record(change, key, body)


def _wanted(item):
    return item.get("spec"), item["metadata"].get("deletionTimestamp")


def _merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    merged = {key: _merged(old.get(key), value) for key, value in (old | patch).items()}
    return {key: value for key, value in merged.items() if value is not None}


def _matches(item, selector):
    for path, _, wanted in (term.partition("=") for term in selector.split(",") if term):
        section, _, field = path.partition(".")
        is_field = section in ("spec", "metadata")
        found = item.get(section, {}).get(field) if is_field else item["metadata"].get("labels", {}).get(path)
        if (found or "") != wanted:
            return False
    return True
