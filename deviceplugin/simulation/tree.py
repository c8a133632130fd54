"""The `/dev`, `/sys`, `/proc` and driver files of a simulated host."""

import contextlib
import os
import posixpath
import shlex
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from csvdiscovery import DEFAULT_FOLDER
from deviceplugin.errors import BadInputError
from deviceplugin.gpu.pci import DEVICES, DRIVERS, NVIDIA, VFIO, is_vfio
from deviceplugin.host.files import make_folder
from deviceplugin.host.layouts import TRIPLET
from deviceplugin.model.inventory import pci_address
from deviceplugin.simulation.elf import shared_library
from deviceplugin.simulation.jetson_sensors import sensor_files
from deviceplugin.simulation.machine import COMPANION_DRIVERS, Card, Companion, Machine, SharedState

# Reserved for local use. With NVIDIA's own 195, a simulated node would open a real GPU.
MAJOR = 60
_VIDEO_GROUP = 44
_FIRST_HOT_PLUG_PLACE = 32
_FIRST_COMPANION = 4000  # for the numbers of its VFIO device and its own IOMMU group
_CAPABILITIES = "/proc/driver/nvidia/capabilities"
_DEVICE_IDS = {(7, 0): 0x1DB8, (7, 5): 0x1EB8, (8, 0): 0x20B0, (8, 9): 0x26B9, (9, 0): 0x2330}  # by compute capability
_PCI_IDS = {  # the device and its subsystem, by the GPU's name
    "Tesla V100-SXM3-32GB": (0x1DB8, 0x12AB),
    "Tesla T4": (0x1EB8, 0x12A2),
    "NVIDIA A100-SXM4-40GB": (0x20B0, 0x134F),
    "NVIDIA A100-PCIE-40GB": (0x20F1, 0x145F),
    "NVIDIA A100 80GB PCIe": (0x20B5, 0x1533),
    "NVIDIA A30": (0x20B7, 0x1532),
    "NVIDIA L40S": (0x26B9, 0x1851),
    "NVIDIA H100 80GB HBM3": (0x2330, 0x16C1),
    "NVIDIA H100 PCIe": (0x2331, 0x1626),
    "NVIDIA B200": (0x2901, 0x1999),
    "NVIDIA GH200 480GB": (0x2342, 0x1809),
}
_COMPANION_IDS = {  # the vendor, the device and its class
    "audio": (0x10DE, 0x10F8, 0x040300),
    "usb": (0x10DE, 0x1AD8, 0x0C0330),
    "bridge": (0x8086, 0x1901, 0x060400),
    "network": (0x15B3, 0x101B, 0x020000),
}
_KERNEL_RELEASE = "6.8.0-simulated"
_TEGRA_LIBRARIES = "/usr/lib/aarch64-linux-gnu/nvidia"
_WSL_STORE = "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_5f1c9a2e77b0d3c4"


class Regular(Struct, frozen=True):
    data: bytes
    mode: int = 0o644


class Symlink(Struct, frozen=True):
    target: str


class Special(Struct, frozen=True):
    """A device node."""

    minor: int
    mode: int = 0o666
    gid: int = 0


class Folder(Struct, frozen=True):
    """Needed only for one that may stay empty."""


Entry = Regular | Symlink | Special | Folder
Tree = dict[str, Entry]  # by absolute path


@contextlib.contextmanager
def changing(state: SharedState) -> Iterator[Machine]:
    """Yields the machine to be edited in place. Its files follow."""
    with state.locked():
        machine = state.read_uncached()
        if machine.recorded:
            raise BadInputError("a recording only replays, and cannot be changed", "use a host file for faults")
        before = files_of(machine)
        yield machine
        lay_out(state.root, files_of(machine), before)
        state.write(machine)


