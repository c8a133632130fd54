"""The next ledger, while the planner's phases work it out."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from deviceplugin.agent.planner.actions import Evict, PendingRelease
from deviceplugin.agent.planner.observation import Observation, Timers
from deviceplugin.agent.planner.reasons import summary
from deviceplugin.agent.planner.versions import dra_unavailable
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import UsageSnapshot, known_or
from deviceplugin.model.ledger import Allocation, Event, EventType, Ledger, Release, holds_in_use, requests_of
from deviceplugin.model.maintenance import Job
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner, units_of
from deviceplugin.model.status import Blocker

TIMER_SLACK = 0.005  # makes a reconcile come just after a deadline, and not just before it
_MOST_RELEASED = 64


class Draft:
    """The mutable state of one call of `plan`. Nothing outside that call sees it change."""

    def __init__(self, ledger: Ledger, observed: Observation, releases: tuple[Release, ...]) -> None:
        self.before = ledger
        self.observed = observed
        self.dra_unavailable = dra_unavailable(observed)
        leaving = {name for name, entry in ledger.units.items() if entry.leaving_since}
        to_dra = (r.atoms[0] for r in releases if (r.source, r.to) == (Owner.KUBERNETES, Owner.DRA))
        self._moving_to_dra = leaving.intersection(to_dra)
        # The parts of the next ledger.
        self.units = {atom(name): entry for name, entry in ledger.units.items()}
        self.allocations = dict(ledger.allocations)
        self.terminating = list(ledger.terminating)
        self.released = list(ledger.released)
        self.fabric = dict(ledger.fabric)
        self.refusals = dict(ledger.refusals)
        self.queue = ledger.queue
        self.ended = dict(ledger.ended)
        self.mig = ledger.mig
        self.repairs = dict(ledger.repairs)
        self.warned: dict[str, float] = {}
        keep_unassigned = observed.capabilities.missing_privileges or observed.desired.unassigned is None
        self.unassigned = ledger.unassigned if keep_unassigned else observed.desired.unassigned
        self.alarms: dict[str, Event] = {}
        self.events: list[Event] = []
        # The rest of the plan.
        self.ending: list[Release] = []  # The next ledger ends these moves, so they stay on disk until it is stored.
        self.pending: list[PendingRelease] = []
        self.waiting: dict[str, tuple[Blocker, ...]] = {}
        self.evictions: dict[str, Evict] = {}  # by pod UID
        self.job: Job | None = None  # to start once the next ledger is stored
        self.close_nvml = False
        self.timers = Timers()
        self.requeue_after = math.inf

    def emit(
        self,
        kind: EventType,
        message: str,
        about: Assignment | None,
        atoms: tuple[str, ...],
        reason: str | None = None,
        *,
        user: str = "",
    ) -> Event:
        sequence = max(self.before.last_event, self.observed.journaled) + len(self.events) + 1
        now = self.observed.now
        event = Event(version=1, sequence=sequence, time=now, type=kind, message=message, atoms=atoms, reason=reason)
        if about:
            event = replace(
                event,
                allocation=about.id,
                reservation=about.reservation or None,
                generation=about.generation or None,
                source=about.source or None,
                requested_by=about.requested_by or None,
                request_reason=about.reason or None,
                user=user or None,
            )
            if kind == EventType.ALLOCATION_BOUND:
                event = replace(event, cgroup_parent=self.allocations[about.id].slice)
        self.events.append(event)
        return event

    def alarm(self, key: str, kind: EventType, reason: str, message: str, atoms: tuple[str, ...] = ()) -> None:
        """Raises an alarm, which lasts for as long as every reconcile raises it. Only the first emits its event."""
        self.alarms[key] = self.before.alarms.get(key) or self.emit(kind, message, None, atoms, reason)

    def report_force(self, verb: str, despite: Sequence[Blocker], about: Assignment, atoms: tuple[str, ...]) -> None:
        self.emit(EventType.RELEASE_FORCED, f"{verb} by force despite: {summary(despite)}", about, atoms)

    def requeue(self, seconds: float) -> None:
        """Asks for another reconcile within that time."""
        self.requeue_after = min(self.requeue_after, seconds)

    def elapsed(self, condition: str) -> float:
        """Call while a condition is true. Returns for how many seconds it has been true in every reconcile."""
        self.timers.started[condition] = self.observed.timers.started.get(condition, self.observed.clock)
        return self.observed.clock - self.timers.started[condition]

    def has_lasted(self, condition: str, seconds: float) -> bool:
        """Call while a condition is true. If it has not been for that long yet, asks for a reconcile when it has."""
        left = seconds - self.elapsed(condition)
        if left > 0:
            self.requeue(left + TIMER_SLACK)
        return left <= 0

    def confirm_free(self, key: str, usage: UsageSnapshot, gap: float, kubelet: str = "") -> bool:
        """Call for what looks free now. Returns whether it has done so for `gap` seconds, under the same kubelet."""
        since, earlier_kubelet = self.observed.timers.free_since.get(key, (usage.ended, kubelet))
        if earlier_kubelet != kubelet:
            since = usage.ended
        self.timers.free_since[key] = since, kubelet
        if usage.began - since < gap:
            self.requeue(max(since + gap - usage.ended, 0) + TIMER_SLACK)
        return usage.began - since >= gap

    def has_current_files(self, allocation: Allocation) -> bool:
        """The observer compared the files with the stored allocation, which an earlier phase may have changed."""
        stored = self.before.allocations.get(allocation.id)
        unchanged = stored is not None and replace(stored, state=allocation.state) == allocation
        return unchanged and allocation.id in self.observed.files_current

    def units_under(self, allocation: Allocation) -> frozenset[Atom]:
        listed = frozenset(self.units)
        return frozenset(unit for held in allocation.parsed for unit in units_of(held, listed))

    def lies_on(self, allocation: Allocation, unit: Atom) -> bool:
        return any(held.gpu == unit.gpu for held in allocation.parsed) and unit in self.units_under(allocation)

    def allocations_on(self, unit: Atom) -> list[Allocation]:
        return [allocation for allocation in self.allocations.values() if self.lies_on(allocation, unit)]

    def queued_cordons_on(self, unit: Atom) -> list[Assignment]:
        """A cordon keeps new pods off even while it queues, as behind a hold of one MIG instance."""
        cordons = [entry.assignment for entry in self.queue if entry.assignment.cordon]
        return [cordon for cordon in cordons if self.lies_on(Allocation(cordon, cordon.devices, ()), unit)]

    def wanting(self, unit: Atom) -> list[Assignment]:
        """The assignments that decide who should own the unit."""
        return [allocation.assignment for allocation in self.allocations_on(unit)] + self.queued_cordons_on(unit)

    def desired_owner(self, unit: Atom) -> Owner:
        return Owner.KUBERNETES if self.is_kept_from_dra(unit) else self._assigned_owner(unit)

    def is_kept_from_dra(self, unit: Atom) -> bool:
        """A unit that is assigned to DRA stays the device plugin's until the DRA driver can serve it.

        Nothing moves back when the driver restarts: a unit that DRA had last stays DRA's, and a move that has begun
        goes on. A fabric GPU is never the device plugin's.
        """
        if not self.dra_unavailable or self._assigned_owner(unit) != Owner.DRA:
            return False
        entry = self.units[unit]
        last_plugin = entry.owner if entry.owner in KUBELET_PLUGINS else entry.taken_from
        return last_plugin != Owner.DRA and str(unit) not in self._moving_to_dra and unit.gpu not in self.fabric

    def _assigned_owner(self, unit: Atom) -> Owner:
        bindings = {Owner(assignment.binding) for assignment in self.wanting(unit)}
        if Owner.HOLD in bindings:
            return Owner.HOLD
        if not self.observed.capabilities.kubernetes:
            return Owner.NOBODY
        if request := self.fabric.get(unit.gpu):
            arrived = self.units[unit].owner == Owner.DRA or self.observed.gpu_responds(unit.gpu)
            return Owner.DRA if arrived and request.state != "release" else Owner.NOBODY
        # Admission allows one kind of binding on a unit. Should there be two, `max` always picks the same one.
        return max(bindings) if bindings else Owner(self.unassigned or self.observed.capabilities.unassigned)

    def desired_plugin(self, unit: Atom) -> Owner:
        """The kubelet plugin that should have the unit now, or else nobody."""
        desired = self.desired_owner(unit)
        # To change a GPU's shape, the device plugin asks for it to be emptied. It stops asking once it is nobody's.
        reshaping = any(unit.gpu in offer.reshape for offer in known_or(self.observed.offers, ()))
        return Owner.NOBODY if desired == Owner.HOLD or (desired == Owner.KUBERNETES and reshaping) else desired

    def is_held(self, unit: Atom) -> bool:
        """Whether a hold's workload may be on the unit."""
        return any(self.lies_on(hold, unit) for hold in self.holds_in_use())

    def holds_in_use(self) -> list[Allocation]:
        return holds_in_use(self.allocations.values(), self.terminating)

    def requests(self) -> dict[str, Assignment]:
        return requests_of(self.allocations.values(), self.queue)

    def ledger(self) -> Ledger:
        """The next ledger. If nothing has changed, that is the stored one, with the same sequence number."""
        after = replace(
            self.before,
            units={str(unit): entry for unit, entry in self.units.items()},
            allocations=self.allocations,
            terminating=tuple(self.terminating),
            refusals=self.refusals,
            queue=self.queue,
            ended=self.ended,
            id_clashes=self.observed.desired.id_clashes,
            warned=self.warned,
            unassigned=self.unassigned,
            alarms=self.alarms,
            fabric=self.fabric,
            mig=self.mig,
            repairs=self.repairs,
            released=tuple(self.released[-_MOST_RELEASED:]),
        )
        if after == self.before and not self.events and self.observed.ledger:
            return self.before
        events = (*self.observed.unjournaled(after), *self.events)
        last_event = events[-1].sequence if events else after.last_event
        return replace(after, sequence=after.sequence + 1, events=events, last_event=last_event)
