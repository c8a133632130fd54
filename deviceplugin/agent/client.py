"""The commands' side of the agent's files: asks for holds, ends them, and waits for the outcome.

A request is an assignments file, and the answer is in `status.json`. So a command needs no credentials, and it can wait
through a restart of the agent.
"""

import contextlib
import errno
import json
import os
import signal
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from deviceplugin.agent.assignments import MAX_DROP_INS, drop_ins
from deviceplugin.agent.planner.reasons import PODS, PROCESSES, WORKLOAD
from deviceplugin.agent.status_file import await_status, full_folder, read_status
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host import files
from deviceplugin.host.live import LiveFile
from deviceplugin.host.processes import stat_fields
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import atom
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.parsing.text import printable
from deviceplugin.state.paths import Paths

_PUBLIC, _PRIVATE = 0o644, 0o600
_POLL_SECONDS = 0.05
_ROUTINE_SECONDS = 2  # The routine steps of a move take less, and are not worth showing.
_REMAINING_SECONDS = 1.5  # It is less than that, so that the end of a borrow shows no routine step.


class InterruptedWaitError(GpuplugError):
    """A timeout or a signal has ended a wait."""


def hold_file(paths: Paths, status: Status, allocation_id: str) -> Path:
    """The file that a hold has in either folder, or else the one that a new hold gets. The name is the host's."""
    places = [folder / f"{allocation_id}.yaml" for folder in paths.hold_folders]
    sources, etc = {a.source for a in status.assignments if a.id == allocation_id}, paths.etc()
    in_use = [path for path in places if str(path) in sources]
    unread = [path for path in places if os.path.lexists(etc.entry(path))]
    path = (*in_use, *unread, paths.new_holds / places[0].name)[0]
    if path.parent == paths.state_holds:
        _check_no_other_user_made(path.parent)
    return path


def _check_no_other_user_made(folder: Path) -> None:
    """An agent that is not root can write to the state folder, and so could lead root's writes anywhere."""
    with contextlib.suppress(FileNotFoundError):
        if folder.lstat().st_uid not in (0, os.geteuid()):
            raise GpuplugError(f"{folder} belongs to another user", "make it a folder of root's, with mode 0755")


@contextlib.contextmanager
def holding(paths: Paths, source: Path, request: Assignment) -> Iterator[None]:
    """Writes the hold's file for good, but restores the earlier one if the block fails or is interrupted."""
    path, target = paths.etc().entry(source), paths.etc().target(source)
    earlier = read_file(target, MAX_BYTES) if target.exists() else None
    earlier_mode = _PUBLIC if earlier is None or target.stat().st_mode & stat.S_IROTH else _PRIVATE
    text = assignments_text(request)
    mode = _PRIVATE if request.env else _PUBLIC  # The values of variables may be secrets.
    with interruptible():
        try:
            _write_hold_file(paths, path, text, mode)
            yield
        except (GpuplugError, OSError) as error:
            if not files.has_content(path, text, mode):  # It was never written, or another command has replaced it.
                if isinstance(error, OSError) and error.errno == errno.EROFS and source.parent != paths.state_holds:
                    raise GpuplugError(f"{source.parent} is read-only", "use --hold-store state") from error
                raise
            if earlier is None:
                files.remove(path)
            else:
                _write_hold_file(paths, path, earlier, earlier_mode)
            raise GpuplugError(f"{describe(error)}\nThe request is taken back.") from error


@contextlib.contextmanager
def borrowing(paths: Paths, request: Assignment, timeout: float | None) -> Iterator[LiveFile]:
    """Waits for a hold that lasts as long as the block. Its file is closed to others, who could prolong the lock."""
    file = LiveFile(paths.borrows / f"{request.id}.yaml", _PRIVATE, _agent_user(paths))
    try:
        with interruptible():
            file.write(assignments_text(request))
            wait_until_bound(paths, file.path, request, timeout)
        yield file
    finally:
        file.remove()  # The agent still waits for any process that has the hold's marks.


def end_hold(paths: Paths, status: Status, allocation_id: str) -> None:
    path = hold_file(paths, status, allocation_id)
    if other := next((a for a in status.assignments if a.id == allocation_id and a.source != str(path)), None):
        is_borrow = other.source == str(paths.borrows / path.name)
        advice = "it ends with its command" if is_borrow else "gpuplug never edits that file; remove it there"
        raise GpuplugError(f"{allocation_id} comes from {other.source}: {advice}")
    _check_file_is_its_own(allocation_id, status, path)
    known = {a.id for a in status.assignments} | {r.allocation for r in status.releases}
    entry = paths.etc().entry(path)
    if not entry.parent.exists() and is_assigned(status, allocation_id):
        # The agent keeps the holds of a folder that a reboot has taken, until that folder is back.
        _check_no_orphans(status, path, entry, but=allocation_id)
        files.make_folder(entry.parent)
    if not files.remove(entry) and allocation_id not in known and not status.stale:
        raise GpuplugError(f"there is no hold {allocation_id}", "`gpuplug status` lists them")


