"""Packs a bundle as a tar.gz of at most a given size."""

import bisect
import io
import itertools
import json
import tarfile
from typing import Any

import msgspec

from deviceplugin.bundle.contents import Contents
from deviceplugin.errors import GpuplugError
from deviceplugin.parsing.text import one_line

_OMISSIONS = "omitted.txt"
_SHORTEST_TAIL_BYTES = 4 << 10


def pack(contents: Contents, folder: str, now: float, max_bytes: int) -> bytes:
    """To fit, it first cuts the oldest lines of the longest logs and the journal, then drops the largest documents."""
    documents = {name: json.dumps(value, indent=2).encode() + b"\n" for name, value in contents.documents.items()}
    logs = {name: list(map(_line, records)) for name, records in contents.records.items() if records}
    omissions = list(contents.omissions.items())
    tail_bytes = max((sum(map(len, lines)) for lines in logs.values()), default=0)
    while True:
        tails = {name: _tail(lines, tail_bytes) for name, lines in logs.items()}
        cuts = [
            (name, f"its oldest {count} lines were cut, to fit the archive's size")
            for name, lines in logs.items()
            if (count := len(lines) - len(tails[name]))
        ]
        listed = "".join(f"{one_line(name)}: {one_line(why)}\n" for name, why in sorted([*omissions, *cuts]))
        members = documents | {name: b"".join(lines) for name, lines in tails.items()} | {_OMISSIONS: listed.encode()}
        if len(archive := _tar(members, folder, now)) <= max_bytes:
            return archive
        if tail_bytes > _SHORTEST_TAIL_BYTES:
            tail_bytes = int(tail_bytes * min(max_bytes / len(archive), 0.8))
        elif documents:
            # Several at once, since a node can have hundreds of specs and each try compresses them all.
            for name in sorted(documents, key=lambda name: -len(documents[name]))[: len(documents) // 10 + 1]:
                omissions.append((name, f"its {len(documents.pop(name))} bytes do not fit the archive's size"))
        else:
            raise GpuplugError(f"no bundle fits into {max_bytes} bytes", "allow more")


def _line(record: Any) -> bytes:
    return (record.encode(errors="replace") if isinstance(record, str) else msgspec.json.encode(record)) + b"\n"


def _tail(lines: list[bytes], size: int) -> list[bytes]:
    count = bisect.bisect_right(list(itertools.accumulate(map(len, reversed(lines)))), size)
    return lines[len(lines) - count :]


def _tar(members: dict[str, bytes], folder: str, now: float) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=6) as archive:
        for name, data in sorted(members.items()):
            entry = tarfile.TarInfo(f"{folder}/{name}")
            entry.size, entry.mtime = len(data), int(now)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()
