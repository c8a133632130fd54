"""The evaluator answers as CEL does, or not at all."""

import msgspec
import pytest

from deviceplugin.explain import cel
from deviceplugin.explain.cel import UnsupportedError
from deviceplugin.explain.resource import Device

GPU, MEMORY = "device.attributes['gpu.nvidia.com']", "device.capacity['gpu.nvidia.com'].memory"
DEVICE = msgspec.convert(
    {
        "name": "gpu-0",
        "attributes": {
            "type": {"string": "gpu"},
            "iommuFDEnabled": {"bool": False},
            "cudaComputeCapability": {"version": "8.0.0"},
            "resource.kubernetes.io/pciBusID": {"string": "0000:65:00.0"},
            "productName": {"string": "NVIDIA A100-SXM4-40GB"},
            "numa": {"int": 1},
            "driverVersion": {"version": "535.104.5"},
            "candidate": {"version": "1.0.0-rc.1"},
        },
        "capacity": {"memory": {"value": "40Gi"}},
    },
    Device,
)


def selects(expression):
    return cel.selects(expression, "gpu.nvidia.com", DEVICE)


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        (f"{GPU}.numa == 1", True),
        (f"{GPU}.numa == '1'", False),
        (f"{GPU}.numa != '1'", True),
        (f"{GPU}.numa == true", False),
        (f"{GPU}.numa > 0 && !{GPU}.iommuFDEnabled", True),
        (f"{GPU}.absent == 1 || true", True),
        (f"{GPU}.absent == 1 && false", False),
        (f"{GPU}.absent == 1 || false", "no such key: absent"),
        (f"has({GPU}.absent)", False),
        (f"'numa' in {GPU}", True),
        ("has(device.attributes['no.example.com'].x)", False),
        ("device.attributes['no.example.com'].x == 1", "no such key: x"),
        (f"{MEMORY} == quantity('40960Mi')", True),
        (f"{MEMORY}.isGreaterThan(quantity('42G'))", True),
        (f"{MEMORY}.compareTo(quantity('4.3e10')) >= 0", False),
        (f"{MEMORY}.isLessThan(quantity('40 Gi'))", "no quantity"),
        (f"{GPU}.cudaComputeCapability.isGreaterThan(semver('7.10.0'))", True),
        (f"{GPU}.cudaComputeCapability == semver('8.0.0')", True),
        (f"{GPU}.cudaComputeCapability.major() in [9, 10]", False),
        (f"{GPU}.productName.lowerAscii().matches('^.*a100.*$')", True),
        (f"{GPU}.productName.matches('H100|H200')", False),
        (f"{GPU}.productName.contains('A100')", True),
        (f"cel.bind(g, {GPU}, g.numa == 1 ? g.type == 'gpu' : false)", True),
        (f"{GPU}.productName", "not a bool"),
        (f"{GPU}.cudaComputeCapability >= 0.5", "for version and double"),
        (f"{GPU}[?'numa'].orValue(semver('7.5')) == true", False),
        ("device.attributes['resource.kubernetes.io'].pciBusID.startsWith('0000:65')", True),
    ],
)
def test_agrees_with_the_scheduler(expression, answer):
    """The scheduler of 1.34.3 allocated, refused or failed likewise."""
    if isinstance(answer, bool):
        assert selects(expression) is answer
    else:
        with pytest.raises(cel.EvaluationError, match=answer):
            selects(expression)


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        ("true || true && false", True),
        ("(true || true) && false", False),
        (f'{GPU}["numa"] >= 1 // the second socket\n && -1 < {GPU}.numa', True),
        (f"{GPU}.driverVersion.compareTo(semver('535.99.0')) > 0", True),
        (f"{GPU}.productName.matches('(?i)a[0-9]+-sxm')", True),
        (f"{GPU}.productName.upperAscii().endsWith('80GB')", False),
        (f"{MEMORY}.isLessThan(quantity('40.5Gi'))", True),
        (f"false && {GPU}.numa.unheardOf()", False),
        ("device.allowMultipleAllocations", False),
        (f"{GPU}.numa + 1 == 2 && {GPU}.numa == 0x1", True),
        (rf"{GPU}.productName.matches(r'A\d+') && {GPU}.productName.contains('A\x31')", True),
        (f"['H100', 'A100'].exists(name, {GPU}.productName.contains(name))", True),
        (f"{GPU}.?absent.orValue('.?') == '.' + '?' && {GPU}[?'numa'].orValue(0) == 1", True),
        (f"cel.bind(unused, {GPU}.absent, true)", True),
        (f"[1].filter(n, {GPU}.absent == n).size() == 0 || true", True),
        (f"{GPU}.cudaComputeCapability != '8.0.0'", True),
    ],
)
def test_answers(expression, answer):
    assert selects(expression) is answer


@pytest.mark.parametrize(
    "expression",
    [
        f"{GPU}.productName.indexOf('A') == 7",
        f"string({GPU}.iommuFDEnabled) == 'false'",
        f"{GPU}.numa == 1.0",
        f"{GPU}.candidate.isLessThan(semver('1.0.0'))",
        f"{GPU}.absent == 1 || {GPU}.numa.unheardOf()",
        "device.driver ==",
        "",
        pytest.param("(" * 2000 + "true" + ")" * 2000, id="deep"),
    ],
)
def test_never_guesses(expression):
    with pytest.raises(UnsupportedError):
        selects(expression)


@pytest.mark.parametrize(
    ("expression", "driver"),
    [(f"{GPU}.numa == 1 && device.driver == 'a.b'", "a.b"), ("device.driver == 'a.b' || true", None), ("1 +", None)],
)
def test_a_class_has_a_driver_only_if_its_selector_requires_one(expression, driver):
    assert cel.required_driver(expression) == driver
