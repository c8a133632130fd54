import errno
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import daemons, discovery, sysfs, vfio
from deviceplugin.gpu.pci import driver_of
from deviceplugin.health.policy import assess
from deviceplugin.model.health import HealthMemory

PCI = "0000:2a:00.0"  # the second GPU of h100


def binding(rig):
    return driver_of(rig.view(), PCI), rig.card(1).driver_override


def test_there_and_back(make_rig):
    """A GPU that is passed through keeps its description and its health, and returns as it was."""
    rig = make_rig("h100")
    rig.discovery.nvml.with_attributes = True
    before, view = rig.scan(), rig.view()
    vfio.check(view, before.gpus[1])
    rig.discovery.nvml.close()
    vfio.bind(view, PCI)
    vfio.bind(view, PCI)
    during = rig.scan()
    assert binding(rig) == ("vfio-pci", "vfio-pci")
    assert during.gpu(before.gpus[1].id) == replace(before.gpus[1], passed_through=True)
    assert assess(HealthMemory(1, during.boot_id, {}), during, [], {}, rig.settings, 100).gpus == {}

    vfio.restore(view, PCI)
    vfio.restore(view, PCI)
    assert (binding(rig), rig.scan()) == (("nvidia", None), before)


def test_only_gpu(make_rig):
    """NVML does not start without a GPU, which is no fault while that GPU is passed through."""
    rig = make_rig("t4")
    (gpu,) = rig.scan().gpus
    rig.discovery.nvml.close()
    vfio.bind(rig.view(), gpu.pci)
    assert (rig.scan().gpus, rig.scan().warnings) == ((replace(gpu, passed_through=True),), ())


@pytest.mark.parametrize(("seconds", "faulty"), [(15, []), (0, [1])])
def test_on_the_way_back(make_rig, monkeypatch, seconds, faulty):
    """Between the two drivers, a GPU is at fault only once it has taken too long."""
    rig = make_rig("h100")
    monkeypatch.setattr(discovery, "_RETURN_SECONDS", seconds)
    for driver in ("nvidia", "vfio-pci"):
        rig.inject("bind", "1", driver)
        rig.scan()
    rig.inject("bind", "1", "none")
    assert rig.faulty() == faulty


def test_passed_through_at_the_start(make_rig):
    """It is absent without moving the others, and is found once it is back."""
    rig = make_rig("h100")
    rig.discovery.nvml.with_attributes = True
    rig.inject("bind", "1", "vfio-pci")
    assert [(gpu.minor, gpu.attributes.bus_index) for gpu in rig.scan().gpus] == [(0, 0), (2, 2), (3, 3)]
    vfio.restore(rig.view(), PCI)
    assert [gpu.minor for gpu in rig.scan().gpus] == [0, 1, 2, 3]


def test_nodes(make_rig):
    """Each backend gets nodes that exist, and IOMMUFD gives way on a host without it."""
    rig = make_rig("h100")
    view = rig.view()
    with pytest.raises(GpuplugError, match="not bound to vfio-pci"):
        vfio.nodes(view, PCI, iommufd=False, api_device=False)
    vfio.bind(view, PCI)
    found = [vfio.nodes(view, PCI, iommufd=new, api_device=api) for new in (False, True) for api in (False, True)]
    legacy, new = "/dev/vfio/21", "/dev/vfio/devices/vfio1"
    assert found == [(legacy,), (legacy, "/dev/vfio/vfio"), (new,), (new, "/dev/iommu")]
    assert all(rig.view().dev.is_node(node) for nodes in found for node in nodes)
    with rig.host.changing() as machine:
        machine.iommufd = False
    assert vfio.nodes(view, PCI, iommufd=True, api_device=False) == (legacy,)


def test_obstacles(make_rig):
    """Each obstacle is named before anything changes."""
    rig = make_rig("mig")
    split, whole = rig.scan().gpus
    with pytest.raises(GpuplugError, match="has MIG instances"):
        vfio.check(rig.view(), split)
    for of_gpu, field, value, message in (
        (True, "bound_to", "nouveau", "bound to nouveau"),
        (True, "virtual_functions", 4, "4 SR-IOV"),
        (False, "vfio", False, "modprobe vfio_pci"),
        (False, "iommu", False, "no IOMMU group"),
    ):
        with rig.host.changing() as machine:
            setattr(machine.gpus[1] if of_gpu else machine, field, value)
        with pytest.raises(GpuplugError, match=message):
            vfio.check(rig.view(), whole)
    with pytest.raises(GpuplugError, match="bound to nouveau"):
        vfio.restore(rig.view(), whole.pci)


