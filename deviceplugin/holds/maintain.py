"""Runs a command while gpuplug has let go of the driver, as a driver upgrade needs."""

import os
import shutil
import signal
from collections.abc import Sequence

import click

from deviceplugin.agent import borrowed_command, client
from deviceplugin.agent.status_file import read_status
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.requests import holds_before_maintenance, way_to_end
from deviceplugin.holds.waiting import Deadline, follow
from deviceplugin.maintenance.blockers import foreign_users, named
from deviceplugin.maintenance.reset import CLOSE_SECONDS, TURN_SECONDS
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.inventory import CONTROL_NODES
from deviceplugin.model.status import Blocker, Status
from deviceplugin.parsing.text import printable
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

_FIRST_LINE_BYTES = 256  # The kernel reads no more of a script.
_RETURN_SECONDS = 90  # NVML may take a minute to start on a new driver.


def refuse_holds(status: Status) -> None:
    """A hold's workload cannot be evicted, and would lose its driver."""
    if holds := holds_before_maintenance(status):
        problem = f"every GPU has to be free of holds, and {', '.join(f'{one.id} is {one.state}' for one in holds)}"
        raise GpuplugError(printable(problem), way_to_end(holds[0]))


def why_not_runnable(program: str) -> tuple[str, int] | None:
    """With a shell's exit code. This is asked beforehand, since every pod is evicted for the command."""
    if (path := shutil.which(program)) is None:
        return borrowed_command.why_no_program(program)
    with open(path, "rb") as file:
        first_line = file.readline(_FIRST_LINE_BYTES)
    if first_line.startswith(b"\x7fELF"):
        return None
    if not first_line.startswith(b"#!"):
        return f"{program} does not start with a line such as #!/bin/sh; add one", 126
    if first_line.endswith(b"\r\n"):
        return f"{program} has Windows line ends; convert it", 126
    interpreter = os.fsdecode(next(iter(first_line[2:].split()), b""))
    return None if os.access(interpreter, os.X_OK) else (f"{program} needs {interpreter!r}, which is missing", 126)


def run_without_driver(
    store: FileStore, request: Assignment, settings: Settings, command: tuple[str, ...], timeout: float | None
) -> int:
    """Returns the command's exit code. The hold is bound only once its GPUs' MPS daemons have stopped."""
    signals = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with store.borrowing(request, timeout) as (file, _):
        click.echo("waiting: for every gpuplug process to close NVML", err=True)
        with NvmlGate(settings.run_dir).closed_everywhere(CLOSE_SECONDS, TURN_SECONDS) as gate_lock:
            if users := foreign_users(settings.proc_root, CONTROL_NODES):
                click.echo(f"the driver is still open in {named(users.items())}, which gpuplug leaves alone", err=True)
            # The command inherits both locks, so they last as long as it does even if we are killed.
            code = borrowed_command.run(command, [], pass_fds=[file.descriptor, gate_lock])
    signal.pthread_sigmask(signal.SIG_SETMASK, signals)
    return code


def wait_for_return(store: FileStore, hold_id: str, settings: Settings) -> Status:
    """Returns the status once every GPU that answered before does so again, and has left the hold."""
    expected = {gpu.id for gpu in store.status.gpus if not gpu.missing}
    found: list[Status] = []

    def waiting_for() -> Sequence[Blocker] | None:
        if (blockers := store.leaving(hold_id)) is not None:
            return blockers
        if (status := read_status(Paths(settings).status)) is None:
            return []
        if absent := [gpu.index for gpu in status.gpus if gpu.missing and gpu.id in expected]:
            return [Blocker("NoDriver", f"the driver does not answer for GPU {', '.join(absent)}")]
        found.append(status)
        return None

    try:
        with client.interruptible():
            follow(waiting_for, Deadline(_RETURN_SECONDS), store.poll_seconds)
    except client.InterruptedWaitError as error:
        remedy = "they return by themselves once the driver works, which may take a reboot"
        raise GpuplugError(f"the GPUs are not back: {error}", remedy) from error
    return found[0]
