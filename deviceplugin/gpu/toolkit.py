"""Whether the host has NVIDIA's container toolkit, and which version."""

import functools
import posixpath
import re
import subprocess
from collections.abc import Iterator

from csvdiscovery import Root
from deviceplugin.host.files import FileIdentity, identity
from deviceplugin.host.layouts import TOOLKIT_FOLDERS
from deviceplugin.host.view import HostView, Tree
from deviceplugin.model.inventory import Toolkit
from deviceplugin.settings.table import DEFAULT_HOOK_PATH, Settings

_HOOK, _CTK = "nvidia-cdi-hook", "nvidia-ctk"


def find_toolkit(view: HostView, settings: Settings) -> Toolkit | None:
    for tree, path in _candidates(view, settings.hook_path):
        if tree.is_file(path):
            # The name of a link says how the program is called, so it is kept where the host can follow the link.
            on_host = path if tree.on_host == "/" else tree.host_path(tree.resolve(path) or path)
            return Toolkit(on_host, find_version(tree, path))
    return None


def has_nvidia_runtime(view: HostView) -> bool:
    """Whether NVIDIA's container runtime or its OCI hook is installed, be it in use or not."""
    return any(view.host.glob(f"{folder}/nvidia-container-runtime*") for folder in TOOLKIT_FOLDERS)


def _candidates(view: HostView, given: str) -> Iterator[tuple[Tree, str]]:
    if given not in ("", DEFAULT_HOOK_PATH):
        yield view.host, given
        return
    # NVIDIA's default stands for the toolkit in /usr/bin, of whose programs the hook is the newer.
    usual = posixpath.dirname(DEFAULT_HOOK_PATH)
    folders = [usual] if given else TOOLKIT_FOLDERS
    for tree, folder in [(view.driver, usual), *((view.host, folder) for folder in folders)]:
        yield tree, f"{folder}/{_HOOK}"
        yield tree, f"{folder}/{_CTK}"


def find_version(tree: Root, path: str) -> tuple[int, ...] | None:
    """The GPU Operator's programs can be shell wrappers with host paths, which do not run in a pod."""
    folder = posixpath.dirname(path)
    for candidate in (path, f"{path}.real", f"{folder}/{_HOOK}", f"{folder}/{_CTK}"):
        real = tree.resolve(candidate)
        if real and (version := _version(tree.local(real), identity(tree.local(real)))):
            return version
    return None


@functools.lru_cache(maxsize=8)
def _version(program: str, _identity: FileIdentity | None) -> tuple[int, ...] | None:
    try:
        output = subprocess.check_output(
            [program, "--version"], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=5
        )
    except (OSError, subprocess.SubprocessError):
        return None
    match = re.search(rb"version v?(\d+)\.(\d+)\.(\d+)", output)
    return tuple(map(int, match.groups())) if match else None
