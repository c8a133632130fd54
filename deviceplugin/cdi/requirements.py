"""What a container needs, before it is decided whether hooks or mounts provide it."""

import posixpath
import re
from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.cdi.spec import Hook

_LIBRARY = re.compile(r"(lib.+?)\.so(\..*)?")


class Node(Struct, frozen=True, order=True, kw_only=True):
    """A device node. Here and below, `path` is inside the container."""

    path: str
    host_path: str
    type: str
    major: int
    minor: int
    mode: int
    gid: int


class File(Struct, frozen=True, order=True):
    """A file, folder or socket to mount."""

    path: str
    host_path: str
    folder: bool = False
    ipc: bool = False  # writable, and never executable


class Link(Struct, frozen=True, order=True):
    """A symbolic link. A hook makes it, or else a mount stands in for it."""

    path: str
    target: str
    host_path: str  # of what it finally names
    folder: bool = False


class ToolkitHook(Struct, frozen=True):
    """One of the toolkit's hooks that no mount can replace."""

    name: str
    arguments: tuple[str, ...] = ()


class Requirements(Struct, frozen=True):
    """All that one device, or every device of a host, needs in a container."""

    nodes: frozenset[Node] = frozenset()
    files: frozenset[File] = frozenset()
    links: frozenset[Link] = frozenset()
    env: tuple[str, ...] = ()
    hooks: tuple[ToolkitHook, ...] = ()
    foreign_hooks: tuple[Hook, ...] = ()  # those of a vendor's spec that are not the toolkit's


class HostRequirements(Struct, frozen=True):
    """The requirements of a host's devices, by GPU ID or MIG UUID."""

    common: Requirements
    devices: dict[str, Requirements]
    unavailable: dict[str, str] = {}  # with the reason
    warnings: tuple[str, ...] = ()
    source: str = "discovery"


def merged(parts: Iterable[Requirements]) -> Requirements:
    parts = list(parts)
    return Requirements(
        frozenset(node for part in parts for node in part.nodes),
        frozenset(file for part in parts for file in part.files),
        frozenset(link for part in parts for link in part.links),
        tuple(dict.fromkeys(pair for part in parts for pair in part.env)),
        tuple(dict.fromkeys(hook for part in parts for hook in part.hooks)),
        tuple(dict.fromkeys(hook for part in parts for hook in part.foreign_hooks)),
    )


def ancestors(path: str) -> Iterable[str]:
    while path := path.rpartition("/")[0].rstrip("/"):
        yield path


def library_stem(path: str) -> str | None:
    match = _LIBRARY.fullmatch(posixpath.basename(path))
    return match[1] if match else None


def has_cuda(requirements: Requirements) -> bool:
    return any(library_stem(file.path) == "libcuda" for file in requirements.files)
