"""Expiry, counts, the queue, cordons and objects, each on the node in memory."""

import pytest
from msgspec.structs import replace

from deviceplugin.agent.forecast import keeps_pods_off
from deviceplugin.agent.planner import actions
from deviceplugin.agent.planner.picking import pick
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import report as status_of
from deviceplugin.model.report import PluginReport
from deviceplugin.model.usage import gpu_uses
from tests.agent.planner.shared_world import SharedWorld
from tests.agent.planner.world import FOLDER, M1, M2, MAIN, A, B, M, binding, hold

HOUR = 3600
REPORT = PluginReport(version=1, instance="plugin", not_ready=None, gpus={A: "0"})


@pytest.fixture
def world():
    world = SharedWorld()
    world.run(3)
    return world


def ask(world, *assignments, seconds=3):
    world.write(*assignments)
    world.run(seconds)


def create(world, assignment):
    found = world.create(assignment)
    world.run(3)
    return found


def messages(world, kind):
    return [event.message for event in world.journal if event.type == kind]


def conditions(found):
    return {condition.type: (condition.status, condition.reason) for condition in found.status.conditions}


def test_a_hold_is_warned_of_and_expires_from_its_bind(world):
    """The wait for a pod does not count, the warning comes once, and the workload keeps the GPU."""
    pod = world.admit(A)
    ask(world, hold("x", A, if_busy="wait", expires_after=2 * HOUR), seconds=100)
    world.finish(pod)
    world.run(3)
    job, end = world.start_workload("x"), world.status.assignments[0].expires_at
    assert 2 * HOUR + 100 < end < 2 * HOUR + 110
    world.run(end - world.clock - 601)
    assert not world.events("HoldExpiring")
    world.run(2)
    world.reboot()
    world.workloads.append(job)
    world.run(598)
    assert len(world.events("HoldExpiring")) == 1 and "x" in world.specs
    world.run(2)
    assert len(world.events("HoldExpired")) == 1 and not world.specs and A not in world.believed
    world.workloads.clear()
    world.run(6)
    assert A in world.believed and [(e.id, e.reason) for e in world.status.ended] == [("x", "expired")]


@pytest.mark.parametrize(
    ("edit", "state"),
    [
        ({"reason": "another"}, []),
        ({"expires_after": 5}, []),
        ({"expires_after": 60}, ["bound"]),
        ({"expires_after": None}, ["bound"]),
        ({"requested_at": 99.0}, ["bound"]),
        ({"devices": (B,)}, ["bound"]),
    ],
)
def test_an_expired_hold_returns_only_as_a_new_request(world, edit, state):
    """Another edit of its file, or a time in which that was unreadable, does not take the GPU again."""
    request = hold("x", A, expires_after=10)
    ask(world, request, seconds=20)
    world.unreadable = {MAIN}
    world.run(1)
    world.unreadable = set()
    ask(world, replace(request, **edit))
    assert world.state("x") == state


def test_a_lost_ledger_keeps_the_end(world):
    """The spec records the bind."""
    ask(world, hold("x", A, expires_after=100), seconds=50)
    end = world.status.assignments[0].expires_at
    world.lose_ledger()
    world.run(3)
    assert world.status.assignments[0].expires_at == end


def test_a_count_takes_idle_gpus_and_evicts_nobody(world):
    world.admit(A)
    ask(world, hold("x", count=1), hold("y", count=1), hold("z", count=3, queue=True))
    assert world.specs["x"].atoms == (B,) and not world.evicted
    assert world.state("y") == world.state("z") == ["too-few-idle"]
    assert "GPU 0: pod ml/pod-" in world.ledger.refusals["y"].message


def test_a_count_picks_again_when_a_pod_slips_in(world):
    world.admit(A, slowly=True)
    ask(world, hold("x", count=1), seconds=0)
    assert world.ledger.allocations["x"].atoms == (A,)
    world.run(5)
    assert world.specs["x"].atoms == (B,) and A in world.believed and not world.evicted


def test_a_count_that_cannot_pick_again_still_evicts_nobody(world):
    world.admit(A, slowly=True)
    ask(world, hold("x", count=1), seconds=0)
    world.unreadable = {MAIN}
    world.run(30)
    assert world.ledger.allocations["x"].atoms == (A,) and not world.evicted


@pytest.mark.parametrize("source", ["api", "checkpoint", "nvml"])
def test_unknown_is_not_idle(world, source):
    """A count then waits, and neither picks nor is refused."""
    world.down = {source}
    ask(world, hold("x", count=1))
    assert not world.ledger.allocations and "is down" in world.status.assignments[0].waiting_for[0].message
    world.down = set()
    world.run(3)
    assert world.state("x") == ["bound"]


