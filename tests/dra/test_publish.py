"""Slices stay true."""

from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state.ledger_client import live_offers
from tests.support.dra import ALL_GATES, DRIVER


def writes(rig):
    return [request for request in rig.api.requests if request[0] != "GET"]


def test_slices_follow_the_ledger_health_and_the_kubelet_without_gates(make_rig):
    rig = make_rig("pcie").start_driver()
    wait_for(lambda: "offering 0 devices" in rig.log("dra"), "a reconcile without a ledger")
    assert all("dryRun=All" in target for _, target in writes(rig))
    rig.own("dra", 0, 1)
    first, second = (f"gpu-{rig.card(position).minor}" for position in (0, 1))
    rig.publishes(first, second)
    (only,) = rig.slices()
    assert (only["spec"]["nodeName"], only["metadata"]["ownerReferences"][0]["uid"]) == ("node", "node")
    rig.fault("lose", "0")
    rig.publishes(second)
    rig.fault("mend", "0")
    rig.publishes(first, second)
    rig.edit("resourceslices", lambda objects: objects.delete("", only["metadata"]["name"]))
    rig.publishes(first, second)
    rig.own("dra", 1, leaving=2)
    rig.publishes(first)
    before = len(writes(rig))
    rig.prepare(rig.claim(first))
    rig.own("hold", 2)
    wait_for(lambda: b'"sequence": 3' in next(rig.paths.offers.glob("*.json")).read_bytes(), "another reconcile")
    assert len(writes(rig)) == before


def test_slices_are_neither_written_nor_removed_before_the_kubelet_has_registered_the_driver(make_rig):
    """Those that it finds are its predecessor's. Its offer tells the agent to give it no GPU meanwhile."""

    def is_not_ready(why):
        return [offer.sequence and offer.not_ready and why in offer.not_ready for offer in live_offers(rig.paths)] == [
            True
        ]

    rig = make_rig("pcie")
    rig.own()
    spec = {"driver": DRIVER, "nodeName": "node", "pool": {"name": "node"}, "devices": [{"name": "earlier"}]}
    rig.edit("resourceslices", lambda objects: objects.put({"metadata": {"name": "old"}, "spec": spec}, create=True))
    rig.start_driver(register=False)
    wait_for(lambda: is_not_ready("the kubelet has not found"), "a reconcile")
    assert not writes(rig)

    rig.api.objects["resourceslices"].admit = lambda _body: "a policy denies it"
    rig.register()
    wait_for(lambda: is_not_ready("a policy denies it"), "the refusal")
    assert list(rig.devices()) == ["earlier"]

    rig.api.objects["resourceslices"].admit = lambda _body: None
    rig.own()
    wait_for(lambda: [offer.not_ready for offer in live_offers(rig.paths)] == [None], "the driver to be ready")
    assert len(rig.devices()) == len(rig.gpus)


def test_a_fault_taints_all_that_overlaps(hopper):
    hopper.fault("lose", "1")
    wait_for(lambda: "taints" in hopper.devices()["gpu-1"], "the taint")
    tainted = {name: device["taints"] for name, device in hopper.devices().items() if "taints" in device}
    assert set(tainted) == {name for name in hopper.devices() if name.startswith(("gpu-1", "gpu-vfio-1"))}
    assert tainted["gpu-1"] == [{"key": "gpu.nvidia.com/gpu-lost", "effect": "NoSchedule"}]
    hopper.fault("mend", "1")
    wait_for(lambda: "taints" not in hopper.devices()["gpu-1"], "the taint to go")


def test_nothing_overlaps_where_the_cluster_drops_counters(make_rig):
    """Also when its gate is turned off under a running driver, and whichever layout of counters it wants."""
    rig = make_rig("h100")

    def apart(body):
        return (
            "devices and sharedCounters exclude each other"
            if {"devices", "sharedCounters"} <= set(body["spec"])
            else None
        )

    def dropped(body):
        body["spec"].pop("sharedCounters", None)
        for device in body["spec"].get("devices", ()):
            device.pop("consumesCounters", None)

    rig.api.objects["resourceslices"].admit = apart
    rig.own("dra", 0)
    rig.start_driver(ALL_GATES)
    wait_for(lambda: len(rig.slices()) == 2, "counters and devices")
    assert {(s["spec"]["pool"]["generation"], s["spec"]["pool"]["resourceSliceCount"]) for s in rig.slices()} == {
        (1, 2)
    }
    before = len(rig.api.objects["resourceslices"].changes)
    rig.api.objects["resourceslices"].admit = dropped
    rig.own("dra", 1)
    rig.publishes("gpu-0", "gpu-1")
    later = [change for change in rig.api.objects["resourceslices"].changes[before:] if change["type"] != "DELETED"]
    assert [len(change["object"]["spec"]["devices"]) for change in later] == [2]
    wait_for(lambda: "needs the cluster's feature gate DRAPartitionableDevices" in rig.log("dra"), "the reason")


def test_the_layout_of_shares_follows_the_clusters_version_and_classes(make_rig):
    def publish_again():
        """As when a new kubelet has removed the slices."""
        rig.edit("resourceslices", lambda slices: [slices.delete(*key) for key in list(slices.items)])

    rig = make_rig("pcie")
    rig.own()
    rig.api.version = "v1.34.9-eks-1"
    rig.start_driver("ConsumableShares", CONSUMABLE_SHARES="memory")
    wait_for(lambda: len(rig.devices()) == 32 + len(rig.gpus), "placeholders")

    rig.edit("deviceclasses", lambda classes: classes.put({"metadata": {"name": "any"}, "spec": {}}, create=True))
    publish_again()
    wait_for(lambda: len(rig.devices()) == len(rig.slices()) == len(rig.gpus), "a slice for each GPU")
    wait_for(lambda: "shares do not pack" in rig.log("dra"), "the warning")

    rig.api.version = "v1.35.0"
    publish_again()
    wait_for(lambda: (len(rig.slices()), len(rig.devices())) == (1, len(rig.gpus)), "the GPUs alone, in one slice")


def test_a_jetson_is_published_and_prepared(make_rig):
    rig = make_rig("orin")
    rig.gpus = ["tegra"]
    rig.own()
    rig.start_driver().publishes("tegra")
    rig.prepare(claim := rig.claim("tegra"))
    assert any(
        "libcuda" in mount["hostPath"] for edits in rig.edits(claim).values() for mount in edits.get("mounts", ())
    )


def test_a_gpu_outside_its_nvlink_fabric_is_offered_for_vfio_only(make_rig):
    rig = make_rig("h100")
    rig.own()
    rig.fault("stall-fabric", "0")
    rig.start_driver("PassthroughSupport")
    wait_for(lambda: "gpu-1" in rig.devices() and "gpu-vfio-0" in rig.devices(), "the devices")
    assert "gpu-0" not in rig.devices()
