"""Making text that came from outside safe to show and to store."""

import zlib

MAX_LABEL = 255  # an id, a device's name or the like
MAX_MESSAGE = 1000
MAX_LINE = 16_000  # of a log or a terminal; our own longest is the list of settings


def escaped(text: str) -> str:
    """With line breaks, escape codes and whatever else cannot be printed spelled as in Python: `\\n`, `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shortened(text: str, limit: int) -> str:
    """At most `limit` characters. A text that is cut ends in a checksum, so that different ones stay different."""
    if len(text) <= limit:
        return text
    ending = f"... (cut, {zlib.crc32(text.encode(errors='backslashreplace')):08x})"
    return text[: limit - len(ending)] + ending


def one_line(text: str, limit: int = MAX_MESSAGE) -> str:
    """Escaped and cut. Doing it twice changes nothing more."""
    return shortened(escaped(shortened(text, limit)), limit)
