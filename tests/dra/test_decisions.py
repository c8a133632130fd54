"""The pure parts: devices, slices, configs and clashes."""

import pytest
from msgspec.structs import replace

from deviceplugin.dra.policy.config import config_for
from deviceplugin.dra.policy.devices import devices_of, is_made_by
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.preparation import NotYetError, mps_daemons, resolve
from deviceplugin.dra.policy.shares import may_meet_placeholders
from deviceplugin.dra.policy.slices import node_slices
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.kube.pools import SliceState, differences
from deviceplugin.model.attributes import GpuAttributes, MigProfile, Partition, Placement
from deviceplugin.model.claims import Claim, DeviceConfig, MigMode, MigPartition, OpaqueConfig, Result
from deviceplugin.model.inventory import Gpu, Inventory, MigInstance
from deviceplugin.settings import gates
from deviceplugin.settings.resolve import resolve as resolve_settings

GI = 1 << 30
LEFT, RIGHT, WHOLE = Placement(9, 0, 4), Placement(9, 4, 4), Placement(0, 0, 8)
PROFILES = (
    MigProfile(9, "3g.20gb+me", (("memory", 20 * GI), ("copyEngines", 3), ("jpegEngines", 0)), (LEFT, RIGHT)),
    MigProfile(0, "7g.40gb", (("memory", 40 * GI), ("copyEngines", 7), ("jpegEngines", 1)), (WHOLE,)),
)
ATTRIBUTES = GpuAttributes(
    brand="Nvidia",
    architecture="Hopper",
    addressing_mode=None,
    pcie_root="pci0000:64",
    pci_device_id="0x2330",
    bus_index=1,
    iommu=True,
    profiles=PROFILES,
)
GPU = Gpu(
    id="GPU-a",
    index="0",
    name="H100",
    uuid="GPU-a",
    minor=3,
    pci="0000:65:00.0",
    numa=0,
    memory_bytes=40 * GI + 512,
    compute_capability=(9, 0),
    attributes=ATTRIBUTES,
)
SPLIT = replace(
    GPU,
    mig_enabled=True,
    instances=(
        MigInstance(uuid="MIG-1", index="0:0", gi=1, ci=0, profile="3g.20gb+me", attributes=(("memory", 20480),)),
    ),
    attributes=replace(ATTRIBUTES, partitions=(Partition(1, LEFT, ("MIG-1",)),)),
)
GATES = frozenset({gates.DYNAMIC_MIG, gates.PASSTHROUGH, gates.MPS, gates.TIME_SLICING})
ALL = Features(GATES, counters="together")
LEFT_NAME, RIGHT_NAME, WHOLE_NAME = "gpu-3-mig-3g20gb-me-9-0", "gpu-3-mig-3g20gb-me-9-4", "gpu-3-mig-7g40gb-0-0"


def devices(gpu=GPU, features=ALL, changes=()):
    return {
        d.name: d
        for d in devices_of(
            gpu,
            Inventory(platform="nvml", gpus=(gpu,), driver_version="535.104.05", cuda_version="12.2"),
            features,
            changes,
        )
    }


def entry(kind="GpuConfig", *requests, from_claim=True, **fields):
    return OpaqueConfig(from_claim, requests, {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **fields})


def sliced(interval, *requests, **options):
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}
    return entry("GpuConfig", *requests, sharing=sharing, **options)


def mps(**fields):
    return entry(sharing={"strategy": "MPS", "mpsConfig": fields})


def resolved(*names, others=(), configs=(), gpu=GPU, **result):
    claim = Claim("uid", "ml/c", tuple(Result("r", "node", name, **result) for name in names), tuple(configs))
    return resolve(claim, {f"node/{name}": device for name, device in devices(gpu).items()}, others, GATES)


def test_a_gpu_has_nvidias_attributes():
    (body,) = node_slices(devices(features=Features()).values(), {}, Features()).values()
    texts = {"type": "gpu", "uuid": "GPU-a", "productName": "H100", "brand": "Nvidia", "architecture": "Hopper"}
    texts |= {"resource.kubernetes.io/pciBusID": "0000:65:00.0", "resource.kubernetes.io/pcieRoot": "pci0000:64"}
    versions = {"cudaComputeCapability": "9.0.0", "driverVersion": "535.104.5", "cudaDriverVersion": "12.2.0"}
    attributes = {name: {"string": text} for name, text in texts.items()}
    attributes |= {name: {"version": text} for name, text in versions.items()}
    attributes["resource.kubernetes.io/numaNode"] = {"int": 0}
    assert body == {
        "devices": [{"name": "gpu-3", "attributes": attributes, "capacity": {"memory": {"value": "42949673472"}}}]
    }


