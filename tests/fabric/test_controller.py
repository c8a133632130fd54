"""The controller, the agent and the DRA driver as processes, on a simulated fabric."""

import contextlib

import pytest

from deviceplugin.simulation.kubelet import wait_for
from tests.fabric.rig import POOL, FabricRig


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda host, **options: stack.enter_context(FabricRig.temporary(host, **options))


def test_a_gpu_comes_for_a_claim_is_never_the_nodes_own_and_goes_when_free(make_rig):
    rig = make_rig("t4", gpus=2)
    listed = []
    rig.kubelet.on_list, write_checkpoint = (
        lambda: (listed.extend(rig.kubelet.plugin().healthy), write_checkpoint()),
        rig.kubelet.on_list,
    )
    rig.start_node()
    rig.start("fabric")
    rig.publishes(*rig.names)
    device = rig.devices()[rig.names[0]]
    assert (device["bindsToNode"], device["attributes"]["architecture"]) == (True, {"string": "Ada Lovelace"})

    rig.wait_condition(admin := rig.allocate(1, adminAccess=True), "Ready", "False", "admin access moves no GPU")
    rig.wait_condition(claim := rig.allocate(1), "Ready")
    rig.wait_condition(admin, "Ready")
    rig.delete(admin)
    assert rig.prepare(claim)[0].pool_name == POOL
    assert f"/dev/nvidia{rig.card(1).minor}" in rig.nodes(claim, rig.names[1])
    assert "attached by the fabric" in rig.cli("hold", "x", "--gpu", rig.uuids[1], code=1).output
    assert f"{rig.uuids[1]} of pool {POOL}: present" in rig.cli("status").stdout

    rig.unprepare(claim)
    rig.delete(claim)
    rig.at_rest()
    assert rig.moves() == [("attach", "gpu-1", "done", None), ("detach", "gpu-1", "done", None)]
    assert set(listed) == set(rig.gpus) == {gpu.id for gpu in rig.status().gpus}
    assert sorted(rig.devices()) == sorted(rig.names)
    not_journaled = (event for event in rig.api.events if "annotations" not in event["metadata"])
    assert [event["reason"] for event in not_journaled] == ["FabricGpuAttached", "FabricGpuDetached"]


def test_a_gpu_with_another_uuid_fails_the_claim_and_goes_to_nobody(make_rig):
    rig = make_rig("empty", gpus=1)
    rig.fabric.inject("wrong-uuid", "gpu-0")
    rig.start_node()
    rig.start("fabric", GPUPLUG_FABRIC_DEADLINE="4")
    rig.publishes(*rig.names)
    rig.wait_condition(rig.allocate(0), "Failed", words="has appeared in its place; check `uuids`")
    assert not rig.devices()
    wait_for(lambda: rig.phases() == {"gpu-0": "resting"} and not rig.fabric.attached(), "the detach")
    assert not [name for name, connection in rig.kubelet.connections.items() if connection.healthy]
