"""The real driver's NVML and nvidia-modprobe, and the bundle that takes `gpu-check` to a real GPU."""

import ctypes
import inspect
import json
import os
import re
import shutil
import sys
from unittest import mock

import pynvml
import pytest

from deviceplugin.doctor.gpu_check.figures import FIGURES
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.nodes import NodeMaker
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.host.library import InterceptedLibrary
from deviceplugin.host.view import HostView
from deviceplugin.model.stats import GpuSample
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost
from tests.e2e.cluster import GPUPLUG, HERE, run
from tests.e2e.driver import (
    CAPS_MAJOR,
    GPU,
    TOP,
    UVM_MAJOR,
    VERSIONS,
    driver_root,
    full_version,
    kernel_files,
    library,
    software,
    write_files,
    x86_only,
)

pytestmark = x86_only

# What each driver lacks of the symbols that gpuplug calls. docs/guides/driver.md says what that costs.
LACKING = {"550": {"nvmlDeviceGetAddressingMode"}}
LACKING["535"] = LACKING["550"] | {"nvmlDeviceGetGpuFabricInfoV"}
LACKING["470"] = LACKING["535"] | {
    "nvmlDeviceGetGpuFabricInfo",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
    "nvmlDeviceGetMPSComputeRunningProcesses_v3",
    "nvmlDeviceGetGpuInstanceProfileInfoV",
    "nvmlGpuInstanceGetComputeInstanceProfileInfoV",
    "nvmlDeviceGetMemoryInfo_v2",  # the first version has no figure for what the driver reserves
    "nvmlDeviceGetCurrentClocksEventReasons",  # it has the same under its earlier name
    *(f"nvmlGpm{name}" for name in ("QueryDeviceSupport", "SampleAlloc", "SampleFree", "SampleGet")),  # from Hopper on
    *(f"nvmlGpm{name}" for name in ("MigSampleGet", "MetricsGet")),
}


def symbols_behind(name):
    """The C functions that one of pynvml's can call."""
    source = inspect.getsource(inspect.unwrap(getattr(pynvml, name))).partition(":")[2]
    symbols = set(re.findall(r"_nvmlGetFunctionPointer\(\W(\w+)", source))
    for called in set(re.findall(r"\b(nvml[A-Z]\w+)\(", source)) - {name}:
        symbols |= symbols_behind(called)
    return symbols


def called_symbols():
    source = "".join(path.read_text() for path in (TOP / "deviceplugin/gpu").glob("*.py"))
    names = set(re.findall(r"pynvml\.(nvml[A-Z]\w+)", source)) - {"nvmlLib", "nvmlMemory_v2"}  # no functions
    behind = {name: symbols_behind(name) for name in names}
    assert len(names) > 50 and all(behind.values())
    return set().union(*behind.values())


def exported(version):
    listing = run("nm", "--dynamic", "--defined-only", library(version, "libnvidia-ml.so.1")).stdout
    return {line.split()[-1] for line in listing.splitlines()}


class OlderLibrary:
    """The simulated NVML, with only the functions that a real one has."""

    def __init__(self, simulated, symbols):
        self._simulated, self._symbols = simulated, symbols

    def __getattr__(self, symbol):
        if symbol not in self._symbols:
            raise AttributeError(symbol)
        return getattr(self._simulated, symbol)


