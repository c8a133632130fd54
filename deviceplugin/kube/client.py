"""HTTP to the API server: requests, paged lists and watches. Every failure is an ApiError."""

import contextlib
import datetime
import random
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Generic, TypeVar, cast, get_args, get_origin

import httpx2
import msgspec

from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.kube.connection import Connection
from deviceplugin.kube.decoding import decode, may_keep_nulls
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.parsing.text import one_line
from deviceplugin.parsing.times import time_text

T = TypeVar("T")

REQUEST_SECONDS = 5
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}
_WATCH_SECONDS = 300, 600  # a range, so that the nodes' watches do not end together
_random = random.Random()
_SHORT_PAUSE_SECONDS = 2  # a request waits out a Retry-After up to this long, and then tries once more
_LONGEST_PAUSE_SECONDS = 60
_PAGE = "500"
_DECODING_ERRORS = ValueError, msgspec.MsgspecError, RecursionError
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


class ApiError(GpuplugError):
    """A request has failed."""

    def __init__(self, problem: str, remedy: str = "", *, code: int | None = None, name: str = "") -> None:
        super().__init__(problem, remedy)
        self.code = code  # the HTTP status, or None if there was no usable response
        self.name = name  # of the object that the server's Status is about


class NoAnswerError(ApiError):
    """The API server has taken a request, and its answer has not come in time."""


class UnreadableError(ApiError):
    """The API server has answered, but not with what was asked for. What it holds is then unknown."""


class _StatusDetails(Record, frozen=True):
    name: str = ""


class _Status(Record, frozen=True):
    message: str
    details: _StatusDetails | None = None


class Metadata(Record, frozen=True):
    """The fields that we read of an object's or a list's metadata."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    annotations: dict[str, str] = {}
    next_page: str = msgspec.field(default="", name="continue")


class FullMetadata(Metadata, frozen=True):
    """Adds the fields that a list of a large cluster's objects should not keep in memory without need."""

    labels: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()
    generation: int = 0
    creation_timestamp: datetime.datetime | None = None
    deletion_timestamp: datetime.datetime | None = None  # when the grace period ends
    deletion_grace_period_seconds: int = 0


class PartialObject(Record, frozen=True):
    """An object of any kind, of which only the metadata is read."""

    metadata: Metadata = Metadata()


class _Page(Record, Generic[T], frozen=True):
    """`items` can be null, but is never absent: a reply that is no list must not pass for an empty one."""

    metadata: Metadata
    items: list[T] | None


class _RawPage(Record, frozen=True):
    metadata: msgspec.Raw
    items: list[msgspec.Raw] | None


class _WatchEvent(Record, frozen=True):
    type: str
    object: msgspec.Raw


def timestamp(seconds: float | None = None, *, exact: bool = False) -> str:
    return time_text(time.time() if seconds is None else seconds, exact=exact)


