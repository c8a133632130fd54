"""Fabric GPUs on the real scheduler. Each test has GPUs of its own, so the fabric's log of them is its whole story."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.cluster import BUSYBOX, GATED, SLEEP, wait_for
from tests.e2e.dra import claimant
from tests.e2e.fabric import NAMESPACE, FabricHost
from tests.e2e.lab import documents
from tests.e2e.second_node import FIRST, SECOND

pytestmark = pytest.mark.cluster(GATED)

GPUS = 8


def visit(node):
    return [f"attach {node} done", f"detach {node} done"]


@pytest.fixture(scope="module")
def host(clusters, tmp_path_factory):
    node, host = clusters.node(GATED), None
    try:
        host = FabricHost(node, tmp_path_factory.mktemp("fabric"), GPUS)
        yield host
        host.uninstall()
    except BaseException:
        print((host or node).report())
        if host:
            host.second.down()
        clusters.close()
        raise


@pytest.fixture
def dra(host):
    """Under this name, a failure comes with the host's report."""
    return host


def pod_is_scheduled_once_and_no_rival_gets_its_gpu(host, gpu="gpu-0"):
    host.fabric.inject("hang", gpu)
    host.want("first", FIRST, gpu)
    host.wait_told("first", waiting := "waiting for the fabric to attach it to node")
    allocation = host.claim_of("first")["status"]["allocation"]
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    host.node.apply(kind | {"metadata": {"name": "urgent"}, "value": 1000})
    rivals = {"rival-1": (FIRST, "urgent"), "rival-2": (SECOND, "urgent"), "rival-3": (FIRST, "")}
    for name, (node, priority) in rivals.items():
        host.want(name, node, gpu, priorityClassName=priority)
    assert not any(map(host.is_placed, rivals))

    explained, place = host.explain("first"), host.place(gpu)
    assert waiting in str(explained)
    assert [place[key] for key in ("state", "node", "claim", "waitingFor")] == [
        "attaching",
        FIRST,
        "default/first",
        waiting,
    ]

    host.fabric.inject("mend", gpu)
    host.wait_using("first", gpu, FIRST)
    assert host.claim_of("first")["status"]["allocation"] == allocation
    assert "BindingConditionsPending" in host.reasons("first")
    assert "FailedScheduling" not in host.reasons("first")
    assert [host.claim_of(name)["status"] for name in rivals] == [{}, {}, {}]
    assert host.explain("first")["firstBroken"] is None
    host.node.kubectl("delete", "pod", *rivals)
    host.quit("first")
    assert host.moves_once_free(gpu) == visit(FIRST)
    events = host.node.items("event", f"involvedObject.name={FIRST},source=gpuplug")
    assert {"FabricGpuAttached"} <= {e["reason"] for e in events if host.fabric.uuids[gpu] in e["message"]}


def failed_attach_ends_on_another_device(host):
    bad, good = sorted(("gpu-1", "gpu-2"), key=host.device)  # the scheduler takes the first that fits
    host.fabric.inject("fail-attach", bad)
    host.want("unlucky", FIRST, bad, good)
    host.wait_using("unlucky", good, FIRST)
    host.quit("unlucky")
    assert host.moves_once_free(good) == visit(FIRST)
    host.wait_phase(bad, "resting")
    assert [(move.action, move.outcome) for move in host.log(bad)] == [("attach", "failed")]
    place = host.place(bad)
    assert not place["offered"] and "the fabric refuses to attach it" in place["failure"]
    assert place["retryAt"] - place["since"] == pytest.approx(600)

    host.fabric.inject("mend", bad)
    assert "is offered again" in host.uncordon(bad)
    assert bad in host.offered() and host.place(bad)["state"] == "free"


def pod_deleted_while_it_waits_leaves_nothing_attached(host, gpu="gpu-3"):
    host.fabric.inject("hang", gpu)
    host.want("impatient", SECOND, gpu)
    host.wait_told("impatient", "waiting for the fabric")
    host.node.delete_pod("impatient")
    wait_for("the claim to be freed", lambda: not host.node.get("resourceclaim", "impatient")["status"])
    host.fabric.inject("mend", gpu)
    assert host.moves_once_free(gpu) == visit(SECOND)


def gpu_of_a_force_deleted_pod_stays_while_its_process_lives(host, gpu="gpu-4"):
    host.want("undead", FIRST, gpu)
    host.wait_using("undead", gpu, FIRST)
    with host.unkillable("undead"):
        host.node.kubectl("delete", "pod", "undead", "--force", "--grace-period=0")
        host.want("heir", SECOND, gpu)
        host.wait_told("heir", "waiting for node to release it: ")
        host.wait_beat("undead", 50)  # far longer than a release takes
        assert (host.phase(gpu), list(host.minors(gpu)), host.is_bound("heir")) == ("releasing", [FIRST], False)
    host.wait_using("heir", gpu, SECOND)
    host.quit("heir")
    assert host.moves_once_free(gpu) == visit(FIRST) + visit(SECOND)
    assert host.beats("undead")[-1].time < host.log(gpu)[1].started


def gpu_moves_to_the_node_that_needs_it(host, gpu="gpu-5"):
    host.want("here", SECOND, gpu)
    host.wait_using("here", gpu, SECOND)
    host.want("there", FIRST, gpu)
    assert not host.is_placed("there")
    host.quit("here")
    host.wait_using("there", gpu, FIRST)
    host.quit("there")
    assert host.moves_once_free(gpu) == visit(SECOND) + visit(FIRST)


