"""The controller's conditional writes."""

import pytest

from deviceplugin.fabric.claims import FabricClaims
from deviceplugin.fabric.records import Attachments
from deviceplugin.fabric.types import READY, Attachment, Condition
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.lease import Election
from deviceplugin.simulation.kubelet import wait_for

YES = Condition(READY, True, "Attached", "")
OTHERS = {"driver": "nic.example.com", "pool": "p", "device": "d", "data": {"mac": "1"}}


def fabric_claim(node, second="00"):
    result = {"request": "r", "driver": "gpu.nvidia.com", "pool": "p", "device": "d", "bindingConditions": [READY]}
    allocation = {
        "devices": {"results": [result]},
        "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [{"values": [node]}]}]},
        "allocationTimestamp": f"2026-01-01T00:00:{second}Z",
    }
    return {"metadata": {"namespace": "ml", "name": "c"}, "status": {"allocation": allocation, "devices": [OTHERS]}}


def allocate(api, node="a", second="00"):
    claims = api.objects["resourceclaims"]
    claims.put(fabric_claim(node, second), create=not claims.items)
    return next(iter(FabricClaims(api.client).all()[0].values())).devices[0]


def entries(api):
    return api.objects["resourceclaims"].items["ml", "c"]["status"]["devices"]


def test_ready_reaches_only_the_allocation_that_it_is_for(api):
    claims, old = FabricClaims(api.client), allocate(api)
    for node, second in (("b", "00"), ("a", "01")):
        new = allocate(api, node, second)
        claims.set_condition(old, YES, "GPU-a")
        assert entries(api) == [OTHERS]
    claims.set_condition(new, YES, "GPU-a")
    assert [entry["data"] for entry in entries(api)] == [{"mac": "1"}, {"uuid": "GPU-a"}]


def test_an_allocation_between_the_read_and_the_write_is_spared(api, monkeypatch):
    allocated, patch = allocate(api), api.client.patch
    monkeypatch.setattr(api.client, "patch", lambda *arguments: (allocate(api, "b"), patch(*arguments)))
    FabricClaims(api.client).set_condition(allocated, YES, "GPU-a")
    assert entries(api) == [OTHERS]


def test_records_open_and_a_deposed_leader_cannot_write_them(api):
    """The text is version 1 as it is stored, which every release must open."""
    text = (
        '{"version":1,"pool":"fabric.rack","device":"gpu-a","gpu":"B1","uuid":"GPU-a","node":"x","token":"t",'
        '"phase":"attached","since":5.0,"claim":"ml/c","claimUid":"u","idleSince":7.0,"failure":""}'
    )
    for name, data in (("a", text), ("b", text.replace('"version":1', '"version":2'))):
        metadata = {
            "namespace": "ns",
            "name": f"gpuplug-fabric-gpu-{name}",
            "labels": {"app.kubernetes.io/managed-by": "gpuplug-fabric"},
        }
        api.objects["configmaps"].put({"metadata": metadata, "data": {"attachment.json": data}}, create=True)
    old, new = Attachments(api.client, "ns"), Attachments(api.client, "ns")
    old.load()
    new.load()
    record = Attachment(
        version=1,
        pool="fabric.rack",
        device="gpu-a",
        gpu="B1",
        uuid="GPU-a",
        node="x",
        token="t",
        phase="attached",
        since=5,
        claim="ml/c",
        claim_uid="u",
        idle_since=7,
    )
    assert (new.records, list(new.unreadable)) == ({"gpu-a": record}, ["gpu-b"])
    for device in ("gpu-a", "gpu-c"):
        new.save(device, record)
        with pytest.raises(ApiError, match="409"):
            old.save(device, record)


def test_a_leader_that_cannot_renew_stops_before_another_begins(api):
    first = Election(own := Client(str(api.kubeconfig)), "ns", "lease", "first", 1, lambda: None)
    wait_for(lambda: first.leads, "a leader")
    own.find = lambda *_: (_ for _ in ()).throw(ApiError("cut off"))
    second = Election(api.client, "ns", "lease", "second", 1, lambda: None)
    wait_for(lambda: second.leads, "the next leader")
    assert not first.leads
    first.resign()
    second.resign()


def test_a_leader_that_resigns_is_followed_before_its_lease_is_over(api):
    first = Election(api.client, "ns", "lease", "first", 86400, lambda: None)
    wait_for(lambda: first.leads, "a leader")
    second = Election(api.client, "ns", "lease", "second", 1, lambda: None)
    wait_for(lambda: second.state == "first leads", "the standby")
    first.resign()
    wait_for(lambda: second.leads, "the next leader")
    second.resign()