class Client:
    """One connection to the API server, for any thread. It honours Retry-After."""

    def __init__(
        self, kubeconfig: str, advice: str = "set KUBECONFIG", *, impersonate: str = "", context: str = ""
    ) -> None:
        try:
            self._connection = Connection(kubeconfig, impersonate, context)
        except Exception as error:  # the parsers of YAML, certificates and URLs each have their own
            raise BadInputError(f"no way to the API server ({describe(error)})", advice) from error
        self.namespace = self._connection.target.namespace
        self.context = self._connection.target.context
        # By method and path, since a disruption budget also answers 429, about one pod alone.
        self._pauses: dict[tuple[str, str], tuple[float, ApiError]] = {}  # each with the time at which it ends

    def request(self, method: str, path: str, reply: type[T], *, seconds: float = REQUEST_SECONDS, **options: Any) -> T:
        """`seconds` is how long the server may take over its reply."""
        return _decoded(self._send(method, path, seconds, **options), reply, path)

    def _send(self, method: str, path: str, seconds: float, **options: Any) -> bytes:
        """The body of a successful reply."""
        options["timeout"] = httpx2.Timeout(REQUEST_SECONDS, read=seconds)
        with _translated():
            response = self._http(method, path).request(method, path, **options)
            if response.status_code == HTTPStatus.TOO_MANY_REQUESTS and 0 < _pause(response) <= _SHORT_PAUSE_SECONDS:
                time.sleep(_pause(response) * _random.uniform(1, 1.5))
                response = self._http(method, path).request(method, path, **options)
            if response.status_code < 300:
                return response.content
            raise self._failure(method, path, response, response.content)

    def download(self, path: str, limit: int, seconds: float) -> bytes:
        """For what the API server passes on from a pod, which could be endless, slow, or huge once unpacked."""
        end, body = time.monotonic() + seconds, bytearray()
        timeout, headers = httpx2.Timeout(REQUEST_SECONDS, read=seconds), {"Accept-Encoding": "identity"}
        late = NoAnswerError(f"there is no whole answer after {seconds} s")
        with _translated():
            try:
                with self._http("GET", path).stream("GET", path, headers=headers, timeout=timeout) as response:
                    for chunk in response.iter_raw():
                        body += chunk
                        if len(body) > limit:
                            raise ApiError(f"the answer is longer than {limit:,} bytes", "see the log of that pod")
                        if time.monotonic() > end:
                            raise late
            except httpx2.ReadTimeout as error:
                raise late from error
            if response.status_code != HTTPStatus.OK:
                raise self._failure("GET", path, response, bytes(body))
        return bytes(body)

    def _failure(self, method: str, path: str, response: httpx2.Response, body: bytes) -> ApiError:
        try:
            status = decode(body, _Status)
        except _DECODING_ERRORS:
            status = _Status(body.decode(errors="replace")[:200])
        message = f"the API server answers {response.status_code}: {status.message}"
        return self._refusal(method, path, response, message, status.details.name if status.details else "")

    def _http(self, method: str, path: str) -> httpx2.Client:
        """Repeats the server's refusal until its Retry-After is over, however often a caller tries."""
        until, refusal = self._pauses.get((method, path), (0, None))
        if refusal and time.monotonic() < until:
            raise ApiError(refusal.problem, code=refusal.code)
        return self._connection.http()

    def _refusal(self, method: str, path: str, response: httpx2.Response, message: str, name: str = "") -> ApiError:
        refusal = ApiError(message, code=response.status_code, name=name)
        if seconds := _pause(response):
            now = time.monotonic()
            running = {key: pause for key, pause in self._pauses.items() if pause[0] > now}
            self._pauses = running | {(method, path): (now + seconds * _random.uniform(1, 1.5), refusal)}
        return refusal

    def find(self, path: str, reply: type[T], method: str = "GET") -> T | None:
        """As `request`, but None if there is no such object."""
        try:
            return self.request(method, path, reply)
        except ApiError as error:
            if error.code != 404:
                raise
        return None

    def save(self, collection: str, reply: type[T], body: Json, version: str | None, **options: Any) -> T:
        """Replaces an object, on condition that it still has `version`. Without a version, creates it."""
        if not version:
            return self.request("POST", collection, reply, json=body, **options)
        body = body | {"metadata": body["metadata"] | {"resourceVersion": version}}
        return self.request("PUT", f"{collection}/{body['metadata']['name']}", reply, json=body, **options)

    def patch(self, path: str, body: object) -> None:
        self.request("PATCH", path, msgspec.Raw, json=body, headers=MERGE_PATCH)

    def create(self, path: str, body: object, done: tuple[int, ...]) -> bool:
        """Returns False if the server answers with one of the codes in `done`."""
        try:
            self.request("POST", path, msgspec.Raw, json=body)
        except ApiError as error:
            if error.code in done:
                return False
            # The text can come from an admission webhook, and so be anything.
            raise ApiError(one_line(error.problem), error.remedy, code=error.code) from error
        return True

    def items(
        self,
        path: str,
        kind: type[T],
        selector: dict[str, str] | None = None,
        *,
        metadata_only: bool = False,
        seconds: float = REQUEST_SECONDS,
    ) -> tuple[list[T], str]:
        """A consistent list, with the version from which to watch."""
        headers = {"Accept": _METADATA.format("List")} if metadata_only else {}
        try:
            return self._pages(path, kind, selector or {}, headers, seconds)
        except ApiError as error:
            if error.code != HTTPStatus.GONE:
                raise
        return self._pages(path, kind, selector or {}, headers, seconds)  # the first page's version was compacted away

    def _pages(self, path: str, kind: type[T], selector: Json, headers: Json, seconds: float) -> tuple[list[T], str]:
        found: list[T] = []
        query = selector | {"limit": _PAGE}
        while True:
            page = self.request("GET", path, _Page[kind], seconds=seconds, params=query, headers=headers)  # type: ignore[valid-type]
            found += page.items or ()
            if not page.metadata.next_page:
                return found, page.metadata.resource_version
            query["continue"] = page.metadata.next_page

    def changes(
        self,
        path: str,
        kind: type[T],
        selector: dict[str, str] | None,
        version: str,
        *,
        metadata_only: bool = False,
        seconds: int | None = None,
    ) -> Iterator[tuple[str, T, str]]:
        """Each change's type, object and version, until the server ends the watch, after `seconds` or some minutes."""
        seconds = seconds or _random.randint(*_WATCH_SECONDS)
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1", "timeoutSeconds": str(seconds)}
        query = (selector or {}) | query
        timeouts = REQUEST_SECONDS, seconds + 30, REQUEST_SECONDS, REQUEST_SECONDS  # connect, read, write, pool
        headers = {"Accept": _METADATA.format("")} if metadata_only else {}
        http = self._http("GET", path)
        with _translated(), http.stream("GET", path, params=query, headers=headers, timeout=timeouts) as response:
            if (code := response.status_code) != 200:
                message = f"the API server refuses to watch {path.rpartition('/')[2]} ({code})"
                raise self._refusal("GET", path, response, message)
            for line in _lines(response.iter_bytes()):
                change = _decoded(line, _WatchEvent, path)
                if change.type == "ERROR":
                    raise ApiError("the watch has expired", code=410)
                data = bytes(change.object)
                version = _decoded(data, PartialObject, path).metadata.resource_version
                yield change.type, _decoded(data, kind, path), version


