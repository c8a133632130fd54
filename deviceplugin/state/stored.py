"""Reading and writing the versioned JSON files."""

import errno
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from deviceplugin.errors import GpuplugError
from deviceplugin.host.files import sync_folder
from deviceplugin.parsing.files import MAX_STORED_BYTES, limit_text, read_file

T = TypeVar("T")


class DamagedError(GpuplugError):
    """A stored file is not what gpuplug writes."""


class NewerFormatError(DamagedError):
    """A stored file is from a later release, and must not be overwritten."""


class _Versioned(msgspec.Struct):
    version: int


def encode(value: object) -> bytes:
    """Raises OSError, as a full disk would, for a value that is too large to be read back."""
    data = msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
    if len(data) > MAX_STORED_BYTES:
        limit = limit_text(MAX_STORED_BYTES)
        raise OSError(errno.EFBIG, f"a stored file would be larger than {limit}; make the assignments fewer or smaller")
    return data


def decode(data: bytes, kind: type[T], path: Path) -> T:
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > 1:
            raise NewerFormatError(f"{path} has format {version}, from a newer gpuplug", "run that version")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from error


def load(path: Path, kind: type[T]) -> T | None:
    try:
        return decode(read_file(path, MAX_STORED_BYTES), kind, path)
    except FileNotFoundError:
        return None


def set_aside(path: Path, now: float) -> Path:
    """Keeps a file that cannot be read, under a name that nothing overwrites."""
    second = int(now)
    while os.path.lexists(kept := path.with_name(f"{path.name}.unreadable-{second}")):
        second += 1
    path.rename(kept)
    sync_folder(path.parent)
    return kept
