"""Follows some objects. Good for waking a pass and for display; "free" is decided on a fresh list."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from deviceplugin.host.backoff import jittered
from deviceplugin.kube.client import ApiError
from deviceplugin.model.evidence import Unknown

_FIRST_RETRY_SECONDS = 0.5
_LAST_RETRY_SECONDS = 10


class _HasUid(Protocol):
    @property
    def uid(self) -> str: ...


T = TypeVar("T", bound=_HasUid)


class Watch(Generic[T]):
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
        delay: float = _FIRST_RETRY_SECONDS
        while True:
            started = time.monotonic()
            try:
                self._follow()
            except ApiError as error:
                if error.code != 410:
                    self._set(Unknown(str(error)))
            if time.monotonic() - started > _LAST_RETRY_SECONDS:
                delay = _FIRST_RETRY_SECONDS
            time.sleep(jittered(delay))
            delay = min(delay * 2, _LAST_RETRY_SECONDS)

    def _follow(self) -> None:
        objects, version = self._list_all()
        self._set(objects)
        while True:
            for change, changed, seen in self._changes(version):
                version = seen
                if change != "BOOKMARK" and objects.get(changed.uid) != (None if change == "DELETED" else changed):
                    objects = {uid: other for uid, other in objects.items() if uid != changed.uid}
                    self._set(objects := objects if change == "DELETED" else objects | {changed.uid: changed})
            time.sleep(jittered(_FIRST_RETRY_SECONDS))

    def _set(self, objects: dict[str, T] | Unknown) -> None:
        changed, self.objects = objects != self.objects, objects
        self.tried.set()
        if changed:
            self._on_change()
