"""`gpuplug status`."""

import shutil
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import click
import msgspec
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.agent.forecast import reasons_not_free
from deviceplugin.agent.status_file import await_status
from deviceplugin.cli.fleet_text import show_fleet
from deviceplugin.cli.naming import find_atoms
from deviceplugin.cli.node_text import show_node
from deviceplugin.cli.remote import connect, refuse_together, remote_options, require_own_node
from deviceplugin.cli.table import NONE, show, table
from deviceplugin.cli.wiring import Resolver, output_option, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.model.fleet import Filter, NodeView, filtered, fleet_of
from deviceplugin.model.status import Problem, Status
from deviceplugin.parsing.text import one_line, printable
from deviceplugin.parsing.times import duration_text
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports

if TYPE_CHECKING:
    from deviceplugin.fabric.status import GpuStatus as FabricGpuStatus
    from deviceplugin.kube.client import Client

_WIDTH_IN_A_PIPE = 10_000  # Nothing is cut there.


@click.command(short_help="Show each GPU's health, owner and users.")
@remote_options
@click.option("-A", "--all-nodes", is_flag=True, help="Show every node of the cluster.")
@click.option("--unhealthy", is_flag=True, help="With -A, list the unhealthy GPUs.")
@click.option("--held", is_flag=True, help="With -A, list the held and cordoned GPUs.")
@click.option("--free", is_flag=True, help="With -A, list the healthy GPUs that nothing uses.")
@output_option
@click.option("--check-free", metavar="GPU", help="Exit 0 only if nobody owns this GPU or computes on it.")
@click.option("--fabric", is_flag=True, help="Ask the cluster where each fabric GPU is, and what it waits for.")
@with_settings("files", "cluster", "records")
def status(
    resolver: Resolver,
    *,
    node: str | None,
    context: str,
    all_nodes: bool,
    unhealthy: bool,
    held: bool,
    free: bool,
    output: str,
    check_free: str | None,
    fabric: bool,
) -> None:
    """Show each GPU's health, owner, pods and processes, the holds, and what is pending.

    For one node, it exits 1 if that node has no agent.

    \b
    Examples:
      gpuplug status -o json
      gpuplug status --node gpu-7
      gpuplug status --all-nodes --unhealthy
    """
    asked: dict[Filter, bool] = {"unhealthy": unhealthy, "held": held, "free": free}
    filters = [name for name in asked if asked[name]]
    refuse_together({"--node": node is not None, "--all-nodes": all_nodes, "--fabric": fabric})
    refuse_together({"--check-free": check_free is not None, "--all-nodes": all_nodes})
    if filters and not all_nodes:
        raise BadInputError(f"--{filters[0]} filters the fleet's GPUs", "add --all-nodes")
    if context and not (node or all_nodes or fabric):
        raise BadInputError("--context needs --node, --all-nodes or --fabric", "add one of them, or leave it out")
    if not (node or all_nodes or fabric):
        require_own_node()
    settings = resolver().settings
    if fabric:
        _show_fabric(connect(settings, context), settings.fabric_namespace, output)
    elif all_nodes:
        _show_all_nodes(connect(settings, context), filters, output)
    elif node and check_free is not None:
        _check_free(check_free, _fresh_status(connect(settings, context), node))
    elif node:
        _show_other_node(connect(settings, context), node, output)
    elif check_free is not None:
        _check_free(check_free, client.require_agent(Paths(settings)))
    else:
        _show_this_node(settings, output)


def _show_this_node(settings: Settings, output: str) -> None:
    paths = Paths(settings)
    if output == "text" and await_status(paths.status) is None:
        for line in _plugin_notes(settings):
            click.echo(printable(line))
    if not paths.status.parent.exists():
        remedy = "use --all-nodes or --node for a cluster, or start `gpuplug agent` on this node"
        raise GpuplugError(f"no agent is running (there is no {paths.status.parent})", remedy)
    current = client.require_agent(paths)
    if output == "json":
        click.echo(stored.encode(current), nl=False)
    else:
        show_node(replace(current, node=current.node or settings.own_node), time.time())


