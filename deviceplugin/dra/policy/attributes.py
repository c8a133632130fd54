"""A device's attributes, with the names and spellings of NVIDIA's driver."""

import re
import uuid
from collections.abc import Mapping

from deviceplugin.model.inventory import Gpu, Inventory

Attributes = dict[str, dict[str, str | int | bool]]

_STANDARD = "resource.kubernetes.io/"
_MAX_TEXT_BYTES = 64
_VERSIONS = ("cudaComputeCapability", "driverVersion", "cudaDriverVersion")


def typed(values: Mapping[str, str | int | bool | None]) -> Attributes:
    """One value that the API server refuses would fail its whole slice."""
    attributes: Attributes = {}
    for name, value in values.items():
        if isinstance(value, int):
            attributes[name] = {"bool" if isinstance(value, bool) else "int": value}
        elif value and name not in _VERSIONS:
            attributes[name] = {"string": value.encode(errors="replace")[:_MAX_TEXT_BYTES].decode(errors="ignore")}
        elif value and (numbers := re.findall("[0-9]{1,9}", value)):
            attributes[name] = {"version": ".".join(str(int(number)) for number in (*numbers, 0, 0)[:3])}
    return attributes


def _place(gpu: Gpu) -> dict[str, str | int | None]:
    return {
        f"{_STANDARD}pciBusID": gpu.pci,
        f"{_STANDARD}pcieRoot": gpu.attributes.pcie_root,
        f"{_STANDARD}numaNode": gpu.numa,
    }


def of_gpu(gpu: Gpu, inventory: Inventory) -> Attributes:
    return typed(
        {
            "type": "gpu",
            "uuid": gpu.uuid,
            "productName": gpu.name,
            "brand": gpu.attributes.brand,
            "architecture": gpu.attributes.architecture,
            "addressingMode": gpu.attributes.addressing_mode,
            "cudaComputeCapability": ".".join(map(str, gpu.compute_capability or ())),
            "driverVersion": inventory.driver_version,
            "cudaDriverVersion": inventory.cuda_version,
            **_place(gpu),
        }
    )


def of_mig(gpu: Gpu, inventory: Inventory, profile: str, own_uuid: str | None) -> Attributes:
    inherited = {name: value for name, value in of_gpu(gpu, inventory).items() if name != "uuid"}
    return inherited | typed({"type": "mig", "parentUUID": gpu.uuid, "profile": profile, "uuid": own_uuid})


def of_vfio(gpu: Gpu) -> Attributes:
    return typed(
        {
            "type": "vfio",
            "uuid": str(uuid.uuid5(uuid.NAMESPACE_DNS, gpu.pci or "")),
            "productName": gpu.name,
            "vendorID": "0x10de",
            "deviceID": gpu.attributes.pci_device_id,
            "iommuFDEnabled": gpu.attributes.iommufd,
            "numa": gpu.numa,
            **_place(gpu),
        }
    )
