"""Looks up paths on the host as requirements: device nodes, files, and the links by which libraries are loaded."""

import os
import posixpath
import stat
from collections import defaultdict

from deviceplugin.cdi.requirements import File, Link, Node, Requirements, library_stem, merged
from deviceplugin.host.view import Tree

_NODE_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b", stat.S_IFIFO: "p"}
# Links that programs rely on whether or not the host has them. None stands for the library's file.
_ALWAYS: dict[str, dict[str, str | None]] = {
    "libcuda": {"libcuda.so.1": None, "libcuda.so": "libcuda.so.1"},
    "libnvidia-opticalflow": {
        "libnvidia-opticalflow.so.1": None,
        "libnvidia-opticalflow.so": "libnvidia-opticalflow.so.1",
    },
    "libGLX_nvidia": {"libGLX_indirect.so.0": None},
    "libnvidia-allocator": {"libnvidia-allocator.so.1": None, "gbm/nvidia-drm_gbm.so": "../libnvidia-allocator.so.1"},
    "libglxserver_nvidia": {"libglxserver_nvidia.so": None},
    "libnvidia-vulkan-producer": {"libnvidia-vulkan-producer.so": None},
}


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


def with_library_links(tree: Tree, requirements: Requirements) -> Requirements:
    """Adds the host's links beside each library, and the ones that are always made."""
    libraries = [file for file in sorted(requirements.files) if not file.folder and library_stem(file.path)]
    siblings: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for folder in {posixpath.dirname(file.path) for file in libraries}:
        for name in tree.names(folder):
            siblings[folder, library_stem(name)].append(posixpath.join(folder, name))

    found = [requirements]
    for file in libraries:
        candidates = siblings[posixpath.dirname(file.path), library_stem(file.path)]
        found += [links_from(tree, p) for p in candidates if p != file.path and tree.resolve(p) == file.path]
    requirements = merged(found)

    taken = {link.path for link in requirements.links} | {file.path for file in requirements.files}
    added = set()
    for file in libraries:
        folder, own_name = posixpath.split(file.path)
        for name, target in _ALWAYS.get(library_stem(file.path) or "", {}).items():
            if (path := posixpath.join(folder, name)) not in taken:
                taken.add(path)
                added.add(Link(path, target or own_name, file.host_path))
    return merged([requirements, Requirements(links=frozenset(added))])
