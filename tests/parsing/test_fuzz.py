"""Whatever a parser is given, it answers soundly or refuses in its own words. `make fuzz` runs these for longer."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import get_args

import msgspec
import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from csvdiscovery import Root, parse
from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.agent.events import journal
from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.agent.privileged import protocol
from deviceplugin.cdi.folders import read_spec
from deviceplugin.dra.policy.config import config_for
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.explain import cel
from deviceplugin.explain.cel import UnsupportedError
from deviceplugin.explain.resource import Device
from deviceplugin.fabric.config import parse_config
from deviceplugin.fabric.records import NodeAnnotationClient
from deviceplugin.kubelet.checkpoint import FILE_NAME, CheckpointError, read_checkpoint
from deviceplugin.maintenance.mig.config import parse_mig_configs
from deviceplugin.maintenance.mig.layouts import wanted_layouts
from deviceplugin.maintenance.mig.placement import plan_gpu
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom
from deviceplugin.model.attach import REQUESTS_ANNOTATION, STATUS_ANNOTATION, AttachRequests
from deviceplugin.model.claims import Claim, OpaqueConfig
from deviceplugin.model.ledger import Allocation, Event
from deviceplugin.model.limits import Limits, indexes
from deviceplugin.parsing import quantities
from deviceplugin.parsing.documents import parse_document
from deviceplugin.parsing.quantities import parse_size
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Group
from deviceplugin.simulation.machine import describe_host
from deviceplugin.simulation.tree import files_of
from deviceplugin.state import stored
from tests.maintenance.mig.cards import A100

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "0"))
fuzz = settings(max_examples=EXAMPLES or 10, derandomize=not EXAMPLES, suppress_health_check=list(HealthCheck))

DEEP = b"[" * 100_000
SCRAPS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'#&*,-./0:<?[\\]{|}!%\x7f\x85\xff"),
    *(text.encode() for text in ("\ufeff", "\xa0", "\u2028", "²", "٣", "İ", "\\ud800", "\\u0000", "null", "<<: ")),
    *(b"&a ", b"*a", b"---\n", b"1e999", b"9" * 5000, b"[" * 40),
]
ODD_VALUES = [None, True, 0, -1, 1.5, 2**70, "", " ", "0", "-1", "²", "9" * 5000, "\0", "../x", "a:b:c", "\ud800"]
ODD_VALUES += [[], {}, [None], [[]], [{}], ["a"], {"a": None}, {"a": []}, {"": ""}, {"9" * 5000: []}]


@st.composite
def damaged(draw, data):
    """A few stretches of the bytes are replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        scrap = draw(st.sampled_from(SCRAPS) | st.binary(max_size=3))
        data = data[:start] + scrap + data[start + draw(st.integers(0, 6)) :]
    return data


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def edited(draw, document):
    """Still JSON, with a value replaced by one of any type, or removed."""
    document = json.loads(json.dumps(document))
    places = list(_places(document))
    parent, key = places[draw(st.integers(0, len(places) - 1))]
    parent[key] = draw(st.sampled_from(ODD_VALUES) | st.text(max_size=8))
    if draw(st.integers(0, 9)) == 9:
        del parent[key]
    return json.dumps(document).encode()


def spoiled(document):
    return edited(document) | damaged(json.dumps(document).encode())


def spoiled_yaml(text):
    return edited(yaml.safe_load(text)) | damaged(text.encode())


def strung(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=8).map("".join)


def answer(call, *refusals):
    """None if it is refused. Any other exception fails the test."""
    try:
        return call()
    except refusals:
        return None


@pytest.fixture(scope="module")
def saved():
    with tempfile.TemporaryDirectory() as folder:

        def save(data):
            Path(folder, FILE_NAME).write_bytes(data)
            return Path(folder, FILE_NAME)

        yield save


TREES = st.recursive(
    st.none() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab :#é😀", max_size=3), inner, max_size=3),
    max_leaves=6,
)


@fuzz
@given(TREES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from([None, 2, "\t"]))
def test_documents_survive(tree, encoding, indent):
    """What was saved as JSON or as YAML is read back the same."""
    for text in (json.dumps({"key": tree}, indent=indent), yaml.safe_dump({"key": tree})):
        assert parse_document(text.replace("\n", "\r\n").encode(encoding), "f") == {"key": tree}


