"""Which of a Jetson's clients count as computing, and what the agent knows when the board does not tell."""

import shutil

import pytest

from deviceplugin.agent.gpu_processes import GpuProcessReader
from deviceplugin.agent.privileged.operations import LocalOperations
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra_clients import ClientReader
from deviceplugin.gpu.tegra_nvmap import DEBUGFS, NVMAP_FOLDER
from deviceplugin.model.evidence import HIDDEN, Unknown
from deviceplugin.model.inventory import TEGRA, GpuProcess
from deviceplugin.simulation.machine import Process
from deviceplugin.simulation.proc import SimulatedProc
from deviceplugin.state.paths import Paths

NVMAP, CONTROL, CHANNELS = "/dev/nvmap", "/dev/nvgpu/igpu0/ctrl", "anon_inode:nvgpu-ga10b-tsg18"
CUDA, OPENGL = "libcuda.so.1.1", "libnvidia-eglcore.so.540.4.0"
COMPUTE_LIST = "nvmlDeviceGetComputeRunningProcesses"


class Board:
    def __init__(self, make_rig, folder, host):
        self.proc = SimulatedProc(folder / "proc")
        self.rig = make_rig(host, proc_root=str(self.proc.root), run_dir=str(folder / "run"))

    def spawn(self, library, *files):
        pid = self.proc.spawn("job")
        folder = self.proc.root / str(pid)
        (folder / "maps").write_text(
            f"ffff8000-ffff9000 r-xp 00000000 b3:01 77 /usr/lib/{library}\n" if library else ""
        )
        for number, file in enumerate(files):
            (folder / f"fd/{number}").symlink_to(file)
        return pid

    def lists(self, *processes):
        with self.rig.host.changing() as machine:
            machine.gpus[0].processes = list(processes)

    def nest(self, *, host_proc):
        (self.proc.root / "self/ns").mkdir()
        (self.proc.root / "self/ns/pid").symlink_to("pid:[4026532000]")
        if host_proc:
            (self.proc.root / str(self.proc.spawn("kthreadd"))).rename(self.proc.root / "2")

    def clients(self):
        return {one.pid: one.compute for one in ClientReader(str(self.proc.root)).read(self.rig.view()).clients}

    def agent(self):
        """Each call of the result gives the agent's evidence for the integrated GPU, and its blind spots."""
        settings = self.rig.settings
        operations = LocalOperations(settings, Paths(settings), slices=None)
        reader = GpuProcessReader(self.rig.discovery.nvml, operations, settings.proc_root)

        def look():
            scan = Scan(settings=settings, view=self.rig.view(), inventory=self.rig.scan())
            found = reader.read(scan)
            return found.get(TEGRA), "\n".join(reader.blind_spots(scan, found))

        return look


@pytest.fixture
def orin(make_rig, tmp_path):
    return Board(make_rig, tmp_path, "orin")


@pytest.fixture
def thor(make_rig, tmp_path):
    board = Board(make_rig, tmp_path, "thor-dgpu")
    board.rig.inject("support", "0", COMPUTE_LIST)
    return board


def test_only_a_client_with_cuda_and_a_channel_computes(orin):
    expected = {
        orin.spawn(CUDA, NVMAP, CONTROL, CHANNELS): True,
        orin.spawn(CUDA, NVMAP, "/dev/nvhost-gpu"): True,
        orin.spawn(OPENGL, NVMAP, CONTROL, CHANNELS): False,  # a browser
        orin.spawn(CUDA, NVMAP, "anon_inode:nvhost-15480000.nvdec-fd9"): False,  # a decoder
        orin.spawn(CUDA, NVMAP, CONTROL, "/dev/nvhost-ctrl-gpu"): False,  # a monitor
        orin.spawn(None, NVMAP, CHANNELS): True,  # It is ending, and has lost its memory.
        orin.spawn(None): True,  # It has lost its descriptors too, and the driver has yet to close them.
    }
    desktop = orin.spawn(CUDA, NVMAP, CHANNELS)
    orin.lists(*map(Process, expected), Process(desktop, "graphics"))
    assert orin.clients() == expected | {desktop: False}


def test_a_client_that_cannot_be_examined_computes(orin):
    pid = orin.spawn(OPENGL, NVMAP, CHANNELS)
    (orin.proc.root / f"{pid}/maps").unlink()
    (orin.proc.root / f"{pid}/maps").mkdir()
    orin.lists(Process(pid))
    assert orin.clients() == {pid: True}


def test_a_child_that_computes_under_its_parents_row_is_found_also_after_the_parent_has_ended(orin):
    parent, child = orin.spawn(CUDA, NVMAP), orin.spawn(CUDA, NVMAP, CHANNELS)
    orin.spawn(CUDA, NVMAP, CONTROL)
    orin.lists(Process(parent))
    assert orin.clients() == {parent: False, child: True}
    orin.proc.end(parent)
    assert orin.clients() == {child: True}
    orin.proc.end(child)
    assert orin.clients() == {}


def test_a_nested_agent_without_the_hosts_proc_believes_no_pid_and_only_the_names_of_services(orin):
    same_number = orin.spawn(OPENGL, NVMAP)
    orin.nest(host_proc=False)
    orin.lists(Process(7, "graphics"))
    assert orin.clients() == {HIDDEN: False}
    orin.lists(Process(7, "graphics"), Process(same_number))
    assert orin.clients() == {HIDDEN: True}


def test_a_board_without_the_list_is_a_blind_spot_and_one_that_loses_it_is_unknown(orin):
    look = orin.agent()
    assert look() == ((), "")
    shutil.rmtree(orin.rig.root / DEBUGFS[1:])
    assert isinstance(look()[0], Unknown)
    found, blind_spots = orin.agent()()
    assert found is None and "only a hold's marks count" in blind_spots and "mount debugfs" in blind_spots


def test_a_garbled_list_is_unknown_from_the_start(orin):
    (path := orin.rig.root / NVMAP_FOLDER[1:] / "clients").unlink()
    path.write_text("user python3 ?\n")
    found, blind_spots = orin.agent()()
    assert isinstance(found, Unknown) and "changes owner only by force" in blind_spots and str(path) in blind_spots


def test_on_thor_nvml_is_asked(thor):
    thor.lists(Process(1))
    assert thor.agent()() == ((GpuProcess(1),), "")
    with thor.rig.host.changing() as machine:
        machine.troubled_calls[COMPUTE_LIST] = 999
    assert isinstance(thor.agent()()[0], Unknown)


def test_a_thor_whose_nvml_lists_nothing_is_a_blind_spot(make_rig, tmp_path):
    found, blind_spots = Board(make_rig, tmp_path, "thor-dgpu").agent()()
    assert found is None and "only a hold's marks count" in blind_spots


def test_a_nested_agent_on_thor_finds_cuda_programs_outside_in_the_hosts_proc(thor):
    thor.nest(host_proc=True)
    look = thor.agent()
    thor.spawn(OPENGL, "/dev/nvidia0")
    assert look()[0] == ()
    thor.spawn(CUDA, "/dev/nvidia0", "/dev/nvidia-uvm")
    assert look()[0] == (GpuProcess(HIDDEN),)


def test_a_nested_agent_on_thor_without_the_hosts_proc_is_not_stopped_by_memory_in_use(thor):
    thor.nest(host_proc=False)
    found, blind_spots = thor.agent()()
    assert found == () and "GPU 0 of processes outside" in blind_spots
