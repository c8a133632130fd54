"""`gpuplug hold`."""

from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.agent.dry_run_files import EvictionRefusal, try_evictions
from deviceplugin.agent.forecast import obstacles_to
from deviceplugin.cli.naming import find_atoms
from deviceplugin.cli.request_flags import new_request, request_options
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.limits import slice_name
from deviceplugin.parsing.text import printable
from deviceplugin.state.paths import HOLD_KIND, Paths

_DRY_RUN_SECONDS = 20


@click.command()
@click.argument("allocation_id", metavar="ID")
@request_options
@click.option("--dry-run", is_flag=True, help="Say who would be evicted, and change nothing.")
@click.option("--no-wait", is_flag=True, help="Leave the request with the agent and return.")
@click.option("--force", is_flag=True, help="Bind although the GPU is not known to be free. Journaled.")
@with_settings("files")
def hold(
    resolver: Resolver, gpus: tuple[str, ...], timeout: float | None, dry_run: bool, no_wait: bool, **flags: Any
) -> None:
    """Take GPUs from Kubernetes until `gpuplug release ID`.

    Exits 0 once no pod can be using them. A timeout or Ctrl-C takes the request back.

    \b
    Example:
      sudo gpuplug hold train --gpu 3 --if-busy wait
    """
    request = new_request(**flags)
    paths = Paths(resolver().settings)
    status = client.require_agent(paths)
    request = replace(request, devices=find_atoms(gpus, status))
    path = client.hold_file(paths, status, request.id)
    client.check_id_is_free(request, status, path, paths.etc().entry(path))
    if dry_run:
        _show_forecast(paths, request, obstacles_to(request, status), timeout)
        return
    with client.holding(paths, path, request):
        if no_wait:
            click.echo(f"{request.id} is requested; `gpuplug status` shows its progress")
            return
        client.wait_until_bound(paths, path, request, timeout)
    click.echo(f"{request.id} holds {', '.join(request.devices)}")
    click.echo(f"  env file:   {paths.env_file(request.id)}\n  CDI device: {HOLD_KIND}={request.id}")
    if request.limits:
        click.echo(f"  slice:      {slice_name(request.id)}")


def _try_evictions(paths: Paths, pods: list[str], timeout: float | None) -> dict[str, EvictionRefusal]:
    try:
        return try_evictions(paths, pods, timeout or _DRY_RUN_SECONDS)
    except PermissionError:
        why = "only root may ask the agent; use sudo"
    except (GpuplugError, OSError) as error:
        why = describe(error)
    click.echo(f"whether a disruption budget blocks is not checked: {why}", err=True)
    return {}


def _show_forecast(paths: Paths, request: Assignment, obstacles: dict[str, bool], timeout: float | None) -> None:
    pods = [name for name, is_evicted in obstacles.items() if is_evicted]
    refusals = _try_evictions(paths, pods, timeout) if pods else {}
    otherwise = "take it by force from" if request.force else "wait for"
    for name, is_evicted in obstacles.items():
        line = f"would {'evict' if is_evicted else otherwise} {name}"
        if refusal := refusals.get(name):
            why = "a disruption budget blocks its eviction" if refusal.by_budget else "its eviction fails"
            line = f"would {otherwise} {name}: {why} ({refusal.message})"
        click.echo(printable(line))
    if not obstacles:
        click.echo("no pod would be evicted")
    if request.limits:
        click.echo("whether the host has room for the limits is not checked; the agent does so before it evicts")
