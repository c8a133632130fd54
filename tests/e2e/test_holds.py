"""Taking GPUs from a real kubelet. The pods' own heartbeats, not the agent, say whether a GPU was free.

One plugin, agent and bystander serve all tests. The bystander has GPUs 0 to 2, and the plugin prefers low
indexes, so a test's first pod gets GPU 3, the last of NUMA node 0.
"""

import json
import time
from collections import Counter
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.e2e.cluster import MANIFESTS, PLAIN, wait_for
from tests.e2e.driver import software, x86_only
from tests.e2e.holds import GPUS, STATE, WITNESS, Host, container, pod

pytestmark = pytest.mark.last_on_cluster

BYSTANDER = "bystander"
GPU, NEXT, IDLE = 3, 4, 7
A_WHILE = 20  # heartbeats: twice as long as the agent takes to confirm that a GPU is free


class Scene(Host):
    began = 0.0

    def reported_free(self, gpu):
        return self.events("KubernetesReleased", self.began, gpu)

    def bound(self, gpu):
        return self.events("AllocationBound", self.began, gpu)

    def assert_kept(self, gpu, witness=BYSTANDER):
        """The GPU is not reported free while `witness` goes on."""
        self.wait_beat(witness, A_WHILE)
        assert not self.reported_free(gpu)
        assert not self.bound(gpu)

    def assert_handed_over(self, gpu, *, after):
        """Exactly the containers `after` had the GPU before it was reported free, and none has had it since."""
        (bound,) = wait_for(f"GPU {gpu} to be bound", lambda: self.bound(gpu))
        (freed,) = self.reported_free(gpu)
        assert freed["sequence"] < bound["sequence"]
        self.wait_beat(BYSTANDER, 5)  # whoever still runs has shown it by then
        assert self.users(gpu, self.began, freed["time"]) == set(after)
        assert self.users(gpu, freed["time"]) == set()
        assert gpu not in self.advertised()

    def node_events(self, reason):
        selector = f"involvedObject.kind=Node,involvedObject.name=node,type=Warning,reason={reason}"
        return [event["message"] for event in self.node.items("event", selector)]

    def clear(self):
        for name in set(self.witnesses()) - {BYSTANDER}:
            self.quit(name)
        self.node.sh(f"rm -f {MANIFESTS}/* /etc/gpuplug/assignments.d/*")
        self.node.kubectl("delete", "pods,poddisruptionbudgets", "-l", f"name,name!={BYSTANDER}")
        if not self.agent.running:
            self.start_agent()
        wait_for("no hold to be left", lambda: not self.status()["assignments"] and not self.status()["releases"])
        self.node.wait_allocatable(GPUS)


@pytest.fixture(scope="module")
def node(clusters):
    yield clusters.node(PLAIN)
    clusters.close()  # after the API server's absence, its clients back off for longer than a new cluster takes


@pytest.fixture(scope="module")
def shared(node):
    scene = Scene(node, "--stuck-after", "6", env={"GPUPLUG_SCAN_INTERVAL": 1, "GPUPLUG_HEALTH_QUIET": 2})
    assert scene.run_pod(BYSTANDER, 3) == [0, 1, 2]
    return scene, identity_of(node.wait_running(BYSTANDER))


@pytest.fixture
def scene(node, shared):
    scene, bystander = shared
    scene.began = time.time()
    yield scene
    scene.clear()
    assert scene.wait_beat(BYSTANDER) == [0, 1, 2]
    assert identity_of(node.get("pod", BYSTANDER)) == bystander


def identity_of(found):
    meta, (status,) = found["metadata"], found["status"]["containerStatuses"]
    return meta["uid"], meta.get("deletionTimestamp"), found["status"]["phase"], status["containerID"], status["state"]


def test_idle_agent_only_reads_and_only_about_its_own_node(node, scene):
    assert scene.agent.stop() == 0
    before = len(node.audit())
    scene.start_agent()
    scene.run_pod("passing")
    wait_for("the agent to see the pod", lambda: scene.status()["gpus"][GPU]["pods"])
    scene.quit("passing")
    wait_for("the agent to see it end", lambda: scene.status()["gpus"][GPU]["pods"] == [])

    asked = Counter()
    for verb, uri in node.audit()[before:]:
        url = urlsplit(uri)
        asked[(verb, url.path.rpartition("/")[2], *parse_qs(url.query).get("fieldSelector", ()))] += 1
    # It has only the first release's rights here, so these are refused, and tried again ever more seldom.
    by_name, by_node = "metadata.name=node", "spec.nodeName=node"
    for refused in (("nodes", by_name), ("gpunodes", by_name), ("gpuholds", by_node), ("gpureports", by_node)):
        del asked[("list", *refused)]
    assert asked == {("get", "node"): 1, ("list", "pods", by_node): 1, ("watch", "pods", by_node): 1}


