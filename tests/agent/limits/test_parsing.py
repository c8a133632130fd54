import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.agent.client import assignments_text
from deviceplugin.agent.host_memory import read_host_memory
from deviceplugin.errors import BadInputError
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.limits import HostMemory, Limits, indexes, slice_name, slice_owner
from deviceplugin.parsing.quantities import parse_size

UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
RANGES = st.lists(st.tuples(st.integers(0, 500), st.integers(0, 9)), min_size=1, max_size=5)
few = settings(max_examples=30)


def limits_of(text):
    return parse_assignments(f"assignments: [{{id: a, limits: {text}}}]".encode(), "f")[0][0].limits


@few
@given(st.integers(0, 10**6), st.sampled_from(sorted(UNITS)))
def test_quantities(number, unit):
    """Binary and decimal units, and fractions, mean what they do in Kubernetes."""
    assert parse_size(f"{number}{unit}") == number * UNITS[unit]
    assert parse_size(f"{number}.5{unit}") == (2 * number + 1) * UNITS[unit] // 2


@few
@given(RANGES, st.integers(10, 10**6), st.integers(1 << 20, 1 << 60), st.integers(1, 999))
def test_a_request_survives_its_file(ranges, millis, memory, pages):
    """A list names exactly its ranges, and the agent reads the limits that the command wrote."""
    text = ",".join(f"{low}-{low + more}" if more else str(low) for low, more in ranges)
    assert indexes(text) == {low + step for low, more in ranges for step in range(more + 1)}
    limits = Limits(text, millis, memory, text, ((2 << 20, pages), (1 << 30, 1)))
    request = Assignment(id="a", devices=("GPU-1",), limits=limits, generation="1")
    assert parse_assignments(assignments_text(request), "f")[0][0].limits == limits


@few
@given(st.text("ax2d0-_.", min_size=1, max_size=12))
def test_slice_names(name):
    """No id nests its slice in another's, and a cgroup path gives the id back."""
    assert slice_name(name).count("-") == 2
    assert slice_owner(f"0::/gpuplug.slice/gpuplug-alloc.slice/{slice_name(name)}/run-1.scope") == name


def test_spellings():
    """Keys take any letter case, lists take spaces, and empty limits are none."""
    found = limits_of('{cpus: "0-3, 8", cpumillis: 4000, memory: 64Gi, mems: 0, hugepages: {1Gi: 8}}')
    assert found == Limits("0-3,8", 4000, 64 << 30, "0", ((1 << 30, 8),))
    assert limits_of("{}") is limits_of("{memory: }") is None


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{cpus: 0-3,8}", "quote a list that has a comma"),
        ("{cpus: 0,2-3, memory: 1Gi}", "quote a list that has a comma"),
        ("{cpus: 1 2}", "cpus is '1 2'"),
        ("{mems: 3-1}", "mems is '3-1'"),
        ("{cpus: [0, 1]}", "one value"),
        ("{memory: 512m}", "memory is '512m'"),
        ("{memory: 64}", "with a unit"),
        ("{memory: 1Gi, Memory: 2Gi}", "memory twice"),
        ("{memroy: }", "unknown key 'memroy'"),
        ("{cpuMillis: 0.5}", "a whole number"),
        ("{cpuMillis: 0}", "10 or more"),
        ("{hugepages: {3Mi: 1}}", "a size like 2Mi"),
        ("{hugepages: {2Mi: 1, 2048Ki: 2}}", "a size twice"),
        ("64Gi", "must be a mapping"),
    ],
)
def test_bad_limits(text, complaint):
    """A limit that could be misread is an error that names its place."""
    with pytest.raises(BadInputError, match=rf"assignments\[0\]: .*{re.escape(complaint)}"):
        limits_of(text)


def test_host_memory(tmp_path):
    """A kernel without NUMA has one node, and a missing meminfo is unknown."""
    assert isinstance(read_host_memory(str(tmp_path)), Unknown)
    for name, text in {
        "proc/meminfo": "MemTotal:   4096 kB\nMemFree: 1 kB\n",
        "sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages": "1\n",
        "sys/devices/system/cpu/online": "0-3,8\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert read_host_memory(str(tmp_path)) == HostMemory(4 << 20, {2 << 20: 1}, {0: {2 << 20: 1}}, "0-3,8", "0")
