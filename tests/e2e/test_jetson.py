"""The agent on a Jetson, in a PID namespace of its own as in a kind node: its clients as figures and as evidence."""

import json
import re

import pytest

from deviceplugin.host.processes import shows_whole_machine
from tests.e2e.board import Board
from tests.e2e.cluster import wait_for
from tests.e2e.holds import RULES

MIB = 1 << 20


@pytest.fixture
def board(node, roots, tmp_path):
    board = Board(node, tmp_path, roots["debian"])
    yield board
    board.remove()


@pytest.mark.skipif(not shows_whole_machine("/proc"), reason="the tests themselves run in a PID namespace")
def test_a_pod_has_its_figures_and_only_a_cuda_program_keeps_the_gpu_from_a_hold(node, board):
    env = {"GPUPLUG_KERNEL_ROOT": board.root, "GPUPLUG_CDI_HOOKS": "none", "GPUPLUG_SCAN_INTERVAL": "0.2"}
    node.start("serve", "--device-list-strategy", "cdi-cri", env=env)
    flags = "--labels", "none", "--kubeconfig", node.audited_kubeconfig(RULES), "--metrics-address", "127.0.0.1:9400"
    node.start("agent", *flags, "--proc-root", board.mount_machines_proc(), env=env)
    board.start_client(cuda=True, channel=False, mib=50)  # a video decoder
    board.start_client(cuda=False, channel=True, mib=20)  # a browser
    node.wait_allocatable(1)
    board.add_pod_client(node.run_pod("infer", 1)["metadata"]["uid"], percent=60, mib=300)

    def series(name):
        page = node.run("curl", "-s", "--noproxy", "*", "http://127.0.0.1:9400/metrics/gpus", check=False).stdout
        return {labels: float(value) for labels, value in re.findall(rf"^{name}{{(.*)}} (\S+)$", page, re.MULTILINE)}

    def of_pod(name):
        return [value for labels, value in series(name).items() if 'pod_name="infer"' in labels]

    def status():
        return json.loads(node.path("/run/gpuplug/status.json").read_text())

    def blockers():
        return [one["message"] for assignment in status()["assignments"] for one in assignment.get("waitingFor", ())]

    wait_for("the pod's memory", lambda: of_pod("gpuplug_pod_gpu_memory_bytes") == [300 * MIB])
    wait_for("the pod's load", lambda: of_pod("gpuplug_pod_gpu_utilization_ratio") == [0.6])
    assert list(series("DCGM_FI_DEV_FB_USED").values()) == [370]
    assert list(series("DCGM_FI_DEV_GPU_TEMP").values()) == [54]
    assert status().get("blindSpots", []) == []

    program = board.start_client(cuda=True, channel=True, mib=100)
    hold = node.start("hold", "train", "--gpu", "0", env=env)
    expected = rf"process {program.pid} \(python.*\) still computes on tegra"
    wait_for("the CUDA program alone to block", lambda: re.fullmatch(expected, "; ".join(blockers())))
    assert hold.running
    program.kill()  # Its row stays in the list, as does the pod's.
    assert hold.wait() == 0, hold.log
