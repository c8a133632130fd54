import pytest
from msgspec.structs import replace

from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import report
from tests.agent.planner.world import GRACE, IDS, M1, M2, SOURCES, A, B, M, World, binding, hold

BOUND, RELEASED = "AllocationBound", "AllocationReleased"
SLOT0, SLOT1 = f"{A}/slot0", f"{A}/slot1"


@pytest.fixture
def world():
    world = World()
    world.run()
    return world


def edit(world, *assignments, seconds=3, **options):
    world.write(*assignments, **options)
    world.run(seconds)


def test_busy_gpu_is_handed_over(world):
    """Only the holder is evicted, the hold is bound soon after it ends, and the GPU comes back."""
    holder, _ = world.admit(A), world.admit(B)
    edit(world, hold("x", A), seconds=GRACE)
    assert world.evicted == [holder] and world.state("x") == ["waiting"]
    world.run(1.5)
    assert world.state("x") == ["bound"]
    edit(world, seconds=0.5)
    assert world.believed == set(IDS) and world.at_rest()


@pytest.mark.parametrize("crash_after", range(1, 30))
def test_crash_after_any_action(world, crash_after):
    """Wherever the agent dies in a hold's life, each event is journaled exactly once."""
    world.admit(A)
    world.crash_in = crash_after
    for assignments in ([hold("x", A)], [hold("y", A)], []):
        edit(world, *assignments, seconds=8)
    assert world.crash_in is None and world.at_rest()
    assert world.events()[1:] == [(BOUND, "x"), (RELEASED, "x"), (BOUND, "y"), (RELEASED, "y")]


@pytest.mark.parametrize("source", SOURCES)
def test_unknown_is_not_free(world, source):
    """An idle GPU stays with Kubernetes for as long as any one source cannot be read."""
    edit(world, hold("x", A), seconds=0)
    world.down = {source}
    world.run(20)
    assert world.state("x") == ["waiting"]
    world.down = set()
    world.run(3)
    assert world.state("x") == ["bound"]


@pytest.mark.parametrize("trouble", [{"plugin": "stale"}, {"plugin": "dead"}, {"kubelet_lags": True}])
def test_withdrawal_must_be_acknowledged(world, trouble):
    """Nothing is evicted or bound until a live plugin and the kubelet both show the withdrawal."""
    world.admit(A)
    vars(world).update(trouble)
    edit(world, hold("x", A), hold("y", B), seconds=20)
    assert not world.evicted and not world.specs and "PluginNotAcknowledged" in world.reasons()


def test_unrecorded_allocation_is_caught(world):
    """The second usage snapshot finds a pod whose Allocate was answered just before the withdrawal."""
    pod = world.admit(A, slowly=True)
    edit(world, hold("x", A))
    assert world.evicted == [pod]


def test_kubelet_restart_repeats_the_usage_snapshots(world):
    """Two usage snapshots count only under the same kubelet."""
    edit(world, hold("x", A), seconds=0.8)
    world.restart_kubelet()
    world.run(0.8)
    assert world.state("x") == ["waiting"]


def test_holders_are_remembered(world):
    """A force-deleted pod's process blocks the move after every source has forgotten the pod."""
    pod = world.admit(A, "idle")
    edit(world, hold("x", A, if_busy="wait"))
    world.force_delete(pod)
    world.prune_checkpoint()
    world.run(20)
    assert world.state("x") == ["waiting"] and not world.evicted
    world.finish(pod)
    world.run(2)
    assert world.state("x") == ["bound"]


def test_successor_of_the_same_name_is_no_holder(world):
    """A pod on another GPU is not evicted because pod-resources still lists its namesake on this one."""
    pod = world.admit(A, budget=True)
    edit(world, hold("x", A))
    world.force_delete(pod)
    world.admit(B, name=pod.name, slowly=True)
    world.run(1)
    world.finish(pod)
    world.run(3)
    assert world.state("x") == ["bound"] and not world.evicted


def test_take_back_is_unreported(world):
    """A pending release that is no longer wanted is dropped with no event."""
    world.admit(A)
    edit(world, hold("x", A, if_busy="wait"))
    edit(world, seconds=0)
    assert world.believed == set(IDS) and not world.journal and world.at_rest()


def test_stuck_is_raised_once(world):
    """After five minutes one alarm names what blocks the move, and it clears when the move ends."""
    pod = world.admit(A, "static")
    edit(world, hold("x", A), seconds=299)
    assert not world.journal
    world.run(100)
    (event,) = world.journal
    assert (event.type, event.reason) == ("KubernetesReleaseStuck", "PodsHoldDevices") and pod.name in event.message
    world.finish(pod)
    world.run(2)
    assert not world.ledger.alarms


