"""Sends the journal to an HTTP endpoint: in order, one event at a time, until each is acknowledged."""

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
from deviceplugin.host.backoff import jittered
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.ledger import Event
from deviceplugin.parsing.files import MAX_SMALL_BYTES, read_file
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_SECONDS = 10
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 30


class WebhookSender:
    def __init__(
        self, settings: Settings, node: str, journal_writer: JournalWriter, on_change: Callable[[], None]
    ) -> None:
        self._settings, self._node, self._journal_writer, self._on_change = settings, node, journal_writer, on_change
        try:
            self._url = urlsplit(settings.events_url)
            self._connection().close()
        except (OSError, ValueError, http.client.InvalidURL) as error:
            raise BadInputError(f"events-url or events-ca-file cannot be used: {describe(error)}") from None
        if settings.events_token_file and self._url.scheme == "http":
            log.warning("events-url is plain HTTP, so the token travels in the clear")
        self._problems = ChangeLog(log)
        threading.Thread(target=self._run, name="courier", daemon=True).start()

    @property
    def problems(self) -> tuple[str, ...]:
        return self._problems.current

    def _run(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            self._journal_writer.appended.clear()
            problems = []
            try:
                for event in self._journal_writer.undelivered():
                    self._post(event)
                    self._journal_writer.delivered(event.sequence)
                    delay = _FIRST_RETRY_SECONDS
            except (GpuplugError, OSError, ValueError, http.client.HTTPException) as error:
                problems = [
                    f"events wait in the journal, since {self._url.hostname} has not taken them: {describe(error)}"
                ]
            self._problems.log(problems)
            self._on_change()  # the journal may have room again
            if problems:
                time.sleep(jittered(delay))
                delay = min(delay * 2, _LAST_RETRY_SECONDS)
            else:
                self._journal_writer.appended.wait()

    def _connection(self) -> http.client.HTTPConnection:
        """Follows no redirect and uses no proxy, so the token reaches this host alone."""
        host, port = self._url.hostname or "", self._url.port
        if self._url.scheme == "http":
            return http.client.HTTPConnection(host, port, timeout=_SECONDS)
        context = ssl.create_default_context(cafile=self._settings.events_ca_file or None)
        return http.client.HTTPSConnection(host, port, timeout=_SECONDS, context=context)

    def _post(self, event: Event) -> None:
        headers = {"Content-Type": "application/json", "Gpuplug-Node": self._node}
        if path := self._settings.events_token_file:  # read each time, since tokens are rotated
            token = read_file(path, MAX_SMALL_BYTES).strip().decode("utf-8-sig", errors="replace")
            if not (token and token.isascii() and token.isprintable()):
                raise GpuplugError(f"{path} must hold one line with the token")
            headers["Authorization"] = f"Bearer {token}"
        connection = self._connection()
        try:
            target = (self._url.path or "/") + (f"?{self._url.query}" if self._url.query else "")
            connection.request("POST", target, msgspec.json.encode(event), headers)
            status = connection.getresponse().status
        finally:
            connection.close()
        if not 200 <= status < 300:
            raise GpuplugError(f"it answers {status}")
