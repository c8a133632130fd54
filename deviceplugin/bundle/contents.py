"""What a bundle has gathered, and what it could not."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from deviceplugin.errors import describe
from deviceplugin.parsing.files import open_file

TAIL_BYTES = 2 << 20  # of each log, and of the journal


class Contents:
    """The members of the archive, by their names in it. They may still hold secrets."""

    def __init__(self) -> None:
        self.documents: dict[str, Any] = {}  # JSON values
        self.records: dict[str, list[Any]] = {}  # oldest first: a log's messages, or the journal's JSON values
        self.omissions: dict[str, str] = {}  # why each is missing, in whole or in part

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A bundle is wanted when things are broken, so no failure of one part, not even a bug, costs the others."""
        try:
            yield
        except Exception as error:
            self.omissions[name] = describe(error)

    def read_tail(self, name: str, path: str) -> list[bytes]:
        """The last lines of a file."""
        with open_file(path) as file:
            start = max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0)
            file.seek(start)
            lines = file.read(TAIL_BYTES).splitlines()
        if not start:
            return lines
        self.omissions[name] = f"only its last {TAIL_BYTES >> 20} MiB were read"
        return lines[1:]  # The rest of a line could have a secret without the words that mark it as one.
