"""Health as the kubelet and an operator see it, with the real processes."""

import contextlib
import json

import pytest

from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig


@contextlib.contextmanager
def running(host):
    with Rig.temporary(host) as rig:
        rig.kubelet.start()
        yield rig


@pytest.fixture(scope="module")
def _node():
    with running("pcie") as rig:
        rig.start("serve")
        rig.agent = rig.start_agent()
        yield rig


@pytest.fixture
def node(_node):
    """A shared node with a kubelet, the plugin, the agent and four healthy GPUs."""
    _node.offers(0, 1, 2, 3)
    yield _node
    _node.clear()


def unhealthy(rig):
    return sorted(device.ID for device in rig.kubelet.plugin().devices or () if device.health != "Healthy")


def test_replicas_instances_and_restarts():
    """Faults mark all replicas of exactly what they concern in one list, and outlast a restart but not a reboot."""
    with running("mig") as rig:
        config, lists = rig.folder / "config.json", []
        names = ("gpu", "mig-3g.20gb", "mig-2g.10gb", "mig-1g.5gb")
        resources = [{"name": f"nvidia.com/{name}", "replicas": 4} for name in names]
        config.write_text(json.dumps({"version": "v1", "sharing": {"timeSlicing": {"resources": resources}}}))

        def counts():
            found = (rig.kubelet.connections.get(f"nvidia.com/{name}") for name in names)
            listed = (connection and connection.devices for connection in found)
            return tuple(sum(d.health == "Healthy" for d in devices) if devices else None for devices in listed)

        def start():
            return rig.start("serve", CONFIG_FILE=str(config), MIG_STRATEGY="mixed", GPUPLUG_SCAN_INTERVAL="60")

        rig.kubelet.on_list = lambda: lists.append(counts())
        plugin = start()
        wait_for(lambda: counts() == (4, 4, 4, 4), "every replica")
        rig.fault("xid", "0", "13")
        rig.fault("instance-xid", "0", "95", "3")
        rig.fault("ecc", "1")
        wait_for(lambda: counts() == (0, 4, 0, 4), "the faults")
        assert {count for found in lists for count in found} <= {None, 0, 4}

        plugin.kill()
        wait_for(lambda: counts() == (None,) * 4, "the plugin's end")
        lists.clear()
        start()
        wait_for(lambda: counts() == (0, 4, 0, 4), "the remembered faults")
        assert {count for found in lists for count in found[::2]} <= {None, 0}

        rig.fault("reboot")
        rig.fault("recovery", "1", "0")  # its event starts a probe
        wait_for(lambda: counts() == (4, 4, 4, 4), "the reboot")


def test_health_clear(node):
    """A fault shows in the status with its way back, and `health clear` brings back only the GPU that it names."""
    node.fault("xid", "1", "119")
    node.fault("xid", "2", "74")
    node.offers(0, 3)
    wait_for(lambda: "Xid 119; `gpuplug reset`" in node.cli("status").stdout, "the reason")
    assert node.cli("health", "clear", "1").stdout == f"{node.gpus[1]} is healthy\n"
    node.offers(0, 1, 3)
    node.cli("health", "clear", node.gpus[2].upper())
    assert "(0, 1, 2, 3)" in node.cli("health", "clear", "4", code=2).stderr


def test_lost_gpu(node):
    """A vanished GPU makes its index and the later ones ambiguous, and returns by itself."""
    node.fault("remove", "1")
    wait_for(lambda: unhealthy(node) == [node.gpus[1]], "the fault")
    wait_for(lambda: [gpu.index for gpu in node.status().gpus].count("1") == 2, "the agent's scan")
    for command in (("health", "clear"), ("reset",), ("hold", "job", "--dry-run", "--gpu")):
        for index in "12":  # two GPUs have the 1, and the 2 has passed to the GPU that was 3
            assert "name the GPU by its UUID" in node.cli(*command, index, code=2).stderr
    assert "not known to be free" in node.cli("status", "--check-free", "2", code=1).stderr
    assert "by its UUID" in node.cli("borrow", "--gpu", "2/slot0", "--", "true", code=2).stderr
    for name in ("0", node.gpus[3]):
        node.cli("hold", "job", "--dry-run", "--gpu", name)
    node.fault("mend", "1")
    node.offers(0, 1, 2, 3)


def test_reset(node):
    """A reset evicts the GPU's pod alone, has NVML closed, and gives back a healthy GPU whose events arrive."""
    pods = [node.kubelet.run_pod(f"team/pod-{position}", [node.gpus[position]]) for position in (0, 1)]
    node.fault("ecc", "1")
    node.offers(0, 2, 3)
    assert node.cli("reset", "1", "--timeout=30").stdout == f"{node.gpus[1]} is reset and given back\n"
    assert ([pod.active for pod in pods], node.host.state.read().gpus[1].uncorrected_ecc) == ([True, False], 0)
    node.offers(0, 1, 2, 3)
    node.fault("xid", "1", "119")
    node.offers(0, 2, 3)
    node.cli("health", "clear", "1")


def test_reset_of_a_gpu_that_does_not_answer(node):
    """A GPU that answers only RESET_REQUIRED can be reset."""
    node.fault("wedge", "3")
    node.offers(0, 1, 2)
    node.cli("reset", "3", "--timeout=30")
    node.offers(0, 1, 2, 3)


def test_reset_refuses_a_held_gpu(node):
    """A GPU that a hold names is not reset, and neither is a part of a GPU."""
    node.assign({"id": "train", "binding": "hold", "devices": [node.gpus[2]]})
    node.assignment("train", "bound")
    assert "hold train names" in node.cli("reset", "2", code=1).stderr
    assert "one whole GPU" in node.cli("reset", "0/slot1", code=2).stderr
