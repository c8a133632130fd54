"""A Jetson's figures, from the files of each generation of boards."""

import pytest

from deviceplugin.gpu.tegra_nvmap import NVMAP_FOLDER, NoList, parse_clients, read_nvmap
from deviceplugin.gpu.tegra_stats import read_tegra
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.stats import Figures, GpuSample, ProcessSample
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.tree import Folder, Regular, lay_out

HEADER = b"CLIENT                        PROCESS      PID        SIZE\n"
ZONE = "/sys/devices/virtual/thermal/thermal_zone2"


def listing(*rows):
    """With the kernel's format strings."""
    lines = (b"%-18s %18s %8u %10uK\n" % (b"user", *row) for row in rows)
    return HEADER + b"".join(lines) + b"%-18s %-18s %8s %10uK\n" % (b"total", b"", b"", sum(row[2] for row in rows))


def view_of(root, files, host=None):
    lay_out(root, {name: Folder() if data is None else Regular(data) for name, data in files.items()})
    return HostView(Settings(kernel_root=str(root), host_root=str(host or root)))


def sample_of(view):
    return read_tegra(view, read_nvmap(view))


def simulated(name, folder):
    host = SimulatedHost(name, folder)
    with host.changing() as machine:
        inject(machine, "work", ("0", "77", "60", "300"))
        inject(machine, "reading", ("0", "smClockMhz", "918"))
    return sample_of(HostView(host.apply(Settings())))


def test_the_simulated_orin_follows_its_state(tmp_path):
    assert simulated("orin", tmp_path) == GpuSample(
        figures=Figures(
            utilization=60,
            sm_clock_mhz=918,
            temperature_celsius=54,
            rail_watts={"VDD_CPU_CV": 2, "VDD_GPU_SOC": 20},
            memory_used_bytes=300 << 20,
            memory_total_bytes=256 << 30,
        ),
        processes=(ProcessSample(pid=77, memory_bytes=300 << 20),),
    )
    clients, maps = (parse_clients((tmp_path / NVMAP_FOLDER[1:] / name).read_bytes()) for name in ("clients", "maps"))
    assert clients == maps


def test_thor_leaves_load_and_processes_to_nvml_even_if_it_has_nvmap(tmp_path):
    """Its nvmap lists a CUDA program with no memory, which must not pass for an idle GPU."""
    expected = GpuSample(
        figures=Figures(sm_clock_mhz=918, temperature_celsius=54, rail_watts={"VDD_CPU_CV": 2, "VDD_GPU": 20})
    )
    assert simulated("thor-dgpu", tmp_path) == expected
    assert sample_of(view_of(tmp_path, {f"{NVMAP_FOLDER}/clients": listing((b"python3", 77, 0))})) == expected


@pytest.mark.parametrize("name", ["gpu", "gp10b", "gv11b"])
def test_jetpack_4(tmp_path, name):
    devfreq, monitor = "/sys/class/devfreq", "/sys/bus/i2c/drivers/ina3221x/6-0040/iio:device0"
    files = {
        f"{devfreq}/15340000.vic/device/of_node/name": b"vic\0",
        f"{devfreq}/15340000.vic/cur_freq": b"115200000\n",
        f"{devfreq}/57000000.{name}/device/of_node/name": f"{name}\0".encode(),
        f"{devfreq}/57000000.{name}/device/load": b"997\n",
        f"{devfreq}/57000000.{name}/cur_freq": b"76800000\n",
        f"{ZONE}/type": b"GPU-therm\n",
        f"{ZONE}/temp": b"-4500\n",
        f"{monitor}/rail_name_0": b"POM_5V_IN\n",
        f"{monitor}/in_power0_input": b"2150\n",
        f"{monitor}/rail_name_1": b"POM_5V_GPU\n",
    }
    figures = Figures(utilization=99.7, sm_clock_mhz=76.8, temperature_celsius=-4.5, rail_watts={"POM_5V_IN": 2.15})
    assert sample_of(view_of(tmp_path, files)) == GpuSample(figures=figures)


@pytest.mark.parametrize("temperature", [b"-256000\n", b"", None])
def test_a_powered_down_gpu_has_no_temperature(tmp_path, temperature):
    assert sample_of(view_of(tmp_path, {f"{ZONE}/type": b"gpu-thermal\n", f"{ZONE}/temp": temperature})) == GpuSample()


@pytest.mark.parametrize("name", [b"Web Content", b"job 12 34K", b"", b"a 1 1K\n", b"\ntotal 0K\n", b"\xff\xfe"])
def test_no_name_hides_a_row_or_makes_one_up(name):
    listed = parse_clients(listing((name, 4_000_000, 8), (b"trtexec", 12, 4)))
    assert [(client.pid, client.memory_bytes) for client in listed.clients] == [(12, 4096), (4_000_000, 8192)]


def test_rows_of_one_pid_are_added_and_those_without_memory_or_process_are_left_out():
    listed = parse_clients(listing((b"job", 5, 8), (b"jtop", 6, 0), (b"kernel", 0, 16), (b"job", 5, 4)))
    assert [(client.pid, client.name, client.memory_bytes) for client in listed.clients] == [(5, "job", 12 << 10)]
    assert listed.total_bytes == 28 << 10


@pytest.mark.parametrize("data", [None, b"", HEADER, HEADER + b"user job 5 3M\ntotal 0K\n", listing()[:-3]])
def test_a_list_that_cannot_be_read_is_unknown_and_not_empty(tmp_path, data):
    view = view_of(tmp_path, {f"{NVMAP_FOLDER}/clients": data})
    assert isinstance(read_nvmap(view), Unknown)
    assert sample_of(view) == GpuSample()


def test_a_pod_finds_the_list_under_the_hosts_root(tmp_path):
    pod, host = tmp_path / "pod", tmp_path / "host"
    assert isinstance(read_nvmap(view_of(pod, {"/sys/kernel/debug": None}, host)), NoList)
    view_of(host, {f"{NVMAP_FOLDER}/maps": b"user job 5 8K\ntotal 8K\n"})
    assert [client.pid for client in read_nvmap(view_of(pod, {}, host)).clients] == [5]
