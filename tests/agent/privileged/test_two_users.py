"""An agent that is not root, with and without its helper, in the folders that `systemd/tmpfiles.conf` lays out."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from deviceplugin.agent.privileged.client import HelperClient
from deviceplugin.errors import GpuplugError
from deviceplugin.simulation.kubelet import wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run processes as two users")

AGENT = 54321
TMPFILES = Path(__file__).parents[3] / "systemd/tmpfiles.conf"


@pytest.fixture
def rig(make_rig):
    rig = make_rig("pcie")
    rig.folder.chmod(0o755)
    for line in (line for line in TMPFILES.read_text().splitlines() if not line.startswith("#")):
        kind, name, mode, _, group = line.split()
        path = rig.folder / name.replace("/var/lib/gpuplug", "/state").lstrip("/")
        if kind == "d":
            path.mkdir(parents=True)
        else:
            path.touch()
        os.chown(path, 0, AGENT * (group == "gpuplug"))
        path.chmod(int(mode, 8))
    rig.kubelet.start()
    rig.kubelet.api.start()
    os.chown(rig.kubelet.api.kubeconfig, AGENT, -1)
    for closed in (rig.kubelet.socket.parent, rig.kubelet.pod_resources_socket, rig.kubelet.proc.root):
        closed.chmod(0o700)
    rig.start("serve", DEVICE_LIST_STRATEGY="cdi-cri")
    rig.socket = rig.folder / "run/gpuplug-helper/helper.sock"
    return rig


def start_agent(rig, *flags):
    command = [sys.executable, str(Path(__file__).with_name("as_user.py")), str(AGENT), "agent", *flags]
    env = rig.env | {"GPUPLUG_SIMULATE": str(rig.host.root / "host.yaml")}  # a copy that the user can read
    with open(rig.folder / "agent.log", "ab") as log:
        rig._processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
    return rig._processes[-1]


def wait_for_agent(rig, agent):
    wait_for(lambda: rig.status().gpus or agent.poll() is not None, "the agent")
    assert agent.poll() is None, rig.log("agent")
    assert rig.paths.status.stat().st_uid == AGENT


def test_with_a_helper(rig):
    """A busy GPU is held with limits and released, and another borrowed, across an outage of the helper."""
    serve = ("helper", "--agent-user", str(AGENT), "--helper-socket", str(rig.socket))
    helper = rig.start(*serve)
    wait_for_agent(rig, start_agent(rig, "--helper-socket", str(rig.socket)))
    capabilities = ("cdi", "devices.limits", "binding.kubernetes", "binding.dra", "holds.shared", "holds.maintenance")
    assert rig.status().capabilities == capabilities
    key = rig.paths.node_key
    assert (key.stat().st_uid, key.stat().st_mode & 0o777) == (AGENT, 0o600)

    rig.offers(0, 1, 2, 3)
    pod = rig.kubelet.run_pod("ml/train-0", [rig.gpus[3]])
    rig.cli("hold", "big-job", "--gpu", "3", "--cpus", "0", "--memory", "64Mi")
    assert not pod.active
    name = "gpuplug-alloc-big\\x2djob.slice"
    record = rig.host.root / f"slices/{name}.json"
    files = rig.paths.spec("big-job"), rig.paths.env_file("big-job"), record
    assert [path.stat().st_uid for path in files] == [0, 0, 0]
    assert json.loads(record.read_bytes()) == {"cpus": "0", "memory": 64 << 20}
    assert rig.variables("big-job")["GPUPLUG_CGROUP_PARENT"] == name
    (grant,) = rig.paths.env_files.glob("*.grant")
    grant.unlink()
    wait_for(grant.exists, "the grant file's return")

    with pytest.raises(GpuplugError, match="user 0 is not the agent's"):
        HelperClient(str(rig.socket), rig.paths).remove_files("big-job")
    helper.kill()
    helper.wait()
    workload = rig.kubelet.proc.spawn("python", f"/{name}/run.scope")
    rig.cli("release", "big-job", "--no-wait")
    rig.problem("cannot remove the files of big-job: the helper on")
    assert all(path.exists() for path in files)

    rig.start(*serve)
    borrow = rig.start("borrow", "--gpu", "1", "--", "sh", "-c", "echo got $CUDA_VISIBLE_DEVICES")
    wait_for(lambda: any(workload in b.pids for r in rig.status().releases for b in r.waiting_for), "the workload")
    assert [path.exists() for path in files] == [False, False, True]
    rig.kubelet.proc.end(workload)
    assert borrow.wait(30) == 0 and f"got {rig.gpus[1]}" in rig.log("borrow")
    rig.settle()
    rig.offers(0, 1, 2, 3)
    wait_for(lambda: not record.exists(), "the slice to go")
    assert "6 are signed" in rig.cli("events", "verify", "--key", str(key.with_suffix(".pub"))).stdout

    reset = rig.run("reset", "2", "--timeout=30")
    assert reset.returncode == 0, reset.stderr
    rig.offers(0, 1, 2, 3)
    assert "WARNING cannot remove the files of big-job" in rig.log("agent") and "ERROR" not in rig.log("agent")


def test_without_a_helper(rig):
    """It claims nothing, fails a hold at once and for good, and no GPU leaves; nor may it overlook a kubelet."""
    wait_for_agent(rig, agent := start_agent(rig))
    assert "capabilities: none" in rig.cli("status").stdout
    rig.offers(0, 1, 2, 3)
    units = json.loads(rig.paths.ledger.read_bytes())["units"]
    rig.assign({"id": "job", "devices": [rig.gpus[0]], "limits": {"memory": "64Mi"}}, unassigned="none")
    assert rig.assignment("job", "refused").reason == "node-unprivileged"
    wait_for(lambda: "ERROR AllocationFailed job" in rig.log("agent"), "the error")
    assert [(event["reason"], "signature" in event) for event in rig.events()] == [("node-unprivileged", False)]
    assert json.loads(rig.paths.ledger.read_bytes())["units"] == units
    made = (rig.paths.spec("job"), rig.paths.env_file("job"), rig.paths.releases, rig.host.root / "slices")
    assert not [path for path in (*made, rig.paths.node_key) if path.exists()]

    agent.kill()
    agent.wait()
    assert start_agent(rig, "--no-kubernetes", "--helper-socket", str(rig.socket)).wait(20) == 1
    assert "may show a kubelet" in rig.log("agent")
