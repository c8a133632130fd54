"""`hold` on a node whose GPUs pods use."""

import itertools
import json
import signal
import socket
from types import SimpleNamespace

import grpc
import pytest

from deviceplugin.holds import waiting
from deviceplugin.model.status import Blocker
from deviceplugin.simulation.kubelet import wait_for


def in_plugin_spec(node, position):
    return node.gpus[position] in (node.cdi_dir / "k8s.device-plugin.nvidia.com-gpu.json").read_text()


def run_pod(node, name, position):
    pod = node.kubelet.run_pod(name, [node.gpus[position]])
    wait_for(lambda: name in [pod.name for pod in node.status().gpus[position].pods or ()], "the agent to see the pod")
    return pod


def test_evict_and_give_back(node):
    """A hold evicts the GPU's pod and no other, says so, and a release advertises the GPU again."""
    train, other = run_pod(node, "ml/train-0", 3), run_pod(node, "ml/other", 0)
    assert node.cli("hold", "job", "--gpu", "3", "--dry-run").stdout == "would evict ml/train-0\n"
    assert "ml/train-0" in node.cli("hold", "job", "--gpu", "3", "--if-busy", "refuse", code=1).stderr
    assert train.active

    node.kubelet.api.requests.clear()
    node.kubelet.seconds_to_stop = 3600
    hold = node.start("hold", "job", "--gpu", "3")
    wait_for(lambda: "s of grace left" in node.log("hold"), "the eviction")
    assert "waiting: evicting ml/train-0, " in node.log("hold") and hold.poll() is None
    node.kubelet.delete_pod(train)
    assert hold.wait(30) == 0
    assert [path for _, path in node.kubelet.api.requests if path.endswith("/eviction")] == [
        "/api/v1/namespaces/ml/pods/train-0/eviction"
    ]
    assert other.active
    node.offers(0, 1, 2)
    wait_for(lambda: not in_plugin_spec(node, 3), "the GPU to leave the plugin's spec")
    node.cli("release", "job")
    node.offers(0, 1, 2, 3)
    assert [patch for patch in node.kubelet.api.node_patches if "spec" in patch] == []  # no cordon, no taint


def test_leaving_and_taken_back(node):
    """A leaving GPU cannot be allocated but stays in the CDI spec, and Ctrl-C or a timeout returns it."""
    pod = run_pod(node, "ml/long", 1)
    hold = node.start("hold", "slow", "--gpu", "1", "--if-busy", "wait")
    wait_for(lambda: "waiting: ml/long holds it" in node.log("hold"), "the wait")
    node.offers(0, 2, 3)
    with pytest.raises(grpc.RpcError):
        node.kubelet.plugin().allocate([node.gpus[1]])
    assert in_plugin_spec(node, 1)
    assert node.paths.releases.stat().st_mode & 0o777 == 0o600
    (holder,) = json.loads(node.paths.releases.read_bytes())["releases"][0]["holders"]
    assert (holder["uid"], holder["name"]) == (pod.uid, "ml/long")
    assert "kubernetes -> hold" in node.cli("status").stdout

    hold.send_signal(signal.SIGINT)
    assert hold.wait(20) == 1
    assert "interrupted by SIGINT\nThe request is taken back." in node.log("hold")
    node.offers(0, 1, 2, 3)

    output = node.cli("hold", "slow", "--gpu", "1", "--if-busy", "wait", "--timeout", "0.3", code=1).stderr
    assert "timed out after 0.3 s" in output and not (node.paths.holds / "slow.yaml").exists()
    node.settle()
    node.offers(0, 1, 2, 3)
    assert pod.active and node.events("slow") == []


def test_force(node):
    """A disruption budget blocks a hold, and --force overrides it, which is journaled."""
    pod = run_pod(node, "ml/guarded", 2)
    pod.protected = True
    assert "is requested" in node.cli("hold", "urgent", "--gpu", "2", "--no-wait").stdout
    wait_for(lambda: "cannot evict ml/guarded" in node.cli("status").stdout, "the refused eviction")
    node.cli("hold", "urgent", "--gpu", "2", "--force")
    forced, bound = node.events("urgent")
    assert (forced["type"], bound["type"]) == ("ReleaseForced", "AllocationBound")
    assert "ml/guarded" in forced["message"] and pod.active


def test_routine_steps_are_not_shown(monkeypatch, capsys):
    """A pod is named at once, and a routine step only when it drags on."""
    quick, slow, pod = Blocker("Confirming", "quick"), Blocker("Confirming", "slow"), Blocker("PodsHoldDevices", "pod")
    seconds = [[quick], [quick, pod], [slow], [slow], [slow], [slow], None]
    clock = itertools.count()
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: next(clock), sleep=lambda _: None))
    waiting.follow(lambda: seconds.pop(0), waiting.Deadline(None), 1)
    assert capsys.readouterr().err == "waiting: pod\nwaiting: slow\n"


def blocked_by(node, text):
    wait_for(lambda: text in node.cli("status").stdout, text)
    assert node.assignment("job", "waiting")


