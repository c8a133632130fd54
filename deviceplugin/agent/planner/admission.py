"""Which assignments count. Every refusal comes before any pod is disturbed."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from deviceplugin.agent.planner.claims import prepared_claims
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.agent.planner.resources import Promised, growth, shortages
from deviceplugin.agent.planner.workload import OtherHolds, used_on_host
from deviceplugin.model.assignments import Assignment, DesiredState, text_problem
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import TEGRA, Inventory
from deviceplugin.model.ledger import Allocation, Ledger, Refusal
from deviceplugin.model.limits import Limits
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner, units_of
from deviceplugin.parsing.text import MAX_LABEL, one_line


def silent_sources(wanted: DesiredState, ledger: Ledger) -> dict[str, str]:
    """Files and folders that cannot speak now, with the reason. What came from them stays as it is."""
    sources = [allocation.assignment.source for allocation in ledger.allocations.values()]
    if ledger.unassigned is not None:
        sources.append(wanted.main_file)
    vanished = (path for path in wanted.missing if any(_is_under(source, path) for source in sources))
    advice = "is missing, so nothing from it changes; to release all, restore it with `assignments: []` or empty"
    return wanted.unreadable | {path: f"{path} {advice}" for path in vanished}


def _is_under(source: str, path: str) -> bool:
    return source == path or source.startswith(f"{path}/")


class _Neighbours:
    """Allocations, as a newcomer has to respect them."""

    def __init__(self, allocations: Iterable[Allocation] = ()) -> None:
        self.places: OverlapIndex[Allocation] = OverlapIndex()
        self.promised = Promised()
        for allocation in allocations:
            self.add(allocation)

    def add(self, allocation: Allocation) -> None:
        self.places.add(allocation.parsed, allocation)
        self.promised.add(allocation.limits)

    def could_clash(self, allocation: Allocation) -> bool:
        shares_memory = allocation.limits and (self.promised.memory or self.promised.pages)
        return bool(shares_memory or next(self.places.near(allocation.parsed), None))


def admit(ledger: Ledger, seen: Observation) -> tuple[dict[str, Allocation], dict[str, Refusal]]:
    silent = silent_sources(seen.wanted, ledger)

    def unheard(assignment: Assignment) -> bool:
        return any(_is_under(assignment.source, path) for path in silent)

    kept = {key: old for key, old in ledger.allocations.items() if unheard(old.assignment)}
    refusals = {key: old for key, old in ledger.refusals.items() if unheard(old.assignment)}
    changed, edited = [], []
    for assignment in (a for a in seen.wanted.assignments if a.id not in kept):
        old = ledger.allocations.get(assignment.id)
        if old and _same_claim(old, assignment) and not any(_form_problems(assignment, seen)):
            edited.append((old, assignment))
        else:
            changed.append(assignment)
    wanted = {assignment.id for assignment in seen.wanted.assignments}
    promised = Promised(old.limits for key, old in ledger.allocations.items() if key in wanted or key in kept)
    # Those that grow come last, so that one edit can move memory from one hold to another.
    for old, assignment in sorted(edited, key=lambda pair: _grows(*pair)):
        visible = visible_names(old.parsed, seen.inventory) or old.visible
        promised.add(old.limits, -1)
        refusal = _new_limits_refused(old, assignment, ledger, promised, seen)
        kept[old.id] = old if refusal else replace(old, assignment=assignment, visible=visible)
        promised.add(kept[old.id].limits)
        refusals |= {old.id: refusal} if refusal else {}

    # A refused edit leaves the earlier allocation in place, which the others must then respect.
    while True:
        admitted, refused = dict(kept), dict(refusals)
        others, newcomers = _Neighbours(kept.values() if changed else ()), _Neighbours()
        for assignment in (a for a in changed if a.id not in kept):
            verdict = _verdict(assignment, others, ledger, seen)
            if isinstance(verdict, Allocation):
                admitted[assignment.id] = verdict
                others.add(verdict)
                newcomers.add(verdict)
                continue
            if verdict:
                refused[assignment.id] = verdict
            old = ledger.allocations.get(assignment.id)
            # One that only waits is not kept: pods would be evicted for what no file asks any more.
            if old and (old.state != "waiting" or verdict is None):
                kept[assignment.id] = admitted[assignment.id] = old
                refusals |= {assignment.id: verdict} if verdict else {}
                if newcomers.could_clash(old):
                    break
                others.add(old)
        else:
            order = [key for key in ledger.allocations if key in kept]
            return {key: admitted[key] for key in order} | admitted, refused


def visible_names(atoms: Iterable[Atom], inventory: Inventory | None) -> tuple[str, ...] | None:
    """None if an atom does not exist."""
    names: list[str] = []
    for held in atoms:
        gpu = inventory.gpu(held.gpu) if inventory else None
        if gpu is None:
            return None
        parts = [i.uuid for i in gpu.instances if Atom(gpu.id, i.gi, i.ci).overlaps(held)]
        if held.gi is not None and not parts:
            return None
        names += parts if held.gi is not None else ["0" if gpu.id == TEGRA else gpu.id]
    return tuple(dict.fromkeys(names))


def _same_claim(old: Allocation, new: Assignment) -> bool:
    return old.assignment.binding == new.binding and set(old.parsed) == set(map(Atom.parse, new.devices))


def _verdict(
    assignment: Assignment, others: _Neighbours, ledger: Ledger, seen: Observation
) -> Allocation | Refusal | None:
    """None while that cannot be told."""
    if earlier := _earlier_refusal(assignment, ledger):
        return earlier
    for reason, message in _form_problems(assignment, seen, new=True):
        return _refusal(assignment, reason, message)
    if seen.inventory is None or seen.journal_full:
        return None
    atoms = tuple(dict.fromkeys(map(atom, assignment.devices)))
    only_remembered = seen.inventory.warnings and all(gpu.remembered for gpu in seen.inventory.gpus)
    if only_remembered and visible_names(atoms, seen.inventory) is None:
        return None  # the driver has yet to say what this node has now
    for reason, message in _claim_problems(assignment, atoms, others.places.near(atoms), ledger, seen):
        return _refusal(assignment, reason, message)
    if refusal := _does_not_fit(assignment, others.promised, seen):
        return refusal
    return Allocation(assignment, tuple(map(str, atoms)), visible_names(atoms, seen.inventory) or ())


def _refusal(assignment: Assignment, reason: str, message: str) -> Refusal:
    return Refusal(_as_refused(assignment), reason, one_line(message))


def _as_refused(assignment: Assignment) -> Assignment:
    """What the ledger, the journal and the status may repeat of text that has not passed its checks.

    The values of `env` may be secrets, and the digest tells of a change in them.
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


