"""Consumable shares. A second GPU shows that the scheduler goes on to it when the first is full."""

from collections import Counter

import pytest

from tests.e2e.cluster import HERE, SHARES, wait_for
from tests.e2e.dra import claimant

pytestmark = pytest.mark.cluster(SHARES)

HOST = HERE / "hosts/pair.yaml"
GPUS = "gpu-0", "gpu-1"
GATE = "--feature-gates", "ConsumableShares=true"
DRIVER_FLAGS = *GATE, "--consumable-shares", "memory"


def assert_two_on_each_gpu_and_one_waits(dra, names):
    placed = [name for name in names if dra.is_placed(name)]
    for name in placed:
        dra.node.wait_running(name)
    seen = {name: dra.node.gpu_nodes(name) for name in placed}
    assert Counter(path for paths in seen.values() for path in paths) == {"/dev/nvidia0": 2, "/dev/nvidia1": 2}

    (waiting,) = set(names) - set(placed)
    dra.node.delete_pod(placed[0])
    dra.node.wait_running(waiting)
    assert dra.node.gpu_nodes(waiting) == seen[placed[0]]


def test_two_claims_of_16_gib_fit_a_gpu_of_40(dra):
    dra.apply_example("shares")
    names = [f"share-{number}" for number in range(1, 6)]
    dra.node.apply(*(claimant(name, template="gpu-16gi") for name in names[2:]))
    assert_two_on_each_gpu_and_one_waits(dra, names)


def test_ordinary_claims_take_one_share_each(dra):
    assert dra.driver.stop() == 0
    dra.start_driver(*GATE, "--consumable-shares", 2)
    wait_for("shares on both GPUs", lambda: all("shares" in dra.devices().get(g, {}).get("capacity", ()) for g in GPUS))
    dra.apply_example("claim-per-pod")
    names = [f"own-gpu-{number}" for number in range(1, 6)]
    dra.node.apply(*(claimant(name, template="one-gpu") for name in names[2:]))
    assert_two_on_each_gpu_and_one_waits(dra, names)
