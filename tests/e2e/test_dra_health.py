"""A GPU's health reaches its pod, through the real kubelet and the real taint controller."""

import pytest

from tests.e2e.cluster import GATED, wait_for
from tests.e2e.dra import claim, claimant, request

pytestmark = pytest.mark.cluster(GATED)

HOST = "a100"
DRIVER_FLAGS = "--feature-gates", "NVMLDeviceHealthCheck=true", "--lost-gpu-taint", "NoExecute"


def namesake(name):
    """The kubelet of 1.34 finds a claim's health only if the pod's name for the claim is the claim's own."""
    pod = claimant(name)
    pod["spec"]["resourceClaims"][0]["name"] = pod["spec"]["containers"][0]["resources"]["claims"][0]["name"] = name
    return pod


def wait_health(dra, name, expected):
    def shown():
        (container,) = dra.node.get("pod", name)["status"]["containerStatuses"]
        return [
            one["health"] for claimed in container.get("allocatedResourcesStatus", ()) for one in claimed["resources"]
        ]

    wait_for(f"the GPU of {name} to show as {expected}", lambda: shown() == [expected])


def test_a_fault_shows_in_the_status_and_only_a_lost_gpu_evicts(dra):
    names = "faulty", "lost", "bystander"
    for name, uuid in zip(names, dra.uuids, strict=False):
        dra.node.apply(claim(name, request(uuid=uuid)), namesake(name))
    for name in names:
        dra.node.wait_running(name)
        wait_health(dra, name, "Healthy")

    dra.fault("xid", 0, 119)
    wait_health(dra, "faulty", "Unhealthy")
    dra.fault("lose", 1)
    dra.node.wait_gone("pod", "lost")
    for name in ("faulty", "bystander"):
        assert "deletionTimestamp" not in dra.node.get("pod", name)["metadata"]
    wait_health(dra, "bystander", "Healthy")

    dra.fault("mend", 1)
    dra.node.gpuplug("health", "clear", 0)
    wait_health(dra, "faulty", "Healthy")
