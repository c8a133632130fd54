"""GPUs that come to DRA and leave it."""

import pytest
from msgspec.structs import replace

from deviceplugin.model.attributes import Placement
from deviceplugin.model.claims import Claim, Result
from tests.agent.planner.dra_world import DraWorld, dra_binding
from tests.agent.planner.test_moves import edit
from tests.agent.planner.world import IDS, M1, M2, A, B, binding, hold


@pytest.fixture
def world():
    world = DraWorld()
    edit(world, unassigned="dra")
    return world


def started(world, cell, **options):
    pod = world.schedule(cell, **options)
    world.work()
    assert pod.running
    return pod


def test_a_hold_evicts_every_pod_of_the_claim_and_no_other(world):
    first, _, _ = started(world, A), started(world, B), started(world, A, admin=True)
    later = started(world, A, claim=world.claim_of(first))
    edit(world, hold("x", A), seconds=8)
    assert world.evicted == [first, later] and world.state("x") == ["bound"]


@pytest.mark.parametrize(("device", "is_bound"), [("placeholder-0-0", True), ("gpu-9", False)])
def test_a_claim_on_an_unknown_device_blocks_a_hold_unless_that_is_a_placeholder(world, monkeypatch, device, is_bound):
    claim, usage = Claim("u", "ml/stuck", (Result("r", "node", device),), node="node"), world.usage
    monkeypatch.setattr(world, "usage", lambda: replace(usage(), claims=(claim,)))
    edit(world, hold("x", A), seconds=8)
    assert (world.state("x") == ["bound"]) == is_bound


def test_unassigned_waits_for_pods_and_a_binding_evicts_them(world):
    pod = started(world, A)
    edit(world, unassigned="kubernetes", seconds=400)
    assert not world.evicted and not world.ledger.alarms and world.believed == set(IDS) - {A}
    edit(world, binding("k", A), seconds=8)
    assert world.evicted == [pod] and world.believed == set(IDS)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"lagging": {"slices"}}, "PluginNotAcknowledged"),
        ({"driver": "stale"}, "PluginNotAcknowledged"),
        ({"down": {"claims.json"}}, "ClaimsFileUnreadable"),
    ],
)
def test_an_idle_gpu_stays_while_dra_may_have_it(world, trouble, reason):
    vars(world).update(trouble)
    edit(world, hold("x", A), seconds=20)
    assert world.state("x") == ["waiting"] and world.reasons() == {reason}


def test_a_pod_that_was_scheduled_in_time_still_starts(world):
    world.lagging = {"claims"}
    pod = world.schedule(A)
    edit(world, hold("x", A, if_busy="wait"))
    world.work()
    assert pod.running and world.state("x") == ["waiting"]


def test_a_pod_that_is_scheduled_as_the_move_ends_never_starts(world):
    world.lagging = {"scheduler"}
    world.meanwhile = lambda: (world.schedule(A), world.work())
    edit(world, hold("x", A))
    assert [pod.running for pod in world.pods] == [False] and world.state("x") == ["bound"]


def test_a_claim_that_waits_for_a_gpu_does_not_keep_it_from_dra(world):
    """After a lost ledger it starts as the plugin's, and claims are read because another GPU leaves DRA."""
    started(world, B)
    world.lagging = {"claims"}
    pod = world.schedule(A)
    world.lose_ledger()
    edit(world, hold("x", B, if_busy="wait"))
    world.work()
    assert pod.running


def test_a_lost_ledger_is_not_rebuilt_from_a_move_that_had_ended(world):
    edit(world, unassigned="kubernetes", seconds=0)
    world.crash_in = 1  # after the ledger, before the records are dropped
    world.tick(1.1)
    world.reconcile()
    world.tick(0)
    assert world.releases
    world.admit(A)
    world.lose_ledger()
    edit(world, unassigned="dra")
    assert world.published == set(IDS) - {A}


def test_a_lost_ledger_is_not_rebuilt_from_a_prepare_that_may_be_refused(world):
    world.lagging = {"claims"}
    world.schedule(A)
    world.work(2)  # It has passed its first check of the ledger.
    world.lose_ledger()
    world.tick(0)
    world.admit(A)
    world.work(1)
    world.run()
    assert "ml/claim-" in world.status.problems[0]
    world.work()
    world.run(3)
    assert world.published == set(IDS) - {A}


def test_a_lost_ledger_gives_dra_no_instance_beside_one_made_for_a_claim(world):
    edit(world, binding("k", M1))
    world.admit(M1)
    started(world, M2)
    ((name, record),) = world.records.items()
    world.records[name] = replace(record, devices=(replace(record.devices[0], placement=Placement(9, 4, 4)),))
    world.lose_ledger()
    world.run(20)
    assert not world.evicted and (world.believed, world.published) == ({M1}, {A, B, M2})


def test_a_gpu_that_was_forced_from_a_claim_returns_through_dra(world):
    pod = started(world, A)
    edit(world, hold("x", A, force=True, if_busy="wait"))
    assert world.state("x") == ["bound"]
    edit(world, dra_binding("d", B), unassigned="kubernetes")
    assert (world.believed, world.published) == ({M1, M2}, {B})
    world.finish(pod)
    world.run(3)
    assert A in world.believed
