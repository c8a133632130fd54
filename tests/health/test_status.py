"""What `gpuplug status` calls free, and what it says of time and of things that it cannot see."""

import contextlib
import time

import pytest
from msgspec.structs import replace

from deviceplugin.health.files import request_clear
from deviceplugin.host.live import LiveFile
from deviceplugin.model.status import GpuStatus, ReleaseStatus, Status
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.machine import Process
from deviceplugin.state import stored
from tests.support.agent import Rig

IDLE = GpuStatus(
    id="GPU-a", index="0", name="Tesla T4", fault=None, owners={"GPU-a": "none"}, holds=(), pods=(), processes=()
)


@pytest.fixture
def showing():
    """Runs commands against a given status, as if an agent had published it."""
    with Rig.temporary("t4") as rig, contextlib.ExitStack() as stack:
        file = LiveFile(rig.paths.status)
        stack.callback(file.remove)

        def show(status):
            file.write(stored.encode(status))
            return rig.cli

        yield show


def test_a_gpu_that_a_process_computes_on_is_not_free():
    """A compute context counts against its GPU and its own MIG instance. A desktop's graphics context does not."""
    with Rig.temporary("mig") as rig:
        job, desktop = rig.kubelet.proc.spawn("train"), rig.kubelet.proc.spawn("Xorg")
        with rig.host.changing() as machine:
            machine.gpus[0].processes = [Process(job, gi=2, ci=0), Process(job, "graphics", gi=2, ci=0)]
            machine.gpus[1].processes = [Process(desktop, "graphics")]
        rig.start_alone()
        assert [gpu.processes for gpu in rig.status().gpus] == [(job,), (desktop,)]
        for name in ("0", "0:0"):
            assert f"compute on it: {job}" in rig.cli("status", "--check-free", name, code=1).stderr
        for name in ("0:1", "1"):
            rig.cli("status", "--check-free", name)
        rig.kubelet.proc.end(job)
        wait_for(lambda: rig.status().gpus[0].processes == (), "the job's end")
        rig.cli("status", "--check-free", "0")


def test_unknown_processes_are_not_free_except_where_there_never_is_a_list(showing):
    jetson = replace(IDLE, id="tegra", index="1", owners={"tegra": "none"}, processes=None)
    cli = showing(Status(version=1, gpus=(replace(IDLE, processes=None), jetson)))
    assert "its processes cannot be listed" in cli("status", "--check-free", "GPU-a", code=1).stderr
    cli("status", "--check-free", "tegra")


def test_blind_spots_are_shown_and_leave_an_idle_gpu_free(showing):
    cli = showing(Status(version=1, gpus=(IDLE,), blind_spots=("the host's processes",)))
    assert "\ncannot see: the host's processes\n" in cli("status").stdout
    cli("status", "--check-free", "0")


def test_no_other_user_can_open_the_lock_that_a_clear_waits_for(tmp_path):
    request_clear(Settings(state_dir=str(tmp_path)), ["GPU-a"])
    assert (tmp_path / "cleared.lock").stat().st_mode & 0o077 == 0


def test_a_clock_that_was_set_back_is_named(showing):
    release = ReleaseStatus(("GPU-a",), "kubernetes", "hold", time.time() + 3600, ())
    output = showing(Status(version=1, gpus=(IDLE,), releases=(release,)))("status").stdout
    assert "for an unknown time, because the clock was set back" in output
    assert "for -" not in output
