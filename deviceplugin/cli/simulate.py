"""`gpuplug simulate`."""

import contextlib
import re
import signal
from pathlib import Path
from typing import Any

import click

from deviceplugin.cli.help import shows_all
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError
from deviceplugin.simulation.fabric.folder import FABRIC_FAULTS, FabricFolder
from deviceplugin.simulation.fabric.switch import Options, System
from deviceplugin.simulation.faults import FAULTS, inject
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.machine import describe_host, host_names


def _host(resolver: Resolver) -> SimulatedHost:
    settings = resolver().settings
    if not settings.simulate:
        raise BadInputError("name the host with --simulate or $GPUPLUG_SIMULATE")
    return SimulatedHost.of(settings)


@click.group()
def simulate() -> None:
    """Look at and break simulated hardware.

    \b
    Example:
      gpuplug simulate list
    """


@simulate.command("list")
def list_hosts() -> None:
    """List the hosts that --simulate knows.

    \b
    Example:
      gpuplug simulate list
    """
    for name in host_names():
        click.echo(f"{name:<12}{describe_host(name).description}")


@simulate.command()
@with_settings("driver", "files")
def create(resolver: Resolver) -> None:
    """Lay a simulated host out, and print its folder.

    \b
    Example:
      gpuplug simulate create --simulate orin --simulate-root /tmp/orin
    """
    click.echo(_host(resolver).root)


class _FaultCommand(click.Command):
    """The faults with their descriptions fill more than a screen."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if shows_all(ctx):
            with formatter.section("Faults"):
                formatter.write_dl([(one.usage(name), one.help) for name, one in FAULTS.items()])
        else:
            with formatter.section("Faults, which --help-all describes"):
                formatter.write_text(", ".join(one.usage(name) for name, one in FAULTS.items()))


@simulate.command(cls=_FaultCommand)
@click.argument("fault", type=click.Choice(list(FAULTS)), metavar="FAULT")
@click.argument("arguments", nargs=-1)
@with_settings("driver", "files")
def fault(resolver: Resolver, fault: str, arguments: tuple[str, ...]) -> None:
    """Change a simulated host while gpuplug runs on it.

    \b
    Example:
      gpuplug simulate fault lose 3 --simulate a100
    """
    host = _host(resolver)
    with host.changing() as machine:
        inject(machine, fault, arguments, host.state)


_FOLDER = click.Path(file_okay=False, path_type=Path)
_SECONDS = click.FloatRange(0, 86400)
_USUAL = Options()


def _system(text: str) -> System:
    node, _, root = text.partition("=")
    if not node or text.endswith("="):
        raise BadInputError(f"--system is {text!r}", "write NODE=ROOT, or NODE for a system with no host behind it")
    return System(node, Path(root).expanduser() if root else None)


def _zone(text: str) -> tuple[str, list[str]]:
    if not (match := re.fullmatch(r"([\w-]+)=(.+)", text, re.ASCII)):
        raise BadInputError(f"--zone is {text!r}", "write NAME=NODE,NODE, with letters, digits and - in the name")
    return match[1], match[2].split(",")


@simulate.command(short_help="Serve a Redfish fabric that hot-plugs GPUs.", context_settings={"show_default": True})
@click.option("--folder", type=_FOLDER, required=True, help="For the address, credentials, faults and log.")
@click.option("--system", "systems", multiple=True, required=True, metavar="NODE[=ROOT]", help="A simulated host.")
@click.option("--zone", "zones", multiple=True, metavar="NAME=NODE,...", help="A zone, and the nodes that it reaches.")
@click.option("--gpus", type=click.IntRange(0, 100_000), default=_USUAL.gpus, help="Dealt out to the zones in turn.")
@click.option("--attach-seconds", type=_SECONDS, default=_USUAL.attach_seconds, help="How long an attach takes.")
@click.option("--detach-seconds", type=_SECONDS, default=_USUAL.detach_seconds, help="How long a detach takes.")
@click.option("--session-seconds", type=_SECONDS, default=_USUAL.session_seconds, help="An idle login lasts this long.")
@click.option("--retry-after", type=click.IntRange(0), help="Seconds for the Retry-After of tasks and 503s.")
@click.option("--page-size", type=click.IntRange(1), default=_USUAL.page_size, help="Members on a collection's page.")
@click.option("--actions/--no-actions", default=_USUAL.actions, help="Offer AddResourceBlock, or only PATCH.")
@click.option("--tasks/--no-tasks", default=_USUAL.tasks, help="Answer 202 at once, or only when it is done.")
@click.option("--expand/--no-expand", default=_USUAL.expand, help="Offer $expand.")
@click.option("--tls", is_flag=True, help="Serve HTTPS, with the certificate in FOLDER/tls.crt.")
@click.option("--port", type=click.IntRange(0, 65535), default=_USUAL.port, help="On 127.0.0.1; 0 is any free one.")
def fabric(folder: Path, systems: tuple[str, ...], zones: tuple[str, ...], **options: Any) -> None:
    """Serve a Redfish fabric that hot-plugs GPUs into simulated hosts, and print its URL.

    \b
    Example:
      gpuplug simulate create --simulate empty --simulate-root /tmp/worker
      gpuplug simulate fabric --folder /tmp/fabric --system worker=/tmp/worker --attach-seconds 2
    """
    from deviceplugin.simulation.fabric.server import SimulatedFabric

    stop = {signal.SIGINT, signal.SIGTERM}
    hosts, reach = [_system(text) for text in systems], dict(map(_zone, zones))
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    try:
        with contextlib.closing(SimulatedFabric(folder, hosts, zones=reach, **options)) as served:
            click.echo(served.config.url)
            signal.sigwait(stop)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


@simulate.command(epilog="\b\nFaults:\n" + "\n".join(f"  {name:<14}{text}" for name, text in FABRIC_FAULTS.items()))
@click.argument("fault", type=click.Choice(list(FABRIC_FAULTS)), metavar="FAULT")
@click.argument("gpu")
@click.option("--folder", type=_FOLDER, required=True, help="The one given to `gpuplug simulate fabric`.")
def fabric_fault(fault: str, gpu: str, folder: Path) -> None:
    """Break or mend one GPU of a simulated fabric.

    \b
    Example:
      gpuplug simulate fabric-fault fail-attach gpu-0 --folder /tmp/fabric
    """
    FabricFolder(folder).inject(fault, gpu)
