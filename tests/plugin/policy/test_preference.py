import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceplugin.model.atoms import Atom
from deviceplugin.model.sharing import Share
from deviceplugin.plugin.policy.answer import answer
from deviceplugin.plugin.policy.offer import Device, Resource
from deviceplugin.plugin.policy.preference import Preference
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for

POLICIES = ("distributed", "packed")


def device(name, mode="none", replicas=0, fault=None, parent=None):
    atom = Atom(parent, 1, 0) if parent else Atom(name)
    ids = Share(atom=str(atom), device=name, resource="nvidia.com/gpu", mode=mode, replicas=replicas).ids
    return dict.fromkeys(
        ids, Device(id=name, atom=atom, cdi_name=name, runtime_name=name, nodes=(), numa=None, fault=fault, mode=mode)
    )


def resource(*devices, policy="distributed", links=()):
    listed = {key: value for one in devices for key, value in one.items()}
    return Resource(
        name="nvidia.com/gpu",
        devices=listed,
        settings=Settings(shared_allocation_policy=policy),
        control_nodes=(),
        classes=frozenset(),
        links=links,
    )


def shared(mode, policy, names="ABC"):
    return resource(*(device(name, mode, 4) for name in names), policy=policy)


def choose(offered, size, *, busy="", required=""):
    """`busy` has a letter for each replica that is taken. Returns such a letter for each chosen ID."""
    taken = {f"{name}::{n}" for name, count in Counter(busy).items() for n in range(count)}
    available = [key for key in reversed(offered.devices) if key not in taken]
    return "".join(sorted(key[0] for key in Preference(offered).choose(available, required.split(), size)))


@given(st.data(), st.sampled_from(POLICIES))
def test_any_request(data, policy):
    """Whatever is asked of whatever mix, the answer is one that Allocate accepts, or empty only if there is none."""
    kinds = st.sampled_from([("none", 0), ("time-slicing", 2), ("mps", 3)])
    faults = st.sampled_from([None, None, "lost"])
    devices = [device(name, *data.draw(kinds), data.draw(faults)) for name in "ABCD"]
    offered = resource(*devices, policy=policy, links=(("A", "C", 110), ("A", "gone", 10)))
    available = [key for key in [*offered.devices, "unknown"] if data.draw(st.integers(0, 3)) < 3]
    required = data.draw(st.lists(st.sampled_from(list(offered.devices)), max_size=2))
    size = data.draw(st.sampled_from([2, 3, 1, 4, 5, 0, -1, 2**31 - 1]))
    usable = {key for key in available if key != "unknown" and not offered.devices[key].fault} | set(required)

    def is_valid(ids):
        used = {offered.devices[key] for key in ids}
        return set(required) <= set(ids) <= usable and (len(used) == 1 or all(one.mode != "mps" for one in used))

    if chosen := Preference(offered).choose(available * 2, required, size):
        assert len(chosen) == len(set(chosen)) == size
        assert is_valid(chosen)
        answer(offered, chosen, "id")
    elif 0 < size <= len(usable):
        assert not any(map(is_valid, combinations(usable, size)))


def test_unknown_and_unhealthy():
    """Unknown and unhealthy IDs are passed over, unless the container has them already."""
    preference = Preference(resource(device("A", fault="lost"), device("B"), device("C")))
    assert preference.choose("XAC", [], 1) == ["C"]
    assert preference.choose("XAC", [], 2) == []
    assert preference.choose("XABC", "XA", 3) == ["X", "A", "B"]


def test_links():
    """Whole GPUs go by their links, among those that are free and healthy and with those that are required."""
    links = (("A", "D", 230), ("C", "B", 110), ("A", "E", 900))
    offered = resource(*map(device, "ABCD"), device("E", fault="lost"), links=links)
    assert choose(offered, 2) == "AD"
    assert choose(offered, 2, required="B") == "BC"
    assert Preference(offered).choose("ABC", [], 2) == ["B", "C"]


