"""Each recorded pod gets the explanation that fits what really happened to it."""

from datetime import timedelta

import pytest

from deviceplugin.errors import GpuplugError

BROKEN = {
    "incomplete": ("publication", "pool half of half.example.com is incomplete: 1 of 2 slices"),
    "unadvertised": ("publication", "no node advertises nvidia.com/mig-1g.5gb"),
    "sick": ("publication", "has some, but they are unhealthy"),
    "no-claim": ("class", "ResourceClaim default/absent does not exist"),
    "no-template": ("class", "ResourceClaimTemplate default/absent does not exist"),
    "no-class": ("class", "DeviceClass absent"),
    "first-absent": ("class", "DeviceClass absent, which request gpu/b"),
    "no-match": ("class", "quantity('80Gi')", "memory is a capacity on", ": 40Gi"),
    "selector-fails": ("class", "fails on gpu-", "no such key: model"),
    "taken": ("allocation", "gpu-20 in pool node is allocated to claim default/holder (pod holder)"),
    "tainted": ("allocation", "gpu.nvidia.com/xid=79:NoSchedule"),
    "part": ("allocation", "shared counter set/memory", "claim default/whole (pod whole) on gpu-30"),
    "no-share": ("allocation", "10Gi of 40Gi", "needs 30Gi", "claim default/sharer"),
    "constrained": ("allocation", "the same gpu.nvidia.com/parentUUID", "which none of them has"),
    "binding-failed": ("allocation", "the switch port is down"),
    "bypassed": ("allocation", "is not allocated, though the pod is on node"),
    "insufficient": ("allocation", "has 1, used by default/plugin\n"),
    "extended-taken": ("allocation", "claim default/extended-extended-resources-"),
    "prepare-fails": ("prepare", "gpu-1 is still held by claim default/other"),
    "unregistered": ("prepare", "DRA driver other.example.com is not registered"),
    "refused": ("prepare", "UnexpectedAdmissionError", "GPU-1 is not offered"),
    "plugin-bypassed": ("prepare", "Requested: 1, Available: 0"),
    "no-cdi": ("injection", "unresolvable CDI devices k8s.gpu.nvidia.com/claim="),
    "no-node": ("injection", "/dev/nvidia7"),
    "no-mount": ("injection", "libcuda.so.1"),
    "no-hook": ("injection", "nvidia-ctk"),
    "plugin-no-cdi": ("injection", "k8s.device-plugin.nvidia.com/gpu=GPU-1"),
    "unreferenced": ("reference", "no container refers to it"),
    "wrong-request": ("reference", "the request typo"),
    "plain": ("reference", "asks for no GPU"),
    "stuck": ("unprepare", "claim default/stuck is still allocated"),
    "stuck-done": ("unprepare", "should have ended"),
}
NOT_BROKEN = {
    "healthy": ("injection", "ok", "container main"),
    "recovered": ("prepare", "ok", "has started"),
    "completed": ("unprepare", "ok", "has ended the pod"),
    "finalizer": ("unprepare", "ok", "example.com/keep"),
    "plugin": ("publication", "ok", "nvidia.com/gpu.shared is advertised"),
    "extended": ("class", "ok", "nvidia.com/gpu is served by DRA, through DeviceClass extended"),
    "binding": ("allocation", "waiting", "FabricDeviceReady is False (Fabric): the switch port is down"),
    "gated": ("allocation", "waiting", "example.com/queue"),
    "no-cpu": ("allocation", "waiting", "Insufficient cpu"),
    "no-image": ("injection", "waiting", "ErrImageNeverPull"),
    "no-command": ("injection", "unknown", "executable file not found"),
    "gone": ("unprepare", "unknown", "no claim is reserved", "event Killing"),
}


@pytest.mark.parametrize("pod", BROKEN)
def test_broken(explain, pod):
    explain(pod).assert_broken(*BROKEN[pod])


@pytest.mark.parametrize("pod", NOT_BROKEN)
def test_not_broken(explain, pod):
    result = explain(pod)
    assert result.first_broken is None
    result.assert_state(*NOT_BROKEN[pod])


def test_what_follows_a_broken_boundary_is_not_reached_unless_it_has_a_fault_of_its_own(cluster, explain):
    assert list(explain("taken").states.values()) == ["ok", "ok", "broken", *["not reached"] * 4]
    cluster.get("pods", "taken")["spec"]["containers"][0]["resources"] = {}
    result = explain("taken")
    assert (result.first_broken, result.states["reference"]) == ("allocation", "broken")


def test_lost_slices_break_only_a_pod_that_has_no_allocation(cluster, explain):
    cluster.objects["resourceslices"] = [cluster.get("resourceslices", "other")]
    explain("taken").assert_broken("publication", "no ResourceSlice of gpu.nvidia.com")
    assert explain("healthy").first_broken is None


