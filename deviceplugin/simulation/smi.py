"""What the stand-in for `nvidia-smi` prints of a host."""

from xml.sax.saxutils import escape

from deviceplugin.simulation import mig
from deviceplugin.simulation.machine import Card, Machine


def _cards(machine: Machine) -> list[Card]:
    return [card for card in machine.gpus if card.condition == "ok" and card.bound_to == "nvidia"]


def listing(machine: Machine) -> str:
    lines = []
    for index, card in enumerate(_cards(machine)):
        lines.append(f"GPU {index}: {card.name} (UUID: {card.uuid})")
        for number, instance in enumerate(card.mig or ()):
            part = f"{instance.compute_slices}c." if instance.compute_slices not in (None, instance.slices) else ""
            profile = part + mig.name(instance.slices, instance.memory_mib, instance.suffix)
            lines.append(f"  MIG {profile:<11} Device {number:2}: (UUID: {instance.uuid})")
    return "\n".join(lines)


def _element(path: str, value: object) -> str:
    text = "N/A" if value is None else escape(str(value))
    for tag in reversed(path.split("/")):
        text = f"<{tag}>{text}</{tag}>"
    return text


def report(machine: Machine) -> str:
    lines = [_element("driver_version", machine.driver)]
    lines.append(_element("cuda_version", f"{machine.cuda // 1000}.{machine.cuda % 1000 // 10}"))
    for card in _cards(machine):
        fields = {
            "product_name": card.name,
            "mig_mode/current_mig": "Disabled" if card.mig is None else "Enabled",
            "uuid": card.uuid,
            "minor_number": card.minor,
            "pci/pci_bus_id": card.pci and card.pci.upper().rjust(16, "0"),
            "fb_memory_usage/total": card.memory_mib and f"{card.memory_mib} MiB",
        }
        lines += ["<gpu>", *(_element(path, value) for path, value in fields.items()), "</gpu>"]
    return "\n".join(['<?xml version="1.0" ?>', "<nvidia_smi_log>", *lines, "</nvidia_smi_log>"])