@pytest.mark.parametrize(
    ("mode", "policy", "size", "busy", "required", "expected"),
    [
        ("time-slicing", "distributed", 1, "AAB", "", "C"),
        ("time-slicing", "distributed", 2, "AAABBB", "", "AC"),
        ("time-slicing", "distributed", 5, "AABB", "", "ABCCC"),
        ("time-slicing", "distributed", 2, "BBBBCCCC", "", "AA"),
        ("time-slicing", "distributed", 2, "BBCCC", "A::0", "AB"),
        ("time-slicing", "packed", 1, "ABB", "", "B"),
        ("time-slicing", "packed", 3, "BBC", "", "BBC"),
        ("time-slicing", "packed", 2, "", "C::0", "CC"),
        ("time-slicing", "packed", 2, "A", "C::0", "AC"),
        ("mps", "distributed", 1, "AB", "", "C"),
        ("mps", "distributed", 2, "AABCC", "", "BB"),
        ("mps", "packed", 2, "AAABCC", "", "CC"),
        ("mps", "distributed", 3, "B", "B::3", "BBB"),
        ("mps", "distributed", 2, "BBB", "B::3", ""),
        ("mps", "distributed", 2, "AAABBBCCC", "", ""),
    ],
)
def test_replicas(mode, policy, size, busy, required, expected):
    """`distributed` takes distinct devices by lowest load, `packed` the highest load, and MPS stays on one GPU."""
    assert choose(shared(mode, policy), size, busy=busy, required=required) == expected


def test_mixed():
    """A whole GPU is a device with no load, and never shares a container with MPS."""
    assert choose(resource(device("A", "time-slicing", 4), device("B")), 1, busy="A") == "B"
    offered = resource(device("A", "mps", 4), device("B"), device("C"))
    assert choose(offered, 2) == "AA"
    assert choose(offered, 2, busy="AAA") == "BC"
    assert choose(offered, 2, required="C") == "BC"


def test_mig():
    """A MIG instance is a device of its own, whatever its parent carries."""
    instances = (device(name, "time-slicing", 4, parent=gpu) for name, gpu in ("AX", "BX", "CY"))
    assert choose(resource(*instances), 1, busy="AAAC") == "B"


def test_tegra_is_never_packed():
    """With a Jetson's GPU the policy is `distributed`, whatever is configured."""
    assert choose(shared("time-slicing", "packed", ["tegra", "A"]), 2) == "At"


def test_threads():
    """Requests that overlap, the first ones included, get the answers that they would get alone."""
    names = "ABCDEFGHIJKL"
    links = tuple((names[a], names[b], 50 - 10 * (a ^ b).bit_length()) for a, b in combinations(range(12), 2))
    offered = resource(*map(device, names), links=links)
    requests = [(names[start:], [], size) for start in range(5) for size in range(2, 7)]
    interval, preference = sys.getswitchinterval(), Preference(offered)
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(lambda request: preference.choose(*request), requests))
    finally:
        sys.setswitchinterval(interval)
    assert together == [Preference(offered).choose(*request) for request in requests]


def test_served_topology(make_node):
    """`gpuplug serve` keeps to PCIe switches and NUMA nodes on 16 GPUs, and stops naming a GPU that is lost."""
    node = make_node("v100x16")
    node.kubelet.start()
    node.start("serve")
    plugin = node.kubelet.plugin()
    ids = [listed.ID for listed in plugin.devices]
    assert plugin.prefer(ids[1:], 8) == ids[8:]
    assert plugin.prefer(ids[1:], 2) == ids[2:4]
    assert plugin.prefer(ids, 2, (ids[13],)) == [ids[13], ids[12]]
    with node.host.changing() as machine:
        machine.gpus[0].condition = "lost"
    wait_for(lambda: ids[0] not in plugin.healthy, "the fault")
    assert plugin.prefer(ids, 2) == ids[2:4]


def test_served_policy(make_node):
    """`gpuplug serve` follows the configured policy."""
    node = make_node("pcie")
    sharing = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 3}]}}
    (config := node.folder / "config.json").write_text(json.dumps({"version": "v1", "sharing": sharing}))
    node.kubelet.start()
    node.start("serve", CONFIG_FILE=str(config), SHARED_DEVICES_ALLOCATION_POLICY="packed")
    plugin = node.kubelet.plugin()
    ids = [listed.ID for listed in plugin.devices]
    assert plugin.prefer(ids[:-1], 2) == ids[-3:-1]
