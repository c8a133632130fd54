"""What the device metadata files say, and where a container finds them."""

import json

import pytest

from deviceplugin.dra.policy.devices import Device
from deviceplugin.dra.policy.metadata import container_path, contents, with_metadata
from deviceplugin.errors import GpuplugError
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import Claim, PreparedClaim, PreparedDevice, Result

BASE = "/var/run/kubernetes.io/dra-device-attributes"


def bus_id(number):
    return {"resource.kubernetes.io/pciBusID": {"string": f"0000:0{number}:00.0"}}


def prepared(*requests, name="ml/train.a", pod_claim_name=None):
    """A claim with one GPU for each of the requests."""
    results = tuple(Result(request, "node", f"gpu-{n}") for n, request in enumerate(requests))
    known = {
        r.address: Device(name=r.device, type="gpu", atom=Atom(f"GPU-{n}"), attributes=bus_id(n))
        for n, r in enumerate(results)
    }
    devices = tuple(
        PreparedDevice(name=r.device, pool=r.pool, request=r.request, type="gpu", atom=f"GPU-{n}", uuid=None)
        for n, r in enumerate(results)
    )
    record = PreparedClaim(uid="u1", name=name, pods=(), devices=devices)
    return with_metadata(record, Claim("u1", name, results, pod_claim_name=pod_claim_name), known)


def objects(data):
    return [json.loads(line) for line in data.splitlines()]


def test_a_file_has_both_versions_newest_first():
    body = {
        "kind": "DeviceMetadata",
        "metadata": {"name": "train.a", "namespace": "ml", "uid": "u1", "generation": 1},
        "requests": [
            {
                "name": "gpu",
                "devices": [{"driver": "gpu.nvidia.com", "pool": "node", "name": "gpu-0", "attributes": bus_id(0)}],
            }
        ],
    }
    record = prepared("gpu")
    assert objects(contents(record)["gpu"]) == [
        {"apiVersion": "metadata.resource.k8s.io/v1beta1", **body},
        {"apiVersion": "metadata.resource.k8s.io/v1alpha1", **body},
    ]
    assert container_path(record, "gpu") == f"{BASE}/resourceclaims/train.a/gpu/gpu.nvidia.com-metadata.json"


def test_a_claim_from_a_template_goes_by_the_pods_name_for_it():
    record = prepared("gpu", pod_claim_name="vm")
    assert container_path(record, "gpu") == f"{BASE}/resourceclaimtemplates/vm/gpu/gpu.nvidia.com-metadata.json"
    assert [(o["podClaimName"], o["metadata"]["name"]) for o in objects(contents(record)["gpu"])] == [
        ("vm", "train.a")
    ] * 2


def test_each_request_has_a_file_with_its_own_devices_and_a_subrequest_is_named_only_inside():
    found = {
        request: [
            (one["name"], [device["attributes"] for device in one["devices"]]) for one in objects(data)[0]["requests"]
        ]
        for request, data in contents(prepared("pair/small", "one", "pair/small")).items()
    }
    assert found == {"pair": [("pair/small", [bus_id(0), bus_id(2)])], "one": [("one", [bus_id(1)])]}


@pytest.mark.parametrize("text", ["..", "../etc", "a b", "a\n", "x" * 300])
def test_a_name_that_is_no_plain_folder_is_refused(text):
    with pytest.raises(GpuplugError, match=r"pod-claim-name is .*; remove the annotation"):
        prepared("gpu", pod_claim_name=text)
    with pytest.raises(GpuplugError, match="cannot name a folder"):
        prepared("gpu", name=f"ml/{text}")
    with pytest.raises(GpuplugError, match="cannot name a folder"):
        prepared(text)
