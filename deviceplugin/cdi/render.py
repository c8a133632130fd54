"""Turns requirements into a spec. It is pure, and does not depend on where the requirements came from."""

import functools
import posixpath
import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.cdi.requirements import File, Link, Node, Requirements, ToolkitHook, ancestors, library_stem
from deviceplugin.cdi.spec import MARK, Device, DeviceNode, Edits, Hook, Mount, Spec, SpecError, allows, finished
from deviceplugin.host.layouts import TRIPLET
from deviceplugin.model.inventory import Toolkit
from deviceplugin.settings.table import Settings

# Stops NVIDIA's runtime from acting on the image's own value, which is often "all".
NO_RUNTIME_INJECTION = "NVIDIA_VISIBLE_DEVICES=void"
# Where Debian-style and Red Hat-style linkers look without a cache.
_DEFAULT_LIBRARY_FOLDERS = (f"/usr/lib/{TRIPLET}", "/usr/lib64")
# Images built on NVIDIA's CUDA base have this folder in LD_LIBRARY_PATH, which the linker reads before its cache.
_CUDA_IMAGE_FOLDER = "/usr/local/nvidia/lib64"
# What such an image's cuda-compat package can hold. The set must come from one driver, so all of it is overridden.
_IN_CUDA_COMPAT = r"libcuda(debugger)?|libnvidia-(ptxjitcompiler|nvvm\d*|gpucomp|tileiras|pkcs11.*)"
_READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
_IPC = ("nosuid", "nodev", "rbind", "rprivate", "noexec")
_HOOK_ORDER = ("create-symlinks", "enable-cuda-compat", "update-ldcache")
# The first toolkit version that has each hook.
_SINCE = {
    "create-symlinks": (),
    "update-ldcache": (),
    "chmod": (),
    "enable-cuda-compat": (1, 17, 5),
    "disable-device-node-modification": (1, 18, 0),
}
_IGNORES_UNKNOWN_HOOKS_SINCE = (1, 18, 0)
_CUDA_VERSION_FLAG_SINCE = (1, 19, 0)
# This hook writes below /etc/nvidia, and so aborts pods that mount a ConfigMap there.
_NEVER = "update-application-profile"


class Style(Struct, frozen=True):
    """Which hooks and which features of CDI a spec may use."""

    toolkit: Toolkit | None  # None: mounts alone
    disabled_hooks: frozenset[str]
    cap: str  # the highest CDI version
    additional_gids: bool
    prefer_host_libcuda: bool

    @classmethod
    def choose(cls, settings: Settings, toolkit: Toolkit | None, default_cap: str = "0.5.0") -> "Style":
        if settings.cdi_hooks == "toolkit" and toolkit is None:
            raise SpecError(
                f"--cdi-hooks is toolkit, but the host has no {settings.hook_path or 'container toolkit'}",
                "set --nvidia-cdi-hook-path, or use --cdi-hooks none",
            )
        return cls(
            toolkit if settings.allows_hooks else None,
            frozenset(settings.cdi_disable_hooks),
            default_cap if settings.cdi_max_version == "auto" else settings.cdi_max_version,
            "no-additional-gids-for-device-nodes" not in settings.cdi_feature_flags,
            settings.cdi_prefer_host_libcuda,
        )

    def runs(self, hook: ToolkitHook) -> bool:
        if self.toolkit is None or hook.name in self.disabled_hooks or hook.name == _NEVER:
            return False
        by_cuda_version = any(word.startswith("--host-cuda-version") for word in hook.arguments)
        since = _CUDA_VERSION_FLAG_SINCE if by_cuda_version else _SINCE.get(hook.name, _IGNORES_UNKNOWN_HOOKS_SINCE)
        return (self.toolkit.version or ()) >= since


class Rendered(Struct, frozen=True):
    """A valid spec, with warnings about what it leaves out."""

    spec: Spec
    warnings: tuple[str, ...]


def render(
    kind: str, common: Requirements, devices: Mapping[str, Requirements], style: Style, env: tuple[str, ...]
) -> Rendered:
    warnings = []
    if not allows(style.cap, "0.5.0") and (numbered := [name for name in devices if name[0].isdigit()]):
        problem = f"CDI {style.cap} has no device names like {numbered[0]!r}"
        devices = {name: requirements for name, requirements in devices.items() if name not in numbered}
        if not devices:
            raise SpecError(problem, "raise --cdi-max-version to 0.5.0")
        warnings.append(f"{problem}, so they are left out")
    if style.additional_gids and not allows(style.cap, "0.7.0"):
        gids = sorted({gid for requirements in (common, *devices.values()) for gid in _gids(requirements)})
        if gids:
            warnings.append(
                f"CDI {style.cap} cannot add the device nodes' groups to a container; where a process changes "
                f"its user, set supplementalGroups: {gids} (Docker: --group-add), or raise --cdi-max-version to 0.7.0"
            )
    shared = _edits(common, style)
    own = {requirements: _edits(requirements, style) for requirements in set(devices.values())}
    named = tuple(Device(name, own[requirements]) for name, requirements in devices.items())
    spec = Spec(style.cap, kind, named, replace(shared, env=(*shared.env, *env, MARK)))
    return Rendered(finished(spec), tuple(warnings))


