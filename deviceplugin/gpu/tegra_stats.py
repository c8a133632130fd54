"""What a Jetson's GPU is doing, from sysfs. Before Thor, NVML has none of these figures."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.gpu.tegra import THOR_DEVFREQ
from deviceplugin.gpu.tegra_nvmap import ClientList, Clients
from deviceplugin.host.view import HostView
from deviceplugin.model.stats import Figures, GpuSample, ProcessSample
from deviceplugin.parsing.text import MAX_LABEL, one_line

_GPU_NAMES = ("gpu", "gp10b", "gv11b", "ga10b", "gb10b")  # in the device tree
_POWERED_DOWN_CELSIUS = -256
_UNCONNECTED_RAIL = "NC"
_CHANNELS = 3  # of an INA3221; its driver also has a label for their sum, which is no rail


def read_tegra(view: HostView, clients: Clients) -> GpuSample:
    """The integrated GPU's figures. It has memory and processes only if the board lists its clients."""
    sys = Path(view.kernel.local("/sys"))
    devfreq = _devfreq(sys, thor=Path(view.kernel.local(THOR_DEVFREQ)))
    figures = Figures(
        utilization=_number(devfreq / "device/load", per_unit=10),
        sm_clock_mhz=_number(devfreq / "cur_freq", per_unit=1_000_000),
        temperature_celsius=_temperature(sys),
        rail_watts=dict(sorted([*_hwmon_rails(sys), *_iio_rails(sys)])),
    )
    if not isinstance(clients, ClientList):
        return GpuSample(figures=figures)
    figures = replace(figures, memory_used_bytes=clients.total_bytes, memory_total_bytes=_board_memory(view))
    processes = (ProcessSample(pid=c.pid, compute=c.compute, memory_bytes=c.memory_bytes) for c in clients.clients)
    return GpuSample(figures=figures, processes=tuple(processes))


def _devfreq(sys: Path, thor: Path) -> Path:
    """The GPU's folder among those of the engines whose clock scales. It need not exist."""
    if _text(thor / "cur_freq"):  # Thor's GPU has a second folder, for the clock of its video engines.
        return thor
    folders = sorted(sys.glob("class/devfreq/*"))
    return next((folder for folder in folders if _text(folder / "device/of_node/name") in _GPU_NAMES), thor)


def _temperature(sys: Path) -> float | None:
    for zone in sorted(sys.glob("devices/virtual/thermal/thermal_zone*")):
        if _text(zone / "type").lower().startswith("gpu"):
            celsius = _number(zone / "temp", per_unit=1000)
            return None if celsius == _POWERED_DOWN_CELSIUS else celsius
    return None


def _hwmon_rails(sys: Path) -> Iterator[tuple[str, float]]:
    """The rails from JetPack 5 on."""
    for monitor in sys.glob("class/hwmon/hwmon*"):
        if _text(monitor / "name") != "ina3221":
            continue
        for channel in range(1, _CHANNELS + 1):
            if name := _rail_name(monitor / f"in{channel}_label"):
                volts = _number(monitor / f"in{channel}_input", per_unit=1000)
                amperes = _number(monitor / f"curr{channel}_input", per_unit=1000)
                if volts is not None and amperes is not None:
                    yield name, round(volts * amperes, 3)


def _iio_rails(sys: Path) -> Iterator[tuple[str, float]]:
    """The rails of JetPack 4, which is the last for the Nano and the TX2."""
    for monitor in sys.glob("bus/i2c/drivers/ina3221x/*/iio:device*"):
        for channel in range(_CHANNELS):
            name = _rail_name(monitor / f"rail_name_{channel}")
            watts = _number(monitor / f"in_power{channel}_input", per_unit=1000)
            if name and watts is not None:
                yield name, watts


def _rail_name(label: Path) -> str | None:
    name = one_line(_text(label), MAX_LABEL)
    return None if name in ("", _UNCONNECTED_RAIL) else name


def _board_memory(view: HostView) -> int | None:
    """The GPU has no memory of its own, and can take any of the board's."""
    total = re.search(r"^MemTotal: +(\d+) kB", _text(Path(view.kernel.local("/proc/meminfo"))), re.MULTILINE)
    return int(total[1]) << 10 if total else None


def _number(path: Path, *, per_unit: int) -> float | None:
    try:
        return int(_text(path)) / per_unit
    except ValueError:
        return None


def _text(path: Path) -> str:
    """Empty if the file cannot be read, as a sensor's cannot while its part of the chip is powered down."""
    try:
        return path.read_bytes().decode(errors="replace").strip("\0\n ")
    except OSError:
        return ""