def _show_other_node(api: "Client", node: str, output: str) -> None:
    """The last status of an agent that is gone is shown too, since its holds stay in force."""
    from deviceplugin.holds.views import with_hold_objects
    from deviceplugin.kube import gpu_nodes

    view = gpu_nodes.read_node(api, node)
    if view.garbled:
        raise gpu_nodes.gone_error(view)
    (view, *_), unread = with_hold_objects(api, [view])
    warnings = [*_doubts(view), *unread]
    if output == "json":
        problems = [*map(Problem, warnings), *view.status.detailed_problems()]
        click.echo(stored.encode(view.status.with_problems(problems)), nl=False)
    else:
        show_node(view.status, time.time(), remote=True, warnings=warnings)
    if view.gone:
        raise gpu_nodes.gone_error(view)


def _doubts(view: NodeView) -> Iterator[str]:
    if view.gone:
        yield f"its agent is gone ({view.gone}), and this is the last that it reported"
    yield from (f"this may be out of date: {cause}" for cause in view.unchecked)


def _show_all_nodes(api: "Client", filters: Sequence[Filter], output: str) -> None:
    from deviceplugin.holds.views import with_hold_objects
    from deviceplugin.kube.gpu_nodes import read_nodes

    views, unread = with_hold_objects(api, read_nodes(api))
    if output == "json":
        fleet = filtered(fleet_of(views, unread), filters)  # It can be larger than a stored file may be.
        click.echo(msgspec.json.format(msgspec.json.encode(fleet), indent=2))
    else:
        show_fleet(views, unread, filters, time.time(), shutil.get_terminal_size((_WIDTH_IN_A_PIPE, 0)).columns)


def _fresh_status(api: "Client", node: str) -> Status:
    """Asks the agent itself. A GPUNode is seconds behind, and nothing in it shows that its agent can still write."""
    from deviceplugin.holds.views import with_hold_objects
    from deviceplugin.kube.gpu_reports import ask_agent

    try:
        current = msgspec.json.decode(ask_agent(api, node, "Status"), type=Status)
    except msgspec.MsgspecError as error:
        problem = f"the answer of the agent of {node} cannot be read: {one_line(str(error))}"
        raise GpuplugError(problem, "use the same release of gpuplug as that agent") from error
    (view, *_), unread = with_hold_objects(api, [NodeView(name=node, status=current)])
    return view.status.with_problems([*current.detailed_problems(), *map(Problem, unread)])


def _check_free(word: str, current: Status) -> None:
    try:
        atoms = find_atoms([word], current)
    except BadInputError:  # An index also goes missing, or shifts, when a GPU falls off the bus.
        raise GpuplugError(f"{word!r} is not known to be free: the agent does not know it") from None
    if reasons := [reason for name in atoms for reason in reasons_not_free(name, current)]:
        raise GpuplugError(f"{', '.join(atoms)} is not known to be free: {reasons[0]}")
    click.echo(f"{', '.join(atoms)} is free")


def _show_fabric(api: "Client", namespace: str, output: str) -> None:
    from deviceplugin.fabric.status import fabric_status

    found = fabric_status(api, namespace)
    if output == "json":
        click.echo(stored.encode(found), nl=False)
        return
    rows = [(g.id, g.pool, g.state, g.node or NONE, g.claim or NONE, _wait_text(g)) for g in found.gpus]
    problems = [f"problem: {printable(problem)}" for problem in found.problems]
    show([*table(("ID", "POOL", "STATE", "NODE", "CLAIM", "WAITING FOR"), rows), *problems])
    if any(gpu.state == "resting" for gpu in found.gpus):
        click.echo("To offer a resting GPU now: gpuplug uncordon --fabric --gpu ID")


def _wait_text(gpu: "FabricGpuStatus") -> str:
    if gpu.retry_at is None:
        return gpu.waiting_for or NONE
    if (left := gpu.retry_at - time.time()) <= 0:
        return f"{gpu.waiting_for}; its rest is over, but no controller has offered it yet"
    return f"{gpu.waiting_for}; rests for another {duration_text(left, units=2)}"


def _plugin_notes(settings: Settings) -> Iterator[str]:
    """Health and shapes need no agent."""
    for report in live_reports(settings):
        yield from (f"{r.name}: {r.healthy} healthy, {r.unhealthy} unhealthy" for r in report.resources)
        yield from (f"{where} is unhealthy: {why}" for where, why in report.faults.items())
        yield from (f"{gpu} is excluded" for gpu in report.excluded)
        yield from (f"{gpu} is not offered: {why}" for gpu, why in report.not_offered.items())
        yield from (f"{gpu} keeps its old shape: {why}" for gpu, why in report.old_shapes.items())
