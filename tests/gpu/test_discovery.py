import contextlib
import shutil
import threading

import pynvml
import pytest

from deviceplugin.daemon.pins import pin_exclusions
from deviceplugin.gpu import nvml, polling
from deviceplugin.gpu.deadline import Deadlines
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.host.layouts import TRIPLET
from deviceplugin.host.library import NVML_LIBRARY, load_library
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Gpu, HealthReadings
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.policy.answer import answer
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.elf import shared_library
from deviceplugin.simulation.kubelet import wait_for


def add_stray_list(rig):
    folder = rig.root / rig.settings.csv_dir[1:]
    folder.mkdir(parents=True)
    (folder / "l4t.csv").write_text("dev, /dev/nvidia0\n")


def test_server(make_rig):
    """A GPU's record comes from NVML and sysfs, and its node from the minor, not the index."""
    inventory = make_rig().scan()
    uuid = "GPU-8e81973e-0bec-47b0-b898-d190f9ebdacc"
    assert inventory.gpus[2] == Gpu(
        id=uuid,
        index="2",
        name="NVIDIA L40S",
        uuid=uuid,
        minor=0,
        pci="0000:9a:00.0",
        numa=1,
        memory_bytes=46068 << 20,
        compute_capability=(8, 9),
        health=HealthReadings(0, False, 0),
        pci_class="0x030200",
    )
    assert [gpu.node for gpu in inventory.gpus] == ["/dev/nvidia2", "/dev/nvidia3", "/dev/nvidia0", "/dev/nvidia1"]
    assert (inventory.platform, inventory.driver_version, inventory.cuda_version) == ("nvml", "570.124.06", "12.8")


def test_no_numa(make_rig):
    """A NUMA node of -1 means no topology."""
    assert make_rig("t4").scan().gpus[0].numa is None


def test_mig_instances(make_rig):
    """MIG instances get their profile, and capability nodes by the parent's minor."""
    instances = make_rig("mig").scan().gpus[0].instances
    assert [(i.index, i.profile) for i in instances] == [("0:0", "3g.20gb"), ("0:1", "2g.10gb"), ("0:2", "1g.5gb")]
    assert instances[0].capability_nodes == ("/dev/nvidia-caps/nvidia-cap156", "/dev/nvidia-caps/nvidia-cap157")


def test_display_gpu(make_rig):
    """A DGX's display adapter is no GPU to offer."""
    rig = make_rig()
    with rig.host.changing() as machine:
        machine.gpus[1].name = "NVIDIA DGX Display"
    assert [gpu.index for gpu in rig.scan().gpus] == ["0", "2", "3"]


@pytest.mark.parametrize(("host", "only"), [("orin", "tegra"), ("thor-dgpu", "tegra"), ("wsl", "all")])
def test_single_device_platforms(make_rig, host, only):
    """Jetsons, although they have NVML, and WSL2 advertise their one fixed ID."""
    rig = make_rig(host)
    assert list(offer(rig.scan(), rig.settings, EVERYTHING)[0].devices) == [only]


@pytest.mark.parametrize("path", ["etc/nv_tegra_release", "etc/nvidia-container-runtime"])
def test_jetson_without_nvml(make_rig, path):
    """Without NVML, the release file alone or the CSV lists alone mark a Jetson."""
    rig = make_rig("orin")
    shutil.rmtree(rig.root / "usr/lib")
    (rig.root / path).rename(rig.root / "moved")
    assert [(gpu.id, gpu.fault) for gpu in rig.scan().gpus] == [("tegra", None)]


def test_jetson_without_gpu_node(make_rig):
    """A Jetson with no GPU node advertises nothing, and names the nodes that were tried."""
    rig = make_rig("orin")
    rig.inject("unload")
    with pytest.raises(NoGpuError, match="/dev/nvgpu/igpu0/ctrl"):
        rig.scan()


def test_stray_lists_on_a_server(make_rig):
    """A server with a stray CSV list stays a server, even when all its GPUs fail."""
    rig = make_rig("t4")
    add_stray_list(rig)
    assert rig.scan().platform == "nvml"
    rig.inject("lose", "0")
    assert rig.scan().platform == "nvml"
    assert rig.faulty() == [0]