def lay_out(root: Path, tree: Tree, before: Tree | None = None) -> None:
    """Changes what differs between two trees, and nothing else."""
    before = before or {}
    for name in before.keys() - tree.keys():
        Path(root, name[1:]).unlink(missing_ok=True)
        if name.startswith((_CAPABILITIES, "/sys/devices/pci")):  # the kernel leaves no empty folders
            with contextlib.suppress(OSError):
                os.removedirs(Path(root, name[1:]).parent)
    for name, entry in tree.items():
        path = Path(root, name[1:])
        if before.get(name) == entry:
            continue
        make_folder(path.parent)
        if name in before:  # other processes are reading it
            beside = path.with_name(f".{path.name}.new")
            _make(beside, entry)
            beside.replace(path)
        else:
            _make(path, entry)


def _make(path: Path, entry: Entry) -> None:
    if isinstance(entry, Folder):
        make_folder(path)
        return
    path.unlink(missing_ok=True)
    if isinstance(entry, Symlink):
        path.symlink_to(entry.target)
        return
    if isinstance(entry, Regular):
        path.write_bytes(entry.data)
    else:
        try:
            os.mknod(path, stat.S_IFCHR, os.makedev(MAJOR, entry.minor))
            os.chown(path, -1, entry.gid)
        except PermissionError:  # a pipe is the one kind of CDI node that needs no privilege
            path.unlink(missing_ok=True)
            os.mkfifo(path)
    path.chmod(entry.mode)


def library(folder: str, stem: str, version: str, soname_version: str | None = "1") -> Tree:
    soname = f"{stem}.so.{soname_version or version}"
    functions = {"cuInit": 0} if stem == "libcuda" else {}
    tree: Tree = {f"{folder}/{soname}": Symlink(f"{stem}.so.{version}")}
    tree[f"{folder}/{stem}.so.{version}"] = Regular(shared_library(soname, functions), 0o755)
    return tree


def files_of(machine: Machine) -> Tree:
    tree = {"discrete": _discrete, "jetson": _jetson, "wsl": _wsl}[machine.platform](machine)
    tree |= {posixpath.normpath(f"/{path.lstrip('/')}"): Special(300 + n) for n, path in enumerate(machine.extra_nodes)}
    tree["/proc/sys/kernel/random/boot_id"] = Regular(b"simulated-%d\n" % machine.boots)
    tree["/sys/class/dmi/id/product_name"] = Regular(b"Simulated host\n")
    if machine.platform != "wsl":
        tree["/usr/bin/nvidia-cuda-mps-control"] = _stand_in(None)
        tree["/usr/bin/nvidia-cuda-mps-server"] = program("the simulation has no MPS server")
    tree |= _memory(machine)
    if machine.toolkit:
        tree["/usr/bin/nvidia-ctk"] = program(f"NVIDIA Container Toolkit CLI version {machine.toolkit}")
    if not machine.driver_loaded:
        return {name: entry for name, entry in tree.items() if not name.startswith(("/dev/", "/proc/driver/"))}
    return tree


def program(output: str) -> Regular:
    return Regular(f"#!/bin/sh\necho {shlex.quote(output)}\n".encode(), 0o755)


def _memory(machine: Machine) -> Tree:
    nodes = {max(card.numa, 0) for card in machine.gpus} or {0}
    pool = "hugepages/hugepages-1048576kB/nr_hugepages"
    return {
        "/sys/devices/system/cpu/online": Regular(b"0-63\n"),
        "/proc/meminfo": Regular(b"MemTotal:  %d kB\n" % (machine.memory_gib << 20)),
        f"/sys/kernel/mm/{pool}": Regular(b"%d\n" % (machine.gigantic_pages * len(nodes))),
        **{f"/sys/devices/system/node/node{n}/{pool}": Regular(b"%d\n" % machine.gigantic_pages) for n in nodes},
    }


def _stand_in(output: str | None) -> Regular:
    """A program that acts on the simulated host. Called without arguments, it prints `output` if there is one."""
    bare = f"[ $# -gt 0 ] || exec echo {shlex.quote(output)}\n" if output else ""
    run = f'exec {shlex.quote(sys.executable)} -m deviceplugin.simulation.programs "$0" "$@"\n'
    return Regular(f"#!/bin/sh\n{bare}{run}".encode(), 0o755)


