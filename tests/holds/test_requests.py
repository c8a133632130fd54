"""What the commands make of flags and a status, with no agent."""

import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.agent.client import assignments_text
from deviceplugin.agent.forecast import foresee, keeps_pods_off
from deviceplugin.errors import GpuplugError
from deviceplugin.holds import specs
from deviceplugin.holds.cordons import cordon_id
from deviceplugin.holds.requests import attributed, changed, check_request
from deviceplugin.kube.client import FullMetadata
from deviceplugin.kube.holds import GpuHold
from deviceplugin.model.assignments import Assignment, id_problem
from deviceplugin.model.limits import Limits
from deviceplugin.model.status import SHARED_HOLDS, AssignmentStatus, Blocker, GpuStatus, PodStatus, Status

LIMITS = Limits(cpus="0-3", memory=64 << 30, hugepages=((1 << 30, 8),))
EARLIER = Assignment(id="a", devices=("GPU-0",), if_busy="wait", env={"A": "b"}, limits=LIMITS, reason="r", queue=True)


def gpu(index, **fields):
    idle = {"name": None, "fault": None, "holds": (), "pods": (), "processes": ()}
    return GpuStatus(id=f"GPU-{index}", index=str(index), owners={f"GPU-{index}": "kubernetes"}, **idle | fields)


def shown(name, *atoms, state="waiting", **fields):
    return AssignmentStatus(id=name, binding="hold", generation="", source="f", atoms=atoms, state=state, **fields)


def store_with(**fields):
    return SimpleNamespace(status=Status(version=1, **fields), user="me", gone="", check=id, source=lambda _: "f")


def test_a_change_keeps_what_is_not_given():
    """Naming the GPUs again states the older options anew, as it did in the first release."""
    request = Assignment(id="a", devices=(), expires_after=60, limits=Limits(cpus="4"))
    kept = changed(EARLIER, request, {"expires_after", "cpus"})
    assert kept == replace(EARLIER, expires_after=60, limits=replace(LIMITS, cpus="4"))
    again = Assignment(id="a", devices=("GPU-0",))
    assert changed(EARLIER, again, {"gpus"}) == replace(again, reason="r", queue=True)


def test_an_end_that_has_passed_is_refused():
    store = store_with(assignments=(shown("a", "GPU-0", state="bound", bound_at=time.time() - 7200),))
    check_request(store, replace(EARLIER, expires_after=3 * 3600))
    with pytest.raises(GpuplugError, match="counts from the bind"):
        check_request(store, replace(EARLIER, expires_after=3600))


def test_an_older_agent_gets_no_new_key():
    plain = Assignment(id="a", devices=("GPU-0",))
    assert attributed(store_with(), plain, None) == plain
    with pytest.raises(GpuplugError, match="which --for needs"):
        attributed(store_with(), replace(plain, expires_after=1), None)


def test_a_request_reads_back_from_a_file_and_from_an_object():
    request = replace(EARLIER, env={}, expires_after=5400, cordon=True, reason='a: "b" #\n\U0001f600', generation="1")
    request = attributed(store_with(capabilities=(SHARED_HOLDS,)), request, None)
    (from_file,), _ = parse_assignments(assignments_text(request), "f")
    assert from_file.requested_at == pytest.approx(request.requested_at, abs=1e-3)
    from_object = specs.request_of(GpuHold(FullMetadata(name="a"), specs.spec_of(request, "node")))
    for found in (from_file, from_object):
        assert replace(found, source="", digest="", generation="1", requested_at=request.requested_at) == request


def test_each_gpu_of_each_node_has_its_own_cordon():
    nodes = "", "a", "a.b", "a-b", "x" * 253, "x" * 252, "x" * 42 + ".y"
    ids = {cordon_id(node, gpu_id) for node in nodes for gpu_id in ("tegra", "GPU-0")}
    assert len(ids) == 2 * len(nodes) and not any(map(id_problem, ids))


@pytest.mark.parametrize(
    ("reasons", "is_done"),
    [
        (["PodsHoldDevices"], True),
        ([], False),
        (["PodsHoldDevices", "PluginNotAcknowledged"], False),
        (["PodsHoldDevices", "CheckpointUnreadable"], False),
        (["SomethingNew"], False),
    ],
)
def test_a_cordon_counts_only_once_the_withdrawal_is_known(reasons, is_done):
    assert keeps_pods_off(shown("a", "GPU-0", waiting_for=tuple(Blocker(r, "") for r in reasons))) == is_done


def test_the_forecast_of_a_count():
    gpus = gpu(0), gpu(1, pods=(PodStatus("ml/a", ("GPU-1",)),)), gpu(2, fault="Xid 79"), gpu(3), gpu(4, processes=(7,))
    status = Status(version=1, gpus=gpus, assignments=(shown("first", "GPU-3", queue_position=1),))
    one, two = (Assignment(id="a", devices=(), count=count) for count in (1, 2))
    assert foresee(one, status).steps == ("pick 1 of the idle GPUs 0",)
    assert foresee(replace(two, queue=True), status).steps == ("queue, since 1 of 5 GPUs are idle",)
    for request in (two, replace(two, count=6, queue=True)):
        with pytest.raises(GpuplugError, match="too-few-idle"):
            foresee(request, status)
    with pytest.raises(GpuplugError, match="cannot tell"):
        foresee(one, replace(status, gpus=(gpu(0, pods=None),)))


def test_the_forecast_of_the_queue():
    """A plain request is refused for a queued one, a queued one comes after it, and a cordon passes it."""
    status = Status(version=1, gpus=(gpu(0),), assignments=(shown("first", "GPU-0", queue_position=1),))
    plain = Assignment(id="a", devices=("GPU-0",))
    with pytest.raises(GpuplugError, match="first is queued for"):
        foresee(plain, status)
    assert foresee(replace(plain, queue=True), status).steps == ("queue behind hold first",)
    assert not foresee(replace(plain, cordon=True), status).queued
