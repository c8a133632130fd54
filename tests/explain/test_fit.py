"""Whether a pod can never fit or must wait, in the cases that the table on the real scheduler does not have."""

import msgspec
import pytest

from deviceplugin.dra.policy.shares import placeholders
from deviceplugin.model.gpu_node import AgentInfo, node_status
from deviceplugin.model.status import AssignmentStatus, GpuStatus, PodStatus, Status

GPUS = [f"GPU-0000000{index}-0000-0000-0000-000000000000" for index in range(2)]


def report(cluster, *, held=(), fault=None, pods=()):
    """A GPUNode with two GPUs, of which the first has the fault and the pods."""
    fields = {"name": None, "owners": {}, "holds": (), "processes": ()}
    gpus = GpuStatus(id=GPUS[0], index="0", fault=fault, pods=pods, **fields)
    gpus = gpus, GpuStatus(id=GPUS[1], index="1", fault=None, pods=(), **fields)
    hold = AssignmentStatus(id="debug", binding="hold", generation="", source="", atoms=tuple(held), state="bound")
    status = node_status(Status(version=1, gpus=gpus, assignments=(hold,) if held else ()), AgentInfo())
    cluster.objects["gpunodes"] = [{"metadata": {"name": "node"}, "status": msgspec.to_builtins(status)}]


def publish(cluster, devices, node="node", **fields):
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": devices, **fields}
    cluster.objects["resourceslices"].append({"spec": spec})


def gpus(count, **attributes):
    typed = {name: {"string": value} for name, value in ({"type": "gpu"} | attributes).items()}
    return [{"name": f"new-{number}", "attributes": typed} for number in range(count)]


def where(expression):
    return [{"cel": {"expression": f"device.attributes['gpu.nvidia.com'].{expression}"}}]


@pytest.fixture
def request_of(cluster):
    """That of the refused pod `taken`, made plain, on a cluster without devices."""
    cluster.objects["resourceslices"] = []
    cluster.request("taken")["selectors"] = []
    return cluster.request("taken")


@pytest.mark.parametrize(("count", "outlook", "step"), [(2, "wait", "the hold debug"), (3, "never", "at most 1")])
def test_a_hold_is_worth_waiting_for_only_if_it_has_enough(cluster, explain, request_of, count, outlook, step):
    publish(cluster, gpus(1))
    report(cluster, held=GPUS[:1])
    request_of["count"] = count
    explain("taken").assert_step(outlook, step)


def test_placeholders_are_not_counted_as_devices(cluster, explain, request_of):
    publish(cluster, placeholders("0", []) + gpus(2))
    explain("taken").assert_state("publication", "ok", "publishes 2 devices")


@pytest.mark.parametrize("selectors", [[], where("productName == 'A100'")])
def test_a_class_that_meets_placeholders_is_told_to_test_the_type(cluster, explain, request_of, selectors):
    publish(cluster, placeholders("0", []) + gpus(2, productName="A100"))
    cluster.objects["deviceclasses"] += [
        {"metadata": {"name": "own"}, "spec": {"selectors": selectors}},
        {"metadata": {"name": "loose"}},
    ]
    request_of["deviceClassName"] = "own"
    cluster.get("pods", "taken")["status"]["conditions"][0]["message"] = "CEL runtime error" if selectors else ""
    result = explain("taken")
    result.assert_broken("class", "placeholder-0-0")
    step, _, others = result.boundaries["class"].next.partition("has devices: ")
    assert step.startswith("give DeviceClass own the first selector") and others == "gpu.nvidia.com"

    first = {"cel": {"expression": step.split("`")[1]}}
    cluster.get("deviceclasses", "own")["spec"]["selectors"] = [first, *selectors]
    explain("taken").assert_state("class", "ok", "matches 2 devices")


def test_a_tainted_gpu_is_not_counted_twice(cluster, explain, request_of):
    publish(cluster, [gpus(1, uuid=GPUS[0])[0] | {"taints": [{"key": "xid", "effect": "NoSchedule"}]}])
    report(cluster, fault="Xid 79")
    request_of["count"] = 2
    explain("taken").assert_step("never", "at most 1")


@pytest.mark.parametrize(("held", "outlook"), [(GPUS, "wait"), (GPUS[:1], None)])
def test_without_slices_the_driver_is_suspected_unless_every_gpu_is_held(cluster, explain, request_of, held, outlook):
    report(cluster, held=held)
    result = explain("taken")
    result.assert_step(outlook, "the hold debug")
    assert ("gpuplug dra" in result.boundaries["publication"].next) == (outlook is None)


@pytest.mark.parametrize(("uuid", "outlook"), [(GPUS[0], "wait"), ("GPU-typo", None)])
def test_a_held_gpu_is_known_to_match_only_by_its_uuid(cluster, explain, request_of, uuid, outlook):
    publish(cluster, gpus(1, uuid=GPUS[1]))
    report(cluster, held=GPUS[:1])
    request_of["selectors"] = where(f"uuid == '{uuid}'")
    explain("taken").assert_step(outlook, "the hold debug")


def test_a_hold_does_not_hide_a_resource_that_nobody_offers(cluster, explain):
    report(cluster, held=GPUS[:1])
    explain("unadvertised").assert_step(None, "is offered: nvidia.com/gpu.shared")


def test_devices_of_two_nodes_do_not_add_up_but_those_of_no_node_do(cluster, explain, request_of):
    cluster.objects["nodes"].append({"metadata": {"name": "other"}})
    publish(cluster, gpus(2))
    publish(cluster, gpus(3), "other")
    request_of["count"] = 5
    explain("taken").assert_step("never", "at most 3")
    publish(cluster, gpus(1), "", allNodes=True)
    explain("taken").assert_step("never", "at most 4")