def _kernel(machine: Machine) -> Tree:
    banner = f"NVRM version: NVIDIA UNIX Kernel Module  {machine.module or machine.driver}  Release Build\n"
    tree: Tree = {"/proc/driver/nvidia/version": Regular(banner.encode())}
    tree |= {"/dev/nvidiactl": Special(255), "/dev/nvidia-modeset": Special(254)}
    if machine.uvm:
        tree |= {"/dev/nvidia-uvm": Special(252), "/dev/nvidia-uvm-tools": Special(253)}
    tree["/proc/devices"] = Regular(b"Character devices:\n%3d nvidia-caps\n" % MAJOR)
    if machine.persistenced:
        tree["/run/nvidia-persistenced/socket"] = Regular(b"")
    if machine.runs_fabric_manager:
        tree["/run/nvidia-fabricmanager/nv-fabricmanager.pid"] = Regular(b"900\n")
    tree |= _vfio(machine)
    capabilities = []
    for position, card in enumerate(machine.gpus):
        if card.minor is None or card.condition == "gone":
            continue
        tree[f"/dev/nvidia{card.minor}"] = Special(card.minor)
        if card.pci:
            place = _FIRST_HOT_PLUG_PLACE + card.minor if card.hot_plug else position  # stays when a neighbour leaves
            tree |= _pci_device(machine, card, pci_address(card.pci), place)
        for instance in (*(card.mig or ()), *card.bare_mig):
            first = 3 + 135 * card.minor + 9 * instance.gi  # the driver's own numbering
            prefix = f"gpu{card.minor}/gi{instance.gi}"
            numbers = {prefix: first}
            if instance.uuid:  # it has a compute instance
                numbers[f"{prefix}/ci{instance.ci}"] = first + 1 + instance.ci
            for key, number in numbers.items():
                access = b"DeviceFileMinor: %d\nDeviceFileMode: 292\nDeviceFileModify: 1\n" % number
                tree[f"{_CAPABILITIES}/{key.replace('/', '/mig/', 1)}/access"] = Regular(access)
                capabilities.append(f"{key}/access {number}\n")
                tree[f"/dev/nvidia-caps/nvidia-cap{number}"] = Special(1000 + number, 0o444)
    tree["/proc/driver/nvidia-caps/mig-minors"] = Regular("".join(dict.fromkeys(capabilities)).encode())
    return tree


def _vfio(machine: Machine) -> Tree:
    variants = {_pci_ids(card)[0]: card.vfio_variant for card in machine.gpus if card.vfio_variant}
    companions = [companion for card in machine.gpus for companion in card.companions]
    drivers = {NVIDIA, *(COMPANION_DRIVERS[companion.kind] for companion in companions)}
    drivers |= {one.bound_to for one in companions if one.bound_to and not is_vfio(one.bound_to)}
    drivers |= {VFIO, *variants.values()} if machine.vfio else set()
    drivers -= set(machine.unloaded_drivers)
    tree: Tree = {f"{DRIVERS}/{name}/{verb}": Regular(b"", 0o200) for name in drivers for verb in ("bind", "unbind")}
    aliases = ["alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci\n"]
    aliases += [f"alias vfio_pci:v000010DEd{device:08X}sv*sd*bc*sc*i* {name}\n" for device, name in variants.items()]
    tree[f"/lib/modules/{_KERNEL_RELEASE}/modules.alias"] = Regular("".join(aliases).encode())
    tree["/proc/sys/kernel/osrelease"] = Regular(f"{_KERNEL_RELEASE}\n".encode())
    if machine.vfio:
        tree["/dev/vfio/vfio"] = Special(800)
    if machine.iommufd:
        tree["/dev/iommu"] = Special(801, 0o660)
    return tree


def _pci_ids(card: Card) -> tuple[int, int]:
    return _PCI_IDS.get(card.name, (_DEVICE_IDS.get(card.compute_capability, 0x2000), 0))


