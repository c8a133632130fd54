"""Every type that is read from the API server takes nulls, absent lists and unknown fields."""

import ast
import importlib
import json
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

import deviceplugin
from deviceplugin.kube.api import Inspector
from deviceplugin.kube.client import PartialObject, UnreadableError
from deviceplugin.kube.decoding import decode, parts
from deviceplugin.kube.resources import ClaimObject, ResourceSlices
from deviceplugin.model.claims import Json

PACKAGE = Path(deviceplugin.__file__).parent
CONTAINERS = (inspect.CollectionType, inspect.DictType)


def api_types():
    """The structs of the modules that use kube/, which have metadata or are handed to a call other than msgspec's."""
    found, modules = set(), set()
    for path in PACKAGE.rglob("*.py"):
        if "deviceplugin.kube." not in (source := path.read_text()):
            continue
        module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        modules.add(module.__name__)
        calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
        for call in calls:
            if not ast.unparse(call.func).startswith(("msgspec.", "isinstance", "map")):
                found |= {kind for argument in call.args if is_struct(kind := resolved(argument, module))}
        found |= {kind for kind in vars(module).values() if is_struct(kind) and "metadata" in kind.__struct_fields__}
    # A list's envelope must have its items, and has tests of its own below.
    return sorted((kind for kind in found if kind.__module__ in modules and "Page" not in kind.__name__), key=label)


def resolved(node, module):
    if isinstance(node, ast.Attribute):
        return getattr(resolved(node.value, module), node.attr, None)
    return getattr(module, node.id, None) if isinstance(node, ast.Name) else None


def is_struct(kind):
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def label(kind):
    return f"{kind.__module__.removeprefix('deviceplugin.')}.{kind.__name__}"


def sample(part, depth, beyond):
    """A document that is filled in down to `depth`. There, `beyond` gives each struct's optional fields."""
    match part:
        case inspect.StructType(fields=fields):
            filled = [field for field in fields if field.required or depth > 0]
            rest = [field.encode_name for field in fields if not field.required and depth <= 0]
            return {field.encode_name: sample(field.type, depth - 1, beyond) for field in filled} | beyond(rest)
        case inspect.UnionType(types=types):
            return sample(types[0], depth, beyond)
        case inspect.CollectionType(item_type=item):
            return [sample(item, depth, beyond)]
        case inspect.DictType(value_type=value):
            return {"key": sample(value, depth, beyond)}
        case inspect.DateTimeType():
            return "2026-01-01T00:00:00Z"
    return {inspect.IntType: 1, inspect.FloatType: 1.5, inspect.BoolType: True, inspect.RawType: {}}.get(
        type(part), "1"
    )


def read(document, kind):
    return decode(json.dumps(document).encode(), kind)


@pytest.fixture(scope="module")
def kinds():
    return api_types()


def test_the_search_finds_the_types_of_every_reader(kinds):
    names = set(map(label, kinds))
    assert {"kube.agent_stats._Pod", "doctor.objects._Discovery", "fabric.records._ConfigMap"} <= names
    assert {"kube.presence._Table", "kube.holds.GpuHold", "agent.cluster.node_writer._Stored"} <= names
    assert any(name.startswith("explain.") for name in names)


def test_a_null_or_an_unknown_field_changes_nothing_at_any_depth(kinds):
    for kind in kinds:
        info = inspect.type_info(kind)
        for depth in range(10):
            absent = read(sample(info, depth, lambda _names: {}), kind)
            assert read(sample(info, depth, dict.fromkeys), kind) == absent, label(kind)
            assert read(sample(info, depth, lambda _names: {"fromALaterRelease": [{}]}), kind) == absent, label(kind)


def test_no_type_needs_a_list_or_a_map_or_knows_every_value_of_a_field(kinds):
    structs = (part for kind in kinds for part in parts(kind) if isinstance(part, inspect.StructType))
    fields = [(f"{label(struct.cls)}.{field.name}", field) for struct in structs for field in struct.fields]
    assert [name for name, field in fields if field.required and isinstance(field.type, CONTAINERS)] == []
    closed = (inspect.LiteralType, inspect.EnumType)
    assert [label(kind) for kind in kinds if any(isinstance(part, closed) for part in parts(kind))] == []


def page(*items):
    return {"metadata": {"resourceVersion": "7"}, "items": list(items)}


def test_a_slice_without_devices_has_none_in_a_list_and_in_a_watch(server):
    empty = {"metadata": {"uid": "a", "annotations": None}, "spec": {"driver": "nic.example.com", "devices": None}}
    slices = ResourceSlices(server.client(), {})
    server.answer(200, page(empty, {"metadata": {"uid": "b"}, "spec": {"devices": [{"name": "gpu-0"}]}}))
    found, version = slices.all()
    assert ({uid: one.devices for uid, one in found.items()}, version) == ({"a": [], "b": ["gpu-0"]}, "7")
    server.answer(200, {"type": "ADDED", "object": empty})
    assert [one.devices for _, one, _ in slices.changes("7")] == [[]]


def test_the_reader_of_an_untyped_reply_meets_no_null(server):
    server.client()
    containers = [{"securityContext": None}, {"securityContext": {"privileged": True}}]
    pod = {"metadata": {"namespace": "ml", "name": "job"}, "spec": {"containers": containers}, "status": None}
    server.answer(200, page(pod))
    assert Inspector(str(server.kubeconfig), "gpu-1").privileged_pods() == ["ml/job"]


def test_nulls_stay_where_they_have_a_meaning():
    """Another driver's status is written back as it was read, and a config is checked as its user wrote it."""
    own = {"limit": None}
    allocation = {"devices": {"results": None, "config": [{"opaque": {"parameters": own}}]}}
    status = {"allocation": allocation, "devices": [{"data": own, "conditions": None}]}
    claim = read({"metadata": {}, "status": status}, ClaimObject)
    assert (claim.status.devices, claim.allocation.devices.config[0].opaque.parameters) == (({"data": own},), own)
    assert read({"cells": ["a", None, "c"]}, Json) == {"cells": ["a", None, "c"]}


def test_an_object_that_cannot_be_read_is_named_and_fails_its_list(server):
    client = server.client()
    odd = {"metadata": {"namespace": "ml", "name": "odd"}, "status": {"reservedFor": 3}}
    server.answer(200, page({"metadata": {}}, odd))
    server.answer(200, {"type": "ADDED", "object": odd})
    message = r"reply for ml/odd at /claims cannot be understood: .*status\.reservedFor"
    with pytest.raises(UnreadableError, match=message):
        client.items("claims", ClaimObject)
    with pytest.raises(UnreadableError, match=message):
        list(client.changes("claims", ClaimObject, None, "7"))


@pytest.mark.parametrize("reply", ["<html>Sign in</html>", {"kind": "Status", "metadata": {}}, {"items": []}])
def test_a_reply_that_is_no_list_is_neither_an_empty_list_nor_an_outage(server, reply):
    server.answer(200, reply)
    with pytest.raises(UnreadableError, match="reply for /pods cannot be understood") as raised:
        server.client().items("pods", PartialObject)
    assert "reached" not in str(raised.value)


def test_a_list_whose_items_are_null_is_empty(server):
    server.answer(200, page() | {"items": None})
    client = server.client()
    assert client.items("pods", Json) == ([], "7")
