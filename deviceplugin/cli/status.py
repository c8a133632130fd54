"""`gpuplug status`."""

import time
from collections.abc import Iterator, Sequence

import click

from deviceplugin.agent import client
from deviceplugin.agent.forecast import describe_pids, reasons_not_free
from deviceplugin.agent.status_file import await_status
from deviceplugin.cli.naming import find_atoms
from deviceplugin.cli.wiring import Resolver, output_option, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.model.atoms import atom
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import GpuStatus, Status
from deviceplugin.parsing.text import printable
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports


@click.command(short_help="Show each GPU's health, owner and users.")
@output_option
@click.option("--check-free", metavar="GPU", help="Exit 0 only if nobody owns this GPU or computes on it.")
@click.option("--fabric", is_flag=True, help="Ask the cluster where each fabric GPU is, and what it waits for.")
@with_settings("files", "cluster", "records")
def status(resolver: Resolver, output: str, check_free: str | None, fabric: bool) -> None:
    """Show each GPU's health, owner, pods and processes, and what is pending.

    Without an agent it shows what the plugin knows, and exits 1.

    \b
    Example:
      gpuplug status -o json
    """
    settings = resolver().settings
    if fabric:
        _show_fabric(settings, output)
        return
    if output == "text" and check_free is None and await_status(Paths(settings).status) is None:
        for line in _plugin_notes(settings):
            click.echo(printable(line))
    current = client.require_agent(Paths(settings))
    if check_free is not None:
        _check_free(check_free, current)
    elif output == "json":
        click.echo(stored.encode(current), nl=False)
    else:
        _show(current)


def _check_free(word: str, current: Status) -> None:
    try:
        atoms = find_atoms([word], current)
    except BadInputError:  # An index also goes missing, or shifts, when a GPU falls off the bus.
        raise GpuplugError(f"{word!r} is not known to be free: the agent does not know it") from None
    if reasons := [reason for name in atoms for reason in reasons_not_free(name, current)]:
        raise GpuplugError(f"{', '.join(atoms)} is not known to be free: {reasons[0]}")
    click.echo(f"{', '.join(atoms)} is free")


def _show(current: Status) -> None:
    _table(("GPU", "ID", "HEALTH", "OWNER", "PODS", "PROCESSES"), list(_gpu_rows(current)))
    click.echo(f"\ncapabilities: {_capabilities(current)}")
    if current.assignments:
        click.echo()
        rows = [(a.id, a.binding, a.state, ", ".join(a.atoms)) for a in current.assignments]
        _table(("ASSIGNMENT", "BINDING", "STATE", "DEVICES"), rows)
    if notes := [printable(line) for note in _notes(current) for line in note.split("\n")]:
        click.echo("\n" + "\n".join(notes))


def _capabilities(current: Status) -> str:
    if current.capabilities:
        return ", ".join(current.capabilities)
    if current.stale or not current.gpus:
        return "not known yet; see the problems below"
    return "none, since the agent is not root and has no helper"


def _show_fabric(settings: Settings, output: str) -> None:
    from deviceplugin.fabric.status import fabric_status

    found = fabric_status(settings)
    if output == "json":
        click.echo(stored.encode(found), nl=False)
        return
    rows = [(g.id, g.pool, g.state, g.node or "-", g.claim or "-", g.waiting_for or "-") for g in found.gpus]
    _table(("ID", "POOL", "STATE", "NODE", "CLAIM", "WAITING FOR"), rows)
    for problem in found.problems:
        click.echo(f"problem: {printable(problem)}")


def _plugin_notes(settings: Settings) -> Iterator[str]:
    """Health and shapes need no agent."""
    for report in live_reports(settings):
        yield from (f"{r.name}: {r.healthy} healthy, {r.unhealthy} unhealthy" for r in report.resources)
        yield from (f"{where} is unhealthy: {why}" for where, why in report.faults.items())
        yield from (f"{gpu} is excluded" for gpu in report.excluded)
        yield from (f"{gpu} is not offered: {why}" for gpu, why in report.not_offered.items())
        yield from (f"{gpu} keeps its old shape: {why}" for gpu, why in report.old_shapes.items())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)  # A cut UUID is of no use.


def _owner(gpu: GpuStatus, unit: str, current: Status) -> str:
    owner = gpu.shown_owner(unit)
    if owner == Owner.HOLD:
        holds = [a.id for a in client.accepted(current) if a.id in gpu.holds and client.overlapping([unit], a.atoms)]
        owner = " ".join([Owner.HOLD, ", ".join(holds)]).strip()
    listed = unit if unit in gpu.owners else gpu.id
    release = next((r for r in current.releases if any(str(atom(a).unit) == listed for a in r.atoms)), None)
    return f"{owner} -> {release.to}" if release else owner


def _gpu_rows(current: Status) -> Iterator[tuple[str, ...]]:
    for gpu in current.gpus:
        pods = "unknown" if gpu.pods is None else ", ".join(pod.name for pod in gpu.pods) or "-"
        processes = "unknown" if gpu.processes is None else describe_pids(gpu.processes) or "-"
        yield gpu.index, gpu.id, "unhealthy" if gpu.fault else "healthy", _owner(gpu, gpu.id, current), pods, processes
        for instance in gpu.instances:
            name = f"  {instance.atom.partition('/')[2]} {instance.profile}"
            owner = _owner(gpu, instance.atom.rpartition("/")[0], current)
            yield instance.index, name, "unhealthy" if instance.fault else "healthy", owner, "", ""


def _notes(current: Status) -> Iterator[str]:
    yield from (f"GPU {_name(gpu)} is unhealthy: {gpu.fault}" for gpu in current.gpus if gpu.fault)
    parts = (instance for gpu in current.gpus if not gpu.fault for instance in gpu.instances if instance.fault)
    yield from (f"instance {instance.index} is unhealthy: {instance.fault}" for instance in parts)
    yield from (f"GPU {gpu.index} is not offered: {gpu.not_offered}" for gpu in current.gpus if gpu.not_offered)
    yield from (f"GPU {gpu.index} keeps its old shape: {gpu.old_shape}" for gpu in current.gpus if gpu.old_shape)
    refused = (a for a in current.assignments if a.state == "refused")
    yield from (f"{printable(a.id)} is refused ({a.reason}): {a.message}" for a in refused)
    for gpu in current.fabric:
        yield f"{gpu.id} of pool {gpu.pool}: {': '.join(filter(None, [gpu.state, gpu.waiting_for]))}"
    for release in current.releases:
        source = f"{release.source} {release.allocation or ''}".strip()
        yield f"{', '.join(release.atoms)} has been leaving {source} {_age(release.since)}:"
        yield from (f"  {client.describe_blocker(blocker)}" for blocker in release.waiting_for)
    shown = {blocker for release in current.releases for blocker in release.waiting_for}
    for waiting in current.assignments:
        yield from (f"{waiting.id} waits: {b.message}" for b in waiting.waiting_for if b not in shown)
    yield from (f"problem: {problem}" for problem in current.problems)
    yield from (f"cannot see: {spot}" for spot in current.blind_spots)


def _name(gpu: GpuStatus) -> str:
    """A missing GPU's index may be another's by now."""
    return f"{gpu.index} ({gpu.id})" if gpu.missing else gpu.index


def _age(since: float) -> str:
    seconds = round(time.time() - since)
    if seconds < 0:
        return f"for an unknown time, because the clock was set back by at least {-seconds} s"
    return f"for {seconds} s"
