"""HTTP to one origin and no other, within limits of time and size."""

import contextlib
import datetime
import email.utils
import ipaddress
import logging
import ssl
import threading
import time
from collections.abc import Mapping

import httpx2
import msgspec
from msgspec import Struct

from deviceplugin.errors import BadInputError, describe
from deviceplugin.fabric.types import FabricError, RedfishConfig

MAX_REPLY_BYTES = 16 << 20
_CONNECT_SECONDS, _READ_SECONDS = 10, 30
_LONGEST_RETRY_AFTER = 30
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_MAX_REDIRECTS = 4
_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "identity",
    "OData-Version": "4.0",
    "User-Agent": "gpuplug",
}

logging.getLogger("httpcore2").setLevel(logging.INFO)  # below that it logs headers, and so the token


class NoAnswerError(FabricError):
    """No complete reply came. The service may have acted all the same."""


class Reply(Struct, frozen=True):
    request: str
    status: int
    headers: Mapping[str, str]
    body: bytes

    def __repr__(self) -> str:
        return f"<{self.status} to {self.request}>"


class Deadline:
    """The time limit of one call to the fabric, which all its requests share."""

    def __init__(self, task: str, seconds: float, closed: threading.Event) -> None:
        self._task, self._seconds, self._closed = task, seconds, closed
        self._start = time.monotonic()

    def left(self) -> float:
        """The seconds that remain. Raises once there are none, or gpuplug is stopping."""
        if self._closed.is_set():
            raise FabricError(f"{self._task} was given up, because gpuplug is stopping")
        if (left := self._start + self._seconds - time.monotonic()) <= 0:
            raise FabricError(f"{self._task} has not ended in {self._seconds:g} s", "look at the fabric's tasks")
        return left

    def pause(self, asked: float | None = None) -> None:
        """Waits for as long as the service asked, or else a tenth of the time so far, to notice a quick task soon."""
        usual = min((time.monotonic() - self._start) / 10, _LONGEST_PAUSE)
        self._closed.wait(min(max(asked or usual, _SHORTEST_PAUSE), self.left()))
        self.left()


def retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("retry-after", "").strip()
    if text.isdecimal():
        return min(float(text), _LONGEST_RETRY_AFTER)
    if (then := _date(text)) is None:
        return None
    now = _date(headers.get("date", "")) or time.time()  # the service's clock may be far from ours
    return min(max(then - now, 0), _LONGEST_RETRY_AFTER)


def _date(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        date = email.utils.parsedate_to_datetime(text)
        return date.replace(tzinfo=date.tzinfo or datetime.timezone.utc).timestamp()
    return None


class Transport:
    """Follows links and redirects only within the configured origin, because requests carry credentials."""

    def __init__(self, config: RedfishConfig) -> None:
        self._base = _base_url(config.url)
        self.origin = f"{self._base.scheme}://{self._base.netloc.decode()}"
        # Proxies and .netrc from the environment would take the credentials elsewhere.
        self._client = httpx2.Client(verify=_tls(config, self._base), trust_env=False, headers=_HEADERS)

    def send(
        self, method: str, link: str, deadline: Deadline, headers: Mapping[str, str], body: object = None
    ) -> Reply:
        url = self._resolve(self._base, link)
        for _ in range(_MAX_REDIRECTS):
            reply = self._exchange(method, url, deadline, headers, body)
            followed = (301, 302, 303, 307, 308) if method == "GET" else (307, 308)
            if reply.status not in followed or "location" not in reply.headers:
                return reply
            url = self._resolve(url, reply.headers["location"])
        raise FabricError(f"{reply.request} is redirected in a circle", "check redfish.url")

    def _resolve(self, base: httpx2.URL, link: str) -> httpx2.URL:
        try:
            url = base.join(link)
        except (httpx2.InvalidURL, ValueError):
            raise FabricError(f"{self.origin} gave the link {link!r:.100}, which is no URL") from None
        if (url.scheme, url.netloc, url.userinfo) != (base.scheme, base.netloc, b""):
            other = f"{url.scheme}://{url.netloc.decode():.100}"
            problem = f"{self.origin} points to {other}, which gets no credentials"
            raise FabricError(problem, "if it should, make it redfish.url")
        return url

    def _exchange(
        self, method: str, url: httpx2.URL, deadline: Deadline, headers: Mapping[str, str], body: object
    ) -> Reply:
        request = f"{method} {self.origin}{url.raw_path.decode():.200}"
        # A service without tasks answers a change only when it is done.
        seconds = min(deadline.left(), _READ_SECONDS) if method == "GET" else deadline.left()
        end = time.monotonic() + seconds
        timeout = httpx2.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
        content = None if body is None else msgspec.json.encode(body)
        headers = {**headers, "Content-Type": "application/json"} if content else headers
        received = bytearray()
        try:
            with self._client.stream(method, url, content=content, headers=headers, timeout=timeout) as response:
                for chunk in response.iter_raw():
                    received += chunk
                    if len(received) > MAX_REPLY_BYTES:
                        raise FabricError(f"{request} answers with more than {MAX_REPLY_BYTES >> 20} MiB")
                    if time.monotonic() > end:
                        deadline.left()  # the better reason, if it is the whole call's time that is over
                        raise NoAnswerError(f"{request} has not been answered in full after {seconds:.0f} s")
        except httpx2.HTTPError as error:
            deadline.left()
            raise _no_answer(request, error) from None
        except RuntimeError:
            deadline.left()  # raises the better error if the client was closed under us
            raise
        return Reply(request, response.status_code, dict(response.headers), bytes(received))

    def close(self) -> None:
        self._client.close()


def _no_answer(request: str, error: httpx2.HTTPError) -> NoAnswerError:
    if isinstance(error, httpx2.ProtocolError):  # its text can quote a header
        return NoAnswerError(f"{request} failed: the connection ended early, or the answer is not HTTP")
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    certificate = "set redfish.caFile to the service's CA, and use a name that its certificate has"
    remedy = certificate if cause else "check redfish.url, and that the service is up"
    return NoAnswerError(f"{request} failed: {describe(error)}", remedy)


def _base_url(text: str) -> httpx2.URL:
    if "@" in text:
        raise BadInputError("redfish.url has a user name in it", "put that in the folder redfish.credentials instead")
    try:
        url = httpx2.URL(text.strip())
        url.raw_host.decode().encode("idna")
    except (httpx2.InvalidURL, ValueError):
        url = httpx2.URL()
    plain = url.path.rstrip("/") in ("", "/redfish", "/redfish/v1") and not url.query
    if url.scheme not in ("http", "https") or not url.host or not plain or not 0 < (url.port or 1) < 65536:
        raise BadInputError(f"redfish.url is {text!r:.100}", "write it as https://HOST or https://HOST:PORT")
    if url.scheme == "http" and not _is_loopback(url.host):
        raise BadInputError(f"redfish.url is {text!r:.100}, which would send the password in the clear", "use https")
    return url


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _tls(config: RedfishConfig, url: httpx2.URL) -> ssl.SSLContext | bool:
    if config.insecure and config.ca_file:
        raise BadInputError("redfish.insecure would leave redfish.caFile unused", "remove one of them")
    if config.insecure or url.scheme == "http":
        return False
    try:
        return ssl.create_default_context(cafile=config.ca_file or None)
    except (OSError, ValueError) as error:
        raise BadInputError(f"redfish.caFile {config.ca_file}: {describe(error)}", "name a PEM certificate") from None
