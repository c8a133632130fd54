"""`gpuplug maintain`, and letting go for the GPU Operator, with the real processes."""

import json
import shlex
import sys

from deviceplugin.simulation.kubelet import wait_for

FAULT = f"{shlex.quote(sys.executable)} -m deviceplugin simulate fault"
NEW = "580.65.06"
SWAP = f"{FAULT} rmmod && {FAULT} upgrade {NEW} && {FAULT} load"
CLIENT = "nvidia.com/gpu.deploy.client"


def has_new_driver(node):
    specs = "".join(path.read_text() for path in node.cdi_dir.glob("*.json"))
    return NEW in specs and "570.124.06" not in specs


def test_a_swap_stops_mps_and_ends_with_new_specs_and_labels(make_rig):
    node = make_rig("pcie")
    config = node.folder / "config.json"
    sharing = {"mps": {"resources": [{"name": "nvidia.com/gpu", "replicas": 2}]}}
    config.write_text(json.dumps({"version": "v1", "sharing": sharing}))
    node.start_node(CONFIG_FILE=str(config), MIG_STRATEGY="none").start("mps")
    wait_for(lambda: len(node.kubelet.plugin().healthy) == 8, "the replicas")
    pod = node.kubelet.run_pod("team/train", [f"{node.gpus[0]}::0"])
    assert "Module nvidia is in use" in node.run("simulate", "fault", "rmmod").stderr
    done = node.run("maintain", "--", "sh", "-c", SWAP)
    assert (done.returncode, pod.active) == (0, False), done.stderr
    assert done.stderr.endswith(f"the GPUs are given back, on driver {NEW}\n")
    wait_for(lambda: len(node.kubelet.plugin().healthy) == 8 and has_new_driver(node), "the replicas to return")
    wait_for(lambda: node.kubelet.api.node["labels"]["nvidia.com/cuda.driver-version.full"] == NEW, "the new label")


def test_holds_and_typos_cost_no_pod_and_a_kill_does_not_end_the_maintenance(make_rig):
    node = make_rig("pcie").start_node()
    node.offers(0, 1, 2, 3)
    pod = node.kubelet.run_pod("team/train", [node.gpus[0]])
    node.cli("hold", "job", "--gpu", "1")
    assert "job is bound" in node.cli("maintain", "--", "true", code=1).stderr
    node.cli("release", "job")
    node.cli("maintain", "--", "no-such-program", code=127)
    scripts = {"#!/bin/sh\r\n": "Windows line ends", "true\n": "add one", "#!/absent\n": "needs '/absent'"}
    script = node.folder / "upgrade.sh"
    script.touch()
    assert "chmod +x" in node.cli("maintain", "--", str(script), code=126).stderr
    script.chmod(0o755)
    for text, advice in scripts.items():
        script.write_bytes(text.encode())
        assert advice in node.cli("maintain", "--", str(script), code=126).stderr
    assert pod.active

    started, go_on = node.folder / "started", node.folder / "go-on"
    waiting = f"touch {started}; until [ -e {go_on} ] || [ ! -e {started} ]; do sleep 0.05; done"
    command = node.start("maintain", "--", "sh", "-c", waiting)
    wait_for(started.exists, "the command")
    driver_step = json.loads(node.run("doctor", "-o", "json").stdout)["steps"]["driver"]
    assert "NVML is closed" in str(driver_step) and not any("by force" in spot for spot in node.status().blind_spots)
    command.kill()
    command.wait()
    node.fault("use", "0", "1")  # An event for the scanners, none of which may open NVML for it.
    node.fault("mend", "0")
    assert node.run("simulate", "fault", "rmmod").returncode == 0
    assert [a.state for a in node.status().assignments] == ["bound"] and not node.kubelet.plugin().healthy
    node.fault("load")
    go_on.touch()
    node.offers(0, 1, 2, 3)


def test_libraries_that_were_upgraded_under_the_old_module_can_be_mended(make_rig):
    """An unattended upgrade leaves NVML unable to start, which is when the module has to be swapped."""
    node = make_rig("pcie").start_node()
    node.offers(0, 1, 2, 3)
    node.fault("upgrade", NEW)
    wait_for(lambda: node.status().gpus and all(gpu.missing for gpu in node.status().gpus), "the mismatch")
    assert node.plugin.wait(20) == 1
    command = node.start("maintain", "--", "sh", "-c", f"{FAULT} rmmod && {FAULT} load && exit 7")
    wait_for(lambda: node.status().releases, "the move")
    node.start("serve")  # as the kubelet does
    assert command.wait(60) == 7, node.log("maintain")
    node.offers(0, 1, 2, 3)


def test_the_operator_gets_the_driver_while_its_label_is_paused(make_rig):
    node = make_rig("pcie").start_node()
    node.offers(0, 1, 2, 3)
    pod = node.kubelet.run_pod("team/train", [node.gpus[0]])
    node.label(CLIENT, "paused-for-driver-upgrade")
    wait_for(lambda: not node.kubelet.plugin().healthy and not node.host.state.nvml_is_open(), "gpuplug to let go")
    assert pod.active  # Evicting is the operator's business.
    node.kubelet.delete_pod(pod)
    assert node.run("simulate", "fault", "rmmod").returncode == 0
    node.label(CLIENT, "true")  # The operator does this before it installs the new driver.
    wait_for(lambda: node.status().gpus and all(gpu.missing for gpu in node.status().gpus), "the driver's absence")
    assert not node.kubelet.plugin().healthy
    node.fault("upgrade", NEW)
    node.fault("load")
    wait_for(lambda: len(node.kubelet.plugin().healthy) == 4 and has_new_driver(node), "the GPUs to return")
    node.settle()
