"""The driver's checkpoint of prepared claims, `claims.json`."""

import logging
import time
from pathlib import Path

from deviceplugin.model.claims import PreparedClaim
from deviceplugin.state import stored
from deviceplugin.state.claims import read_prepared, write_prepared

log = logging.getLogger(__name__)


class Checkpoint:
    """Each change is on disk before it shows in `claims`."""

    def __init__(self, path: Path, boot_id: str) -> None:
        self.claims: dict[str, PreparedClaim] = {}  # replaced, never changed, so any thread may read it
        self.error: str | None = None  # a damaged file stays in place, so that the agent too takes no GPU for free
        self._path, self._boot_id = path, boot_id
        try:
            self._store(read_prepared(path, boot_id))
        except stored.NewerFormatError:
            raise
        except stored.DamagedError as error:
            self.error = f"{error}; nothing is offered until this node's pods that have claims have ended"

    def set_aside(self) -> None:
        kept = stored.set_aside(self._path, time.time()) if self._path.exists() else "no file"
        log.warning("no claim is prepared any more; kept %s. What those claims changed on their GPUs stays", kept)
        self.error = None

    def save(self, record: PreparedClaim) -> None:
        if self.claims.get(record.uid) != record:
            self._store(self.claims | {record.uid: record})

    def drop(self, uid: str) -> None:
        self._store({other: kept for other, kept in self.claims.items() if other != uid})

    def _store(self, claims: dict[str, PreparedClaim]) -> None:
        write_prepared(self._path, self._boot_id, claims)
        self.claims = claims