def _pci_device(machine: Machine, card: Card, pci: str, position: int) -> Tree:
    first = next((other for other in machine.gpus if card.switch and other.switch == card.switch and other.pci), card)
    bus = f"/sys/devices/pci{pci_address(first.pci or pci).rpartition(':')[0]}"
    folder, group = f"{bus}/{pci}", 20 + position if card.iommu_group is None else card.iommu_group
    device, subsystem = _pci_ids(card)
    tree = _identity(folder, vendor=0x10DE, device=device, subsystem=subsystem, kind=0x030200)
    tree[f"{folder}/numa_node"] = Regular(b"%d\n" % card.numa)
    tree[f"{folder}/sriov_numvfs"] = Regular(b"%d\n" % card.virtual_functions)
    tree |= _binding(machine, card, folder, group, position)
    if card.bound_to == NVIDIA:
        tree |= _drm(folder, pci, card.minor or 0)
    for place, companion in enumerate(card.companions):
        address, number = pci_address(companion.pci), _FIRST_COMPANION + 16 * position + place
        vendor, device, kind = _COMPANION_IDS[companion.kind]
        tree |= _identity(f"{bus}/{address}", vendor=vendor, device=device, subsystem=0, kind=kind)
        tree |= _binding(machine, companion, f"{bus}/{address}", number if companion.own_group else group, number)
        tree |= _children(companion, f"{bus}/{address}", position)
    return tree


def _identity(folder: str, *, vendor: int, device: int, subsystem: int, kind: int) -> Tree:
    base, sub, interface = kind.to_bytes(3, "big")
    ids = f"v{vendor:08X}d{device:08X}sv{vendor:08X}sd{subsystem:08X}"
    values = {
        "class": f"{kind:#08x}",
        "vendor": f"{vendor:#06x}",
        "device": f"{device:#06x}",
        "subsystem_vendor": f"{vendor:#06x}",
        "subsystem_device": f"{subsystem:#06x}",
        "modalias": f"pci:{ids}bc{base:02X}sc{sub:02X}i{interface:02X}",
    }
    return {f"{folder}/{name}": Regular(f"{value}\n".encode()) for name, value in values.items()}


def _binding(machine: Machine, device: Card | Companion, folder: str, group: int, number: int) -> Tree:
    """A PCI device's place on the bus, in its IOMMU group and with its driver."""
    pci, driver = posixpath.basename(folder), device.bound_to
    tree: Tree = {f"{folder}/driver_override": Regular(f"{device.driver_override or '(null)'}\n".encode())}
    links = {f"{DEVICES}/{pci}": folder}
    if machine.iommu:
        members = f"/sys/kernel/iommu_groups/{group}"
        tree[f"{members}/type"] = Regular(b"DMA\n")
        links |= {f"{folder}/iommu_group": members, f"{members}/devices/{pci}": folder}
    if driver and (machine.driver_loaded or driver != NVIDIA):
        links |= {f"{folder}/driver": f"{DRIVERS}/{driver}", f"{DRIVERS}/{driver}/{pci}": folder}
    if is_vfio(driver):
        tree[f"/dev/vfio/{group}"] = Special(790 + group, 0o600)
        tree[f"{folder}/vfio-dev/vfio{number}/dev"] = Regular(b"%d:%d\n" % (MAJOR, 900 + number))
        if machine.iommufd:
            tree[f"/dev/vfio/devices/vfio{number}"] = Special(900 + number, 0o600)
    return tree | _relative_links(links)


def _children(companion: Companion, folder: str, position: int) -> Tree:
    """The devices that a companion's own driver makes."""
    events = {}
    if companion.bound_to == COMPANION_DRIVERS["audio"]:
        for node in (f"controlC{position}", f"pcmC{position}D3p"):
            events[f"sound/card{position}/{node}"] = f"DEVNAME=snd/{node}\n"
    elif companion.bound_to == COMPANION_DRIVERS["usb"]:
        bus = position + 1
        places = [f"usb{bus}", *(f"usb{bus}/{bus}-{port + 1}" for port in range(companion.usb_devices))]
        for number, place in enumerate(places, 1):
            events[place] = f"DEVNAME=bus/usb/{bus:03}/{number:03}\nDEVTYPE=usb_device\nDEVNUM={number:03}\n"
    return {f"{folder}/{place}/uevent": Regular(text.encode()) for place, text in events.items()}


def _relative_links(targets: dict[str, str]) -> Tree:
    return {name: Symlink(posixpath.relpath(target, posixpath.dirname(name))) for name, target in targets.items()}


