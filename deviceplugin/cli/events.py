"""`gpuplug events`."""

import contextlib
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec
from click.core import ParameterSource

from deviceplugin.agent.events import journal
from deviceplugin.cli.remote import check_target, connect, remote_options
from deviceplugin.cli.wiring import Resolver, output_option, with_settings
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host.live import read_live
from deviceplugin.model.assignments import request_details
from deviceplugin.model.ledger import Event, EventType
from deviceplugin.parsing.files import open_file
from deviceplugin.parsing.text import printable
from deviceplugin.state.paths import Paths

if TYPE_CHECKING:
    from deviceplugin.kube.client import Client

_KEPT = "a cluster keeps Events for an hour by default, and the journal on the node has all"
_MESSAGE_HAS_THE_ID = (EventType.ALLOCATION_BOUND, EventType.ALLOCATION_RELEASED)


@click.group(invoke_without_command=True)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@remote_options
@output_option
@with_settings("files", "cluster")
def events(resolver: Resolver, follow: bool, node: str | None, context: str, output: str) -> None:
    """Print the journal of binds, releases, refusals and alarms. JSON is one object a line.

    \b
    Examples:
      gpuplug events -f
      gpuplug events --node gpu-7
    """
    call = click.get_current_context()
    if name := call.invoked_subcommand:
        for option in call.command.params:  # If --state-dir were ignored here, another journal would be verified.
            if call.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
                problem = f"{option.opts[0]} stands before `{name}`"
                raise BadInputError(problem, f"write `gpuplug events {name} OPTIONS`")
        return
    resolved = resolver()
    check_target(resolved, node, context)
    settings = resolved.settings
    found = _of_other_node(connect(settings, context), node, follow) if node else _of_this_node(Paths(settings), follow)
    with contextlib.suppress(KeyboardInterrupt):
        for event in found:
            click.echo(msgspec.json.encode(event) if output == "json" else _line(event))


def _note(text: str) -> None:
    click.echo(printable(text), err=True)


def _of_this_node(paths: Paths, follow: bool) -> Iterator[Event]:
    path = paths.journal
    if read_live(paths.status) is None:
        _note("no agent is running, so nothing is added until `gpuplug agent` starts; --node reads another node")
    try:
        path.stat()  # `exists` can take a missing permission for a missing file.
    except FileNotFoundError:
        _note(f"no events yet: an agent has not written {path}")
    return journal.follow(path) if follow else journal.read(path)


def _of_other_node(api: "Client", node: str, follow: bool) -> Iterator[Event]:
    from deviceplugin.kube import gpu_nodes, journal_events

    found = journal_events.read(api, node)
    try:
        gpu_nodes.require_agent(api, node)
    except GpuplugError as error:
        if not found and getattr(error, "code", None) == HTTPStatus.NOT_FOUND:
            raise
        _note(error.problem)  # Events outlive their agent and their Node, and may say what became of them.
    numbers = {event.sequence for event in found}
    if not found:
        _note(f"no recent events of {node}; {_KEPT}")
    elif (missing := max(numbers) - len(numbers)) > 0:
        _note(f"earlier or lost events that are not shown: {missing}; {_KEPT}")
    yield from found
    if follow:
        yield from journal_events.follow(api, node, found, lambda why: _note(f"{why}; trying again"))


@events.command()
@click.argument("file", required=False, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--key", required=True, metavar="PUBLIC", type=click.Path(path_type=Path), help="The node's public key.")
@click.option("--first", type=click.IntRange(1), help="The event with which FILE should begin.  [default: 1]")
@with_settings("files")
def verify(resolver: Resolver, file: Path | None, key: Path, first: int | None) -> None:
    """Check the journal, or FILE with one event a line, for changed, forged, missing and reordered events.

    \b
    Example:
      gpuplug events verify --key /var/lib/gpuplug/node.pub
    """
    from deviceplugin.agent.events import signing

    paths = Paths(resolver().settings)
    try:
        public = signing.read_public_key(key)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise BadInputError(f"--key {describe(error)}", "name the node.pub from the agent's state folder") from None
    try:
        with open_file(file or paths.journal) as stream:
            lines = [line for line in stream if line.strip()]
    except FileNotFoundError as error:
        raise GpuplugError(describe(error), "name a journal, or the agent's --state-dir") from None
    found = list(signing.numbered_events(lines))
    if unread := len(lines) - len(found):
        click.echo(f"lines that are torn or no event, and were passed over: {unread}", err=True)
    if not found:
        raise GpuplugError(f"{file or paths.journal} has no event", "name a journal")
    first = first or (1 if file else journal.read_cursor(paths.journal_cursor).trimmed + 1)
    if problems := list(signing.violations(found, public, first)):
        raise GpuplugError("\n  ".join(["the events do not verify:", *problems]))
    numbers = [event["sequence"] for event in found]
    signed = len({event["sequence"] for event in found if "signature" in event})
    click.echo(f"events {min(numbers)} to {max(numbers)} are whole and in order; {signed} are signed")


def _line(event: Event) -> str:
    text = f"{event.allocation}: " if event.allocation and event.type not in _MESSAGE_HAS_THE_ID else ""
    text += f"{event.reason}: {event.message}" if event.reason else event.message
    if unnamed := [name for name in event.atoms if name not in text]:
        text += f" ({', '.join(unnamed)})"
    text = "; ".join([text, *request_details(event.requested_by, event.request_reason)])
    return printable(f"{_when(event):<19}  {event.type:<19} {text}")


def _when(event: Event) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
    except (OverflowError, OSError, ValueError):
        return "unknown time"