def _gids(requirements: Requirements) -> set[int]:
    """The groups that may read or write a node where others may not."""
    return {node.gid for node in requirements.nodes if node.gid and (node.mode >> 3) & ~node.mode & 0o006}


@functools.lru_cache(maxsize=64)  # Each claim's spec needs the driver's edits again, and those of its GPUs.
def _edits(requirements: Requirements, style: Style) -> Edits:
    """Hooks make the links and update the linker's cache. Where a hook cannot run, further mounts do its job."""
    nodes = {node.path: node for node in sorted(requirements.nodes)}
    files = {file.path: file for file in sorted(requirements.files)}
    named: list[File | Link] = [*files.values(), *sorted(requirements.links)]
    folders = {file.path for file in requirements.files if file.folder}
    folders |= {link.path for link in requirements.links if link.folder}

    def is_vacant(path: str) -> bool:
        # A mounted folder is read-only and brings its own links.
        return path not in files and path not in nodes and folders.isdisjoint(ancestors(path))

    links = list({link.path: link for link in sorted(requirements.links) if is_vacant(link.path)}.values())
    libraries = [item for item in named if not item.folder and library_stem(item.path)]
    library_folders = dict.fromkeys(posixpath.dirname(f.path) for f in libraries if isinstance(f, File))
    hooks = [hook for hook in requirements.hooks if hook.name != "update-ldcache"]
    cache_options = next((hook.arguments for hook in requirements.hooks if hook.name == "update-ldcache"), ())

    make_links = ToolkitHook("create-symlinks", tuple(w for k in links for w in ("--link", f"{k.target}::{k.path}")))
    if links and style.runs(make_links):
        hooks.append(make_links)
    else:
        by_host_path = {node.host_path: node for node in requirements.nodes}
        for link in links:
            if link.host_path in by_host_path:
                nodes[link.path] = replace(by_host_path[link.host_path], path=link.path)
            else:
                files[link.path] = File(link.path, link.host_path, link.folder)

    folder_options = (word for folder in library_folders for word in ("--folder", folder))
    update_cache = ToolkitHook("update-ldcache", (*cache_options, *folder_options))
    if libraries and style.runs(update_cache):
        hooks.append(update_cache)
        cuda_folder = next((posixpath.dirname(item.path) for item in libraries if _is_cuda(item)), None)
    else:
        linked = {link.path for link in links}
        for library in libraries:
            for path in _places_without_cache(library.path, style):
                if is_vacant(path) and path not in linked:
                    files[path] = File(path, library.host_path)
        folder = _CUDA_IMAGE_FOLDER if style.prefer_host_libcuda else _DEFAULT_LIBRARY_FOLDERS[0]
        cuda_folder = folder if any(map(_is_cuda, libraries)) else None
    # Triton asks `ldconfig -p`, which does not list a mount, and which many images lack.
    env = (*requirements.env, f"TRITON_LIBCUDA_PATH={cuda_folder}") if cuda_folder else requirements.env

    with_gids = style.additional_gids and allows(style.cap, "0.7.0")
    # Python 3.10 makes a new empty tuple from a generator, and msgspec leaves out only the default itself.
    return Edits(
        env,
        tuple(_node(node, style) for node in nodes.values()) or (),
        tuple(Mount(f.host_path, f.path, _IPC if f.ipc else _READ_ONLY) for f in sorted(files.values())) or (),
        _hooks(hooks, style) + (requirements.foreign_hooks if style.toolkit else ()),
        tuple(sorted(_gids(requirements))) if with_gids else (),
    )


def _is_cuda(library: File | Link) -> bool:
    return library.path.endswith("/libcuda.so.1")


def _places_without_cache(library: str, style: Style) -> list[str]:
    name = library.rpartition("/")[2]
    places = [f"{folder}/{name}" for folder in _DEFAULT_LIBRARY_FOLDERS]
    if style.prefer_host_libcuda and re.fullmatch(_IN_CUDA_COMPAT, name.partition(".so")[0]):
        places.append(f"{_CUDA_IMAGE_FOLDER}/{name}")
    return places


def _node(node: Node, style: Style) -> DeviceNode:
    """Leaves the numbers to the runtime, which reads them at each start, unless the version cannot."""
    plain = DeviceNode(path=node.path, file_mode=node.mode, gid=node.gid or None)
    if node.host_path == node.path:
        return plain
    if allows(style.cap, "0.5.0"):
        return replace(plain, host_path=node.host_path)
    return replace(plain, type=node.type, major=node.major, minor=node.minor)


def _hooks(hooks: list[ToolkitHook], style: Style) -> tuple[Hook, ...]:
    if style.toolkit is None:
        return ()
    path = style.toolkit.hook_path
    command = ("nvidia-ctk", "hook") if posixpath.basename(path) == "nvidia-ctk" else ("nvidia-cdi-hook",)
    ordered = sorted(hooks, key=lambda hook: (*_HOOK_ORDER, hook.name).index(hook.name))
    return tuple(
        Hook("createContainer", path, (*command, hook.name, *hook.arguments), ("NVIDIA_CTK_DEBUG=false",))
        for hook in ordered
        if style.runs(hook)
    )