def _drm(folder: str, pci: str, minor: int) -> Tree:
    tree: Tree = {}
    for kind, name, number in (
        ("card", f"card{minor + 1}", 600 + minor),  # card0 is the server's own VGA
        ("render", f"renderD{128 + minor}", 700 + minor),
    ):
        tree[f"/dev/dri/{name}"] = Special(number)
        tree[f"/dev/dri/by-path/pci-{pci}-{kind}"] = Symlink(f"../{name}")
        tree[f"{folder}/drm/{name}/dev"] = Regular(b"%d:%d\n" % (MAJOR, number))
    return tree


def _discrete(machine: Machine) -> Tree:
    folder, version = f"/usr/lib/{TRIPLET}", machine.driver
    tree = _kernel(machine)
    for stem in ("libcuda", "libnvidia-ml", "libnvidia-ptxjitcompiler", "libnvidia-encode", "libnvidia-allocator"):
        tree |= library(folder, stem, version)
    tree |= library(folder, "libGLX_nvidia", version, "0") | library(folder, "libnvidia-glcore", version, None)
    return tree | {
        f"{folder}/libcuda.so": Symlink("libcuda.so.1"),
        "/usr/bin/nvidia-smi": _stand_in(f"simulated driver {version}"),
        f"/lib/firmware/nvidia/{version}/gsp_ga10x.bin": Regular(b"firmware"),
        "/usr/share/vulkan/icd.d/nvidia_icd.json": Regular(b"{}\n"),
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json": Regular(b"{}\n"),
    }


def _jetson(machine: Machine) -> Tree:
    folder = _TEGRA_LIBRARIES
    nodes = ("nvhost-gpu", "nvhost-ctrl-gpu", "nvgpu/igpu0/ctrl", "nvgpu/igpu0/as", "nvmap")
    devices: Tree = {f"/dev/{name}": Special(200 + n, 0o660, _VIDEO_GROUP) for n, name in enumerate(nodes)}
    drivers = library(folder, "libcuda", "1.1") | library(folder, "libnvidia-ml", "1")
    drivers |= {
        f"{folder}/libnvrm_gpu.so": Regular(shared_library("libnvrm_gpu.so", {}), 0o755),
        f"{folder}/libcuda.so": Symlink("libcuda.so.1"),
        "/usr/lib/aarch64-linux-gnu/libcuda.so": Symlink("nvidia/libcuda.so"),
        "/usr/lib/aarch64-linux-gnu/tegra": Symlink("nvidia"),
        "/usr/sbin/nvidia-smi": program(f"simulated driver {machine.driver}"),
        "/lib/firmware/tegra23x/nvdec.bin": Regular(b"firmware"),
    }
    listed = [*devices, "/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl", "/dev/dri/renderD*"]
    lines = (f"{'sym' if isinstance(entry, Symlink) else 'lib'}, {name}\n" for name, entry in drivers.items())
    sensors, links = sensor_files(machine)
    return {
        **_kernel(machine),
        **{name: Regular(text.encode(), 0o444) for name, text in sensors.items()},
        **_relative_links(links),
        **devices,
        **drivers,
        "/dev/dri/renderD128": Special(128, 0o660, _VIDEO_GROUP),
        "/etc/nv_tegra_release": Regular(b"# R36 (release), REVISION: 4.3, EABI: aarch64\n"),
        f"{DEFAULT_FOLDER}/devices.csv": Regular("".join(f"dev, {name}\n" for name in listed).encode()),
        f"{DEFAULT_FOLDER}/drivers.csv": Regular("".join(lines).encode()),
    }


def _wsl(machine: Machine) -> Tree:
    return {
        "/dev/dxg": Special(63),
        "/usr/lib/wsl/lib/libdxcore.so": Regular(shared_library("libdxcore.so", {})),
        f"{_WSL_STORE}/libcuda.so.1.1": Regular(shared_library("libcuda.so.1", {"cuInit": 0})),
        f"{_WSL_STORE}/nvcubins.bin": Regular(b"cubins"),
        f"{_WSL_STORE}/nvidia-smi": program(f"simulated driver {machine.driver}"),
    }
