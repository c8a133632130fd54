"""The log's two formats, and logging a message only when it becomes true."""

import logging
import sys
from collections.abc import Iterable
from datetime import datetime, timezone

from deviceplugin.parsing.text import MAX_LINE, escaped, one_line, shortened

_CONTINUATION = "\n  "  # how our own messages go on in another line


class _Text(logging.Formatter):
    """Only a record's first line starts at the margin, so no text inside it can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        lines = shortened(record.getMessage(), MAX_LINE).split(_CONTINUATION)
        if record.exc_info:
            lines += shortened(self.formatException(record.exc_info), MAX_LINE).split("\n")
        return f"{self.formatTime(record)} {record.levelname} {_CONTINUATION.join(map(escaped, lines))}"


class _Json(logging.Formatter):
    """One JSON object for each record."""

    def format(self, record: logging.LogRecord) -> str:
        import json  # slow to import, and most starts log text

        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        message = shortened(super().format(record), MAX_LINE)
        return json.dumps({"time": time, "level": record.levelname.lower(), "message": message})


def configure(level: str, form: str = "text") -> None:
    logging.basicConfig(level=logging.WARNING)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_Json() if form == "json" else _Text())
    logging.getLogger("deviceplugin").setLevel(level.upper())


def log_fatal(message: str) -> None:
    """The reason for exiting: a log record where a program reads the log, else a plain line."""
    if any(isinstance(handler.formatter, _Json) for handler in logging.getLogger().handlers):
        logging.getLogger(__name__).error("%s", message)
    else:
        lines = (one_line(line, MAX_LINE) for line in f"gpuplug: {message}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr)


class ChangeLog:
    """Logs a message when it becomes true, not on every reconcile in which it still is."""

    def __init__(self, log: logging.Logger, level: int = logging.WARNING) -> None:
        self._log, self._level = log, level
        self.current: tuple[str, ...] = ()

    def log(self, messages: Iterable[str]) -> None:
        current, before = tuple(dict.fromkeys(messages)), set(self.current)
        for message in current:
            if message not in before:
                self._log.log(self._level, "%s", message)
        self.current = current