def test_a_long_name_is_cut_at_a_whole_character():
    assert devices(replace(GPU, name="x" + "é" * 40))["gpu-3"].attributes["productName"] == {"string": "x" + "é" * 31}


def test_counters_keep_overlapping_devices_apart():
    found = devices()
    everything = {"memory": 40 * GI, "copy-engines": 7, "jpeg-engines": 1} | {f"memory-slice-{n}": 1 for n in range(8)}
    assert list(found) == ["gpu-3", "gpu-vfio-1", LEFT_NAME, RIGHT_NAME, WHOLE_NAME]
    assert found["gpu-3"].consumes == found["gpu-vfio-1"].consumes == found[LEFT_NAME].counters == everything
    assert found[RIGHT_NAME].consumes == {"memory": 20 * GI, "copy-engines": 3} | {
        f"memory-slice-{n}": 1 for n in range(4, 8)
    }
    assert "uuid" not in found[LEFT_NAME].attributes
    assert found[LEFT_NAME].attributes["parentUUID"] == {"string": "GPU-a"}
    siblings = devices(features=Features(frozenset({gates.PASSTHROUGH}), counters="together"))
    assert [(d.counter_set, d.consumes) for d in siblings.values()] == [("gpu-3-counter-set", {"gpu": 1})] * 2


@pytest.mark.parametrize(
    ("gpu", "features", "names"),
    [
        (GPU, Features(GATES), ["gpu-3"]),
        (replace(GPU, compute_capability=(8, 0)), ALL, ["gpu-3", "gpu-vfio-1"]),
        (replace(GPU, compute_capability=(8, 0), mig_enabled=True), ALL, [LEFT_NAME, RIGHT_NAME, WHOLE_NAME]),
        (replace(GPU, mig_enabled=True), Features(), []),
        (replace(GPU, passed_through=True), ALL, []),
        (SPLIT, Features(), [LEFT_NAME]),
        (SPLIT, ALL, [RIGHT_NAME, LEFT_NAME]),
    ],
)
def test_only_what_can_be_had_is_published(gpu, features, names):
    assert list(devices(gpu, features)) == names


def test_an_instance_of_others_is_static_and_ours_changes_nothing():
    static = devices(SPLIT)[LEFT_NAME]
    assert (static.placement, static.uuid, static.capacity["memorySlice3"]) == (None, "MIG-1", 1)
    assert devices(SPLIT)[RIGHT_NAME].counters["copy-engines"] == 4
    assert devices(SPLIT, changes=[MigMode("GPU-a"), MigPartition("", "GPU-a", LEFT, 1, "MIG-1")]) == devices()


@pytest.mark.parametrize(
    ("gi", "uuid", "found", "ours"),
    [
        (1, "MIG-1", Partition(1, LEFT, ("MIG-1",)), True),
        (1, "MIG-1", Partition(1, LEFT), True),
        (1, "MIG-1", Partition(1, LEFT, ("MIG-2",)), False),
        (1, None, Partition(1, RIGHT), False),
        (None, None, Partition(1, LEFT), True),
        (None, None, Partition(1, LEFT, ("MIG-2",)), False),
    ],
)
def test_only_our_own_instance_is_destroyed(gi, uuid, found, ours):
    assert is_made_by(found, MigPartition("", "GPU-a", LEFT, gi, uuid)) == ours


@pytest.mark.parametrize(
    ("mode", "default", "shares"), [("memory", "40Gi", None), ("unlimited", "0", None), ("4", "0", "4")]
)
def test_shares(mode, default, shares):
    features = Features(frozenset({gates.SHARES}), mode, sharing=True)
    (device,) = node_slices(devices(features=features).values(), {}, features)["0"]["devices"]
    memory = device["capacity"]["memory"]
    assert (device["allowMultipleAllocations"], memory["value"], memory["requestPolicy"]["default"]) == (
        True,
        "40Gi",
        default,
    )
    assert device["capacity"].get("shares", {}).get("value") == shares


