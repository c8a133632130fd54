"""The checks of one assignment, against the host, the stored ledger and what admission has decided before it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from msgspec.structs import replace

from deviceplugin.agent.planner import picking, reasons
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.observation import Capabilities, Observation
from deviceplugin.agent.planner.overlap import OverlapIndex
from deviceplugin.agent.planner.queueing import Postponed, Queue
from deviceplugin.agent.planner.resources import ReservedMemory, growth, shortages
from deviceplugin.agent.planner.workload import OtherHolds, used_on_host
from deviceplugin.model.assignments import MAX_REASON, OWN_SOURCE, Action, Assignment, terms_problem, text_problem
from deviceplugin.model.atoms import Atom, any_overlap, atom
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.inventory import TEGRA, WSL, Gpu, Inventory
from deviceplugin.model.ledger import Allocation, Ledger, Refusal
from deviceplugin.model.limits import Limits
from deviceplugin.model.owners import BINDINGS, Owner, units_of
from deviceplugin.model.status import Blocker
from deviceplugin.parsing.text import MAX_LABEL, one_line

_Problems = Iterator[tuple[str, str]]  # the reason and the message of each


class Taken:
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


class Checks:
    """The checks of one assignment against the host and the stored ledger, for the length of one admission."""

    def __init__(self, ledger: Ledger, observed: Observation) -> None:
        self._ledger, self._observed = ledger, observed

    def new_assignment(self, assignment: Assignment, taken: Taken, queue: Queue) -> Allocation | Refusal | Postponed:
        inventory = self._observed.inventory
        problems = form_problems(assignment, self._observed.capabilities, new=True)
        if refusal := self._earlier_refusal(assignment) or _first_refusal(assignment, problems):
            return refusal
        if self._observed.journal_full:
            return Postponed((reasons.JOURNAL_FULL,))
        atoms = tuple(dict.fromkeys(map(atom, assignment.devices)))
        if inventory is None or not _is_reported(atoms, inventory):
            return Postponed((reasons.NO_DRIVER,))
        old = self._ledger.allocations.get(assignment.id)
        # A bound hold would give up its GPUs to queue, so an edit of one is refused instead.
        may_queue = assignment.may_queue and not (
            old and old.has_files and old.assignment.identity == assignment.identity
        )
        if assignment.count:
            picked = self._pick(assignment, inventory, taken, queue, may_queue=may_queue)
            if not isinstance(picked, tuple):
                return picked
            atoms = picked
        new = Allocation(assignment, tuple(map(str, atoms)), visible_names(atoms, inventory) or ())
        others = [other for other in taken.atoms.near(atoms) if not _can_coexist(new, other)]
        # A binding to a kubelet plugin is not expected to end, so nothing queues behind one.
        refusing = [other for other in others if not (may_queue and other.is_hold)]
        needed_now = [held for held in atoms if not (may_queue and self._may_come_back(held, assignment))]
        problems = itertools.chain(self._absences(needed_now, assignment), self._atom_problems(new, refusing))
        if refusal := _first_refusal(assignment, problems):
            return refusal
        if ahead := self._ahead_of(new, others, queue):
            if may_queue:
                return _behind(ahead)
            return _refusal(assignment, "overlap", f"hold {ahead.id} is queued for it; queue behind that one")
        if absence := next(self._absences(atoms, assignment), None):
            return _queued(absence[1])
        if assignment.action == Action.RESET and (outcome := self._reset_outcome(new)):
            return outcome
        busy = self._busy(new) if assignment.if_busy == "refuse" and not (assignment.force or assignment.count) else ()
        refusal = _first_refusal(assignment, (("overlap", f"{why}, and ifBusy is refuse") for why in busy))
        return refusal or self._shortage(assignment, new.limits, taken.reserved) or new

    def _reset_outcome(self, new: Allocation) -> Refusal | Postponed | None:
        """A reset that cannot work is refused here, before it has cost any pod."""
        observed = self._observed
        if not observed.reset_blockers.keys() >= set(new.atoms):
            return Postponed((reasons.CHECKING,))
        peers = {peer for gpu_id in new.atoms for peer in observed.reset_peers.get(gpu_id, ())}
        if left_out := sorted(peers - set(new.atoms)):
            message = f"NVLink joins it to {', '.join(left_out)}, so they have to be reset together; name them too"
            return _refusal(new.assignment, "reset-blocked", message)
        blockers = [blocker for gpu_id in new.atoms for blocker in observed.reset_blockers[gpu_id]]
        return _refusal(new.assignment, "reset-blocked", "; ".join(blockers)) if blockers else None

    def has_lost_a_pick(self, old: Allocation) -> bool:
        """Whether a hold that waits for GPUs of the agent's choice knows one of them to be no longer idle."""
        ledger, observed = self._ledger, self._observed
        if old.has_files or not old.assignment.count or observed.inventory is None:
            return False
        gpus = [gpu for gpu in picking.candidates(ledger, observed) if gpu.id in old.atoms]
        uses = (picking.why_not_idle(gpu, old.assignment, ledger, observed) for gpu in gpus)
        return len(gpus) < len(old.atoms) or any(use and use.reason not in reasons.UNREADABLE for use in uses)

    def _pick(
        self, request: Assignment, inventory: Inventory, taken: Taken, queue: Queue, *, may_queue: bool
    ) -> tuple[Atom, ...] | Refusal | Postponed:
        gpus = picking.candidates(self._ledger, self._observed)
        if len(gpus) < request.count and not self._was_queued(request):
            whole = "whole GPUs that are not excluded, in MIG mode or the fabric's"
            return _refusal(request, "too-few-idle", f"count is {request.count}, and this node has {len(gpus)} {whole}")
        if may_queue and (ahead := queue.ahead_of(request, ())):
            return _behind(ahead)
        found = [(gpu, self._use_of(gpu, request, taken, queue)) for gpu in gpus]
        idle = [gpu.id for gpu, use in found if use is None]
        uses = [(gpu, use) for gpu, use in found if use]
        if len(idle) >= request.count:
            earlier = self._ledger.allocations.get(request.id)
            picked = picking.pick(idle, earlier.atoms if earlier else (), request.count, inventory.links)
            return tuple(map(Atom, picked))
        shortage = f"count is {request.count}, and {len(idle)} of {len(gpus)} GPUs are idle"
        if may_queue:
            return _queued(shortage)
        unknown = [use for _, use in uses if use.reason in reasons.UNREADABLE]
        if len(idle) + len(unknown) >= request.count:
            return Postponed(tuple(dict.fromkeys(unknown)))
        details = reasons.summary([replace(use, message=f"GPU {gpu.index}: {use.message}") for gpu, use in uses])
        return _refusal(request, "too-few-idle", f"{shortage} ({details}); ask for fewer, or queue")

    def _use_of(self, gpu: Gpu, request: Assignment, taken: Taken, queue: Queue) -> Blocker | None:
        whole = (Atom(gpu.id),)
        if other := next(taken.atoms.near(whole), None):
            return Blocker(reasons.NOT_IDLE, f"{other.binding} {other.id} has it")
        if queued := next(queue.naming(whole), None):
            return Blocker(reasons.NOT_IDLE, f"hold {queued.id} is queued for it")
        return picking.why_not_idle(gpu, request, self._ledger, self._observed)

    def _ahead_of(self, new: Allocation, others: list[Allocation], queue: Queue) -> Assignment | None:
        holds = [other for other in others if other.is_hold]
        if new.assignment.may_queue and new.assignment.if_busy == "refuse" and not new.assignment.count:
            # Its turn would otherwise come while the hold before it is leaving, and so end in a refusal.
            holds += (old for old in self._ledger.holds_in_use if old.id != new.id)
        in_the_way = (hold.assignment for hold in holds if any_overlap(hold.parsed, new.parsed))
        return next(in_the_way, None) or queue.ahead_of(new.assignment, new.parsed)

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
        """The agent's own holds have no source that anybody could change, so theirs does not stand."""
        earlier = None if assignment.source == OWN_SOURCE else self._ledger.refusals.get(assignment.id)
        if earlier is None or _sanitized(earlier.assignment) != _sanitized(assignment):
            return None
        return _refusal(assignment, earlier.reason, earlier.message)  # The first release stored it unsanitized.

    def _shortage(self, assignment: Assignment, limits: Limits | None, reserved: ReservedMemory) -> Refusal | None:
        host = self._observed.memory
        if limits is None or isinstance(host, Unknown):
            return None
        message = "; ".join(shortages(limits, reserved, host, self._observed.capabilities.memory_reserve))
        return _refusal(assignment, "resources-exhausted", message) if message else None

    @cached_property
    def _stored_queue(self) -> dict[str, Assignment]:
        return {entry.assignment.id: entry.assignment for entry in self._ledger.queue}

    def _was_queued(self, request: Assignment) -> bool:
        earlier = self._stored_queue.get(request.id)
        return earlier is not None and (earlier.devices, earlier.count) == (request.devices, request.count)

    def _may_come_back(self, held: Atom, request: Assignment) -> bool:
        """A GPU can be away for a while, as when the hold ahead gives it to a VM. That must not end the queue."""
        return self._was_queued(request) or any(any_overlap(h.parsed, [held]) for h in self._ledger.holds_in_use)

    def _absences(self, atoms: Sequence[Atom], request: Assignment) -> _Problems:
        ledger, observed = self._ledger, self._observed
        if request.action in (Action.MAINTAIN, Action.REPARTITION):
            # These grant nothing, so they can also take a GPU on VFIO, or a GPU instance without compute instances.
            listed = {gpu.id for gpu in observed.gpus}
            atoms = [held for held in atoms if held.gpu not in listed]
        on_vfio = {atom(name).gpu: e.owner for name, e in ledger.units.items() if e.pci in observed.pci_on_vfio}
        for held in atoms:
            if held.gpu not in on_vfio and visible_names([held], observed.inventory) is None:
                yield "device-missing", f"this node has no {held}; `gpuplug status` lists what it has"
        for held in atoms:
            if on_vfio.get(held.gpu, Owner.DRA) != Owner.DRA:  # DRA unbinds a claim's GPU from VFIO when its pod ends.
                yield "overlap", f"{held.gpu} is bound to vfio-pci"

    def _atom_problems(self, new: Allocation, others: Iterable[Allocation]) -> _Problems:
        ledger, atoms = self._ledger, new.parsed
        prepared = known_or(self._observed.prepared, ())
        on_demand = {atom(d.atom).unit: claim.name for claim in prepared for d in claim.owned if d.placement}
        for held in atoms:
            if held.gpu in ledger.fabric and new.assignment.action != Action.MAINTAIN:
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


