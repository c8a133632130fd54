"""The leader's reconciles and calls, in this process, on a fabric in memory."""

import pytest
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.fabric.calls import Calls, Lister
from deviceplugin.fabric.leader import Leader
from deviceplugin.fabric.status import fabric_status
from deviceplugin.fabric.types import Attachment, FabricConfig, FabricError, FabricGpu, Pool
from deviceplugin.kube.lease import Election
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for

UUID = "GPU-5f1c0000-0000-4000-8000-00000000000a"
ATTACHING = Attachment(
    version=1,
    pool="fabric.rack",
    device=UUID.lower(),
    gpu="0",
    uuid=UUID,
    node="node",
    token="t",
    phase="attaching",
    since=0,
)
NEVER = 86400


class Fabric:
    def __init__(self):
        self.state, self.node, self.times_out = "free", None, False

    def list(self):
        return (FabricGpu(id="0", uuid=UUID, state=self.state, node=self.node),)

    def attach(self, _gpu, node):
        if self.times_out:
            self.state = "busy"
            raise FabricError("timed out")
        self.state, self.node = "attached", node


def nothing():
    pass


def lead(api, may_act=lambda: True, wake=nothing):
    """Until the leader has the fabric's list, and then for one more reconcile."""
    config = FabricConfig(("true",), (Pool("rack", {"rack": "1"}),))
    leader = Leader(Settings(fabric_poll=NEVER), config, Fabric(), api.client, may_act, wake)
    wait_for(lambda: (leader.reconcile(), leader.report.states)[1], "the list")
    leader.reconcile()
    return leader


def test_a_call_that_fell_into_a_gap_of_the_lease_is_made_again():
    fabric, leads = Fabric(), iter([False, True])
    calls = Calls(fabric, Lister(fabric, NEVER, nothing), lambda: next(leads), nothing)
    wait_for(lambda: (calls.make([ATTACHING]), fabric.node)[1], "the attach")


def test_the_fabric_is_listed_again_after_a_call_that_failed():
    fabric = Fabric()
    lister, fabric.times_out = Lister(fabric, NEVER, nothing), True
    wait_for(lambda: lister.latest[0], "the first list")
    Calls(fabric, lister, lambda: True, nothing).make([ATTACHING])
    wait_for(lambda: lister.latest[0][0].state == "busy", "the next list")


@pytest.mark.parametrize(
    ("listed", "failure", "state"),
    [
        ({"state": "attached", "node": "node"}, "", "free"),
        ({"state": "attached", "node": "node", "restriction": "in the state 'Updating'"}, "", "busy"),
        ({"state": "attached", "node": "another client's"}, "the fabric refuses", "attached"),
    ],
)
def test_a_detach_frees_only_a_gpu_that_nothing_else_keeps(listed, failure, state):
    fabric, record = Fabric(), replace(ATTACHING, phase="detaching", failure=failure)
    fabric.list, fabric.detach = lambda: (FabricGpu(id="0", uuid=UUID, **listed),), lambda *_: None
    lister = Lister(fabric, NEVER, nothing)
    wait_for(lambda: lister.latest[0], "the first list")
    (calls := Calls(fabric, lister, lambda: True, nothing)).make([record])
    wait_for(lambda: calls.outcome(record).state == "done", "the detach")
    assert lister.latest[0][0].state == state


def test_a_deposed_leader_touches_neither_slices_nor_requests(api):
    requests = {"gpuplug.dev/fabric": "the new leader's"}
    api.patch_node({"annotations": requests})
    lead(api, may_act=lambda: False)
    assert (api.objects["resourceslices"].items, api.node["annotations"]) == ({}, requests)


def test_with_the_gate_off_nothing_is_published(api):
    def drop(body):
        for device in body["spec"].get("devices", ()):
            device.pop("bindingConditions")

    api.objects["resourceslices"].admit = drop
    (problem,) = lead(api).report.problems
    assert "DRADeviceBindingConditions" in problem and not api.objects["resourceslices"].items


def test_status_calls_no_gpu_free_when_it_looks_in_the_wrong_namespace(api):
    lead(api)
    election = Election(api.client, "theirs", "gpuplug-fabric", "leader", 15, nothing)
    election.resign()
    (gpu,) = fabric_status(api.client, "theirs").gpus
    assert (gpu.id, gpu.state) == (UUID, "free")
    with pytest.raises(GpuplugError, match="set --fabric-namespace"):
        fabric_status(api.client, "gpuplug-fabric")
