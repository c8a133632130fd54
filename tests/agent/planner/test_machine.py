"""Random histories of a node. The world checks safety at every action; the end of each checks that all finishes.

For a long run with new seeds: `MACHINE_EXAMPLES=3000 pytest tests/agent/planner/test_machine.py`.
"""

import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from msgspec.structs import replace

from deviceplugin.model.limits import Limits
from deviceplugin.model.workload import bind_mark
from tests.agent.planner.world import (
    FOLDER,
    GI,
    IDS,
    M1,
    M2,
    MAIN,
    SOURCES,
    WRITES,
    A,
    B,
    M,
    World,
    binding,
    cells,
    hold,
)
from tests.support import effort

DEVICES = [(A,), (A, B), (B,), (M1,), (M,), (M2,), (f"{M}/gi1",), (f"{A}/slot0",), (f"{A}/slot1",), ("GPU-gone",)]
KINDS = ["computing", "idle", "init", "static"]
LIMITS = [
    Limits(memory=50 * GI),
    None,
    Limits(memory=30 * GI, hugepages=((GI, 8),)),  # fills the memory exactly, beside the first
    Limits(memory=32 * GI, mems="0", hugepages=((GI, 6),)),  # would fit beside the first but for the reserve
    Limits(mems="1", hugepages=((GI, 6),)),
    Limits(mems="0-1", hugepages=((GI, 11),)),
    Limits(cpus="0-3"),
    None,
]
sizes = st.sampled_from(LIMITS)
rarely = st.sampled_from([False, False, False, True])
index = st.integers(0, 5)
# What the agent gets to do after a change: seconds of running (None: no reconcile), and the action after which it dies.
turns = st.sampled_from(
    [(s, None) for s in (2, 0, 0, None, 5)] + [(s, n) for s in (0, 2) for n in range(1, 9, 2 - s // 2)]
)


def pick(items, number):
    """A list of one of the items, or an empty one, so that a rule does nothing where it has nothing to act on."""
    return [items[number % len(items)]] if items else []


class Node(RuleBasedStateMachine):
    kind_of_world = World

    def __init__(self):
        super().__init__()
        self.world = self.kind_of_world(sized=True, stuck_after=8)
        self.sound = self.rebuilt = False

    def then(self, turn):
        seconds, crash_in = turn
        self.sound, self.world.crash_in = False, crash_in
        if seconds is not None:
            self.world.run(seconds)
        self.sound = True

    @initialize(kinds=st.tuples(*[st.sampled_from([None, *KINDS])] * len(IDS)))
    def start(self, kinds):
        for cell, kind in zip(IDS, kinds, strict=True):
            if kind:
                self.world.admit(cell, kind)

    def put(self, name, *new):
        """`a` and `b` live in the main file, and `c` in a file of its own."""
        path = f"{FOLDER}/c.yaml" if name == "c" else MAIN
        self.world.write(*(old for old in self.world.files.get(path, ()) if old.id != name), *new, path=path)

    @rule(
        name=st.sampled_from("abc"),
        devices=st.sampled_from(DEVICES),
        if_busy=st.sampled_from(["evict", "wait", "evict", "refuse"]),
        force=rarely,
        racing=rarely,
        limits=sizes,
        turn=turns,
    )
    def ask_for_hold(self, name, devices, if_busy, force, racing, limits, turn):
        for cell in pick([cell for cell in self.world.vacant() if racing and cell in cells(*devices)], 0):
            self.world.admit(cell, slowly=True)
        self.put(name, hold(name, *devices, if_busy=if_busy, force=force, limits=limits))
        self.then(turn)

    @rule(name=st.sampled_from("abc"), devices=st.sampled_from(DEVICES), label=st.booleans(), limits=sizes, turn=turns)
    def hold_and_use(self, name, devices, label, limits, turn):
        self.put(name, hold(name, *devices, limits=limits))
        self.then((5, None))
        if name in self.world.specs and self.world.specs[name].is_hold:
            self.world.start_workload(name, labelled=label, computing=False, in_slice=not label)
        self.then(turn)

    @rule(limits=st.tuples(sizes, sizes), turn=turns)
    def ask_for_two_holds(self, limits, turn):
        """On GPUs of their own, so that only the host's size can stand between them."""
        self.world.write(hold("a", A, limits=limits[0]), hold("b", B, limits=limits[1]))
        self.then((5, None))
        self.then(turn)

    @rule(
        number=index, limits=st.none() | sizes, failing=st.sampled_from(["WriteFiles", None, "ApplySlice"]), turn=turns
    )
    def edit_limits(self, number, limits, failing, turn):
        world = self.world
        wanted = [a for listed in world.files.values() for a in listed]
        for assignment in pick([a for a in wanted if a.id in world.slices] or wanted, number):
            self.put(assignment.id, replace(assignment, limits=limits))
        down, world.down = world.down, world.down | ({failing} if failing else set())
        self.then(turn)
        world.down = down

    @rule(turn=turns)
    def reboot(self, turn):
        self.world.reboot()
        self.then(turn)

    @rule(name=st.sampled_from("abc"), devices=st.sampled_from(DEVICES), wait=rarely, limits=sizes, turn=turns)
    def ask_for_binding(self, name, devices, wait, limits, turn):
        self.put(name, binding(name, *devices, if_busy="wait" if wait else "evict", limits=limits))
        self.then(turn)

    @rule(number=index, turn=turns)
    def release(self, number, turn):
        for assignment in pick([a for listed in self.world.files.values() for a in listed], number):
            self.put(assignment.id)
        self.then(turn)

    @rule(owner=st.sampled_from(["none", "kubernetes"]), turn=turns)
    def set_unassigned(self, owner, turn):
        self.world.write(*self.world.files[MAIN], unassigned=owner)
        self.then(turn)

    @rule(number=index, kind=st.sampled_from(KINDS), budget=rarely, slowly=st.booleans(), turn=turns)
    def admit_pod(self, number, kind, budget, slowly, turn):
        for cell in pick(self.world.vacant(), number):
            self.world.admit(cell, kind, budget=budget, slowly=slowly)
        self.then(turn)

    @rule(number=index, how=st.sampled_from(["force", "replace", "finish"]), prune=st.booleans(), turn=turns)
    def end_pod(self, number, how, prune, turn):
        world = self.world
        pods = [pod for pod in world.pods if pod.running]
        for pod in pick([pod for pod in pods if pod.cell in world.leaving()] or pods, number):
            if how == "finish" or not pod.in_api:
                world.finish(pod)
                continue
            world.force_delete(pod)
            for cell in pick(world.vacant() if how == "replace" else [], number):
                world.admit(cell, name=pod.name, slowly=True)
        if prune:
            world.prune_checkpoint()
        self.then(turn)

    @rule(number=index, how=st.sampled_from(["labelled", "unlabelled", "idle", "sliced", "end"]), turn=turns)
    def workload(self, number, how, turn):
        world = self.world
        if how == "end":
            world.workloads = [w for w in world.workloads if w not in pick(world.workloads, number)]
        else:
            for name in pick([name for name, spec in world.specs.items() if spec.is_hold], number):
                labelled, computing = how in ("labelled", "idle"), how in ("labelled", "unlabelled")
                world.start_workload(name, labelled=labelled, computing=computing, in_slice=how == "sliced")
        self.then(turn)

    @rule(name=st.sampled_from("abc"), number=index, computing=st.booleans(), turn=turns)
    def start_late(self, name, number, computing, turn):
        """Until it computes, only the ledger's memory of released holds shows such a job."""
        world = self.world
        left = {mark for old in (world.ledger.released if world.ledger else ()) for mark in old.marks}
        for spec in pick([spec for spec in world.bound_once if bind_mark(spec.binds[-1]) in left], number):
            world.start_late(spec, computing=computing)
            self.put(name, hold(name, *spec.atoms))
        self.then(turn)

    @rule(gpu=st.sampled_from([A, B, M]), turn=turns)
    def change_shape(self, gpu, turn):
        self.world.reshape ^= {gpu}
        self.then(turn)

    @rule(gpu=st.sampled_from([A, B]), turn=turns)
    def start_mps(self, gpu, turn):
        if self.world.ledger and gpu in self.world.offered():
            self.world.mps.add(gpu)
        self.then(turn)

    @rule(part=st.sampled_from((*SOURCES, *WRITES, "memory")), turn=turns)
    def break_or_mend(self, part, turn):
        self.world.down ^= {part}
        self.then(turn)

    @rule(how=st.sampled_from(["stale", "dead", "lag", "restart"]), turn=turns)
    def upset_kubelet(self, how, turn):
        if how == "restart":
            self.world.restart_kubelet()
        elif how == "lag":
            self.world.kubelet_lags ^= True
        else:
            self.world.plugin = how
        self.then(turn)

    @rule(what=st.sampled_from(["ledger", "releases", "main", "drop-in", "missing", "env", "journal"]), turn=turns)
    def break_a_file(self, what, turn):
        world = self.world
        # Each of the ledger and releasing.json is the other's backup, so they are not both lost at once.
        if what == "ledger" and world.records_whole:
            world.lose_ledger()
            self.rebuilt = True
        elif what == "releases" and world.ledger:
            world.corrupt_releases()
        elif what in ("main", "drop-in"):
            world.unreadable ^= {MAIN if what == "main" else f"{FOLDER}/c.yaml"}
        elif what == "missing":
            world.main_missing ^= True
        elif what == "env":
            world.env_files.clear()
        elif what == "journal":
            world.journal_full ^= True
        self.then(turn)

    @rule(turn=turns)
    def mend_everything(self, turn):
        world = self.world
        world.down, world.unreadable = set(), set()
        world.main_missing = world.kubelet_lags = world.journal_full = False
        world.plugin = "live"
        self.then(turn)

    @invariant()
    def events_alternate(self):
        sound, self.sound = self.sound, False
        if self.world.events_exact:
            self.world.bound_by_journal()
        self.sound = sound

    def end_lasting_pods(self):
        """What is left must be a pod that may not be evicted: end those, and nothing else."""
        world = self.world
        if_busy = {record.atoms[0]: record.if_busy for record in world.releases if record.source != "hold"}
        for pod in (pod for pod in world.pods if pod.present):
            if not pod.active or pod.cell not in world.offered("dra" if pod.claims else "kubernetes"):
                evictable = pod.active and pod.kind != "static" and if_busy.get(world.unit(pod.cell)) == "evict"
                assert not evictable, f"{pod} was never evicted"
                world.finish(pod)

    def due_to(self, kubelet_plugin):
        specs = self.world.specs.values()
        if self.world.unassigned == kubelet_plugin:
            return set(IDS) - cells(
                *(a for spec in specs if spec.assignment.binding != kubelet_plugin for a in spec.atoms)
            )
        return cells(*(a for spec in specs if spec.assignment.binding == kubelet_plugin for a in spec.atoms))

    def wanted(self):
        return {a.id: a for listed in self.world.files.values() for a in listed}

    def teardown(self):
        if not self.sound:  # a check has already failed
            return
        world = self.world
        self.mend_everything((2, None))
        world.workloads.clear()
        for pod in world.pods:
            pod.budget = False
        world.run(25)
        for _ in range(3):
            self.end_lasting_pods()
            world.run(10)
        if any(unit.forced for unit in world.ledger.units.values()):  # only the kubelet can clear those entries
            world.prune_checkpoint()
            world.run(10)
        assert world.at_rest() and not world.reshape, world.last
        assert (world.releases, world.safe_mode, world.ledger.terminating, world.ledger.alarms) == ((), False, (), {})

        wanted = self.wanted()
        assert world.specs == world.env_files and world.specs.keys() <= wanted.keys()
        holds = {name: spec.assignment for name, spec in world.specs.items() if spec.is_hold}
        assert world.slices == {name: held.limits for name, held in holds.items() if held.limits}
        for name, assignment in wanted.items():
            if name not in world.ledger.refusals:
                assert world.specs[name].assignment == assignment and world.state(name) == ["bound"]
        assert world.believed == self.due_to("kubernetes")
        assert len(world.journal) >= world.ledger.last_event
        if world.events_exact:
            assert world.bound_by_journal() == {name for name, spec in world.specs.items() if spec.is_hold}
        failures = [(e.allocation, e.generation) for e in world.journal if e.type == "AllocationFailed"]
        assert {(name, r.assignment.generation) for name, r in world.ledger.refusals.items()} <= set(failures)
        assert self.rebuilt or len(failures) == len(set(failures))


def run_histories(machine, count):
    examples = os.environ.get("MACHINE_EXAMPLES")
    chosen = settings(
        max_examples=int(examples or effort.examples(count)),
        derandomize=not examples,
        phases=[Phase.generate],  # shrinking a history takes minutes
        stateful_step_count=25,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=chosen)


def test_any_history_is_safe_and_ends():
    """No history gives a GPU two owners, evicts a bystander, loses or doubles an event, or fails to settle.

    Nor does one overfill the host, leave a slice behind, or take one from its files or its workload.
    """
    run_histories(Node, 50)
