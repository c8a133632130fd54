"""A host to generate specs for, and what a runtime would make of them."""

import json
import posixpath
import re
from pathlib import Path
from unittest import mock

import pynvml
from msgspec.structs import replace

from csvdiscovery import DEFAULT_FOLDER, parse
from deviceplugin.cdi.generate import generate
from deviceplugin.cdi.spec import encode
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.host.layouts import TRIPLET
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, Gpu, Inventory
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.tree import Regular, Special, Symlink, lay_out

LIB = f"/usr/lib/{TRIPLET}"
DRIVER = "570.124.06"
FILE = Regular(b"x")
JETSON = Inventory(platform="tegra", gpus=(Gpu(id=TEGRA, index="0"),))


class Rig:
    """A host in `folder/host`, seen as from a pod that has it mounted. Without a name, the host is empty."""

    def __init__(self, folder, host=None):
        self.root = folder / "host"
        self.host = SimulatedHost(host, self.root) if host else None
        self.root.mkdir(exist_ok=True)
        self.static, self.dynamic = folder / "etc-cdi", folder / "run-cdi"
        self.static.mkdir()
        self.dynamic.mkdir()
        self.settings = Settings(
            container_driver_root=str(self.root),
            kernel_root=str(self.root),
            cdi_dir=str(self.dynamic),
            cdi_static_dir=str(self.static),
            kubelet_socket=str(folder / "kubelet.sock"),
        )

    def add(self, tree):
        lay_out(self.root, tree)

    def path(self, name):
        return self.root / name.lstrip("/")

    def inventory(self, settings=None):
        settings = settings or self.settings
        # pynvml remembers the functions of the first library that it is given.
        with mock.patch.multiple(pynvml, _nvmlGetFunctionPointer_cache={}, nvmlLib=None):
            return Discovery(self.host.load_library).scan(HostView(settings), settings)

    def generate(self, inventory=None, kind="nvidia.com/gpu", **changes):
        """The spec as a runtime reads it, and the warnings as one text."""
        settings = replace(self.settings, **changes)
        rendered = generate(HostView(settings), inventory or self.inventory(settings), settings, kind)
        return json.loads(encode(rendered.spec)), "\n".join(rendered.warnings)


def names(spec):
    return [device["name"] for device in spec["devices"]]


def items(spec, field):
    every = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
    return [item for edits in every for item in edits.get(field, ())]


def host_paths(spec):
    nodes = [node.get("hostPath", node["path"]) for node in items(spec, "deviceNodes") if "major" not in node]
    return {*nodes, *(m["hostPath"] for m in items(spec, "mounts")), *(h["path"] for h in items(spec, "hooks"))}


class Container:
    """The result of asking for one device, with the two hooks that change files carried out."""

    def __init__(self, spec, name):
        (device,) = (device for device in spec["devices"] if device["name"] == name)
        spec = spec | {"devices": [device]}
        self.env = items(spec, "env")
        self.nodes = {node["path"]: node for node in items(spec, "deviceNodes")}
        self.mounts = {mount["containerPath"]: mount for mount in items(spec, "mounts")}
        self.hooks = {}
        for hook in items(spec, "hooks"):
            hook_name, *arguments = hook["args"][2 if hook["args"][1] == "hook" else 1 :]
            self.hooks.setdefault(hook_name, []).extend(arguments)
        self.links = dict(word.split("::")[::-1] for word in self.hooks.get("create-symlinks", [])[1::2])

    def source(self, path):
        """The host's file behind a path."""
        for _ in range(10):
            if path in self.links:
                path = posixpath.normpath(posixpath.join(posixpath.dirname(path), self.links[path]))
        if path in self.nodes:
            return self.nodes[path].get("hostPath", path)
        return self.mounts[path]["hostPath"] if path in self.mounts else None

    def load(self, library):
        """What Debian's and Red Hat's linkers find: one item, if they agree."""
        cached = self.hooks.get("update-ldcache", [])[1::2]
        found = ((self.source(f"{folder}/{library}") for folder in (*cached, own)) for own in (LIB, "/usr/lib64"))
        return {next(filter(None, sources), None) for sources in found}


def tree_from_lists(files):
    """A board that has all that the lists name. A `sym` points at the listed library that is named like it."""
    entries = [entry for file in files for entry in parse(file.read_bytes())[0]]
    libraries = [path for kind, path in entries if kind == "lib"]
    tree = {f"{DEFAULT_FOLDER}/{file.name}": Regular(file.read_bytes()) for file in files}
    for kind, pattern in entries:
        path = pattern.replace("*", "0")
        stem = re.sub(r"(\.so).*", r"\1", Path(path).name)
        target = next((other for other in libraries if Path(other).name.startswith(stem) and other != path), None)
        if kind == "dir":
            tree[f"{path}/content"] = FILE
        else:
            tree[path] = Special(1) if kind == "dev" else Symlink(target) if kind == "sym" and target else FILE
    folders = {str(parent) for path in tree for parent in Path(path).parents}
    return {path: entry for path, entry in tree.items() if path not in folders}