def claim_that_comes_during_a_detach_gets_the_gpu_back(host, gpu="gpu-6"):
    host.want("early", SECOND, gpu)
    host.wait_using("early", gpu, SECOND)
    host.fabric.inject("hang", gpu)
    host.quit("early")
    host.wait_phase(gpu, "detaching")
    host.want("late", SECOND, gpu)
    host.wait_told("late", "waiting for the fabric to detach it")
    host.fabric.inject("mend", gpu)
    host.wait_using("late", gpu, SECOND)
    assert "FailedScheduling" not in host.reasons("late")
    host.quit("late")
    assert host.moves_once_free(gpu) == 2 * visit(SECOND)


@pytest.fixture(scope="class")
def outcomes(request, host):
    """They mostly wait for the scheduler, so all that are selected run at once."""
    chosen = [item.callspec.params["story"] for item in request.session.items if item.cls is request.cls]
    controller = host.start_controller()
    wait_for("the pool", lambda: len(host.offered()) == GPUS)
    with ThreadPoolExecutor(len(chosen)) as threads:
        running = {story: threads.submit(story, host) for story in chosen}
    yield running
    assert controller.stop() == 0


class TestAtOnce:
    @pytest.mark.parametrize(
        "story",
        [
            pod_is_scheduled_once_and_no_rival_gets_its_gpu,
            failed_attach_ends_on_another_device,
            pod_deleted_while_it_waits_leaves_nothing_attached,
            gpu_of_a_force_deleted_pod_stays_while_its_process_lives,
            gpu_moves_to_the_node_that_needs_it,
            claim_that_comes_during_a_detach_gets_the_gpu_back,
        ],
    )
    def test(self, dra, outcomes, story):
        outcomes[story].result()
        own, counts = dra.offered_by_nodes()
        assert own == set(dra.uuids) and counts <= {"0"}


def test_late_ready_of_a_deposed_leader_binds_nothing(dra, gpu="gpu-7"):
    """It is written to the same claim and device, which are by then allocated for the other node."""
    old = dra.start_controller("--fabric-lease", 6, mishap="stall")
    dra.want("renewed", FIRST, gpu)
    wait_for("the leader to stall", lambda: "stalling" in old.log)
    new = dra.start_controller()
    dra.fabric.inject("hang", gpu)
    dra.node.delete_pod("renewed")
    wait_for("the claim to be freed", lambda: not dra.node.get("resourceclaim", "renewed")["status"])
    successor = claimant("successor", nodeSelector={"kubernetes.io/hostname": SECOND})
    successor["spec"]["resourceClaims"][0]["resourceClaimName"] = "renewed"
    dra.node.apply(successor)
    dra.wait_told("successor", "waiting for the fabric to detach it")
    old.resume()
    assert old.wait() == 1 and "no longer the leader" in old.log
    assert "the late write got 409" in old.log
    assert (dra.condition("successor")["status"], dra.is_bound("successor")) == ("False", False)

    dra.fabric.inject("mend", gpu)
    dra.wait_using("successor", gpu, SECOND)
    dra.quit("successor")
    assert dra.moves_once_free(gpu) == visit(FIRST) + visit(SECOND)
    assert new.stop() == 0


def test_controller_killed_after_every_write_neither_leaks_nor_doubles_an_attach(dra):
    """With the example's claim, which takes any fabric GPU."""
    lives = []

    def outlive(what, check):
        def done():
            if not (lives and lives[-1].running):
                dra.node.kubectl("-n", NAMESPACE, "delete", "leases", "--all")  # to spare each successor the wait
                lives.append(dra.start_controller(mishap="die"))
            return check()

        wait_for(what, done)

    template, pod = documents("examples/fabric/claim.yaml")
    pod["spec"]["containers"][0] |= {"image": BUSYBOX, "command": SLEEP}
    pod["spec"]["nodeSelector"] = {"kubernetes.io/hostname": FIRST}
    name, before = pod["metadata"]["name"], len(dra.fabric.log())
    outlive("the pool", dra.offered)
    dra.node.apply(template, pod)
    outlive("the pod to run", lambda: dra.node.get("pod", name)["status"]["phase"] == "Running")
    (gpu,) = (gpu for gpu in dra.fabric.uuids if [dra.device(gpu)] == dra.allocated(name))
    assert dra.node.gpu_nodes(name) == [f"/dev/nvidia{dra.minors(gpu)[FIRST]}"]
    assert "FailedScheduling" not in dra.reasons(name)
    dra.node.delete_pod(name)
    outlive("the detach", lambda: dra.is_free(gpu))
    lives[-1].kill()

    assert dra.moves_once_free(gpu)[-2:] == visit(FIRST)
    assert len(dra.fabric.log()) == before + 2
    deaths = "".join(re.findall("dying after .*", "".join(life.log for life in lives)))
    steps = [f'"phase":"{phase}"' for phase in ("announcing", "attaching", "arriving", "attached", "releasing")]
    steps += ['"phase":"detaching"', *(f'"state":"{state}"' for state in ("expect", "attached", "release"))]
    steps += ["AddResourceBlock", "'status': 'True'", "RemoveResourceBlock", "DELETE"]
    assert [step for step in steps if step not in deaths] == []
