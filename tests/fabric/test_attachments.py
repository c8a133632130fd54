"""The controller's decisions against a fabric, nodes and a scheduler in memory, which know the truth."""

import random

from msgspec.structs import replace

from deviceplugin.fabric.policy.attachments import CALLS, is_withdrawn, next_record, next_timeout, request_of
from deviceplugin.fabric.policy.observation import Observation, Outcome, Timeouts
from deviceplugin.fabric.policy.pools import ListedGpu, listed_devices, pool_slices
from deviceplugin.fabric.policy.report import condition_updates
from deviceplugin.fabric.types import AllocatedDevice, Attachment, FabricConfig, FabricGpu, Pool
from deviceplugin.model.attach import AttachStatus

UUID, POOL = "GPU-a", Pool("rack", {"rack": "1"})
ATTACHING = Attachment(
    version=1, pool="fabric.rack", device="gpu-a", gpu="0", uuid=UUID, node="x", token="t", phase="attaching", since=5
)
TIMEOUTS = Timeouts(idle=10, attach=100, retry=50)
USUAL_ORDER = ["decide", "annotate", "report_status", "call", "finish_task", "set_conditions"]


class World:
    """One GPU, two nodes. Each method is one step that can come at any time."""

    def __init__(self, chance):
        self.chance, self.now, self.leading_since = chance, 1.0, 0.0
        self.record = self.allocated = self.place = self.task = self.user = None
        self.outcomes, self.requests, self.statuses, self.released = {}, {}, {}, set()
        self.published, self.faulty, self.attaches = True, False, []
        self.list_gpus()

    def allocate(self):
        if self.published and not self.allocated:
            self.allocated = AllocatedDevice(
                claim="ml/c",
                uid=str(self.now),
                node=self.chance.choice("xy"),
                allocated_at=self.now,
                pool="fabric.rack",
                device="gpu-a",
            )

    def free_claim(self):
        self.allocated = None

    def start_pod(self):
        if self.allocated and self.allocated.ready and self.user is None:
            assert self.place == self.allocated.node, "a pod is bound without its GPU"
            self.user = self.place

    def end_process(self):
        self.user = self.user if self.allocated and self.allocated.ready else None

    def wait(self):
        self.now += self.chance.choice([1, 1, 1, 15, 120])

    def kill_controller(self):
        self.outcomes, self.leading_since = {}, self.now
        self.list_gpus()

    def list_gpus(self):
        self.now += 0.01
        state = "busy" if self.task else "attached" if self.place else "free"
        self.listed = ListedGpu(POOL, UUID, FabricGpu(id="0", uuid=UUID, state=state, node=self.place)), self.now

    def report_status(self):
        node = self.chance.choice("xy")
        if (request := self.requests.get(node)) is None:
            self.statuses.pop(node, None)
        elif request.state != "release":
            self.statuses[node] = AttachStatus(request.token, "present" if self.place == node else "expecting")
        else:
            self.statuses[node] = AttachStatus(request.token, "releasing" if self.user == node else "released")
            self.released |= {request.token} if self.user != node else set()

    def observe(self):
        self.now += 0.01
        record = self.record
        node_status = self.statuses.get(record.node if record else self.listed[0].gpu.node)
        outcome = self.outcomes.get((record.token, record.phase)) if record else None
        allocated = (self.allocated,) if self.allocated else ()
        return Observation(
            now=self.now,
            timeouts=TIMEOUTS,
            leading_since=self.leading_since,
            fresh_token=str(self.now),
            record=record,
            listed=self.listed[0],
            listed_at=self.listed[1],
            allocated=allocated,
            node_status=node_status,
            outcome=outcome,
        )

    def decide(self):
        self.record = next_record(self.observe())

    def annotate(self):
        request = self.record and request_of(self.record)
        self.requests = {self.record.node: request} if request else {}

    def set_conditions(self):
        if next_record(observed := self.observe()) == self.record:
            self.published = not is_withdrawn(observed)
            for update in condition_updates(observed, is_published=self.published):
                self.allocated = replace(self.allocated, condition=update.condition)
                assert not self.allocated.ready or self.place == self.allocated.node, "Ready without the GPU"
                assert not (self.allocated.failed and self.published), "the retry would get the same GPU"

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
            assert target is None or self.statuses[target].token == record.token, "the node does not expect it"
            assert target or record.token in self.released, "pulled before the node has released it"
            self.attaches += [record.token] if target else []
            self.task, self.outcomes[key] = (target,), Outcome("running")

    def finish_task(self):
        if self.task:
            assert self.user is None, "pulled from under a process"
            (self.place,), self.task = self.task, None

    def settle(self):
        for _ in range(40):
            for step in USUAL_ORDER:
                getattr(self, step)()


STEPS = ["allocate", "free_claim", "start_pod", "end_process", "wait", "kill_controller", "list_gpus"]
STEPS += USUAL_ORDER * 4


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
        world.faulty, world.allocated, world.user = False, None, None
        for _ in range(4):
            world.now += 200
            world.settle()
        assert (world.record, world.place, world.published) == (None, None, True), f"seed {seed}"
        world.allocate()
        world.settle()
        assert world.allocated.ready, f"seed {seed}"
    assert attaches > 150, "too few histories get as far as an attach"


def attached_world():
    world = World(random.Random(0))
    world.allocate()
    world.settle()
    assert world.allocated.ready
    return world


def test_the_next_claim_on_the_node_reuses_the_attach_until_the_idle_time_is_over():
    world = attached_world()
    waiting, world.allocated = replace(world.allocated, condition=None), None
    world.settle()
    assert (world.record.state, next_timeout(world.observe())) == ("idle", world.record.idle_since + TIMEOUTS.idle)
    world.allocated = waiting
    world.settle()
    assert (world.allocated.ready, len(world.attaches), world.record.state) == (True, 1, "attached")


def test_a_silent_node_keeps_its_gpu_until_an_operator_has_detached_it():
    world = attached_world()
    world.allocated, world.report_status = None, lambda: None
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
    record = ATTACHING

    def phase(state, listed_at):
        listed = ListedGpu(POOL, UUID, FabricGpu(id="0", uuid=UUID, state=state))
        return next_record(
            Observation(
                now=9,
                timeouts=TIMEOUTS,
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


def test_an_idle_gpu_that_somebody_else_has_detached_is_attached_again_for_the_next_claim():
    world = attached_world()
    waiting, world.allocated, world.place = replace(world.allocated, condition=None), None, None
    world.settle()
    world.list_gpus()
    world.allocated = waiting
    world.settle()
    assert (world.allocated.ready, len(world.attaches)) == (True, 2)


def test_a_lost_record_is_rebuilt_only_for_a_gpu_that_its_node_knows():
    world = attached_world()
    before, world.record = world.record, None
    assert (next_record(world.observe()).token, next_record(world.observe()).phase) == (before.token, "attached")
    world.statuses.clear()
    assert (next_record(world.observe()), is_withdrawn(world.observe())) == (None, True)


def test_a_status_of_an_earlier_attach_confirms_nothing():
    record = replace(ATTACHING, token="new", phase="releasing")
    assert (
        next_record(
            Observation(
                now=6,
                timeouts=TIMEOUTS,
                leading_since=0,
                fresh_token="",
                record=record,
                node_status=AttachStatus("old", "released"),
            )
        )
        == record
    )


def test_the_time_without_a_controller_does_not_count_against_the_gpu():
    world = World(random.Random(0))
    world.allocate()
    world.decide()
    world.now += 500
    assert "not ready on" in next_record(world.observe()).failure
    world.kill_controller()
    assert not next_record(world.observe()).failure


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
