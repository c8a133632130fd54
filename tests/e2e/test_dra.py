"""DRA on a cluster and a driver with no feature gate. On this host, `gpu-N` is /dev/nvidiaN and index N."""

import json
import time

import pytest

from tests.e2e.cluster import HERE, RESOURCE, wait_for
from tests.e2e.dra import attribute, claimant, request
from tests.e2e.images import ABSENT, ALLOWED, ONE_LIBRARY, probe

HOST, DRIVER_FLAGS = HERE / "hosts/mixed.yaml", ()
WHOLE = [f"/dev/nvidia{minor}" for minor in range(5)]
H100, LARGE_A100, T4, WITH_BOTH_SIZES = 1, 2, 3, 7
MONITORING = "gpu-monitoring"


class TestExamples:
    """They run side by side, and fill every whole GPU."""

    @pytest.fixture(scope="class")
    @classmethod
    def dra(cls, module_dra):
        dra = module_dra
        for example, name in (("selectors", "large-a100"), ("first-available", "first-available"), ("mig", "mig-pair")):
            dra.apply_example(example)
            dra.results(name)  # before the claims that would take any GPU
        for template in ("large-a100", "mig-pair"):
            dra.node.apply(claimant(f"second-{template}", template=template))
        cls.second_was_placed = {
            template: dra.is_placed(f"second-{template}") for template in ("large-a100", "mig-pair")
        }
        for example in ("claim-per-pod", "shared-claim"):
            dra.apply_example(example)
        yield dra
        dra.clear()

    def test_each_pod_of_a_template_can_use_its_own_gpu_alone(self, dra):
        seen = set()
        for name in ("own-gpu-1", "own-gpu-2"):
            dra.node.wait_running(name)
            (device,) = dra.allocated(name)
            seen.add(own := device.replace("gpu-", "/dev/nvidia"))
            found = probe(dra.node, name, "/dev/nvidiactl", *WHOLE)
            assert found["devices"] == dict.fromkeys(WHOLE, ABSENT) | dict.fromkeys([own, "/dev/nvidiactl"], ALLOWED)
            assert found["cuda"] == ONE_LIBRARY
        assert len(seen) == 2

    def test_selectors_pick_by_product_and_memory(self, dra):
        """A second such pod waited, though a smaller A100 and an H100 as large were free."""
        dra.node.wait_running("large-a100")
        assert dra.node.gpu_nodes("large-a100") == [WHOLE[LARGE_A100]]
        assert not self.second_was_placed["large-a100"]

    def test_first_available_falls_back(self, dra):
        dra.node.wait_running("first-available")
        assert [result["request"] for result in dra.results("first-available")] == ["gpu/enough"]
        assert dra.node.gpu_nodes("first-available") == [WHOLE[T4]]

    def test_static_mig_instances_match_in_their_parent(self, dra):
        """A second such pod waits, though both sizes are free on two other GPUs."""
        dra.node.wait_running("mig-pair")
        devices = dra.devices()
        parents = [attribute(devices[name], "parentUUID") for name in dra.allocated("mig-pair")]
        assert parents == [dra.uuids[WITH_BOTH_SIZES]] * 2
        assert not self.second_was_placed["mig-pair"]
        for container, gi in (("small", 9), ("large", 2)):
            assert dra.node.gpu_nodes("mig-pair", "-c", container) == [f"/dev/nvidia{WITH_BOTH_SIZES}"]
            assert dra.capabilities("mig-pair", container) == dra.capabilities_of(WITH_BOTH_SIZES, gi)

    def test_admin_access_sees_gpus_that_others_have(self, dra):
        for name in ("own-gpu-1", "own-gpu-2", "shared-1", "large-a100", "first-available"):
            dra.node.wait_running(name)
        dra.apply_example("admin-access")
        dra.node.wait_running("monitor", MONITORING)
        assert sorted(dra.node.gpu_nodes("monitor", "--namespace", MONITORING)) == WHOLE

    def test_shared_claim_is_prepared_until_its_last_pod_has_gone(self, dra):
        for name in ("shared-1", "shared-2"):
            dra.node.wait_running(name)
        (own,) = dra.node.gpu_nodes("shared-1")
        assert dra.node.gpu_nodes("shared-2") == [own]
        spec = dra.spec_path(dra.claim_of("shared-1")["metadata"]["uid"])
        dra.node.delete_pod("shared-1")
        assert spec.exists()
        dra.node.delete_pod("shared-2")
        assert not spec.exists()


