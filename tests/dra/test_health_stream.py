"""The health stream as a later kubelet reads it, with the reasons that 1.34 drops."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deviceplugin.dra import health_stream
from deviceplugin.dra.policy.allocatable import Allocatable
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.health import Health, health_of_devices
from deviceplugin.dra.policy.taints import Taint, fault_taints, taint_of
from deviceplugin.kubelet.api import drahealth_pb2 as api
from deviceplugin.kubelet.channel import dial
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import PreparedClaim, PreparedDevice
from deviceplugin.model.health import Fault, HealthMemory, History
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.settings.table import Settings
from tests.dra.test_decisions import GPU, SPLIT

WHOLE = PreparedDevice(name="gpu-3", pool="fabric.a", request="r", type="gpu", atom="GPU-a", uuid="GPU-a")
INSTANCE = replace(WHOLE, type="mig", atom="GPU-a/gi1/ci0", uuid="MIG-1")
OURS = Owners(offered=frozenset({Atom("GPU-a")}))


@contextlib.contextmanager
def watching(rig, version):
    with dial(rig.socket) as channel:
        path = f"/{version}.DRAResourceHealth/NodeWatchResources"
        yield channel.unary_stream(path, None, api.NodeWatchResourcesResponse.FromString)(b"", timeout=45)


def next_with(stream, name, status):
    found = (one for message in stream for one in message.devices if one.device.device_name == name)
    return next(one for one in found if api.HealthStatus.Name(one.health) == status)


def test_both_versions_give_the_reason_and_the_way_back(hopper):
    hopper.prepare(hopper.claim("gpu-2"))
    with watching(hopper, "v1") as new, watching(hopper, "v1alpha1") as old:
        assert next_with(new, "gpu-2", "HEALTHY").device.pool_name == "node"
        hopper.fault("lose", "2")
        for stream in (new, old):
            device = next_with(stream, "gpu-2", "UNHEALTHY")
            assert "no longer answers" in device.message and abs(device.last_updated_time - time.time()) < 60
        hopper.fault("mend", "2")
        assert next_with(new, "gpu-2", "HEALTHY").message == ""


def test_only_a_reconcile_renews_the_health_and_a_stop_ends_the_stream(monkeypatch):
    stream, devices = health_stream.HealthStream(), {("node", "gpu-0"): Health("UNHEALTHY", "é\udcff" * 1000)}
    messages = stream.watch(b"", SimpleNamespace(add_callback=lambda _: None, is_active=lambda: True))
    stream.update(devices)
    (device,) = api.NodeWatchResourcesResponse.FromString(next(messages)).devices
    assert 1000 < len(device.message.encode()) <= 1024
    monkeypatch.setattr(health_stream, "_RENEW_SECONDS", 0)
    stream.update(devices)
    assert next(messages)
    stream.end_streams()
    assert list(messages) == []


def test_a_kubelet_that_connects_to_a_hanging_driver_gets_no_old_health(monkeypatch):
    stream = health_stream.HealthStream()
    stream.update({("node", "gpu-0"): Health("HEALTHY")})
    monkeypatch.setattr(health_stream, "_RENEW_SECONDS", 0)
    threading.Timer(0.1, stream.update, [{("node", "gpu-0"): Health("UNHEALTHY")}]).start()
    messages = stream.watch(b"", SimpleNamespace(add_callback=lambda _: None, is_active=lambda: True))
    (device,) = api.NodeWatchResourcesResponse.FromString(next(messages)).devices
    assert api.HealthStatus.Name(device.health) == "UNHEALTHY"


@pytest.mark.parametrize(
    ("device", "gpus", "owners", "taints", "status", "reason"),
    [
        (WHOLE, [GPU], OURS, {}, "HEALTHY", ""),
        (WHOLE, [GPU], Owners(leaving=OURS.offered), {}, "HEALTHY", ""),
        (WHOLE, [GPU], Owners(elsewhere=OURS.offered), {}, "UNHEALTHY", "taken from DRA"),
        (WHOLE, [], OURS, {}, "UNKNOWN", "does not show"),
        (replace(WHOLE, type="vfio"), [replace(GPU, passed_through=True)], OURS, {}, "UNKNOWN", "passed through"),
        (INSTANCE, [SPLIT], OURS, {Atom("GPU-a", 1): Taint("Xid 48")}, "UNHEALTHY", "Xid 48"),
        (INSTANCE, [SPLIT], OURS, {Atom("GPU-a", 2): Taint("Xid 48")}, "HEALTHY", ""),
        (INSTANCE, [GPU], OURS, {}, "UNHEALTHY", "no longer exists"),
    ],
)
def test_a_prepared_device_is_reported_whether_or_not_it_is_published(device, gpus, owners, taints, status, reason):
    record = PreparedClaim(uid="u", name="ml/c", pods=(), devices=(device,), completed=True)
    have = Allocatable(Inventory(platform="nvml", gpus=tuple(gpus)), Settings(), owners, (record,))
    health = health_of_devices("node", have, Features(), taints)["fabric.a", "gpu-3"]
    assert health.status == status and reason in health.reason


@pytest.mark.parametrize(
    ("state", "setting", "effect"),
    [({"lost": True}, "NoExecute", "NoExecute"), ({"lost": True}, "NoSchedule", "NoSchedule")]
    + [(state, "NoExecute", "NoSchedule") for state in ({"timed_out": True}, {"reset_required": True}, {})],
)
def test_no_pod_is_evicted_for_a_driver_that_hangs_or_does_not_start(state, setting, effect):
    inventory = Inventory(platform="nvml", gpus=(replace(GPU, fault="silent", missing=True, **state),))
    taints = fault_taints(inventory, Settings(lost_gpu_taint=setting), {Atom("GPU-a"): "silent"}, HealthMemory(1))
    assert [taint.effect for taint in taints.values()] == [effect]


@pytest.mark.parametrize("xids", [(79, 119), (119, 79)])
def test_a_gpu_that_has_fallen_off_the_bus_evicts_whatever_other_xid_it_has(xids):
    faults = tuple(Fault(atom="GPU-a", reason=f"Xid {xid}", kind="reset", xid=xid) for xid in xids)
    memory, inventory = HealthMemory(1, gpus={"GPU-a": History(faults=faults)}), Inventory(platform="nvml", gpus=(GPU,))
    (taint,) = fault_taints(inventory, Settings(lost_gpu_taint="NoExecute"), {Atom("GPU-a"): "Xid"}, memory).values()
    assert (taint.value, taint.effect) == ("79", "NoExecute")


def test_the_earlier_fault_of_an_instance_does_not_keep_its_pod_on_a_lost_gpu():
    instance, lost = Atom("GPU-a", 1, 0), Taint("lost", effect="NoExecute")
    assert taint_of(instance, "mig", {instance: Taint("Xid 95"), Atom("GPU-a"): lost}) == lost


def test_eviction_without_taints_is_refused(idle_hopper):
    done = idle_hopper.run("dra", "--lost-gpu-taint", "NoExecute")
    assert done.returncode == 2 and "add --feature-gates NVMLDeviceHealthCheck=true" in done.stderr
