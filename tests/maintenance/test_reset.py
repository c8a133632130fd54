"""`gpuplug reset` and automatic repairs, with the real processes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import daemons
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.host.view import HostView
from deviceplugin.maintenance import reset
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for
from tests.maintenance.rig import MaintenanceRig, running_resets


@pytest.fixture(scope="module")
def _node():
    with MaintenanceRig.temporary("pcie") as rig:
        rig.fault("persist")
        yield rig.start_node()


@pytest.fixture
def node(_node):
    """A shared node with four healthy GPUs, under nvidia-persistenced."""
    _node.offers(0, 1, 2, 3)
    yield _node
    _node.clear()


def test_blockers_are_found_before_any_pod_is_evicted(node):
    """A monitor blocks, in a pod too. The GPU's own pod and the driver's daemons do not."""
    pod = node.kubelet.run_pod("team/train", [node.gpus[0]])
    node.open_in(pod.pid, f"/dev/nvidia{node.card(0).minor}")
    for daemon in (daemons.PERSISTENCED, daemons.FABRIC_MANAGER):
        node.open_node(daemon, 0)
    node.open_node("nvtop", 1)
    wait_for(lambda: node.status().gpus[0].pods, "the pod")
    wait_for(lambda: node.status().gpus[0].pods, "the agent to see the pod")
    assert "would evict team/train" in node.cli("reset", "0", "--dry-run").stdout
    monitor = node.open_node("dcgm-exporter", 0, "/kubepods/besteffort/pod0123abcd-0000/main")
    printed = node.cli("reset", "0", code=1).stderr
    assert f"/dev/nvidia2 is kept open by {monitor} (dcgm-exporter); stop that first\nNo pod was evicted" in printed
    assert pod.active and not node.status().releases


def test_persistence_is_off_for_that_gpu_alone_and_returns_after_a_kill(node):
    node.fault("stall", "nvidia-smi/reset")
    command = node.start("reset", "1")
    wait_for(lambda: node.persistent() == [True, False, True, True], "persistence to be off")
    wait_for(lambda: running_resets(command.pid), "nvidia-smi")
    command.kill()
    command.wait()
    # The reset goes on without its command, so the GPU must not return yet.
    wait_for(lambda: any(b.reason == "NvmlUnreadable" for r in node.status().releases for b in r.waiting_for))
    node.offers(0, 2, 3)
    node.fault("resume", "nvidia-smi/reset")
    node.offers(0, 1, 2, 3)
    wait_for(lambda: all(node.persistent()) and not any(node.paths.persistence.iterdir()), "persistence to return")


def test_a_reset_waits_for_its_turn_for_longer_than_for_a_process_to_close_nvml(tmp_path):
    first, second = NvmlGate(str(tmp_path)), NvmlGate(str(tmp_path))
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as entered:
        with first.closed_everywhere(1):
            with pytest.raises(GpuplugError, match="a driver swap has not ended"), second.closed_everywhere(0):
                pass
            waiting = pool.submit(entered.enter_context, second.closed_everywhere(0.05, turn_seconds=60))
            assert not wait([waiting], timeout=0.4).done
        waiting.result(20)
        assert not first.enter()


def test_a_gpu_that_fails_its_check_keeps_its_faults(node):
    """The GPU's persistence stays off if it was off, and a binding does not keep it from its reset."""
    with node.host.changing() as machine:
        machine.gpus[3].persistent = False
    node.assign({"id": "pods", "binding": "kubernetes", "devices": [node.gpus[3]]})
    node.assignment("pods", "bound")
    node.fault("keep-failing", "3")
    printed = node.cli("reset", "3", "--timeout=30", code=1).stderr
    assert "GPU 3 is reset, but still unhealthy: the driver asks for a reset" in printed
    wait_for(lambda: node.status().gpus[3].owners == {node.gpus[3]: "kubernetes"}, "the GPU's return")
    node.offers(0, 1, 2)
    assert node.persistent() == [True, True, True, False]
    node.fault("mend", "3")
    node.fault("recovery", "3", "0")
    node.fault("persist")