CONFIG = """version: v1
flags: {migStrategy: none, failOnInitError: true, plugin: {deviceListStrategy: [envvar]}}
resources: {gpus: [{pattern: "*A100*", name: a100}]}
sharing:
  timeSlicing:
    renameByDefault: true
    resources: [{name: nvidia.com/gpu, replicas: 4, rename: x, devices: ["0"]}]
gpuplug: {perDeviceConfig: true, scanInterval: 5s, journalSize: 1Mi, excludeDevices: [0],
  featureGates: [MPSSupport=true]}
"""
ASSIGNMENTS = """generation: 1
unassigned: none
assignments:
  - &a
    id: a
    devices: [GPU-1/slot2]
    env: {A: b}
    force: true
    limits: {cpus: 0-7, cpuMillis: 100, memory: 1Gi, hugepages: {1Gi: 8}}
  - {<<: *a, id: b, ifBusy: wait}
"""
FABRIC = """redfish: {url: "https://x", insecure: true, systems: {a: b}}
uuids: {B1: 5f1c0000-0000-4000-8000-00000000000a}
pools: [{name: a, nodeSelector: {k: v}, memory: 80Gi, attributes: {brand: x}}]
"""
MIG = """version: v1
mig-configs:
  a:
    - {devices: [0, 1], mig-enabled: false}
    - device-filter: ["0x20B010DE", "0x233010DE:0x16C110DE"]
      devices: all
      mig-enabled: true
      mig-devices: {1g.5gb+me: 1, 1c.3g.20gb: 2}
"""
HOST = """description: One
driver: 570.124.06
extraNodes: [/dev/gdrdrv]
troubledCalls: {a: before}
gpus:
  - {uuid: GPU-a, name: A, minor: 0, pci: "0000:17:00.0", numa: 0, nvlinks: [0], boundTo: nvidia, switch: s,
     computeCapability: [8, 0], mig: [{uuid: MIG-a, gi: 2, slices: 3, memoryMib: 1}]}
"""
SPEC = """cdiVersion: 0.5.0
kind: nvidia.com/gpu
annotations: {a: b}
devices: [{name: "0", containerEdits: {deviceNodes: [{path: /dev/a, major: 1, fileMode: 438}]}}]
containerEdits: {env: [A=b], hooks: [{hookName: prestart, path: /a, args: [a]}]}
"""


@fuzz
@given(spoiled_yaml(CONFIG))
def test_config(saved, data):
    """A config is resolved, or refused as bad input."""
    answer(lambda: resolve(get_args(Group), {"config_file": [str(saved(data))]}, {}).lines(), BadInputError)


@fuzz
@given(spoiled_yaml(ASSIGNMENTS))
def test_assignments(data):
    """Whatever is accepted can be stored and read back."""
    for one in answer(lambda: parse_assignments(data, "f")[0], BadInputError) or ():
        assert msgspec.json.decode(stored.encode(one), type=Assignment) == one


@fuzz
@given(spoiled_yaml(FABRIC))
def test_fabric_file(data):
    """No accepted pool reaches every node."""
    pools = answer(lambda: parse_config(data, "f").pools, BadInputError)
    assert all(pool.node_selector for pool in pools or ())


@fuzz
@given(spoiled_yaml(MIG))
def test_mig_configs(data):
    """An accepted layout is refused for the GPU, or planned with just as many devices as it asks for."""
    configs = answer(lambda: parse_mig_configs(data, "f"), BadInputError) or {}
    layouts = [layout for name in configs for layout in wanted_layouts(name, configs, [A100]).values()]
    for layout in layouts:
        if plan := answer(lambda layout=layout: plan_gpu(A100, layout), BadInputError):
            assert sum(len(new.compute) for new in plan.create) == sum(count for _, count in layout.devices)


@fuzz
@given(spoiled_yaml(HOST))
def test_host_file(saved, data):
    """An accepted host has its files below its own folder."""
    if machine := answer(lambda: describe_host(str(saved(data))), BadInputError):
        assert not [name for name in files_of(machine) if "/../" in name or "\0" in name or len(name) > 4096]


