"""Decides which assignments become allocations, and which are refused.

Admission comes before any move, so a refused assignment disturbs no pod. An assignment is one of three kinds:

- Its file is unreadable. Its allocation or refusal stays as it is, because an unreadable file must release nothing.
- It has the atoms and the binding of its allocation. That is updated in place, if any new limits fit.
- It is new, or asks for something else. It is checked against the allocations that stay, and against the assignments
  admitted before it. The first problem is its refusal, which stands until its file changes.

A refused edit leaves an allocation that has files in place. If an assignment that was admitted before it may have taken
that allocation's atoms or memory, the checks start again.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec.structs import replace

from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.observation import Capabilities, Observation
from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.agent.planner.resources import ReservedMemory, growth, shortages
from deviceplugin.agent.planner.workload import OtherHolds, used_on_host
from deviceplugin.model.assignments import Assignment, DesiredState, text_problem
from deviceplugin.model.atoms import Atom, any_overlap, atom
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.inventory import TEGRA, Inventory
from deviceplugin.model.ledger import Allocation, Ledger, Refusal
from deviceplugin.model.limits import Limits
from deviceplugin.model.owners import BINDINGS, Owner, units_of
from deviceplugin.parsing.text import MAX_LABEL, one_line

_Problems = Iterator[tuple[str, str]]  # the reason and the message of each


def unreadable_sources(desired: DesiredState, ledger: Ledger) -> dict[str, str]:
    """The assignments files and folders that cannot be read, or that were in use and are missing, with the reason."""
    sources = [allocation.assignment.source for allocation in ledger.allocations.values()]
    if ledger.unassigned is not None:
        sources.append(desired.main_file)
    vanished = (path for path in desired.missing if any(_is_under(source, path) for source in sources))
    advice = "is missing, so nothing from it changes; to release all, restore it with `assignments: []` or empty"
    return desired.unreadable | {path: f"{path} {advice}" for path in vanished}


def _is_under(source: str, path: str) -> bool:
    return source == path or source.startswith(f"{path}/")


class _Taken:
    """The atoms and the memory that some allocations have."""

    def __init__(self, allocations: Iterable[Allocation] = ()) -> None:
        self.atoms: OverlapIndex[Allocation] = OverlapIndex()
        self.reserved = ReservedMemory()
        for allocation in allocations:
            self.add(allocation)

    def add(self, allocation: Allocation) -> None:
        self.atoms.add(allocation.parsed, allocation)
        self.reserved.add(allocation.limits)

    def could_clash(self, allocation: Allocation) -> bool:
        shares_memory = allocation.limits and (self.reserved.memory or self.reserved.pages)
        return bool(shares_memory or next(self.atoms.near(allocation.parsed), None))


def admit(ledger: Ledger, observed: Observation) -> tuple[dict[str, Allocation], dict[str, Refusal]]:
    """The next allocations and refusals, by id."""
    unreadable, checks = unreadable_sources(observed.desired, ledger), _Checks(ledger, observed)

    def is_unreadable(assignment: Assignment) -> bool:
        return any(_is_under(assignment.source, path) for path in unreadable)

    kept = {key: old for key, old in ledger.allocations.items() if is_unreadable(old.assignment)}
    refusals = {key: old for key, old in ledger.refusals.items() if is_unreadable(old.assignment)}
    new, in_place = [], []
    for assignment in (a for a in observed.desired.assignments if a.id not in kept):
        old = ledger.allocations.get(assignment.id)
        if old and _same_request(old, assignment) and not any(_form_problems(assignment, observed.capabilities)):
            in_place.append((old, assignment))
        else:
            new.append(assignment)
    desired = {assignment.id for assignment in observed.desired.assignments}
    reserved = ReservedMemory(old.limits for key, old in ledger.allocations.items() if key in desired or key in kept)
    # The holds that grow come last, so that one edit can move memory from one hold to another.
    for old, assignment in sorted(in_place, key=_grows):
        reserved.add(old.limits, times=-1)
        if refusal := checks.new_limits(old, assignment, reserved):
            kept[old.id], refusals[old.id] = old, refusal
        else:
            visible = visible_names(old.parsed, observed.inventory) or old.visible
            kept[old.id] = replace(old, assignment=assignment, visible=visible)
        reserved.add(kept[old.id].limits)

    while True:
        admitted, refused = dict(kept), dict(refusals)
        taken, newly_taken = _Taken(kept.values() if new else ()), _Taken()
        for assignment in (a for a in new if a.id not in kept):
            outcome = checks.new_assignment(assignment, taken)
            if isinstance(outcome, Allocation):
                admitted[assignment.id] = outcome
                taken.add(outcome)
                newly_taken.add(outcome)
                continue
            if outcome:
                refused[assignment.id] = outcome
            old = ledger.allocations.get(assignment.id)
            # A refusal ends an allocation that only waits, or pods would be evicted for what no file asks any more.
            if old and (old.has_files or outcome is None):
                kept[assignment.id] = admitted[assignment.id] = old
                if outcome:
                    refusals[assignment.id] = outcome
                if newly_taken.could_clash(old):
                    break  # Start again, with `old` among the allocations that stay.
                taken.add(old)
        else:
            in_stored_order = {key: admitted[key] for key in ledger.allocations if key in kept}
            return in_stored_order | admitted, refused


def visible_names(atoms: Iterable[Atom], inventory: Inventory | None) -> tuple[str, ...] | None:
    """The names by which CUDA knows the atoms, or None if one of them does not exist."""
    names: list[str] = []
    for held in atoms:
        gpu = inventory.gpu(held.gpu) if inventory else None
        if gpu is None:
            return None
        if held.gi is None:
            names.append("0" if gpu.id == TEGRA else gpu.id)
        elif instances := [i.uuid for i in gpu.instances if Atom(gpu.id, i.gi, i.ci).overlaps(held)]:
            names += instances
        else:
            return None
    return tuple(dict.fromkeys(names))


class _Checks:
    """The checks of one assignment against the host and the stored ledger, for the length of one admission."""

    def __init__(self, ledger: Ledger, observed: Observation) -> None:
        self._ledger, self._observed = ledger, observed

    def new_assignment(self, assignment: Assignment, taken: _Taken) -> Allocation | Refusal | None:
        """Returns None while the assignment can be neither admitted nor refused."""
        inventory = self._observed.inventory
        form_problems = _form_problems(assignment, self._observed.capabilities, new=True)
        if refusal := self._earlier_refusal(assignment) or _first_refusal(assignment, form_problems):
            return refusal
        if inventory is None or self._observed.journal_full:
            return None
        atoms = tuple(dict.fromkeys(map(atom, assignment.devices)))
        visible = visible_names(atoms, inventory)
        if visible is None and inventory.warnings and all(gpu.remembered for gpu in inventory.gpus):
            return None  # The driver has not yet reported which GPUs this node has now.
        new = Allocation(assignment, tuple(map(str, atoms)), visible or ())
        refusal = _first_refusal(assignment, self._atom_problems(new, taken.atoms.near(atoms)))
        return refusal or self._shortage(assignment, new.limits, taken.reserved) or new

    def new_limits(self, old: Allocation, new: Assignment, reserved: ReservedMemory) -> Refusal | None:
        """An edit must not get limits that a new hold would be refused."""
        if not old.is_hold or new.limits is None or new.limits == old.limits:
            return None
        if earlier := self._earlier_refusal(new):
            return earlier
        if error := self._observed.capabilities.limits_error:
            return _refusal(new, "unsupported-binding", error)
        return self._shortage(new, growth(new.limits, old.limits), reserved)

    def _earlier_refusal(self, assignment: Assignment) -> Refusal | None:
        earlier = self._ledger.refusals.get(assignment.id)
        if earlier is None or _sanitized(earlier.assignment) != _sanitized(assignment):
            return None
        return _refusal(assignment, earlier.reason, earlier.message)  # The first release stored it unsanitized.

    def _shortage(self, assignment: Assignment, limits: Limits | None, reserved: ReservedMemory) -> Refusal | None:
        host = self._observed.memory
        if limits is None or isinstance(host, Unknown):
            return None
        message = "; ".join(shortages(limits, reserved, host, self._observed.capabilities.memory_reserve))
        return _refusal(assignment, "resources-exhausted", message) if message else None

    def _atom_problems(self, new: Allocation, others: Iterable[Allocation]) -> _Problems:
        ledger, observed, atoms = self._ledger, self._observed, new.parsed
        on_vfio = {atom(name).gpu: e.owner for name, e in ledger.units.items() if e.pci in observed.pci_on_vfio}
        prepared = known_or(observed.prepared, ())
        on_demand = {atom(d.atom).unit: claim.name for claim in prepared for d in claim.owned if d.placement}
        for held in atoms:
            if held.gpu not in on_vfio and visible_names([held], observed.inventory) is None:
                yield "device-missing", f"this node has no {held}; `gpuplug status` lists what it has"
        for held in atoms:
            if on_vfio.get(held.gpu, Owner.DRA) != Owner.DRA:  # DRA unbinds a claim's GPU from VFIO when its pod ends.
                yield "overlap", f"{held.gpu} is bound to vfio-pci"
            if held.gpu in ledger.fabric:
                yield "overlap", f"{held.gpu} is attached by the fabric, for claims alone"
            if held.gi is not None and held.unit in on_demand:
                yield "overlap", f"{held} was made for claim {on_demand[held.unit]} and ends with it; name its GPU"
            for sibling in (other for other in atoms if other != held and other.overlaps(held)):
                yield "overlap", f"{held} overlaps {sibling} of the same assignment"
        for other in others:
            for held, theirs in itertools.product(atoms, other.parsed):
                # A unit has one owner, so only allocations with the same binding can share it.
                if held.overlaps(theirs) or (held.unit == theirs.unit and other.binding != new.binding):
                    clash = "is a device" if held == theirs else f"overlaps {theirs}"
                    yield "overlap", f"{held} {clash} of {other.binding} {other.id}"
        if new.assignment.if_busy == "refuse" and not new.assignment.force:
            yield from (("overlap", f"{why}, and ifBusy is refuse") for why in self._busy(new))

    def _busy(self, new: Allocation) -> Iterator[str]:
        """What the allocation would have to wait for."""
        ledger, observed, atoms = self._ledger, self._observed, new.parsed
        for old in (terminating.allocation for terminating in ledger.terminating):
            if old.is_hold and old.id != new.id and any_overlap(atoms, old.parsed):
                yield f"the released hold {old.id} has not left yet"
        if observed.safe_mode and new.is_hold:
            yield "every GPU counts as claimed while releasing.unreadable exists"
        listed = frozenset(map(atom, ledger.units))
        units = listed | {held.unit for held in atoms}
        for held in atoms:
            entries = [ledger.units[str(unit)] for unit in units_of(held, listed) if str(unit) in ledger.units]
            if not new.is_hold and all(entry.owner == new.binding for entry in entries):
                continue
            if any(entry.leaving_since for entry in entries):
                yield f"a release of {held} is pending"
            for unit in sorted(units_of(held, units), key=str):
                for holder in holders_of(unit, units, observed):
                    if is_active(holder.uid, observed.pods):
                        yield f"pod {holder.name or holder.uid} holds {held}"
        if new.is_hold:
            yield from (blocker.message for blocker in used_on_host(new, self._other_holds, observed))

    @cached_property
    def _other_holds(self) -> OtherHolds:
        return OtherHolds(self._ledger.holds_in_use)


def _form_problems(assignment: Assignment, capabilities: Capabilities, *, new: bool = False) -> _Problems:
    """The problems that show without the hardware. A lost capability refuses only a new assignment."""
    bindings = BINDINGS if capabilities.kubernetes else (Owner.HOLD,)
    if problem := text_problem(assignment):
        yield "invalid-assignment", problem
    if assignment.binding not in bindings:
        yield "unsupported-binding", f"binding is {assignment.binding!r:.80}; allowed here: {', '.join(bindings)}"
    if new and capabilities.specs_error:
        yield "unsupported-binding", capabilities.specs_error
    if new and capabilities.missing_privileges:
        yield "node-unprivileged", capabilities.missing_privileges
    if new and capabilities.limits_error and assignment.limits and assignment.binding == Owner.HOLD:
        yield "unsupported-binding", capabilities.limits_error
    if not assignment.devices:
        yield "unsupported-device", "devices is empty; name at least one GPU"
    for text in assignment.devices:
        parsed = Atom.parse(text)
        if parsed is None:
            forms = "GPU-<uuid>, GPU-<uuid>/gi<n>/ci<n>, GPU-<uuid>/slot<n> or tegra"
            yield "unsupported-device", f"{text!r:.80} is not {forms}; `gpuplug status` lists the IDs"
        elif parsed.slot is not None and assignment.binding != Owner.HOLD:
            yield "unsupported-device", f"{parsed} is a slot, and only holds share slots"


def _same_request(old: Allocation, new: Assignment) -> bool:
    return old.assignment.binding == new.binding and set(old.parsed) == set(map(Atom.parse, new.devices))


def _grows(edit: tuple[Allocation, Assignment]) -> bool:
    old, new = edit
    more = growth(new.limits or Limits(), old.limits)
    return bool(more.memory or more.hugepages)


def _first_refusal(assignment: Assignment, problems: _Problems) -> Refusal | None:
    return next((_refusal(assignment, reason, message) for reason, message in problems), None)


def _refusal(assignment: Assignment, reason: str, message: str) -> Refusal:
    return Refusal(_sanitized(assignment), reason, one_line(message))


def _sanitized(assignment: Assignment) -> Assignment:
    """What the ledger, the journal and the status may repeat of an assignment that has not passed its checks.

    The values of `env` may be secrets, so they are dropped. A change in them still shows in the digest.
    """
    return replace(
        assignment,
        id=one_line(assignment.id, MAX_LABEL),
        devices=tuple(one_line(device, MAX_LABEL) for device in assignment.devices),
        binding=one_line(assignment.binding, MAX_LABEL),
        reservation=one_line(assignment.reservation, MAX_LABEL),
        generation=one_line(assignment.generation, MAX_LABEL),
        env={},
    )
