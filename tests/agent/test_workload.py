"""Which processes keep a released hold's GPU. The agent reads the real /proc, and the processes are real."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can read every process")

GPUPLUG = [sys.executable, "-m", "deviceplugin"]
# As `setproctitle` does, it overwrites its arguments and its environment. Then it detaches and closes every file.
RETITLED = """
import ctypes, os, sys, time
fields = open("/proc/self/stat").read().rpartition(")")[2].split()
ctypes.memset(int(fields[45]), 0, int(fields[48]) - int(fields[45]))
if pid := os.fork():
    sys.exit(print(pid))
os.setsid()
os.closerange(0, 1024)
time.sleep(60)
"""


@pytest.fixture(scope="module")
def _host():
    with Rig.temporary("pcie") as rig:
        rig.env["GPUPLUG_PROC_ROOT"] = "/proc"
        yield rig.start_alone(GPUPLUG_STUCK_AFTER="1")


@pytest.fixture
def host(_host):
    yield _host
    _host.clear()


@pytest.fixture
def spawn(host):
    started = []

    def start(*command, env, **options):
        started.append(subprocess.Popen(command or ["sleep", "60"], env={"PATH": os.environ["PATH"]} | env, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def waited_for(host, allocation_id):
    def pids():
        releases = [release for release in host.status().releases if release.allocation == allocation_id]
        return {pid for release in releases for blocker in release.waiting_for for pid in blocker.pids}

    return wait_for(pids, f"the workload of {allocation_id}")


def test_a_job_that_has_not_opened_the_gpu_keeps_it_until_forced(host, spawn):
    """The wait raises the alarm, and only `--force` ends it, which is journaled."""
    host.cli("hold", "slow", "--gpu", "0")
    job = spawn(env=host.variables("slow"))
    host.cli("release", "slow", "--no-wait")
    assert waited_for(host, "slow") == {job.pid}
    host.problem(f"HoldReleaseStuck: {host.gpus[0]} has not left hold slow")
    assert host.status().gpus[0].owners == {host.gpus[0]: "hold"}

    assert "leave out --no-wait" in host.cli("release", "slow", "--force", "--no-wait", code=2).stderr
    host.cli("release", "slow", "--force")
    assert host.event_types("slow") == ["AllocationBound", "AllocationReleased", "ReleaseForced"]
    assert f"process {job.pid} (sleep)" in host.events("slow")[-1]["message"]
    host.cli("status", "--check-free", "0")

    host.cli("hold", "slow", "--gpu", "0")  # the force is spent
    again = spawn(env=host.variables("slow"))
    host.cli("release", "slow", "--timeout", "0.5", code=1)
    assert waited_for(host, "slow") == {again.pid}


def test_a_leftover_that_sheds_its_title_and_its_parent_is_named(host):
    done = host.run("borrow", "--gpu", "0", "--", sys.executable, "-c", RETITLED)
    pid = int(done.stdout)
    try:
        assert b"GPUPLUG" not in Path(f"/proc/{pid}/environ").read_bytes()
        assert done.returncode == 0 and f"is not given back yet: process {pid} " in done.stderr
        assert host.status().gpus[0].owners == {host.gpus[0]: "hold"}
    finally:
        os.kill(pid, signal.SIGKILL)


def test_a_child_without_the_variables_is_known_by_descent(host, spawn):
    """Also after its parent has ended."""
    host.cli("hold", "parent", "--gpu", "0")
    script = "env -i sleep 60 & echo $!; wait"
    parent = spawn("sh", "-c", script, env=host.variables("parent"), stdout=subprocess.PIPE)
    with parent.stdout:
        child = int(parent.stdout.readline())
    try:
        host.cli("release", "parent", "--no-wait")
        assert waited_for(host, "parent") == {parent.pid, child}
        parent.kill()
        wait_for(lambda: waited_for(host, "parent") == {child}, "the child alone")
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_tmux_keeps_the_gpu_only_while_a_job_runs_in_it(host, tmp_path):
    tmux = ["tmux", "-f", "/dev/null", "-S", str(host.folder / "tmux")]
    job = f"until [ -e {tmp_path}/done ]; do sleep 0.1; done"
    try:
        start = [*tmux, "new-session", "-d", "bash", "--norc", ";", "new-window", "sh", "-c", job]
        output = host.run("borrow", "--gpu", "0", "--", *start).stderr
        assert "(sh) of hold borrow-" in output and "tmux" not in output
        (tmp_path / "done").touch()
        host.settle()
        assert subprocess.run([*tmux, "has-session"], check=False).returncode == 0
    finally:
        subprocess.run([*tmux, "kill-server"], check=False)


def test_a_job_can_release_its_own_hold(host, spawn):
    host.cli("hold", "own", "--gpu", "0")
    script = ["sh", "-c", '"$@" release own --timeout 20; exit $?', "sh", *GPUPLUG]
    assert spawn(*script, env=host.env | host.variables("own")).wait(30) == 0
    host.settle()


def test_each_bind_has_its_own_workload(host, spawn):
    """The old GPU does not wait for a new job of the same name."""
    host.cli("hold", "twice", "--gpu", "0")
    old = spawn(env=host.variables("twice"))
    host.cli("release", "twice", "--no-wait")
    waited_for(host, "twice")
    host.cli("hold", "twice", "--gpu", "1")
    spawn(env=host.variables("twice"))
    old.kill()
    wait_for(lambda: not host.status().releases, "the old GPU")


def test_another_users_variable_keeps_nothing(host, spawn):
    """A job that passes on only the name and the GPU, as with the first release, is still the hold's."""
    host.cli("hold", "guessed", "--gpu", "0")
    name = {"GPUPLUG_ALLOCATION_ID": "guessed"}
    spawn(env=name, user=65534)
    job = spawn(env=name | {"CUDA_VISIBLE_DEVICES": host.gpus[0]}, user=65534)
    host.cli("release", "guessed", "--no-wait")
    assert waited_for(host, "guessed") == {job.pid}
    job.kill()
    host.cli("release", "guessed")


