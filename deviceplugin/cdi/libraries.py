"""The names by which a driver's libraries are loaded."""

import posixpath
import re
from collections import defaultdict

from deviceplugin.cdi.requirements import Link, Requirements, links_from, merged
from deviceplugin.host.view import Tree

_LIBRARY = re.compile(r"(lib.+?)\.so(\..*)?")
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


def library_stem(path: str) -> str | None:
    match = _LIBRARY.fullmatch(posixpath.basename(path))
    return match[1] if match else None


def has_cuda(requirements: Requirements) -> bool:
    return any(library_stem(file.path) == "libcuda" for file in requirements.files)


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