def test_a_process_that_comes_after_the_look_for_blockers_is_named(node, monkeypatch):
    monkeypatch.setattr(reset, "_OTHERS_SECONDS", 0)
    monkeypatch.setattr("deviceplugin.holds.local_reset.reset_blockers", lambda *_: ())
    pid = node.open_node("dcgm-exporter", 0)
    node.fault("xid", "0", "119")
    node.offers(1, 2, 3)
    assert (
        f"/dev/nvidia2 is kept open by {pid} (dcgm-exporter)" in node.cli("reset", "0", "--timeout=30", code=1).stderr
    )
    node.settle()
    assert "Xid 119" in node.status().gpus[0].fault and all(node.persistent())
    node.cli("health", "clear", "0")


def test_nvlink_peers_are_taken_along_also_by_a_gpu_that_does_not_answer(make_rig):
    node = make_rig("a30").start_node()
    node.offers(0, 1)
    pod = node.kubelet.run_pod("team/peer", [node.gpus[1]])
    node.fault("wedge", "0")
    wait_for(lambda: node.status().gpus[0].missing, "the fault")
    result = node.cli("reset", "0", "--timeout=30")
    assert result.stderr.startswith("NVLink joins GPU 0 to GPU 1, and on this node they can only be reset together\n")
    assert result.stdout.count("is reset and given back") == 2 and not pod.active
    node.offers(0, 1)


def test_a_gpu_that_does_not_answer_is_repaired_and_an_application_error_is_not(make_rig):
    node = make_rig("h100")
    node.fault("persist")
    node.start_node(GPUPLUG_AUTO_REPAIR="true").offers(0, 1, 2, 3)
    pods = [node.kubelet.run_pod(f"team/pod-{position}", [node.gpus[position]]) for position in range(3)]
    node.fault("xid", "0", "31")
    node.fault("xid", "2", "79")  # This one needs a reboot.
    node.fault("wedge", "1")
    steps = ["RepairStarted", "AllocationBound", "ResetStarted", "ResetSucceeded", "AllocationReleased"]
    wait_for(lambda: node.event_types("gpuplug.repair.1") == steps, "the repair")
    node.offers(0, 1, 3)
    assert [pod.active for pod in pods] == [True, False, True] and all(node.persistent())


@pytest.mark.parametrize(("loader", "is_inside"), [("lib64/ld-linux-x86-64.so.2", True), ("lib64/libcuda.so.1", False)])
def test_the_daemon_is_asked_from_inside_a_driver_root_that_can_run_programs(tmp_path, monkeypatch, loader, is_inside):
    """nvidia-smi looks for the daemon's socket under its own `/`."""
    for name in (loader, "usr/bin/nvidia-smi"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    commands = []

    def run(argv, **_):
        commands.append(argv)
        return type("Done", (), {"returncode": 0})

    monkeypatch.setattr("subprocess.run", run)
    view = HostView(Settings(driver_root="/driver", container_driver_root=str(tmp_path)))
    daemons.set_persistence(view, str(tmp_path / "run"), "0000:07:00.0", on=False)
    program = [str(tmp_path), "/usr/bin/nvidia-smi"] if is_inside else [f"{tmp_path}/usr/bin/nvidia-smi"]
    assert commands[0][is_inside:] == [*program, "-i", "0000:07:00.0", "-pm", "0"]


@pytest.mark.parametrize("flag", ["--auto-repair", "--mig-manager"])
@pytest.mark.parametrize("other", ["--no-kubernetes", "--helper-socket=/absent"])
def test_an_agent_that_cannot_do_the_work_refuses_the_flag(make_rig, flag, other):
    done = make_rig("t4").run("agent", f"{flag}=true", other)
    assert done.returncode == 2 and flag in done.stderr
