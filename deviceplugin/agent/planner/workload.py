"""The rule for "free" on the host: which processes keep a GPU from its next owner.

A process keeps a GPU if it has a compute context on it, or if it belongs to a released hold of that GPU: it carries one
of the hold's marks (model/workload.py), or is in the hold's systemd slice. Both tests are needed, because NVML misses a
job that has not opened the GPU yet, and a job can shed its marks. A bystander, such as a tmux server or a shell at its
prompt, keeps nothing by belonging.

No timer ends the wait, since a job may prepare its data for hours. An alarm reports it, and `release --force` ends it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from deviceplugin.agent.planner.draft import TIMER_SLACK, Draft
from deviceplugin.agent.planner.free import hidden_process, is_our_mps, used_by_mps
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import NVML, PROCESSES, WORKLOAD, summary
from deviceplugin.model.atoms import Atom, any_overlap
from deviceplugin.model.evidence import HIDDEN, Process, Unknown, known_or
from deviceplugin.model.inventory import TEGRA
from deviceplugin.model.ledger import Allocation, EventType, Released
from deviceplugin.model.owners import KUBELET_PLUGINS, units_of
from deviceplugin.model.status import Blocker
from deviceplugin.model.workload import bind_mark

_GRACE_SECONDS = 2  # A pod's CUDA context, or its memory, can outlast its process for a moment.


class OtherHolds:
    """The holds beside the one that is binding or terminating. What their workloads compute does not block that one."""

    def __init__(self, holds: list[Allocation]) -> None:
        self.holds = holds
        self.atoms_by_gpu: dict[str, list[Atom]] = defaultdict(list)
        for hold in holds:
            for held in hold.parsed:
                self.atoms_by_gpu[held.gpu].append(held)


def used_by_hold(old: Allocation, staying: OtherHolds, observed: Observation) -> Iterator[Blocker]:
    """Why a terminating hold has not left."""
    if isinstance(observed.processes, Unknown):
        yield Blocker(PROCESSES, observed.processes.why)
        return
    successor_marks = next((other.marks for other in staying.holds if other.id == old.id), frozenset())
    for process in _members(old, observed.processes):
        # Two holds with one id share a systemd slice, so only the marks distinguish their processes.
        is_successors = process.marks & successor_marks and not process.marks & old.marks
        if not (process.bystander or is_successors):
            yield _process_blocker(process, f"of hold {old.id} still runs")
    for held in old.parsed:
        remaining = staying.atoms_by_gpu[held.gpu]
        if not remaining:
            yield from used_by_mps(held.gpu, observed)
        # A hold can stay on the atom by a slot, by force or under the same id. What computes there blocks its release.
        if held.slot is None:
            remaining = [other for other in remaining if other.slot is None]
        yield from _computing(held, remaining, staying.holds, observed)


def used_on_host(new: Allocation, others: OtherHolds, observed: Observation) -> Iterator[Blocker]:
    """Why a hold cannot bind atoms that nobody owns."""
    for held in new.parsed:
        yield from _computing(held, others.atoms_by_gpu[held.gpu], others.holds, observed)
    released = [old for old in observed.released if old.id != new.id]
    yield from late_processes(new.parsed, released, others.holds, observed)


def report_intruders(draft: Draft) -> None:
    """The alarm for a host process on a GPU that pods have. Nothing can stop such a process from starting."""
    observed, units, holds = draft.observed, frozenset(draft.units), draft.holds_in_use()
    excluded = {gpu_id for report in observed.reports for gpu_id in report.excluded}  # kept for the host's own use
    for unit, entry in draft.units.items():
        if entry.owner not in KUBELET_PLUGINS or unit.gpu in excluded:
            continue
        key = f"intruders {unit}"
        raised, on_gpu = draft.before.alarms.get(key), observed.gpu_processes.get(unit.gpu)
        if raised and (isinstance(observed.processes, Unknown) or isinstance(on_gpu, Unknown)):
            draft.alarms[key] = raised
            continue
        found = list(_intruders(unit, units, holds, observed))
        if found and any(is_active(holder.uid, observed.pods) for holder in holders_of(unit, units, observed)):
            # Where PIDs cannot be matched, a hidden process may be the pod's own.
            found = [blocker for blocker in found if blocker.reason != PROCESSES]
        if not found:
            continue
        age = draft.elapsed(key)
        if raised or age >= _GRACE_SECONDS:
            message = f"{unit} belongs to pods, but {summary(found)}"
            draft.alarm(key, EventType.HOST_PROCESS_ON_GPU, WORKLOAD, message, (str(unit),))
        else:
            draft.requeue(_GRACE_SECONDS - age + TIMER_SLACK)


def _intruders(unit: Atom, units: frozenset[Atom], holds: list[Allocation], observed: Observation) -> Iterator[Blocker]:
    """The host's processes on a unit that pods have."""
    on_gpu = observed.gpu_processes.get(unit.gpu, ())
    if isinstance(on_gpu, Unknown) or isinstance(observed.processes, Unknown):
        return
    # An MPS server works for its clients, which NVML lists too.
    on_host = {p.pid: p for p in observed.processes if not (p.pod_uid or p.outside or p.is_mps)}
    for pid in (p.pid for p in on_gpu if p.compute and unit in units_of(Atom(unit.gpu, p.gi), units)):
        if pid == HIDDEN:
            yield hidden_process(unit)
        elif pid in on_host:
            yield _process_blocker(on_host[pid], "computes on it")
    on_unit = [old for old in observed.released if any(unit in units_of(held, units) for held in old.parsed)]
    yield from started_late(on_unit, holds, observed)


