"""`gpuplug borrow`."""

import contextlib
import functools
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from deviceplugin.agent import client
from deviceplugin.agent.caller import identity
from deviceplugin.agent.planner.reasons import PROCESSES, WORKLOAD, summary
from deviceplugin.agent.systemd import SYSTEMD, can_join_slices, join_slice
from deviceplugin.cli.naming import find_atoms
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.marks import mark_descendants
from deviceplugin.model.assignments import BIND_VARIABLE
from deviceplugin.model.limits import Limits, slice_name
from deviceplugin.model.status import Blocker, Status
from deviceplugin.state.paths import Paths

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80
_LEAVING_SECONDS = 1.5  # less than the time after which a wait shows its routine steps


@click.command(context_settings={"allow_interspersed_args": False})
@client.request_options
@click.option("--user", help="Run CMD as this user. [default: whoever called sudo]")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
@with_settings("files")
def borrow(
    resolver: Resolver,
    gpus: tuple[str, ...],
    if_busy: str,
    env: tuple[str, ...],
    reservation: str,
    limits: Limits | None,
    timeout: float | None,
    user: str | None,
    command: tuple[str, ...],
) -> None:
    """Hold GPUs, run CMD on them, and give them back. Exits as CMD does.

    \b
    Example:
      sudo gpuplug borrow --gpu 3 -- python train.py
    """
    paths = Paths(resolver().settings)
    status = client.require_agent(paths)
    atoms = find_atoms(gpus, status)
    in_slice = limits is not None and status.slice_manager == SYSTEMD
    if in_slice and "devices.limits" in status.capabilities and not can_join_slices():
        raise GpuplugError("a command can be put into a slice only on the host itself", "run `gpuplug borrow` there")
    request = client.new_request(f"borrow-{os.urandom(4).hex()}", atoms, if_busy, env, reservation, limits=limits)
    become_user, variables = identity(user)
    if shutil.which(command[0], path=(variables | request.env).get("PATH")) is None:  # before any pod is evicted
        click.echo(f"gpuplug: {command[0]} is no program on the PATH; give its path", err=True)
        sys.exit(127)
    wish = client.borrow_file(paths, request)
    try:
        with client.interruptible():
            wish.write(client.file_text(request))
            client.wait_until_bound(paths, wish.path, request, timeout)
        lines = paths.env_file(request.id).read_text(encoding="utf-8").split("\n")
        own = dict(line.split("=", 1) for line in lines if line)
        click.echo(f"borrowed {', '.join(atoms)} as {request.id}", err=True)
        # CMD inherits the lock, so the hold lasts as long as it does even if we are killed.
        steps = [functools.partial(join_slice, slice_name(request.id))] * in_slice
        if bind := own.get(BIND_VARIABLE):  # an agent of an earlier release gives none
            steps.append(functools.partial(mark_descendants, bind))
        code = _run(command, steps + become_user, env=variables | own, pass_fds=[wish.descriptor])
    finally:
        wish.remove()  # what CMD left running has the hold's marks, and the agent waits for it
    _name_what_stays(paths, request.id)
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the command's core file
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _name_what_stays(paths: Paths, allocation_id: str) -> None:
    def waiting_for(status: Status) -> Sequence[Blocker] | None:
        leaving = [b for release in status.releases if release.allocation == allocation_id for b in release.waiting_for]
        staying.extend(blocker for blocker in leaving if blocker.reason in (WORKLOAD, PROCESSES))
        is_known = leaving or any(assignment.id == allocation_id for assignment in status.assignments)
        return [] if is_known and not staying else None

    staying: list[Blocker] = []
    with contextlib.suppress(GpuplugError), client.interruptible():
        client.follow(paths, _LEAVING_SECONDS, waiting_for)
    if staying:
        click.echo(f"gpuplug: the GPU is not given back yet: {summary(staying)}", err=True)
        click.echo(f"It returns when that ends, or with `gpuplug release {allocation_id} --force`.", err=True)


def _run(command: tuple[str, ...], steps: list[Callable[[], None]], **options: Any) -> int:
    """`steps` run in the child, before the command."""
    awaited = (*_FORWARDED, signal.SIGCHLD)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for step in steps:
                step()
        except (GpuplugError, OSError) as error:  # Popen would not pass the reason on
            click.echo(f"gpuplug: {describe(error)}", err=True)
            os._exit(126)

    try:
        child = subprocess.Popen(
            command,
            preexec_fn=prepare,  # noqa: PLW1509 (no threads here)
            **options,
        )
    except OSError as error:
        click.echo(f"gpuplug: cannot run {describe(error)}", err=True)
        return 126
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # The terminal sends Ctrl-C to the command too, and twice would cut its clean-up short.
        has_it = received.si_signo in _FROM_THE_KEYBOARD and received.si_code == _SI_KERNEL
        if received.si_signo in _FORWARDED and not has_it:
            child.send_signal(received.si_signo)
    return child.returncode
