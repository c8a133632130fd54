"""The CRDs' schemas and the Python models agree, because the API server drops a field that its schema lacks.

tests/e2e/test_fleet.py has the API server enforce the rules.
"""

import re

import pytest
import yaml
from msgspec import inspect

from deviceplugin.model.assignments import IF_BUSY, MAX_COUNT, MAX_REASON
from deviceplugin.model.atoms import Atom
from deviceplugin.model.gpu_node import NodeStatus
from deviceplugin.model.gpu_report import ReportSpec, ReportStatus
from deviceplugin.model.limits import Limits
from deviceplugin.model.objects import API_VERSION, HoldSpec, HoldStatus
from tests.deploy.test_chart import TOP

_PLAIN = {inspect.StrType: "string", inspect.BytesType: "string", inspect.IntType: "integer"}
_PLAIN |= {inspect.FloatType: "number", inspect.BoolType: "boolean"}


@pytest.fixture(scope="module")
def schemas():
    """By kind. Another test keeps this manifest equal to the chart."""
    found = yaml.load_all((TOP / "manifests/gpuplug.yaml").read_text(), yaml.CSafeLoader)
    crds = [one["spec"] for one in found if one and one["kind"] == "CustomResourceDefinition"]
    assert {f"{crd['group']}/{version['name']}" for crd in crds for version in crd["versions"]} == {API_VERSION}
    return {crd["names"]["kind"]: crd["versions"][0]["schema"]["openAPIV3Schema"]["properties"] for crd in crds}


def differences(model, schema, path):
    if isinstance(model, inspect.UnionType):
        (model,) = (one for one in model.types if not isinstance(one, inspect.NoneType))
    if isinstance(model, inspect.StructType):
        fields, described = {field.encode_name: field.type for field in model.fields}, schema["properties"]
        yield from (f"{path}.{name} is on one side only" for name in fields.keys() ^ described.keys())
        yield from (f"{path}.{name} has no description" for name in described if not described[name].get("description"))
        for name in fields.keys() & described.keys() - {"limits"}:
            yield from differences(fields[name], described[name], f"{path}.{name}")
    elif isinstance(model, inspect.VarTupleType):
        yield from differences(model.item_type, schema["items"], f"{path}[]")
    elif isinstance(model, inspect.DictType):
        yield from differences(model.value_type, schema["additionalProperties"], f"{path}[]")
    elif isinstance(model, inspect.LiteralType):
        if set(model.values) != set(schema["enum"]):
            yield f"{path} has other values"
    elif schema["type"] != _PLAIN[type(model)]:
        yield f"{path} has another type"


@pytest.mark.parametrize(
    ("kind", "part", "model"),
    [
        ("GPUHold", "spec", HoldSpec),
        ("GPUHold", "status", HoldStatus),
        ("GPUNode", "status", NodeStatus),
        ("GPUReport", "spec", ReportSpec),
        ("GPUReport", "status", ReportStatus),
    ],
)
def test_a_schema_describes_exactly_the_fields_of_its_model(schemas, kind, part, model):
    assert sorted(differences(inspect.type_info(model), schemas[kind][part], part)) == []


def test_a_hold_has_the_bounds_and_limits_of_a_file_but_neither_force_nor_env(schemas):
    spec = schemas["GPUHold"]["spec"]["properties"]
    assert not {"force", "env"} & spec.keys()
    assert spec["limits"]["properties"].keys() == set(Limits.__struct_encode_fields__)
    assert (tuple(spec["ifBusy"]["enum"]), spec["count"]["maximum"]) == (IF_BUSY, MAX_COUNT)
    assert spec["reason"]["x-kubernetes-validations"][0]["rule"] == f"size(self) <= {MAX_REASON}"


@pytest.mark.parametrize("gpu", ["GPU-5f1c-9a", "gpu-5F", "tegra", "all", "3", "GPU-", "MIG-03d2", "GPU-" + "a" * 59])
def test_a_hold_takes_the_devices_that_the_agent_can_read(schemas, gpu):
    (validation,) = schemas["GPUHold"]["spec"]["properties"]["devices"]["items"]["x-kubernetes-validations"]
    pattern = validation["rule"].split("'")[1]
    for part in ("", "/gi1", "/gi1/ci0", "/slot12", "/ci0", "/gi01", "/gi1/slot0", ",GPU-2"):
        assert bool(re.search(pattern, gpu + part)) == bool(Atom.parse(gpu + part)), part
