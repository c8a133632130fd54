"""The controller's decisions against a fabric, nodes and a scheduler in memory, which know the truth."""

import random

from msgspec.structs import replace

from deviceplugin.fabric.policy.attachments import CALLS, is_withdrawn, next_look, next_record, request_of
from deviceplugin.fabric.policy.conditions import verdicts
from deviceplugin.fabric.policy.observation import Outcome, Patience, Sight
from deviceplugin.fabric.policy.pools import Listed, listed_devices, pool_slices
from deviceplugin.fabric.types import Attachment, Demand, FabricConfig, FabricGpu, Pool
from deviceplugin.model.attach import AttachStatus

UUID, POOL = "GPU-a", Pool("rack", {"rack": "1"})
PATIENCE = Patience(idle=10, attach=100, retry=50)


class World:
    """One GPU, two nodes. Each method is one step that can come at any time."""

    def __init__(self, chance):
        self.chance, self.now, self.leading_since = chance, 1.0, 0.0
        self.record = self.demand = self.place = self.task = self.user = None
        self.outcomes, self.wishes, self.echoes, self.released = {}, {}, {}, set()
        self.published, self.faulty, self.attaches = True, False, []
        self.list_gpus()

    def allocate(self):
        if self.published and not self.demand:
            self.demand = Demand(
                claim="ml/c",
                uid=str(self.now),
                node=self.chance.choice("xy"),
                allocated_at=self.now,
                pool="fabric.rack",
                device="gpu-a",
            )

    def free_claim(self):
        self.demand = None

    def start_pod(self):
        if self.demand and self.demand.ready and self.user is None:
            assert self.place == self.demand.node, "a pod is bound without its GPU"
            self.user = self.place

    def end_process(self):
        self.user = self.user if self.demand and self.demand.ready else None

    def wait(self):
        self.now += self.chance.choice([1, 1, 1, 15, 120])

    def kill_controller(self):
        self.outcomes, self.leading_since = {}, self.now
        self.list_gpus()

    def list_gpus(self):
        self.now += 0.01
        state = "busy" if self.task else "attached" if self.place else "free"
        self.listed = Listed(POOL, UUID, FabricGpu(id="0", uuid=UUID, state=state, node=self.place)), self.now

    def answer(self):
        node = self.chance.choice("xy")
        if (wish := self.wishes.get(node)) is None:
            self.echoes.pop(node, None)
        elif wish.state != "release":
            self.echoes[node] = AttachStatus(wish.token, "present" if self.place == node else "expecting")
        else:
            self.echoes[node] = AttachStatus(wish.token, "releasing" if self.user == node else "released")
            self.released |= {wish.token} if self.user != node else set()

    def sight(self):
        self.now += 0.01
        record = self.record
        echo = self.echoes.get(record.node if record else self.listed[0].gpu.node)
        outcome = self.outcomes.get((record.token, record.phase)) if record else None
        demands = (self.demand,) if self.demand else ()
        return Sight(
            now=self.now,
            patience=PATIENCE,
            leading_since=self.leading_since,
            fresh_token=str(self.now),
            record=record,
            listed=self.listed[0],
            listed_at=self.listed[1],
            demands=demands,
            echo=echo,
            outcome=outcome,
        )

    def decide(self):
        self.record = next_record(self.sight())

    def annotate(self):
        wish = self.record and request_of(self.record)
        self.wishes = {self.record.node: wish} if wish else {}

    def tell(self):
        if next_record(seen := self.sight()) == self.record:
            self.published = not is_withdrawn(seen)
            for verdict in verdicts(seen, is_published=self.published):
                self.demand = replace(self.demand, condition=verdict.condition)
                assert not self.demand.ready or self.place == self.demand.node, "Ready without the GPU"
                assert not (self.demand.failed and self.published), "the retry would get the same GPU"

    def call(self):
        record = self.record
        if not record or record.phase not in CALLS:
            return
        key, target = (record.token, record.phase), record.node if record.phase == "attaching" else None
        if self.task or (key in self.outcomes and self.outcomes[key].state == "done"):
            return
        if self.place == target:
            self.outcomes[key] = Outcome("done")
            self.list_gpus()
        elif self.faulty and self.chance.random() < 0.3:
            self.outcomes[key] = Outcome(self.chance.choice(["failed", "refused"]), "no", self.now)
        else:
            assert target is None or self.place is None, "attached twice"
            assert target is None or self.echoes[target].token == record.token, "the node does not expect it"
            assert target or record.token in self.released, "pulled without the node's word"
            self.attaches += [record.token] if target else []
            self.task, self.outcomes[key] = (target,), Outcome("running")

    def finish_task(self):
        if self.task:
            assert self.user is None, "pulled from under a process"
            (self.place,), self.task = self.task, None

    def settle(self):
        for _ in range(40):
            for step in (self.decide, self.annotate, self.answer, self.call, self.finish_task, self.tell):
                step()


STEPS = ["allocate", "free_claim", "start_pod", "end_process", "wait", "kill_controller", "list_gpus"]
STEPS += ["decide", "annotate", "answer", "call", "finish_task", "tell"] * 4


