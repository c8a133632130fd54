"""Reading a file without hanging on a pipe, or running out of memory on a device or a wrong file.

A refusal is an OSError, so that each caller treats it like any other file that cannot be read.
"""

import errno
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO

MAX_STORED_BYTES = 128 << 20
MAX_SMALL_BYTES = 64 << 10  # a key, a token or a name
_HANDED_OVER = r"/dev/(stdin|null)|/(dev|proc/self)/fd/[0-9]+"  # as by a shell's `|` and `<(...)`


def open_file(path: str | Path) -> BinaryIO:
    """A regular file, or a stream that the caller's shell has handed over."""
    if not re.fullmatch(_HANDED_OVER, str(path)):
        mode = os.stat(path).st_mode  # before opening, which alone can set a device off
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise OSError(errno.EINVAL, "is a pipe, socket or device; replace it with a file", str(path))
    return open(path, "rb")


def read_file(path: str | Path, limit: int) -> bytes:
    with open_file(path) as file:
        return read_all(file, limit)


def read_all(file: BinaryIO, limit: int) -> bytes:
    size = os.fstat(file.fileno()).st_size
    if size <= limit:
        data = file.read(size + 1)  # asking for the limit would reserve all of it
        if len(data) > size:  # a stream, or a file that has grown
            data += file.read(limit - size)
        if len(data) <= limit:
            return data
    raise OSError(errno.EFBIG, f"is larger than {limit_text(limit)}; check that it is the right file", file.name)


def limit_text(limit: int) -> str:
    return f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
