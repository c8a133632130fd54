"""`gpuplug explain` on pods that a real scheduler, kubelet and runtime have left stuck at each boundary."""

import json

from tests.e2e.cluster import wait_for
from tests.e2e.dra import claim, claimant, request
from tests.e2e.holds import GPUS, container
from tests.e2e.mistakes_scenes import first_broken

HOST, DRIVER_FLAGS = "a100", ()


def assert_broken(dra, name, boundary, evidence):
    told = dra.explain(name)
    assert told["firstBroken"] == boundary, told
    (broken,) = (one for one in told["boundaries"] if one["name"] == boundary)
    assert evidence in json.dumps(broken["evidence"]), broken
    assert broken["next"]


def test_each_boundary(dra):
    node = dra.node
    gpus = [request(uuid=uuid) for uuid in dra.uuids]
    forgetful = claimant("no-reference")
    forgetful["spec"]["containers"][0]["resources"] = {}
    dra.ask("sound", gpus[0])
    dra.ask("stuck", gpus[1])
    dra.ask("no-spec", gpus[2], initContainers=[container("init", 0)])
    dra.ask("bad-config", gpus[3], config={"kind": "GpuConfig", "turbo": True})
    node.apply(claim("no-reference", gpus[4]), forgetful)
    dra.ask("no-class", request("absent.example.com"))
    dra.ask("no-match", request(productName="Voodoo2"))
    dra.results("sound")
    dra.ask("taken", gpus[0])
    dra.wait_event("bad-config", "FailedPrepareDynamicResources")
    for name in ("sound", "stuck", "no-reference"):
        node.wait_running(name)
    assert (dra.is_placed("no-match"), dra.is_placed("taken")) == (False, False)
    assert (dra.wait_beat("no-reference"), dra.wait_beat("init")) == ([], [])

    assert_broken(dra, "no-class", "class", "absent.example.com")
    assert_broken(dra, "no-match", "class", "Voodoo2")
    assert_broken(dra, "taken", "allocation", "sound")
    assert_broken(dra, "bad-config", "prepare", "turbo")
    assert_broken(dra, "no-reference", "reference", "gpu")
    told = dra.explain("sound")
    assert told["firstBroken"] is None, told
    (device,), uid = told["devices"], dra.claim_of("sound")["metadata"]["uid"]
    labelled = "gpu-0", uid, f"k8s.gpu.nvidia.com/claim={uid}-gpu-0", dra.cards()[0].pci, dra.uuids[0]
    assert [value for value in labelled if value not in device.values()] == []

    dra.driver.kill()  # or it would unprepare, and mend its specs and slices
    dra.quit("stuck")
    uid = dra.claim_of("no-spec")["metadata"]["uid"]
    dra.spec_path(uid).unlink()
    dra.quit("init")
    node.kubectl("delete", "pod", "stuck", "--wait=false")

    def has_failed():
        return "CreateContainerError" in json.dumps(node.get("pod", "no-spec"))

    wait_for("the runtime to fail", lambda: has_failed() or dra.retry_now("no-spec"), pause=0.5)
    assert_broken(dra, "no-spec", "injection", uid)

    node.kubectl("delete", "resourceslices", "--all")  # as the kubelet does, half a minute after the driver has gone
    assert_broken(dra, "taken", "publication", "gpu.nvidia.com")
    wait_for("explain to stop waiting for the pod to end", lambda: dra.explain("stuck")["firstBroken"], pause=0.5)
    assert_broken(dra, "stuck", "unprepare", "stuck")


def test_a_hold_that_has_the_last_gpu_is_named(dra):
    node = dra.node
    node.gpuplug("hold", "burn-in", *(f"--gpu={index}" for index in range(GPUS)))
    wait_for("the GPUs to be withdrawn", lambda: not dra.devices())
    dra.ask("tenant")
    assert not dra.is_placed("tenant")
    wait_for("the GPUNode to show the hold", lambda: "is held by" in str(dra.explain("tenant")), pause=0.5)
    found = first_broken(dra.explain("tenant"))
    assert (found["name"], found["outlook"]) == ("publication", "wait")
    assert found["next"] == "wait for the hold burn-in to end, or have it released"
    node.gpuplug("release", "burn-in")
    assert dra.results("tenant")


def test_a_running_pod_is_told_of_an_unused_config_and_of_its_gpus_fault(dra):
    dra.ask("tenant", request(uuid=dra.uuids[0]), config={"kind": "MigDeviceConfig"})
    dra.node.wait_running("tenant")
    told = dra.explain("tenant")
    assert told["firstBroken"] is None, told
    assert ["from MigDeviceConfig to GpuConfig" in warning for warning in told["warnings"]] == [True]
    dra.fault("lose", 0)
    wait_for("the fault to be named", lambda: dra.explain("tenant")["firstBroken"], pause=0.5)
    assert_broken(dra, "tenant", "publication", "the pod's GPU 0 is unhealthy")
    dra.fault("mend", 0)