def _can_coexist(one: Allocation, other: Allocation) -> bool:
    """Maintenance takes a GPU from a binding to a kubelet plugin for a while, and the binding stays."""
    return one.is_hold != other.is_hold and bool(one.assignment.action or other.assignment.action)


def _is_reported(atoms: tuple[Atom, ...], inventory: Inventory) -> bool:
    """False while the driver has not said which GPUs this node has now, unless the atoms are there all the same."""
    only_remembered = inventory.warnings and all(gpu.remembered for gpu in inventory.gpus)
    return not only_remembered or bool(visible_names(atoms, inventory))


def _queued(why: str) -> Postponed:
    return Postponed((Blocker(reasons.QUEUED, f"queued: {why}"),), queued=True)


def _behind(ahead: Assignment) -> Postponed:
    whose = f" of {one_line(ahead.requested_by)}" if ahead.requested_by else ""
    return Postponed((Blocker(reasons.QUEUED, f"queued behind hold {ahead.id}{whose}"),), queued=True)


def form_problems(assignment: Assignment, capabilities: Capabilities, *, new: bool = False) -> _Problems:
    """The problems that show without the hardware. A lost capability refuses only a new assignment."""
    bindings = BINDINGS if capabilities.kubernetes else (Owner.HOLD,)
    if problem := text_problem(assignment) or terms_problem(assignment):
        yield "invalid-assignment", problem
    if assignment.binding not in bindings:
        yield "unsupported-binding", f"binding is {assignment.binding!r:.80}; allowed here: {', '.join(bindings)}"
    if new and capabilities.specs_error:
        yield "unsupported-binding", capabilities.specs_error
    if new and capabilities.missing_privileges:
        yield "node-unprivileged", capabilities.missing_privileges
    if new and assignment.action == Action.RESET and not capabilities.resets:
        yield "node-unprivileged", "an agent with a helper resets no GPU; run `sudo gpuplug reset` on the node"
    if new and capabilities.limits_error and assignment.limits and assignment.binding == Owner.HOLD:
        yield "unsupported-binding", capabilities.limits_error
    if not (assignment.devices or assignment.count):
        yield "unsupported-device", "devices is empty; name at least one GPU, or give a count"
    for text in assignment.devices:
        parsed = Atom.parse(text)
        if parsed is None:
            forms = "GPU-<uuid>, GPU-<uuid>/gi<n>/ci<n>, GPU-<uuid>/slot<n> or tegra"
            yield "unsupported-device", f"{text!r:.80} is not {forms}; `gpuplug status` lists the IDs"
        elif parsed.slot is not None and assignment.binding != Owner.HOLD:
            yield "unsupported-device", f"{parsed} is a slot, and only holds share slots"
        elif assignment.action == Action.RESET and (parsed != Atom(parsed.gpu) or parsed.gpu in (TEGRA, WSL)):
            yield "unsupported-device", f"only a whole discrete GPU can be reset, not {parsed}"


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
        reason=one_line(assignment.reason, MAX_REASON),
        requested_by=one_line(assignment.requested_by, MAX_LABEL),
        changed_by=one_line(assignment.changed_by, MAX_LABEL),
        env={},
    )