def test_picked_gpus_lie_well_together():
    links = (("a", "c", 100), ("b", "d", 100), ("a", "b", 10), ("c", "d", 10))
    assert pick("abcd", (), 2, links) == ("a", "c")
    assert pick("abcd", ("d",), 2, links) == ("b", "d")


@pytest.mark.parametrize("wanted", [{"devices": (A,)}, {"devices": (A,), "if_busy": "refuse"}, {"count": 1}])
def test_the_queue_keeps_its_order(world, wanted):
    """The file's order does not count, a restart loses nothing, and the next waits for the workload before it."""
    world.admit(B)
    first, second, third = hold("first", A), replace(hold("second", queue=True), **wanted), hold("third", A, queue=True)
    ask(world, first, second)
    ask(world, third, second, first, hold("late", A))
    assert {a.id: a.queue_position for a in world.status.assignments if a.queue_position} == {"second": 1, "third": 2}
    assert world.state("late") == ["overlap"]
    world.start_workload("first")
    world.restart_agent()
    ask(world, third, second)
    assert not world.specs
    world.workloads.clear()
    world.run(10)
    assert list(world.specs) == ["second"]
    ask(world, third)
    assert list(world.specs) == ["third"] and len(world.events("HoldQueued")) == 2


def test_a_queued_hold_disturbs_no_pod_and_is_not_overtaken(world):
    world.admit(B)
    ask(world, hold("first", A), hold("both", A, B, queue=True), hold("late", B), seconds=10)
    assert B in world.believed and not world.evicted
    assert "both is queued" in world.ledger.refusals["late"].message


def test_nothing_queues_behind_a_binding(world):
    ask(world, binding("pods", A), hold("x", A, queue=True))
    assert world.state("x") == ["overlap"]


def test_a_cordon_passes_the_queue(world):
    rest = hold("next", A, queue=True), hold("cordon", A, cordon=True, if_busy="wait")
    ask(world, hold("first", A), rest[0])
    ask(world, hold("first", A), *rest)
    ask(world, *rest)
    assert list(world.specs) == ["cordon"]


def test_a_cordon_waits_without_an_alarm_until_it_is_drained(world):
    """The eviction then names it."""
    pod = world.admit(A, budget=True)
    ask(world, hold("x", A, cordon=True, if_busy="wait"), seconds=400)
    assert A not in world.believed and not world.ledger.alarms and not world.last.best_effort
    world.write(hold("x", A, cordon=True, reason="fan noise"))
    world.reconcile()
    (eviction,) = (action for action in world.last.best_effort if isinstance(action, actions.Evict))
    assert (eviction.pod.uid, eviction.cause.reason, eviction.atom) == (pod.uid, "fan noise", A)


@pytest.mark.parametrize(
    "assignment",
    [
        hold("x", A, count=1),
        hold("x", count=1, force=True),
        binding("x", A, expires_after=5),
        hold("x", A, reason="r" * 513),
    ],
)
def test_terms_that_do_not_go_together_are_refused(world, assignment):
    ask(world, assignment)
    assert world.state("x") == ["invalid-assignment"]


def test_an_object_outlasts_its_workload(world):
    found = create(world, hold("x", A))
    assert found.status.phase == "Bound" and conditions(found)["Bound"] == ("True", "Bound")
    world.start_workload("x")
    world.delete("x")
    world.run(10)
    assert found.status.phase == "Releasing" and "still runs" in found.status.waiting_for[0].message
    world.workloads.clear()
    world.run(6)
    assert not world.objects and A in world.believed


def test_an_outage_ends_no_hold_and_stops_no_expiry(world):
    """Also through a reboot. The queue moves on, and the expired object is deleted afterwards."""
    for request in (hold("x", A, expires_after=100), hold("y", B), hold("z", A, queue=True)):
        create(world, request)
    world.watch = "lost"
    world.reboot()
    world.run(200)
    assert sorted(world.specs) == ["y", "z"] and not world.ledger.alarms
    world.watch = "live"
    world.run(3)
    assert sorted(world.objects) == ["y", "z"]


def test_an_object_can_be_released_on_the_node_during_an_outage(world):
    create(world, hold("x", A))
    world.watch = "lost"
    world.release_on_the_node("x", "root")
    world.run(3)
    assert A in world.believed
    world.watch = "live"
    world.run(3)
    assert not world.objects and not world.specs