def _write_hold_file(paths: Paths, path: Path, text: bytes, mode: int) -> None:
    if mode == _PUBLIC:
        files.write_if_changed(path, text)
        return
    owner = _agent_user(paths)
    with files.replacing(path, text, mode) as temporary:
        if owner is not None:
            os.chown(temporary, owner, -1, follow_symlinks=False)


def _agent_user(paths: Paths) -> int | None:
    """Who has to own a file that is closed to others, so that an agent that is not root can read it."""
    if os.geteuid() != 0:
        return None
    try:
        return paths.status.stat().st_uid
    except FileNotFoundError:  # The agent has stopped since, and a request is being taken back.
        return paths.agent_lock.stat().st_uid


def require_agent(paths: Paths) -> Status:
    if status := await_status(paths.status):
        return status
    if problem := full_folder(paths.status):
        raise GpuplugError(problem)
    raise GpuplugError(f"no agent is running (nothing holds {paths.status})", "start `gpuplug agent` on this node")


def accepted(status: Status) -> list[AssignmentStatus]:
    return [assignment for assignment in status.assignments if assignment.state != "refused"]


def is_assigned(status: Status, allocation_id: str) -> bool:
    return any(assignment.id == allocation_id for assignment in status.assignments)


def assignments_text(request: Assignment) -> bytes:
    """The assignments file that asks for one hold."""
    entry: dict[str, Any] = {"id": request.id, "binding": request.binding, "devices": request.devices}
    entry |= {"ifBusy": request.if_busy, "reservation": request.reservation, "env": request.env, "force": request.force}
    if request.limits:
        entry["limits"] = msgspec.to_builtins(request.limits) | {"hugepages": dict(request.limits.hugepages)}
    # A JSON value is YAML too, and its quoting keeps every text a text.
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items() if value]
    # YAML takes some characters only as escapes, and does not take JSON's escapes for the astral ones.
    body = "\n    ".join("".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in line) for line in lines)
    return f"version: v1\ngeneration: {request.generation}\nassignments:\n  - {body}\n".encode()


def _check_file_is_its_own(allocation_id: str, status: Status, path: Path) -> None:
    """Writing or removing one hold's file must not end another hold."""
    if sharing := [a.id for a in accepted(status) if a.id != allocation_id and a.source == str(path)]:
        raise GpuplugError(f"{path} also has {', '.join(sharing)}, so gpuplug leaves it alone", "edit it yourself")


def _check_no_orphans(status: Status, path: Path, entry: Path, but: str = "") -> None:
    orphans = ", ".join(a.id for a in accepted(status) if a.id != but and Path(a.source).parent == path.parent)
    if orphans and not entry.parent.exists():
        problem = f"{path.parent} is missing, and making it would release {orphans}"
        raise GpuplugError(problem, "restore it, or make it empty")


def check_id_is_free(request: Assignment, status: Status, path: Path, entry: Path | None = None) -> None:
    """`entry` is where this process finds `path`, if that differs."""
    entry = entry or path
    _check_file_is_its_own(request.id, status, path)
    _check_no_orphans(status, path, entry)
    if not entry.exists() and len(drop_ins(entry.parent)) >= MAX_DROP_INS:
        raise GpuplugError(f"{path.parent} has {MAX_DROP_INS} files, and the agent reads no more", "release some")
    for other in (a for a in status.assignments if a.id == request.id):
        if other.source != str(path):
            raise GpuplugError(f"the id {request.id} is already used in {other.source}", "choose another")
        if other.state != "refused" and set(other.atoms) != set(request.devices):
            raise GpuplugError(f"{request.id} already holds {', '.join(other.atoms)}", "release it first")


def overlapping(atoms: Sequence[str], others: Sequence[str]) -> bool:
    return any(atom(a).overlaps(atom(b)) for a in atoms for b in others)


