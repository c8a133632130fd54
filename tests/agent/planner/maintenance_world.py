"""The world of `shared_world.py` with GPUs that can be reset and partitioned, the Node's labels, and the agent's job.

A job goes on by one call of the driver between two reconciles, so that anything can happen in the middle of it. Each
call is checked against who is really on the hardware then.
"""

from collections import defaultdict

from msgspec.structs import replace

from deviceplugin.agent.planner import actions
from deviceplugin.agent.planner.observation import RepairLimits
from deviceplugin.model.assignments import OWN_SOURCE, Action
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.maintenance import OPERATOR_LABELS, Failure, JobState, ResetJob
from deviceplugin.model.mig import CONFIG_LABEL
from deviceplugin.model.report import PluginReport
from tests.agent.planner import mig_hardware
from tests.agent.planner.mig_hardware import CONFIGS, INDEXES, LAYOUTS, OFF, Card, arrangements, cell_of
from tests.agent.planner.shared_world import SharedWorld, request_of
from tests.agent.planner.world import A, B, M

DAY = 24 * 3600
LIMITS = RepairLimits(per_day=2, max_faulty=2, delay=1)


class DriverError(Exception):
    """A call of a job has failed. Its arguments are those of a `Failure`."""


def is_repair(assignment):
    return (assignment.source, assignment.action) == (OWN_SOURCE, Action.RESET)


def gpu_of(name):
    return name.partition("/")[0]


