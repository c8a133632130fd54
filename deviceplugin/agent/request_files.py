"""The files that commands leave for the agent to clear away: dead borrows, requests to release, and expired holds."""

import contextlib
from pathlib import Path

from deviceplugin.agent.assignments import COMMAND_HEADER, digest_of, drop_ins
from deviceplugin.errors import GpuplugError
from deviceplugin.host import files
from deviceplugin.host.live import read_live
from deviceplugin.model.assignments import ReleaseRequest
from deviceplugin.model.ledger import Ledger
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.parsing.text import MAX_LABEL, one_line
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths


def read_release_requests(paths: Paths, ledger: Ledger | None) -> dict[str, str]:
    """Who ends each hold, by id."""
    requests = _release_requests(paths, ledger).values()
    return {request.id: one_line(request.user, MAX_LABEL) for request in requests if request}


def clear_away(paths: Paths, ledger: Ledger | None) -> None:
    """Removes the files that ask for nothing any more."""
    for path in drop_ins(paths.borrows):
        if read_live(path) is None:
            with contextlib.suppress(PermissionError):  # The file of a dead borrow is ignored anyway.
                path.unlink(missing_ok=True)
    for path, request in _release_requests(paths, ledger).items():
        if request is None:  # It must not end a later hold.
            with contextlib.suppress(OSError):
                path.unlink()
    _remove_expired_holds(paths, ledger)


def _release_requests(paths: Paths, ledger: Ledger | None) -> dict[Path, ReleaseRequest | None]:
    """None stands for a request that names no present hold."""
    if ledger is None or not (listed := files.list_folder(paths.release_requests, "*.json")):
        return {}
    present = {(request.id, request.generation) for request in (*ledger.requests.values(), *ledger.refused.values())}
    found = {}
    for path in listed:
        with contextlib.suppress(stored.DamagedError, OSError):
            request = stored.load(path, ReleaseRequest)
            found[path] = request if request and (request.id, request.generation) in present else None
    return found


def _remove_expired_holds(paths: Paths, ledger: Ledger | None) -> None:
    """Only the unchanged files of `gpuplug hold` go. Whatever stays is listed in the status as ended."""
    for ended in ledger.ended.values() if ledger else ():
        if (path := Path(ended.assignment.source)).parent in paths.hold_folders:
            with contextlib.suppress(GpuplugError, OSError):
                data = read_file(paths.etc().target(path), MAX_BYTES)
                if data.startswith(COMMAND_HEADER) and digest_of(data) == ended.assignment.digest:
                    files.remove(paths.etc().entry(path))
