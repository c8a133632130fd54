"""Which host processes keep a GPU from its next owner.

A process keeps a GPU if it has a compute context on it, or if it belongs to a released hold of that GPU: it carries one
of the bind's marks (model/workload.py), or is in the hold's slice. It need not have opened the GPU yet. A bystander,
such as a tmux server or a shell at its prompt, keeps nothing by belonging.

No timer ends the wait, since a job may prepare its data for hours. An alarm and `release --force` do.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from deviceplugin.agent.planner.free import hidden_user, is_our_mps, used_by_mps
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import NVML, PROCESSES, WORKLOAD
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import HIDDEN, Process, Unknown
from deviceplugin.model.inventory import GpuProcess
from deviceplugin.model.ledger import Allocation, Released
from deviceplugin.model.owners import units_of
from deviceplugin.model.status import Blocker
from deviceplugin.model.workload import bind_mark


class OtherHolds:
    """The holds beside the one that is binding or leaving. What their workloads compute does not block that one."""

    def __init__(self, holds: list[Allocation]) -> None:
        self.holds = holds
        self.atoms_by_gpu: dict[str, list[Atom]] = defaultdict(list)
        for hold in holds:
            for held in hold.parsed:
                self.atoms_by_gpu[held.gpu].append(held)


def used_by_hold(leaving: Allocation, staying: OtherHolds, seen: Observation) -> Iterator[Blocker]:
    """Why a released hold has not left."""
    if isinstance(seen.processes, Unknown):
        yield Blocker(PROCESSES, seen.processes.why)
        return
    successor = next((other.marks for other in staying.holds if other.id == leaving.id), frozenset())
    for process in _members(leaving, seen.processes):
        # Two binds of one name share a slice, so only the marks tell their processes apart.
        is_successors = process.marks & successor and not process.marks & leaving.marks
        if not (process.bystander or is_successors):
            yield _waits_for(process, f"of hold {leaving.id} still runs")
    for held in leaving.parsed:
        remaining = staying.atoms_by_gpu[held.gpu]
        if not remaining:
            yield from used_by_mps(held.gpu, seen)
        # A hold that stays on the atom, by a slot, by force or as the same id, answers for its contexts when it leaves.
        if held.slot is None:
            remaining = [other for other in remaining if other.slot is None]
        yield from _computing(held, remaining, staying.holds, seen)


def used_on_host(new: Allocation, others: OtherHolds, seen: Observation) -> Iterator[Blocker]:
    """Why a hold cannot bind atoms that nobody owns."""
    for held in new.parsed:
        yield from _computing(held, others.atoms_by_gpu[held.gpu], others.holds, seen)
    released = [old for old in (seen.ledger.released if seen.ledger else ()) if old.id != new.id]
    yield from late_processes(new.parsed, released, others.holds, seen)


def intruders(unit: Atom, units: frozenset[Atom], holds: list[Allocation], seen: Observation) -> Iterator[Blocker]:
    """The host's processes on a unit that pods have."""
    contexts = seen.contexts.get(unit.gpu, ())
    if isinstance(contexts, Unknown) or isinstance(seen.processes, Unknown):
        return
    # An MPS server works for its clients, which NVML lists too.
    on_host = {p.pid: p for p in seen.processes if not (p.pod_uid or p.outside or p.is_mps)}
    for context in (c for c in contexts if c.compute and unit in units_of(Atom(unit.gpu, c.gi), units)):
        if context.pid == HIDDEN:
            yield hidden_user(unit)
        elif context.pid in on_host:
            yield _waits_for(on_host[context.pid], "computes on it")
    released = seen.ledger.released if seen.ledger else ()
    on_unit = [old for old in released if any(unit in units_of(atom(name), units) for name in old.atoms)]
    yield from started_late(on_unit, holds, seen)


def late_processes(
    atoms: Collection[Atom], released: Collection[Released], holds: list[Allocation], seen: Observation
) -> Iterator[Blocker]:
    """The processes of those released holds that had any of the atoms."""
    former = [old for old in released if any(atom(name).overlaps(held) for name in old.atoms for held in atoms)]
    if former and isinstance(seen.processes, Unknown):
        yield Blocker(PROCESSES, seen.processes.why)
    yield from started_late(former, holds, seen)


def started_late(released: list[Released], holds: list[Allocation], seen: Observation) -> Iterator[Blocker]:
    if isinstance(seen.processes, Unknown):
        return
    for old in released:
        # A later hold of that name and GPU has some of the same marks, and those now mean that hold.
        marks = frozenset(old.marks).difference(*(hold.marks - _bind_marks(hold) for hold in holds))
        for process in seen.processes:
            if marks & process.marks and not process.bystander:
                yield _waits_for(process, f"of the released hold {old.id} runs")


def _bind_marks(hold: Allocation) -> set[str]:
    return set(map(bind_mark, hold.binds))


def _members(hold: Allocation, processes: tuple[Process, ...]) -> Iterator[Process]:
    marks = hold.marks
    return (process for process in processes if marks & process.marks or process.slice == hold.id)


def _computing(held: Atom, excused: list[Atom], holds: list[Allocation], seen: Observation) -> Iterator[Blocker]:
    """The compute contexts on an atom, but for those on `excused` atoms and a hold's own on its atoms."""
    contexts = seen.contexts.get(held.gpu, ())
    if contexts == () or any(other.gi is None for other in excused):
        return
    if isinstance(contexts, Unknown):
        yield Blocker(NVML, contexts.why)
        return
    processes = () if isinstance(seen.processes, Unknown) else tuple(p for p in seen.processes if not p.outside)
    known = {process.pid: process for process in processes}
    mps = {process.pid for process in processes if is_our_mps(process, held.gpu, seen)}
    for context in (c for c in contexts if c.compute and c.pid not in mps and _is_on(c, held)):
        if any(context.gi == other.gi and other.ci in (None, context.ci) for other in excused):
            continue
        owners = (hold for hold in holds if any(a.gpu == held.gpu and _is_on(context, a) for a in hold.parsed))
        if context.pid in known and any(any(_members(hold, (known[context.pid],))) for hold in owners):
            continue
        if context.pid == HIDDEN:
            yield hidden_user(held)
        else:
            name = known[context.pid].name if context.pid in known else f"process {context.pid}"
            yield Blocker(WORKLOAD, f"{name} still computes on {held}", pids=(context.pid,))


def _is_on(context: GpuProcess, held: Atom) -> bool:
    return Atom(held.gpu, context.gi, context.ci).overlaps(held)


def _waits_for(process: Process, why: str) -> Blocker:
    return Blocker(WORKLOAD, f"{process.name} {why}", pids=() if process.outside else (process.pid,))
