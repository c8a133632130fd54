"""A document as facts: each key's path and type, and the value where it is a word that programs match on."""

import contextlib
import json
import re

WORDS = {
    *("version", "cdiVersion", "kind", "type", "change", "mode", "purpose", "cause", "capabilities", "sliceManager"),
    *("state", "phase", "reason", "binding", "ifBusy", "owner", "from", "to", "takenFrom", "frontEnd"),
    *("firstBroken", "firstBrokenStep"),
}
_VARYING = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}|(?<=@)\d+|(?<=^node/gpu-).*")


def plain(text):
    """Without UUIDs, random names, ledger numbers and the names of single DRA devices."""
    return _VARYING.sub("*", text)


def shape(value, path, key=None):
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError):  # an annotation or a ConfigMap's entry
            value = json.loads(value)
    if isinstance(value, dict):
        if key == "deviceNodes":  # the rest depends on whether the simulation may make real nodes
            value = {"path": value["path"]}
        yield f"{path} is an object"
        for name, inner in value.items():
            yield from shape(inner, f"{path}.{plain(name)}", name)
    elif isinstance(value, list):
        yield f"{path} is a list"
        for inner in value:
            yield from shape(inner, f"{path}[]", key)
    elif value is None or isinstance(value, bool):
        yield f"{path} is {'null' if value is None else 'a boolean'}"
    elif key in WORDS and " " not in str(value):
        yield f"{path} = {json.dumps(value)}"
    else:
        yield f"{path} is {'a text' if isinstance(value, str) else 'a number'}"
