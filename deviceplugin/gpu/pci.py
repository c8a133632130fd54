"""Reading PCI devices from sysfs. Nothing is cached, and what cannot be examined raises CannotLookError."""

import os
import re

from csvdiscovery.errors import raise_unless_absent
from deviceplugin.host.view import HostView

DEVICES = "/sys/bus/pci/devices"
DRIVERS = "/sys/bus/pci/drivers"
NVIDIA, VFIO = "nvidia", "vfio-pci"
_VENDOR = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers; not NVSwitches or a card's audio function


def names_in(view: HostView, folder: str) -> list[str]:
    try:
        return sorted(os.listdir(view.kernel.local(folder)))
    except OSError as error:
        raise_unless_absent(error, view.kernel.local(folder))
        return []


def driver_of(view: HostView, pci: str) -> str | None:
    return os.path.basename(_link(view, f"{DEVICES}/{pci}/driver")) or None


def is_vfio(driver: str | None) -> bool:
    """Variants, such as nvgrace_gpu_vfio_pci, count too."""
    return (driver or "").replace("_", "-").endswith(VFIO)


def iommu_group(view: HostView, pci: str) -> str | None:
    return os.path.basename(_link(view, f"{DEVICES}/{pci}/iommu_group")) or None


def group_members(view: HostView, pci: str) -> list[str]:
    """The other devices of its IOMMU group."""
    return [member for member in names_in(view, f"{DEVICES}/{pci}/iommu_group/devices") if member != pci]


def is_function_of(view: HostView, pci: str, gpu: str) -> bool:
    """Whether it is part of that GPU's card. A hypervisor can put unrelated devices, and other GPUs, in one slot."""
    return (
        pci.rpartition(".")[0] == gpu.rpartition(".")[0]
        and view.kernel_text(f"{DEVICES}/{pci}/vendor") == _VENDOR
        and not view.kernel_text(f"{DEVICES}/{pci}/class").startswith(_GPU_CLASSES)
    )


def override_of(view: HostView, pci: str) -> str:
    """The only driver that the kernel lets the device have, or nothing."""
    return view.kernel_text(f"{DEVICES}/{pci}/driver_override").replace("(null)", "")


def is_loaded(view: HostView, driver: str) -> bool:
    return "bind" in names_in(view, f"{DRIVERS}/{driver}")


def children_of(view: HostView, pci: str) -> list[dict[str, str]]:
    """The `uevent` of each device that its driver has made, such as a sound card's or a USB bus's."""
    top = view.kernel.local(f"{DEVICES}/{pci}")
    events = []
    for folder, _, names in os.walk(top, onerror=lambda error: raise_unless_absent(error, error.filename)):
        if "uevent" in names and folder != top:
            lines = view.kernel_text(f"{DEVICES}/{pci}{folder.removeprefix(top)}/uevent").splitlines()
            events.append({key: value for key, _, value in (line.partition("=") for line in lines)})
    return events


def root_complex(view: HostView, pci: str) -> str | None:
    match = re.search(r"/(pci[0-9a-f]{4,}:[0-9a-f]{2})/", _link(view, f"{DEVICES}/{pci}"))
    return match[1] if match else None


def gpus_on_bus(view: HostView) -> list[str]:
    return [
        pci
        for pci in names_in(view, DEVICES)
        if view.kernel_text(f"{DEVICES}/{pci}/vendor") == _VENDOR
        and view.kernel_text(f"{DEVICES}/{pci}/class").startswith(_GPU_CLASSES)
    ]


def _link(view: HostView, path: str) -> str:
    try:
        return os.readlink(view.kernel.local(path))
    except OSError as error:
        raise_unless_absent(error, view.kernel.local(path))
        return ""