@fuzz
@given(spoiled_yaml(SPEC))
def test_vendor_spec(saved, data):
    """A file is a spec, or has a problem that names it."""
    file = read_spec(saved(data))
    assert file.spec or str(file.path) in file.problem


@fuzz
@given(damaged(b'dev, nvmap\nlib, "/usr/lib/[a-c]*.so" # note\r\nsym;/a/../b\ndir,\t/kube*\n'))
def test_csv(saved, data):
    """Each entry is a plain absolute path that can be sought, and each problem is one printable line."""
    entries, problems = parse(data)
    assert all(str(problem).isprintable() for problem in problems)
    root = Root(saved(b"").parent)
    for entry in entries:
        assert not {"", ".", ".."} & set(entry.pattern.split("/")[1:])
        assert set(root.glob(entry.pattern)) <= {f"/{FILE_NAME}"}


ENTRY = {"PodUID": "bf52b2cd-b611-4e79-86b1-280b283185c3", "ContainerName": "check", "ResourceName": "nvidia.com/gpu"}
ENTRY |= {"DeviceIDs": {"-1": ["tegra"]}, "AllocResp": "Ch8KFk5WSURJQV9WSVNJQkxFX0RFVklDRVMSBXRlZ3Jh"}
CHECKPOINT = {
    "Data": {"PodDeviceEntries": [ENTRY], "RegisteredDevices": {"nvidia.com/gpu": ["tegra"]}},
    "Checksum": 3660592824,
}


@fuzz
@given(spoiled(CHECKPOINT))
@example(json.dumps(CHECKPOINT).replace("-1", "9" * 5000).encode())
def test_checkpoint(saved, data):
    """Damage never changes who holds what: it is noticed, or harmless."""
    if found := answer(lambda: read_checkpoint(str(saved(data).parent)), CheckpointError):
        assert [(entry.pod_uid, entry.ids) for entry in found.entries] == [(ENTRY["PodUID"], ["tegra"])]


@fuzz
@given(st.sampled_from(["GPU-a", " gpu-A", "Tegra", ""]), strung("/gi", "/CI", "/slot", "0", "1", "-", "٣", "\n", "İ"))
def test_atoms(gpu, rest):
    """An atom has one spelling, up to letter case and padding."""
    if parsed := Atom.parse(gpu + rest):
        assert str(parsed).lower() == (gpu + rest).strip().lower()
        assert Atom.parse(str(parsed)) == parsed


ATOMS = st.lists(st.sampled_from(["GPU-a", "GPU-b", "GPU-a/gi1", "GPU-a/gi2/ci0", "GPU-a/slot0", "GPU-a/slot1"]))


@fuzz
@given(st.lists(ATOMS, max_size=4), ATOMS)
def test_nearby(lists, sought):
    """The index gives, once and in order, exactly what is on the same GPU other than by another slot."""
    index, sought, expected = OverlapIndex(), list(map(Atom.parse, sought)), []
    for number, names in enumerate(lists):
        index.add(atoms := list(map(Atom.parse, names)), number)
        if any(a.overlaps(b) or (a.gpu == b.gpu and None in (a.slot, b.slot)) for a in atoms for b in sought):
            expected.append(number)
    assert list(index.near(sought)) == expected


@fuzz
@given(strung("0", "1", "8191", "9", ".", ",", "-", " ", "Gi", "k", "M", "m", "e", "B", "²", "\n"))
def test_numbers(text):
    """Where a size is accepted, it is what Kubernetes reads; an index list has its ends, and nothing beyond."""
    size, exact = answer(lambda: parse_size(text), ValueError), quantities.parse(text)
    assert size is None or exact is None or size == int(exact) or size > 1 << 60
    if found := answer(lambda: indexes(text), ValueError):
        named = set(map(int, re.findall("[0-9]+", text)))
        assert named <= found <= set(range(min(named), max(named) + 1))


EVENT = Event(version=1, sequence=7, time=1.5, type="AllocationBound", message="bound", atoms=("GPU-a",))


@fuzz
@given(spoiled(msgspec.to_builtins(EVENT)))
@example(b'{"x":' + DEEP)
def test_journal(data):
    """A damaged line costs no other line."""
    line = msgspec.json.encode(EVENT)
    events = list(journal.parse_lines(b"\n".join([line, data, line])))
    assert (events[0], events[-1], len(events) >= 2) == (EVENT, EVENT, True)


