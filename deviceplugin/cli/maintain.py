"""`gpuplug maintain`."""

import os
import sys

import click
from msgspec.structs import replace

from deviceplugin.agent import borrowed_command
from deviceplugin.cli.naming import indexes_of
from deviceplugin.cli.request_flags import if_busy_option, new_request, reason_option, timeout_option
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import GpuplugError
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.maintain import refuse_holds, run_without_driver, wait_for_return, why_not_runnable
from deviceplugin.holds.requests import attributed, require_maintenance
from deviceplugin.host.logs import log_fatal
from deviceplugin.model.assignments import Action
from deviceplugin.state.paths import Paths


@click.command(context_settings={"allow_interspersed_args": False}, short_help="Let go of the driver while CMD runs.")
@if_busy_option
@reason_option
@timeout_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
@with_settings("files", "kubelet")
def maintain(
    resolver: Resolver, *, if_busy: str, reason: str | None, timeout: float | None, command: tuple[str, ...]
) -> None:
    """Empty every GPU, close NVML and stop MPS, run CMD, and give the GPUs back on the driver that is there then.

    Exits as CMD does, or 1 if CMD succeeds and the GPUs do not come back. --timeout bounds only the wait for the pods.

    \b
    Example:
      sudo gpuplug maintain -- ./upgrade-driver.sh
    """
    settings = resolver().settings
    store = FileStore(Paths(settings))
    gpu_ids = tuple(indexes_of(store.status))
    require_maintenance(store)
    refuse_holds(store.status)
    if problem := why_not_runnable(command[0]):
        message, code = problem
        log_fatal(message)
        sys.exit(code)
    request = new_request(f"maintain-{os.urandom(4).hex()}", if_busy=if_busy, reason=reason)
    request = attributed(store, replace(request, devices=gpu_ids, action=Action.MAINTAIN), None)
    code = run_without_driver(store, request, settings, command, timeout)
    try:
        status = wait_for_return(store, request.id, settings)
    except GpuplugError as error:
        log_fatal(str(error))
        borrowed_command.exit_as(code or 1)
    click.echo(f"the GPUs are given back, on driver {status.driver_version or 'unknown'}", err=True)
    borrowed_command.exit_as(code)