def test_open_in_another_process(make_rig):
    """The GPU stays with its driver until the other process has ended."""
    rig = make_rig("h100")
    script = (
        "import pathlib, sys; from deviceplugin.simulation import machine, nvml;"
        "nvml.SimulatedLibrary(machine.SharedState(pathlib.Path(sys.argv[1])), '/proc').nvmlInitWithFlags(0);"
        "print(flush=True); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script, rig.root], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        with pytest.raises(GpuplugError, match=r"busy; end the processes"):
            vfio.bind(rig.view(), PCI)
        assert binding(rig) == ("nvidia", None)
    vfio.bind(rig.view(), PCI)


def test_failed_bind(make_rig):
    """It leaves no override, and the GPU can go either way from there."""
    rig = make_rig("h100")
    for finish, driver in ((vfio.restore, "nvidia"), (vfio.bind, "vfio-pci")):
        rig.inject("fail", "vfio-pci/bind", str(errno.EINVAL))
        with pytest.raises(GpuplugError, match="vfio-pci/bind: Invalid argument"):
            vfio.bind(rig.view(), PCI)
        assert binding(rig) == (None, None)
        rig.inject("resume", "vfio-pci/bind")
        finish(rig.view(), PCI)
        assert binding(rig)[0] == driver


def test_blocked_unbind(make_rig, monkeypatch):
    """A kernel that blocks does not block the caller, and the GPU does not pass for restored meanwhile."""
    rig = make_rig("h100")
    monkeypatch.setattr(vfio, "_SECONDS", 0.05)
    rig.inject("stall", "nvidia/unbind")
    for move in (vfio.bind, vfio.restore):
        with pytest.raises(GpuplugError, match="has not answered"):
            move(rig.view(), PCI)


def test_unbind_lock(make_rig, monkeypatch):
    """No unbind without the driver's lock, where it has one; a failed unbind gives the lock back."""
    rig = make_rig("h100")
    monkeypatch.setattr(vfio, "_LOCK_PAUSE_SECONDS", 0)
    lock = rig.root / f"proc/driver/nvidia/gpus/{PCI}/unbindLock"
    lock.parent.mkdir(parents=True)
    lock.symlink_to(os.devnull)
    with pytest.raises(GpuplugError, match="unbindLock: Device or resource busy"):
        vfio.bind(rig.view(), PCI)
    lock.unlink()
    lock.touch()
    rig.inject("fail", "nvidia/unbind", str(errno.EROFS))
    with pytest.raises(GpuplugError, match="mounted writable"):
        vfio.bind(rig.view(), PCI)
    assert lock.read_text() == "0\n"


def test_files_that_a_real_kernel_gets(make_rig, monkeypatch):
    """Without the simulated kernel, the same steps land in the files of the kernel root."""
    rig = make_rig("h100")
    monkeypatch.setattr(sysfs, "_writers", {})
    names = "drivers/nvidia/unbind", f"devices/{PCI}/driver_override", "drivers/vfio-pci/bind"
    files = [rig.root / "sys/bus/pci" / name for name in names]
    for file in files:
        file.chmod(0o600)
    vfio.bind(rig.view(), PCI)
    assert [file.read_text() for file in files] == [f"{PCI}\n", "vfio-pci\n", f"{PCI}\n"]


def test_persistence(make_rig, tmp_path):
    """A GPU in persistence mode moves only once that is off."""
    rig = make_rig("h100")
    run_dir = str(tmp_path / "run")
    assert not daemons.is_persistent(rig.view(), run_dir, PCI)
    rig.inject("persist")
    assert daemons.is_persistent(rig.view(), run_dir, PCI)
    with pytest.raises(GpuplugError, match="busy"):
        vfio.bind(rig.view(), PCI)
    daemons.set_persistence(rig.view(), run_dir, PCI, on=False)
    assert not daemons.is_persistent(rig.view(), run_dir, PCI)
    vfio.bind(rig.view(), PCI)
    assert [rig.card(position).persistent for position in (0, 1)] == [True, False]
