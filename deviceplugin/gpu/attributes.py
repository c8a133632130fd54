"""Reading what only DRA and MIG layouts need to know of a GPU."""

import os
from typing import Any

import pynvml
from msgspec.structs import replace

from deviceplugin.gpu import layout, pci
from deviceplugin.gpu.queries import optional
from deviceplugin.host.view import HostView
from deviceplugin.model.attributes import GpuAttributes
from deviceplugin.model.inventory import Gpu

# By NVML's numbers, in the spelling that selectors written for NVIDIA's DRA driver compare with.
_BRANDS = dict(enumerate(("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan", "NvidiaVApps")))
_BRANDS |= dict(enumerate(("NvidiaVPC", "NvidiaVCS", "NvidiaVWS", "NvidiaCloudGaming", "QuadroRTX", "NvidiaRTX"), 8))
_BRANDS |= {14: "Nvidia", 15: "GeForceRTX", 16: "TitanRTX"}
_ARCHITECTURES = dict(enumerate(("Kepler", "Maxwell", "Pascal", "Volta", "Turing", "Ampere", "Ada Lovelace"), 2))
_ARCHITECTURES |= {9: "Hopper", 10: "Blackwell", 13: "Rubin", 0xFFFFFFFF: "Unknown"}
_ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
_PASSED_THROUGH = 1


class AttributeReader:
    """Reads each GPU's attributes, and caches those that never change. `read` may hang with its GPU."""

    def __init__(self) -> None:
        self._constant: dict[str, GpuAttributes] = {}
        self._bus: tuple[HostView | None, list[str]] = None, []

    def read(self, handle: Any, gpu: Gpu, view: HostView) -> GpuAttributes:
        attributes = self._constant.get(gpu.id)
        if attributes is None or None in (attributes.brand, attributes.architecture):
            attributes = _identity(handle)
        if gpu.mig_capable and not attributes.profiles:  # some drivers report them only in MIG mode
            attributes = replace(attributes, profiles=optional(layout.profiles, handle, gpu.memory_bytes) or ())
        self._constant[gpu.id] = attributes
        if gpu.mig_capable and (modes := optional(pynvml.nvmlDeviceGetMigMode, handle)):
            attributes = replace(attributes, mig_pending=modes[0] != modes[1])
        if gpu.mig_enabled:
            profile_ids = [profile.id for profile in attributes.profiles]
            partitions = optional(layout.partitions_of, handle, profile_ids, gpu.instances)
            attributes = replace(attributes, partitions=partitions or ())
        return self._with_bus(attributes, gpu.pci, view) if gpu.pci else attributes

    def _with_bus(self, attributes: GpuAttributes, address: str, view: HostView) -> GpuAttributes:
        listed_in, bus = self._bus
        if listed_in is not view:
            bus = pci.gpus_on_bus(view)
            self._bus = view, bus
        return replace(
            attributes,
            pcie_root=pci.root_complex(view, address),
            pci_device_id=view.kernel_text(f"{pci.DEVICES}/{address}/device") or None,
            pci_subsystem=_subsystem(view, address),
            bus_index=bus.index(address) if address in bus else None,
            iommu=pci.iommu_group(view, address) is not None,
            iommufd=any(os.path.exists(root.local("/dev/iommu")) for root in (view.dev, view.kernel)),
        )


def _subsystem(view: HostView, address: str) -> int | None:
    device, vendor = (view.kernel_text(f"{pci.DEVICES}/{address}/subsystem_{part}") for part in ("device", "vendor"))
    return int(device, 16) << 16 | int(vendor, 16) if device and vendor else None


def _identity(handle: Any) -> GpuAttributes:
    return GpuAttributes(
        brand=_BRANDS.get(optional(pynvml.nvmlDeviceGetBrand, handle)),
        architecture=_ARCHITECTURES.get(optional(pynvml.nvmlDeviceGetArchitecture, handle)),
        addressing_mode=_ADDRESSING_MODES.get(optional(pynvml.nvmlDeviceGetAddressingMode, handle)),
        in_vm=optional(pynvml.nvmlDeviceGetVirtualizationMode, handle) == _PASSED_THROUGH,
    )
