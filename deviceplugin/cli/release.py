"""`gpuplug release`."""

import click

from deviceplugin.agent import client
from deviceplugin.cli.remote import force_is_local, open_store, remote_options
from deviceplugin.cli.request_flags import timeout_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.messages import present_request, say_whose
from deviceplugin.holds.store import HoldStore
from deviceplugin.holds.waiting import Deadline, wait_until_released
from deviceplugin.model.assignments import id_problem


@click.command()
@click.argument("allocation_id", metavar="ID")
@remote_options
@timeout_option
@click.option("--no-wait", is_flag=True, help="Return without waiting for the hold's workload to leave.")
@click.option("--force", is_flag=True, help="Let the GPUs move on although the workload may not have left. Journaled.")
@with_settings("files", "cluster")
def release(
    resolver: Resolver,
    *,
    allocation_id: str,
    node: str | None,
    context: str,
    timeout: float | None,
    no_wait: bool,
    force: bool,
) -> None:
    """End a hold. Its GPUs move on once its workload has left.

    \b
    Examples:
      sudo gpuplug release train
      gpuplug release debug --node gpu-7
    """
    if problem := id_problem(allocation_id):
        raise BadInputError(problem)
    if force and no_wait:
        raise BadInputError("--force holds only while the command runs", "leave out --no-wait")
    if force and node:
        raise force_is_local()
    store = open_store(resolver(), node, context)
    if force and isinstance(store, FileStore):
        _release_by_force(store, allocation_id, timeout)
        return
    _end(store, allocation_id)
    if no_wait:
        click.echo(f"{allocation_id} is being released; {store.status_command} shows its progress")
        return
    has_left = wait_until_released(store, allocation_id, Deadline(timeout))
    rest = "" if has_left else "; this command is part of its workload, so its GPUs move on once that has ended"
    click.echo(f"{allocation_id} is released{rest}")


def _end(store: HoldStore, hold_id: str) -> None:
    earlier = present_request(store, hold_id) if client.is_assigned(store.status, hold_id) else None
    is_leaving = client.release_blockers(store.status, hold_id) is not None
    is_unknown = store.status.stale and not store.gone
    if not (store.end(hold_id) or is_leaving or is_unknown):
        raise GpuplugError(f"there is no hold {hold_id}", f"{store.status_command} lists them")
    say_whose(store, earlier, "ending")


def _release_by_force(store: FileStore, hold_id: str, timeout: float | None) -> None:
    # A new hold may have the name by now, and the force is not meant for that one.
    earlier_only = client.release_blockers(store.status, hold_id) is not None or hold_id in store.status.late_holds
    if not earlier_only:
        _end(store, hold_id)
    store.force_release(hold_id, timeout, earlier_only=earlier_only)
    if earlier_only and client.is_assigned(store.status, hold_id):
        click.echo(f"the earlier {hold_id} is released; the present hold of that name stays")
    else:
        click.echo(f"{hold_id} is released")
