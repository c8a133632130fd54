"""Compares our inventory with the output of `nvidia-smi`."""

import functools
import re
from collections.abc import Callable, Iterator
from xml.etree import ElementTree

from msgspec import Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import Gpu, Inventory, pci_address

_NO_VALUE = ("", "N/A", "Unknown", "Unknown Error", "Not Supported")


class Comparison(Struct, frozen=True):
    """One field of the host or of a GPU. `theirs` is nvidia-smi's value, or None if it has none."""

    subject: str
    field: str
    ours: str | None
    theirs: str | None

    @property
    def differs(self) -> bool:
        return self.theirs is not None and self.ours != self.theirs


def read_report(smi: Callable[..., str]) -> ElementTree.Element:
    report = smi("-q", "-x")
    try:
        return ElementTree.fromstring(report[max(report.find("<?xml"), 0) :])  # warnings can come first
    except ElementTree.ParseError as error:
        raise GpuplugError(f"`nvidia-smi -q -x` does not print XML: {error}") from None


def compare(inventory: Inventory, smi: Callable[..., str]) -> list[Comparison]:
    root = read_report(smi)
    theirs = {_text(gpu, "uuid"): gpu for gpu in root.findall("gpu")}
    ours = {gpu.uuid: gpu for gpu in inventory.gpus if gpu.uuid}
    found = [
        Comparison("host", "driver", inventory.driver_version, _text(root, "driver_version")),
        Comparison("host", "CUDA", inventory.cuda_version, _text(root, "cuda_version")),
        Comparison("host", "GPUs", " ".join(sorted(ours)), " ".join(sorted(filter(None, theirs)))),
    ]
    listing = {uuid: block for block in re.split(r"\n(?=GPU )", smi("-L")) for uuid in ours if uuid in block}
    for uuid, gpu in ours.items():
        if uuid in theirs:
            found += _compare_gpu(gpu, theirs[uuid], listing.get(uuid, ""))
    return found


def _text(element: ElementTree.Element, path: str) -> str | None:
    text = (element.findtext(path) or "").strip()
    return None if text in _NO_VALUE else text


def _compare_gpu(gpu: Gpu, theirs: ElementTree.Element, listing: str) -> Iterator[Comparison]:
    row = functools.partial(Comparison, f"GPU {gpu.index}")
    yield row("name", gpu.name, _text(theirs, "product_name"))
    yield row("architecture", gpu.attributes.architecture, _text(theirs, "product_architecture"))
    memory = f"{gpu.memory_bytes >> 20} MiB" if gpu.memory_bytes else None
    yield row("memory", memory, _text(theirs, "fb_memory_usage/total"))
    if gpu.id != gpu.uuid:  # A Jetson's GPU has no minor number or PCI address of its own.
        return
    yield row("minor", None if gpu.minor is None else str(gpu.minor), _text(theirs, "minor_number"))
    bus = _text(theirs, "pci/pci_bus_id")
    yield row("PCI address", gpu.pci, bus and pci_address(bus))
    yield row("MIG mode", "Enabled" if gpu.mig_enabled else "Disabled", _text(theirs, "mig_mode/current_mig"))
    listed = sorted(map(" ".join, re.findall(r"MIG (\S+) +Device +\d+: \(UUID: (\S+)\)", listing)))
    if listed or gpu.instances:
        yield row("MIG instances", ", ".join(sorted(f"{i.profile} {i.uuid}" for i in gpu.instances)), ", ".join(listed))
