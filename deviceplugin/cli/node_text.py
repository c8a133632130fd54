"""One node's status, for people."""

from collections.abc import Iterator, Sequence

from deviceplugin.agent import client
from deviceplugin.agent.forecast import describe_pids
from deviceplugin.cli import hold_rows
from deviceplugin.cli.table import NONE, show, table
from deviceplugin.model.atoms import atom
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import GpuStatus, MigStatus, Status
from deviceplugin.model.usage import faults
from deviceplugin.parsing.text import printable

_HEADER = ("GPU", "ID", "MODEL", "HEALTH", "OWNER", "PODS", "PROCESSES")


def show_node(status: Status, now: float, *, remote: bool = False, warnings: Sequence[str] = ()) -> None:
    """A `remote` status has no PIDs. The `warnings` say how far it can be trusted, so they come first."""
    holds = list(hold_rows.hold_rows(status, now))
    others = [
        (a.id, a.binding, a.state, hold_rows.gpu_names(a.atoms, status))
        for a in status.assignments
        if a.binding != Owner.HOLD
    ]
    notes = [*_notes(status, now), *(_host_processes(status) if remote else ())]
    show(
        [printable(line) for line in (_headline(status), *warnings)],
        table(_HEADER, list(_gpu_rows(status, remote)), optional=("MODEL", "PROCESSES") if remote else ("MODEL",)),
        table(hold_rows.HEADER, holds, optional=hold_rows.OPTIONAL) if holds else (),
        table(("ASSIGNMENT", "BINDING", "STATE", "GPUS"), others) if others else (),
        [printable(line) for note in notes for line in note.split("\n")],
        [printable(f"capabilities: {_capabilities(status)}")],
    )


def _model(gpu: GpuStatus) -> str:
    memory = f" ({gpu.memory_bytes / (1 << 30):.0f} GiB)" if gpu.memory_bytes else ""
    return f"{gpu.name}{memory}" if gpu.name else "unknown model"


def _only_model(status: Status) -> str | None:
    """A model that all GPUs share goes in the headline, which leaves the table room for the pods."""
    models = set(map(_model, status.gpus))
    return models.pop() if len(models) == 1 else None


def _headline(status: Status) -> str:
    count, model = len(status.gpus), _only_model(status)
    gpus = f"{count} x {model}" if model else f"{count or 'no known'} GPUs"
    return f"node {status.node}: {gpus}" + (f", driver {status.driver_version}" if status.driver_version else "")


def _capabilities(status: Status) -> str:
    if status.capabilities:
        return ", ".join(status.capabilities)
    if status.stale or not status.gpus:
        return "not known yet; see the problems above"
    return "none, since the agent is not root and has no helper"


def _owner(gpu: GpuStatus, unit: str, status: Status) -> str:
    owner = gpu.shown_owner(unit)
    if owner == Owner.HOLD:
        holds = [a for a in client.accepted(status) if a.id in gpu.holds and client.overlapping([unit], a.atoms)]
        is_cordon = len(holds) == 1 and holds[0].cordon  # Its id is long and made up, and the next table has it.
        owner = "cordon" if is_cordon else f"{Owner.HOLD} {', '.join(hold.id for hold in holds)}".strip()
    listed = unit if unit in gpu.owners else gpu.id
    release = next((r for r in status.releases if any(str(atom(a).unit) == listed for a in r.atoms)), None)
    return f"{owner} -> {release.to}" if release else owner


def _health(fault: str | None, gpu: GpuStatus, status: Status) -> str:
    if fault:
        return "unhealthy"
    return "unknown" if status.stale or gpu.health_unknown else "healthy"


def _gpu_rows(status: Status, remote: bool) -> Iterator[tuple[str, ...]]:
    mixed = _only_model(status) is None
    for gpu in status.gpus:
        model = (gpu.name or "unknown").removeprefix("NVIDIA ") if mixed else ""
        pods = "unknown" if gpu.pods is None else ", ".join(pod.name for pod in gpu.pods) or NONE
        processes = "unknown" if gpu.processes is None else describe_pids(gpu.processes) or NONE
        owner = _owner(gpu, gpu.id, status)
        yield gpu.index, gpu.id, model, _health(gpu.fault, gpu, status), owner, pods, "" if remote else processes
        for instance in gpu.instances:
            name = f"  {instance.atom.partition('/')[2]} {instance.profile}"
            owner = _owner(gpu, str(atom(instance.atom).unit), status)
            yield instance.index, name, "", _health(instance.fault, gpu, status), owner, "", ""


def _host_processes(status: Status) -> Iterator[str]:
    return (f"GPU {gpu.index} has a process of the host that computes on it" for gpu in status.gpus if gpu.processes)


def mig_line(mig: MigStatus) -> str:
    """Always one line, so that the text of a label cannot pose as another note."""
    return printable(f"MIG config {mig.config}: {mig.state}" + (f" ({mig.message})" if mig.message else ""))


def _notes(status: Status, now: float) -> Iterator[str]:
    if status.mig:
        yield mig_line(status.mig)
    yield from faults(status)
    yield from (f"GPU {gpu.index} is not offered: {gpu.not_offered}" for gpu in status.gpus if gpu.not_offered)
    yield from (f"GPU {gpu.index} keeps its old shape: {gpu.old_shape}" for gpu in status.gpus if gpu.old_shape)
    refused = (a for a in status.assignments if a.state == "refused")
    yield from (f"{printable(a.id)} is refused ({a.reason}): {a.message}" for a in refused)
    for gpu in status.fabric:
        yield f"{gpu.id} of pool {gpu.pool}: {': '.join(filter(None, [gpu.state, gpu.waiting_for]))}"
    for release in status.releases:
        source = f"{release.source} {release.allocation or ''}".strip()
        yield f"{', '.join(release.atoms)} has been leaving {source} {_age(now - release.since)}:"
        yield from (f"  {client.describe_blocker(blocker)}" for blocker in release.waiting_for)
    shown = {blocker for release in status.releases for blocker in release.waiting_for}
    for waiting in status.assignments:
        yield from (f"{waiting.id} waits: {b.message}" for b in waiting.waiting_for if b not in shown)
    yield from (f"problem: {problem}" for problem in status.problems)
    yield from (f"cannot see: {spot}" for spot in status.blind_spots)


def _age(elapsed: float) -> str:
    seconds = round(elapsed)
    if seconds < 0:
        return f"for an unknown time, because the clock was set back by at least {-seconds} s"
    return f"for {seconds} s"
