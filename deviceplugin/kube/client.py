"""HTTP to the API server: requests, paged lists and watches. Every failure is an ApiError."""

import contextlib
import datetime
import random
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import httpx2
import msgspec

from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.kube.connection import Connection
from deviceplugin.model.assignments import Record

T = TypeVar("T")

_SECONDS = 5
_WATCH_SECONDS = 300, 600  # a range, so that the nodes' watches do not end together
_SHORT_PAUSE_SECONDS = 2  # a request sits such a Retry-After out
_LONGEST_PAUSE_SECONDS = 60
_PAGE = "500"
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


class ApiError(GpuplugError):
    def __init__(self, problem: str, remedy: str = "", *, code: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.code = code


class _Position(Record, frozen=True, rename={"resource_version": "resourceVersion", "more": "continue"}):
    resource_version: str = ""
    more: str = ""


class _Positioned(Record, frozen=True):
    metadata: _Position = _Position()


class _Page(Record, Generic[T], frozen=True):
    metadata: _Position
    items: list[T] | None


class _Change(Record, frozen=True):
    type: str
    object: msgspec.Raw


def timestamp(seconds: float | None = None, *, exact: bool = False) -> str:
    utc = datetime.timezone.utc
    when = datetime.datetime.now(utc) if seconds is None else datetime.datetime.fromtimestamp(seconds, utc)
    return when.strftime("%Y-%m-%dT%H:%M:%S.%fZ" if exact else "%Y-%m-%dT%H:%M:%SZ")


class Client:
    def __init__(self, kubeconfig: str, advice: str = "set KUBECONFIG") -> None:
        try:
            self._connection = Connection(kubeconfig)
        except Exception as error:  # the parsers of YAML, certificates and URLs each have their own
            raise BadInputError(f"no way to the API server ({describe(error)})", advice) from error
        self.namespace = self._connection.target.namespace
        # By method and path, since a disruption budget also answers 429, about one pod alone.
        self._pauses: dict[tuple[str, str], tuple[float, str, int]] = {}

    def request(self, method: str, path: str, reply: type[T], **options: Any) -> T:
        with _translated():
            response = self._http(method, path).request(method, path, timeout=_SECONDS, **options)
            if response.status_code == HTTPStatus.TOO_MANY_REQUESTS and 0 < _pause(response) <= _SHORT_PAUSE_SECONDS:
                time.sleep(_pause(response) * random.uniform(1, 1.5))
                response = self._http(method, path).request(method, path, timeout=_SECONDS, **options)
            if response.status_code < 300:
                return msgspec.json.decode(response.content, type=reply)
            try:
                message = response.json()["message"]
            except (ValueError, KeyError, TypeError):
                message = response.text[:200]
        raise self._refusal(method, path, response, f"the API server answers {response.status_code}: {message}")

    def _http(self, method: str, path: str) -> httpx2.Client:
        """Repeats the server's refusal until its Retry-After is over, however often a caller tries."""
        until, message, code = self._pauses.get((method, path), (0, "", 0))
        if time.monotonic() < until:
            raise ApiError(message, code=code)
        return self._connection.http()

    def _refusal(self, method: str, path: str, response: httpx2.Response, message: str) -> ApiError:
        if seconds := _pause(response):
            now = time.monotonic()
            running = {key: pause for key, pause in self._pauses.items() if pause[0] > now}
            until = now + seconds * random.uniform(1, 1.5)
            self._pauses = running | {(method, path): (until, message, response.status_code)}
        return ApiError(message, code=response.status_code)

    def find(self, path: str, reply: type[T]) -> T | None:
        try:
            return self.request("GET", path, reply)
        except ApiError as error:
            if error.code != 404:
                raise
        return None

    def patch(self, path: str, body: object) -> None:
        self.request("PATCH", path, msgspec.Raw, json=body, headers={"Content-Type": "application/merge-patch+json"})

    def items(
        self, path: str, kind: type[T], selector: dict[str, str] | None = None, *, metadata_only: bool = False
    ) -> tuple[list[T], str]:
        """A consistent list, with the version from which to watch."""
        headers = {"Accept": _METADATA.format("List")} if metadata_only else {}
        try:
            return self._pages(path, kind, selector or {}, headers)
        except ApiError as error:
            if error.code != HTTPStatus.GONE:
                raise
        return self._pages(path, kind, selector or {}, headers)  # the first page's version has been compacted away

    def _pages(
        self, path: str, kind: type[T], selector: dict[str, str], headers: dict[str, str]
    ) -> tuple[list[T], str]:
        found: list[T] = []
        query = selector | {"limit": _PAGE}
        while True:
            page = self.request("GET", path, _Page[kind], params=query, headers=headers)  # type: ignore[valid-type]
            found += page.items or ()
            if not page.metadata.more:
                return found, page.metadata.resource_version
            query["continue"] = page.metadata.more

    def changes(
        self, path: str, kind: type[T], selector: dict[str, str] | None, version: str, *, metadata_only: bool = False
    ) -> Iterator[tuple[str, T, str]]:
        """Each change's type, object and version, until the server ends the watch."""
        seconds = random.randint(*_WATCH_SECONDS)
        query = (selector or {}) | {
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "1",
            "timeoutSeconds": str(seconds),
        }
        timeouts = _SECONDS, seconds + 30, _SECONDS, _SECONDS  # connect, read, write, pool
        headers = {"Accept": _METADATA.format("")} if metadata_only else {}
        http = self._http("GET", path)
        with _translated(), http.stream("GET", path, params=query, headers=headers, timeout=timeouts) as response:
            if (code := response.status_code) != 200:
                message = f"the API server refuses to watch {path.rpartition('/')[2]} ({code})"
                raise self._refusal("GET", path, response, message)
            for line in _lines(response.iter_bytes()):
                change = msgspec.json.decode(line, type=_Change)
                if change.type == "ERROR":
                    raise ApiError("the watch has expired", code=410)
                position = msgspec.json.decode(change.object, type=_Positioned).metadata
                yield change.type, msgspec.json.decode(change.object, type=kind), position.resource_version


def _pause(response: httpx2.Response) -> int:
    """The seconds of Retry-After. The API server never sends a date there."""
    text = response.headers.get("Retry-After", "")
    return min(int(text), _LONGEST_PAUSE_SECONDS) if text.isdecimal() else 0


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Split at newlines only: Unicode's other line breaks can be inside an annotation."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ApiError:
        raise
    except Exception as error:  # transport, TLS, credentials or a garbled answer: all mean "unknown"
        raise ApiError(f"the API server cannot be reached: {describe(error)}") from error