def describe_blocker(blocker: Blocker) -> str:
    if blocker.until is None:
        return blocker.message
    return f"{blocker.message}, {max(blocker.until - time.time(), 0):.0f} s of grace left"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turns the signals that end a wait into an error, so that the request can be taken back."""

    def interrupt(number: int, _frame: object) -> None:
        for other in numbers:  # A second Ctrl-C must not interrupt the clean-up.
            signal.signal(other, signal.SIG_IGN)
        raise InterruptedWaitError(f"interrupted by {signal.Signals(number).name}")

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def follow(paths: Paths, timeout: float | None, waiting_for: Callable[[Status], Sequence[Blocker] | None]) -> None:
    """Polls the status until `waiting_for` returns None, and shows each blocker that it returns once."""
    end = None if timeout is None else time.monotonic() + timeout
    shown: set[str] = set()
    since: dict[str, float] = {}
    while True:
        status = read_status(paths.status)
        blockers = [_no_agent(paths)] if status is None else waiting_for(status)
        if blockers is None:
            return
        now = time.monotonic()
        since = {blocker.message: since.get(blocker.message, now) for blocker in blockers}
        for blocker in blockers:
            worth_showing = blocker.reason in (PODS, WORKLOAD) or now - since[blocker.message] >= _ROUTINE_SECONDS
            if worth_showing and blocker.message not in shown:
                shown.add(blocker.message)
                click.echo(f"waiting: {printable(describe_blocker(blocker))}", err=True)
        if end is not None and now > end:
            why = "; ".join(map(describe_blocker, blockers)) or "the agent has not answered"
            raise InterruptedWaitError(f"timed out after {timeout:g} s: {why}")
        time.sleep(_POLL_SECONDS)


def _no_agent(paths: Paths) -> Blocker:
    return Blocker("NoAgent", full_folder(paths.status) or "the agent has stopped; waiting for it to come back")


def wait_until_bound(paths: Paths, path: Path, request: Assignment, timeout: float | None) -> None:
    callers, entry = _callers(), paths.etc().entry(path)

    def waiting_for(status: Status) -> Sequence[Blocker] | None:
        if not entry.exists():
            raise GpuplugError(f"{request.id} was released while it waited")
        found = next((a for a in status.assignments if (a.id, a.generation) == (request.id, request.generation)), None)
        if found is None:
            return _problems(status)
        if found.state == "refused":
            raise GpuplugError(f"{request.id} is refused ({found.reason}): {found.message}")
        if found.state == "bound" and not found.waiting_for:  # With a blocker, its files are still the old ones.
            return None
        if own := next((blocker for blocker in found.waiting_for if callers & set(blocker.pids)), None):
            raise GpuplugError(
                f"{request.id} would wait for this command itself: {own.message}. Start it from a shell that "
                "is not that hold's, or use `gpuplug release --force` with that hold's id"
            )
        return found.waiting_for or _problems(status)

    follow(paths, timeout, waiting_for)


def wait_until_released(paths: Paths, hold_id: str, timeout: float | None, *, force: bool, earlier_only: bool) -> bool:
    """Returns whether the workload has left. It cannot have if this command is part of it.

    `earlier_only` ignores a present hold of that name.
    """
    callers = _callers()
    has_variable = os.environ.get("GPUPLUG_ALLOCATION_ID") == hold_id  # In a container, our PIDs are not the agent's.
    has_left = True

    def waiting_for(status: Status) -> Sequence[Blocker] | None:
        nonlocal has_left
        is_bound = not earlier_only and is_assigned(status, hold_id)
        if status.stale or is_bound or (force and hold_id in status.late_holds):
            return _problems(status)
        leaving = [release for release in status.releases if release.allocation == hold_id]
        blockers = [blocker for release in leaving for blocker in release.waiting_for]
        if not force and any(b.reason == WORKLOAD and (has_variable or callers & set(b.pids)) for b in blockers):
            has_left = False
            return None
        return blockers if leaving else None

    request = LiveFile(paths.forced / f"{hold_id}.force")
    try:
        with interruptible():
            if force:
                request.write(b"")
            follow(paths, timeout, waiting_for)
    except InterruptedWaitError as error:
        raise GpuplugError(f"{error}\nThe release goes on", "`gpuplug status` shows it.") from error
    finally:
        request.remove()
    return has_left


def remaining_workload(paths: Paths, hold_id: str) -> list[Blocker]:
    """The processes that keep the GPUs of a borrow that has just ended. It waits only briefly for the agent."""
    remaining: list[Blocker] = []

    def waiting_for(status: Status) -> Sequence[Blocker] | None:
        blockers = [b for release in status.releases if release.allocation == hold_id for b in release.waiting_for]
        remaining.extend(blocker for blocker in blockers if blocker.reason in (WORKLOAD, PROCESSES))
        return [] if (blockers or is_assigned(status, hold_id)) and not remaining else None

    with contextlib.suppress(GpuplugError), interruptible():
        follow(paths, _REMAINING_SECONDS, waiting_for)
    return remaining


def _problems(status: Status) -> list[Blocker]:
    return [Blocker("Problem", problem) for problem in status.problems]


def _callers() -> set[int]:
    """This process, its parent, and so on, for as far as they can be read."""
    pids = [os.getpid()]
    with contextlib.suppress(OSError):
        while parent := int(stat_fields(f"/proc/{pids[-1]}")[1]):
            pids.append(parent)
    return set(pids)
