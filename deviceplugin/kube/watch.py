"""Lists a collection of objects, and keeps a copy of it current.

The copy serves to start a reconcile and for display, but never to prove "free".
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from deviceplugin.host.backoff import Backoff, jittered
from deviceplugin.kube.client import REQUEST_SECONDS, ApiError, Client
from deviceplugin.model.evidence import Unknown

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 10


class _HasUid(Protocol):
    @property
    def uid(self) -> str: ...


T = TypeVar("T", bound=_HasUid)


class Collection(Generic[T]):
    """The objects at one path. Each is decoded as `kind`, and only what `convert` makes of it is kept."""

    def __init__(
        self,
        client: Client,
        path: str,
        kind: type[Any],
        convert: Callable[[Any], T],
        *,
        list_seconds: float = REQUEST_SECONDS,
        **options: Any,
    ) -> None:
        """The options are those that `Client.items` and `Client.changes` share."""
        self._list_seconds = list_seconds
        self._client, self._path, self._options = client, path, options
        self._kind, self._convert = kind, convert

    def all(self) -> tuple[dict[str, T], str]:
        """The objects by UID, and the version from which to watch."""
        found, version = self._client.items(self._path, self._kind, seconds=self._list_seconds, **self._options)
        return {one.uid: one for one in map(self._convert, found)}, version

    def changes(self, version: str) -> Iterator[tuple[str, T, str]]:
        changes = self._client.changes(self._path, self._kind, version=version, **self._options)
        return ((change, self._convert(found), new_version) for change, found, new_version in changes)


class Watch(Generic[T]):
    """Lists and watches on a thread of its own. `objects` is replaced, never changed, so any thread may read it."""

    def __init__(
        self,
        list_all: Callable[[], tuple[dict[str, T], str]],
        changes: Callable[[str], Iterator[tuple[str, T, str]]],
        on_change: Callable[[], None],
    ) -> None:
        self.objects: dict[str, T] | Unknown = Unknown("the API server has not answered yet")
        self.tried = threading.Event()
        self._list_all, self._changes, self._on_change = list_all, changes, on_change
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def _run(self) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, jitter=True)
        while True:
            started = time.monotonic()
            try:
                self._follow()
            except ApiError as error:
                if error.code != 410:  # an expired watch keeps what it knew
                    self._set(Unknown(str(error), error.code))
            if time.monotonic() - started > _LONGEST_RETRY_SECONDS:
                backoff.reset()
            time.sleep(backoff.next_delay())

    def _follow(self) -> None:
        objects, version = self._list_all()
        self._set(objects)
        while True:
            for change, changed, new_version in self._changes(version):
                version = new_version
                current = {} if change == "DELETED" else {changed.uid: changed}
                if change != "BOOKMARK" and objects.get(changed.uid) != current.get(changed.uid):
                    objects = {uid: other for uid, other in objects.items() if uid != changed.uid} | current
                    self._set(objects)
            time.sleep(jittered(_FIRST_RETRY_SECONDS))

    def _set(self, objects: dict[str, T] | Unknown) -> None:
        changed, self.objects = objects != self.objects, objects
        self.tried.set()
        if changed:
            self._on_change()
