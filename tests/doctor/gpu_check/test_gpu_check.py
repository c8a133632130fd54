"""`gpuplug gpu-check`, on simulated hosts with a stand-in for libcuda."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from deviceplugin.doctor.gpu_check.figures import compare_figures
from deviceplugin.doctor.gpu_check.smi import compare
from deviceplugin.model.inventory import Gpu, Inventory, MigInstance
from deviceplugin.model.stats import Figures, GpuSample
from deviceplugin.simulation.elf import shared_library
from deviceplugin.simulation.faults import inject


def with_cuda(node, compiler):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    gpu = node.host.state.read().gpus[0].uuid
    uuid = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(gpu[4:].replace("-", "")))
    library = next(node.host.root.rglob("libcuda.so.1")).resolve()
    options = [f'-DUUID="{uuid}"', f'-DCOMPILER="{compiler}"', "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *options, Path(__file__).with_name("cuda.c"), "-o", library, "-ldl"], check=True)
    return gpu


def test_each_device_must_be_itself_and_alone(make_node):
    """The stand-in has one UUID, so the check passes for that GPU only."""
    node = make_node("pcie")
    gpu = with_cuda(node, "libnvidia-ptxjitcompiler.so.1")
    done = node.run("gpu-check")
    if "without isolation" in done.stdout:
        pytest.skip("this user can make no mount namespace")
    assert f"- {gpu}: the kernel ran (in a root with only those files)" in done.stdout
    assert done.stdout.count(f"FAILED: CUDA sees {gpu[4:]}, not this one alone") == 3
    assert (done.returncode, "DIFFERS" in done.stdout, done.stdout.count("| the same |")) == (1, False, 23)


def test_a_file_that_the_spec_lacks_fails_with_and_without_isolation(make_node):
    node = make_node("t4")
    (secret := node.folder / "libsecret.so").write_bytes(shared_library("libsecret.so", {}))
    with_cuda(node, secret)
    done = node.run("gpu-check")
    assert done.returncode == 1
    assert "cuModuleLoadData fails with CUDA error 221" in done.stdout or "without isolation" in done.stdout
    assert f"files that the spec lacks: {secret} " in node.run("gpu-check", "--no-isolation").stdout
    with_cuda(node, next(node.host.root.rglob("libnvidia-ptxjitcompiler.so.*.*")))
    done = node.run("gpu-check", "--no-isolation")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "**Every check passed.**")


def test_a_simulated_host_has_figures_and_says_why_its_trials_fail(make_node):
    node = make_node("t4")
    with node.host.changing() as machine:
        inject(machine, "work", ("0", str(os.getpid()), "50", "700"))
        inject(machine, "unsupport", ("0", "nvmlDeviceGetPowerUsage"))
    done = node.run("gpu-check")
    assert "| GPU 0 | utilization | 50 % | 50 % |" in done.stdout
    assert "| GPU 0 | memory of processes | 700 MiB | 700 MiB |" in done.stdout
    assert re.findall(".*DIFFERS.*", done.stdout) == ["| GPU 0 | power | - | DIFFERS: 200 W |"]
    assert (done.returncode, "expect each trial to fail" in done.stdout) == (1, True)


def test_differences_from_nvidia_smi_are_found():
    report = """WARNING: infoROM is corrupted
    <?xml version="1.0" ?><!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
    <nvidia_smi_log><driver_version>570.1</driver_version><gpu id="00000000:3B:00.0">
      <uuid>GPU-a</uuid><minor_number>2</minor_number><mig_mode><current_mig>Enabled</current_mig></mig_mode>
      <mig_devices><mig_device><fb_memory_usage><total>4864 MiB</total></fb_memory_usage></mig_device></mig_devices>
      <pci><pci_bus_id>00000000:3B:00.0</pci_bus_id></pci><product_name>N/A</product_name>
      <fb_memory_usage><total>40960 MiB</total></fb_memory_usage>
    </gpu><gpu><uuid>GPU-b</uuid></gpu></nvidia_smi_log>"""
    listing = "GPU 0: A100 (UUID: GPU-a)\n  MIG 1g.5gb      Device  0: (UUID: MIG-1)\nGPU 1: A100 (UUID: GPU-b)"
    instance = MigInstance(uuid="MIG-1", index="0:0", gi=7, ci=0, profile="1g.6gb")
    gpu = Gpu(
        id="GPU-a",
        index="0",
        name="A100",
        uuid="GPU-a",
        minor=0,
        pci="0000:3b:00.0",
        numa=None,
        memory_bytes=40 << 30,
        compute_capability=None,
        mig_enabled=True,
        instances=(instance,),
    )
    rows = compare(
        Inventory(platform="nvml", gpus=(gpu,), driver_version="570.1"),
        lambda *words: listing if words == ("-L",) else report,
    )
    differences = {row.field: row.theirs for row in rows if row.differs}
    assert differences == {"GPUs": "GPU-a GPU-b", "minor": "2", "MIG instances": "1g.5gb MIG-1"}


def test_a_figure_may_move_but_not_stay_wrong():
    report = """<nvidia_smi_log><gpu><uuid>GPU-a</uuid>
      <utilization><gpu_util>{} %</gpu_util><memory_util>50 %</memory_util>
        <encoder_util>N/A</encoder_util></utilization>
      <temperature><gpu_temp>42 C</gpu_temp><memory_temp>50 C</memory_temp></temperature>
      <power_readings><power_draw>25.58 W</power_draw></power_readings>
      <mig_devices><mig_device><gpu_instance_id>7</gpu_instance_id>
        <fb_memory_usage><used>900 MiB</used></fb_memory_usage></mig_device></mig_devices>
    </gpu></nvidia_smi_log>"""
    reports = (ElementTree.fromstring(report.format(percent)) for percent in (100, 5, 100))
    moving = iter([10, 90] * 3)

    def read():
        figures = Figures(
            utilization=0,
            memory_utilization=next(moving),
            encoder_utilization=3,
            temperature_celsius=40,
            memory_temperature_celsius=40,
            power_watts=25580,
        )
        return {"GPU-a": GpuSample(figures=figures, instances={7: Figures(memory_used_bytes=12 << 20)})}

    gpu = Gpu(id="GPU-a", index="0", uuid="GPU-a", instances=(MigInstance(uuid="MIG-1", index="0:0", gi=7, ci=0),))
    rows = compare_figures(Inventory(platform="nvml", gpus=(gpu,)), read, lambda: next(reports))
    assert [(row.figure.title, row.theirs, row.differs) for row in rows] == [
        ("utilization", 5, False),
        ("memory utilization", 50, False),
        ("encoder", None, False),
        ("temperature", 42, False),
        ("memory temperature", 50, True),
        ("power", 25.58, True),
        ("memory used", 900, True),
    ]
