"""Dynamic MIG, VFIO, taints and sharing, with the gates of the cluster and of the driver on."""

import json

import pytest

from tests.e2e.cluster import GATED, wait_for
from tests.e2e.dra import GPU_CLASS, MIG_CLASS, VFIO_CLASS, attribute, claim, claimant, on_bus, request

pytestmark = pytest.mark.cluster(GATED)

HOST = "h100"
GATES = "DynamicMIG", "PassthroughSupport", "NVMLDeviceHealthCheck", "TimeSlicingSettings", "MPSSupport"
GATES += ("DeviceMetadata",)
DRIVER_FLAGS = "--feature-gates", ",".join(f"{gate}=true" for gate in GATES)
EXCLUSIVE_PROCESS = 3
PUBLISHED_BY_THE_AGENT = "/apis/gpuplug.dev/", "/api/v1/nodes/node/status"


def gpu_of(dra, name):
    """The position in the host file of the one GPU on which a pod's devices are."""
    devices = dra.devices()
    (address,) = {attribute(devices[one], "resource.kubernetes.io/pciBusID") for one in dra.allocated(name)}
    return [card.pci for card in dra.cards()].index(address)


def sizes(dra, gpu):
    return sorted(instance.slices for instance in dra.cards()[gpu].mig or ())


def vfio_nodes(dra, name):
    return set(dra.node.exec(name, "find", "/dev", "-type", "c", "-path", "/dev/vfio/*").split())


def iommu_node(dra, gpu):
    return f"/dev/vfio/{dra.sysfs_link(gpu, 'iommu_group')}"


def metadata_in(dra, name, folder):
    """The request that a pod finds in a folder, read as KubeVirt does: the one file's first object that it knows."""
    pattern = f"/var/run/kubernetes.io/dra-device-attributes/{folder}/*-metadata.json"
    objects = map(json.loads, dra.node.exec(name, "sh", "-c", f"cat {pattern}").splitlines())
    (known,) = (one for one in objects if one["apiVersion"] == "metadata.resource.k8s.io/v1alpha1")
    (found,) = known["requests"]
    return found["name"], {device["name"]: device["attributes"] for device in found["devices"]}


def test_fault_taints_every_device_of_the_gpu_and_then_nothing_is_written(dra):
    def tainted():
        found = {name: device.get("taints", ()) for name, device in dra.devices().items()}
        return {name: [(t["key"], t["value"], t["effect"]) for t in taints] for name, taints in found.items() if taints}

    address = dra.cards()[0].pci
    own = [name for name, d in dra.devices().items() if attribute(d, "resource.kubernetes.io/pciBusID") == address]
    dra.fault("xid", 0, 119)
    assert wait_for("the taints", tainted) == {name: [("gpu.nvidia.com/xid", "119", "NoSchedule")] for name in own}
    wait_for("the Event", lambda: dra.node.items("event", "reason=GpuUnhealthy"))
    dra.ask("waits", request(uuid=dra.uuids[0]))
    assert not dra.is_placed("waits")

    # The API server has dated the taints and respelled quantities. Neither is a change, and nor is a claim.
    before = len(dra.node.audit())
    dra.ask("healthy", request(uuid=dra.uuids[1]))
    dra.wait_beat("healthy", 30)  # three scans
    # The agent has the same account, and does publish the fault and the new pod.
    asked = [(verb, uri) for verb, uri in dra.node.audit()[before:] if not uri.startswith(PUBLISHED_BY_THE_AGENT)]
    assert [(verb, uri.rpartition("/")[2]) for verb, uri in asked] == [("get", "healthy")]

    dra.node.gpuplug("reset", 0, "--simulate", HOST)
    assert dra.wait_beat("waits") == [dra.cards()[0].minor]


def test_mig_instances_are_made_never_overlap_and_are_destroyed(dra):
    dra.apply_example("mig")
    dra.node.wait_running("mig-pair")
    gpu = gpu_of(dra, "mig-pair")
    uuid = dra.uuids[gpu]
    assert sizes(dra, gpu) == [1, 3]
    for instance in dra.cards()[gpu].mig:
        container = "small" if instance.slices == 1 else "large"
        assert dra.capabilities("mig-pair", container) == dra.capabilities_of(gpu, instance.gi)

    dra.ask("overlaps", request(MIG_CLASS, parentUUID=uuid, profile="7g.80gb"))
    dra.ask("whole", request(uuid=uuid))
    dra.ask("fits", request(MIG_CLASS, parentUUID=uuid, profile="1g.10gb"))
    assert [dra.is_placed(name) for name in ("overlaps", "whole", "fits")] == [False, False, True]
    dra.wait_beat("fits")
    assert sizes(dra, gpu) == [1, 1, 3]

    dra.node.kubectl("delete", "pod", "overlaps", "mig-pair")
    assert [dra.capabilities_of(gpu, instance.gi) for instance in dra.cards()[gpu].mig] == [dra.capabilities("fits")]
    dra.quit("fits")
    assert dra.wait_beat("whole") == [dra.cards()[gpu].minor]
    assert dra.cards()[gpu].mig is None


