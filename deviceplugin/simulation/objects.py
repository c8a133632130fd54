"""The simulated API server's store for one kind of object."""

import copy
import itertools
import uuid
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
Reply = tuple[int, Json]


class Objects:
    """The objects of one kind, and their changes for watches. Call it under the server's lock."""

    def __init__(self) -> None:
        self.items: dict[tuple[str, str], Json] = {}  # by namespace and name
        self.changes: list[Json] = []
        self.admit: Callable[[Json], str | None] = lambda _: None  # may drop fields, or say why the object is invalid
        self._numbers = itertools.count()

    def listing(self, selector: str) -> Json:
        items = [item for item in self.items.values() if matches(item, selector)]
        return {"metadata": {"resourceVersion": str(len(self.changes))}, "items": items}

    def get(self, namespace: str, name: str) -> Reply:
        found = self.items.get((namespace, name))
        return (200, found) if found else (404, {"message": f"{name} not found"})

    def put(self, body: Json, *, create: bool, dry: bool = False) -> Reply:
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
            self.items[key] = self._record("MODIFIED" if old else "ADDED", body)
        return 201 if create else 200, body

    def patch(self, namespace: str, name: str, patch: Json) -> Reply:
        code, found = self.get(namespace, name)
        return self.put(_merged(found, patch), create=False) if code == 200 else (code, found)

    def delete(self, namespace: str, name: str) -> Reply:
        reply = self.get(namespace, name)
        if found := self.items.pop((namespace, name), None):
            self._record("DELETED", copy.deepcopy(found))
        return reply

    def _record(self, change: str, body: Json) -> Json:
        body["metadata"]["resourceVersion"] = str(len(self.changes) + 1)
        self.changes.append({"type": change, "object": body})
        return body


def _merged(old: Any, patch: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    merged = {key: _merged(old.get(key), value) for key, value in (old | patch).items()}
    return {key: value for key, value in merged.items() if value is not None}


def matches(item: Json, selector: str) -> bool:
    for path, _, wanted in (term.partition("=") for term in selector.split(",") if term):
        section, _, field = path.partition(".")
        is_field = section in ("spec", "metadata")
        found = item.get(section, {}).get(field) if is_field else item["metadata"].get("labels", {}).get(path)
        if (found or "") != wanted:
            return False
    return True
