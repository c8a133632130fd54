"""`gpuplug release`."""

import click

from deviceplugin.agent import client
from deviceplugin.cli.request_flags import timeout_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError
from deviceplugin.model.assignments import id_problem
from deviceplugin.state.paths import Paths


@click.command()
@click.argument("allocation_id", metavar="ID")
@timeout_option
@click.option("--no-wait", is_flag=True, help="Return without waiting for the hold's workload to leave.")
@click.option("--force", is_flag=True, help="Let the GPUs move on although the workload may not have left. Journaled.")
@with_settings("files")
def release(resolver: Resolver, allocation_id: str, timeout: float | None, no_wait: bool, force: bool) -> None:
    """End a hold. Its GPUs move on once its workload has left.

    \b
    Example:
      sudo gpuplug release train
    """
    if problem := id_problem(allocation_id):
        raise BadInputError(problem)
    if force and no_wait:
        raise BadInputError("--force holds only while the command runs", "leave out --no-wait")
    paths = Paths(resolver().settings)
    status = client.require_agent(paths)
    is_leaving = any(release.allocation == allocation_id for release in status.releases)
    # A new hold may have the name by now, and the force is not meant for that one.
    earlier_only = force and (is_leaving or allocation_id in status.late_holds)
    if not earlier_only:
        client.end_hold(paths, status, allocation_id)
    if no_wait:
        click.echo(f"{allocation_id} is being released; `gpuplug status` shows its progress")
        return
    has_left = client.wait_until_released(paths, allocation_id, timeout, force=force, earlier_only=earlier_only)
    if earlier_only and client.is_assigned(status, allocation_id):
        click.echo(f"the earlier {allocation_id} is released; the present hold of that name stays")
        return
    rest = "" if has_left else "; this command is part of its workload, so its GPUs move on once that has ended"
    click.echo(f"{allocation_id} is released{rest}")