def test_safe_mode_blocks_every_gpu(world):
    """After a corrupt releasing.json even an idle GPU waits, until no pod holds a GPU that is leaving."""
    pod = world.admit(A)
    edit(world, hold("x", A, if_busy="wait"))
    world.corrupt_releases()
    edit(world, hold("x", A, if_busy="wait"), hold("y", B), seconds=20)
    assert world.safe_mode and not world.specs and world.events() == [("KubernetesReleasesUnreadable", None)]
    world.finish(pod)
    world.run(5)
    assert not world.safe_mode and world.specs.keys() == {"x", "y"}


@pytest.mark.parametrize("labelled", [True, False])
def test_one_edit_moves_a_gpu_between_holds(world, labelled):
    """The next hold waits for the workload, known by its variable or by NVML; Kubernetes never sees the GPU."""
    edit(world, hold("x", A))
    world.start_workload("x", labelled=labelled, computing=False)
    edit(world, hold("y", A))
    assert world.state("y") == ["waiting"]
    world.workloads.clear()
    world.run(1)
    assert world.events()[1:] == [(BOUND, "x"), (RELEASED, "x"), (BOUND, "y")]


def test_same_id_is_held_again(world):
    """A hold gets its own atoms back at once, and those it gave up stay claimed while its workload runs."""
    edit(world, hold("x", A, B))
    world.start_workload("x")
    edit(world)
    edit(world, hold("x", A))
    assert world.state("x") == ["bound"] and [record.atoms for record in world.releases] == [(B,)]


def test_force_is_journaled_and_excuses_one_hold(world):
    """Force binds over a pod and says so, but the next hold still waits for that pod."""
    pod = world.admit(A, "static")
    edit(world, hold("x", A, force=True))
    assert world.events() == [("ReleaseForced", "x"), (BOUND, "x")]
    pod.kind = "idle"
    edit(world, hold("y", A, if_busy="wait"))
    assert world.state("y") == ["waiting"]
    world.finish(pod)
    world.run(2)
    assert world.state("y") == ["bound"]


def test_force_gives_a_dead_plugin_a_moment(world):
    """Force waits briefly for the withdrawal, and then goes ahead without it."""
    world.plugin = "dead"
    edit(world, hold("x", A, force=True), seconds=1)
    assert world.state("x") == ["waiting"]
    world.run(3)
    assert world.state("x") == ["bound"]


def test_force_against_a_terminating_hold(world):
    """The forcing hold's own GPU processes do not keep the old hold's other GPU from Kubernetes."""
    edit(world, hold("old", A, B))
    workload = world.start_workload("old")
    edit(world, hold("x", A, force=True))
    assert world.events()[-2:] == [("ReleaseForced", "x"), (BOUND, "x")]
    world.start_workload("x", labelled=False)
    world.workloads.remove(workload)
    world.run(2)
    assert B in world.believed and world.at_rest()


def test_needless_force_is_not_journaled(world):
    """Force that overrides nothing is an ordinary move, after the old spec is gone."""
    edit(world, hold("old", A))
    edit(world, hold("x", A, force=True))
    assert world.events()[1:] == [(BOUND, "old"), (RELEASED, "old"), (BOUND, "x")]


@pytest.mark.parametrize("staying", [[], [hold("y", SLOT1)]])
def test_last_slot_returns_the_gpu(world, staying):
    """Whether slots leave together or in turn, a GPU process of unknown owner keeps the GPU from Kubernetes."""
    edit(world, hold("x", SLOT0), hold("y", SLOT1))
    world.start_workload("x", labelled=False)
    edit(world, *staying)
    assert bool(world.releases) != bool(staying)
    edit(world)
    assert A not in world.believed
    world.workloads.clear()
    world.run(1)
    assert A in world.believed


def test_slot_grows_only_into_a_clear_gpu(world):
    """A hold that widens its slot to the whole GPU waits for the process that another slot left behind."""
    edit(world, hold("x", SLOT0), hold("y", SLOT1))
    world.start_workload("x", labelled=False)
    edit(world, hold("y", SLOT1))
    edit(world, hold("y", A))
    assert world.state("y") == ["waiting"]


def test_mig_instances_move_alone(world):
    """A hold on one instance leaves the other's pod alone, and its entry goes when it is back."""
    holder, _ = world.admit(M1), world.admit(M2)
    edit(world, hold("x", M1), seconds=6)
    assert world.evicted == [holder] and world.believed == {A, B, M2} and world.specs["x"].visible == ("MIG-1",)
    edit(world)
    assert world.ledger.units.keys() == {A, B, M}


