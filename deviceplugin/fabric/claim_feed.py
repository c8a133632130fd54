"""Follows the cluster's claims with as few whole lists as can be.

Claims cannot be selected by device, so a list costs as much as the cluster is large. A `Watch` starts over after each
failure, which would repeat that list every few seconds for as long as a proxy cuts the watch or a right is missing.
This resumes from the last version instead. Where only a list will do, each further one waits longer.
"""

import math
import time
from collections.abc import Iterator
from http import HTTPStatus

from deviceplugin.fabric.claims import FabricClaim, FabricClaims
from deviceplugin.host.backoff import Backoff
from deviceplugin.kube.client import ApiError, UnreadableError

_CATCH_UP_SECONDS = 1
_LIST_PAUSE_SECONDS = 1, 300  # the first and the longest
_CALM_SECONDS = 900  # After this long without a list, the pauses start short again.


class ClaimFeed:
    """The two functions that a `Watch` calls, both on its own thread."""

    def __init__(self, source: FabricClaims) -> None:
        self._source = source
        self._claims: dict[str, FabricClaim] = {}
        self._version: str | None = None  # None if there is nothing to resume from
        self._pauses = Backoff(*_LIST_PAUSE_SECONDS)
        self._next_list_at = -math.inf
        self._why_list = ""

    def current(self) -> tuple[dict[str, FabricClaim], str]:
        newest = self._source.newest_version()  # An outage fails here, and so does not lengthen the pauses.
        if self._version and _is_before(newest, self._version):
            self._forget("the API server has gone back to an earlier version")  # etcd was restored from a backup.
        if self._version:
            # A watch that ends by itself has replayed what we missed, so no decision rests on claims of long ago.
            for _ in self.changes(self._version, _CATCH_UP_SECONDS):
                continue
        version = self._version or self._list()
        return dict(self._claims), version

    def changes(self, version: str, seconds: int | None = None) -> Iterator[tuple[str, FabricClaim, str]]:
        try:
            for change, claim, new_version in self._source.changes(version, seconds):
                if change == "DELETED":
                    self._claims.pop(claim.uid, None)
                elif change != "BOOKMARK":
                    self._claims[claim.uid] = claim
                self._version = new_version
                yield change, claim, new_version
        except ApiError as error:
            # A change that cannot be read would be met again at each resumption, even after its claim is deleted.
            if error.code == HTTPStatus.GONE or isinstance(error, UnreadableError):
                self._forget(error.problem)
            raise

    def _forget(self, why: str) -> None:
        self._version, self._why_list = None, why

    def _list(self) -> str:
        if time.monotonic() < self._next_list_at:
            raise ApiError(f"waiting to list the claims again: {self._why_list}")
        if time.monotonic() - self._next_list_at > _CALM_SECONDS:
            self._pauses.reset()
        try:
            self._claims, self._version = self._source.all()
        except ApiError as error:
            self._forget(error.problem)
            raise
        finally:
            self._next_list_at = time.monotonic() + self._pauses.next_delay()
        return self._version


def _is_before(version: str, other: str) -> bool:
    return version.isdecimal() and other.isdecimal() and int(version) < int(other)
