"""A node in memory for `plan()` to run against. It knows who is really on each GPU, and checks every action.

The truth is kept by *cell*, the smallest thing that the kubelet hands out, in plain strings, so that it
shares no logic with the code under test.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from deviceplugin.agent.planner import actions
from deviceplugin.agent.planner.observation import Capabilities, Observation, Timers, needs_usage
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import report
from deviceplugin.agent.privileged.operations import SliceCache
from deviceplugin.model.assignments import Assignment, DesiredState
from deviceplugin.model.evidence import CheckpointView, Grant, Pod, PodResourcesView, Process, Unknown, UsageSnapshot
from deviceplugin.model.inventory import Gpu, GpuProcess, Inventory, MigInstance
from deviceplugin.model.ledger import Ledger, Offer, OfferedDevice
from deviceplugin.model.limits import HostMemory
from deviceplugin.model.status import MPS_RUNNING
from deviceplugin.model.workload import bind_mark

A, B, M = "GPU-a", "GPU-b", "GPU-m"
M1, M2 = f"{M}/gi1/ci0", f"{M}/gi2/ci0"
IDS = {A: A, B: B, M1: "MIG-1", M2: "MIG-2"}  # the kubelet's ID of each cell
INSTANCES = MigInstance(uuid="MIG-1", index="2:0", gi=1, ci=0), MigInstance(uuid="MIG-2", index="2:1", gi=2, ci=0)
INVENTORY = Inventory(
    platform="nvml",
    gpus=(
        Gpu(id=A, index="0", pci="0000:0a:00.0"),
        Gpu(id=B, index="1"),
        Gpu(id=M, index="2", mig_enabled=True, instances=INSTANCES),
    ),
)
MAIN, FOLDER = "/etc/assignments.yaml", "/etc/assignments.d"
SOURCES = ("api", "checkpoint", "pod-resources", "proc", "nvml", "inventory", "offers")
WRITES = ("SaveLedger", "SaveReleases", "AppendToJournal", "WriteFiles", "RemoveFiles", "ApplySlice", "RemoveSlice")
GI = 1 << 30
RESERVE = 4 * GI
HOST = HostMemory(100 * GI, {GI: 16}, {0: {GI: 10}, 1: {GI: 6}}, "0-7", "0-1")
ROOM = {"memory": 80 * GI, "pages": 16, "pages on 0": 10, "pages on 1": 6}  # what holds may have of HOST
GRACE = 3
RECORDING = 0.9  # the longest that an answered Allocate stays unrecorded


@functools.cache
def contains(name, part):
    return f"{part}/".startswith(name.partition("/slot")[0] + "/")


def cells(*atoms, among=IDS):
    return {cell for name in atoms for cell in among if contains(name, cell)}


def are_slots(*atoms):
    return all("/slot" in name for name in atoms)


def clashes(ours, theirs):
    touching = ((a, b) for a in ours for b in theirs if contains(a, b) or contains(b, a))
    return [(a, b) for a, b in touching if a == b or not are_slots(a, b)]


def takes(allocation):
    """Its share of each pool of ROOM."""
    limits = allocation and allocation.is_hold and allocation.assignment.limits
    if not limits:
        return {}
    pages = sum(count for _, count in limits.hugepages)
    return {"memory": limits.memory or 0, "pages": pages, f"pages on {limits.mems}": pages}


def hold(name, *devices, **fields):
    return Assignment(id=name, devices=devices, reservation="hold", **fields)


def binding(name, *devices, **fields):
    return Assignment(id=name, devices=devices, binding="kubernetes", reservation="kubernetes", **fields)


@dataclass
class RealPod:
    pid: int
    name: str
    cell: str
    kind: str  # "computing", "idle" (it only has the node), "init" (only its init container had it) or "static"
    recorded_at: float
    budget: bool = False
    phase: str = "Pending"
    in_api: bool = True
    running: bool = False
    in_checkpoint: bool = False
    grace_ends: float | None = None
    listed_until: float = float("inf")
    noticed: bool = False  # the agent had its chance to remember it
    traceless: bool = False  # only its UID still links it to the GPU
    claims: tuple[str, ...] = ()

    @property
    def uid(self):
        return f"uid-{self.pid}"

    @property
    def active(self):
        return self.in_api and self.phase in ("Pending", "Running")

    @property
    def present(self):
        return self.active or self.running


@dataclass
class Workload:
    pid: int
    owner: str
    atoms: tuple[str, ...]
    labelled: bool  # it has its bind's mark
    computing: bool
    forced: bool
    in_slice: bool
    bind: str
    overridden_by: frozenset[str] = frozenset()
    late: bool = False  # it started after its hold had left, so nothing could keep it from a GPU that was given on


class World:
    ids = IDS  # of every cell that the node can have
    most_reconciles = 30  # in a row

    def __init__(self, *, sized=False, **capabilities):
        self.sized = sized  # the host is HOST; otherwise its memory is unknown
        self.capabilities = Capabilities(**capabilities, **{"memory_reserve": RESERVE} if sized else {})
        self.clock = 0.0
        self.numbers = itertools.count(100)
        self.files, self.unassigned = {MAIN: ()}, "kubernetes"
        self.unreadable, self.main_missing = set(), False
        self.ledger, self.releases, self.safe_mode = None, (), False
        self.specs, self.env_files, self.journal = {}, {}, []
        self.pods, self.workloads, self.evicted = [], [], []
        self.bound_once = []  # every hold that has had a spec
        self.forced = set()
        self.slices = {}  # their limits; None for one that was left half made
        self.wiped = set()  # slices that a reboot took, until they are made again or no spec names them
        self.slice_cache = SliceCache(self, self)
        self.journal_full = False
        self.down = set()  # of SOURCES and WRITES, and "memory"
        self.vfio = frozenset()
        self.plugin, self.applied, self.served = "live", (None, 0), set(self.ids)  # or "stale", or "dead"
        self.believed, self.kubelet_lags = set(self.ids), False
        self.kubelet, self.empty_until = 0, 0.0
        self.reshape, self.mps = set(), set()  # GPUs that wait for a new shape, and that have a daemon
        self.timers, self.last = Timers(), None
        self.records_whole = self.in_step = self.events_exact = True
        self.crash_in = None  # actions

    # People

    def write(self, *assignments, path=MAIN, unassigned=None):
        generation = str(next(self.numbers))
        self.files[path] = tuple(replace(a, source=path, generation=generation, digest=generation) for a in assignments)
        self.unassigned = unassigned or self.unassigned

    def start_workload(self, owner, *, labelled=True, computing=True, in_slice=False):
        """It always leaves a trace: its label, its slice or a compute context."""
        spec = self.specs[owner]
        in_slice = in_slice and bool(spec.slice) and owner in self.slices
        computing = computing or not (labelled or in_slice)
        forced = owner in self.forced
        self.workloads.append(
            Workload(next(self.numbers), owner, spec.atoms, labelled, computing, forced, in_slice, spec.binds[-1])
        )
        return self.workloads[-1]

    def start_late(self, spec, *, computing):
        """From an env file that was read, or a container that was created, while the hold was bound."""
        job = Workload(
            next(self.numbers), spec.id, spec.atoms, True, computing, False, False, spec.binds[-1], late=True
        )
        holds = (*self.specs.values(), *(self.ledger.allocations.values() if self.ledger else ()))
        job.overridden_by = frozenset(hold.id for hold in holds if hold.state != "waiting")
        self.workloads.append(job)
        return job

    def reboot(self):
        """Specs stay, which is the harder case. Pods come back on their GPUs."""
        self.wiped |= self.slices.keys()
        self.slices, self.env_files, self.workloads = {}, {}, []
        self.restart_agent()
        self.restart_kubelet()

    def restart_agent(self):
        self.timers, self.slice_cache = Timers(), SliceCache(self, self)

    def lose_ledger(self):
        # Events travel in the ledger, so one that is lost in mid-change can take them along.
        self.events_exact &= self.in_step
        self.ledger = None
        self.workloads = [w for w in self.workloads if not w.late]  # it remembered their marks

    def corrupt_releases(self):
        self.releases, self.records_whole = Unknown("garbage"), False
        for pod in self.pods:
            pod.noticed = pod.traceless = False

    # Kubernetes

    def admissible(self):
        return self.believed & self.served if self.plugin != "dead" else set()

    def vacant(self):
        return sorted(self.admissible() - {pod.cell for pod in self.pods if pod.active and not pod.claims})

    def admit(self, cell, kind="computing", *, name=None, budget=False, slowly=False):
        assert cell in self.vacant()
        assert not self.hold_users(cell), f"a pod was admitted to {cell}, which a hold has"
        pid = next(self.numbers)
        pod = RealPod(pid, name or f"ml/pod-{pid}", cell, kind, self.clock + (RECORDING if slowly else 0), budget)
        self.pods.append(pod)
        self.tick(0)
        return pod

    def finish(self, pod):
        pod.phase, pod.running, pod.listed_until = "Succeeded", False, 0

    def force_delete(self, pod):
        pod.in_api, pod.listed_until = False, min(pod.listed_until, self.clock + 0.1)

    def prune_checkpoint(self):
        for pod in (pod for pod in self.pods if pod.in_checkpoint and not pod.active):
            pod.in_checkpoint, pod.traceless = False, pod.noticed

    def restart_kubelet(self):
        self.kubelet, self.empty_until = self.kubelet + 1, self.clock + 1

    def tick(self, seconds):
        self.clock += seconds
        for pod in self.pods:
            if pod.active and pod.phase == "Pending" and self.clock >= pod.recorded_at:
                pod.phase, pod.running, pod.in_checkpoint = "Running", True, True
            if pod.grace_ends is not None and self.clock >= pod.grace_ends:
                pod.in_api = pod.running = False
                pod.listed_until = 0
        if self.plugin == "live" and self.ledger:
            self.applied, self.served = (self.ledger.epoch, self.ledger.sequence), self.offered()
            self.reshape = {gpu for gpu in self.reshape if self.keeps_old_shape(gpu)}
        elif self.plugin == "live" and not self.has_traces():
            self.applied, self.served = (None, 0), self.present_cells()
        if not self.kubelet_lags:
            self.believed = set() if self.plugin == "dead" else set(self.served)

    def has_traces(self):
        """By which a kubelet plugin tells a lost ledger from a node that never had one."""
        return self.releases or self.safe_mode or self.specs

    def keeps_old_shape(self, gpu):
        """As the plugin judges it: an entry is stale once its unit has left Kubernetes without force."""
        holders = [pod for pod in self.pods if pod.in_checkpoint and pod.cell in self.cells(gpu)]
        if any(self.entry(pod.cell).owner == "kubernetes" or self.entry(pod.cell).forced for pod in holders):
            return True
        assert not [pod for pod in holders if pod.active], f"{gpu} changes shape under a pod"
        return False

    def stop_mps(self):
        """As `gpuplug mps` does once a GPU's releases wait for nothing else. Returns whether it stopped a daemon."""

        def reasons(gpu):
            return {b.reason for record, why in self.last.pending if gpu in self.cells(*record.atoms) for b in why}

        stopped = {gpu for gpu in self.mps if reasons(gpu) == {MPS_RUNNING}}
        assert not [pod for pod in self.pods if pod.active and pod.running and pod.cell in stopped & self.leaving()]
        self.mps -= stopped
        return bool(stopped)

    # systemd

    def existing(self):
        return frozenset(self.slices)

    def apply_slice(self, name, limits):
        assert self.ledger.allocations[name].is_hold, f"the binding {name} got a slice"
        self.slices.setdefault(name, None)
        if "ApplySlice" in self.down:
            raise OSError("systemd refuses")
        self.slices[name] = limits
        self.wiped.discard(name)

    def remove_slice(self, name):
        """The host spares a slice with a process. A plan may count on that only for a hold that lost its limits."""
        if not any(w.in_slice and w.owner == name for w in self.workloads):
            del self.slices[name]
            return True
        kept = self.ledger.allocations.get(name)
        assert kept and kept.is_hold and not kept.assignment.limits, f"the slice of {name} is stopped under a workload"
        return False

    # The truth

    def cells(self, *atoms):
        return cells(*atoms, among=self.ids)

    def present_cells(self):
        return set(self.ids)

    def check_slices(self):
        self.wiped &= {name for name, spec in self.specs.items() if spec.slice}
        for files, excused in ((self.specs, self.wiped), (self.env_files, ())):
            for name in (name for name, allocation in files.items() if allocation.slice):
                assert files[name].is_hold, f"the binding {name} names a slice"
                assert name in self.slices or name in excused, f"a file of {name} names a slice that does not exist"

    def check_admission(self, before):
        """A pool may be overfull only by what was let in while memory was unknown, or was adopted from a spec."""
        known, now = before.allocations if before else {}, self.ledger.allocations
        had = {name: [old for old in (known.get(name), self.adoptable(name, known)) if old] for name in now}
        for name in now if self.journal_full else ():
            assert now[name].atoms in [old.atoms for old in had[name]], f"{name} is admitted with a full journal"
        for pool, room in ROOM.items() if self.sized and "memory" not in self.down else ():
            shares = {name: takes(allocation).get(pool, 0) for name, allocation in now.items()}
            if any(shares[name] > max((takes(old).get(pool, 0) for old in had[name]), default=0) for name in now):
                assert sum(shares.values()) <= room, f"holds exceed the host's {pool}: {shares}"

    def adoptable(self, name, known):
        return self.specs.get(name) if name not in known or known[name].state == "waiting" else None

    def unit(self, cell):
        instance = cell.partition("/ci")[0]
        return instance if instance in self.ledger.units else cell.partition("/")[0]

    def entry(self, cell):
        return self.ledger.units[self.unit(cell)]

    def offered(self, kubelet_plugin="kubernetes"):
        return {c for c in self.ids if self.entry(c).owner == kubelet_plugin and self.entry(c).leaving_since is None}

    def leaving(self):
        return {cell for cell in self.ids if self.ledger and self.entry(cell).leaving_since}

    def hold_users(self, cell, *, forced_too=False):
        users = [(s.id, s.atoms, s.id in self.forced) for s in self.specs.values() if s.is_hold]
        users += [(w.owner, w.atoms, w.forced) for w in self.workloads if not w.late]
        return [owner for owner, atoms, forced in users if cell in self.cells(*atoms) and (forced_too or not forced)]

    def check_no_pod(self, where):
        assert not [pod for pod in self.pods if pod.present and pod.cell in where], f"a pod is still on {where}"
        assert not where & self.admissible(), f"the kubelet can still hand out {where}"

    def check_new_hold(self, new):
        for other in (spec for spec in self.specs.values() if spec.is_hold and spec.id != new.id):
            assert not clashes(new.atoms, other.atoms), f"{new.id} and {other.id} both have a spec"
        if new.id in self.forced:
            for workload in (w for w in self.workloads if clashes(new.atoms, w.atoms)):
                workload.overridden_by |= {new.id}
            return
        self.check_no_pod(self.cells(*new.atoms))
        for workload in (w for w in self.workloads if new.id not in (w.owner, *w.overridden_by)):
            # Nothing tells whose an unlabelled process is, on a GPU that slots share.
            known = workload.labelled or workload.in_slice
            found = [p for p in clashes(new.atoms, workload.atoms) if known or not are_slots(p[0])]
            assert not found, f"{new.id} is bound over {workload}"

    def check_eviction(self, pod):
        asking = [
            a.assignment for a in self.ledger.allocations.values() if a.is_hold and pod.cell in self.cells(*a.atoms)
        ]
        asking += [
            q.assignment
            for q in self.ledger.queue
            if q.assignment.cordon and pod.cell in self.cells(*q.assignment.devices)
        ]
        assert pod.cell not in self.offered(), f"the bystander {pod} was evicted"
        assert any(a.if_busy == "evict" and not a.count for a in asking) or (
            not asking and self.ledger.unassigned == "none"
        ), pod
        assert pod.kind != "static"

    def events(self, *kinds):
        return [(e.type, e.allocation) for e in self.journal if not kinds or e.type in kinds]

    def bound_by_journal(self):
        """Checks that each hold's events alternate, and returns the holds that they leave bound."""
        bound = set()
        for event in (event for event in self.journal if event.reservation == "hold"):
            if event.type in ("AllocationBound", "AllocationReleased"):
                assert (event.allocation in bound) == (event.type == "AllocationReleased"), f"{event} is out of turn"
                bound ^= {event.allocation}
        return bound

    # The agent

    def read(self, source, value):
        return Unknown(f"{source} is down") if source in self.down else value

    def desired(self):
        hidden = self.unreadable | ({MAIN} if self.main_missing else set())
        return DesiredState(
            tuple(a for path, listed in self.files.items() if path not in hidden for a in listed),
            None if MAIN in hidden else self.unassigned,
            MAIN,
            dict.fromkeys(sorted(self.unreadable & self.files.keys()), "garbage"),
            frozenset({MAIN} if self.main_missing else ()),
        )

    def gpu_processes(self):
        users = [(p.pid, p.cell) for p in self.pods if p.running and p.kind == "computing" and not p.traceless]
        computing = (w for w in self.workloads if w.computing)
        users += [(w.pid, cell) for w in computing for cell in sorted(self.cells(*w.atoms) & self.present_cells())]
        found = {A: [GpuProcess(1, compute=False)], B: [], M: []}  # a desktop, which must never block
        for pid, cell in users:
            gpu, *parts = cell.split("/")
            found[gpu].append(GpuProcess(pid, True, *(int(part[2:]) for part in parts)))
        down = "nvml" in self.down or "inventory" in self.down
        return {gpu: Unknown("nvml is down") if down else tuple(listed) for gpu, listed in found.items()}

    def usage(self):
        listed = [p for p in self.pods if p.phase == "Running" and self.empty_until <= self.clock < p.listed_until]
        grants = tuple(Grant(pod.name, self.ids[pod.cell]) for pod in listed if pod.kind != "init" and not pod.claims)
        listing = PodResourcesView(grants, frozenset(pod.name for pod in listed), str(self.kubelet))
        allocatable = self.read("api", {"gpu": len(self.believed)})
        return UsageSnapshot(
            began=self.clock,
            ended=self.clock,
            pod_resources=self.read("pod-resources", listing),
            allocatable=allocatable,
        )

    def processes(self):
        processes = [Process(pid=1, command="desktop")]
        for pod in (pod for pod in self.pods if pod.running):
            visible = not (pod.active or pod.traceless or "api" in self.down)
            sees = frozenset([pod.cell.partition("/")[0]] if visible else [])
            processes.append(Process(pid=pod.pid, command="pod", pod_uid=pod.uid, sees=sees))
        for w in self.workloads:
            marks = frozenset([bind_mark(w.bind)] if w.labelled else [])
            parent = w.owner if w.in_slice else None
            processes.append(Process(pid=w.pid, command="job", pod_uid=None, marks=marks, slice=parent))
        # What every hold leaves behind, which must never keep a GPU.
        left = frozenset(bind_mark(bind) for spec in self.bound_once for bind in spec.binds)
        return (*processes, Process(pid=2, command="tmux: server", pod_uid=None, marks=left, bystander=True))

    def observe(self):
        devices = tuple(OfferedDevice(self.ids[cell], cell) for cell in sorted(self.served))
        epoch, sequence = self.applied
        offer = Offer(
            version=1,
            instance="plugin",
            epoch=epoch,
            sequence=sequence,
            resources={"gpu": devices},
            reshape=tuple(self.reshape),
        )
        offers = () if self.plugin == "dead" else (offer,)
        grants = tuple(Grant(pod.uid, self.ids[pod.cell]) for pod in self.pods if pod.in_checkpoint)
        listed = (p for p in self.pods if p.in_api)
        pods = {p.uid: Pod(p.uid, p.name, p.phase, p.kind == "static", p.grace_ends, p.claims) for p in listed}
        allocations = self.ledger.allocations if self.ledger else {}
        slices = self.slice_cache.existing()
        current = [k for k, a in allocations.items() if self.specs.get(k) == self.env_files.get(k) == as_bound(a)]
        return Observation(
            now=self.clock,
            clock=self.clock,
            random_id=str(next(self.numbers)),
            capabilities=self.capabilities,
            inventory=None if "inventory" in self.down else INVENTORY,
            pci_on_vfio=self.vfio,
            desired=self.desired(),
            ledger=self.ledger,
            releases=self.releases,
            safe_mode=self.safe_mode,
            journaled=self.journal[-1].sequence if self.journal else 0,
            hold_specs=dict(self.specs),
            files_present=frozenset({*self.specs, *self.env_files}),
            files_current=frozenset(k for k in current if self.slice_cache.is_current(allocations[k])),
            offers=self.read("offers", offers),
            checkpoint=self.read("checkpoint", CheckpointView(grants, frozenset(self.ids[c] for c in self.believed))),
            pods=self.read("api", pods),
            gpu_processes=self.gpu_processes(),
            usage=self.usage() if self.ledger and needs_usage(self.ledger, self.safe_mode) else None,
            processes=self.read("proc", self.processes()),
            timers=self.timers,
            mps=frozenset(self.mps),
            systemd_slices=slices,
            memory=self.read("memory", HOST) if self.sized else Unknown("no figures"),
            journal_full=self.journal_full,
        )

    def reconcile(self):
        """Whether the agent would reconcile again at once."""
        self.tick(0.02)
        observed = self.observe()
        self.last = decided = plan(observed)
        self.status = report(observed, decided, {}, [], str)
        self.timers, self.in_step, changed = decided.timers, False, False
        for action in (*decided.ordered, *decided.best_effort):
            # A failing write of files comes after their slice is made.
            if type(action).__name__ in self.down - {"WriteFiles"}:
                if action in decided.ordered:
                    self.timers = Timers()
                    return False
                continue
            for _ in self.apply(action):
                changed = True
                self.check_slices()
                if self.crash_in is not None:
                    self.crash_in -= 1
                    if self.crash_in == 0:
                        self.crash_in = None
                        self.restart_agent()
                        return True
        self.in_step = not (decided.ordered or decided.best_effort)
        if not isinstance(observed.releases, Unknown):
            self.records_whole = True
            for pod in (pod for pod in self.pods if pod.in_checkpoint and pod.cell in self.leaving()):
                pod.noticed |= not self.down & {"checkpoint", "inventory"}
        return self.stop_mps() or changed

    def apply(self, action):
        """Yields after each write, where the agent can die."""
        match action:
            case actions.EnterSafeMode():
                self.safe_mode = True
                yield
                self.releases = ()
            case actions.LeaveSafeMode():
                self.safe_mode = False
            case actions.SaveReleases(releases):
                self.releases = releases
            case actions.SaveLedger(ledger):
                self.save_ledger(msgspec.json.decode(msgspec.json.encode(ledger), type=Ledger))
            case actions.AppendToJournal(events):
                for event in events:
                    assert event.sequence == len(self.journal) + 1, "an event was lost or doubled"
                    self.journal.append(event)
                    yield
                return
            case actions.RemoveFiles(name):
                self.specs.pop(name, None)
                yield
                self.env_files.pop(name, None)
            case actions.RemoveSlice(name):
                if not self.remove_slice(name):
                    return
            case actions.WriteFiles(allocation):
                yield from self.write_files(allocation)
                return
            case actions.Evict(target):
                pod = next(pod for pod in self.pods if pod.uid == target.uid)
                self.check_eviction(pod)
                if pod.budget:
                    return
                pod.grace_ends = self.clock + GRACE
                self.evicted.append(pod)
        yield

    def write_files(self, allocation):
        name, new = allocation.id, as_bound(allocation)
        if not self.slice_cache.is_current(allocation):
            try:
                self.slice_cache.apply(allocation)
            except OSError:
                return
            yield
        if "WriteFiles" in self.down:
            return
        assert not new.slice or self.slices[name] == new.assignment.limits, f"the slice of {name} lacks its limits"
        old = self.specs.get(name)
        assert old is None or (old.atoms, old.is_hold) == (new.atoms, new.is_hold)
        if old is None and new.is_hold:
            self.check_new_hold(allocation)
            self.bound_once.append(new)
        for files in (self.env_files, self.specs) if allocation.state == "bound" else (self.specs, self.env_files):
            files[name] = new
            yield

    def save_ledger(self, ledger):
        before, self.ledger = self.ledger, ledger
        assert before is None or (ledger.epoch, ledger.sequence) == (before.epoch, before.sequence + 1)
        self.check_admission(before)
        for cell in self.offered():
            assert not self.hold_users(cell, forced_too=True), f"{cell} is offered while a hold has it"
        for name, allocation in ledger.allocations.items():
            old = before.allocations.get(name) if before else None
            if allocation.state == "binding" and (old is None or old.state == "waiting"):
                self.forced = self.forced | {name} if allocation.assignment.force else self.forced - {name}
        for event in (event for event in ledger.events if not before or event.sequence > before.last_event):
            if event.type == "KubernetesReleased":
                (unit,) = event.atoms
                assert unit not in self.mps, f"{unit} is released with its MPS daemon running"
                self.check_no_pod({c for c in self.cells(unit) if "/" in unit or not self.had_entry(before, c)})
            elif event.type == "AllocationBound":
                assert event.allocation in self.specs.keys() & self.env_files.keys()
                assert event.cgroup_parent == self.specs[event.allocation].slice
            elif event.type == "AllocationReleased" and event.reservation == "hold":
                assert event.allocation not in {*self.specs, *self.env_files}
        for pod in (pod for pod in self.pods if pod.cell not in self.leaving()):
            pod.noticed = pod.traceless = False
        for cell in self.leaving():
            assert any(cell in self.cells(*r.atoms) for r in self.releases), f"{cell} is leaving with no record"

    def had_entry(self, before, cell):
        return "/" in cell and any(cell.partition("/ci")[0] in ledger.units for ledger in (before, self.ledger))

    def run(self, seconds=0.0):
        """Reconciles as the agent schedules them. Only a pod that changes wakes it early."""
        end = self.clock + seconds
        while True:
            assert any(not self.reconcile() for _ in range(self.most_reconciles)), "the reconciles do not settle"
            wakes = [t for p in self.pods for t in (p.grace_ends, p.recorded_at) if t and t > self.clock]
            if self.last.requeue_after < math.inf:
                assert self.last.requeue_after > 0 or self.down & {*WRITES}, "the agent spins"
                wakes.append(self.clock + max(self.last.requeue_after, 0.5 if self.down & {*WRITES} else 0))
            if min(wakes, default=end + 1) > end:
                self.tick(max(end - self.clock, 0))
                return
            self.tick(min(wakes) - self.clock)

    def at_rest(self):
        return (
            not (self.reconcile() or self.last.best_effort or self.last.pending) and self.last.requeue_after == math.inf
        )

    def state(self, name):
        return [status.reason or status.state for status in self.status.assignments if status.id == name]

    def reasons(self):
        return {blocker.reason for _, blockers in self.last.pending for blocker in blockers}


def as_bound(allocation):
    return replace(allocation, state="bound")
