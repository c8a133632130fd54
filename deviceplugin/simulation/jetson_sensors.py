"""The files in which a simulated Jetson tells what its GPU is doing, laid out as JetPack 6 and 7 have them."""

from deviceplugin.simulation import figures
from deviceplugin.simulation.machine import Card, Machine, Process

_ORIN_GPU = "/sys/devices/platform/bus@0/17000000.gpu"
_THOR_GPU = "/sys/devices/platform/bus@0/d0b0000000.pcie"
_MONITOR = "/sys/devices/platform/bus@0/c240000.i2c/i2c-1/1-0040/hwmon/hwmon1"
_THERMAL = "/sys/devices/virtual/thermal"
_NVMAP = "/sys/kernel/debug/nvmap/iovmm"
_MILLIVOLTS = 20_000
_CPU_WATTS = 2
_NAMES = {"graphics": "Xorg", "mps-server": "nvidia-cuda-mps"}


def sensor_files(machine: Machine) -> tuple[dict[str, str], dict[str, str]]:
    """The text of each file, and the target of each link."""
    card = next((card for card in machine.gpus if "(nvgpu)" in card.name or _is_thor(card)), None)
    if card is None or card.condition == "gone" or not machine.driver_loaded:
        return {}, {}
    readings = figures.readings(card.readings, card.processes)
    load = readings.utilization or 0
    # The usual figure is a server GPU's, which draws ten times as much.
    watts = 5 + load / 4 if card.readings.power_watts is None else card.readings.power_watts
    device, engine = (_THOR_GPU, "gpu-gpc-0") if _is_thor(card) else (_ORIN_GPU, "17000000.gpu")
    devfreq = f"{device}/devfreq/{engine}"
    values: dict[str, object] = {
        f"{devfreq}/cur_freq": (readings.sm_clock_mhz or 0) * 1_000_000,
        f"{_THERMAL}/thermal_zone0/type": "cpu-thermal",
        f"{_THERMAL}/thermal_zone0/temp": 47_250,
        f"{_THERMAL}/thermal_zone1/type": "gpu-thermal",
        f"{_THERMAL}/thermal_zone1/temp": (readings.temperature or 0) * 1000,
        f"{_MONITOR}/name": "ina3221",
        f"{_MONITOR}/in7_label": "sum of shunt voltages",
    }
    rails = {"VDD_GPU" if _is_thor(card) else "VDD_GPU_SOC": watts, "VDD_CPU_CV": _CPU_WATTS, "NC": 0}
    for channel, (name, rail_watts) in enumerate(rails.items(), 1):
        values[f"{_MONITOR}/in{channel}_label"] = name
        values[f"{_MONITOR}/in{channel}_input"] = _MILLIVOLTS
        values[f"{_MONITOR}/curr{channel}_input"] = round(rail_watts * 1_000_000 / _MILLIVOLTS)
    files = {path: f"{value}\n" for path, value in values.items()}
    if not _is_thor(card):
        files |= {f"{device}/load": f"{10 * load}\n", f"{device}/of_node/name": "gpu\0"}
        files[f"{_NVMAP}/clients"] = _nvmap_list(card.processes, with_buffers=False)
        files[f"{_NVMAP}/maps"] = _nvmap_list(card.processes, with_buffers=True)
    links = {f"/sys/class/devfreq/{engine}": devfreq, f"{devfreq}/device": device, "/sys/class/hwmon/hwmon1": _MONITOR}
    return files, links


def _is_thor(card: Card) -> bool:
    return "NVIDIA Thor" in card.name


def _nvmap_list(running: list[Process], *, with_buffers: bool) -> str:
    """A file cannot notice that a process has ended, so its row stays, as it does on a board while a child lives."""
    lines = [f"{'CLIENT':<18} {'PROCESS':>18} {'PID':>8} {'SIZE':>11}"]
    if with_buffers:
        lines.append(f"{'':37} {'BASE':>8} {'SIZE':>11} {'FLAGS':>8} {'SHARE':>6} {'UID':>9}")
    sizes = [(process.memory_mib or 0) << 10 for process in running]
    for process, size in zip(running, sizes, strict=True):
        lines.append(f"{'user':<18} {_NAMES.get(process.kind, 'python3'):>18} {process.pid:>8} {size:>10}K")
        if with_buffers:
            lines += [f"{'':37} {0:>8} {size:>10}K {'8000003':>8} {1:>6} {0:>16}", ""]
    lines.append(f"{'total':<46} {sum(sizes):>10}K")
    return "".join(f"{line}\n" for line in lines)
