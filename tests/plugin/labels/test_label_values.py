"""The names and values of NVIDIA's feature discovery, and what the agent makes of them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from deviceplugin.agent.node import health_changes
from deviceplugin.daemon.label_writer import OUR_LABELS, label_patch
from deviceplugin.kube.api import Node
from deviceplugin.model.inventory import Gpu, Inventory, MigInstance
from deviceplugin.model.report import PluginReport
from deviceplugin.model.sharing import Replication, Sharing
from deviceplugin.plugin.policy.labels import labels
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import wanted_shapes

VALID = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")
A100 = Gpu(
    id="",
    index="",
    name="NVIDIA A100 (PCIe)  40GB",
    memory_bytes=40 << 30,
    compute_capability=(8, 0),
    pci_class="0x030200",
)
NAME = "NVIDIA-A100-PCIe-40GB"


def split(*profiles):
    parts = (
        MigInstance(
            uuid=f"MIG-{n}", index=f"0:{n}", gi=n, ci=0, profile=p, capability_nodes=(), attributes=(("memory", 4864),)
        )
        for n, p in enumerate(profiles)
    )
    return replace(A100, mig_capable=True, mig_enabled=True, instances=tuple(parts))


def shared(mode, resource="gpu", **others):
    return Sharing(mode, replications=(Replication(f"nvidia.com/{resource}", 4),), **others)


def labelled(*gpus, **settings):
    """Without the domain. As in the plugin, hardware that does not fit the config is labelled too."""
    gpus = tuple(replace(gpu, id=f"GPU-{n}", index=str(n)) for n, gpu in enumerate(gpus))
    inventory = Inventory(
        platform="nvml", gpus=gpus, driver_version="570.124.06", cuda_version="12.8", machine="Super Server (X12)"
    )
    fits = settings.pop("fits", True)
    shapes = wanted_shapes(inventory, Settings(**settings))[0] if fits else {gpu.id: () for gpu in gpus}
    found = labels(inventory, shapes, Settings(**settings))
    return {key.removeprefix("nvidia.com/"): value for key, value in found.items()}


def test_plain_node():
    """Two whole GPUs get exactly NVIDIA's labels."""
    assert labelled(A100, A100) == {
        "gpu.product": NAME,
        "gpu.count": "2",
        "gpu.memory": "40960",
        "gpu.family": "ampere",
        "gpu.replicas": "1",
        "gpu.sharing-strategy": "none",
        "gpu.compute.major": "8",
        "gpu.compute.minor": "0",
        "gpu.machine": "Super-Server-X12",
        "gpu.mode": "compute",
        "cuda.driver-version.major": "570",
        "cuda.driver-version.minor": "124",
        "cuda.driver-version.revision": "06",
        "cuda.driver-version.full": "570.124.06",
        "cuda.driver.major": "570",
        "cuda.driver.minor": "124",
        "cuda.driver.rev": "06",
        "cuda.runtime-version.major": "12",
        "cuda.runtime-version.minor": "8",
        "cuda.runtime-version.full": "12.8",
        "cuda.runtime.major": "12",
        "cuda.runtime.minor": "8",
        "mig.capable": "false",
        "mps.capable": "false",
        "vgpu.present": "false",
    }


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        (
            [A100],
            {"sharing": shared("time-slicing")},
            {"gpu.product": f"{NAME}-SHARED", "gpu.replicas": "4", "gpu.sharing-strategy": "time-slicing"},
        ),
        (
            [A100],
            {"sharing": shared("mps", rename_by_default=True)},
            {"gpu.product": NAME, "gpu.replicas": "4", "gpu.sharing-strategy": "mps", "mps.capable": "true"},
        ),
        ([replace(A100, name="x" * 70)], {"sharing": shared("mps")}, {"gpu.product": "x" * 56 + "-SHARED"}),
        ([replace(A100, memory_bytes=None, virtual=True)], {}, {"gpu.memory": None, "vgpu.present": "true"}),
        ([replace(A100, pci_class="0x030000")], {}, {"gpu.mode": "graphics"}),
        ([replace(A100, pci_class="0x030000"), A100], {}, {"gpu.mode": "unknown"}),
        ([replace(A100, clique="ab-cd.1")] * 2 + [A100], {}, {"gpu.clique": "ab-cd.1"}),
        ([replace(A100, clique="a.1"), replace(A100, clique="a.2")], {}, {"gpu.clique": None}),
        ([replace(A100, name="T4"), A100, A100], {}, {"gpu.product": NAME, "gpu.count": "2"}),
        ([A100, A100], {"exclude_devices": ("1",)}, {"gpu.count": "1"}),
        ([split("1g.5gb")], {}, {"gpu.replicas": "0", "mig.capable": "true", "mig-1g.5gb.count": None}),
        (
            [split("1g.5gb", "1g.5gb")],
            {"mig_strategy": "single"},
            {"gpu.product": f"{NAME}-MIG-1g.5gb", "gpu.count": "2", "gpu.memory": "4864", "gpu.replicas": "1"},
        ),
        (
            [split("1g.5gb"), A100],
            {"mig_strategy": "single", "fits": False},
            {"gpu.product": f"{NAME}-MIG-INVALID", "gpu.sharing-strategy": "", "mig.strategy": "single"}
            | {"gpu.count": "0", "gpu.replicas": "0", "gpu.memory": "0"},
        ),
        (
            [split("1g.5gb", "1g.5gb", "1g.5gb+me", "")],
            {"mig_strategy": "mixed", "sharing": shared("time-slicing", "mig-1g.5gb")},
            {"gpu.product": NAME, "gpu.replicas": "0", "mig.strategy": "mixed", "mig-.count": None}
            | {"mig-1g.5gb.product": f"{NAME}-MIG-1g.5gb-SHARED", "mig-1g.5gb.count": "2", "mig-1g.5gb.replicas": "4"}
            | {"mig-1g.5gb.me.product": f"{NAME}-MIG-1g.5gb.me", "mig-1g.5gb.me.sharing-strategy": "none"},
        ),
    ],
)
def test_variants(gpus, settings, expected):
    """Sharing, MIG and odd hardware change the labels as they change NVIDIA's; None is no label."""
    found = labelled(*gpus, **settings)
    assert {key: found.get(key) for key in expected} == expected


