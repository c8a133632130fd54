"""The commands' side of the agent's files: finds, writes and removes the file of a hold.

A request is an assignments file, and the answer is in `status.json`. So a command needs no credentials, and it can wait
through a restart of the agent.
"""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from deviceplugin.agent.assignments import COMMAND_HEADER, MAX_DROP_INS, drop_ins
from deviceplugin.agent.status_file import await_status, full_folder
from deviceplugin.errors import GpuplugError
from deviceplugin.host import files
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import atom
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.parsing.times import duration_text, time_text
from deviceplugin.state.paths import Paths

PUBLIC, PRIVATE = 0o644, 0o600


class InterruptedWaitError(GpuplugError):
    """A timeout or a signal has ended a wait."""


class Interrupt(BaseException):
    """A signal, inside `interruptible`. An HTTP client would take a plain exception for a failure of the request."""


def hold_file(paths: Paths, status: Status, allocation_id: str) -> Path:
    """The file that a hold has in either folder, or else the one that a new hold gets. The name is the host's."""
    places = [folder / f"{allocation_id}.yaml" for folder in paths.hold_folders]
    sources, etc = sources_of(status, allocation_id), paths.etc()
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


def end_hold(paths: Paths, status: Status, allocation_id: str) -> bool:
    """Removes the hold's file, and returns whether there was one."""
    path = hold_file(paths, status, allocation_id)
    _check_file_is_its_own(allocation_id, status, path)
    entry = paths.etc().entry(path)
    if not entry.parent.exists() and is_assigned(status, allocation_id):
        # The agent keeps the holds of a folder that a reboot has taken, until that folder is back.
        _check_no_orphans(status, path, entry, but=allocation_id)
        files.make_folder(entry.parent)
    return files.remove(entry)


def write_hold_file(paths: Paths, path: Path, text: bytes, mode: int) -> None:
    if mode == PUBLIC:
        files.write_if_changed(path, text)
        return
    owner = agent_user(paths)
    with files.replacing(path, text, mode) as temporary:
        if owner is not None:
            os.chown(temporary, owner, -1, follow_symlinks=False)


def agent_user(paths: Paths) -> int | None:
    """Who has to own a file that is closed to others, so that an agent that is not root can read it."""
    if os.geteuid() != 0:
        return None
    try:
        return paths.status.stat().st_uid
    except FileNotFoundError:  # The agent has stopped since, and a request is being taken back.
        return paths.agent_lock.stat().st_uid


def require_agent(paths: Paths) -> Status:
    remote = "use --node NAME to reach a node through the API server"
    if sys.platform != "linux":
        raise GpuplugError("no agent is running, since that needs Linux", remote)
    if status := await_status(paths.status):
        return status
    if problem := full_folder(paths.status):
        raise GpuplugError(problem)
    remedy = f"start `gpuplug agent` on this node, or {remote}"
    raise GpuplugError(f"no agent is running (nothing holds {paths.status})", remedy)


def accepted(status: Status) -> list[AssignmentStatus]:
    return [assignment for assignment in status.assignments if assignment.state != "refused"]


def is_assigned(status: Status, allocation_id: str) -> bool:
    return any(assignment.id == allocation_id for assignment in status.assignments)


def sources_of(status: Status, allocation_id: str) -> set[str]:
    """The files and objects that ask for a hold of that id, even if it has ended."""
    asking = {assignment.source for assignment in status.assignments if assignment.id == allocation_id}
    return asking | {ended.source for ended in status.ended if ended.id == allocation_id}


def release_blockers(status: Status, allocation_id: str) -> list[Blocker] | None:
    """What the hold's pending releases wait for. None if it has none."""
    leaving = [release for release in status.releases if release.allocation == allocation_id]
    return [blocker for release in leaving for blocker in release.waiting_for] if leaving else None


def assignments_text(request: Assignment) -> bytes:
    """The assignments file that asks for one hold."""
    entry: dict[str, Any] = {"id": request.id, "binding": request.binding, "devices": request.devices}
    entry |= {"count": request.count, "queue": request.queue, "cordon": request.cordon, "reason": request.reason}
    entry |= {"requestedBy": request.requested_by, "changedBy": request.changed_by, "action": request.action}
    entry |= {"ifBusy": request.if_busy, "reservation": request.reservation, "env": request.env, "force": request.force}
    if request.requested_at is not None:
        entry["requestedAt"] = time_text(request.requested_at, exact=True)
    if request.expires_after:
        entry["expiresAfter"] = duration_text(request.expires_after)
    if request.limits:
        entry["limits"] = msgspec.to_builtins(request.limits) | {"hugepages": dict(request.limits.hugepages)}
    # A JSON value is YAML too, and its quoting keeps every text a text.
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items() if value]
    # YAML takes some characters only as escapes, and does not take JSON's escapes for the astral ones.
    body = "\n    ".join("".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in line) for line in lines)
    return COMMAND_HEADER + f"version: v1\ngeneration: {request.generation}\nassignments:\n  - {body}\n".encode()


def _check_file_is_its_own(allocation_id: str, status: Status, path: Path) -> None:
    """Writing or removing one hold's file must not end another hold."""
    if sharing := [a.id for a in accepted(status) if a.id != allocation_id and a.source == str(path)]:
        raise GpuplugError(f"{path} also has {', '.join(sharing)}, so gpuplug leaves it alone", "edit it yourself")


def _check_no_orphans(status: Status, path: Path, entry: Path, but: str = "") -> None:
    orphans = ", ".join(a.id for a in accepted(status) if a.id != but and Path(a.source).parent == path.parent)
    if orphans and not entry.parent.exists():
        problem = f"{path.parent} is missing, and making it would release {orphans}"
        raise GpuplugError(problem, "restore it, or make it empty")


def check_file_can_be_written(request: Assignment, status: Status, path: Path, entry: Path | None = None) -> None:
    """`entry` is where this process finds `path`, if that differs."""
    entry = entry or path
    _check_file_is_its_own(request.id, status, path)
    _check_no_orphans(status, path, entry)
    if not entry.exists() and len(drop_ins(entry.parent)) >= MAX_DROP_INS:
        raise GpuplugError(f"{path.parent} has {MAX_DROP_INS} files, and the agent reads no more", "release some")


def overlapping(atoms: Sequence[str], others: Sequence[str]) -> bool:
    return any(atom(a).overlaps(atom(b)) for a in atoms for b in others)


def describe_blocker(blocker: Blocker) -> str:
    if blocker.until is None:
        return blocker.message
    return f"{blocker.message}, {max(blocker.until - time.time(), 0):.0f} s of grace left"


def _ignore(_number: int, _frame: object) -> None:
    """With SIG_IGN instead, Python would print a traceback for a signal that has already arrived."""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turns the signals that end a wait into an error, so that the request can be taken back."""

    def interrupt(number: int, _frame: object) -> None:
        for other in numbers:  # A second Ctrl-C must not interrupt the clean-up.
            signal.signal(other, _ignore)
        raise Interrupt(f"interrupted by {signal.Signals(number).name}")

    present = [number for name in ("SIGINT", "SIGTERM", "SIGHUP") if (number := getattr(signal, name, None))]
    # A signal that is ignored stays so, as under nohup or in the clean-up after an earlier interruption.
    numbers = [number for number in present if signal.getsignal(number) not in (signal.SIG_IGN, _ignore)]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except Interrupt as interruption:
        raise InterruptedWaitError(str(interruption)) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
