"""`gpuplug release`."""

import os
from collections.abc import Sequence

import click

from deviceplugin.agent import client
from deviceplugin.agent.caller import ancestry
from deviceplugin.agent.planner.reasons import WORKLOAD
from deviceplugin.cli.wiring import Resolver, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.host import files
from deviceplugin.host.live import LiveFile
from deviceplugin.model.assignments import id_problem
from deviceplugin.model.status import Blocker, Status
from deviceplugin.state.paths import Paths


@click.command()
@click.argument("allocation_id", metavar="ID")
@client.timeout_option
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
        _end(paths, status, allocation_id)

    if no_wait:
        click.echo(f"{allocation_id} is being released; `gpuplug status` shows its progress")
        return
    request = LiveFile(paths.forced / f"{allocation_id}.force")
    try:
        with client.interruptible():
            if force:
                request.write(b"")
            has_left = _wait(paths, allocation_id, timeout, force=force, earlier_only=earlier_only)
    except client.InterruptedWaitError as error:
        raise GpuplugError(f"{error}\nThe release goes on", "`gpuplug status` shows it.") from error
    finally:
        request.remove()
    if earlier_only and any(assignment.id == allocation_id for assignment in status.assignments):
        click.echo(f"the earlier {allocation_id} is released; the present hold of that name stays")
        return
    rest = "" if has_left else "; this command is part of its workload, so its GPUs move on once that has ended"
    click.echo(f"{allocation_id} is released{rest}")


def _end(paths: Paths, status: Status, allocation_id: str) -> None:
    path = paths.holds / f"{allocation_id}.yaml"
    for other in (a for a in status.assignments if a.id == allocation_id and a.source != str(path)):
        is_borrow = other.source == str(paths.borrows / path.name)
        advice = "it ends with its command" if is_borrow else "gpuplug never edits that file; remove it there"
        raise GpuplugError(f"{allocation_id} comes from {other.source}: {advice}")
    client.check_file_is_its_own(allocation_id, status, path)
    known = {a.id for a in status.assignments} | {r.allocation for r in status.releases}
    if not files.remove(path) and allocation_id not in known and not status.stale:
        raise GpuplugError(f"there is no hold {allocation_id}", "`gpuplug status` lists them")


def _wait(paths: Paths, allocation_id: str, timeout: float | None, *, force: bool, earlier_only: bool) -> bool:
    """Whether the workload has left. A job's own last line cannot wait for that."""
    callers = set(ancestry(os.getpid()))
    has_variable = os.environ.get("GPUPLUG_ALLOCATION_ID") == allocation_id  # PIDs differ in a container
    has_left = True

    def waiting_for(status: Status) -> Sequence[Blocker] | None:
        nonlocal has_left
        is_bound = not earlier_only and any(assignment.id == allocation_id for assignment in status.assignments)
        if status.stale or is_bound or (force and allocation_id in status.late_holds):
            return [Blocker("Problem", problem) for problem in status.problems]
        leaving = [release for release in status.releases if release.allocation == allocation_id]
        blockers = [blocker for release in leaving for blocker in release.waiting_for]
        if not force and any(b.reason == WORKLOAD and (has_variable or callers & set(b.pids)) for b in blockers):
            has_left = False
            return None
        return blockers if leaving else None

    client.follow(paths, timeout, waiting_for)
    return has_left