def test_a_pods_variable_keeps_nothing(alone):
    alone.cli("hold", "job", "--gpu", "1")
    alone.kubelet.proc.spawn("sh", "/kubepods/pod12345678-ab/0123", **alone.variables("job"))
    alone.cli("release", "job", "--timeout", "10")


@pytest.mark.parametrize("trace", ["variables", "context"])
def test_a_job_that_starts_after_the_release_keeps_the_next_hold_waiting(host, spawn, trace):
    host.cli("hold", "early", "--gpu", "0")
    variables = host.variables("early")
    host.cli("release", "early")
    job = spawn(env=variables if trace == "variables" else {})
    if trace == "context":
        host.fault("use", "0", str(job.pid))
    wait_for(lambda: str(job.pid) in host.run("status", "--check-free", "0").stderr, "the GPU not to be free")
    host.cli("hold", "next", "--gpu", "0", "--no-wait")
    wait_for(lambda: host.assignment("next", "waiting").waiting_for[0].pids == (job.pid,), "the late job")
    job.kill()
    job.wait()
    host.assignment("next", "bound")


@pytest.mark.skipif(not shutil.which("sudo"), reason="sudo is not installed")
def test_borrow_under_sudo_runs_the_callers_python_with_the_callers_variables(host, tmp_path):
    """But not for another user, where that would be a way around sudo's rules."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/venv-python").write_text('#!/bin/sh\necho "$HF_HOME $CUDA_VISIBLE_DEVICES"\n')
    (tmp_path / "bin/venv-python").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "HF_HOME": "/data/hf"}
    kept = [f"{key}={value}" for key, value in host.env.items() if key.startswith(("GPUPLUG_", "PYTHON"))]

    def borrow(*words):
        command = ["sudo", *kept, *GPUPLUG, "borrow", "--gpu", "0", *words]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False).stdout

    assert borrow("--", "venv-python") == f"/data/hf {host.gpus[0]}\n"
    assert borrow("--user", "nobody", "--", "/bin/sh", "-c", "echo [$HF_HOME]") == "[]\n"


def test_force_spares_a_new_hold_of_the_same_name(host, spawn):
    host.cli("hold", "moved", "--gpu", "0")
    spawn(env=host.variables("moved"))
    host.cli("release", "moved", "--no-wait")
    waited_for(host, "moved")
    host.cli("hold", "moved", "--gpu", "1")
    assert "the present hold of that name stays" in host.cli("release", "moved", "--force").stdout
    assert [gpu.holds for gpu in host.status().gpus[:2]] == [(), ("moved",)] and not host.status().releases


def test_a_holds_process_on_another_gpu_keeps_that_one_and_raises_the_alarm(host, spawn):
    host.cli("hold", "stray", "--gpu", "1")
    job = spawn(env=host.variables("stray"))
    host.fault("use", "0", str(job.pid))
    wait_for(lambda: host.status().gpus[0].processes, "the GPU process")
    assert f"wait for the host's process {job.pid}" in host.cli("hold", "next", "--gpu", "0", "--dry-run").stdout
    assert "still computes" in host.cli("hold", "next", "--gpu", "0", "--if-busy", "refuse", code=1).stderr
    host.cli("hold", "next", "--gpu", "0", "--no-wait")
    host.problem(f"HoldBlocked: hold next cannot bind: process {job.pid}")


def test_a_late_job_is_taken_over_by_a_hold_of_its_name(host, spawn):
    host.cli("hold", "again", "--gpu", "0")
    variables = host.variables("again")
    host.cli("release", "again")
    job = spawn(env=variables)
    host.cli("hold", "again", "--gpu", "0")
    host.cli("release", "again", "--no-wait")
    assert waited_for(host, "again") == {job.pid}


def test_a_command_that_carries_an_old_holds_marks_does_not_wait_for_itself(host):
    """As in a tmux session that a borrow left behind."""
    host.cli("hold", "old", "--gpu", "0")
    variables = host.variables("old")
    host.cli("release", "old")
    done = host.run("borrow", "--gpu", "0", "--", "true", **variables)
    assert done.returncode == 1 and "would wait for this command itself" in done.stderr


def test_force_also_overrides_a_late_job(host, spawn):
    host.cli("hold", "past", "--gpu", "0")
    variables = host.variables("past")
    host.cli("release", "past")
    spawn(env=variables)
    wait_for(lambda: host.status().gpus[0].late_processes, "the late job")
    host.cli("release", "past", "--force")
    host.cli("status", "--check-free", "0")
    assert host.event_types("past")[-1] == "ReleaseForced"


def test_a_restart_forgets_no_job_that_has_shed_its_marks(make_rig):
    rig = make_rig("t4").start_alone()
    rig.cli("hold", "job", "--gpu", "0")
    pid = rig.kubelet.proc.spawn("python", **rig.variables("job"))
    rig.cli("release", "job", "--no-wait")
    waited_for(rig, "job")
    rig.kill_agent()
    (rig.kubelet.proc.root / f"{pid}/environ").write_text("")
    assert waited_for(rig.start_alone(), "job") == {pid}

    (rig.kubelet.proc.root / "self").rename(rig.folder / "lost")  # as when the mount is gone
    rig.kubelet.proc.end(pid)
    wait_for(lambda: "no /proc is mounted there" in str(rig.status().releases), "the blocker")