@pytest.fixture
def mig_host(tmp_path, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return SimulatedHost("mig", tmp_path / "host")


@pytest.mark.parametrize("version", VERSIONS)
def test_every_nvml_symbol_that_we_call(version):
    assert called_symbols() - exported(version) == LACKING[version]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_drivers_symbols_are_enough_for_gpus_instances_processes_and_figures(mig_host, version):
    with mig_host.changing() as machine:
        inject(machine, "work", ("1", str(os.getpid()), "70", "900"))
    symbols, settings = exported(version), mig_host.apply(Settings())
    discovery = Discovery(lambda path: OlderLibrary(mig_host.load_library(path), symbols))
    discovery.nvml.with_attributes = True
    try:
        view = HostView(settings)
        inventory = discovery.scan(view, settings)
        split, whole = inventory.gpus
        assert [instance.profile for instance in split.instances] == ["3g.20gb", "2g.10gb", "1g.5gb"]
        assert (split.fault, split.warnings, whole.fault, whole.warnings) == (None, (), None, ())
        assert [context.pid for context in discovery.nvml.processes(whole.id)] == [os.getpid()]
        samples = StatsReader(discovery.nvml, seconds=60).read(Scan(settings=settings, view=view, inventory=inventory))
        assert samples[split.id].instances[2].memory_total_bytes == 20096 << 20
        assert (samples[whole.id].figures.utilization, samples[whole.id].figures.throttled_by) == (70, ())
        assert [(one.memory_bytes, one.utilization) for one in samples[whole.id].processes] == [(900 << 20, 70)]
    finally:
        discovery.nvml.close()


@pytest.mark.parametrize("version", VERSIONS)
def test_the_real_nvml_refuses_every_figure_and_none_is_made_up(mig_host, version):
    """The simulated library finds the GPUs, and the real one, which cannot start, is then asked about them."""
    real, statuses = ctypes.CDLL(library(version, "libnvidia-ml.so.1")), {}

    def call_real(symbol, function, *arguments):
        statuses[symbol] = function(*arguments)
        return statuses[symbol]

    settings, discovery = mig_host.apply(Settings()), Discovery(mig_host.load_library)
    view = HostView(settings)
    scan = Scan(settings=settings, view=view, inventory=discovery.scan(view, settings))
    with mock.patch.multiple(pynvml, nvmlLib=InterceptedLibrary(real, call_real), _nvmlGetFunctionPointer_cache={}):
        samples = StatsReader(discovery.nvml, seconds=60).read(scan)
    discovery.nvml.close()
    assert list(samples.values()) == [GpuSample(error="the driver gives no figures")] * 2
    assert len(statuses) > 15 and set(statuses.values()) == {pynvml.NVML_ERROR_UNINITIALIZED}


@pytest.mark.parametrize("version", VERSIONS)
def test_the_real_nvidia_smi_has_each_figure_where_gpu_check_looks(version):
    """The program holds the DTD of its report, which it prints only with a GPU."""
    (program,) = driver_root(version).glob("usr/lib/nvidia/*/nvidia-smi")
    elements = re.findall(r"<!ELEMENT +(\w+)\s+([^>]*)>", program.read_bytes().decode("latin-1"))
    paths = {f"{parent}/{child}" for parent, children in elements for child in re.findall(r"\w+", children)}
    reachable = {path for path in paths if f"gpu/{path.partition('/')[0]}" in paths}
    lacking = [figure.field for figure in FIGURES if reachable.isdisjoint(figure.paths)]
    assert lacking == (["memory_reserved_bytes"] if version == "470" else [])
    assert {"process_info/used_memory", "mig_device/gpu_instance_id", "mig_device/fb_memory_usage"} <= paths


@pytest.mark.parametrize("version", VERSIONS)
def test_the_real_nvml_is_found_and_says_that_no_module_is_loaded(version):
    done = run(GPUPLUG, "cdi", "generate", "--driver-root", driver_root(version), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "(NVML error 9)" in done.stderr
    assert "load the kernel module" in done.stderr


@pytest.mark.parametrize("has_udev", [True, False])
def test_the_real_modprobe_makes_every_node_of_a_mig_host(mig_host, roots, has_udev):
    """It runs inside the driver root. Without udev's /dev/char, it fails after each node that it has made."""
    settings, root = mig_host.apply(Settings()), mig_host.root
    discovery = Discovery(mig_host.load_library)
    inventory = discovery.scan(HostView(settings), settings)
    discovery.nvml.close()
    run("cp", "-an", f"{roots['debian']}/.", root, check=False)  # a C library for the program
    shutil.copy(driver_root("550") / "usr/bin/nvidia-modprobe", root / "usr/bin")
    write_files(root, kernel_files())
    shutil.rmtree(root / "dev")
    (root / ("dev/char" if has_udev else "dev")).mkdir(parents=True)

    assert NodeMaker().make_missing(HostView(settings), inventory)
    capabilities = [node for instance in inventory.gpus[0].instances for node in instance.capability_nodes]
    expected = {node: (CAPS_MAJOR, int(node.rpartition("cap")[2])) for node in capabilities}
    expected |= {"/dev/nvidiactl": (195, 255), "/dev/nvidia0": (195, 0), "/dev/nvidia1": (195, 1)}
    expected["/dev/nvidia-uvm"] = UVM_MAJOR, 0
    assert len(expected) == 10
    assert {node: (root / node[1:]).stat().st_rdev for node in expected} == {
        node: os.makedev(*numbers) for node, numbers in expected.items()
    }


def test_gpu_check_loads_the_real_libcuda_and_records_the_real_files(tmp_path):
    """The trial gets as far as a missing GPU, and the replay gives the spec of the driver's own tree."""
    root, hardware, recording = tmp_path / "root", tmp_path / "hardware", tmp_path / "host.json"
    run("cp", "-a", driver_root("550"), root)
    card = {"uuid": GPU, "name": "Tesla T4", "memoryMib": 15360, "minor": 0, "pci": "0000:00:04.0"}
    (tmp_path / "t4.json").write_text(
        json.dumps({"description": "A T4", "driver": full_version("550"), "gpus": [card]})
    )
    SimulatedHost(str(tmp_path / "t4.json"), hardware)
    run("cp", "-a", hardware / "dev", root)
    gpuplug = (
        "env",
        f"NVIDIA_DRIVER_ROOT={root}",
        f"GPUPLUG_RUN_DIR={tmp_path}/run",
        sys.executable,
        HERE / "hardware.py",
        hardware,
    )
    report = run(*gpuplug, "gpu-check", "--record", recording, check=False).stdout
    assert "Triton's look-up of libcuda: it succeeds" in report
    assert "cuInit fails with CUDA error 100 (in a root with only those files)" in report

    real = run(*gpuplug, "cdi", "generate").stdout
    replayed = run(GPUPLUG, "cdi", "generate", "--simulate", recording, "--simulate-root", tmp_path / "replay").stdout
    assert re.sub(r"GPU-[0-9a-f-]{36}", GPU, replayed).replace(f"{tmp_path}/replay", str(root)) == real


def test_the_bundle_needs_nothing_but_python(tmp_path):
    """With no network and no site-packages, it checks and records a host, and the recording replays."""
    made = run(
        "env", f"PYTHON={sys.executable}", TOP / "scripts/gpu-check-bundle.sh", "3.12", "x86_64", tmp_path, timeout=600
    )
    archive = made.stdout.strip()
    assert os.path.getsize(archive) < 40 << 20
    run("tar", "-C", tmp_path, "-xf", archive)
    python = software() / "python/bin/python3.12"
    host = "--simulate", "t4", "--simulate-root", tmp_path / "host"
    done = run(
        "unshare",
        "--net",
        python,
        "-I",
        "-S",
        tmp_path / "gpu-check",
        *host,
        "--record",
        tmp_path / "t4.json",
        check=False,
    )
    assert "Python 3.12" in done.stdout, done.stderr
    assert "Triton's look-up of libcuda: it succeeds" in done.stdout
    replay = "--simulate", tmp_path / "t4.json", "--simulate-root", tmp_path / "replay"
    assert "0" in [device["name"] for device in json.loads(run(GPUPLUG, "cdi", "generate", *replay).stdout)["devices"]]