def test_of_two_racing_claims_for_a_gpu_and_its_vfio_sibling_one_wins(dra):
    """On every GPU at once, with each kind coming first on half of them. Then the losers get their turn."""
    classes, gpus = {"gpu": GPU_CLASS, "vfio": VFIO_CLASS}, range(len(dra.uuids))
    rivals = [(kind, gpu) for gpu in gpus for kind in sorted(classes, reverse=gpu % 2)]
    dra.node.apply(
        *(claim(f"{kind}-{gpu}", request(classes[kind], where=on_bus(dra.cards()[gpu].pci))) for kind, gpu in rivals),
        *(claimant(f"{kind}-{gpu}") for kind, gpu in rivals),
    )
    winners = [(kind, gpu) for kind, gpu in rivals if dra.is_placed(f"{kind}-{gpu}")]
    assert [gpu for _, gpu in winners] == list(gpus)

    for turn in (winners, [rival for rival in rivals if rival not in winners]):
        for kind, gpu in turn:
            name = f"{kind}-{gpu}"
            seen = dra.wait_beat(name), vfio_nodes(dra, name), dra.sysfs_link(gpu, "driver")
            as_gpu, as_vfio = ([dra.cards()[gpu].minor], set(), "nvidia"), ([], {iommu_node(dra, gpu)}, "vfio-pci")
            assert seen == (as_gpu if kind == "gpu" else as_vfio)
        for kind, gpu in turn:
            dra.quit(f"{kind}-{gpu}")


def test_pods_find_their_devices_in_the_metadata_files(dra):
    """A VM's pod without root, from a template; and a named claim whose subrequest has two devices."""
    node, published = dra.node, dra.devices()
    dra.apply_example("device-metadata")
    dra.ask("pair", {"name": "two", "firstAvailable": [{"name": "whole", "deviceClassName": GPU_CLASS, "count": 2}]})
    dra.wait_beat("pair")
    address = wait_for("the address in the log", lambda: node.kubectl("logs", "pci-address", check=False).strip())
    assert [card.pci for card in dra.cards() if card.bound_to == "vfio-pci"] == [address]
    assert "Uid:\t107\t" in node.exec("pci-address", "sh", "-c", "cat /proc/self/status")

    for name, folder, asked, count in (
        ("pci-address", "resourceclaimtemplates/gpu/gpu", "gpu", 1),
        ("pair", "resourceclaims/pair/two", "two/whole", 2),
    ):
        devices = {device: published[device]["attributes"] for device in dra.allocated(name)}
        assert (metadata_in(dra, name, folder), len(devices)) == ((asked, devices), count)

    on_host = node.path("/var/lib/kubelet/plugins/gpu.nvidia.com/device-metadata")
    assert len(list(on_host.iterdir())) == 2
    dra.quit("pair")
    node.kubectl("delete", "pod", "pci-address")
    wait_for("the files to go", lambda: not list(on_host.iterdir()))


def test_driver_killed_in_mid_prepare_leaves_nothing_behind(dra):
    """Once with half a MIG instance that it has not recorded, and once with a GPU that has no kernel driver."""

    def prepare_until(what, look):
        wait_for(what, lambda: look() or dra.retry_now("patient"), pause=0.5)

    halfway = {
        "nvmlDeviceCreateGpuInstanceWithPlacement": lambda: dra.cards()[0].bare_mig,
        "nvidia/unbind": lambda: dra.cards()[1].bound_to is None,
    }
    instance = request(MIG_CLASS, name="mig", parentUUID=dra.uuids[0], profile="1g.10gb")
    for call in halfway:
        dra.fault("stall-after", call)
    dra.ask("patient", instance, request(VFIO_CLASS, name="vfio", where=on_bus(dra.cards()[1].pci)))
    while halfway:
        prepare_until("Prepare to stall", lambda: any(reached() for reached in halfway.values()))
        dra.driver.kill()
        assert [record.get("completed", False) for record in dra.prepared().values()] == [False]
        assert (dra.specs(), dra.beats("patient")) == (set(), [])
        (call,) = (call for call, reached in halfway.items() if reached())
        del halfway[call]
        dra.fault("resume", call)
        dra.start_driver()

    prepare_until("the pod to run", lambda: dra.beats("patient"))
    (made,) = dra.cards()[0].mig
    assert dra.cards()[0].bare_mig == []
    assert dra.capabilities("patient") == dra.capabilities_of(0, made.gi)
    assert vfio_nodes(dra, "patient") == {iommu_node(dra, 1)}


def test_examples_with_configs_run_side_by_side(dra):
    node = dra.node
    for example in ("time-slicing", "mps", "vfio"):
        dra.apply_example(example)
    for name in ("time-sliced-1", "time-sliced-2", "mps-1", "mps-2", "passthrough"):
        node.wait_running(name)

    sliced, served, passed = (gpu_of(dra, name) for name in ("time-sliced-1", "mps-1", "passthrough"))
    cards = dra.cards()
    for name, gpu in {"time-sliced-2": sliced, "mps-2": served}.items():
        assert node.gpu_nodes(name) == [f"/dev/nvidia{cards[gpu].minor}"]
    assert [card.time_slice for card in cards] == [3 * (gpu == sliced) for gpu in range(len(cards))]
    assert [card.compute_mode for card in cards] == [EXCLUSIVE_PROCESS * (gpu == served) for gpu in range(len(cards))]
    node.exec("mps-2", "sh", "-c", 'test -e "$CUDA_MPS_PIPE_DIRECTORY/control"')
    assert vfio_nodes(dra, "passthrough") == {iommu_node(dra, passed), "/dev/vfio/vfio"}