def test_narrowed_hold_spares_the_other_instance(world):
    """The holders remembered for a whole GPU do not pass to an instance that they are not on."""
    world.admit(M2)
    edit(world, hold("x", M, if_busy="wait"))
    edit(world, hold("x", M1))
    assert world.state("x") == ["bound"] and not world.evicted


@pytest.mark.parametrize("lost", [False, True])
def test_binding_is_released_when_free(world, lost):
    """A removed `kubernetes` binding loses its files at once and is reported when free, even by a rebuilt ledger."""
    edit(world, binding("k", A, if_busy="wait"), unassigned="none")
    pod = world.admit(A)
    edit(world)
    if lost:
        world.lose_ledger()
    world.run(10)
    assert not world.specs and not world.evicted and not world.events(RELEASED)
    world.finish(pod)
    world.run(2)
    assert world.events(RELEASED) == [(RELEASED, "k")]


def test_rebuilt_ledger_repeats_no_event(world):
    """A lost ledger keeps bound holds bound and terminating ones claimed, and reports neither again."""
    edit(world, hold("x", A), hold("y", B))
    world.start_workload("y")
    edit(world, hold("x", A))
    before = world.events(BOUND, RELEASED)
    world.lose_ledger()
    world.run(5)
    assert world.events(BOUND, RELEASED) == before and world.believed == {M1, M2}


def test_rebuilt_ledger_keeps_both_incarnations(world):
    """A spec is not mistaken for that of an earlier, terminating hold of the same id."""
    edit(world, hold("x", A))
    world.start_workload("x")
    edit(world, hold("x", B))
    world.start_workload("x")
    world.lose_ledger()
    edit(world)
    assert world.believed == {M1, M2}


def test_rebuilt_ledger_adopts_specs_before_it_admits():
    """A hold that only its spec remembers still keeps the next hold waiting."""
    world = World(kubernetes=False)
    world.plugin = "dead"
    edit(world, hold("x", A))
    world.start_workload("x", computing=False)
    world.lose_ledger()
    edit(world, hold("y", A))
    assert world.state("y") == ["waiting"]


def test_failed_write_sends_nothing(world):
    """AllocationBound waits until both files are written."""
    world.down = {"WriteFiles"}
    edit(world, hold("x", A))
    assert not world.events(BOUND)
    world.down = set()
    world.run()
    assert world.events(BOUND) == [(BOUND, "x")]


def test_no_kubernetes_binds_directly():
    """With no kubelet a hold needs no plugin and no wait."""
    world = World(kubernetes=False)
    world.plugin, world.down = "dead", {"api", "checkpoint", "pod-resources"}
    edit(world, hold("x", A), seconds=0)
    assert world.events() == [(BOUND, "x")]


def test_a_forced_late_job_leaves_every_part_of_the_status_at_once(world):
    """`release --force` returns on `late_holds`, and the next command reads the GPU's `late_processes`."""
    edit(world, hold("x", A))
    spec = world.specs["x"]
    edit(world)
    world.start_late(spec, computing=False)
    world.run(1)

    def late(observed):
        status = report(observed, plan(observed), {}, [], str)
        return status.late_holds, [gpu.id for gpu in status.gpus if gpu.late_processes]

    assert late(world.observe()) == (("x",), [A])
    assert late(replace(world.observe(), forced_releases=frozenset({"x"}))) == ((), [])


def test_without_eviction_a_hold_waits_for_the_pod_to_end():
    world = World(evicts=False)
    world.run()
    holder = world.admit(A)
    edit(world, hold("x", A), seconds=30)
    assert not world.evicted and world.state("x") == ["waiting"] and A not in world.believed
    assert "--no-eviction" in world.last.pending[0][1][0].message
    world.finish(holder)
    world.run(3)
    assert world.state("x") == ["bound"]


def test_without_eviction_force_evicts_nobody_either():
    world = World(evicts=False)
    world.run()
    world.admit(A)
    edit(world, hold("x", A, force=True), seconds=10)
    assert not world.evicted and world.state("x") == ["bound"]


def test_a_rebuilt_ledger_keeps_the_holders_of_an_instance_that_nothing_names(world):
    """Only the instance's release remembers the force-deleted pod, whose process still runs."""
    pod = world.admit(M1)
    edit(world, hold("x", M1, if_busy="wait"))
    world.force_delete(pod)
    world.prune_checkpoint()
    world.run(3)
    edit(world, hold("y", M, if_busy="wait"))
    world.lose_ledger()
    world.run(5)
    assert world.state("y") == ["waiting"]
