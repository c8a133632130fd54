"""`claims.json`: what the DRA driver has prepared, or has begun to."""

import contextlib
import errno
import logging
import os
import time
from pathlib import Path

from deviceplugin.host import files
from deviceplugin.model.claims import PreparedClaim, PreparedClaims
from deviceplugin.state import stored

log = logging.getLogger(__name__)

_RESERVE_STEP_BYTES = 1 << 16


class Checkpoint:
    """The driver's own copy of the file, and its only writer. Each change is on disk before it shows in `claims`."""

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


def read_prepared(path: Path, boot_id: str) -> dict[str, PreparedClaim]:
    """The prepared claims. A reboot undoes every preparation, and the kubelet then asks again."""
    found = stored.load(path, PreparedClaims)
    rebooted = found and boot_id and found.boot_id not in ("", boot_id)
    return dict(found.claims) if found and not rebooted else {}


def write_prepared(path: Path, boot_id: str, claims: dict[str, PreparedClaim]) -> None:
    """Stores the claims, and keeps a spare file whose space lets them shrink on a full disk.

    A pod cannot end until its claim is dropped, and ending pods is how the kubelet frees a full disk.
    """
    if not claims:
        files.remove(path)
        return
    data, reserve = stored.encode(PreparedClaims(1, boot_id, claims)), path.with_suffix(".reserve")
    try:
        files.write_if_changed(path, data)
    except OSError as error:
        # The spare is only for undoing a preparation, which adds one byte as it turns a `true` into a `false`.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(data) > _size(path) + 1 or not files.remove(reserve):
            raise
        files.write_if_changed(path, data)
    if _size(reserve) <= len(data):
        with contextlib.suppress(OSError):
            _reserve(reserve, len(data))


def _reserve(path: Path, size: int) -> None:
    with files.replacing(path, b"", 0o600, durable=False) as temporary, temporary.open("r+b") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size + _RESERVE_STEP_BYTES)
        except OSError:  # on a full disk, the file that was just replaced has left this much
            os.posix_fallocate(file.fileno(), 0, size + 1)


def _size(path: Path) -> int:
    return (files.identity(path) or (0, 0, 0))[2]