def test_no_order_of_events_leaks_doubles_or_pulls_a_gpu():
    attaches = 0
    for seed in range(150):
        world = World(random.Random(seed))
        world.faulty = seed % 2
        for name in world.chance.choices(STEPS, k=500):
            getattr(world, name)()
            assert world.record or not (world.place or world.task), f"seed {seed}: attached with no record"
        assert len(set(world.attaches)) == len(world.attaches)
        attaches += len(world.attaches)
        world.faulty, world.demand, world.user = False, None, None
        for _ in range(4):
            world.now += 200
            world.settle()
        assert (world.record, world.place, world.published) == (None, None, True), f"seed {seed}"
        world.allocate()
        world.settle()
        assert world.demand.ready, f"seed {seed}"
    assert attaches > 150, "too few histories get as far as an attach"


def attached_world():
    world = World(random.Random(0))
    world.allocate()
    world.settle()
    assert world.demand.ready
    return world


def test_the_next_claim_on_the_node_reuses_the_attach_until_the_idle_time_is_over():
    world = attached_world()
    waiting, world.demand = replace(world.demand, condition=None), None
    world.settle()
    assert (world.record.state, next_look(world.sight())) == ("idle", world.record.idle_since + PATIENCE.idle)
    world.demand = waiting
    world.settle()
    assert (world.demand.ready, len(world.attaches), world.record.state) == (True, 1, "attached")


def test_a_silent_node_keeps_its_gpu_until_an_operator_has_detached_it():
    world = attached_world()
    world.demand, world.answer = None, lambda: None
    for _ in range(3):
        world.now += 1000
        world.list_gpus()
        world.settle()
    assert (world.record.phase, world.published, bool(world.place)) == ("releasing", False, True)
    world.place = None
    world.list_gpus()
    world.settle()
    assert (world.record, world.published) == (None, True)


def test_an_attach_that_timed_out_is_given_up_only_once_the_fabric_shows_no_task():
    record = Attachment(
        version=1,
        pool="fabric.rack",
        device="gpu-a",
        gpu="0",
        uuid=UUID,
        node="x",
        token="t",
        phase="attaching",
        since=5,
    )

    def phase(state, listed_at):
        listed = Listed(POOL, UUID, FabricGpu(id="0", uuid=UUID, state=state))
        return next_record(
            Sight(
                now=9,
                patience=PATIENCE,
                leading_since=0,
                fresh_token="",
                record=record,
                listed=listed,
                listed_at=listed_at,
                outcome=Outcome("failed", "", 7),
            )
        ).phase

    assert [phase("free", 6), phase("busy", 8), phase("attached", 8)] == ["attaching"] * 3
    assert phase("free", 8) == "releasing"


def test_an_idle_gpu_that_somebody_else_has_detached_is_attached_anew_for_the_next_claim():
    world = attached_world()
    waiting, world.demand, world.place = replace(world.demand, condition=None), None, None
    world.settle()
    world.list_gpus()
    world.demand = waiting
    world.settle()
    assert (world.demand.ready, len(world.attaches)) == (True, 2)


def test_a_lost_record_is_rebuilt_only_for_a_gpu_that_its_node_knows():
    world = attached_world()
    before, world.record = world.record, None
    assert (next_record(world.sight()).token, next_record(world.sight()).phase) == (before.token, "attached")
    world.echoes.clear()
    assert (next_record(world.sight()), is_withdrawn(world.sight())) == (None, True)


def test_an_echo_of_an_earlier_attach_confirms_nothing():
    record = Attachment(
        version=1,
        pool="fabric.rack",
        device="gpu-a",
        gpu="0",
        uuid=UUID,
        node="x",
        token="new",
        phase="releasing",
        since=5,
    )
    assert (
        next_record(
            Sight(
                now=6,
                patience=PATIENCE,
                leading_since=0,
                fresh_token="",
                record=record,
                echo=AttachStatus("old", "released"),
            )
        )
        == record
    )


def test_the_time_without_a_controller_does_not_count_against_the_gpu():
    world = World(random.Random(0))
    world.allocate()
    world.decide()
    world.now += 500
    assert "not ready on" in next_record(world.sight()).failure
    world.kill_controller()
    assert not next_record(world.sight()).failure


def test_pools_take_their_gpus_and_a_withdrawal_changes_one_slice():
    gpus = [
        FabricGpu(id=str(n), uuid=f"GPU-{n:04}", model="H100 PCIe", memory=80 << 30, zones=("z",)) for n in range(130)
    ]
    gpus += [
        FabricGpu(id="a", uuid=None),
        FabricGpu(id="b", uuid="GPU-0000"),
        FabricGpu(id="c", uuid=None, model="Other", zones=("z",)),
    ]
    pools = (
        Pool("h", {"k": "v"}, "z", "H100 PCIe", {"productName": "NVIDIA H100 PCIe"}),
        Pool("none", {"k": "v"}, "y"),
        POOL,
    )
    devices, warnings = listed_devices(gpus, FabricConfig(("true",), pools, {"c": "GPU-c"}))
    assert (len(devices), devices["gpu-c"].pool) == (130, POOL)
    assert [warning.split(",")[0].split(";")[0] for warning in warnings] == [
        "the fabric does not tell the UUID of a",
        "2 GPUs have the UUID GPU-0000",
        "pool none has no GPU",
    ]
    whole, less = (pool_slices(devices, withdrawn)["fabric.h"] for withdrawn in ((), {"gpu-0001"}))
    assert [whole[ending] == less[ending] for ending in whole] == [False, True, True]
    first = whole["0"]["devices"][0]
    assert (first["attributes"]["cudaComputeCapability"], first["capacity"]) == (
        {"version": "9.0.0"},
        {"memory": {"value": "80Gi"}},
    )
