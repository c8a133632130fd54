"""The world with DRA beside the device plugin: a scheduler, a claim controller, the kubelet's half and a driver.

Only the ledger's permission to prepare is the code under test. Prepare goes step by step, so that reconciles
can interleave.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from deviceplugin.dra.policy.preparation import NotYetError, require_permission
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.claims import Claim, PreparedClaim, PreparedDevice, Result
from deviceplugin.model.evidence import Pod, Unknown
from deviceplugin.model.ledger import Offer, OfferedDevice
from tests.agent.planner.world import IDS, RealPod, World, cells

NAMES = {cell: f"device-{number}" for number, cell in enumerate(IDS)}
STEPS = 6  # from a scheduled pod to a running one


def dra_binding(name, *devices, **fields):
    return Assignment(id=name, devices=devices, binding="dra", reservation="dra", **fields)


@dataclass
class ClaimPod(RealPod):
    admin: bool = False
    interrupted_on: str | None = None  # the leaving cell that it ran on until a reboot

    @property
    def present(self):
        return self.running and not self.admin


@dataclass
class RealClaim:
    name: str
    admin: bool
    cell: str | None = None  # its allocation
    timely: bool = False  # allocated from a slice that still had the device, so it must not be passed over
    reserved: list = field(default_factory=list)
    users: list = field(default_factory=list)  # the pods that the kubelet has taken it up for
    given: str | None = None  # the answer to Prepare, which the kubelet keeps until Unprepare
    call: object = None  # a Prepare in progress

    def stored(self):
        results = (Result("r", "node", NAMES[self.cell], self.admin),) if self.cell else ()
        return Claim(self.name, self.name, results, (), tuple(pod.uid for pod in self.reserved), "node")


class DraWorld(World):
    def __init__(self, **options):
        super().__init__(node="node", **options)
        self.claims, self.records = [], {}
        self.driver, self.driver_applied, self.driver_serves = "live", (None, 0), set()  # or "stale", or "dead"
        self.published, self.cached = set(), set()  # in the slices, and in the scheduler's copy of them
        self.lagging = set()  # of "slices", "scheduler" and "claims", which then move only by hand
        self.not_ready = None  # why the driver cannot serve
        self.meanwhile = None  # happens once, between a reconcile's usage snapshot and its release of a unit

    # The cluster

    def allocatable(self, *, admin=False):
        return sorted(self.cached - {claim.cell for claim in self.claims if not (admin or claim.admin)})

    def schedule(self, cell, kind="computing", *, admin=False, claim=None):
        """A pod with a new claim, or with an earlier one, which keeps its allocation if it has one."""
        if claim is None:
            self.claims.append(claim := RealClaim(f"ml/claim-{next(self.numbers)}", admin))
        if claim.cell is None:
            assert cell in self.allocatable(admin=claim.admin)
            claim.cell = cell
            claim.timely = bool(cell in self.published and self.ledger and self.entry(cell).owner == "dra")
        pid, kind = next(self.numbers), "idle" if claim.admin else kind
        pod = ClaimPod(pid, f"ml/pod-{pid}", claim.cell, kind, float("inf"), claims=(claim.name,), admin=claim.admin)
        self.pods.append(pod)
        claim.reserved.append(pod)
        return pod

    def claim_of(self, pod):
        return next(claim for claim in self.claims if claim.name in pod.claims)

    def free_claims(self):
        for claim in self.claims:
            claim.reserved = [pod for pod in claim.reserved if pod.active]
            claim.cell = claim.cell if claim.reserved else None

    def work(self, steps=STEPS):
        """The kubelet and the driver go on with each claim."""
        for claim in self.claims:
            claim.users += [pod for pod in claim.reserved if pod.active and pod not in claim.users]
            for _ in range(steps):
                if not self.step(claim):
                    break

    def step(self, claim):
        waiting = [pod for pod in claim.users if pod.phase == "Pending" and pod.grace_ends is None]
        if claim.call:
            if next(claim.call, "done") == "done":
                claim.call = None
                return bool(claim.given)
        elif claim.given and waiting:  # even one that was deleted by force meanwhile
            for pod in waiting:
                self.start(pod, claim)
        elif self.driver == "dead":
            return False
        elif any(pod.active for pod in waiting):
            claim.call = self.prepare(claim)
        elif claim.users and not any(pod.active or pod.running for pod in claim.users):
            self.records.pop(claim.name, None)
            claim.given, claim.users = None, []
        else:
            return False
        return True

    def api_pods(self):
        return [Pod(pod.uid, pod.name, pod.phase) for pod in self.pods if pod.active]

    def prepare(self, claim):
        def is_permitted():
            if isinstance(self.releases, Unknown) and cell in self.leaving():
                return False
            try:
                require_permission(record, self.ledger, lambda: self.releases, lambda _: claim.stored(), self.api_pods)
            except NotYetError:
                return False
            return True

        cell, pods = claim.cell, claim.stored().pods
        if cell is None or "api" in self.down:
            return
        device = PreparedDevice(
            name=NAMES[cell], pool="node", request="r", type="gpu", atom=cell, uuid=IDS[cell], admin=claim.admin
        )
        record = PreparedClaim(uid=claim.name, name=claim.name, pods=pods, devices=(device,))
        if not is_permitted():
            return
        yield
        if not claim.admin and any(d.atom == cell for other in self.records.values() for d in other.owned):
            return
        self.records[claim.name] = record
        yield
        if not is_permitted():
            del self.records[claim.name]
            return
        yield
        self.records[claim.name], claim.given = replace(record, completed=True), cell

    def start(self, pod, claim):
        pod.cell, pod.phase, pod.running = claim.given, "Running", True
        if pod.present:
            others = [p for p in self.pods if p.present and p.cell == pod.cell and p.claims != pod.claims]
            assert not others and not self.hold_users(pod.cell), f"{pod} starts on a GPU that is another's"

    def set_driver(self, state):
        for claim in self.claims if state == "dead" else ():
            claim.call = None
        if self.driver == "dead" != state:
            self.records = {name: record for name, record in self.records.items() if record.completed}
            self.driver_applied, self.driver_serves = (None, 0), set()
        self.driver = state

    def reboot(self):
        super().reboot()
        self.records, self.published = {}, set()
        for claim in self.claims:
            claim.given = claim.call = None
            claim.users = []
        for pod in (pod for pod in self.pods if pod.claims and pod.running):
            pod.running, pod.phase = False, "Pending" if pod.active else "Failed"
            pod.interrupted_on = pod.cell if pod.cell in self.leaving() else pod.interrupted_on
            pod.cell = self.claim_of(pod).cell or pod.cell

    def lose_ledger(self):
        super().lose_ledger()
        for claim in self.claims:
            claim.timely = False

    def tick(self, seconds):
        super().tick(seconds)
        if self.driver == "live" and self.ledger:
            self.driver_applied, self.driver_serves = (self.ledger.epoch, self.ledger.sequence), self.offered("dra")
        elif self.driver == "live" and not self.has_traces():
            self.driver_applied, self.driver_serves = (None, 0), set()
        if "slices" not in self.lagging:  # the kubelet removes those of a dead driver
            self.published = set() if self.driver == "dead" or self.not_ready else set(self.driver_serves)
        if "scheduler" not in self.lagging:
            self.cached = set(self.published)
        if "claims" not in self.lagging:
            self.free_claims()
            self.work()

    def has_traces(self):
        return super().has_traces() or self.records

    # The truth

    def claimed(self):
        """The cells that the kubelet can start a claim's container on, or has."""
        given = {claim.given for claim in self.claims if claim.given and not claim.admin}
        return given | {pod.cell for pod in self.pods if pod.claims and pod.present}

    def admit(self, cell, *arguments, **options):
        assert cell not in self.claimed(), f"the plugin hands out {cell}, which a claim has"
        return super().admit(cell, *arguments, **options)

    def check_no_pod(self, where):
        super().check_no_pod(where)
        assert not where & self.claimed(), f"a claim still has {where}"
        passed_over = [c for c in self.claims if c.cell in where and c.timely and not c.admin]
        assert not [c for c in passed_over if any(pod.active for pod in c.reserved)], f"{passed_over} can never start"

    def check_eviction(self, pod):
        """A pod goes for an assignment that says so, or for `unassigned: none`. Never for a change of plugin."""
        own = "dra" if pod.claims else "kubernetes"
        on = {pod.cell, self.claim_of(pod).cell, pod.interrupted_on} if pod.claims else {pod.cell}
        assert pod.kind != "static" and not (pod.claims and pod.admin)

        def has_cause(cell):
            assignments = [a.assignment for a in self.ledger.allocations.values() if cell in cells(*a.atoms)]
            gone = [d.allocation.assignment for d in self.ledger.terminating if cell in cells(*d.allocation.atoms)]
            if assignments:
                return any(assignment.binding != own and assignment.if_busy == "evict" for assignment in assignments)
            ended = any(old.binding == own and old.if_busy == "evict" for old in gone)
            return self.ledger.unassigned == "none" or (ended and self.ledger.unassigned != own)

        assert any(map(has_cause, on - {None} - self.offered(own))), f"the bystander {pod} was evicted"

    def save_ledger(self, ledger):
        if self.meanwhile and any(e.type == "KubernetesReleased" for e in ledger.events[-1:]):
            happen, self.meanwhile = self.meanwhile, None
            happen()
        super().save_ledger(ledger)
        assert not self.offered() & self.claimed(), "the plugin is given a claim's GPU"
        for cell in self.offered("dra"):
            assert not self.hold_users(cell, forced_too=True), f"{cell} is DRA's while a hold has it"
            assert not [p for p in self.pods if p.present and p.cell == cell and not p.claims], f"{cell} has a pod"
            assert cell not in self.admissible(), f"both kubelet plugins hand out {cell}"
        for claim in self.claims:  # force passes over claims
            claim.timely &= claim.cell is not None and not self.entry(claim.cell).forced

    # The agent

    def usage(self):
        usage = super().usage()
        if not any(unit.leaving_since and unit.owner == "dra" for unit in self.ledger.units.values()):
            return usage
        named = {name for pod in self.pods if pod.active for name in pod.claims}
        published = frozenset(NAMES[cell] for cell in self.published)
        claims = tuple(claim.stored() for claim in self.claims if claim.cell and claim.name in named)
        return replace(usage, published=self.read("api", published), claims=self.read("api", claims))

    def observe(self):
        observed = replace(super().observe(), prepared=self.read("claims.json", tuple(self.records.values())))
        if self.driver == "dead" or isinstance(observed.offers, Unknown):
            return observed
        devices = tuple(OfferedDevice(NAMES[cell], cell) for cell in sorted(self.driver_serves))
        places = {f"node/{name}": cell for cell, name in NAMES.items()}
        epoch, sequence = self.driver_applied
        offer = Offer(
            version=1,
            instance="driver",
            epoch=epoch,
            sequence=sequence,
            resources={"gpu.nvidia.com": devices},
            kubelet_plugin="dra",
            places=places,
            not_ready=self.not_ready,
        )
        return replace(observed, offers=(*observed.offers, offer))
