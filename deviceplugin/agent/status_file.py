"""Writes and reads the agent's `status.json`, which has to be true even when the run folder is full."""

import contextlib
import os
import time
from pathlib import Path

from deviceplugin.errors import describe
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.model.status import Problem, Status
from deviceplugin.state import stored

_TAKE_OVER_SECONDS = 60  # a real driver can take many seconds for the first scan
_POLL_SECONDS = 0.05


class StatusFile:
    """The live file by which the commands know that an agent runs, and what it knows."""

    def __init__(self, path: Path) -> None:
        self._file = LiveFile(path)

    def write(self, status: Status) -> str | None:
        """Returns why it could not. The old status never stays, because it could show a hold that is gone."""
        try:
            self._file.write(stored.encode(status))
        except OSError as error:
            problem = _no_room(self._file.path, describe(error))
            self._write_problem(problem)
            return problem
        return None

    def _write_problem(self, problem: str) -> None:
        brief = stored.encode(_stale(problem))
        if self._try_write(brief):
            return
        # An empty file needs no room, and still shows that the agent runs. Replacing or removing the old file frees
        # its room, which may be enough for the problem.
        if not self._try_write(b""):
            self.remove()
        if not self._try_write(brief):
            self._try_write(b"")

    def _try_write(self, data: bytes) -> bool:
        try:
            self._file.write(data)
        except OSError:
            return False
        return True

    def remove(self) -> None:
        with contextlib.suppress(OSError):  # The file stops counting anyway when this process ends.
            self._file.remove()


def read_status(path: Path) -> Status | None:
    """None if no agent runs."""
    data = read_live(path)
    if data is None:
        return None
    if not data:
        return _stale(_no_room(path, f"{path}: no space is left"))
    return stored.decode(data, Status, path)


def announcement(path: Path) -> Path:
    """The live file of an agent with `--stand-by`, which it has from its start, long before its first status."""
    return path.with_name("stand-by")


def await_status(path: Path) -> Status | None:
    """Like `read_status`, but waits for an agent that is taking over from another."""
    end = time.monotonic() + _TAKE_OVER_SECONDS
    while (status := read_status(path)) is None and read_live(announcement(path)) is not None:
        if time.monotonic() > end:
            break
        time.sleep(_POLL_SECONDS)
    return status


def full_folder(path: Path) -> str | None:
    """Why a status may be missing although an agent runs."""
    try:
        room = os.statvfs(path.parent)
    except OSError:
        return None
    # A file system without a limit gives its total as 0.
    if (room.f_blocks and not room.f_bavail) or (room.f_files and not room.f_favail):
        return f"{path.parent} is full, so no agent can write its status; make room there"
    return None


def _stale(problem: str) -> Status:
    return Status(version=1, stale=True).with_problems([Problem(problem)])


def _no_room(path: Path, cause: str) -> str:
    return f"the agent runs, but cannot write {cause}; make room in {path.parent}"