def test_only_the_newest_generation_of_a_pool_counts(cluster, explain):
    old = cluster.get("resourceslices", "other")
    cluster.objects["resourceslices"].append(
        {"spec": old["spec"] | {"devices": [], "pool": old["spec"]["pool"] | {"generation": 2}}}
    )
    del cluster.get("resourceclaims", "unregistered")["status"]["allocation"]
    explain("unregistered").assert_broken("publication", "of other.example.com have no device")


def test_an_incomplete_pool_that_can_serve_the_request_is_not_the_fault(cluster, explain):
    cluster.get("resourceslices", "node")["spec"]["pool"]["resourceSliceCount"] = 2
    explain("no-cpu").assert_state("publication", "ok", "incomplete")
    explain("taken").assert_broken("publication", "incomplete")


def test_an_incomplete_pool_is_the_fault_once_the_scheduler_refuses_its_free_devices(cluster, explain):
    """As it does from Kubernetes 1.35."""
    cluster.get("resourceslices", "node")["spec"]["pool"]["resourceSliceCount"] = 2
    cluster.get("pods", "no-cpu")["status"]["conditions"] = cluster.get("pods", "taken")["status"]["conditions"]
    explain("no-cpu").assert_broken("publication", "incomplete")


def test_a_group_that_has_a_claim_is_not_called_a_pod(cluster, explain):
    cluster.get("resourceclaims", "holder")["status"]["reservedFor"] = [{"resource": "podgroups", "name": "job"}]
    explain("taken").assert_broken("allocation", "claim default/holder (podgroups/job)")


