"""Our inventory beside what `nvidia-smi` says."""

import re
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

from msgspec import Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import Gpu, Inventory, pci_address

_UNTOLD = ("", "N/A", "Unknown", "Unknown Error", "Not Supported")


class Comparison(Struct, frozen=True):
    subject: str
    field: str
    ours: str | None
    theirs: str | None

    @property
    def differs(self) -> bool:
        return self.theirs is not None and self.ours != self.theirs


def compare(inventory: Inventory, smi: Callable[..., str]) -> list[Comparison]:
    report = smi("-q", "-x")
    try:
        root = ElementTree.fromstring(report[max(report.find("<?xml"), 0) :])  # warnings can come first
    except ElementTree.ParseError as error:
        raise GpuplugError(f"`nvidia-smi -q -x` does not print XML: {error}") from None
    theirs = {_text(gpu, "uuid"): gpu for gpu in root.findall("gpu")}
    ours = {gpu.uuid: gpu for gpu in inventory.gpus if gpu.uuid}
    found = [
        Comparison("host", "driver", inventory.driver_version, _text(root, "driver_version")),
        Comparison("host", "CUDA", inventory.cuda_version, _text(root, "cuda_version")),
        Comparison("host", "GPUs", " ".join(sorted(ours)), " ".join(sorted(filter(None, theirs)))),
    ]
    listing = {uuid: block for block in re.split(r"\n(?=GPU )", smi("-L")) for uuid in ours if uuid in block}
    for uuid in (uuid for uuid in ours if uuid in theirs):
        pairs = _pairs(ours[uuid], theirs[uuid], listing.get(uuid, ""))
        found += [Comparison(f"GPU {ours[uuid].index}", *pair) for pair in pairs]
    return found


def _text(element: ElementTree.Element, path: str) -> str | None:
    text = (element.findtext(path) or "").strip()
    return None if text in _UNTOLD else text


def _pairs(gpu: Gpu, theirs: ElementTree.Element, listing: str) -> Iterator[tuple[str, str | None, str | None]]:
    yield "name", gpu.name, _text(theirs, "product_name")
    yield "architecture", gpu.attributes.architecture, _text(theirs, "product_architecture")
    memory = f"{gpu.memory_bytes >> 20} MiB" if gpu.memory_bytes else None
    yield "memory", memory, _text(theirs, "fb_memory_usage/total")
    if gpu.id != gpu.uuid:  # a Jetson's has no node or address of its own
        return
    yield "minor", None if gpu.minor is None else str(gpu.minor), _text(theirs, "minor_number")
    bus = _text(theirs, "pci/pci_bus_id")
    yield "PCI address", gpu.pci, bus and pci_address(bus)
    yield "MIG mode", "Enabled" if gpu.mig_enabled else "Disabled", _text(theirs, "mig_mode/current_mig")
    listed = sorted(map(" ".join, re.findall(r"MIG (\S+) +Device +\d+: \(UUID: (\S+)\)", listing)))
    if listed or gpu.instances:
        yield "MIG instances", ", ".join(sorted(f"{i.profile} {i.uuid}" for i in gpu.instances)), ", ".join(listed)