def test_a_pod_with_a_cluster_of_its_own_is_no_ended_pod(node):
    """The outer pod counts, as when kind runs in a privileged pod that sees every GPU."""
    outer = node.kubelet.run_pod("ci/kind", [])
    nested = f"/kubepods/pod{outer.uid}/0123/kubelet/kubepods/pod11111111-2222-3333-4444-555555555555/4567"
    node.kubelet.proc.spawn("kube-proxy", nested, tuple(f"/dev/nvidia{minor}" for minor in range(4)))
    assert "job holds" in node.cli("hold", "job", "--gpu", "1", "--timeout", "15").stdout


def test_another_dra_driver_blocks_while_it_runs(node):
    """It can give any GPU to a pod at any time."""
    path = node.folder / "plugins/gpu.nvidia.com"
    path.mkdir(parents=True, exist_ok=True)
    with socket.socket(socket.AF_UNIX) as driver:
        driver.bind(str(path / "dra.sock"))
        driver.listen()
        node.cli("hold", "job", "--gpu", "1", "--no-wait")
        blocked_by(node, "dra.sock does not follow the ledger")
    node.assignment("job", "bound")


def test_a_claim_of_another_dra_driver_blocks_until_its_pod_ends(node):
    """Also without a GPU process, and after that driver has been removed."""
    pod = node.kubelet.run_pod("ml/theirs", [])
    pod.claims = ["gpu-claim"]
    node.cli("hold", "job", "--gpu", "1", "--no-wait")
    blocked_by(node, "ml/theirs has claim ml/gpu-claim of another DRA driver")
    node.kubelet.delete_pod(pod)
    node.assignment("job", "bound")


def test_a_host_process_on_a_gpu_of_pods_is_reported(node):
    """With an event and on the Node, while a pod's own process is not; and no hold binds over it."""
    pod = run_pod(node, "ml/train", 0)
    node.fault("use", "0", str(node.kubelet.proc.spawn("cuda", f"/kubepods/pod{pod.uid}/0123")))
    node.cli("hold", "gone", "--gpu", "2")
    variables = node.variables("gone")
    node.cli("release", "gone")
    late, miner = node.kubelet.proc.spawn("python", **variables), node.kubelet.proc.spawn("miner")
    node.fault("use", "1", str(miner))
    node.problem(f"{node.gpus[1]} belongs to pods, but process {miner} (miner) computes on it")
    node.problem(f"{node.gpus[2]} belongs to pods, but process {late} (python) of the released hold gone runs")
    alarms = wait_for(lambda: (found := [e for e in node.events() if e["type"] == "HostProcessOnGpu"])[1:] and found)
    assert sorted(alarm["atoms"][0] for alarm in alarms) == sorted(node.gpus[1:3])
    wait_for(lambda: "HostProcessOnGpu" in json.dumps(node.kubelet.api.events), "the Event")

    node.cli("hold", "job", "--gpu", "1", "--no-wait")
    wait_for(lambda: node.status().gpus[1].owners == {node.gpus[1]: "none"}, "the GPU to leave Kubernetes")
    assert [blocker.pids for blocker in node.assignment("job", "waiting").waiting_for] == [(miner,)]
    node.kubelet.proc.end(miner)
    node.assignment("job", "bound")


def test_a_hold_from_an_object(node):
    """A GPUHold evicts and binds, the cluster is told why, and the object outlasts its deletion until the job ends."""
    api, path = node.kubelet.api, "/apis/gpuplug.dev/v1alpha1/gpuholds"
    pod, stored = run_pod(node, "ml/train-1", 2), api.objects["gpuholds"].items

    def phase():
        return stored["", "debug"].get("status", {}).get("phase")

    def told(kind, reason):
        events = (e for e in api.events if (e["involvedObject"]["kind"], e["reason"]) == (kind, reason))
        return [event["message"] for event in events if "debug" in event["message"]]

    spec = {"nodeName": "node", "devices": [node.gpus[2]], "requestedBy": "ops@example.com", "reason": "fan noise"}
    api.answer("POST", path, {"metadata": {"name": "debug"}, "spec": spec})
    wait_for(lambda: told("Pod", "EvictedForHold"), "the eviction")
    node.kubelet.delete_pod(pod)
    wait_for(lambda: phase() == "Bound", "the bind")
    wait_for(lambda: told("Node", "AllocationBound") and told("GPUHold", "AllocationBound"), "the Events")
    (why,) = told("Pod", "EvictedForHold")
    assert "requested by ops@example.com; reason: fan noise" in why
    wait_for(lambda: api.objects["gpunodes"].items and api.conditions["GpuUnhealthy"]["status"] == "False")

    job = node.kubelet.proc.spawn("job", **node.variables("debug"))
    api.answer("DELETE", f"{path}/debug", {})
    wait_for(lambda: phase() == "Releasing" and f"process {job} " in json.dumps(stored["", "debug"]), "the wait")
    node.kubelet.proc.end(job)
    wait_for(lambda: not stored, "the object to go")
    node.offers(0, 1, 2, 3)