def test_hold_takes_a_gpu_from_a_claim_and_gives_it_back(dra):
    began, wanted = time.time(), request(uuid=dra.uuids[H100])
    dra.ask("tenant", wanted)
    dra.ask("bystander", request(uuid=dra.uuids[T4]))
    assert dra.wait_beat("tenant") == [H100]
    dra.node.gpuplug("hold", "train", "--gpu", H100, "--if-busy", "wait", "--no-wait")
    dra.wait_blocked(H100, "default/tenant")
    dra.wait_published(without=[f"gpu-{H100}"])
    dra.ask("rival", wanted)
    assert not dra.is_placed("rival")
    dra.wait_beat("tenant", 20)  # twice as long as the agent takes to confirm that a GPU is free
    assert not dra.events("AllocationBound", began, H100)

    dra.node.gpuplug("hold", "train", "--gpu", H100, "--if-busy", "evict")
    assert not dra.spec_path(dra.node.get("resourceclaim", "tenant")["metadata"]["uid"]).exists()
    (bound,) = dra.events("AllocationBound", began, H100)
    assert dra.wait_beat("bystander", 5) == [T4]
    assert dra.users(H100, bound["time"]) == set()

    dra.node.gpuplug("release", "train")
    assert dra.wait_beat("rival") == [H100]


def test_gpu_moves_from_dra_to_the_plugin_and_back_when_its_pod_has_gone(dra):
    def assign(binding):
        assignment = {"id": "moved", "binding": binding, "devices": [dra.uuids[T4]], "ifBusy": "wait"}
        text = json.dumps({"version": "v1", "assignments": [assignment]})
        dra.node.sh("mkdir -p /etc/gpuplug; cd /etc/gpuplug; cat >.new; mv .new assignments.yaml", stdin=text)

    assert dra.node.allocatable() == 0
    assign("kubernetes")
    assert dra.run_pod("counted") == [T4]
    assert f"gpu-{T4}" not in dra.devices()
    dra.node.wait_running("counted")
    assert dra.explain("counted")["firstBroken"] is None

    assign("dra")
    dra.wait_blocked(T4, "PodsHoldDevices: default/counted holds it")
    dra.node.wait_allocatable(0)
    dra.ask("claiming", request(uuid=dra.uuids[T4]))
    dra.wait_beat("counted", 20)
    assert not dra.is_placed("claiming")

    dra.quit("counted")
    assert dra.wait_beat("claiming") == [T4]
    assert dra.users(T4, dra.beats("claiming")[0].time) == {"claiming"}


def test_without_the_clusters_gate_a_pod_that_asks_by_the_name_waits_and_the_doctor_says_why(dra):
    if "DRAExtendedResource" not in dra.node.gates:
        pytest.skip("this version has the gate always on")
    dra.node.create_pod("late", resources={"limits": {RESOURCE: 1}})
    dra.node.wait_unschedulable("late")
    assert dra.explain("late")["firstBroken"] == "publication"
    assert "without the gate DRAExtendedResource" in dra.doctor()["gpu-name-dropped"]["evidence"]


def test_slices_come_back_after_the_kubelet_has_wiped_them(dra):
    def uids():
        return {found["metadata"]["uid"] for found in dra.slices()}

    dra.ask("old", request(uuid=dra.uuids[H100]))
    before, wiped = dra.node.wait_running("old")["status"]["containerStatuses"][0]["containerID"], uids()
    dra.node.kill_component("kubelet")
    wait_for("the kubelet to wipe the slices", lambda: not uids() & wiped)
    dra.wait_published()

    dra.ask("new", request(uuid=dra.uuids[T4]))
    assert (dra.wait_beat("new"), dra.wait_beat("old")) == ([T4], [H100])
    assert dra.node.get("pod", "old")["status"]["containerStatuses"][0]["containerID"] == before


def test_without_the_clusters_gates_nothing_overlaps_and_an_unhealthy_gpu_is_left_out(dra):
    """Such a cluster accepts counters and taints, and drops them."""
    assert dra.driver.stop() == 0
    dra.fault("fail-remap", T4)
    dra.start_driver("--feature-gates", "DynamicMIG=true,PassthroughSupport=true,NVMLDeviceHealthCheck=true")
    dra.wait_published(without=[f"gpu-{T4}"])
    dra.ask("waits", request(uuid=dra.uuids[T4]))
    assert not dra.is_placed("waits")

    dra.fault("mend", T4)
    assert dra.wait_beat("waits") == [T4]