@pytest.mark.parametrize("host", ["orin", "thor-dgpu"])
def test_lost_integrated_gpu(make_rig, host):
    """A Jetson's GPU is unhealthy for as long as NVML has lost it."""
    rig = make_rig(host)
    assert rig.faulty() == []
    rig.inject("lose", "0")
    assert rig.faulty() == rig.faulty() == [0]
    rig.inject("mend", "0")
    assert rig.faulty() == []


@pytest.mark.parametrize(
    ("toolkit", "name"),
    [(None, "tegra"), ("1.9.0", "tegra"), ("1.18.2", "tegra"), ("1.19.0-rc.1", "0"), ("2.0.0", "0"), ("unknown", "0")],
)
def test_name_for_the_jetson_runtime(make_rig, toolkit, name):
    """The answer is `tegra`, or `0` for a toolkit that refuses that word or does not tell its version."""
    rig = make_rig("orin", device_list_strategy=("envvar", "cdi-cri"))
    with rig.host.changing() as machine:
        machine.toolkit = toolkit
    given = answer(offer(rig.scan(), rig.settings, EVERYTHING)[0], ["tegra"], "id")
    assert given.env == {"NVIDIA_VISIBLE_DEVICES": name}
    assert given.cdi_devices == ("k8s.device-plugin.nvidia.com/gpu=tegra",)


@pytest.mark.parametrize("fault", ["lose", "remove"])
def test_failing_gpu(make_rig, fault):
    """A lost or vanished GPU stays listed as unhealthy, alone, and recovers."""
    rig = make_rig()
    before = rig.scan()
    rig.inject(fault, "1")
    assert rig.faulty() == [1]
    rig.inject("mend", "1")
    assert rig.scan() == before


def test_gpu_lost_before_the_start(make_rig):
    """A GPU that is lost from the start costs only itself, and is reported."""
    rig = make_rig()
    rig.inject("lose", "1")
    inventory = rig.scan()
    assert [gpu.index for gpu in inventory.gpus] == ["0", "2", "3"]
    assert "GPU 1 cannot be read: GPU is lost" in inventory.warnings[0]


def test_hung_driver_is_not_called_missing(make_rig, monkeypatch):
    """Nobody is told to install a driver that is there and hangs."""
    monkeypatch.setattr(polling, "HUNG_SECONDS", 0.2)
    monkeypatch.setattr(polling, "_WAIT_SECONDS", 0.2)
    rig = make_rig()
    rig.inject("stall", "nvmlDeviceGetCount")
    with pytest.raises(NoGpuError, match="The driver hangs") as raised:
        rig.scan()
    rig.inject("resume", "nvmlDeviceGetCount")
    assert "Install" not in str(raised.value)


def test_hung_process_lists_share_one_deadline(make_rig, monkeypatch):
    """Every GPU is asked before the first is given up, or the agent would stand still for a deadline each."""
    monkeypatch.setattr(nvml, "_TURN_SECONDS", 0)
    rig = make_rig()
    gpu_ids = [gpu.id for gpu in rig.scan().gpus]
    all_asked = threading.Barrier(len(gpu_ids), timeout=20)
    found = rig.discovery.nvml.processes_of_each([*gpu_ids, "GPU-unlisted"], lambda _handle: all_asked.wait())
    assert found.pop("GPU-unlisted").gpu_broken
    assert set(found.values()) == set(range(len(gpu_ids)))


def test_hung_call_is_not_repeated():
    """A key that hangs gets no further call until it returns, and holds no other key up."""
    deadlines, release, repeated = Deadlines(), threading.Event(), []
    for function in (release.wait, lambda: repeated.append(True)):
        with pytest.raises(TimeoutError):
            deadlines.call("gpu", 0.05, function)
    assert deadlines.call("other", 20, lambda: 1) == 1
    release.set()

    def answers():
        with contextlib.suppress(TimeoutError):
            return deadlines.call("gpu", 20, lambda: True)

    wait_for(answers)
    assert repeated == []


def test_threads_are_reused():
    """Calls that return share one thread, which is not the caller's."""
    deadlines = Deadlines()
    (thread,) = {deadlines.call(key, 20, threading.current_thread) for key in range(5)}
    assert thread is not threading.current_thread()


