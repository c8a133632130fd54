"""The host's file system, as far as this process can see it."""

import os
import posixpath
import re
import stat

from csvdiscovery import Root
from csvdiscovery.errors import raise_unless_absent
from deviceplugin.host.layouts import DRIVER_ROOTS
from deviceplugin.host.library import NVML_LIBRARY, find_library
from deviceplugin.settings.table import Settings


class Tree(Root):
    """A root that also knows where the host has it."""

    def __init__(self, folder: str, on_host: str) -> None:
        super().__init__(folder)
        self.on_host = on_host

    def host_path(self, real_path: str) -> str:
        return self.on_host.rstrip("/") + real_path

    def has_host_path(self, host_path: str) -> bool:
        prefix = self.on_host.rstrip("/")
        return host_path.startswith(f"{prefix}/") and self.resolve(host_path[len(prefix) :]) is not None

    def has_real_path(self, host_path: str, *, node: bool) -> bool:
        """Whether it exists with no link on the way, and is a device node if it has to be."""
        path = host_path[len(self.on_host.rstrip("/")) :]
        return self.host_path(path) == host_path and self.resolve(path) == path and (not node or self.is_node(path))

    def visited(self) -> dict[str, os.stat_result]:
        """All that exists of what has been asked for so far, with the links and folders on the way."""
        return {path: status for path, status in self._statuses.items() if status}


def _is_folder(path: str) -> bool:
    """A mount that cannot be examined must not pass for none, or we would search our own container instead."""
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except PermissionError:  # the search inside it notes what is closed
        return True
    except OSError as error:
        raise_unless_absent(error, path)
        return False


def host_root(settings: Settings) -> str:
    """Where this process finds the host's `/`."""
    mounted = settings.driver_root in ("", "/") and _is_folder(settings.container_driver_root)
    return settings.host_root or (settings.container_driver_root if mounted else "/")


class HostView:
    """A snapshot of the driver's, the device nodes', the host's and the kernel's trees.

    Making one, and each question to it, raises CannotLookError for a path that cannot be examined.
    """

    def __init__(self, settings: Settings) -> None:
        self.host = Tree(host_root(settings), "/")
        self.kernel = Root(settings.kernel_root)
        self._searched: list[Tree] = []
        self._module = self.module_version()

        driver_root, mounted = posixpath.normpath(settings.driver_root or "/"), settings.container_driver_root
        folder = mounted if _is_folder(mounted) else self._through_host(driver_root)
        # Without the driver root, only what NVIDIA's runtime put into our own container can be seen.
        self.driver_visible = folder is not None
        self.driver = Tree(folder or "/", driver_root)
        if not settings.driver_root:
            self.driver = self._find_driver(self.driver)
            folder, driver_root = self.driver.folder, self.driver.on_host

        dev_root = posixpath.normpath(settings.dev_root or driver_root)
        dev_folder = folder if dev_root == driver_root else self._through_host(dev_root)
        if dev_folder and _is_folder(f"{dev_folder}/dev"):
            self.dev = Tree(dev_folder, dev_root)
        else:
            self.dev = self.host if self.host.is_folder("/dev") else Tree("/", "/")

    def changed(self) -> bool:
        """Whether a new view could give other answers."""
        if not self.driver_visible or (self._searched and self.module_version() != self._module):
            return True
        return any(root.changed() for root in (self.driver, self.dev, self.host, *self._searched))

    def denied(self) -> str | None:
        """A message about what was closed to us. Add it to any report of something missing, which may be there."""
        roots = self.driver, self.dev, self.host, self.kernel, *self._searched
        paths = sorted({path for root in roots for path in root.denied.copy()})
        if not paths:
            return None
        more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
        return f"{paths[0]}{more} cannot be examined: Permission denied; run as root, or in a privileged pod"

    def has_host_path(self, host_path: str) -> bool:
        return any(tree.has_host_path(host_path) for tree in (self.driver, self.dev, self.host))

    def has_real_path(self, host_path: str, *, node: bool = False) -> bool:
        return any(tree.has_real_path(host_path, node=node) for tree in (self.driver, self.dev, self.host))

    def kernel_text(self, path: str) -> str:
        """A file of sysfs or procfs, never cached; empty if it is missing."""
        try:
            with open(self.kernel.local(path), encoding="utf-8", errors="replace") as file:
                return file.read().strip()
        except OSError as error:
            self.kernel.note_failure(error, path)
            return ""

    def boot_id(self) -> str:
        return self.kernel_text("/proc/sys/kernel/random/boot_id")

    def module_version(self) -> str | None:
        """The version of the loaded kernel module, if there is one."""
        match = re.search(r"\s(\d+\.\d+(\.\d+)?)\s", self.kernel_text("/proc/driver/nvidia/version"))
        return match[1] if match else None

    def _find_driver(self, top: Tree) -> Tree:
        """The first root whose NVML fits the loaded module, else the first that has one, else the host's `/`."""
        with_nvml = []
        for root in DRIVER_ROOTS:
            if (folder := self._through_host(root)) is None:
                continue
            tree = top if root == "/" else Tree(folder, root)
            if library := find_library(tree, NVML_LIBRARY):
                if self._module and library.endswith(f".so.{self._module}"):
                    return tree
                with_nvml.append(tree)
            self._searched.append(tree)
        return with_nvml[0] if with_nvml else top

    def _through_host(self, host_path: str) -> str | None:
        real = self.host.resolve(host_path)
        return self.host.local(real) if real else None