def test_a_bad_edit_of_an_object_keeps_its_hold(world):
    found = create(world, hold("x", A))
    world.edit("x", garbled=True)
    world.run(3)
    assert found.status.phase == "Bound" and conditions(found)["Accepted"] == ("False", "InvalidAssignment")


def test_an_id_stays_with_the_source_that_had_it(world):
    """Neither a file nor an object takes over the other's hold."""
    ask(world, hold("x", A))
    late = create(world, hold("x", A))
    assert late.status.phase == "Refused" and MAIN in late.status.conditions[0].message
    create(world, hold("y", B))
    world.write(hold("y", M), path=f"{FOLDER}/y.yaml")
    world.run(3)
    assert world.specs["y"].assignment.source == "gpuhold/y" and "used in gpuhold/y" in world.status.problems[0]


def test_what_others_do_to_a_hold_is_journaled(world):
    """The requester's own edits are not."""
    create(world, hold("x", A, requested_by="team-a"))
    for user, length in (("team-a", 50), ("team-b", 60), ("", 70)):
        world.edit("x", changed_by=user, expires_after=length)
        world.run(1)
    world.delete("x", by="team-b")
    world.run(3)
    changes = [f"{who} changed expiresAfter in the hold of team-a" for who in ("team-b", "somebody")]
    assert messages(world, "HoldChanged") == changes
    assert messages(world, "HoldEnded") == ["team-b ended the hold of team-a"]


def test_an_object_that_was_refused_its_id_stays_refused(world):
    """Until it is edited. Otherwise the end of the other hold would evict a pod."""
    world.admit(B)
    ask(world, hold("x", A))
    found = create(world, hold("x", B))
    world.watch = "lost"
    ask(world)
    world.watch = "live"
    world.run(10)
    assert found.status.phase == "Refused" and not world.evicted
    world.edit("x", reason="again")
    world.run(10)
    assert found.status.phase == "Bound"


def test_an_edit_that_is_seen_after_the_expiry_revives_no_object(world):
    create(world, hold("x", A, expires_after=100))
    world.watch = "lost"
    world.edit("x", expires_after=150)
    world.run(200)
    world.admit(A)
    world.watch = "live"
    world.run(10)
    assert not world.objects and not world.evicted


def test_no_pod_is_evicted_for_an_object_that_may_be_deleted(world):
    pod = world.admit(A, budget=True)
    create(world, hold("x", A))
    world.watch, pod.budget = "lost", False
    world.run(30)
    assert not world.evicted
    world.watch = "live"
    world.run(10)
    assert world.evicted == [pod]


def test_the_queue_outlasts_a_gpu_that_is_away(world):
    """As when the hold ahead gives it to a virtual machine, and is released before that has ended."""
    ask(world, hold("vm", A))
    world.vfio = frozenset({"0000:0a:00.0"})
    ask(world, hold("vm", A), hold("next", A, queue=True))
    ask(world, hold("next", A, queue=True))
    assert world.status.assignments[0].waiting_for[0].message == f"queued: {A} is bound to vfio-pci"
    world.vfio = frozenset()
    world.run(3)
    assert world.state("next") == ["bound"]


def test_a_queued_cordon_keeps_pods_off_the_rest_of_its_gpu(world):
    """Its pod keeps running. Nor does the GPU return to the pods while the cordon cannot be admitted."""
    world.admit(M2)
    cordon = hold("cordon", M, cordon=True, if_busy="wait")
    ask(world, hold("part", M1))
    world.plugin = "stale"
    ask(world, hold("part", M1), cordon)
    assert not keeps_pods_off(world.status.assignments[1])
    world.plugin = "live"
    world.run(400)
    assert keeps_pods_off(world.status.assignments[1]) and not (world.evicted or world.ledger.alarms)
    world.journal_full = True
    ask(world, cordon)
    assert world.believed == {A, B}


def test_an_edit_that_would_have_to_queue_keeps_the_hold(world):
    ask(world, hold("other", A), hold("x", B))
    ask(world, hold("other", A), hold("x", A, B, queue=True))
    assert world.state("x") == ["bound", "overlap"]


@pytest.mark.parametrize(
    ("report", "safe_mode", "use"),
    [
        (REPORT, False, "free"),
        (REPORT, True, "unknown"),
        (replace(REPORT, not_ready="starting"), False, "unknown"),
        (replace(REPORT, gpus={}), False, "unknown"),
    ],
)
def test_a_gpu_is_shown_as_free_only_if_all_is_known(world, report, safe_mode, use):
    observed = replace(world.observe(), reports=(report,), safe_mode=safe_mode)
    assert gpu_uses(status_of(observed, plan(observed), {}, [], str))[0] == use
