"""`gpuplug hold`."""

from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.cli.help import RareOption
from deviceplugin.cli.naming import atoms_in
from deviceplugin.cli.remote import force_is_local, open_store, remote_options
from deviceplugin.cli.request_flags import check_choice, for_option, given_flags, new_request, request_options
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.messages import bound_lines, say_whose, show_forecast
from deviceplugin.holds.requests import attributed, changed, check_request, check_source
from deviceplugin.holds.waiting import Deadline, requesting, wait_until
from deviceplugin.model.assignments import Assignment
from deviceplugin.parsing.text import printable


@click.command()
@click.argument("allocation_id", metavar="ID")
@remote_options
@for_option
@request_options
@click.option("--dry-run", is_flag=True, help="Say who would be evicted, and change nothing.")
@click.option("--no-wait", is_flag=True, help="Return without waiting for the bind.")
@click.option(
    "--force", cls=RareOption, is_flag=True, help="On the node: bind although the GPU may be in use. Journaled."
)
@with_settings("files", "cluster")
def hold(
    resolver: Resolver,
    *,
    node: str | None,
    context: str,
    gpus: tuple[str, ...],
    timeout: float | None,
    dry_run: bool,
    no_wait: bool,
    **flags: Any,
) -> None:
    """Take GPUs from Kubernetes until `gpuplug release ID`, or change a hold.

    Exits 0 once no pod can be using them. A timeout or Ctrl-C takes it back.

    \b
    Examples:
      gpuplug hold debug --node gpu-7 --count 2 --for 2h
      sudo gpuplug hold train --gpu 3 --if-busy wait
    """
    request = new_request(**flags)
    check_choice(gpus, request)
    if node:
        _check_fits_an_object(request)
    store = open_store(resolver(), node, context)
    if gpus:
        request = replace(request, devices=atoms_in(store, gpus))
    if earlier := store.read(request.id):
        # On the node, --gpu could always restate a hold, whoever had made it.
        if request.count or (gpus and node):
            _check_is_own(earlier, store.user)
        request = changed(earlier, request, given_flags())
    elif not (gpus or request.count):
        check_source(store, request.id)
        store.check(request)
        raise BadInputError(f"there is no hold {request.id} to change", "use --gpu or --count to make one")
    request = attributed(store, request, earlier)
    check_request(store, request)
    if dry_run:
        say_whose(store, earlier, "would change")
        show_forecast(store, request, timeout)
        return
    with requesting(store, request, is_change=earlier is not None):
        say_whose(store, earlier, "changing")
        if no_wait:
            click.echo(f"{request.id} is requested; {store.status_command} shows its progress")
            return
        bound = wait_until(store, request, Deadline(timeout))
    click.echo("\n".join(map(printable, bound_lines(request, bound))))


def _check_is_own(earlier: Assignment, user: str) -> None:
    """Whoever asks for GPUs under a name that is taken wants GPUs of their own."""
    if earlier.requested_by not in ("", user):
        problem = printable(f"{earlier.id} is the hold of {earlier.requested_by}")
        raise GpuplugError(problem, "choose another name, or to change that hold leave out --gpu and --count")


def _check_fits_an_object(request: Assignment) -> None:
    if request.force:
        raise force_is_local()
    if request.env:
        problem = "--env cannot go with --node: every viewer can read a GPUHold, and its variables could run as root"
        raise BadInputError(problem, "set them where you start the workload")
