"""`gpuplug events`."""

import contextlib
import time
from pathlib import Path

import click
import msgspec
from click.core import ParameterSource

from deviceplugin.agent.events import journal
from deviceplugin.cli.wiring import Resolver, output_option, with_settings
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host.live import read_live
from deviceplugin.model.ledger import Event, EventType
from deviceplugin.parsing.files import open_file
from deviceplugin.parsing.text import printable
from deviceplugin.state.paths import Paths

_MESSAGE_HAS_THE_ID = (EventType.ALLOCATION_BOUND, EventType.ALLOCATION_RELEASED)


@click.group(invoke_without_command=True)
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@output_option
@with_settings("files")
def events(resolver: Resolver, follow: bool, output: str) -> None:
    """Print the journal of binds, releases, refusals and alarms. JSON is one object a line.

    \b
    Example:
      gpuplug events -f
    """
    context = click.get_current_context()
    if name := context.invoked_subcommand:
        for option in context.command.params:  # If --state-dir were ignored here, another journal would be verified.
            if context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE:
                problem = f"{option.opts[0]} stands before `{name}`"
                raise BadInputError(problem, f"write `gpuplug events {name} OPTIONS`")
        return
    paths = Paths(resolver().settings)
    path = paths.journal
    if read_live(paths.status) is None:
        click.echo("no agent is running, so nothing is added until `gpuplug agent` starts", err=True)
    try:
        path.stat()  # `exists` can take a missing permission for a missing file.
    except FileNotFoundError:
        click.echo(f"no events yet: an agent has not written {path}", err=True)
    with contextlib.suppress(KeyboardInterrupt):
        for event in journal.follow(path) if follow else journal.read(path):
            click.echo(msgspec.json.encode(event) if output == "json" else _line(event))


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
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
    text = f"{event.allocation}: " if event.allocation and event.type not in _MESSAGE_HAS_THE_ID else ""
    text += f"{event.reason}: {event.message}" if event.reason else event.message
    if unnamed := [name for name in event.atoms if name not in text]:
        text += f" ({', '.join(unnamed)})"
    return printable(f"{when}  {event.type:<19} {text}")
