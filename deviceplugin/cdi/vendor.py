"""Reads a host's requirements from a spec that NVIDIA's toolkit wrote, and checks that they are still true."""

import posixpath
import re

from msgspec.structs import replace

from deviceplugin.cdi.discrete import control_nodes, drm_nodes, own_nodes, safe_to_share
from deviceplugin.cdi.folders import installed_paths, read_spec
from deviceplugin.cdi.lookup import file_at, node_at, with_library_links
from deviceplugin.cdi.requirements import (
    File,
    HostRequirements,
    Link,
    Node,
    Requirements,
    ToolkitHook,
    library_stem,
    merged,
)
from deviceplugin.cdi.spec import Edits, Hook, Mount, Spec, SpecError, validate
from deviceplugin.host.view import HostView, Tree
from deviceplugin.model.inventory import TEGRA, Gpu, Inventory, MigInstance
from deviceplugin.settings.table import CDI_VERSIONS, Settings

VENDOR_KIND = "nvidia.com/gpu"
_MAX_HOPS = 40  # as the kernel
_TOOLKIT_PROGRAMS = ("nvidia-ctk", "nvidia-cdi-hook")
_VERSIONED = re.compile(r"/lib(?:cuda|nvidia-ml)\.so\.(\d{3,}\.[\d.]+)$")
_GPU_NODE = re.compile(r"/dev/nvidia\d+|/dev/nvidia-caps/.*")
_DRM_NODE = re.compile(r"/dev/dri/(card|renderD)\d+")


def vendor_requirements(
    view: HostView, inventory: Inventory, settings: Settings
) -> tuple[HostRequirements | None, list[str]]:
    """The requirements in the first usable spec, and why other specs were passed over."""
    if settings.cdi_source == "discover":
        return None, []
    warnings = []
    for file in map(read_spec, reversed(installed_paths(settings))):
        if file.spec is None:
            warnings.append(f"passing over an unreadable spec: {file.problem}")
        elif file.spec.kind == VENDOR_KIND and not file.spec.is_ours:
            try:
                return _from_spec(view, inventory, settings, file.spec, str(file.path)), warnings
            except SpecError as error:
                problem = f"passing over {file.path}, which is stale or damaged: {error}"
                warnings.append(f"{problem}; regenerate or remove it")
    return None, warnings


def _from_spec(view: HostView, inventory: Inventory, settings: Settings, spec: Spec, source: str) -> HostRequirements:
    validate(replace(spec, cdi_version=CDI_VERSIONS[-1]))  # Its version does not matter: we declare our own.
    mounted = [mount.host_path for edits in spec.all_edits for mount in edits.mounts]
    if "libcuda" not in map(library_stem, mounted):
        raise SpecError("it mounts no libcuda")
    for match in filter(None, map(_VERSIONED.search, mounted)):
        if inventory.driver_version not in (None, match[1]):
            raise SpecError(f"it is for driver {match[1]}, and {inventory.driver_version} is loaded")
    reader = _Reader(view, ipc="disable-ipc-discoverer" not in settings.cdi_feature_flags)
    common = reader.requirements(spec.container_edits, Requirements())
    if inventory.platform == "nvml":
        # Old specs give everybody the right to reconfigure MIG, and one written at boot can predate nvidia-uvm.
        shared = frozenset(node for node in common.nodes if not _GPU_NODE.fullmatch(node.path))
        common = merged([replace(common, nodes=shared), control_nodes(view)])
    by_name = {device.name: device.container_edits for device in spec.devices}

    def device(gpu: Gpu, instance: MigInstance | None) -> Requirements:
        name = next((name for name in _names(gpu, instance, inventory) if name in by_name), None)
        if name is None:
            if gpu.mig_enabled and instance is None:  # the toolkit defines only its instances
                return own_nodes(view, gpu)
            raise SpecError(f"it does not define {instance.uuid if instance else gpu.id}")
        if inventory.platform == "nvml":
            _check_nodes(view, name, by_name[name], gpu, instance)
        return reader.requirements(by_name[name], common)

    devices, unavailable = {}, {}
    for gpu in inventory.gpus:
        for instance in (None, *gpu.instances):
            key = instance.uuid if instance else gpu.id
            try:
                devices[key] = device(gpu, instance)
            except SpecError as error:
                if settings.cdi_source == "auto" and not gpu.fault:  # Discovery then takes over, for every GPU.
                    raise
                unavailable[key] = f"{source} is stale: {error}; regenerate it"
    return HostRequirements(common, devices, unavailable, source=source)


def _names(gpu: Gpu, instance: MigInstance | None, inventory: Inventory) -> list[str]:
    if instance:
        old = f"mig-gpu{gpu.index}-gi{instance.gi}-ci{instance.ci}"
        return [instance.uuid, instance.index, f"mig{instance.index}", old]
    alone = ["all"] if gpu.id == TEGRA and len(inventory.gpus) == 1 else []
    return [gpu.uuid or gpu.id, gpu.id, gpu.index, f"gpu{gpu.index}", *alone]


