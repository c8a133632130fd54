import ctypes
import os
import subprocess
import sys

import pynvml
import pytest
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.gpu import sysfs
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.fabric.folder import FabricFolder
from deviceplugin.simulation.fabric.switch import System
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.nvml import SimulatedLibrary


@pytest.fixture
def host(tmp_path):
    return SimulatedHost("empty", tmp_path / "host")


def cards(host):
    return [(card.uuid, card.minor, card.pci) for card in host.state.read().gpus]


def test_hot_plug(host, make_fabric, connect):
    """NVML sees a card only after a new init, places are reused, and the log tells a safe detach from a rude one."""
    fabric = make_fabric(System("a", host.root))
    client, nvml, uuids = connect(fabric), SimulatedLibrary(host.state, "/proc"), fabric.uuids

    def count():
        nvml.nvmlDeviceGetCount(ctypes.byref(number := ctypes.c_uint()))
        return number.value

    assert nvml.nvmlInitWithFlags(0) == pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    client.attach("gpu-0", "a")
    assert nvml.nvmlInitWithFlags(0) == 0
    client.attach("gpu-1", "a")
    assert count() == 1
    nvml.nvmlShutdown()
    nvml.nvmlInitWithFlags(0)
    assert count() == 2
    group = (host.root / "sys/bus/pci/devices/0001:02:00.0/iommu_group").resolve(strict=True)

    with host.changing() as machine:
        inject(machine, "use", ("0", str(os.getpid())))
    client.detach("gpu-0", "a")
    assert [path.name for path in host.root.glob("dev/nvidia[0-9]")] == ["nvidia1"]
    assert (host.root / "sys/bus/pci/devices/0001:02:00.0/iommu_group").resolve() == group
    client.attach("gpu-0", "a")
    assert (count(), cards(host)[1]) == (1, (uuids["gpu-0"], 0, "0001:01:00.0"))

    nvml.nvmlShutdown()
    sysfs.write(HostView(host.apply(Settings())), "/sys/bus/pci/drivers/nvidia/unbind", "0001:02:00.0")
    client.detach("gpu-1", "a")
    detaches = [(move.bound_to, move.pids) for move in fabric.log() if move.action == "detach"]
    assert detaches == [("nvidia", (os.getpid(),)), (None, ())]
    assert make_fabric(System("a", host.root)).attached() == {"gpu-0": "a"}


def test_from_other_processes(host, tmp_path, connect):
    """The command serves until SIGTERM, and takes faults from the command line."""
    arguments = ["simulate", "fabric", f"--folder={tmp_path}", f"--system=a={host.root}", "--zone=rack=a"]
    with subprocess.Popen([sys.executable, "-m", "deviceplugin", *arguments], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline().startswith(b"http://127.0.0.1:")
            fabric = FabricFolder(tmp_path)
            client = connect(fabric)
            for gpu, fault in (("gpu-0", "no-show"), ("gpu-1", "wrong-uuid")):
                assert not CliRunner().invoke(main, ["simulate", "fabric-fault", fault, gpu, arguments[2]]).exit_code
                client.attach(gpu, "a")
            ((uuid, _, _),) = cards(host)
            assert uuid not in fabric.uuids.values()
            client.detach("gpu-1", "a")
            assert cards(host) == []
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fabric --system a=/absent", "gpuplug simulate create"),
        ("fabric --system a --system a", "same node name"),
        ("fabric --system a --zone z=b", "no system"),
        ("fabric-fault hang gpu-0", "holds no fabric"),
    ],
)
def test_bad_arguments(tmp_path, words, message):
    result = CliRunner().invoke(main, ["simulate", *words.split(), f"--folder={tmp_path}"])
    assert (result.exit_code, message in result.stderr) == (2, True)