def _decoded(data: bytes, kind: type[T], path: str) -> T:
    if get_origin(kind) is _Page:
        return cast(T, _page(data, get_args(kind)[0], path))
    try:
        return decode(data, kind)
    except _DECODING_ERRORS as error:
        raise _unreadable(data, path, error) from error


def _page(data: bytes, kind: type[T], path: str) -> _Page[T]:
    """An object that cannot be read fails the list, because leaving it out would make what it holds look free."""
    if not may_keep_nulls(data, kind):
        with contextlib.suppress(*_DECODING_ERRORS):
            return msgspec.json.decode(data, type=_Page[kind])  # type: ignore[valid-type]
    try:  # One by one, only the objects that have a null cost more, and an error can name its object.
        raw = msgspec.json.decode(data, type=_RawPage)
    except _DECODING_ERRORS as error:
        raise _unreadable(data, path, error) from error
    items = [_decoded(bytes(item), kind, path) for item in raw.items or ()]
    return _Page(_decoded(bytes(raw.metadata), Metadata, path), items)


def _unreadable(data: bytes, path: str, error: Exception) -> UnreadableError:
    try:
        metadata = decode(data, PartialObject).metadata
    except _DECODING_ERRORS:
        metadata = Metadata()
    if name := "/".join(filter(None, (metadata.namespace, metadata.name))):
        what, remedy = f"{name} at /{path}", "upgrade gpuplug, or report this with that object's YAML"
    else:
        what, remedy = f"/{path}", "check that the kubeconfig names the API server, and that no proxy answers for it"
    return UnreadableError(one_line(f"the API server's reply for {what} cannot be understood: {error}"), remedy)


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
    except Exception as error:  # transport, TLS or credentials: all mean "unknown"
        raise ApiError(f"the API server cannot be reached: {describe(error)}") from error