def _check_nodes(view: HostView, name: str, edits: Edits, gpu: Gpu, instance: MigInstance | None) -> None:
    """Minors and DRM numbers change across boots: an old spec could hand out a neighbour's GPU."""
    paths = {node.path for node in edits.device_nodes}
    listed = set(filter(_GPU_NODE.fullmatch, paths))
    due = {str(gpu.node), *(instance.capability_nodes if instance else ())}
    if listed != due:
        raise SpecError(f"its device {name} has {_words(listed) or 'no node'} in place of {_words(due)}")
    if others := set(filter(_DRM_NODE.fullmatch, paths)) - {node.path for node in drm_nodes(view, gpu).nodes}:
        raise SpecError(f"its device {name} has {_words(others)}, and that GPU does not")


def _words(paths: set[str]) -> str:
    return ", ".join(sorted(paths))


class _Reader:
    """Turns a spec's edits into requirements. It raises SpecError for a path that the host no longer has."""

    def __init__(self, view: HostView, *, ipc: bool) -> None:
        self._view, self._ipc = view, ipc

    def requirements(self, edits: Edits, common: Requirements) -> Requirements:
        nodes = frozenset(self._node(node.path, node.host_path or node.path) for node in edits.device_nodes)
        files = frozenset(
            self._file(mount.container_path, mount.host_path, ipc=_is_ipc(mount))
            for mount in edits.mounts
            if not _is_ipc(mount) or (self._ipc and safe_to_share(*self._locate(mount.host_path)))
        )
        toolkit_hooks, foreign = [], []
        targets: dict[str, str] = {}
        for hook in edits.hooks:
            own = _toolkit_hook(hook)
            if own is None:
                self._locate(hook.path)
                foreign.append(hook)
            elif own.name == "create-symlinks":
                pairs = (word.removeprefix("--link=").partition("::") for word in own.arguments)
                targets |= {path: target for target, _, path in pairs if path.startswith("/")}
            elif own.name == "update-ldcache":  # its folders are worked out again from the mounts
                if match := re.search(r"--ldconfig-path[=\0]([^\0]+)", "\0".join(own.arguments)):
                    toolkit_hooks.append(ToolkitHook(own.name, ("--ldconfig-path", match[1])))
            else:
                toolkit_hooks.append(own)
        known = {node.path: node.host_path for node in nodes | common.nodes}
        known |= {file.path: file.host_path for file in files | common.files}
        links = frozenset(filter(None, (self._link(path, targets, known) for path in targets)))
        env = tuple(pair for pair in edits.env if not pair.startswith("NVIDIA_VISIBLE_DEVICES="))
        requirements = Requirements(nodes, files, links, env, tuple(toolkit_hooks), tuple(foreign))
        return with_library_links(self._view.driver, requirements)

    def _locate(self, host_path: str) -> tuple[Tree, str]:
        # A spec made inside a driver container, or copied with the driver, has paths relative to its root.
        own = self._view.dev if host_path.startswith("/dev/") else self._view.driver
        for tree in (own, self._view.dev, self._view.host):
            for path in (host_path.removeprefix(tree.on_host.rstrip("/")), host_path):
                if path.startswith("/") and tree.resolve(path):
                    return tree, path
        raise SpecError(f"{host_path} does not exist")

    def _node(self, path: str, host_path: str) -> Node:
        node = node_at(*self._locate(host_path), inside=path)
        if node is None:
            raise SpecError(f"{host_path} is no device node")
        return node

    def _file(self, path: str, host_path: str, *, ipc: bool) -> File:
        (file,) = file_at(*self._locate(host_path), inside=path, ipc=ipc).files
        return file

    def _link(self, path: str, targets: dict[str, str], known: dict[str, str]) -> Link | None:
        final = path
        for _ in range(_MAX_HOPS):
            if final not in targets:
                break
            final = posixpath.normpath(posixpath.join(posixpath.dirname(final), targets[final]))
        driver = self._view.driver
        if final in known:
            return Link(path, targets[path], known[final])
        real = driver.resolve(final)
        return Link(path, targets[path], driver.host_path(real), driver.is_folder(real)) if real else None


def _is_ipc(mount: Mount) -> bool:
    """Any other mount is read-only whatever its options, so that a mistake there cannot make the driver writable."""
    return mount.container_path.endswith(("/socket", "/nvidia-mps"))


def _toolkit_hook(hook: Hook) -> ToolkitHook | None:
    words = hook.args[2:] if hook.args[1:2] == ("hook",) else hook.args[1:]
    return ToolkitHook(words[0], words[1:]) if words and posixpath.basename(hook.path) in _TOOLKIT_PROGRAMS else None
