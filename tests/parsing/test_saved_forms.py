"""Vendor specs, host files and assignments, as people type and save them."""

import json

import pytest

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.cdi.folders import read_spec
from deviceplugin.cdi.spec import Device, DeviceNode, Edits, Mount, Spec
from deviceplugin.errors import BadInputError
from deviceplugin.fabric.config import parse_config
from deviceplugin.parsing.documents import parse_document
from deviceplugin.simulation.machine import Card, Machine, describe_host

SPEC = {
    "cdiVersion": "0.5.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": "0", "containerEdits": {"devicenodes": [{"path": "/dev/a", "HostPath": "/b/a"}]}}],
    "containerEdits": {"Mounts": [{"hostPath": "/c", "containerPath": "/c", "options": None}]},
}


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["as JSON", "as YAML"])
def test_spec_keys_in_another_case(tmp_path, start):
    """An optional key in another letter case is read, not dropped."""
    (tmp_path / "spec.json").write_text(start + json.dumps(SPEC), encoding="utf-8")
    device = Device("0", Edits(device_nodes=(DeviceNode(path="/dev/a", host_path="/b/a"),)))
    wanted = Spec("0.5.0", "nvidia.com/gpu", (device,), Edits(mounts=(Mount("/c", "/c"),)))
    assert read_spec(tmp_path / "spec.json").spec == wanted


def host(tmp_path, text):
    (tmp_path / "host.yaml").write_text(text)
    return describe_host(str(tmp_path / "host.yaml"))


def test_host_file(tmp_path):
    """Keys, words and booleans are as in the config file, and null still means "no driver"."""
    text = """
        version: 1
        Description: One
        platform: Jetson
        uvm: No
        extraNodes:
        gpus: [{UUID: GPU-a, name: T4, memoryMiB: " 512 ", boundTo: null, condition: LOST}]
    """
    card = Card(uuid="GPU-a", name="T4", memory_mib=512, bound_to=None, condition="lost")
    assert host(tmp_path, text) == Machine(description="One", platform="jetson", uvm=False, gpus=[card])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Description: Two", "description is set twice"),
        ("gpu: []", "unknown field `gpu`"),
        ("driver: 570/124", "a version like"),
        ("extraNodes: [/]", "a path like"),
        ("gpus: [{uuid: a, name: b, pci: 'bus 3:00:0'}]", r"gpus\[0\].pci is"),
        ("gpus: [{uuid: a, name: b, minor: -1}]", "allowed: 0 to 251"),
        ("gpus: [{uuid: a, name: b, boundTo: a/b}]", "a kernel driver's name"),
        ("gpus: [{uuid: a, name: b, nvlinks: [1]}]", "from 0 to 0"),
        (f"gpus: [&a {{uuid: a, name: b}}{', *a' * 252}]", "more than 252 GPUs"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_host_file(tmp_path, text, cause):
    """What could not be laid out is refused with its key."""
    with pytest.raises(BadInputError, match=cause):
        host(tmp_path, f"description: One\n{text}")


def test_causes_are_named(tmp_path):
    """An empty file, UTF-16 without a mark, and a name that differs only by a space each say so."""
    (tmp_path / "spec.yaml").touch()
    assert "is empty" in read_spec(tmp_path / "spec.yaml").problem
    with pytest.raises(BadInputError, match="is empty"):
        parse_config(b"", "f")
    with pytest.raises(BadInputError, match="save the file as UTF-8"):
        parse_document("a: b".encode("utf-16-le"), "f")
    with pytest.raises(BadInputError, match="env has a name twice"):
        parse_assignments(b'assignments: [{id: a, env: {A: 1, "A ": 2}}]', "f")


def test_merges():
    """A mapping's own keys win, then the first that is merged."""
    assert parse_document(b"{<<: [{a: 1, b: 1}, {b: 2, c: 2}], a: 0}", "f") == {"a": "0", "b": "1", "c": "2"}
