"""What a container needs, before it is decided whether hooks or mounts provide it."""

import os
import stat
from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.cdi.spec import Hook
from deviceplugin.host.view import Tree

_NODE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}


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


def node_at(tree: Tree, path: str, inside: str | None = None) -> Node | None:
    real, status = tree.resolve(path), tree.stat(path)
    if not (real and status and tree.is_node(path)):
        return None
    return Node(
        path=inside or path,
        host_path=tree.host_path(real),
        type=_NODE_TYPES[stat.S_IFMT(status.st_mode)],
        major=os.major(status.st_rdev),
        minor=os.minor(status.st_rdev),
        mode=status.st_mode & 0o777,
        gid=status.st_gid,
    )


def nodes_at(tree: Tree, *patterns: str) -> Requirements:
    found = (node_at(tree, path) for pattern in patterns for path in tree.glob(pattern))
    return Requirements(nodes=frozenset(filter(None, found)))


def file_at(tree: Tree, path: str, inside: str | None = None, *, ipc: bool = False) -> Requirements:
    """A file or folder, at `inside` or else at its real path; nothing if it is missing."""
    real = tree.resolve(path)
    if not real:
        return Requirements()
    return Requirements(files=frozenset({File(inside or real, tree.host_path(real), tree.is_folder(real), ipc)}))


def links_from(tree: Tree, path: str) -> Requirements:
    """Each link between `path` and what it finally names."""
    final, folder = tree.host_path(tree.resolve(path) or path), tree.is_folder(path)
    return Requirements(links=frozenset(Link(hop.path, hop.target, final, folder) for hop in tree.hops(path)))


def ancestors(path: str) -> Iterable[str]:
    while path := path.rpartition("/")[0].rstrip("/"):
        yield path
