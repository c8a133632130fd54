"""`gpuplug gpu-check`, on simulated hosts with a stand-in for libcuda."""

import shutil
import subprocess
from pathlib import Path

import pytest

from deviceplugin.doctor.gpu_check.smi import compare
from deviceplugin.model.inventory import Gpu, Inventory, MigInstance
from deviceplugin.simulation.elf import shared_library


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


def test_a_simulated_host_says_why_its_trials_fail(make_node):
    done = make_node("t4").run("gpu-check")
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