def _earlier_refusal(assignment: Assignment, ledger: Ledger) -> Refusal | None:
    """A refusal stands until the assignment's file changes."""
    earlier = ledger.refusals.get(assignment.id)
    if earlier is None or _as_refused(earlier.assignment) != _as_refused(assignment):
        return None
    return _refusal(assignment, earlier.reason, earlier.message)  # the first release stored all of the text


def _grows(old: Allocation, new: Assignment) -> bool:
    more = growth(new.limits or Limits(), old.limits)
    return bool(more.memory or more.hugepages)


def _does_not_fit(
    assignment: Assignment, others: Promised, seen: Observation, had: Limits | None = None
) -> Refusal | None:
    if assignment.limits is None or assignment.binding != Owner.HOLD or isinstance(seen.memory, Unknown):
        return None
    short = "; ".join(shortages(growth(assignment.limits, had), others, seen.memory, seen.capabilities.memory_reserve))
    return _refusal(assignment, "resources-exhausted", short) if short else None


def _new_limits_refused(
    old: Allocation, new: Assignment, ledger: Ledger, others: Promised, seen: Observation
) -> Refusal | None:
    """An edit must not get what a new hold would be refused."""
    if not old.is_hold or new.limits in (None, old.limits):
        return None
    if earlier := _earlier_refusal(new, ledger):
        return earlier
    if seen.capabilities.no_slices:
        return _refusal(new, "unsupported-binding", seen.capabilities.no_slices)
    return _does_not_fit(new, others, seen, old.limits)


