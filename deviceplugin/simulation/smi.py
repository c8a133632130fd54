"""What the stand-in for `nvidia-smi` prints of a host."""

from collections.abc import Iterator, Mapping
from xml.sax.saxutils import escape

from deviceplugin.simulation import figures, mig
from deviceplugin.simulation.machine import Card, Instance, Machine, Process


def _cards(machine: Machine) -> list[Card]:
    return [card for card in machine.gpus if card.condition == "ok" and card.bound_to == "nvidia"]


def listing(machine: Machine) -> str:
    lines = []
    for index, card in enumerate(_cards(machine)):
        lines.append(f"GPU {index}: {card.name} (UUID: {card.uuid})")
        for number, instance in enumerate(card.mig or ()):
            part = f"{instance.compute_slices}c." if instance.compute_slices not in (None, instance.slices) else ""
            profile = part + mig.name(card, instance.slices, instance.memory_mib, instance.suffix)
            lines.append(f"  MIG {profile:<11} Device {number:2}: (UUID: {instance.uuid})")
    return "\n".join(lines)


def _element(tag: str, value: object) -> str:
    """A dictionary has the elements inside it, and a list stands for several elements with this tag."""
    if isinstance(value, list):
        return "\n".join(_element(tag, item) for item in value)
    if isinstance(value, dict):
        return "\n".join([f"<{tag}>", *(_element(*item) for item in value.items()), f"</{tag}>"])
    return f"<{tag}>{'N/A' if value is None else escape(str(value))}</{tag}>"


def report(machine: Machine) -> str:
    log = {
        "driver_version": machine.driver,
        "cuda_version": f"{machine.cuda // 1000}.{machine.cuda % 1000 // 10}",
        "gpu": [dict(_gpu(card, machine.driver)) for card in _cards(machine)],
    }
    return '<?xml version="1.0" ?>\n' + _element("nvidia_smi_log", log)


def _gpu(card: Card, driver: str) -> Iterator[tuple[str, object]]:
    running = [process for process in card.processes if figures.runs(process, "/proc")]
    yield "product_name", card.name
    yield "mig_mode", {"current_mig": "Disabled" if card.mig is None else "Enabled"}
    yield "uuid", card.uuid
    yield "minor_number", card.minor
    yield "pci", {"pci_bus_id": card.pci and card.pci.upper().rjust(16, "0")}
    yield "fb_memory_usage", _memory(card, None, running)
    devices = [{"gpu_instance_id": one.gi, "fb_memory_usage": _memory(card, one, running)} for one in card.mig or ()]
    yield "mig_devices", {"mig_device": devices}
    if card.memory_mib is None:  # A Jetson's nvidia-smi tells next to nothing.
        return
    readings = figures.readings(card.readings, running)
    if card.mig is None:
        percentages = {
            "gpu_util": readings.utilization,
            "memory_util": readings.memory_utilization,
            "encoder_util": figures.load(running, "encoder"),
            "decoder_util": figures.load(running, "decoder"),
        }
        yield "utilization", _with_unit(percentages, "%")
    temperatures = {
        "gpu_temp": readings.temperature,
        "gpu_temp_slow_threshold": readings.slowdown_temperature,
        "memory_temp": readings.memory_temperature,
    }
    yield "temperature", _with_unit(temperatures, "C")
    power = {"average_power_draw": readings.power_watts, "current_power_limit": readings.power_limit_watts}
    yield "gpu_power_readings", {tag: f"{watts:.2f} W" for tag, watts in power.items()}
    yield "clocks", _with_unit({"sm_clock": readings.sm_clock_mhz, "mem_clock": readings.memory_clock_mhz}, "MHz")
    listed = (process for process in running if figures.is_listed(process, driver))
    rows = {(one.pid, one.gi): {"pid": one.pid, **_with_unit({"used_memory": one.memory_mib}, "MiB")} for one in listed}
    yield "processes", {"process_info": list(rows.values())}


def _memory(card: Card, instance: Instance | None, running: list[Process]) -> dict[str, str | None]:
    if not (instance or card).memory_mib:
        return {"total": None}
    total, reserved, used = figures.memory_mib(card, instance, running)
    return _with_unit({"total": total, "reserved": reserved, "used": used, "free": total - reserved - used}, "MiB")


def _with_unit(values: Mapping[str, int | None], unit: str) -> dict[str, str | None]:
    return {tag: None if value is None else f"{value} {unit}" for tag, value in values.items()}
