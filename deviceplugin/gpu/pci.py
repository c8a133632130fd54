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
