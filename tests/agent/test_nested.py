"""An agent in a real PID namespace of its own, as in a kind node, and jobs outside it."""

import os
import subprocess
import sys

import pytest

from deviceplugin.host.processes import shows_whole_machine
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.machine import Process

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make namespaces")

NESTED = 'mount --rbind /proc "$1" && mount -t proc proc /proc && shift && exec "$@"'


@pytest.fixture
def nested(make_rig):
    agents = []

    def start(*, host_proc, driver=None):
        rig = make_rig("pcie")
        if driver:
            rig.fault("upgrade", driver)
            rig.fault("load")
        (outer := rig.folder / "host-proc").mkdir()
        command = ["unshare", "--pid", "--mount", "--kill-child", "sh", "-c", NESTED, "sh", outer]
        command += [sys.executable, "-m", "deviceplugin", "agent", "--no-kubernetes"]
        agents.append(
            subprocess.Popen(command, env=rig.env | {"GPUPLUG_PROC_ROOT": str(outer if host_proc else "/proc")})
        )
        wait_for(lambda: rig.status().gpus, "the agent")
        return rig

    yield start
    for agent in agents:
        agent.kill()
        agent.wait()


def run_outside(rig, gpu, *kinds):
    with rig.host.changing() as machine:
        machine.gpus[gpu].processes = [Process(4242, kind, outside=True) for kind in kinds]


def assert_release_waits(rig, blocker):
    rig.cli("release", "job", "--no-wait")
    wait_for(lambda: blocker in rig.cli("status").stdout, "the blocker")
    assert blocker in rig.cli("release", "job", "--timeout", "0.5", code=1).stderr


@pytest.mark.parametrize("driver", ["570.124.06", "535.230.02"])
def test_a_hidden_process_keeps_its_gpu_and_an_idle_gpu_changes_hands(nested, driver):
    rig = nested(host_proc=False, driver=driver)
    assert "cannot see: processes outside the agent's PID namespace" in rig.cli("status").stdout
    assert "the agent cannot see processes outside" in rig.run("doctor").stdout
    rig.cli("hold", "job", "--gpu", "0")
    run_outside(rig, 0, "compute")
    assert_release_waits(rig, "a process outside the agent's PID namespace may be using")
    rig.cli("hold", "idle", "--gpu", "1")
    rig.cli("release", "idle")
    rig.fault("lose", "0")
    wait_for(lambda: "broke while a process outside" in str(rig.status().releases), "the lost GPU to be kept")
    rig.fault("mend", "0")
    run_outside(rig, 0)
    rig.settle()


def test_a_desktop_that_an_older_driver_lists_keeps_nothing(nested):
    rig = nested(host_proc=False, driver="535.230.02")
    run_outside(rig, 0, "graphics")
    rig.cli("hold", "job", "--gpu", "0")
    rig.cli("release", "job")


@pytest.mark.skipif(not shows_whole_machine("/proc"), reason="the tests themselves run in a PID namespace")
def test_with_the_hosts_proc_a_job_outside_is_seen_and_a_desktop_is_told_from_cuda(nested, tmp_path):
    rig = nested(host_proc=True)
    assert rig.status().blind_spots == ()
    run_outside(rig, 0, "graphics")
    rig.cli("hold", "job", "--gpu", "0")
    with subprocess.Popen(["sleep", "60"], env=rig.variables("job")) as job:
        try:
            assert_release_waits(rig, f"host process {job.pid} (sleep) of hold job still runs")
        finally:
            job.kill()
    rig.settle()

    (tmp_path / "dev").mkdir()
    minor = rig.host.state.read().gpus[0].minor
    with (tmp_path / "dev/nvidia-uvm").open("w"), (tmp_path / f"dev/nvidia{minor}").open("w"):
        rig.cli("hold", "next", "--gpu", "0", "--no-wait")
        wait_for(lambda: "may be using" in str(rig.assignment("next", "waiting").waiting_for), "the CUDA program")
    rig.assignment("next", "bound")


def test_only_a_process_of_our_own_namespace_has_a_number_in_it(tmp_path):
    """The first process of another kind node is number 1 there, just as ours is here."""
    script = """
import os, sys
from deviceplugin.host.processes import own_pid
outer = sys.argv[1]
print([own_pid(outer, int(pid)) for pid in (os.readlink(f"{outer}/self"), *sys.argv[2:])])
"""
    neighbour = ["unshare", "--pid", "--kill-child", "sh", "-c", "read pid _ </proc/self/stat; echo $pid; read _"]
    with subprocess.Popen(neighbour, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        pids = other.stdout.readline().strip(), str(os.getpid())
        command = ["unshare", "--pid", "--mount", "--kill-child", "sh", "-c", NESTED, "sh", tmp_path]
        output = subprocess.check_output([*command, sys.executable, "-c", script, tmp_path, *pids], text=True)
    assert output == "[1, None, None]\n"
