"""`gpuplug borrow`."""

import functools
import os
import sys
from typing import Any

import click
from msgspec.structs import replace

from deviceplugin.agent import borrowed_command
from deviceplugin.agent.planner.reasons import summary
from deviceplugin.agent.systemd import SYSTEMD, can_join_slices, join_slice
from deviceplugin.cli.naming import find_atoms
from deviceplugin.cli.request_flags import check_choice, new_request, request_options
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.requests import attributed
from deviceplugin.host.marks import mark_descendants
from deviceplugin.model.assignments import BIND_VARIABLE
from deviceplugin.model.limits import slice_name
from deviceplugin.state.paths import Paths


@click.command(context_settings={"allow_interspersed_args": False})
@request_options
@click.option("--user", help="Run CMD as this user. [default: whoever called sudo]")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
@with_settings("files")
def borrow(
    resolver: Resolver,
    gpus: tuple[str, ...],
    timeout: float | None,
    user: str | None,
    command: tuple[str, ...],
    **flags: Any,
) -> None:
    """Hold GPUs, run CMD on them, and give them back. Exits as CMD does.

    \b
    Example:
      sudo gpuplug borrow --gpu 3 -- python train.py
    """
    request = new_request(f"borrow-{os.urandom(4).hex()}", **flags)
    check_choice(gpus, request)
    if not (gpus or request.count):
        raise BadInputError("no GPU is named", "use --gpu or --count")
    paths = Paths(resolver().settings)
    store = FileStore(paths)
    status = store.status
    request = attributed(store, replace(request, devices=find_atoms(gpus, status)), None)
    in_slice = request.limits is not None and status.slice_manager == SYSTEMD
    if in_slice and "devices.limits" in status.capabilities and not can_join_slices():
        raise GpuplugError("a command can be put into a slice only on the host itself", "run `gpuplug borrow` there")
    become_user, variables = borrowed_command.identity(user)
    search_path = (variables | request.env).get("PATH")
    if missing := borrowed_command.why_no_program(command[0], search_path):  # before any pod is evicted
        click.echo(f"gpuplug: {missing[0]}", err=True)
        sys.exit(missing[1])
    with store.borrowing(request, timeout) as (file, bound):
        lines = paths.env_file(request.id).read_text(encoding="utf-8").split("\n")
        own = dict(line.split("=", 1) for line in lines if line)
        click.echo(f"borrowed {', '.join(bound.atoms)} as {request.id}", err=True)
        steps = [functools.partial(join_slice, slice_name(request.id))] if in_slice else []
        if bind := own.get(BIND_VARIABLE):  # An agent of an earlier release gives none.
            steps.append(functools.partial(mark_descendants, bind))
        # CMD inherits the lock, so the hold lasts as long as it does even if we are killed.
        code = borrowed_command.run(command, [*steps, *become_user], env=variables | own, pass_fds=[file.descriptor])
    if remaining := store.remaining_workload(request.id):
        click.echo(f"gpuplug: the GPU is not given back yet: {summary(remaining)}", err=True)
        click.echo(f"It returns when that ends, or with `gpuplug release {request.id} --force`.", err=True)
    borrowed_command.exit_as(code)