@pytest.mark.parametrize(
    ("query", "field"),
    [
        ("MemoryInfo", "memory_bytes"),
        ("PciInfo_v3", "pci"),
        ("Name", "name"),
        ("MinorNumber", "minor"),
        ("CudaComputeCapability", "compute_capability"),
    ],
)
def test_unsupported_query(make_rig, query, field):
    """An unsupported query leaves that field of that GPU unknown, and the GPU healthy."""
    rig = make_rig()
    rig.inject("unsupport", "0", f"nvmlDeviceGet{query}")
    assert [getattr(gpu, field) is None for gpu in rig.scan().gpus] == [True, False, False, False]
    assert rig.faulty() == []


def test_name_that_is_no_text(make_rig, monkeypatch):
    """A name that pynvml cannot decode is unknown, and the GPU healthy."""
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: b"\xf8".decode())
    assert [(gpu.name, gpu.fault) for gpu in make_rig("t4").scan().gpus] == [(None, None)]


def test_module_comes_and_goes(make_rig):
    """A late or briefly absent kernel module needs no new process."""
    rig = make_rig("t4")
    rig.inject("unload")
    with pytest.raises(NoGpuError, match="modprobe nvidia"):
        rig.scan()
    for fault, faulty in (("load", []), ("unload", [0]), ("load", [])):
        rig.inject(fault)
        assert rig.faulty() == faulty


def test_replaced_library(make_rig):
    """New driver libraries ask for a new process, because NVML cannot be unloaded."""
    rig = make_rig()
    rig.scan()
    rig.inject("upgrade", "580.20")
    with pytest.raises(nvml.DriverReplacedError):
        rig.scan()


def test_version_mismatch(make_rig):
    """A library that is newer than the module is reported with both versions, until the module is replaced."""
    rig = make_rig()
    rig.inject("upgrade", "580.20")
    with pytest.raises(NoGpuError, match=r"library is 580\.20 and the kernel module 570\.124\.06; reload .* reboot\n"):
        rig.scan()
    rig.inject("load")
    with pytest.raises(nvml.DriverReplacedError):
        rig.scan()


def test_nothing_found(make_rig):
    """With no driver, the message says what was looked for, where, and what to do."""
    rig = make_rig()
    shutil.rmtree(rig.root / "usr")
    with pytest.raises(NoGpuError) as raised:
        rig.scan()
    for part in (NVML_LIBRARY, str(rig.root), "nv_tegra_release", "NVIDIA_DRIVER_ROOT"):
        assert part in str(raised.value)


def test_exclusions_follow_the_gpu(make_rig):
    """An index goes on excluding the GPU that it named first, and a new one names the GPU that has it now."""
    rig = make_rig()
    ids = [gpu.id for gpu in rig.scan().gpus]
    pinned = pin_exclusions(rig.scan(), ["2"], {})
    rig.inject("remove", "0")
    assert pin_exclusions(rig.scan(), ["2", "0", "7"], pinned) == {"2": ids[2], "0": ids[1]}


@pytest.mark.usefixtures("make_rig")
def test_real_library_from_a_driver_root(tmp_path):
    """The dynamic linker loads NVML from the driver root, through an absolute link, and pynvml calls it."""
    folder = tmp_path / f"usr/lib/{TRIPLET}"
    folder.mkdir(parents=True)
    functions = {"nvmlInitWithFlags": 0, "nvmlShutdown": 0, "nvmlDeviceGetCount_v2": 16}
    # Under NVML's own soname, this process would later find it by the plain name too.
    (tmp_path / "nvml.so.570.1").write_bytes(shared_library("libnvml-test.so", functions))
    (folder / NVML_LIBRARY).symlink_to("/nvml.so.570.1")
    settings = Settings(container_driver_root=str(tmp_path), kernel_root=str(tmp_path))
    with pytest.raises(NoGpuError, match=r"cannot count the GPUs: .*\(NVML error 16\)"):
        Discovery(load_library).scan(HostView(settings), settings)


def test_plain_name(make_rig):
    """When the driver root has no NVML, it is loaded by its plain name."""
    rig, asked = make_rig("t4"), []
    shutil.rmtree(rig.root / "usr/lib")
    rig.discovery = Discovery(lambda name: asked.append(name) or rig.host.load_library(__file__))
    assert rig.scan().gpus[0].name == "Tesla T4"
    assert asked == [NVML_LIBRARY]
