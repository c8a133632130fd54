import os
import shutil

import pytest

from deviceplugin.doctor import driver
from deviceplugin.gpu.discovery import Discovery, NoGpuError

STEPS = ("driver", "driver files")
LISTS = "etc/nvidia-container-runtime/host-files-for-container.d"


@pytest.mark.parametrize("host", ["t4", "a100", "mig", "orin", "thor-dgpu", "wsl"])
def test_sound_driver(make_target, host):
    """No kind of sound host has a finding in its driver."""
    assert {f["level"] for f in make_target(host).doctor().findings(*STEPS)} == {"ok"}


@pytest.mark.parametrize(
    ("host", "fault", "finding", "words"),
    [
        ("t4", ("unload",), "failure no-driver", "nvidia-smi"),
        ("t4", ("upgrade", "999.20"), "failure driver-mismatch", "999.20"),
        ("t4", ("remove-uvm",), "failure missing-device-node", "/dev/nvidia-uvm"),
        ("t4", ("lose", "0"), "failure gpu-unhealthy", "Xid"),
        ("pcie", ("lose", "1"), "warning gpu-unhealthy", "Xid"),
    ],
)
def test_driver_faults(make_target, host, fault, finding, words):
    """Each fault of the driver has its own finding, and only a failure makes its step the broken one."""
    target = make_target(host)
    target.inject(*fault)
    result = target.doctor()
    assert result.faults(*STEPS) == {finding}
    assert words in result.text("driver") + result.text("driver files")
    assert (result.json["firstBrokenStep"] in STEPS) == finding.startswith("failure")


def test_uvm_made_by_the_runtime(target):
    """A missing /dev/nvidia-uvm is no failure where NVIDIA's runtime will make it."""
    target.inject("remove-uvm")
    target.nvidia_runtime()
    assert target.doctor().faults(*STEPS) == {"warning missing-device-node"}
    assert target.doctor(DEVICE_LIST_STRATEGY="cdi-cri").faults(*STEPS) == {"failure missing-device-node"}
    target.toolkit("1.18.0")  # which no longer runs nvidia-container-cli
    assert target.doctor().faults(*STEPS) == {"failure missing-device-node"}


def test_driver_without_its_compute_libraries(target):
    """NVML alone shows a healthy GPU, on which no pod can compute."""
    for path in list(target.node.host.root.rglob("libcuda.so*")):
        path.unlink()
    assert target.doctor().faults(*STEPS) == {"failure no-driver"}


@pytest.mark.parametrize(("host", "family"), [("t4", ""), ("orin", ""), ("orin", "Tegra")])
def test_recreated_kind_node(make_target, host, family):
    """Device nodes without driver files mean a lost set-up on a kind node, and no driver elsewhere."""
    target = make_target(host)
    root = target.node.host.root
    for folder in ("usr", "etc", "lib"):
        shutil.rmtree(root / folder, ignore_errors=True)
    (root / "sys/devices/soc0").mkdir(parents=True)
    (root / "sys/devices/soc0/family").write_text(family)
    assert target.doctor().faults(*STEPS) == {"failure no-driver"}
    target.write("/kind/version")
    assert target.doctor().faults(*STEPS) == {"failure kind-node-not-set-up"}


def test_sym_that_is_a_file(make_target):
    """A copied link is a warning, and a failure where NVIDIA's runtime would trip over it."""
    target = make_target("orin")
    link = target.node.host.root / "usr/lib/aarch64-linux-gnu/libcuda.so"
    link.unlink()
    link.write_text("copied")
    assert target.doctor().faults(*STEPS) == {"warning sym-is-not-a-link"}
    target.nvidia_runtime()
    assert target.doctor().faults(*STEPS) == {"failure sym-is-not-a-link"}


def test_bad_csv_line(make_target):
    """A line that cannot be parsed is named by its file."""
    target = make_target("orin")
    with (target.node.host.root / LISTS / "drivers.csv").open("a") as file:
        file.write("nonsense\n")
    result = target.doctor()
    assert result.faults(*STEPS) == {"warning csv-line"}
    assert "drivers.csv" in result.text("driver files")


@pytest.mark.parametrize("cause", ["forbidden", "broken"])
@pytest.mark.parametrize(("user", "faults"), [(0, {"failure privileges"}), (1000, set())])
def test_gpus_that_may_not_be_opened(target, monkeypatch, cause, user, faults):
    """Root that may not open the GPUs lacks privilege, whatever NVML calls it; another user just cannot check."""
    real_open = os.open

    def scan(*_):
        raise NoGpuError("no GPU found", cause)

    def guarded_open(path, *arguments, **options):
        if str(path).endswith("/dev/nvidiactl"):
            raise PermissionError(1, "Operation not permitted")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Discovery, "scan", scan)
    monkeypatch.setattr(driver.os, "open", guarded_open)
    monkeypatch.setattr(driver.os, "geteuid", lambda: user)
    assert (
        target.doctor(GPUPLUG_SIMULATE=None, DRIVER_ROOT_CTR_PATH=str(target.node.host.root)).faults(*STEPS) == faults
    )
