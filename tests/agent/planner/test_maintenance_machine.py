"""Random histories of a node whose GPUs are partitioned, reset and repaired, while pods and holds use them."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from deviceplugin.model.assignments import OWN_SOURCE
from tests.agent.planner import test_machine, test_shared_machine
from tests.agent.planner.maintenance_world import DAY, MaintenanceWorld
from tests.agent.planner.mig_hardware import LAYOUTS
from tests.agent.planner.test_machine import index, pick, rarely, run_histories
from tests.agent.planner.world import SOURCES, WRITES, A, B, M, hold

RETRY = 300  # seconds after which a failed layout is tried again
wishes = st.one_of(
    st.tuples(st.just("config"), st.sampled_from([*LAYOUTS, "too-big", "too-big", "misspelt", None])),
    st.tuples(
        st.just("reset"),
        st.sampled_from("xy"),
        st.sampled_from([(A,), (M,), (A, B), (B,)]),
        st.sampled_from(["evict", "wait", "evict", "refuse"]),
        rarely,  # It queues.
    ),
    st.tuples(st.just("fault"), st.sampled_from([[A], [M], [B], [A, M], [A, B, M]]), st.booleans()),  # It may last.
)
interruptions = st.sampled_from(["delete", "on the node", "without the finalizer", "lose the ledger"])
gpus = st.sampled_from([A, M, B])
# As in the first machine, but with time for a job, and with a crash as late as that job's end.
turns = st.sampled_from([(s, None) for s in (8, 8, 2, 0, None)] * 6 + [(8, n) for n in range(1, 25)])
# What befalls the next job: at its nth call it stalls or fails, or the agent dies.
mishaps = st.sampled_from([None] * 6 + [(how, n) for how in ("stall", "fail", "crash") for n in (1, 2, 3, 5)])
# The state in which maintenance is asked for. Left to chance, the node would mostly be broken or empty by then.
scenes = st.tuples(st.sampled_from([True, True, False]), st.integers(0, 255), rarely, mishaps)


class MaintainedNode(test_machine.Node):
    kind_of_world = MaintenanceWorld
    # The other machines cover these, and here they would crowd out the rules below.
    ask_for_hold = hold_and_use = ask_for_two_holds = edit_limits = ask_for_binding = None
    set_unassigned = start_late = change_shape = start_mps = workload = None
    end_object = test_shared_machine.SharedNode.end_object
    upset_watch = test_shared_machine.SharedNode.upset_watch

    @initialize(
        if_busy=st.sampled_from(["evict", "evict", "wait"]),
        bridged=rarely,
        in_vm=rarely,
        config=st.sampled_from([None, *LAYOUTS]),
        blocked=st.sampled_from([None, None, None, A, B, M]),
        wish=wishes,
        scene=scenes,
    )
    def start(self, if_busy, bridged, in_vm, config, blocked, wish, scene):
        self.world = world = MaintenanceWorld(mig_if_busy=if_busy, bridged=bridged, in_vm=in_vm, stuck_after=8)
        world.config = config
        world.run(5)
        if blocked:
            world.cards[blocked].blocked = True
        self.ask_for_maintenance(wish, scene, (15, None))

    def set_scene(self, scene):
        world, (mended, idle, budget, mishap) = self.world, scene
        if mended:
            world.watch, world.paused, world.node_known = "live", False, True
            self.mend_everything((0, None))
        for number, cell in enumerate(world.vacant()):
            if not idle & 1 << number and cell in world.vacant():  # The plugin can withdraw one between two pods.
                world.admit(cell, budget=budget, slowly=number == 0)
        world.mishap = mishap or world.mishap

    def ask(self, wish):
        world = self.world
        match wish:
            case "config", config:
                world.config = config
            case "reset", name, devices, if_busy, queue:
                world.ask_for_reset(hold(name, *devices, if_busy=if_busy, queue=queue))
            case "fault", faulty, lasting:
                for gpu in faulty:
                    world.cards[gpu].faulty, world.cards[gpu].keeps_failing = True, lasting

    @rule(wish=wishes, scene=scenes, turn=turns)
    def ask_for_maintenance(self, wish, scene, turn):
        self.set_scene(scene)
        self.ask(wish)
        self.then(turn)

    @rule(first=wishes, second=wishes, seconds=st.sampled_from([0, 2, 15]), scene=scenes, turn=turns)
    def ask_twice(self, first, second, seconds, scene, turn):
        self.ask_for_maintenance(first, scene, (seconds, None))
        self.ask(second)
        self.then(turn)

    @rule(wish=wishes, scene=scenes, calls=st.sampled_from([1, 2, 1, 4]), meanwhile=interruptions | wishes, turn=turns)
    def interrupt_a_job(self, wish, scene, calls, meanwhile, turn):
        world = self.world
        self.ask_for_maintenance(wish, (*scene[:-1], ("stall", calls)), (8, None))
        if meanwhile == "lose the ledger":
            self.break_a_file("ledger", (None, None))
        elif isinstance(meanwhile, str):
            for number in reversed(range(len(world.objects))):
                self.end_object(number, meanwhile, (None, None))
        else:
            self.ask(meanwhile)
        self.then((3, None))
        world.job_stalls = False
        self.then(turn)

    @rule(wish=wishes, scene=scenes, seconds=st.sampled_from([8, 0, 2]), turn=turns)
    def lose_the_ledger_after(self, wish, scene, seconds, turn):
        self.ask_for_maintenance(wish, scene, (seconds, None))
        self.break_a_file("ledger", turn)

    @rule(what=st.sampled_from(["paused", "node_known"]), turn=turns)
    def upset_node(self, what, turn):
        setattr(self.world, what, not getattr(self.world, what))
        self.then(turn)

    @rule(gpu=gpus, blocked=st.booleans(), turn=turns)
    def work_by_hand(self, gpu, blocked, turn):
        self.world.cards[gpu].faulty, self.world.cards[gpu].blocked = False, blocked
        self.then(turn)

    @rule(name=st.sampled_from("ab"), number=st.integers(0, 10), force=st.booleans(), use=st.booleans(), turn=turns)
    def hold_something(self, name, number, force, use, turn):
        world = self.world
        (device,) = pick(sorted({A, B, M, *world.present_cells()}), number)
        self.put(name, hold(name, device, force=force, queue=not force))
        self.then((5, None))
        if use and name in world.specs:
            world.start_workload(name)
        self.then(turn)

    @rule(number=index, turn=turns)
    def end_workload(self, number, turn):
        self.world.workloads = [w for w in self.world.workloads if w not in pick(self.world.workloads, number)]
        self.then(turn)

    @rule(part=st.sampled_from((*SOURCES, *WRITES, "configs")), turn=turns)
    def break_or_mend(self, part, turn):
        self.world.down ^= {part}
        self.then(turn)

    @rule(seconds=st.sampled_from([0, RETRY, DAY]), scene=scenes, turn=turns)
    def go_on(self, seconds, scene, turn):
        self.set_scene(scene)
        self.world.job_stalls = False
        self.world.tick(seconds)
        self.then(turn)

    def settle(self):
        """Only the pods on withdrawn units are ended for it."""
        world = self.world
        for _ in range(8):
            world.run(12)
            if world.at_rest() and world.ledger.mig.state != "failed":
                return
            self.end_lasting_pods()
            if any(unit.forced for unit in world.ledger.units.values()):
                world.prune_checkpoint()
            if not world.releases:
                world.tick(RETRY)

    def end_lasting_pods(self):
        for pod in (pod for pod in self.world.pods if not pod.active or pod.cell not in self.world.offered()):
            self.world.finish(pod)

    def teardown(self):
        if not self.sound:
            return
        world = self.world
        world.watch, world.paused, world.node_known = "live", False, True
        world.mishap, world.job_stalls, world.workloads = None, False, []
        world.config = world.config if world.config in LAYOUTS else "mixed"
        for name in "ab":
            self.put(name)
        for card in world.cards.values():
            card.blocked = False
        self.mend_everything((0, None))
        self.settle()

        for gpu in world.faulty():
            alarms = [alarm for alarm in world.ledger.alarms.values() if alarm.atoms == (gpu,)]
            assert {alarm.type for alarm in alarms} & {"RepairStopped", "RepairBlocked"}, f"{gpu} is forgotten"
            world.cards[gpu].faulty = False
        self.settle()
        if world.ledger.mig.state == "rebooting":
            assert world.in_vm
            world.reboot()
            self.settle()

        assert world.at_rest() and not world.job, world.last
        assert (world.ledger.mig.config, world.ledger.mig.state) == (world.config, "success"), world.ledger.mig
        assert all(world.cards[gpu].has(counts) for gpu, counts in LAYOUTS[world.config].items()), world.cards
        assert not (world.ledger.requests or world.ledger.terminating or world.ledger.alarms or world.specs)
        assert not [one for one in world.ledger.refused.values() if one.source == OWN_SOURCE]
        assert {found.status.phase for found in world.objects.values()} <= {"Succeeded", "Failed", "Refused"}
        assert world.believed == world.present_cells()


def test_any_history_of_maintenance_is_safe_and_ends():
    """No GPU is reset or changes its mode, and no instance is destroyed, while anybody has it or can get it.

    No pod is evicted in vain, repairs keep to their bounds, a finished reset is not repeated, and the node settles at
    the layout that its label names.
    """
    run_histories(MaintainedNode, 30)
