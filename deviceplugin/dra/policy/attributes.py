"""A device's attributes, with the names and spellings of NVIDIA's driver."""

import re
import uuid
from collections.abc import Mapping

from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.parsing.text import cut_to_bytes

Attributes = dict[str, dict[str, str | int | bool]]

_STANDARD = "resource.kubernetes.io/"
_MAX_TEXT_BYTES = 64
VERSIONS = ("cudaComputeCapability", "driverVersion", "cudaDriverVersion")


def typed(values: Mapping[str, str | int | bool | None]) -> Attributes:
    """Cuts or drops what the API server would refuse, because one such value fails its whole ResourceSlice."""
    attributes: Attributes = {}
    for name, value in values.items():
        if isinstance(value, int):
            attributes[name] = {"bool" if isinstance(value, bool) else "int": value}
        elif value and name not in VERSIONS:
            attributes[name] = {"string": cut_to_bytes(value, _MAX_TEXT_BYTES)}
        elif value and (numbers := re.findall("[0-9]{1,9}", value)):
            attributes[name] = {"version": ".".join(str(int(number)) for number in (*numbers, 0, 0)[:3])}
    return attributes


def _topology(gpu: Gpu) -> dict[str, str | int | None]:
    values = {"pciBusID": gpu.pci, "pcieRoot": gpu.attributes.pcie_root, "numaNode": gpu.numa}
    return {_STANDARD + name: value for name, value in values.items()}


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
            **_topology(gpu),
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
            **_topology(gpu),
        }
    )
