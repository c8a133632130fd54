"""The next ledger, while a pass works it out."""

from msgspec.structs import replace

from deviceplugin.agent.planner.observation import Observation, Timers
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import Pod, Unknown, UsageSnapshot
from deviceplugin.model.ledger import Allocation, Event, Ledger, Release
from deviceplugin.model.owners import Owner, units_of
from deviceplugin.model.status import Blocker

CONFIRMING = Blocker("Confirming", "it looks free; confirming")
_MOST_RELEASED = 64


class Draft:
    """Scratch space of one call of `plan`. Nothing outside that call sees it change."""

    def __init__(self, ledger: Ledger, seen: Observation) -> None:
        self.before = ledger
        self.seen = seen
        self.units = {atom(name): unit for name, unit in ledger.units.items()}
        self.allocations = dict(ledger.allocations)
        self.terminating = list(ledger.terminating)
        self.released = list(ledger.released)
        self.fabric = dict(ledger.fabric)
        self.refusals = dict(ledger.refusals)
        unheard = seen.capabilities.unprivileged or seen.wanted.unassigned is None
        self.unassigned = ledger.unassigned if unheard else seen.wanted.unassigned
        self.alarms: dict[str, Event] = {}
        self.events: list[Event] = []
        self.begun: list[Release] = []  # to be on disk before the ledger, though they end with it
        self.pending: list[tuple[Release, tuple[Blocker, ...]]] = []
        self.waiting: dict[str, tuple[Blocker, ...]] = {}
        self.evictions: dict[str, Pod] = {}
        self.timers = Timers()
        self.again_in: float | None = None

    def emit(
        self, kind: str, message: str, about: Assignment | None, atoms: tuple[str, ...], reason: str | None = None
    ) -> Event:
        sequence = max(self.before.last_event, self.seen.journaled) + len(self.events) + 1
        event = Event(
            version=1, sequence=sequence, time=self.seen.now, type=kind, message=message, atoms=atoms, reason=reason
        )
        if about:
            known = {"reservation": about.reservation or None, "generation": about.generation or None}
            event = replace(event, allocation=about.id, **known)
        if about and kind == "AllocationBound":
            event = replace(event, cgroup_parent=self.allocations[about.id].slice)
        self.events.append(event)
        return event

    def alarm(self, key: str, kind: str, reason: str, message: str, atoms: tuple[str, ...] = ()) -> None:
        """Raises a condition. Its event is sent once for as long as it is raised on every pass."""
        self.alarms[key] = self.before.alarms.get(key) or self.emit(kind, message, None, atoms, reason)

    def look_again(self, seconds: float) -> None:
        self.again_in = seconds if self.again_in is None else min(self.again_in, seconds)

    def confirmed(self, key: str, look: UsageSnapshot, gap: float, kubelet: str = "") -> bool:
        """Called for what looks free now: whether it has since a round `gap` ago, under the same kubelet."""
        since, under = self.seen.timers.clean.get(key, (look.ended, kubelet))
        if under != kubelet:
            since = look.ended
        self.timers.clean[key] = since, kubelet
        if look.began - since < gap:
            self.look_again(max(since + gap - look.ended, 0) + 0.005)
        return look.began - since >= gap

    def has_current_files(self, allocation: Allocation) -> bool:
        """The files were compared with the stored allocation, which this pass may have changed."""
        stored = self.before.allocations.get(allocation.id)
        same = stored is not None and replace(stored, state=allocation.state) == allocation
        return same and allocation.id in self.seen.files_current

    def units_under(self, allocation: Allocation) -> frozenset[Atom]:
        listed = frozenset(self.units)
        return frozenset(unit for held in allocation.parsed for unit in units_of(held, listed))

    def lies_on(self, allocation: Allocation, unit: Atom) -> bool:
        return any(held.gpu == unit.gpu for held in allocation.parsed) and unit in self.units_under(allocation)

    def claimants(self, unit: Atom) -> list[Allocation]:
        return [allocation for allocation in self.allocations.values() if self.lies_on(allocation, unit)]

    def wanted_owner(self, unit: Atom) -> Owner:
        bindings = {allocation.assignment.binding for allocation in self.claimants(unit)}
        if Owner.HOLD in bindings:
            return Owner.HOLD
        if not self.seen.capabilities.kubernetes:
            return Owner.NOBODY
        if wish := self.fabric.get(unit.gpu):
            has_come = self.units[unit].owner == Owner.DRA or self.seen.answers(unit.gpu)
            return Owner.DRA if has_come and wish.state != "release" else Owner.NOBODY
        return Owner(max(bindings) if bindings else self.unassigned or self.seen.capabilities.unassigned)

    def reshaping(self, unit: Atom) -> bool:
        """Whether a plugin waits for the unit to be empty. It stops asking once the unit is nobody's."""
        offers = self.seen.offers
        return not isinstance(offers, Unknown) and any(unit.gpu in offer.reshape for offer in offers)

    def due_to(self, unit: Atom) -> Owner:
        """The front end that is to have the unit now, or else nobody."""
        wanted = self.wanted_owner(unit)
        return Owner.NOBODY if wanted == Owner.HOLD or (wanted == Owner.KUBERNETES and self.reshaping(unit)) else wanted

    def occupied(self, unit: Atom) -> bool:
        """Whether a hold's workload may be on the unit."""
        return any(self.lies_on(hold, unit) for hold in self.holds_in_use())

    def holds_in_use(self) -> list[Allocation]:
        """Those that have files, and those that are leaving."""
        holds = [allocation for allocation in self.allocations.values() if allocation.state != "waiting"]
        holds += [departure.allocation for departure in self.terminating]
        return [hold for hold in holds if hold.is_hold]

    def ledger(self) -> Ledger:
        """The ledger as it was, if nothing changed."""
        after = replace(
            self.before,
            units={str(name): unit for name, unit in self.units.items()},
            allocations=self.allocations,
            terminating=tuple(self.terminating),
            refusals=self.refusals,
            unassigned=self.unassigned,
            alarms=self.alarms,
            fabric=self.fabric,
            released=tuple(self.released[-_MOST_RELEASED:]),
        )
        if after == self.before and not self.events and self.seen.ledger:
            return self.before
        events = (*(event for event in after.events if event.sequence > self.seen.journaled), *self.events)
        last_event = events[-1].sequence if events else after.last_event
        return replace(after, sequence=after.sequence + 1, events=events, last_event=last_event)