def test_a_whole_gpu_has_the_largest_capacities_only_where_it_can_be_partitioned():
    assert devices()["gpu-3"].capacity == {"memory": 40 * GI, "copyEngines": 7, "jpegEngines": 1}
    for unpartitioned in (devices(features=Features()), devices(replace(GPU, compute_capability=(8, 0)))):
        assert unpartitioned["gpu-3"].capacity == {"memory": GPU.memory_bytes}


def test_every_slice_of_shares_begins_with_placeholders_that_no_claim_can_prepare():
    features = Features(frozenset({gates.SHARES}), "4", sharing=True, share_layout="behind placeholders")
    many = [replace(devices(SPLIT, features)[LEFT_NAME], name=f"d{n}") for n in range(56)]
    slices = [body["devices"] for body in node_slices(many, {}, features).values()]
    assert [[one["attributes"]["type"]["string"] for one in body] for body in slices] == [
        ["placeholder"] * 32 + ["mig"] * count for count in (32, 24)
    ]
    assert all(body[0]["capacity"].keys() == body[-1]["capacity"].keys() for body in slices)
    assert len({one["name"] for body in slices for one in body}) == 120
    with pytest.raises(GpuplugError, match="select by the attribute `type`"):
        resolve(Claim("uid", "ml/c", (Result("r", "node", slices[0][0]["name"]),)), {}, (), ())


@pytest.mark.parametrize(
    ("expression", "meets"),
    [
        ("device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'", False),
        ('device.attributes["gpu.nvidia.com"]["type"] in ["gpu", "mig"]', False),
        ("device.attributes['gpu.nvidia.com'].type != 'placeholder'", False),
        ("device.driver == 'net.example.com'", False),
        ("device.attributes['gpu.nvidia.com'].type != 'mig'", True),
        ("device.driver == 'gpu.nvidia.com'", True),
        ("true", True),
    ],
)
def test_which_classes_may_meet_a_placeholder(expression, meets):
    assert may_meet_placeholders([{"cel": {"expression": expression}}]) == meets


def test_many_devices_are_spread_over_slices():
    many = [replace(devices(SPLIT)[LEFT_NAME], name=f"d{n}") for n in range(112)]
    assert [len(body["devices"]) for body in node_slices(many, {}, ALL).values()] == [64, 48]


def test_only_a_change_of_several_slices_raises_the_generation():
    def body(size, **more):
        return {"devices": [{"name": "d", "capacity": {"memory": {"value": size}}, **more}]}

    first = {"a": body("1000", taints=[{"key": "k"}]), "b": body("1Gi")}
    have = [SliceState(w.name, "7", w.digest, w.spec) for w in differences({"node": first}, [])[1]]
    respelled = {"devices": body("1k", taints=[{"key": "k", "timeAdded": "now"}])["devices"]}
    have[0] = replace(have[0], spec=have[0].spec | respelled)

    def outcome(bodies, published=have):
        obsolete, writes = differences({"node": bodies}, published)
        return [name[-1] for name in obsolete], [(w.name[-1], w.version, w.spec["pool"]["generation"]) for w in writes]

    assert outcome(first) == ([], [])
    assert outcome(first | {"a": body("1000")}) == ([], [("a", "7", 1)])
    assert outcome(first, [have[0], replace(have[1], spec=have[1].spec | body("2Gi"))]) == ([], [("b", "7", 1)])
    assert outcome(first | {"c": body("1")}) == ([], [("a", "7", 2), ("b", "7", 2), ("c", None, 2)])
    assert outcome({}) == (["a", "b"], [])


