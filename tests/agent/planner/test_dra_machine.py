"""Random histories of a node with both kubelet plugins. `MACHINE_EXAMPLES` lengthens this run too."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, rule

from tests.agent.planner.dra_world import STEPS, DraWorld, dra_binding
from tests.agent.planner.test_machine import DEVICES, Node, index, pick, rarely, run_histories, turns
from tests.agent.planner.world import IDS, MAIN

steps = st.sampled_from([STEPS, 0, 1, 2, 3, 4])
lags = st.sampled_from(["claims", "scheduler", "slices"])


class DraNode(Node):
    kind_of_world = DraWorld
    ask_for_two_holds = edit_limits = start_mps = workload = None  # they have nothing to do with DRA

    @initialize(kinds=st.tuples(*[st.sampled_from(["computing", None, "idle"])] * len(IDS)), lagging=st.sets(lags))
    def start(self, kinds, lagging):
        world = self.world
        world.write(unassigned="dra")
        world.run(2)
        for cell, kind in zip(IDS, kinds, strict=True):
            if kind:
                world.schedule(cell, kind)
        world.work()
        world.lagging = lagging

    @rule(owner=st.sampled_from(["kubernetes", "dra", "kubernetes", "dra", "none"]), turn=turns)
    def set_unassigned(self, owner, turn):
        self.world.write(*self.world.files[MAIN], unassigned=owner)
        self.then(turn)

    @rule(name=st.sampled_from("abc"), devices=st.sampled_from(DEVICES), wait=st.booleans(), turn=turns)
    def ask_for_dra(self, name, devices, wait, turn):
        self.put(name, dra_binding(name, *devices, if_busy="wait" if wait else "evict"))
        self.then(turn)

    @rule(number=index, kind=st.sampled_from(["computing", "idle"]), admin=rarely, steps=steps, turn=turns)
    def schedule(self, number, kind, admin, steps, turn):
        for cell in pick(self.world.allocatable(admin=admin), number):
            self.world.schedule(cell, kind, admin=admin)
        self.world.work(steps)
        self.then(turn)

    @rule(number=index, device=index, steps=steps, turn=turns)
    def use_an_earlier_claim(self, number, device, steps, turn):
        world = self.world
        for claim in pick(world.claims, number):
            for cell in [claim.cell] if claim.cell else pick(world.allocatable(admin=claim.admin), device):
                world.schedule(cell, "idle", claim=claim)
        world.work(steps)
        self.then(turn)

    @rule(steps=steps, turn=turns)
    def schedule_at_the_last_moment(self, steps, turn):
        world = self.world

        def happen():
            for cell in (cell for cell in world.allocatable() if cell in world.leaving()):
                world.schedule(cell)
            world.work(steps)

        world.lagging.add("scheduler")
        world.meanwhile = happen
        self.then(turn)

    @rule(number=index, freed=st.booleans(), turn=turns)
    def delete_by_force(self, number, freed, turn):
        for pod in pick([pod for pod in self.world.pods if pod.claims and pod.active], number):
            self.world.force_delete(pod)
        if freed:
            self.world.free_claims()
        self.then(turn)

    @rule(steps=steps, turn=turns)
    def go_on_preparing(self, steps, turn):
        self.world.work(steps)
        self.then(turn)

    @rule(what=lags | st.sampled_from(["dead", "stale", "live", "claims.json"]), turn=turns)
    def upset_dra(self, what, turn):
        if what == "claims.json":
            self.world.down ^= {what}
        elif what in ("dead", "stale", "live"):
            self.world.set_driver(what)
        else:
            self.world.lagging ^= {what}
        self.then(turn)

    @rule(reboot=rarely, turn=turns)
    def lose_ledger(self, reboot, turn):
        if reboot:
            self.world.reboot()
        self.break_a_file("ledger", turn)

    def end_lasting_pods(self):
        super().end_lasting_pods()
        for pod in (pod for pod in self.world.pods if pod.running and not pod.active):  # with admin access too
            self.world.finish(pod)

    def teardown(self):
        world, sound = self.world, self.sound
        world.lagging, world.meanwhile = set(), None
        world.set_driver("live")
        super().teardown()
        if sound:
            assert world.published == self.due_to("dra")
            stuck = [p for p in world.pods if p.claims and p.active and not p.running]
            free = world.published - world.claimed()
            assert not [pod for pod in stuck if world.claim_of(pod).cell in free], "a pod on DRA's GPU never starts"


def test_any_history_with_dra_is_safe_and_ends():
    """No GPU has two owners, no claim is passed over, and a change of `unassigned` between plugins evicts nobody."""
    run_histories(DraNode, 20)
