"""Text that came from outside: decoding it, and making it safe to show and to store."""

import codecs
import zlib

MAX_LABEL = 255  # an id, a device's name or the like
MAX_MESSAGE = 1000
MAX_LINE = 16_000  # of a log or a terminal; our own longest is the list of settings


def file_text(data: bytes) -> str:
    """The text of a file that a person saved. Raises UnicodeDecodeError.

    It is UTF-8, or UTF-16 with a byte order mark, which PowerShell's `>` writes and the first release accepted.
    """
    return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def output_text(data: bytes) -> str:
    """What a program or the kernel printed, for a message. It can be any bytes."""
    return data.decode(errors="replace").strip()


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


def cut_to_bytes(text: str, limit: int) -> str:
    """For a field that takes only valid UTF-8, and whose limit counts bytes."""
    return text.encode(errors="replace")[:limit].decode(errors="ignore")


def printable(text: str) -> str:
    """Cut, and with a space for whatever cannot be printed, so that somebody's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else " " for c in shortened(text, MAX_LINE))


def one_line(text: str, limit: int = MAX_MESSAGE) -> str:
    """Escaped and cut. Doing it twice changes nothing more."""
    return shortened(escaped(shortened(text, limit)), limit)
