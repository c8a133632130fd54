"""`gpuplug mps` beside the plugin and the agent, against the stand-in control program."""

import json
from pathlib import Path

import pytest

from deviceplugin.host.files import write_if_changed
from deviceplugin.model.status import MPS_RUNNING
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig

DEFAULT, PROHIBITED, EXCLUSIVE = 0, 2, 3
EARLIER = [DEFAULT, PROHIBITED]


class MpsRig(Rig):
    def __init__(self, folder, host):
        super().__init__(folder, host)
        self.env["CONFIG_FILE"] = str(folder / "config/config.yaml")
        self.share("mps", 3)

    def start_mps(self):
        """Each scan runs the control program for each GPU, so it scans less often than the other daemons."""
        return self.start("mps", GPUPLUG_SCAN_INTERVAL="0.7")

    def share(self, mode, replicas):
        config = {"sharing": {mode: {"resources": [{"name": "nvidia.com/gpu", "replicas": replicas}]}}}
        write_if_changed(Path(self.env["CONFIG_FILE"]), json.dumps(config).encode())

    def control(self, gpu):
        return self.folder / "mps" / gpu / "pipe/control"

    def commands(self, gpu):
        try:
            return self.control(gpu).read_text().splitlines()
        except FileNotFoundError:
            return None

    def mark(self, gpu):
        """The mark lasts for as long as this very daemon does."""
        with self.control(gpu).open("a") as file:
            file.write("mark\n")

    def is_marked(self, gpu):
        return "mark" in (self.commands(gpu) or ())

    def modes(self):
        return [card.compute_mode for card in self.host.state.read_uncached().gpus]

    def serves(self, gpus, replicas=3):
        wanted = {f"{gpu}::{n}" for gpu in gpus for n in range(replicas)}
        wait_for(lambda: set(self.kubelet.plugin().healthy) == wanted, f"{replicas} replicas of {gpus}")


@pytest.fixture(scope="module")
def _node():
    with MpsRig.temporary("pcie") as rig:
        with rig.host.changing() as machine:
            del machine.gpus[2:], rig.gpus[2:]
            machine.gpus[1].compute_mode = PROHIBITED
        rig.kubelet.start()
        rig.start("serve")
        rig.mps = rig.start_mps()
        rig.start_agent()
        yield rig


@pytest.fixture
def node(_node):
    """A shared node with two GPUs of three replicas each, whose compute modes were `EARLIER`."""
    _node.share("mps", 3)
    if _node.mps.poll() is not None:
        _node.mps = _node.start_mps()
    wait_for(lambda: all(_node.commands(gpu) for gpu in _node.gpus), "the daemons")
    _node.serves(_node.gpus)
    yield _node
    _node.clear()


def test_daemons_and_answer(node):
    """Each GPU has its own limited daemon, and a pod gets its GPU's pipe under NVIDIA's path."""
    limits = ["set_default_device_pinned_mem_limit 0 15356M", "set_default_active_thread_percentage 33"]
    assert [node.commands(gpu)[:3] for gpu in node.gpus] == [[f"started for {gpu}", *limits] for gpu in node.gpus]
    assert node.modes() == [EXCLUSIVE, EXCLUSIVE]
    gpu, pipe = node.gpus[1], "/mps/nvidia.com/gpu/pipe"
    answer = node.kubelet.plugin().allocate([f"{gpu}::2"])
    assert dict(answer.envs) == {"NVIDIA_VISIBLE_DEVICES": gpu, "CUDA_MPS_PIPE_DIRECTORY": pipe}
    assert {mount.container_path: Path(mount.host_path) for mount in answer.mounts} == {
        pipe: node.control(gpu).parent,
        "/dev/shm": node.folder / "mps/shm",
    }
    assert (node.folder / "mps/shm").stat().st_mode & 0o7777 == 0o1777
    assert f"other users cannot enter {node.folder}," in node.log("mps")


def test_dead_daemon(node):
    """Only a dead daemon's replicas are unhealthy, until it is back with its limits."""
    first, second = node.gpus
    log = node.folder / "mps" / first / "log"
    log.rmdir()
    log.touch()  # keeps the daemon from starting
    node.control(first).unlink()
    node.serves([second])
    assert len(node.kubelet.plugin().devices) == 6
    wait_for(lambda: "MPS daemon is not running" in (node.status().gpus[0].fault or ""))
    log.unlink()
    node.serves(node.gpus)
    assert len(node.commands(first)) == 3


def test_hand_over(node):
    """A hold stops its own GPU's daemon alone, after the pods have ended and before it binds."""
    first, second = node.gpus
    pod = node.kubelet.run_pod("ml/train", [f"{second}::0"])
    for gpu in node.gpus:
        node.mark(gpu)
    node.assign({"id": "whole", "devices": [second], "ifBusy": "wait"})
    node.serves([first])
    wait_for(lambda: any(b.reason == MPS_RUNNING for r in node.status().releases for b in r.waiting_for))
    node.control(first).unlink()  # its return shows that the supervisor has seen all this
    wait_for(lambda: len(node.commands(first) or ()) == 3)
    node.mark(first)
    assert node.is_marked(second)

    node.kubelet.delete_pod(pod)
    node.assignment("whole", "bound")
    assert (node.commands(second), node.modes(), node.is_marked(first)) == (None, [EXCLUSIVE, PROHIBITED], True)
    assert "CUDA_MPS_PIPE_DIRECTORY" not in node.variables("whole")


def test_slot_hold_and_config_change(node):
    """A change to time-slicing restores the compute mode, but a slot hold keeps its daemon until it ends."""
    first, second = node.gpus
    node.assign({"id": "part", "devices": [f"{second}/slot0"]})
    node.assignment("part", "bound")
    assert node.variables("part")["CUDA_MPS_PIPE_DIRECTORY"] == str(node.control(second).parent)
    node.mark(second)
    node.share("timeSlicing", 2)
    node.serves([first], 2)
    wait_for(lambda: node.modes()[0] == DEFAULT)
    assert (node.commands(first), node.is_marked(second)) == (None, True)
    assert "CUDA_MPS_PIPE_DIRECTORY" in node.variables("part")
    node.assign()
    node.serves(node.gpus, 2)
    assert (node.commands(second), node.modes()) == (None, EARLIER)


def test_crash_and_stop(node):
    """After SIGKILL the replicas are unhealthy; the successor adopts the daemons, and restores the modes on stop."""
    node.mark(node.gpus[0])
    node.mps.kill()
    node.mps.wait()
    node.serves([])
    node.mps = node.start_mps()
    node.serves(node.gpus)
    assert node.is_marked(node.gpus[0])
    node.mps.terminate()
    assert node.mps.wait(20) == 0
    assert (node.modes(), [node.commands(gpu) for gpu in node.gpus]) == (EARLIER, [None, None])
    node.serves([])


def test_jetson_with_a_damaged_ledger():
    """A Jetson's daemon gets a thread limit and no compute mode, and is restarted even if the ledger is damaged."""
    with MpsRig.temporary("orin") as node:
        node.kubelet.start()
        node.start("serve")
        node.start_mps()
        node.serves(["tegra"])
        started = ["started for 0", "set_default_active_thread_percentage 33"]
        assert (node.commands("tegra"), node.modes()) == (started, [DEFAULT])
        assert "CUDA_MPS_PIPE_DIRECTORY" in node.kubelet.plugin().allocate(["tegra::0"]).envs
        node.paths.ledger.write_text("{")
        wait_for(lambda: "is damaged" in node.log("mps"))
        node.control("tegra").unlink()
        wait_for(lambda: node.commands("tegra") == started)
