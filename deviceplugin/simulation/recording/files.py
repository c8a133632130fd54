"""Recording the files that gpuplug looks at, and laying them out again."""

import contextlib
import glob
import os
import posixpath
import stat

from csvdiscovery import CannotLookError
from deviceplugin.gpu import pci
from deviceplugin.gpu.tegra import RELEASE_FILE, has_jetson_files
from deviceplugin.gpu.tegra_nvmap import NVMAP_FOLDER, ClientList, read_nvmap
from deviceplugin.host import view as host_view
from deviceplugin.host.layouts import LINKER_CACHES
from deviceplugin.host.library import NVML_LIBRARY, cached_paths
from deviceplugin.settings.table import DEFAULT_HOOK_PATH, Settings
from deviceplugin.simulation.elf import shared_library
from deviceplugin.simulation.recording.format import Entry, Recording
from deviceplugin.simulation.tree import Folder, Regular, Special, Symlink, Tree, program

_MODULE_VERSION = "/proc/driver/nvidia/version"
# Named one by one, because their neighbours hold serial numbers and UUIDs.
_KERNEL_FILES = (
    _MODULE_VERSION,
    "/proc/devices",
    "/proc/driver/nvidia-caps/mig-minors",
    "/proc/driver/nvidia/capabilities/gpu*/mig/gi*/access",
    "/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*/access",
    "/sys/class/dmi/id/product_name",
    "/sys/devices/soc0/family",
    "/sys/module/firmware_class/parameters/path",
)
_JETSON_SENSORS = (
    *(f"/sys/class/devfreq/*/{name}" for name in ("cur_freq", "device/load", "device/of_node/name")),
    *(f"/sys/devices/virtual/thermal/thermal_zone*/{name}" for name in ("type", "temp")),
    *(f"/sys/class/hwmon/hwmon*/{name}" for name in ("name", "in?_label", "in?_input", "curr?_input")),
    *(f"/sys/bus/i2c/drivers/ina3221x/*/iio:device*/{name}" for name in ("rail_name_?", "in_power?_input")),
)
_MEMINFO = "/proc/meminfo"
_PCI_FILES = ("vendor", "device", "class", "numa_node", "sriov_numvfs", "driver", "iommu_group", "drm/*")
_PCI_SUBSYSTEM_FILES = ("subsystem_vendor", "subsystem_device")


def capture(view: host_view.HostView, settings: Settings) -> dict[str, Entry]:
    """Call after discovery and the CDI writer have used `view`: of the driver, only what they asked for is taken."""
    view.dev.glob("/dev/nvidia*/*")
    view.dev.glob("/dev/nvidia*")
    view.dev.resolve("/dev/iommu")
    patterns = list(_KERNEL_FILES)
    for address in pci.gpus_on_bus(view):
        patterns += [f"{pci.DEVICES}/{address}/{name}" for name in (*_PCI_FILES, *_PCI_SUBSYSTEM_FILES)]
        patterns.append(f"{pci.DRIVERS}/{pci.NVIDIA}/{address}")
    kernel = host_view.Tree(view.kernel.folder, "/")
    texts = {path: view.kernel_text(path) for pattern in patterns for path in kernel.glob(pattern)}
    if has_jetson_files(view, settings.csv_dir):
        texts |= _jetson_sensors(view, kernel) | _jetson_memory(view)
    # The banner names the user and the host that built the module.
    texts[_MODULE_VERSION] = f"NVRM version: NVIDIA UNIX Kernel Module  {view.module_version()}  Release Build"

    found = _entries(view.driver, _driver_texts(view.driver, settings))
    found |= {path: entry for path, entry in _entries(view.dev, {}).items() if f"{path}/".startswith("/dev/")}
    found |= _entries(kernel, {kernel.resolve(path): f"{text}\n" for path, text in texts.items()})
    return dict(sorted(found.items()))


def _jetson_sensors(view: host_view.HostView, kernel: host_view.Tree) -> dict[str, str]:
    texts = {}
    for pattern in _JETSON_SENSORS:
        for path in kernel.glob(pattern):
            with contextlib.suppress(CannotLookError):  # A sensor fails while its part of the chip is powered down.
                texts[path] = view.kernel_text(path)
    return texts


def _jetson_memory(view: host_view.HostView) -> dict[str, str]:
    """Only the totals, because nvmap's rows have the names of processes."""
    clients = read_nvmap(view)
    if not isinstance(clients, ClientList):
        return {}
    board = view.kernel_text(_MEMINFO).partition("\n")[0]
    lists = {f"{NVMAP_FOLDER}/{name}": f"total {clients.total_bytes >> 10}K" for name in ("clients", "maps")}
    return lists | {_MEMINFO: board}


def _driver_texts(driver: host_view.Tree, settings: Settings) -> dict[str | None, str]:
    lists = driver.glob(f"{glob.escape(settings.csv_dir)}/*.csv")
    texts = {path: (driver.read(path) or b"").decode(errors="replace") for path in (*lists, RELEASE_FILE)}
    for cache in LINKER_CACHES:  # the other entries would tell what else the host has installed
        paths = [path for name in ("libcuda.so.1", NVML_LIBRARY) for path in cached_paths(driver, cache, name)]
        texts[cache] = "\0".join(["", *paths, ""])
    return {driver.resolve(path): text for path, text in texts.items()}


def _entries(tree: host_view.Tree, texts: dict[str | None, str]) -> dict[str, Entry]:
    found = {}
    for path, status in tree.visited().items():
        mode = status.st_mode & 0o777
        if stat.S_ISLNK(status.st_mode):
            found[path] = Entry("link", target=os.readlink(tree.local(path)))
        elif stat.S_ISDIR(status.st_mode):
            found[path] = Entry("folder")
        elif tree.is_node(path):
            found[path] = Entry("node", minor=os.minor(status.st_rdev), mode=mode, gid=status.st_gid)
        else:
            found[path] = Entry("file", text=texts.get(path, ""), mode=mode)
    found.pop("/", None)
    return found


def tree_of(recording: Recording) -> Tree:
    tree: Tree = {path: _laid_out(path, entry) for path, entry in recording.files.items()}
    own: Tree = {"/proc/sys/kernel/random/boot_id": Regular(b"recorded\n")}
    if recording.toolkit:
        own[DEFAULT_HOOK_PATH] = program(f"NVIDIA Container Toolkit CLI version {recording.toolkit}")
    # Writing below a recorded link could lead anywhere.
    no_folders = tuple(f"{path}/" for path, entry in recording.files.items() if entry.type != "folder")
    return tree | {path: entry for path, entry in own.items() if not path.startswith(no_folders)}


def _laid_out(path: str, entry: Entry) -> Regular | Symlink | Special | Folder:
    """No recorded content is ever executable."""
    match entry.type:
        case "folder":
            return Folder()
        case "link":
            return Symlink(entry.target)
        case "node":
            return Special(entry.minor, entry.mode, entry.gid)
    name = posixpath.basename(path)
    if ".so" in name and not entry.text:
        return Regular(shared_library(name, {}), 0o755)
    if entry.mode & 0o100 and not entry.text:
        return Regular(b"#!/bin/sh\necho 'a recording has no programs'\nexit 1\n", 0o755)
    return Regular(entry.text.encode(errors="replace"))
