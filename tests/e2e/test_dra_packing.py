"""Shares on eight GPUs: where the real scheduler puts them, and what a claim gets when it is allocated again."""

from collections import Counter

import pytest

from tests.e2e.cluster import SHARES, wait_for
from tests.e2e.dra import DRIVER, GPU_CLASS, claim, claimant, request
from tests.e2e.holds import WITNESS
from tests.e2e.lab import documents

pytestmark = pytest.mark.cluster(SHARES)

HOST = "a100"
DRIVER_FLAGS = "--feature-gates", "ConsumableShares=true,TimeSlicingSettings=true", "--consumable-shares", "memory"


def share(device_class=GPU_CLASS, **more):
    asked = request(device_class)
    asked["exactly"] |= {"capacity": {"requests": {"memory": "2Gi"}}, **more}
    return asked


def place(dra, names, asked):
    """Applies them all at once, and returns how many have each device."""
    dra.node.apply(*(one for name in names for one in (claim(name, asked), claimant(name))))
    return Counter(device for name in names for device in dra.allocated(name))


def test_twelve_small_claims_land_on_one_gpu_and_seven_stay_whole(dra):
    small, whole = [f"small-{n}" for n in range(12)], [f"whole-{n}" for n in range(7)]
    ((packed, count),) = place(dra, small, share()).items()
    assert count == 12
    assert place(dra, whole, request()) == {f"gpu-{minor}": 1 for minor in range(8) if f"gpu-{minor}" != packed}
    for name in (*small, *whole):
        dra.node.wait_running(name)
    assert dra.node.gpu_nodes(small[-1]) == [f"/dev/nvidia{packed.removeprefix('gpu-')}"]
    dra.ask("one-too-many", request())
    assert not dra.is_placed("one-too-many")


def test_a_claim_for_several_gpus_passes_over_a_shared_one_and_a_hold_waits_for_no_placeholder(dra):
    (packed,) = place(dra, ["small"], share())
    several = request()
    several["exactly"]["count"] = 6
    given = place(dra, ["several"], several)
    assert len(given) == 6 and packed not in given
    dra.node.wait_running("several")

    (minor,) = (minor for minor in range(8) if f"gpu-{minor}" not in (packed, *given))
    before = len(dra.node.audit())
    uuid = next(card.uuid for card in dra.cards() if card.minor == minor)
    dra.node.gpuplug("hold", "free", "--gpu", uuid)
    # The hold's proof reads each claim of the node's pods once, and never the cluster's.
    reads = [(verb, uri.rpartition("/")[2]) for verb, uri in dra.node.audit()[before:] if "resourceclaims" in uri]
    assert sorted(reads) == [("get", "several"), ("get", "small")]
    dra.node.gpuplug("release", "free")


def test_a_class_that_does_not_test_the_type_still_gets_a_gpu(dra):
    selectors = [{"cel": {"expression": f"device.driver == '{DRIVER}'"}}]
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass"}
    dra.node.apply(untyped := kind | {"metadata": {"name": "untyped"}, "spec": {"selectors": selectors}})
    assert dra.driver.stop() == 0
    dra.start_driver()
    wait_for("a slice for each GPU", lambda: len(dra.slices()) == len(dra.devices()) == len(dra.uuids))
    (device,) = place(dra, ["any"], share("untyped"))
    dra.node.wait_running("any")
    assert dra.node.gpu_nodes("any") == [f"/dev/nvidia{device.removeprefix('gpu-')}"]

    dra.node.delete(untyped)
    assert dra.driver.stop() == 0
    dra.start_driver()
    dra.wait_published()


def test_a_driver_that_may_not_list_the_classes_publishes_no_placeholder(dra):
    """The roles of the first release lack that right."""
    rule = {"apiGroups": ["resource.k8s.io"], "resources": ["deviceclasses"], "verbs": ["list"]}
    (role,) = (one for one in documents("dra.yaml") if rule in one.get("rules", ()))

    def restart_with(rules, answer):
        dra.node.apply(role | {"rules": rules})
        question = "--kubeconfig", dra.kubeconfig, "auth", "can-i", "list", "deviceclasses"
        wait_for("the role to apply", lambda: dra.node.kubectl(*question, check=False).strip() == answer)
        assert dra.driver.stop() == 0
        dra.start_driver()

    restart_with([one for one in role["rules"] if one != rule], "no")
    wait_for("a slice for each GPU", lambda: len(dra.slices()) == len(dra.devices()) == len(dra.uuids))
    wait_for("the warning", lambda: "shares do not pack" in dra.driver.log)
    place(dra, ["small"], share())
    dra.node.wait_running("small")

    restart_with(role["rules"], "yes")
    dra.wait_published()


def test_a_claim_that_is_allocated_again_gets_its_new_share_and_config(dra):
    def sliced(interval):
        sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
        parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing}
        spec = {
            "selectors": request(type="gpu")["exactly"]["selectors"],
            "config": [{"opaque": {"driver": DRIVER, "parameters": parameters}}],
        }
        return {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "sliced"}, "spec": spec}

    def prepared_share():
        dra.node.wait_running("again")
        ((device,),) = (record["devices"] for record in dra.prepared().values())
        assert device["share"] == dra.results("again")[0]["shareID"]
        return device["name"], device["share"], {card.time_slice for card in dra.cards()} - {0}

    node = dra.node
    node.apply(sliced("Short"))
    dra.ask("again", share("sliced"))
    device, first, time_slice = prepared_share()
    assert time_slice == {1}
    with node.stopped("kubelet"):  # It forgets the claim, and so never asks for its Unprepare.
        dra.quit("again")
        node.kubectl("delete", "pod", "again", "--force", "--grace-period=0")
        node.path("/var/lib/kubelet/dra_manager_state").unlink()
        wait_for("the claim to be freed", lambda: not node.get("resourceclaim", "again")["status"].get("allocation"))
        node.apply(sliced("Long"))
        registrations = dra.driver.log.count("is registered")
    wait_for("the kubelet", lambda: dra.driver.log.count("is registered") > registrations and dra.devices())
    node.sh(f"rm {WITNESS}/again.quit")
    node.apply(claimant("again"))
    same_device, second, time_slice = prepared_share()
    assert (same_device, time_slice) == (device, {3}) and second != first
    node.delete(sliced("Long"))