def late_processes(
    atoms: Collection[Atom], released: Iterable[Released], holds: list[Allocation], observed: Observation
) -> Iterator[Blocker]:
    """The processes of those released holds that had any of the atoms."""
    former = [old for old in released if any_overlap(old.parsed, atoms)]
    if former and isinstance(observed.processes, Unknown):
        yield Blocker(PROCESSES, observed.processes.why)
    yield from started_late(former, holds, observed)


def unlisted_processes(gpu_id: str, observed: Observation) -> Iterator[Blocker]:
    """In the status, a Jetson's unreadable process list looks like an absent one, so it is named as a blocker."""
    on_gpu = observed.gpu_processes.get(gpu_id)
    if gpu_id == TEGRA and isinstance(on_gpu, Unknown):
        yield Blocker(NVML, on_gpu.why)


def started_late(released: list[Released], holds: list[Allocation], observed: Observation) -> Iterator[Blocker]:
    """The known processes that carry the marks of holds that have left."""
    for old in released:
        # A later hold with that id and GPU has the same name marks, and those now mean the later hold.
        marks = frozenset(old.marks).difference(*(hold.marks.difference(map(bind_mark, hold.binds)) for hold in holds))
        for process in known_or(observed.processes, ()):
            if marks & process.marks and not process.bystander:
                yield _process_blocker(process, f"of the released hold {old.id} runs")


def _members(hold: Allocation, processes: Iterable[Process]) -> Iterator[Process]:
    marks = hold.marks
    return (process for process in processes if marks & process.marks or process.slice == hold.id)


def _computing(held: Atom, excused: list[Atom], holds: list[Allocation], observed: Observation) -> Iterator[Blocker]:
    """The processes that compute on an atom, except those on `excused` atoms, and a hold's own on its own atoms."""
    on_gpu = observed.gpu_processes.get(held.gpu, ())
    if on_gpu == () or any(other.gi is None for other in excused):
        return
    if isinstance(on_gpu, Unknown):
        yield Blocker(NVML, on_gpu.why)
        return
    by_pid = {process.pid: process for process in known_or(observed.processes, ()) if not process.outside}
    for gpu_process in on_gpu:
        where, process = Atom(held.gpu, gpu_process.gi, gpu_process.ci), by_pid.get(gpu_process.pid)
        if not (gpu_process.compute and where.overlaps(held)):
            continue
        if any(where.gi == other.gi and other.ci in (None, where.ci) for other in excused):
            continue
        holds_there = (hold for hold in holds if any_overlap(hold.parsed, [where]))
        if process and (
            is_our_mps(process, held.gpu, observed) or any(any(_members(h, [process])) for h in holds_there)
        ):
            continue
        if gpu_process.pid == HIDDEN:
            yield hidden_process(held)
        else:
            name = process.name if process else f"process {gpu_process.pid}"
            yield Blocker(WORKLOAD, f"{name} still computes on {held}", pids=(gpu_process.pid,))


def _process_blocker(process: Process, why: str) -> Blocker:
    """The PID of a process outside our namespace is left out, because the agent cannot poll it."""
    return Blocker(WORKLOAD, f"{process.name} {why}", pids=() if process.outside else (process.pid,))