class MaintenanceWorld(SharedWorld):
    """It starts with MIG off on A, and with M in two halves."""

    ids = mig_hardware.IDS
    most_reconciles = 150

    def __init__(self, *, mig_if_busy="evict", repairs=LIMITS, bridged=False, in_vm=False, **capabilities):
        super().__init__(mig_if_busy=mig_if_busy, repairs=repairs, **capabilities)
        self.cards = {A: Card(A), B: Card(B), M: Card(M, mig=True, instances={1: True, 2: True})}
        self.peers = {A: (B,), B: (A,)} if bridged else {}
        self.in_vm, self.boots = in_vm, 0
        self.served, self.believed = self.present_cells(), self.present_cells()
        self.config, self.paused, self.node_known = None, False, True  # what the Node's labels say
        self.seen_config = None  # the last that the agent has stored
        self.job, self.calls = None, iter(())
        self.job_stalls = False
        self.mishap = None  # "stall", "fail" or "crash", and the number of calls until then
        self.operator_has_driver = self.job_has_driver = False
        self.scan, self.reported = self.inventory(), set()  # the agent's, and the faults that the plugin knows
        self.done = []  # each change of the hardware
        self.repair_times = defaultdict(list)
        self.finished = set()  # the requests for a reset whose outcome is on record
        self.doomed = set()  # the holds for a reset that were admitted although it could not work

    # People and faults

    def ask_for_reset(self, assignment):
        return self.create(replace(assignment, action=Action.RESET))

    def reboot(self):
        """A pod whose device has gone fails."""
        self.boots += 1
        for card in self.cards.values():
            card.reboot()
        for pod in (pod for pod in self.pods if pod.cell not in self.present_cells()):
            self.finish(pod)
        self.served &= self.present_cells()
        self.believed &= self.served
        self.reported &= self.faulty()
        super().reboot()

    def restart_agent(self):
        super().restart_agent()
        self.job, self.calls = None, iter(())
        self.job_stalls = self.operator_has_driver = self.job_has_driver = False

    def lose_ledger(self):
        """Of the resets that have ended, the agent now knows only those that its watch shows."""
        super().lose_ledger()
        self.repair_times.clear()
        self.seen_config = None
        self.finished &= {request_of(found.assignment) for found in self.watched if found.finished}

    # The hardware

    def present_cells(self):
        return {cell for card in self.cards.values() for cell in card.cells()}

    def faulty(self):
        return {card.id for card in self.cards.values() if card.faulty}

    def inventory(self):
        gpus = tuple(card.scanned(in_vm=self.in_vm) for card in self.cards.values())
        return Inventory(platform="nvml", gpus=gpus, boot_id=f"boot-{self.boots}")

    def nvml_is_closed(self):
        return self.operator_has_driver or self.job_has_driver

    def cannot_reset(self, gpus):
        lacks_a_peer = any(peer not in gpus for gpu in gpus for peer in self.peers.get(gpu, ()))
        return lacks_a_peer or any(self.cards[gpu].blocked for gpu in gpus)

    # The kubelet plugin

    def offered(self, kubelet_plugin="kubernetes"):
        """A whole GPU also needs each of its instances that has an entry."""
        free = super().offered(kubelet_plugin)
        return free - {gpu_of(cell) for cell in self.ids.keys() - free}

    def tick(self, seconds):
        """Without NVML the plugin learns of no new device or fault, and only withdraws."""
        served, believed = self.served, self.believed
        super().tick(seconds)
        if self.plugin == "live" and self.nvml_is_closed():
            self.served = self.served & served
        elif self.plugin == "live":
            self.reported = self.faulty()
            self.served = {cell for cell in self.served & self.present_cells() if gpu_of(cell) not in self.reported}
        self.believed = believed if self.kubelet_lags else self.believed & self.served

    # The job

    def advance_job(self):
        """Whether it has gone on."""
        if self.job is None or self.job.done or self.job_stalls:
            return False
        try:
            next(self.calls)
        except StopIteration as end:
            self.job = JobState(self.job.job, done=True, failures=end.value)
        self.job_stalls = self.is_due("stall")
        if self.is_due("crash"):
            self.restart_agent()
        return True

    def is_due(self, mishap):
        if self.mishap is None or self.mishap[0] != mishap:
            return False
        self.mishap = (mishap, self.mishap[1] - 1) if self.mishap[1] > 1 else None
        return self.mishap is None

    def run_job(self, job):
        if isinstance(job, ResetJob):
            work = [([gpu.id for gpu in job.gpus], self.reset_and_check)]
        else:
            work = [([one.gpu.id], lambda _, one=one: self.change_layout(one)) for one in job.changes]
        yield  # Its thread may start late, and until then NVML answers everybody.
        self.job_has_driver, failures = True, {}
        for gpus, calls in work:
            try:
                yield from calls(gpus)
            except DriverError as error:
                failures |= dict.fromkeys(gpus, Failure(*error.args))
        yield
        self.job_has_driver = False
        return failures

    def call(self, what, *atoms):
        """Comes before each call of the driver. `atoms` are what it would take from whoever is there."""
        yield
        where = self.cells(*atoms)
        self.check_no_pod(where)
        users = [owner for cell in where for owner in self.hold_users(cell, forced_too=True)]
        users = [owner for owner in users if not (owner in self.specs and self.specs[owner].assignment.action)]
        assert not users, f"{what} under the hold {users[0]}"
        assert not [w for w in self.workloads if where & self.cells(*w.atoms)], f"{what} under a workload"
        if self.is_due("fail"):
            raise DriverError("the driver refuses")
        self.done.append(what)

    def reset(self, gpus):
        yield from self.call(f"reset {' '.join(gpus)}", *gpus)
        if self.cannot_reset(gpus):
            raise DriverError("it is in use by another client")
        for gpu in gpus:
            self.cards[gpu].reset()

    def reset_and_check(self, gpus):
        yield from self.reset(gpus)
        if self.faulty() & set(gpus):
            raise DriverError("it is still unhealthy")

    def change_layout(self, change):
        """The calls of `maintenance/mig/apply.py`."""
        card, plan = self.cards[change.gpu.id], change.plan
        assert card.scanned(in_vm=self.in_vm) == change.gpu, f"the plan for {card} is from an old scan"
        for gi in plan.destroy:
            yield from self.call(f"destroy {card.id}/gi{gi}", f"{card.id}/gi{gi}")
            card.instances[gi] = False
            yield
            del card.instances[gi]
        if plan.mode is not None:
            yield from self.change_mode(card, change)
        elif card.pending:
            card.set_mode(on=card.mig)
        for gi, _ in plan.extend:
            yield from self.call(f"extend {card.id}/gi{gi}")
            card.instances[gi] = True
        for new in plan.create:
            yield from self.call(f"create {new.profile} on {card.id}")
            gi = card.create(new.placement)
            yield
            card.instances[gi] = True

    def change_mode(self, card, change):
        on = change.plan.mode
        yield from self.call(f"turn MIG {'on' if on else 'off'} on {card.id}", card.id)
        card.set_mode(on=on)
        if card.pending and change.needs_reset:
            try:
                yield from self.reset([card.id, *(peer.id for peer in change.peers)])
            except DriverError:
                card.set_mode(on=not on)
                raise
        if card.mig != on:
            raise DriverError("it needs a reboot", True)

    # The agent

    def observe(self):
        closed = self.nvml_is_closed()
        self.scan = self.scan if closed else self.inventory()
        labels = {CONFIG_LABEL: self.config} if self.config else {}
        labels |= {OPERATOR_LABELS[0]: "paused-for-driver-upgrade" if self.paused else "true"}
        report = PluginReport(
            version=1,
            instance="plugin",
            gpus={gpu: str(index) for gpu, index in INDEXES.items()},
            faults=dict.fromkeys(self.reported, "Xid 119; reset it"),
            needs_reset=tuple(sorted(self.reported)),
            mig_strategy="mixed",
        )
        blockers = {gpu: ("a program has it open",) for gpu, card in self.cards.items() if card.blocked}
        observed = super().observe()
        self.observed = replace(
            observed,
            inventory=observed.inventory and self.scan,
            scan_outdated=closed,
            gpu_processes=dict.fromkeys(INDEXES, Unknown("NVML is closed")) if closed else observed.gpu_processes,
            reset_peers=self.peers,
            reset_blockers={gpu: blockers.get(gpu, ()) for gpu in self.timers.to_check},
            node_labels=labels if self.node_known else Unknown("the Node is not followed"),
            mig_configs=self.read("configs", CONFIGS),
            job=self.job,
            reports=(*observed.reports, *([] if self.plugin == "dead" else [report])),
        )
        return self.observed

    def reconcile(self):
        again = super().reconcile()
        if self.last.ledger and self.timers is self.last.timers:  # It has neither crashed nor failed to write.
            self.operator_has_driver = self.last.close_nvml
            again |= not self.timers.to_check <= self.observed.reset_blockers.keys()
        return self.advance_job() or again or self.nvml_is_closed() != self.observed.scan_outdated

    def apply(self, action):
        match action:
            case actions.StartJob(job):
                self.check_start(job)
                self.job, self.calls = JobState(job), self.run_job(job)
            case actions.ForgetJob():
                assert self.job.done
                self.job = None
        yield from super().apply(action)

    # The truth

    def check_start(self, job):
        assert self.job is None, "two jobs run at once"
        is_pause_known = self.paused and self.node_known and self.observed.inventory
        assert not is_pause_known, "a job starts while the GPU Operator has the driver"
        if not isinstance(job, ResetJob):
            assert self.seen_config in LAYOUTS, f"a GPU is changed for {self.seen_config}, which cannot be applied"
            for change in job.changes:
                wanted = LAYOUTS[self.seen_config][change.gpu.id]
                assert not (self.cards[change.gpu.id].has(wanted) and change.plan.changes), "a layout is made again"
            return
        request = self.ledger.allocations[job.hold].assignment
        assert request_of(request) not in self.finished, f"the reset of {job.hold} is done again"
        if is_repair(request):
            self.check_few_are_faulty()
            (gpu,) = request.devices
            times = self.repair_times[gpu]
            times.append(self.clock)
            recent = [time for time in times if self.clock - time < DAY]
            assert len(recent) <= self.capabilities.repairs.per_day, f"{gpu} is repaired too often"

    def check_few_are_faulty(self):
        is_many = len(self.reported) > self.capabilities.repairs.max_faulty
        assert self.plugin == "dead" or not is_many, "a GPU is repaired while many are faulty"

    def save_ledger(self, ledger):
        before = self.ledger
        super().save_ledger(ledger)
        self.seen_config = self.config if self.node_known else self.seen_config
        holds = [*ledger.requests.values(), *(old.allocation.assignment for old in ledger.terminating)]
        assert len({hold.id for hold in holds if is_repair(hold)}) <= 1, "two GPUs are repaired at once"
        ended = (one for one in ledger.ended.values() if one.reason in ("succeeded", "failed"))
        self.finished |= {request_of(one.assignment) for one in ended}
        for key, new in ledger.allocations.items():
            old = before.allocations.get(key) if before else None
            if old is None or request_of(old.assignment) != request_of(new.assignment):
                is_doomed = not new.has_files and self.needs_reset(new) and self.cannot_reset(new.atoms)
                self.doomed = self.doomed | {key} if is_doomed else self.doomed - {key}

    def needs_reset(self, hold):
        action = hold.assignment.action
        return action == Action.RESET or (action == Action.REPARTITION and A in hold.atoms and not self.in_vm)

    def check_eviction(self, pod):
        asking = [hold for hold in self.ledger.allocations.values() if pod.cell in self.cells(*hold.atoms)]
        evicting = [hold for hold in asking if hold.is_hold and hold.assignment.evicts]
        super().check_eviction(pod)
        if not evicting or not all(hold.assignment.action for hold in evicting):
            return
        (hold,) = evicting
        assert hold.id not in self.doomed, f"{pod} is evicted for a reset that cannot work"
        if is_repair(hold.assignment):
            self.check_few_are_faulty()
            assert self.plugin == "dead" or gpu_of(pod.cell) in self.reported, f"{pod} is on a healthy GPU"
        elif hold.assignment.action != Action.RESET:
            assert hold.assignment.action == Action.REPARTITION, f"{pod} is evicted for the GPU Operator"
            assert self.capabilities.mig_if_busy == "evict", f"{pod} is evicted under `wait`"
            assert self.seen_config in LAYOUTS, f"{pod} is evicted for {self.seen_config}, which cannot be applied"
            assert self.is_in_the_way(pod.cell, hold), f"{pod} is evicted, and {self.seen_config} can do without"

    def is_in_the_way(self, cell, hold):
        """Whether the layout cannot be had with that cell, beside the busy and assigned instances that are to stay."""
        wanted, card = LAYOUTS[self.seen_config], self.cards[gpu_of(cell)]

        def changes_mode(gpu):
            return gpu in wanted and self.cards[gpu].mig != (wanted[gpu] is not OFF)

        if changes_mode(card.id) or (A in self.peers.get(card.id, ()) and changes_mode(A) and not self.in_vm):
            return True
        if not card.mig or card.id not in wanted:
            return False
        others = [*self.ledger.allocations.values(), *(old.allocation for old in self.ledger.terminating)]
        used = {pod.cell for pod in self.pods if pod.present or pod.in_checkpoint} - self.cells(*hold.atoms)
        used |= self.cells(*(name for other in others if other.id != hold.id for name in other.atoms if "/" in name))
        staying = {gi for gi in card.instances if cell_of(card.id, gi) in {cell, *used}}
        return not any(staying <= arrangement for arrangement in arrangements(wanted[card.id]))

    def check_end(self, old):
        """A hold for a reset also ends with it."""
        ended = self.ledger.ended.get(old.id)
        if ended and ended.reason in ("succeeded", "failed"):
            assert self.job.done and self.job.job.hold == old.id, f"{old.id} is said to be reset"
            assert (ended.reason == "failed") == bool(self.job.failures)
            self.excused.add(request_of(old.assignment))
        super().check_end(old)
