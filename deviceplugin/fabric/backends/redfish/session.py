"""Requests within a login that renews itself."""

import contextlib
import re
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from deviceplugin.errors import describe
from deviceplugin.fabric.backends.redfish.schema import Outcome, Page, Resource, Root
from deviceplugin.fabric.backends.redfish.transport import Deadline, NoAnswerError, Reply, Transport, retry_after
from deviceplugin.fabric.types import FabricError, RedfishConfig
from deviceplugin.parsing.files import open_file
from deviceplugin.parsing.text import file_text

T = TypeVar("T")
OVERLOADED = (429, 502, 503, 504)
_ROOT = "/redfish/v1/"
_READ_TRIES = 3
_MAX_PAGES = 10_000
_MAX_CREDENTIAL_BYTES = 4096
_LOCKOUT_SECONDS = 60  # services lock an account after a few wrong passwords
_LOGOUT_SECONDS = 2


class MissingError(FabricError):
    """The service has no such resource."""


class LoginError(FabricError):
    """No request can succeed, so it fails a whole list and not only one member."""


class Session:
    """One login, which all threads share. The credentials are read again for each login, so they can be rotated."""

    def __init__(self, config: RedfishConfig) -> None:
        self._transport = Transport(config)
        self._folder, self._configured_client = config.credentials, config.client
        self.client = config.client  # our name in a block's `Client`; by default the login's user name
        self._root: Root | None = None
        self._logging_in = threading.Lock()
        self._token = self._location = self._password = ""
        self._rejected: tuple[object, float] = None, 0  # the credentials, and until when they are not sent again

    def root(self, deadline: Deadline) -> Root:
        root = self._root
        if not (root and root.links.sessions and root.systems and root.composition_service):  # it may be starting
            root = self._root = self._decode(self._transport.send("GET", _ROOT, deadline, {}), Root)
        return root

    def send(
        self, method: str, link: str, deadline: Deadline, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        token = ""
        for _ in range(2):
            token = self._token_other_than(token, deadline)
            reply = self._transport.send(method, link, deadline, {**(headers or {}), "X-Auth-Token": token}, body)
            if reply.status != 401:
                return reply
        raise LoginError(f"{self.complaint(reply)}, even after a new login", "check the account's role")

    def read(self, link: str, kind: type[T], deadline: Deadline, *, wait_if_busy: bool = True) -> T:
        """Tries again after a lost connection and, with `wait_if_busy`, while the service is overloaded."""
        for _ in range(_READ_TRIES - 1):
            with contextlib.suppress(NoAnswerError):  # an idle connection may have been closed
                reply = self.send("GET", link, deadline)
                if not (wait_if_busy and reply.status in OVERLOADED):
                    return self._decode(reply, kind)
                deadline.pause(retry_after(reply.headers))
        return self._decode(self.send("GET", link, deadline), kind)

    def members(self, link: str, deadline: Deadline) -> Iterator[msgspec.Raw]:
        """A collection's members from all its pages, undecoded, so that a malformed one does not spoil its page."""
        visited: set[str] = set()
        following: str | None = link
        while following:
            if following in visited or len(visited) >= _MAX_PAGES:
                raise FabricError(f"the pages of {link} never end; the service's Members@odata.nextLink is wrong")
            visited.add(following)
            page = self.read(following, Page, deadline)
            yield from page.members
            following = page.next_link

    def _decode(self, reply: Reply, kind: type[T]) -> T:
        if reply.status != 200:
            raise (MissingError if reply.status in (404, 410) else FabricError)(self.complaint(reply))
        try:
            value = msgspec.json.decode(reply.body, type=kind)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise FabricError(f"{reply.request} does not answer as Redfish does: {error}") from None
        if isinstance(value, Resource) and "etag" in reply.headers:
            return replace(value, etag=reply.headers["etag"])
        return value

    def complaint(self, reply: Reply) -> str:
        """A failed request as a message, without the password or the token."""
        text = outcome_of(reply).text
        for secret in filter(None, (self._password, self._token)):  # errors quote the values that they reject
            text = text.replace(secret, "***")
        return f"{reply.request} answered {reply.status}" + (f": {' '.join(text.split()):.300}" if text else "")

    def _token_other_than(self, expired: str, deadline: Deadline) -> str:
        if not self._logging_in.acquire(timeout=deadline.left()):
            raise LoginError(f"{self._transport.origin} does not answer the login", "check that the service is up")
        try:
            if self._token in ("", expired):
                self._token = ""
                self._log_in(deadline)
            return self._token
        finally:
            self._logging_in.release()

    def _log_in(self, deadline: Deadline) -> None:
        username, self._password = (_credential(Path(self._folder, name)) for name in ("username", "password"))
        self.client = self._configured_client or username
        login = {"UserName": username, "Password": self._password}
        rejection = LoginError(f"{self._transport.origin} rejects the login", f"correct the files in {self._folder}")
        if self._rejected[0] == login and time.monotonic() < self._rejected[1]:
            raise rejection
        if (sessions := self.root(deadline).links.sessions) is None:
            raise LoginError(f"{self._transport.origin}{_ROOT} has no Links.Sessions", "check redfish.url")
        reply = self._transport.send("POST", sessions.path, deadline, {}, login)
        if reply.status in (400, 401, 403):
            self._rejected = login, time.monotonic() + _LOCKOUT_SECONDS
            raise rejection
        token = reply.headers.get("x-auth-token", "")
        if reply.status >= 300 or not re.fullmatch("[!-~]+", token):
            raise LoginError(f"no login, for lack of a token: {self.complaint(reply)}")
        self._token, self._location = token, reply.headers.get("location") or outcome_of(reply).path or ""

    def close(self) -> None:
        token, self._token = self._token, ""
        if token and self._location:
            with contextlib.suppress(FabricError):  # then it expires by itself
                deadline = Deadline("the logout", _LOGOUT_SECONDS, threading.Event())
                self._transport.send("DELETE", self._location, deadline, {"X-Auth-Token": token})
        self._transport.close()


def outcome_of(reply: Reply) -> Outcome:
    try:
        return msgspec.json.decode(reply.body, type=Outcome)
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return Outcome()


def _credential(path: Path) -> str:
    fix = "redfish.credentials must be a folder with the files `username` and `password`"
    try:
        with open_file(path) as file:
            data = file.read(_MAX_CREDENTIAL_BYTES + 1)
        text = file_text(data).rstrip("\r\n")
    except OSError as error:
        raise LoginError(describe(error), fix) from None
    except UnicodeDecodeError:
        text = ""
    if not text or "\n" in text or len(data) > _MAX_CREDENTIAL_BYTES:
        raise LoginError(f"{path} is not one line of UTF-8 text", fix)
    return text