@pytest.mark.parametrize(
    ("configs", "level"),
    [
        ([], None),
        ([sliced("Long"), sliced("Short", from_claim=False)], 3),
        ([sliced("Long", "main"), sliced("Short")], 1),
        ([sliced("Long", "main/sub"), sliced("Short", "other"), entry("VfioDeviceConfig")], 3),
        ([sliced("Long", from_claim=False), entry()], None),
        ([entry(sharing={"strategy": "TimeSlicing"})], 0),
        ([sliced("Long", "main", from_claim=False), entry("MigDeviceConfig", "main", from_claim=False)], 3),
    ],
)
def test_one_config_wins(configs, level):
    assert config_for(Claim("", "", configs=tuple(configs)), "main/sub", "gpu", GATES)[1] == DeviceConfig(level)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (entry("ComputeDomainChannelConfig"), "the kinds GpuConfig"),
        (entry(apiVersion="v1"), "allowed: apiVersion resource.nvidia.com/v1beta1"),
        (OpaqueConfig(False, (), None), "DeviceClass's config is wrong"),
        (entry("MigDeviceConfig", "r"), "got a gpu device, which takes a GpuConfig"),
        (entry("MigDeviceConfig", sharing={"timeSlicingConfig": {}}), "unknown field `timeSlicingConfig`"),
        (entry(sharing={}), "allowed: TimeSlicing, MPS"),
        (sliced("long"), "allowed: Default, Short, Medium, Long"),
        (entry(sharing={"strategy": "TimeSlicing", "mpsConfig": {}}), "remove mpsConfig"),
        (entry(sharing={"strategy": "MPS", "timeSlicingConfig": {}}), "remove timeSlicingConfig"),
        (mps(defaultActiveThreadPercentage=101), "<= 100"),
        (mps(defaultPinnedDeviceMemoryLimit="1Ki"), "1Mi or more"),
        (mps(defaultPinnedDeviceMemoryLimit="1\nquit"), "allowed: bytes"),
        (mps(defaultPerDevicePinnedMemoryLimit={"GPU-b\nquit": "1Gi"}), "allowed: 0, GPU-a"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(config, message):
    with pytest.raises(GpuplugError) as refusal:
        list(mps_daemons(resolved("gpu-3", configs=[config]), "/mps"))
    assert message in str(refusal.value)


def test_a_strategy_needs_its_gate():
    with pytest.raises(GpuplugError, match="--feature-gates MPSSupport=true"):
        config_for(Claim("", "", configs=(mps(),)), "r", "gpu", ())


@pytest.mark.parametrize(
    ("one", "other"), [("gpu-3", "gpu-3"), ("gpu-3", "gpu-vfio-1"), ("gpu-3", LEFT_NAME), (WHOLE_NAME, RIGHT_NAME)]
)
def test_overlapping_devices_never_go_to_two_claims_or_to_one(one, other):
    for first, second in ((one, other), (other, one)):
        with pytest.raises(NotYetError, match="still held by claim ml/c"):
            resolved(first, others=[resolved(second)])
    with pytest.raises(GpuplugError, match="which overlap"):
        resolved(one, other)


def test_neighbours_and_equal_shares_go_together():
    assert resolved(LEFT_NAME, others=[resolved(RIGHT_NAME)]).devices[0].placement == LEFT
    assert resolved(RIGHT_NAME, others=[resolved(LEFT_NAME, gpu=SPLIT)], gpu=SPLIT).devices[0].placement == RIGHT
    assert resolved("gpu-3", share="2", others=[resolved("gpu-3", share="1")]).devices[0].share == "2"
    with pytest.raises(NotYetError, match="need equal ones"):
        resolved("gpu-3", share="2", configs=[sliced("Long")], others=[resolved("gpu-3", share="1")])
    with pytest.raises(NotYetError, match="still held"):
        resolved("gpu-3", share="2", others=[resolved("gpu-3")])
    with pytest.raises(GpuplugError, match="MPS cannot go with consumable shares"):
        resolved("gpu-3", share="1", configs=[mps()])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"FEATURE_GATES": "DRAListTypeAttributes=true"}, "does not have the feature gate DRAListTypeAttributes"),
        ({"FEATURE_GATES": "DynamicMig2"}, "DynamicMIG"),
        ({"CONSUMABLE_SHARES": "2"}, "add --feature-gates ConsumableShares=true"),
        ({"CONSUMABLE_SHARES": "2", "FEATURE_GATES": "ConsumableShares,DynamicMIG"}, "cannot go with DynamicMIG"),
    ],
)
def test_gates_that_cannot_work_are_refused_by_name(env, message):
    def start():
        settings = resolve_settings(("dra",), {}, env).settings
        gates.enabled_gates(settings.feature_gates, settings.consumable_shares)

    with pytest.raises(BadInputError, match=message):
        start()