def _form_problems(assignment: Assignment, seen: Observation, *, new: bool = False) -> Iterator[tuple[str, str]]:
    capabilities = seen.capabilities
    bindings = (Owner.HOLD, *KUBELET_PLUGINS) if capabilities.kubernetes else (Owner.HOLD,)
    if problem := text_problem(assignment):
        yield "invalid-assignment", problem
    if assignment.binding not in bindings:
        yield "unsupported-binding", f"binding is {assignment.binding!r:.80}; allowed here: {', '.join(bindings)}"
    if new and capabilities.no_specs:
        yield "unsupported-binding", capabilities.no_specs
    if new and capabilities.unprivileged:
        yield "node-unprivileged", capabilities.unprivileged
    if new and capabilities.no_slices and assignment.limits and assignment.binding == Owner.HOLD:
        yield "unsupported-binding", capabilities.no_slices
    if not assignment.devices:
        yield "unsupported-device", "devices is empty; name at least one GPU"
    for text in assignment.devices:
        parsed = Atom.parse(text)
        if parsed is None:
            forms = "GPU-<uuid>, GPU-<uuid>/gi<n>/ci<n>, GPU-<uuid>/slot<n> or tegra"
            yield "unsupported-device", f"{text!r:.80} is not {forms}; `gpuplug status` lists the IDs"
        elif parsed.slot is not None and assignment.binding != Owner.HOLD:
            yield "unsupported-device", f"{parsed} is a slot, and only holds share slots"


def _claim_problems(
    assignment: Assignment, atoms: tuple[Atom, ...], others: Iterable[Allocation], ledger: Ledger, seen: Observation
) -> Iterator[tuple[str, str]]:
    on_vfio = {atom(name).gpu: unit.owner for name, unit in ledger.units.items() if unit.pci in seen.vfio}
    passing = {atom(d.atom).unit: claim for claim in prepared_claims(seen) for d in claim.owned if d.placement}
    for held in atoms:
        if held.gpu not in on_vfio and visible_names([held], seen.inventory) is None:
            yield "device-missing", f"this node has no {held}; `gpuplug status` lists what it has"
    for held in atoms:
        if on_vfio.get(held.gpu, Owner.DRA) != Owner.DRA:  # a claim's binding is undone when its pod goes
            yield "overlap", f"{held.gpu} is bound to vfio-pci"
        if held.gpu in ledger.fabric:
            yield "overlap", f"{held.gpu} is attached by the fabric, for claims alone"
        if held.gi is not None and held.unit in passing:
            yield "overlap", f"{held} was made for claim {passing[held.unit].name} and ends with it; name its GPU"
        for twin in (other for other in atoms if other != held and other.overlaps(held)):
            yield "overlap", f"{held} overlaps {twin} of the same assignment"
    for other in others:
        shares_units = other.assignment.binding == assignment.binding
        for held, theirs in ((a, b) for a in atoms for b in other.parsed):
            if held.overlaps(theirs) or (not shares_units and held.unit == theirs.unit):
                clash = "is a device" if held == theirs else f"overlaps {theirs}"
                yield "overlap", f"{held} {clash} of {other.assignment.binding} {other.id}"
    if assignment.if_busy == "refuse" and not assignment.force:
        yield from (("overlap", f"{why}, and ifBusy is refuse") for why in _busy(assignment, atoms, ledger, seen))


def _busy(assignment: Assignment, atoms: tuple[Atom, ...], ledger: Ledger, seen: Observation) -> Iterator[str]:
    for departure in ledger.terminating:
        leaving = departure.allocation
        if (
            leaving.is_hold
            and leaving.id != assignment.id
            and any(a.overlaps(b) for a in atoms for b in leaving.parsed)
        ):
            yield f"the released hold {leaving.id} has not left yet"
    if seen.marker and assignment.binding == Owner.HOLD:
        yield "every GPU counts as claimed while releasing.unreadable exists"
    listed = frozenset(map(atom, ledger.units))
    units = listed | {held.unit for held in atoms}
    for held in atoms:
        entries = [ledger.units.get(str(unit)) for unit in units_of(held, listed)]
        if assignment.binding != Owner.HOLD and all(
            entry is None or entry.owner == assignment.binding for entry in entries
        ):
            continue
        if any(entry and entry.leaving_since for entry in entries):
            yield f"a release of {held} is pending"
        for unit in sorted(units_of(held, units), key=str):
            for holder in holders_of(unit, units, seen):
                if is_active(holder.uid, seen.pods):
                    yield f"pod {holder.name or holder.uid} holds {held}"
    if assignment.binding == Owner.HOLD:
        new = Allocation(assignment, tuple(map(str, atoms)), ())
        yield from (blocker.message for blocker in used_on_host(new, OtherHolds(ledger.holds_in_use), seen))