def test_families():
    """Each compute capability has NVIDIA's name for its family."""
    families = {(1, 3): "tesla", (2, 0): "fermi", (3, 5): "kepler", (5, 2): "maxwell", (6, 1): "pascal"}
    families |= {(7, 0): "volta", (7, 5): "turing", (8, 7): "ampere", (8, 9): "ada-lovelace", (9, 0): "hopper"}
    families |= {(10, 0): "blackwell", (11, 0): "undefined", (12, 1): "blackwell", (13, 0): "rubin"}
    assert {c: labelled(replace(A100, compute_capability=c))["gpu.family"] for c in families} == families


_TEXT = st.text("aZ9-_. +/é\n", max_size=80)


@given(_TEXT, _TEXT, st.sampled_from(["none", "single", "mixed"]))
def test_always_valid(text, profile, strategy):
    """Whatever the driver and the firmware say, every name and value is valid, or the API would refuse them all."""
    gpu = replace(split(profile), id="GPU-0", name=text, clique=text)
    inventory = Inventory(platform="nvml", gpus=(gpu,), driver_version=text, cuda_version="12.8", machine=text)
    found = labels(inventory, {gpu.id: ()}, Settings(mig_strategy=strategy))
    assert found["nvidia.com/gpu.machine"]
    assert all(VALID.fullmatch(key.removeprefix("nvidia.com/")) for key in found)
    assert all(VALID.fullmatch(value) for value in found.values() if value)


def test_patch():
    """A patch removes only labels that we listed, and a Node that is right needs none."""
    node = Node("", {"a": "1", "old": "1", "nvidia.com/theirs": "1"}, {OUR_LABELS: "a,old"})
    assert label_patch(node, {"a": "1", "old": "1"}) is None
    assert label_patch(node, {"a": "2"}) == {"labels": {"a": "2", "old": None}, "annotations": {OUR_LABELS: "a"}}
    assert label_patch(node, {}) == {"labels": {"a": None, "old": None}, "annotations": {OUR_LABELS: None}}


def test_health_news():
    """A fault is news once, and its end only if a serving plugin still has the GPU."""
    gpu = "GPU-92276658-1e27-41c0-8a6a-63ec24ede6a4"
    sound, faults = PluginReport(version=1, instance="", not_ready=None, gpus={gpu: "0"}), {f"{gpu}/gi1/ci0": "Xid 48"}
    assert health_changes({}, replace(sound, faults=faults, not_ready="every GPU is lost")) == faults
    assert health_changes(faults, replace(sound, faults=faults)) == {}
    assert health_changes(faults, sound) == dict.fromkeys(faults)
    assert health_changes(faults, replace(sound, not_ready="the instances differ")) == {}
    assert health_changes(faults, replace(sound, gpus={})) == {}


def test_missing_gpus_speak_for_the_node_only_where_no_other_is():
    gone = replace(A100, name="NVIDIA L40S", fault="gone", missing=True)
    found = labelled(gone, gone, A100)
    assert (found["gpu.product"], found["gpu.count"]) == (NAME, "1")
    assert labelled(gone, gone)["gpu.product"] == "NVIDIA-L40S"
    assert labelled(A100, replace(A100, fault="hung", missing=True, timed_out=True))["gpu.count"] == "2"
