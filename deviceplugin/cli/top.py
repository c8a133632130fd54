"""`gpuplug top`."""

import json
from collections.abc import Callable

import click
import msgspec

from deviceplugin.cli import top_screen
from deviceplugin.cli.remote import check_target, connect, refuse_together, remote_options
from deviceplugin.cli.table import show, table
from deviceplugin.cli.top_layout import whole_table
from deviceplugin.cli.top_rows import failure_lines, idle_rows
from deviceplugin.cli.wiring import Resolver, load, output_option, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.model.top import Top, knows_idle_times, only_idle
from deviceplugin.parsing.times import duration_text, parse_duration
from deviceplugin.settings.table import Settings

_DEADLINE_SECONDS = 30  # for all nodes together
_LIVE_DEADLINE_SECONDS = 2
_PAUSE_SECONDS, _NODE_PAUSE_SECONDS, _FLEET_PAUSE_SECONDS = 1, 2, 5

_Reader = Callable[[float], Top]  # takes how long to wait for the nodes


def _duration(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_duration(text, "--idle-for")
    except ValueError as error:
        raise BadInputError(str(error)) from None


@click.command(short_help="Show what each GPU, pod and hold is doing.")
@remote_options
@click.option("-A", "--all-nodes", is_flag=True, help="Show every node of the cluster.")
@click.option("--once", is_flag=True, help="Print the table once, and exit.")
@click.option("--idle-for", metavar="DURATION", callback=_duration, help="List who has left a GPU idle this long.")
@output_option
@with_settings("driver", "files", "cluster")
def top(
    resolver: Resolver,
    *,
    node: str | None,
    context: str,
    all_nodes: bool,
    once: bool,
    idle_for: int | None,
    output: str,
) -> None:
    """Show each GPU's use and memory, with its pods, holds and processes. It is live in a terminal, until q.

    A figure that is unknown shows as `?`. It exits 1 if a node gives no figures, or has no idle times for --idle-for.

    \b
    Examples:
      gpuplug top
      gpuplug top --node gpu-7 -o json
      gpuplug top --all-nodes --idle-for 1h
    """
    refuse_together({"--node": node is not None, "--all-nodes": all_nodes})
    if not all_nodes:
        check_target(resolver(), node, context)
    read = _other_nodes(resolver().settings, node, context) if node or all_nodes else _this_node(load(resolver))
    is_live = not once and idle_for is None and output == "text" and top_screen.can_go_live()
    found = read(_LIVE_DEADLINE_SECONDS if is_live and all_nodes else _DEADLINE_SECONDS)
    if is_live and (found.nodes or all_nodes):
        pause = _FLEET_PAUSE_SECONDS if all_nodes else _NODE_PAUSE_SECONDS if node else _PAUSE_SECONDS
        top_screen.run_live(found, lambda: read(_LIVE_DEADLINE_SECONDS), pause)
        return
    shown = found if idle_for is None else only_idle(found, idle_for)
    if output == "json":  # In ASCII, since JSON may otherwise carry characters that drive a terminal.
        click.echo(json.dumps(msgspec.to_builtins(shown), indent=2))
    elif idle_for is None:
        top_screen.print_lines(whole_table(shown, top_screen.canvas()))
    else:
        _show_idle(shown, idle_for)
    if found.failures:
        raise GpuplugError("\n  ".join(map(top_screen.canvas().safe, failure_lines(found))))
    if idle_for is not None and not knows_idle_times(found):
        raise GpuplugError("the list is incomplete, since idle time is not tracked everywhere")


def _this_node(settings: Settings) -> _Reader:
    from deviceplugin.cli.top_local import ThisNode

    source = ThisNode(settings)
    return lambda _seconds: source.read()


def _other_nodes(settings: Settings, node: str | None, context: str) -> _Reader:
    from deviceplugin.cli.top_nodes import OtherNodes
    from deviceplugin.kube.agent_stats import AgentStats
    from deviceplugin.kube.gpu_nodes import read_node, read_nodes

    api = connect(settings, context)
    return OtherNodes(lambda: [read_node(api, node)] if node else read_nodes(api), AgentStats(api).read).read


def _show_idle(idle: Top, seconds: int) -> None:
    canvas = top_screen.canvas()
    rows = [tuple(map(canvas.safe, row)) for row in idle_rows(idle)]
    header = ("IDLE", "NODE", "GPU", "MEMORY", "HOLDER")
    lines = [f"no pod or hold is known to have left a GPU idle for {duration_text(seconds)}"]
    if rows:
        lines = table(header, rows, width=None if canvas.is_pipe else canvas.width)
    show(lines, [canvas.safe(warning) for warning in idle.warnings])
