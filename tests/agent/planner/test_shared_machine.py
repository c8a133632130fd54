"""Random histories of a node that people share: objects, expiry, counts, cordons and the queue, on a poor watch."""

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule
from msgspec.structs import replace

from tests.agent.planner import test_machine
from tests.agent.planner.shared_world import SharedWorld
from tests.agent.planner.test_machine import index, pick, rarely, run_histories, turns
from tests.agent.planner.world import M1, A, B, M, cells, hold

LENGTHS = [None, 4, 12, 30]
requests = st.builds(
    lambda wanted, if_busy, how, length: {"if_busy": if_busy, "expires_after": length} | wanted | how,
    st.sampled_from(
        [{"devices": d} for d in [(A,), (A, B), (B,), (M1,), (M,), (A, M1)]] + [{"count": 1}, {"count": 2}]
    ),
    st.sampled_from(["evict", "wait", "evict", "refuse"]),
    st.sampled_from([{"queue": True}, {}, {"queue": True}, {"cordon": True}]),
    st.sampled_from(LENGTHS),
)


class SharedNode(test_machine.Node):
    kind_of_world = SharedWorld
    # The first machine covers these, and here they would crowd out the rules below.
    ask_for_hold = hold_and_use = ask_for_two_holds = edit_limits = ask_for_binding = None
    set_unassigned = start_late = change_shape = start_mps = None

    def race(self, racing):
        for cell in pick(sorted(set(self.world.vacant()) & {A, B}) if racing else [], 0):
            self.world.admit(cell, slowly=True)

    @rule(name=st.sampled_from("abc"), fields=requests, racing=rarely, turn=turns)
    def ask_in_a_file(self, name, fields, racing, turn):
        self.race(racing)
        self.put(name, replace(hold(name), requested_by="a", requested_at=next(self.world.numbers), **fields))
        self.then(turn)

    @rule(name=st.sampled_from("xyzc"), fields=requests, racing=rarely, turn=turns)
    def create_object(self, name, fields, racing, turn):
        self.race(racing)
        self.world.create(replace(hold(name), requested_by="a", **fields))
        self.then(turn)

    @rule(devices=st.sampled_from([(A,), (A, B)]), others=st.tuples(requests, requests), use=st.booleans(), turn=turns)
    def form_a_queue(self, devices, others, use, turn):
        self.world.create(hold("x", *devices, expires_after=12))
        self.then((5, None))
        if use and "x" in self.world.specs:
            self.world.start_workload("x")
        for name, fields in zip("yz", others, strict=True):
            self.world.create(replace(hold(name), **fields | {"queue": True}))
            self.then(turn)

    @rule(number=index, length=st.sampled_from(LENGTHS), garbled=rarely, turn=turns)
    def edit_object(self, number, length, garbled, turn):
        for name in pick(list(self.world.objects), number):
            self.world.edit(name, garbled=garbled, expires_after=length, changed_by="b")
        self.then(turn)

    @rule(number=index, how=st.sampled_from(["delete", "on the node", "delete", "without the finalizer"]), turn=turns)
    def end_object(self, number, how, turn):
        world = self.world
        for name in pick(list(world.objects), number):
            if how != "on the node":
                world.objects[name].finalizer &= how == "delete"
                world.delete(name, by="b")
            elif world.ledger and name in world.ledger.requests:
                world.release_on_the_node(name, "b")
        self.then(turn)

    @rule(how=st.sampled_from(["stale", "lost", "live"]), turn=turns)
    def upset_watch(self, how, turn):
        if (self.world.watch, how) != ("lost", "stale"):  # A watch begins with a consistent list.
            self.world.watch = how
        self.then(turn)

    @rule(seconds=st.sampled_from([5, 15]), agent_runs=st.booleans(), turn=turns)
    def let_time_pass(self, seconds, agent_runs, turn):
        if agent_runs:
            self.then((seconds, None))
        else:
            self.world.tick(seconds)
            self.world.restart_agent()
        self.then(turn)

    @invariant()
    def nothing_outlives_its_end(self):
        world = self.world
        if self.sound and world.in_step and world.last and world.last.ledger:
            for held in (a for a in world.last.ledger.allocations.values() if a.expires_at):
                assert held.expires_at > world.observed.now
                assert world.last.requeue_after <= held.expires_at - world.observed.now + 0.01

    def teardown(self):
        """Each hold that is left is released in turn, so that all of the queue has to bind."""
        if not self.sound:
            return
        world = self.world
        world.watch = "live"
        self.mend_everything((2, None))
        for pod in world.pods:
            pod.budget = False
        for _ in range(12):
            world.workloads.clear()
            for pod in world.pods:
                world.finish(pod)
            world.run(6)
            if not (world.ledger.requests or world.ledger.terminating):
                break
            for name, spec in list(world.specs.items()):
                self.put(name)
                if spec.assignment.source.startswith("gpuhold/") and name in world.objects:
                    world.delete(name)
        assert not world.ledger.requests
        assert all(found.status.phase == "Refused" for found in world.objects.values()), world.objects
        assert world.believed == cells(A, B, M)
        super().teardown()

    def wanted(self):
        return {name: request for name, request in super().wanted().items() if name not in self.world.ledger.ended}


def test_any_history_of_shared_holds_is_safe_and_ends():
    """Beyond the first machine's promises: only a deletion or the expiry ends an object's hold, an expired hold stays
    ended, an object outlasts its workload, a count evicts nobody, and the queue keeps its order and drains.
    """
    run_histories(SharedNode, 40)
