"""The world of `world.py` with an API server's GPUHolds, a watch that can lag or fail, and people who share GPUs."""

from dataclasses import dataclass

from msgspec.structs import replace

from deviceplugin.agent.planner.objects import hold_outcomes, with_objects
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.objects import FINISHED, HoldObject, HoldStatus, is_from_object
from tests.agent.planner.world import World, clashes


@dataclass
class RealObject:
    uid: str
    assignment: Assignment
    generation: int = 1
    garbled: bool = False
    finalizer: bool = False
    deleting: bool = False
    released_by: str = ""
    status: HoldStatus | None = None

    def as_watched(self):
        return HoldObject(
            uid=self.uid,
            name=self.assignment.id,
            generation=self.generation,
            assignment=None if self.garbled else self.assignment,
            problem="garbage" if self.garbled else "",
            deleting=self.deleting,
            finished=bool(self.status and self.status.phase in FINISHED),
            released_by=self.released_by,
        )


def request_of(assignment):
    return assignment.source, assignment.id, assignment.requested_at, assignment.devices


class SharedWorld(World):
    """It also checks why each object's hold ends, that an expired one stays ended, and the order of the queue."""

    def __init__(self, **capabilities):
        super().__init__(**capabilities)
        self.objects = {}  # at the API server, by name
        self.watch, self.watched = "live", ()  # or "stale", which shows what it last saw, or "lost"
        self.released_here = {}  # who has run `release` on the node, by id
        self.excused = set()  # the requests of objects that somebody has released there
        self.bound_at, self.expired = {}, {}  # by request: when its spec was first due, and the length that ran out
        self.arrived = {}  # when each queued request was first stored, as a number that grows

    # People

    def create(self, assignment):
        name, number = assignment.id, next(self.numbers)
        stamps = {"source": f"gpuhold/{name}", "requested_at": number, "generation": str(number), "digest": str(number)}
        self.objects.setdefault(name, RealObject(f"uid-{number}", replace(assignment, **stamps)))
        return self.objects[name]

    def edit(self, name, *, garbled=False, **fields):
        found = self.objects[name]
        found.generation, found.garbled = found.generation + 1, garbled
        stamps = dict.fromkeys(("generation", "digest"), str(next(self.numbers)))
        found.assignment = replace(found.assignment, **stamps, **fields)

    def delete(self, name, by=""):
        found = self.objects[name]
        found.deleting, found.released_by = True, by
        if not found.finalizer:
            del self.objects[name]

    def release_on_the_node(self, name, by):
        self.released_here[name] = by
        self.excused.add(request_of(self.ledger.requests[name]))

    def restart_agent(self):
        super().restart_agent()
        self.watch = "lost" if self.watch == "stale" else self.watch

    def lose_ledger(self):
        super().lose_ledger()
        self.expired, self.arrived, self.bound_at = {}, {}, {}

    # The agent

    def observe(self):
        if self.watch == "live":
            self.watched = tuple(found.as_watched() for found in self.objects.values())
        objects = Unknown("the watch is lost") if self.watch == "lost" else self.watched
        present = self.ledger.requests if self.ledger else {}
        self.released_here = {
            k: by for k, by in self.released_here.items() if k in present and request_of(present[k]) in self.excused
        }
        observed = super().observe()
        files = replace(observed.desired, released_by=self.released_here)
        self.observed = replace(observed, desired=with_objects(files, objects, self.ledger), hold_objects=objects)
        return self.observed

    def reconcile(self):
        again = super().reconcile()
        if self.watch == "lost" or self.ledger != self.last.ledger:
            return again
        before = [found.as_watched() for found in self.objects.values()]
        outcomes = hold_outcomes(self.observed, self.last, self.status)
        for name, found in list(self.objects.items()):
            if found.uid in outcomes:
                self.carry_out(name, found, outcomes[found.uid])
        return again or (self.watch == "live" and before != [found.as_watched() for found in self.objects.values()])

    def carry_out(self, name, found, outcome):
        found.status = outcome.status
        found.finalizer |= not found.deleting
        own = [spec for spec in self.bound_once if request_of(spec.assignment) == request_of(found.assignment)]
        if outcome.status.phase == "Bound":
            assert self.ledger.allocations[name].state == "bound"
        if outcome.action == "delete" and outcome.status.observed_generation == found.generation:
            assert request_of(found.assignment) in {*self.expired, *self.excused}, f"{name} is deleted without cause"
            self.delete(name)
        elif outcome.action == "let go":
            binds = {spec.binds[-1] for spec in own}
            assert found.deleting and self.specs.get(name) not in own, f"{name} goes before its spec"
            traced = (w for w in self.workloads if w.labelled and not w.late)
            assert not [w for w in traced if w.bind in binds and name not in self.specs], f"{name} goes too early"
            del self.objects[name]

    # The truth

    def save_ledger(self, ledger):
        before = self.ledger
        super().save_ledger(ledger)
        had = before.allocations if before else {}
        for key, old in had.items():
            if old.has_files and not (key in ledger.allocations and ledger.allocations[key].has_files):
                self.check_end(old)
        for key, new in ledger.allocations.items():
            request = request_of(new.assignment)
            if not new.has_files:
                self.bound_at.pop(request, None)
            elif new.state == "binding":
                self.bound_at.setdefault(request, self.clock)
            if key not in had and not new.has_files:
                self.check_turn(new)
            if (length := self.expired.pop(request, None)) is not None:
                is_longer = (new.assignment.expires_after or length + 1) > length
                assert is_longer and not is_from_object(new.assignment.source), f"{key} is back after it expired"
        for cordon in (entry.assignment for entry in ledger.queue if entry.assignment.cordon):
            assert not self.cells(*cordon.devices) & self.offered(), f"pods can get a GPU of the cordon {cordon.id}"
        queued = [request_of(entry.assignment) for entry in ledger.queue]
        self.arrived = {request: self.arrived.get(request) or next(self.numbers) for request in queued}

    def check_eviction(self, pod):
        super().check_eviction(pod)
        asking = [r for r in self.ledger.requests.values() if r.evicts and pod.cell in self.cells(*r.devices)]
        assert self.watch != "lost" or not all(is_from_object(r.source) for r in asking), "it may have been deleted"

    def check_end(self, old):
        request, ended = request_of(old.assignment), self.ledger.ended.get(old.id)
        since = self.bound_at.pop(request, None)
        if ended and ended.reason == "expired":
            length = ended.assignment.expires_after
            assert since is None or self.clock >= since + length, f"{old.id} expires early"
            self.expired[request] = length
        elif old.assignment.source.startswith("gpuhold/") and request not in self.excused:
            found = self.objects.get(old.id)
            is_gone = found is None or found.deleting or request_of(found.assignment) != request
            assert is_gone, f"{old.id} ends although its object still asks for it"

    def check_turn(self, new):
        mine = self.arrived.get(request_of(new.assignment), float("inf"))
        for ahead in (entry.assignment for entry in self.ledger.queue if not new.assignment.cordon):
            if self.arrived.get(request_of(ahead), float("inf")) < mine:
                overtakes = clashes(new.atoms, ahead.devices) or (ahead.count and new.assignment.queue)
                assert not overtakes, f"{new.id} overtakes {ahead.id}"
