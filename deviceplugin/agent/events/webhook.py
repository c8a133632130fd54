"""Sends the journal to an HTTP endpoint: in order, one event at a time, until each is acknowledged."""

import contextlib
import http.client
import logging
import ssl
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host.backoff import Backoff
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.ledger import Event
from deviceplugin.parsing.files import MAX_SMALL_BYTES, read_file
from deviceplugin.parsing.text import file_text
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10
_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 30


def check_endpoint(settings: Settings) -> None:
    """Refuses a URL or a CA that no connection could be made with. Nothing is sent."""
    try:
        _connection(settings).close()
    except (OSError, ValueError, http.client.InvalidURL) as error:
        raise BadInputError(f"events-url or events-ca-file cannot be used: {describe(error)}") from None


def _connection(settings: Settings) -> http.client.HTTPConnection:
    """It follows no redirect and uses no proxy, so the token reaches only the configured host."""
    url = urlsplit(settings.events_url)
    if url.scheme == "http":
        return http.client.HTTPConnection(url.hostname or "", url.port, timeout=_TIMEOUT_SECONDS)
    ca_file = Paths(settings).given_file(settings.events_ca_file) if settings.events_ca_file else None
    context = ssl.create_default_context(cafile=ca_file)
    return http.client.HTTPSConnection(url.hostname or "", url.port, timeout=_TIMEOUT_SECONDS, context=context)


class WebhookSender:
    """Posts the journal's events from a thread of its own, so that a slow endpoint never delays a reconcile."""

    def __init__(self, settings: Settings, node: str, writer: JournalWriter, on_change: Callable[[], None]) -> None:
        check_endpoint(settings)
        self._settings = settings
        self._node = node
        self._writer = writer
        self._on_change = on_change
        self._url = urlsplit(settings.events_url)
        if settings.events_token_file and self._url.scheme == "http":
            log.warning("events-url is plain HTTP, so the token travels in the clear")
        self._problems = ChangeLog(log)
        threading.Thread(target=self._run, name="webhook", daemon=True).start()

    @property
    def problems(self) -> tuple[str, ...]:
        return self._problems.current

    def _run(self) -> None:
        backoff = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS, jitter=True)
        while True:
            self._writer.appended.clear()
            try:
                for event in self._writer.undelivered():
                    self._post(event)
                    self._writer.delivered(event.sequence)
                    backoff.reset()
                self._problems.log([])
            except (GpuplugError, OSError, ValueError, http.client.HTTPException) as error:
                cause = f"{self._url.hostname} has not taken them: {describe(error)}"
                self._problems.log([f"events wait in the journal, since {cause}"])
            self._on_change()  # The journal may have room again.
            if self.problems:
                time.sleep(backoff.next_delay())
            else:
                self._writer.appended.wait()

    def _post(self, event: Event) -> None:
        headers = {"Content-Type": "application/json", "Gpuplug-Node": self._node}
        if path := self._settings.events_token_file:  # It is read each time, because tokens are rotated.
            try:
                token = file_text(read_file(Paths(self._settings).given_file(path), MAX_SMALL_BYTES)).strip()
            except UnicodeDecodeError:  # Its message would quote a byte of the token.
                token = ""
            if not (token and token.isascii() and token.isprintable()):
                raise GpuplugError(f"{path} must hold one line with the token")
            headers["Authorization"] = f"Bearer {token}"
        target = (self._url.path or "/") + (f"?{self._url.query}" if self._url.query else "")
        with contextlib.closing(_connection(self._settings)) as connection:
            connection.request("POST", target, msgspec.json.encode(event), headers)
            status = connection.getresponse().status
        if not 200 <= status < 300:
            raise GpuplugError(f"it answers {status}")
