"""The file that `gpu-check --record` writes and `--simulate` reads."""

import posixpath
import re
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

# The simulation's own files, in the same folder.
_RESERVED = ("/simulation.json", "/host.yaml", "/.lock", "/.nvml", "/.mps", "/.proc")


class _Record(Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    pass


class NvmlCall(_Record, frozen=True):
    """Each argument is `int:N`, `text:…` or `hex:…`, the last two without their trailing zero bytes."""

    function: str
    arguments: tuple[str, ...]
    status: int
    milliseconds: Annotated[float, Meta(ge=0, le=600_000)]
    written: dict[int, str] = {}  # by position, the arguments that the call changed


class Entry(_Record, frozen=True):
    """A file, folder, link or device node of the recorded host."""

    type: Literal["folder", "file", "link", "node"]
    target: str = ""  # of a link
    text: str = ""  # of a file that gpuplug reads; any other's content is not recorded
    minor: Annotated[int, Meta(ge=0, lt=1 << 20)] = 0
    mode: Annotated[int, Meta(ge=0, le=0o777)] = 0o644
    gid: Annotated[int, Meta(ge=0, lt=1 << 31)] = 0


class Recording(_Record, frozen=True):
    """What a real host showed to gpuplug: NVML's calls, and the files by their paths."""

    recording: Literal[1]  # the format's version, and what tells a recording from a host file
    description: str
    toolkit: str | None = None
    calls: tuple[NvmlCall, ...] = ()
    files: dict[str, Entry] = {}


def problems(recording: Recording) -> Iterator[str]:
    """Recordings are untrusted, so nothing in one may lead out of the folder in which it is laid out."""
    for path, entry in recording.files.items():
        if not re.fullmatch(r"(/[^/\0]{1,255})+", path) or posixpath.normpath(path) != path or path in _RESERVED:
            yield f"files has {path!r:.80}; allowed: a plain absolute path"
        parent = recording.files.get(posixpath.dirname(path))
        if posixpath.dirname(path) != "/" and (parent is None or parent.type != "folder"):
            yield f"files has {path!r:.80}, and not the folder that holds it"
        if entry.type == "link" and not _is_safe_link(path, entry.target):
            yield f"the link {path!r:.80} has the target {entry.target!r:.80}, which leads out of the host"
    for call in recording.calls:
        if not all(re.fullmatch(r"text:.*|hex:([0-9a-f]{2})*", value, re.DOTALL) for value in call.written.values()):
            yield f"a call of {call.function!r:.80} writes a value that is neither text: nor hex:"
        elif call.function.startswith("nvmlDeviceGetCount") and len(call.written.get(0, "")) > len("hex:ff"):
            yield f"{call.function!r:.80} counts more than 255 GPUs"


def _is_safe_link(path: str, target: str) -> bool:
    """The kernel's files are opened directly. Any other link is resolved inside the root, whatever it says."""
    if not target or "\0" in target:
        return False
    if not path.startswith(("/sys", "/proc")):
        return True
    reached = posixpath.normpath(posixpath.join(posixpath.dirname(path)[1:], target))
    return posixpath.normpath(target) == target and reached.startswith(("sys/", "proc/"))
