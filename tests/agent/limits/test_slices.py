import json
import shutil

import pytest

from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig

NAME = r"gpuplug-alloc-my\x2djob.slice"


@pytest.fixture(scope="module")
def _host():
    with Rig.temporary("mig") as rig:
        rig.assign(unassigned="none")
        rig.record = rig.host.root / f"slices/{NAME}.json"
        yield rig.start_alone()


@pytest.fixture
def host(_host):
    yield _host
    _host.clear()
    wait_for(lambda: not _host.record.exists(), "the slice to be stopped")


def test_life_of_a_slice(host):
    """The slice comes before the spec, is named everywhere, is back after a reboot, and outlasts its workload."""
    host.record.mkdir(parents=True)  # cannot be written
    flags = ("--cpus", "0-3,8", "--cpu-millis", "500", "--memory", "1.5Gi", "--mems", "0", "--hugepages", "1Gi=2")
    host.cli("hold", "my-job", "--gpu", "1", "--no-wait", *flags)
    host.problem("cannot write the files of my-job")
    assert not host.paths.spec("my-job").exists() and not host.events("my-job")
    host.record.rmdir()
    assert NAME in host.cli("hold", "my-job", "--gpu", "1", *flags).stdout
    limits = {"cpus": "0-3,8", "cpuMillis": 500, "memory": 3 << 29, "mems": "0", "hugepages": [[1 << 30, 2]]}
    assert json.loads(host.record.read_text()) == limits
    spec = host.spec("my-job")
    assert spec["annotations"]["gpuplug.dev/cgroup-parent"] == NAME
    assert f"GPUPLUG_CGROUP_PARENT={NAME}" in spec["containerEdits"]["env"]
    assert host.variables("my-job")["GPUPLUG_CGROUP_PARENT"] == NAME
    assert [(e["type"], e["cgroupParent"]) for e in host.events("my-job")] == [("AllocationBound", NAME)]

    host.kill_agent()
    shutil.rmtree(host.record.parent)
    shutil.rmtree(host.folder / "run")
    host.start_alone()
    wait_for(host.paths.env_file("my-job").exists, "the env file")
    assert json.loads(host.record.read_text()) == limits

    pid = host.kubelet.proc.spawn("trainer", f"/gpuplug.slice/gpuplug-alloc.slice/{NAME}/a.scope")
    host.cli("release", "my-job", "--no-wait")
    wait_for(lambda: any(pid in b.pids for r in host.status().releases for b in r.waiting_for), "the workload")
    assert json.loads(host.record.read_text()) == limits
    assert "pending" in host.cli("status", "--check-free", "1", code=1).output


def test_a_busy_slice_outlives_its_limits(host):
    """Limits that an edit drops stay on a workload, which casts no doubt on other GPUs."""
    host.cli("hold", "my-job", "--gpu", "1", "--memory", "1Gi")
    host.kubelet.proc.spawn("trainer", f"/{NAME}")
    host.cli("hold", "my-job", "--gpu", "1")
    host.problem("the slice of my-job stays")
    assert host.record.exists() and "GPUPLUG_CGROUP_PARENT" not in host.variables("my-job")
    host.cli("status", "--check-free", "0")


def test_refusals_reach_the_operator(host):
    """Bad flags exit 2, and what the host lacks exits 1 with its figures and leaves no slice."""
    ask = ("hold", "my-job", "--gpu", "1")
    for flags in (("--memory", "1m"), ("--hugepages", "1Gi"), ("--hugepages", "1Gi=1,1Gi=2")):
        host.cli(*ask, *flags, code=2)
    assert "1Ti needed, 239Gi left" in host.cli(*ask, "--memory", "1Ti", code=1).output
    assert "mems: 1 needed, the host has 0" in host.cli(*ask, "--mems", "1", code=1).output
    assert "is not checked" in host.cli(*ask, "--memory", "1Ti", "--dry-run").output
    with host.host.changing() as machine:
        machine.systemd = False
    try:
        assert "(unsupported-binding): limits need systemd" in host.cli(*ask, "--cpus", "0", code=1).output
        assert "would be refused" in host.cli(*ask, "--cpus", "0", "--dry-run", code=1).output
    finally:
        with host.host.changing() as machine:
            machine.systemd = True
    assert not host.record.exists()


def test_unreadable_memory_warns(host):
    """The hold is bound, and the status says that it was not checked."""
    meminfo = host.host.root / "proc/meminfo"
    hidden = meminfo.rename(meminfo.with_suffix(".hidden"))
    try:
        host.cli("hold", "my-job", "--gpu", "1", "--memory", "1Ti")
        host.problem("without a check of the host's memory")
        host.cli("status", "--check-free", "0")
    finally:
        hidden.rename(meminfo)


def test_check_free(host):
    """Only what is known to have no owner is free, down to a MIG instance."""
    host.cli("hold", "part", "--gpu", "0:0")
    for gpu in ("0", "0:0"):
        assert "hold part has it" in host.cli("status", "--check-free", gpu, code=1).output
    for gpu in ("1", "0:1", host.gpus[1]):
        assert "is free" in host.cli("status", "--check-free", gpu).output
    for gpu in ("7", "GPU-1234", "1/gi1/ci0"):
        assert "does not know it" in host.cli("status", "--check-free", gpu, code=1).output
    host.paths.assignments.write_text("[")
    host.problem("AssignmentsUnreadable")
    assert "AssignmentsUnreadable" in host.cli("status", "--check-free", "1", code=1).output