def test_devices_on_nodes_that_the_pod_may_not_use_do_not_count(cluster, explain):
    cluster.objects["nodes"].append({"metadata": {"name": "cpu-only", "labels": {"zone": "b"}}})
    term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["b"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    cluster.get("pods", "no-cpu")["spec"]["affinity"] = {"nodeAffinity": required}
    cluster.get("pods", "insufficient")["spec"]["nodeSelector"] = {"zone": "b"}
    explain("no-cpu").assert_broken("publication", "no node that the pod may use (cpu-only)")
    explain("insufficient").assert_broken("publication", "node node has, but is ruled out by the pod's nodeSelector")


def test_a_template_that_has_come_late_is_no_longer_missing(cluster, explain):
    cluster.objects["resourceclaimtemplates"].append({"metadata": {"name": "absent"}})
    explain("no-template").assert_state("class", "waiting")


def test_a_selector_beyond_the_evaluator_is_unknown_and_the_scheduler_decides(cluster, explain):
    cluster.request("no-match")["selectors"][0]["cel"]["expression"] = "'a'.indexOf('a') == 3"
    result = explain("no-match")
    result.assert_state("class", "unknown", "'a'.indexOf('a') == 3")
    result.assert_broken("allocation", "cannot allocate all claims")
    result.assert_step(None, "check the selector first")
    assert "allocated to" not in result.boundaries["allocation"].evidence


@pytest.mark.parametrize(
    ("pod", "change", "reason"),
    [
        ("tainted", {"tolerations": [{"key": "gpu.nvidia.com/xid", "operator": "Exists"}]}, None),
        ("tainted", {"tolerations": [{"key": "gpu.nvidia.com/xid", "value": "48"}]}, "has the taint"),
        ("taken", {"adminAccess": True}, None),
        ("no-share", {"capacity": {"requests": {"memory": "10Gi"}}}, None),
        ("no-share", {"capacity": {"requests": {"memory": "10737418241"}}}, "needs 10241Mi"),
        ("no-share", {"capacity": {}}, "needs 40Gi"),
        ("no-cpu", {"capacity": {"requests": {"memory": "80Gi"}}}, "asks for 80Gi"),
        ("no-cpu", {"count": 19}, "needs 19 devices"),
    ],
)
def test_what_stands_in_the_way_depends_on_the_request(cluster, explain, pod, change, reason):
    cluster.request(pod).update(change)
    cluster.get("pods", pod)["status"]["conditions"] = []
    explain(pod).assert_state("allocation", "broken" if reason else "waiting", reason or "not placed")


def test_a_failure_condition_is_shown_while_it_lasts(cluster, explain):
    cluster.get("resourceclaims", "binding")["status"]["devices"][0]["conditions"][0].update(
        type="FabricDeviceFailed", status="True"
    )
    explain("binding").assert_broken("allocation", "has failed to bind: FabricDeviceFailed", "the switch port is down")


def test_an_earlier_binding_failure_ends_with_a_success(cluster, explain):
    ready = {"driver": "gpu.nvidia.com", "pool": "fabric", "device": "fabric-1", "data": {"uuid": "GPU-attached"}}
    ready["conditions"] = [{"type": "FabricDeviceReady", "status": "True"}]
    cluster.get("resourceclaims", "binding-failed")["status"]["devices"] = [ready]
    result = explain("binding-failed")
    result.assert_state("allocation", "waiting", "is ready")
    assert result.devices[0].uuid == "GPU-attached"


def test_free_gpus_on_a_node_that_refuses_the_pod_are_no_shortage(cluster, explain):
    node = {"metadata": {"name": "tainted"}, "status": {"allocatable": {"nvidia.com/gpu.shared": "8"}}}
    cluster.objects["nodes"].append(node)
    explain("insufficient").assert_state("allocation", "waiting", "node tainted has enough")


def test_an_event_of_an_earlier_pod_with_the_same_name_does_not_count(cluster, explain):
    cluster.get("pods", "prepare-fails")["metadata"]["uid"] = "a-successor"
    explain("prepare-fails").assert_state("prepare", "waiting")


def test_prepare_is_broken_only_if_it_failed_after_the_last_start(cluster, explain):
    (failure,) = (event for event in cluster.events("recovered") if event["reason"].startswith("FailedPrepare"))
    status = cluster.get("pods", "recovered")["status"]
    status["conditions"], status["containerStatuses"][0]["state"] = [], {"waiting": {"reason": "ContainerCreating"}}
    explain("recovered").assert_state("prepare", "ok")
    failure["lastTimestamp"] = (cluster.now + timedelta(minutes=1)).isoformat()
    explain("recovered").assert_broken("prepare")


def test_a_container_in_back_off_is_judged_by_its_last_attempt(cluster, explain):
    status = cluster.get("pods", "no-hook")["status"]["containerStatuses"][0]
    status["lastState"], status["state"] = status["state"], {"waiting": {"reason": "CrashLoopBackOff"}}
    explain("no-hook").assert_broken("injection", "nvidia-ctk")


def test_a_claim_of_another_driver_needs_no_reference(cluster, explain):
    cluster.get("resourceclaims", "unreferenced")["status"]["allocation"]["devices"]["results"][0]["driver"] = "net"
    result = explain("unreferenced")
    assert (result.first_broken, result.devices[0].cdi_id) == (None, None)


def test_unprepare_is_blamed_only_after_a_while_and_once_the_containers_have_stopped(cluster, explain):
    cluster.now -= timedelta(seconds=10)
    explain("stuck").assert_state("unprepare", "waiting")
    cluster.now += timedelta(minutes=1)
    cluster.get("pods", "stuck")["status"]["containerStatuses"][0]["state"] = {"running": {}}
    explain("stuck").assert_state("unprepare", "unknown", "container main still runs")
    cluster.get("nodes", "node")["status"]["conditions"][0]["status"] = "Unknown"
    explain("stuck").assert_broken("unprepare", "is not Ready")


def test_a_container_that_will_restart_is_not_waiting_for_unprepare(cluster, explain):
    cluster.get("pods", "stuck-done")["spec"]["restartPolicy"] = "Always"
    explain("stuck-done").assert_state("unprepare", "not reached")


def test_a_claim_that_outlives_its_pod(cluster, explain):
    cluster.remove("pods", "holder")
    explain("holder").assert_broken("unprepare", "claim default/holder is still reserved")


@pytest.mark.parametrize(
    ("resource", "pod", "boundary", "first_broken"),
    [
        ("resourceslices", "taken", "publication", "allocation"),
        ("deviceclasses", "taken", "class", "allocation"),
        ("resourceclaims", "healthy", "class", None),
        ("resourceclaims", "no-class", None, "class"),
        ("resourceclaimtemplates", "no-template", None, "class"),
        ("events", "prepare-fails", "prepare", None),
        ("nodes", "insufficient", "publication", "allocation"),
    ],
)
def test_forbidden_is_not_absent(cluster, explain, resource, pod, boundary, first_broken):
    cluster.forbidden.add(resource)
    result = explain(pod)
    assert result.first_broken == first_broken
    assert f"{resource} is forbidden" in result.unread[0]
    if boundary:
        result.assert_state(boundary, "unknown", "forbidden")


def test_a_cluster_without_dra_serves_extended_resources_and_has_no_missing_claims(cluster, explain):
    cluster.unserved = {"resourceslices", "deviceclasses", "resourceclaims"}
    result = explain("insufficient")
    assert (result.first_broken, result.unread) == ("allocation", ())
    explain("healthy").assert_state("class", "unknown", "Kubernetes 1.34")


def test_a_pod_without_a_trace_is_an_error(explain):
    with pytest.raises(GpuplugError, match="there is no pod typo in the namespace default"):
        explain("typo")


def test_a_resource_of_any_name_counts_once_the_scheduler_has_made_its_claim(cluster, explain):
    for container in cluster.get("pods", "extended")["spec"]["containers"]:
        container["resources"] = {"limits": {"example.com/accelerator": "1"}}
    assert explain("extended").first_broken is None
