"""Lists a collection of objects, and keeps a copy of it current.

The copy serves to start a reconcile and for display, but never to prove "free".
"""

import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, Generic, Protocol, TypeVar

from deviceplugin.host.backoff import Backoff, jittered
from deviceplugin.kube.client import REQUEST_SECONDS, ApiError, Client
from deviceplugin.model.evidence import Unknown

_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 10
_LONGEST_RARE_RETRY_SECONDS = 300
# What the API server answers where the manifest is older than the image, and so lacks a right or a CRD.
NOT_INSTALLED = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


def usual_retries() -> Backoff:
    return Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, jitter=True)


def rare_retries() -> Backoff:
    """The first ones still come soon, because an API server that has just started refuses for a moment too."""
    return Backoff(_FIRST_RETRY_SECONDS * 2, _LONGEST_RARE_RETRY_SECONDS, jitter=True)


class _HasUid(Protocol):
    @property
    def uid(self) -> str: ...


class _HasNode(_HasUid, Protocol):
    @property
    def node_name(self) -> object: ...


T = TypeVar("T", bound=_HasUid)
OnNode = TypeVar("OnNode", bound=_HasNode)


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


class NodeCollection(Generic[OnNode]):
    """The custom objects whose `spec.nodeName` is one node.

    Before Kubernetes 1.31 the API server cannot select them, so they are all read and then filtered.
    """

    def __init__(self, client: Client, path: str, kind: type[OnNode], node: str) -> None:
        self._node = node
        selector = {"fieldSelector": f"spec.nodeName={node}"}
        self._selected: Collection[OnNode] = Collection(client, path, kind, lambda one: one, selector=selector)
        self._unselected: Collection[OnNode] = Collection(client, path, kind, lambda one: one, selector=None)
        self._listed = self._selected

    def all(self) -> tuple[dict[str, OnNode], str]:
        try:
            self._listed = self._selected
            found, version = self._listed.all()
        except ApiError as error:
            if error.code != HTTPStatus.BAD_REQUEST:
                raise
            self._listed = self._unselected
            found, version = self._listed.all()
        return {uid: one for uid, one in found.items() if one.node_name == self._node}, version

    def changes(self, version: str) -> Iterator[tuple[str, OnNode, str]]:
        """Another node's object counts as deleted, as it does in a watch with a selector."""
        for change, one, new_version in self._listed.changes(version):
            yield change if one.node_name == self._node else "DELETED", one, new_version


class Watch(Generic[T]):
    """Lists and watches on a thread of its own. `objects` is replaced, never changed, so any thread may read it."""

    def __init__(
        self,
        list_all: Callable[[], tuple[dict[str, T], str]],
        changes: Callable[[str], Iterator[tuple[str, T, str]]],
        on_change: Callable[[], None],
        *,
        optional: Callable[[], bool] = lambda: False,
    ) -> None:
        """While the watch is `optional`, a missing right or CRD is tried again only rarely."""
        self._optional = optional
        self.objects: dict[str, T] | Unknown = Unknown("the API server has not answered yet")
        self.tried = threading.Event()
        self._list_all, self._changes, self._on_change = list_all, changes, on_change
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def _run(self) -> None:
        usual, rare = usual_retries(), rare_retries()
        while True:
            started, refused = time.monotonic(), False
            try:
                self._follow()
            except ApiError as error:
                refused = error.code in NOT_INSTALLED
                if error.code != 410:  # an expired watch keeps what it knew
                    self._set(Unknown(str(error), error.code))
            if time.monotonic() - started > _LONGEST_RETRY_SECONDS:
                usual.reset()
                rare.reset()
            time.sleep((rare if refused and self._optional() else usual).next_delay())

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