def test_a_selector_that_matches_only_on_a_tainted_node_needs_a_toleration(cluster, explain, request_of):
    taints = [{"key": "reserved", "value": "research", "effect": "NoSchedule"}]
    cluster.objects["nodes"].append({"metadata": {"name": "other"}, "spec": {"taints": taints}})
    publish(cluster, gpus(1, productName="T4"))
    publish(cluster, gpus(1, productName="H100"), "other")
    request_of["selectors"] = where("productName == 'H100'")
    explain("taken").assert_step("never", "tolerate the taint reserved=research:NoSchedule")
    taints[0]["key"] = "node.kubernetes.io/unschedulable"
    explain("taken").assert_step(None, "a node that refuses the pod")


def test_a_search_that_is_too_long_gives_no_verdict(cluster, explain, request_of, monkeypatch):
    publish(cluster, gpus(6))
    requests = cluster.get("resourceclaims", "taken")["spec"]["devices"]["requests"]
    request_of["count"] = 4
    requests.append(requests[0] | {"name": "second"})
    explain("taken").assert_step("never", "fewer devices in all")
    monkeypatch.setattr("deviceplugin.explain.search._MOST_STEPS", 10)
    explain("taken").assert_step(None, "mend what else the scheduler names")


def test_a_suggestion_guards_an_attribute_that_only_some_devices_have(cluster, explain, request_of):
    publish(cluster, [*gpus(1), gpus(2, rack="a")[1]])
    request_of["selectors"] = where("rack == 'b'")
    field = "device.attributes['gpu.nvidia.com'].rack"
    explain("taken").assert_step("never", f"`has({field}) && {field} == 'a'`")


def test_from_135_an_incomplete_pool_is_never_used(cluster, explain):
    cluster.get("resourceslices", "node")["spec"]["pool"]["resourceSliceCount"] = 2
    cluster.get("nodes", "node")["status"]["nodeInfo"]["kubeletVersion"] = "v1.35.0"
    explain("no-cpu").assert_broken("publication", "1 of 2 slices")


def test_a_running_pod_is_told_of_its_own_gpus_fault(cluster, explain):
    report(cluster, fault="GPU is lost", pods=(PodStatus("default/healthy", (GPUS[0],)),))
    result = explain("healthy")
    result.assert_broken("publication", "the pod's GPU 0 is unhealthy: GPU is lost")
    assert (result.states["injection"], explain("holder").first_broken) == ("ok", None)


def test_the_kubelets_word_on_a_devices_health_counts_too(cluster, explain):
    resources = [{"resourceID": "GPU-1", "health": "Unhealthy", "message": "Xid 79"}]
    resources += [{"resourceID": "GPU-2", "health": "Unknown"}]
    status = cluster.get("pods", "plugin")["status"]["containerStatuses"][0]
    status["allocatedResourcesStatus"] = [{"name": "nvidia.com/gpu", "resources": resources}]
    result = explain("plugin")
    result.assert_broken("publication", "GPU-1 is unhealthy. Xid 79")
    assert "GPU-2" not in result.boundaries["publication"].evidence


@pytest.mark.parametrize("pod", ["healthy", "taken"])
@pytest.mark.parametrize(
    ("driver", "parameters", "warning"),
    [
        ("gpu.nvidia.com", {"kind": "GpuConfig"}, None),
        ("gpu.nvidia.com", ["not", "an", "object"], None),
        ("gpu.nvidia.com", {"kind": "MigDeviceConfig"}, "change its kind from MigDeviceConfig to GpuConfig"),
        ("nvidia.com", {"kind": "GpuConfig"}, "change its driver from nvidia.com to gpu.nvidia.com"),
    ],
)
def test_a_config_that_applies_to_nothing_is_a_warning(cluster, explain, pod, driver, parameters, warning):
    name = explain(pod).devices[0].claim.removeprefix("default/") if pod == "healthy" else pod
    config = [{"opaque": {"driver": driver, "parameters": parameters}}]
    cluster.get("resourceclaims", name)["spec"]["devices"]["config"] = config
    assert [one.rpartition(": ")[2] for one in explain(pod).warnings] == ([warning] if warning else [])


def with_noise(value):
    """Adds to each API object a field of a later release, and nulls for those that it lacks."""
    if isinstance(value, list):
        return list(map(with_noise, value))
    if not isinstance(value, dict):
        return value
    maps = "labels", "limits", "attributes", "capacity", "allocatable", "counters", "consumedCapacity"
    kept = {key: one if key in maps else with_noise(one) for key, one in value.items()}
    absent = "devices conditions tolerations taints selectors affinity constraints config series status spec"
    return dict.fromkeys(absent.split()) | {"fieldOfTomorrow": {"a": [None]}} | kept


@pytest.mark.parametrize(
    "pod", ["healthy", "taken", "no-match", "part", "insufficient", "extended", "binding", "stuck"]
)
def test_nulls_unknown_fields_and_an_empty_slice_change_nothing(cluster, explain, pod):
    before = explain(pod)
    pool = {"name": "other", "generation": 1, "resourceSliceCount": 1}
    cluster.objects["resourceslices"].append({"spec": {"driver": "nic.example.com", "nodeName": "b", "pool": pool}})
    cluster.objects = {resource: with_noise(objects) for resource, objects in cluster.objects.items()}
    after = explain(pod)
    assert (after.boundaries, after.devices, after.unread) == (before.boundaries, before.devices, ())
