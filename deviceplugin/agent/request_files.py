"""The files that commands leave for the agent to clear away: requests to release, and the holds that have expired."""

import contextlib
from pathlib import Path

from deviceplugin.agent.assignments import COMMAND_HEADER, digest_of
from deviceplugin.errors import GpuplugError
from deviceplugin.host import files
from deviceplugin.model.assignments import ReleaseRequest
from deviceplugin.model.ledger import Ledger
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.parsing.text import MAX_LABEL, one_line
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths


def read_release_requests(paths: Paths, ledger: Ledger | None) -> dict[str, str]:
    """Who ends each hold, by id. A request that names no present hold is removed, so it cannot end a later one."""
    if ledger is None or not (listed := files.list_folder(paths.release_requests, "*.json")):
        return {}
    present = {(request.id, request.generation) for request in (*ledger.requests.values(), *ledger.refused.values())}
    users = {}
    for path in listed:
        with contextlib.suppress(stored.DamagedError, OSError):
            request = stored.load(path, ReleaseRequest)
            if request and (request.id, request.generation) in present:
                users[request.id] = one_line(request.user, MAX_LABEL)
            else:
                path.unlink()
    return users


def remove_expired_holds(paths: Paths, ledger: Ledger | None) -> None:
    """Only the unchanged files of `gpuplug hold` go. Whatever stays is listed in the status as ended."""
    for ended in ledger.ended.values() if ledger else ():
        if (path := Path(ended.assignment.source)).parent in paths.hold_folders:
            with contextlib.suppress(GpuplugError, OSError):
                data = read_file(paths.etc().target(path), MAX_BYTES)
                if data.startswith(COMMAND_HEADER) and digest_of(data) == ended.assignment.digest:
                    files.remove(paths.etc().entry(path))