def test_borrow_of_a_busy_gpu(node, scene):
    assert scene.run_pod("busy") == [GPU]
    job = f'echo "job has $CUDA_VISIBLE_DEVICES"; until [ -e {WITNESS}/job.quit ]; do sleep 0.1; done; exit 7'
    borrow = node.start("borrow", "--gpu", GPU, "--", "sh", "-c", job)
    wait_for("the job to start", lambda: f"job has {scene.uuids[GPU]}\n" in borrow.log)
    assert "evicting default/busy" in borrow.log
    assert scene.run_pod("replacement") == [NEXT]
    scene.assert_handed_over(GPU, after={"busy"})

    scene.quit("job")
    assert borrow.wait() == 7
    node.wait_allocatable(GPUS)
    assert scene.run_pod("successor") == [GPU]


def test_disruption_budget_blocks_then_lifts(node, scene):
    scene.run_pod("guarded")
    node.wait_running("guarded")  # a pending pod skips budgets
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"name": "guarded"}}}
    metadata = {"name": "guard", "labels": {"name": "guard"}}
    scene.create({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": budget})

    def forecast():
        return node.gpuplug("hold", "budget", "--gpu", str(GPU), "--dry-run").stdout

    def allowed():
        return int(node.kubectl("get", "poddisruptionbudget", "guard", "-o", "jsonpath={.status.disruptionsAllowed}"))

    def require(pods):
        node.kubectl("patch", "poddisruptionbudget", "guard", "-p", f'{{"spec": {{"minAvailable": {pods}}}}}')
        wait_for("the budget to be counted", lambda: allowed() == 1 - pods)

    require(0)
    assert forecast().strip() == "would evict default/guarded"
    assert allowed() == 1 and "deletionTimestamp" not in node.get("pod", "guarded")["metadata"]
    require(1)
    assert "would wait for default/guarded: a disruption budget blocks" in forecast()

    hold = scene.hold("budget", GPU)
    scene.wait_blocked(GPU, "disruption budget")
    scene.assert_kept(GPU, "guarded")
    assert "deletionTimestamp" not in node.get("pod", "guarded")["metadata"]

    node.kubectl("delete", "poddisruptionbudget", "guard")
    assert hold.wait() == 0
    scene.assert_handed_over(GPU, after={"guarded"})


@pytest.mark.parametrize("checkpoint", ["remembers", "forgets"])
def test_force_deleted_pod_whose_process_lives_on(node, scene, checkpoint):
    name = f"ghost-{checkpoint}"
    uid = scene.create(pod(name))
    node.wait_running(name)
    with node.frozen_shim(uid):
        node.kubectl("delete", "pod", name, "--force", "--grace-period=0")
        if checkpoint == "forgets":  # another move lists pod-resources, and its end rewrites the checkpoint
            assert scene.hold("other", IDLE).wait() == 0
            node.gpuplug("release", "other")
            wait_for("the checkpoint to forget the pod", lambda: uid not in scene.recorded_pods())
        else:
            assert uid in scene.recorded_pods()
        scene.hold("haunted", GPU)
        scene.wait_blocked(GPU, f"of the ended pod {uid} still runs")
        scene.assert_kept(GPU, name)
    scene.assert_handed_over(GPU, after={name})


def test_gpu_used_only_by_an_init_container(scene):
    scene.create(pod("late", 0, initContainers=[container("init", 1)]))
    assert scene.wait_beat("init") == [GPU]
    hold = scene.hold("init", GPU, "--if-busy", "wait")
    scene.wait_blocked(GPU, "default/late holds it")
    scene.assert_kept(GPU, "init")

    scene.quit("init")  # it would run again, with the GPU, if the pod's sandbox were made anew
    assert scene.wait_beat("late") == []
    scene.assert_kept(GPU, "late")
    scene.quit("late")
    assert hold.wait() == 0
    scene.assert_handed_over(GPU, after={"init"})


def test_pod_with_gpus_on_two_numa_nodes(scene):
    assert scene.run_pod("wide", GPUS - GPU) == list(range(GPU, GPUS))  # fewer would be placed on one node
    entries = scene.checkpoint()["PodDeviceEntries"]
    recorded = [{numa: set(ids) for numa, ids in entry["DeviceIDs"].items()} for entry in entries]
    assert {"0": {scene.uuids[GPU]}, "1": set(scene.uuids[NEXT:])} in recorded
    scene.hold("first", GPU, "--if-busy", "wait")
    scene.wait_blocked(GPU, "default/wide holds it")
    scene.hold("second", NEXT)
    for gpu in (GPU, NEXT):
        scene.assert_handed_over(gpu, after={"wide"})


def test_finished_pod_still_in_the_checkpoint(node, scene):
    uid = scene.create(pod("done"))
    scene.wait_beat("done")
    scene.quit("done")
    wait_for("the pod to succeed", lambda: node.get("pod", "done")["status"]["phase"] == "Succeeded")
    assert uid in scene.recorded_pods()

    hold = scene.hold("after", GPU, "--if-busy", "refuse")
    assert hold.wait() == 0, hold.log
    scene.assert_handed_over(GPU, after={"done"})
    assert "deletionTimestamp" not in node.get("pod", "done")["metadata"]


def test_static_pod_is_waited_for_and_reported_on_the_node(node, scene):
    manifest = node.path(f"{MANIFESTS}/fixed.json")
    manifest.write_text(json.dumps(pod("fixed")))
    assert scene.wait_beat("fixed") == [GPU]
    mirror = wait_for("the mirror pod", lambda: node.get("pod", "fixed-node"))
    hold = scene.hold("static", GPU)
    why = "the static pod default/fixed-node cannot be evicted"
    scene.wait_blocked(GPU, why)
    (message,) = wait_for("the Event", lambda: [m for m in scene.node_events("KubernetesReleaseStuck") if why in m])
    assert message.startswith(f"PodsHoldDevices: {scene.uuids[GPU]}")
    assert why in node.kubectl("describe", "node", "node")
    assert not scene.reported_free(GPU)
    assert node.get("pod", "fixed-node")["metadata"]["uid"] == mirror["metadata"]["uid"]

    manifest.unlink()
    assert hold.wait() == 0
    scene.assert_handed_over(GPU, after={"fixed"})


def test_unhealthy_gpu_stays_held_when_it_recovers(node, scene):
    assert scene.run_pod("unlucky") == [GPU]
    for gpu in (GPU, IDLE):
        scene.fault("lose", gpu)
    try:
        node.wait_allocatable(GPUS - 2)
        assert scene.hold("repair", GPU).wait() == 0
    finally:
        for gpu in (GPU, IDLE):
            scene.fault("mend", gpu)
    wait_for("the plugin to see both recover", lambda: IDLE in scene.advertised())
    assert scene.run_pod("hopeful") == [NEXT]
    scene.assert_handed_over(GPU, after={"unlucky"})

    node.gpuplug("release", "repair")
    wait_for("the GPU to be advertised again", lambda: GPU in scene.advertised())


def test_take_back(node, scene):
    scene.run_pod("stays")
    hold = scene.hold("undecided", GPU, "--if-busy", "wait")
    scene.wait_blocked(GPU, "default/stays holds it")
    node.wait_allocatable(GPUS - 1)

    assert hold.stop() != 0
    assert "taken back" in hold.log
    node.wait_allocatable(GPUS)
    assert not node.path(f"{STATE}/releasing.json").exists()
    assert scene.wait_beat("stays") == [GPU]
    assert "deletionTimestamp" not in node.get("pod", "stays")["metadata"]
    node.delete_pod("stays")
    scene.assert_kept(GPU)


def test_corrupt_releases_file(node, scene):
    scene.run_pod("forgotten")
    scene.hold("first", GPU, "--if-busy", "wait")
    scene.wait_blocked(GPU, "default/forgotten holds it")
    scene.agent.kill()
    releases, marker = node.path(f"{STATE}/releasing.json"), node.path(f"{STATE}/releasing.unreadable")
    torn = releases.read_bytes()[:40]
    releases.write_bytes(torn)
    scene.start_agent()

    scene.hold("second", IDLE)
    scene.wait_blocked(IDLE, "ReleasesFileUnreadable")
    scene.assert_kept(IDLE, "forgotten")
    assert marker.exists()
    (message,) = wait_for("the Event", lambda: scene.node_events("KubernetesReleasesUnreadable"))
    assert message.startswith("ReleasesFileUnreadable: ")

    scene.quit("forgotten")
    scene.assert_handed_over(GPU, after={"forgotten"})
    scene.assert_handed_over(IDLE, after=())
    assert not marker.exists()
    assert [path.read_bytes() for path in node.path(STATE).glob("releasing.json.unreadable-*")] == [torn]


def test_agent_killed_in_mid_release(scene):
    scene.run_pod("slow", terminationGracePeriodSeconds=600)
    hold = scene.hold("patient", GPU)
    scene.wait_blocked(GPU, "evicting default/slow")
    scene.agent.kill()
    assert scene.run_pod("meanwhile") == [NEXT]
    assert GPU not in scene.advertised()
    scene.start_agent()
    scene.assert_kept(GPU, "slow")

    scene.quit("slow")
    assert hold.wait() == 0
    scene.assert_handed_over(GPU, after={"slow"})


def podman(tmp_path):
    programs = software() / "podman/bin"
    options = ["--root", tmp_path / "storage", "--runroot", "/run/podman", "--storage-driver=vfs"]
    options += ["--conmon", programs / "conmon", "--runtime", programs / "runc", "--cgroup-manager=cgroupfs"]
    return [programs / "podman", *options]


@x86_only
def test_container_without_the_variables_is_known_by_its_grant(node, scene, roots, tmp_path):
    """And one that was prepared before the release cannot start after it."""
    engine = podman(tmp_path)
    flags = ["--network=none", "--ulimit=host", "--device", "gpuplug.dev/gpu=boxed", "--rootfs", f"{roots['debian']}:O"]
    assert scene.hold("boxed", IDLE).wait() == 0
    node.run(*engine, "run", "--detach", "--name", "job", *flags, "env", "-i", "/bin/sleep", "600")
    try:
        spec = node.path("/etc/cdi/gpuplug-boxed.json").read_text()
        node.gpuplug("release", "boxed", "--no-wait")
        scene.wait_blocked(IDLE, "(sleep) of hold boxed still runs")
    finally:
        node.run(*engine, "rm", "--force", "--time=0", "job")
    node.wait_allocatable(GPUS)
    stale = node.path("/etc/cdi/stale.json")
    stale.write_text(spec)
    late = node.run(*engine, "run", "--rm", *flags, "/bin/true", check=False)
    stale.unlink()
    assert late.returncode and ".grant" in late.stderr


@x86_only
def test_rootless_podmans_pause_process_keeps_no_gpu(node, scene):
    node.sh(f"mkdir -p /run/tools /run/home && mount --bind {software()}/podman /run/tools && chown nobody /run/home")
    node.run("chmod", "1777", "/dev/shm")
    env = ["env", "HOME=/run/home", "XDG_RUNTIME_DIR=/run/home", "PATH=/run/tools/bin:/usr/bin:/bin"]
    first = [
        *env,
        "podman",
        "--storage-driver=vfs",
        "--cgroup-manager=cgroupfs",
        "--network-config-dir=/run/home/net",
        "unshare",
        "true",
    ]
    done = node.gpuplug("borrow", "--gpu", IDLE, "--user", "nobody", "--", "env", "--chdir=/", *first)
    pause = int(node.path("/run/home/libpod/tmp/pause.pid").read_text())
    try:
        assert "GPUPLUG_BIND_ID" in node.run("cat", f"/proc/{pause}/environ").stdout
        assert "not given back" not in done.stderr
        wait_for("the GPU to come back", lambda: IDLE in scene.advertised())
    finally:
        node.run("kill", "-KILL", pause)


def test_kubelet_restarted_in_mid_release(node, scene):
    scene.run_pod("survivor")
    node.wait_running("survivor")
    hold = scene.hold("restart", GPU, "--if-busy", "wait")
    scene.wait_blocked(GPU, "default/survivor holds it")
    node.kill_component("kubelet")
    restarted = time.time()
    wait_for("the plugin to register again", lambda: scene.registered_since(restarted))
    scene.assert_kept(GPU, "survivor")

    scene.quit("survivor")
    assert hold.wait() == 0
    node.wait_allocatable(GPUS - 1)
    assert scene.run_pod("newcomer") == [NEXT]
    scene.assert_handed_over(GPU, after={"survivor"})


def test_api_server_stopped_in_mid_release(node, scene):
    scene.run_pod("unseen")
    hold = scene.hold("outage", GPU, "--if-busy", "wait")
    scene.wait_blocked(GPU, "default/unseen holds it")
    with node.stopped("kube-apiserver"):
        scene.wait_blocked(GPU, "ApiServerUnreachable")
        scene.quit("unseen")
        scene.assert_kept(GPU)  # though nothing runs on it: unreachable means held
    assert hold.wait() == 0
    scene.assert_handed_over(GPU, after={"unseen"})