WISH = Assignment(id="a", devices=("GPU-a",), env={"A": "b"}, limits=Limits("0-3", 100, 1 << 30, "0", ((1 << 30, 1),)))


@fuzz
@given(spoiled(msgspec.to_builtins(protocol.WriteFiles(Allocation(WISH, ("GPU-a",), ("GPU-a",))))))
def test_helper_request(data):
    """A request is refused in a way that the helper answers, or has an id that is safe in a path."""
    if request := answer(lambda: protocol.decode_request(data), GpuplugError, ValueError, msgspec.MsgspecError):
        assert re.fullmatch(r"\w[\w.-]{0,62}", request.allocation.id, re.ASCII)


MPS = {"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "1Gi"}
MPS |= {"defaultPerDevicePinnedMemoryLimit": {"0": "2Gi"}}
OPAQUE = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}


@fuzz
@given(
    edited(OPAQUE | {"sharing": {"strategy": "MPS", "mpsConfig": MPS}})
    | edited(OPAQUE | {"sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}})
    | edited(OPAQUE | {"kind": "VfioDeviceConfig", "iommu": {"backendPolicy": "LegacyOnly"}}),
    st.sampled_from(["gpu", "mig", "vfio"]),
)
def test_claim_config(data, kind):
    """A config is refused, or gives values that can be stored."""
    if parameters := answer(lambda: msgspec.json.decode(data), msgspec.MsgspecError):  # as from the API server
        claim = Claim("uid", "ml/a", configs=(OpaqueConfig(True, (), parameters),))
        if found := answer(lambda: config_for(claim, "r", kind, ["MPSSupport", "TimeSlicingSettings"]), GpuplugError):
            assert msgspec.json.decode(stored.encode(found[1]), type=type(found[1])) == found[1]


TERMS = ["true", "1", "'a'", "'[a-'", "'8.0.0'", "'1Gi'", "device", "device.attributes['d']", "device.capacity['d'].m"]
FORMS = [f"({{}} {operator} {{}})" for operator in ("==", "<", "in", "&&", "||")]
FORMS += ["[{}, {}]", "{}[{}]", "{}.v", "!{}", "-{}"]
FORMS += ["has({}.v)", "quantity({})", "semver({})", "{}.compareTo({})", "{}.matches({})", "cel.bind(x, {}, x == {})"]
SELECTORS = st.recursive(
    st.sampled_from(TERMS), lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=6
)
DEVICE = msgspec.convert(
    {"name": "g", "attributes": {"v": {"version": "8.0.0"}}, "capacity": {"m": {"value": "1Gi"}}}, Device
)


@fuzz
@given(SELECTORS | SELECTORS.flatmap(lambda text: damaged(text.encode())).map(lambda data: data.decode("latin-1")))
@example("(" * 5000)
def test_selectors(text):
    """A selector that has an answer has the opposite one when negated."""
    cel.required_driver(text)
    result = answer(lambda: cel.selects(text, "d", DEVICE), cel.EvaluationError, UnsupportedError)
    assert result is None or cel.selects(f"!({text}\n)", "d", DEVICE) is (not result)


class OneNode:
    def __init__(self, annotations):
        self._node = {"metadata": {"name": "n", "annotations": annotations}}

    def items(self, _path, kind, **_options):
        return [msgspec.convert(self._node, kind)], "1"


WORD = {"pool": "p", "device": "d", "token": "t"}


@fuzz
@given(st.one_of(spoiled({"version": 1, "gpus": {"GPU-a": WORD | {"state": s}}}) for s in ("expect", "present")))
@example(b'{"x":' + DEEP)
def test_fabric_annotations(data):
    """A node with a damaged attach status is still listed, and an attach request names only whole GPUs."""
    assert list(NodeAnnotationClient(OneNode({STATUS_ANNOTATION: data.decode(errors="replace")})).all()[0]) == ["n"]
    wishes = answer(lambda: stored.decode(data, AttachRequests, Path(REQUESTS_ANNOTATION)).gpus, stored.DamagedError)
    assert all(Atom.parse(uuid) == Atom(uuid) for uuid in wishes or ())
