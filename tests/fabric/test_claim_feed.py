"""The controller lists the cluster's claims once, whatever fails afterwards."""

import contextlib
from types import SimpleNamespace

import pytest

from deviceplugin.fabric import claim_feed
from deviceplugin.fabric.claim_feed import ClaimFeed
from deviceplugin.fabric.claims import FabricClaims
from deviceplugin.kube.client import ApiError
from deviceplugin.simulation.kubelet import wait_for
from tests.fabric.test_leader import lead
from tests.fabric.test_writes import allocate, fabric_claim


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(claim_feed, "time", clock)
    return clock


@pytest.fixture
def feed(api, clock):
    """Its watches end as soon as they have nothing more to tell."""
    api._changes_after = lambda store, version: iter(store.changes[version:])
    return ClaimFeed(FabricClaims(api.client))


def lists(api):
    return sum("resourceclaims?limit=500" in target for _, target in api.requests)


def add_other(api, name, **status):
    with api.changed:
        api.objects["resourceclaims"].put({"metadata": {"namespace": "x", "name": name}, "status": status}, create=True)
        api.changed.notify_all()


def nodes(claims):
    return [device.node for claim in claims.values() for device in claim.devices]


def start_over(feed, clock, times, seconds):
    """As a Watch does after each failure."""
    for _ in range(times):
        with contextlib.suppress(ApiError):
            list(feed.changes(feed.current()[1]))
        clock.now += seconds


@pytest.mark.parametrize("code", [403, 429, 500])
def test_a_watch_that_fails_is_resumed_and_what_it_missed_is_known_first(api, feed, clock, code):
    allocate(api, "a")
    assert nodes(feed.current()[0]) == ["a"]
    api.refuse = lambda _method, target: code if "watch=1" in target else None
    allocate(api, "b")
    api.requests.clear()
    start_over(feed, clock, 3, 1000)
    with pytest.raises(ApiError, match=str(code)):
        feed.current()
    api.refuse = lambda *_: None
    assert nodes(feed.current()[0]) == ["b"]
    api.objects["resourceclaims"].delete("ml", "c")
    assert (feed.current()[0], lists(api)) == ({}, 0)


@pytest.mark.parametrize("fault", ["expired watch", "failing list", "unreadable claim"])
def test_where_only_a_list_will_do_it_comes_ever_more_rarely(api, feed, clock, fault):
    if fault == "unreadable claim":
        feed.current()
        add_other(api, "odd", reservedFor=3)
    else:
        refused, code = ("watch=1", 410) if fault == "expired watch" else ("limit=500", 504)
        api.refuse = lambda _method, target: code if refused in target else None
    start_over(feed, clock, 30, 10)
    assert 3 < lists(api) <= 9

    api.refuse = lambda *_: None
    api.objects["resourceclaims"].delete("x", "odd")
    allocate(api, "a")
    clock.now += 300
    assert nodes(feed.current()[0]) == ["a"]


def test_an_outage_does_not_delay_the_list_after_it(api, feed, clock):
    api.refuse = lambda *_: 503
    start_over(feed, clock, 5, 0)
    api.refuse = lambda *_: None
    assert (feed.current()[0], lists(api)) == ({}, 1)


def test_after_a_restore_from_a_backup_the_claims_are_listed_again(api, feed, clock):
    allocate(api, "a")
    feed.current()
    store, clock.now = api.objects["resourceclaims"], 10
    store.items.clear()
    store.changes.clear()
    assert feed.current()[0] == {}


def test_other_claims_cause_neither_a_reconcile_nor_a_request_and_are_not_kept(api):
    wakes = []
    leader = lead(api, wake=lambda: wakes.append(1))
    wait_for(lambda: sum("watch=1" in target for _, target in api.requests) == 3, "the three watches")
    before = leader._claim_watch.objects
    for number in range(100):
        result = {"request": "r", "driver": "gpu.nvidia.com", "pool": "node", "device": f"gpu-{number}"}
        add_other(api, f"other-{number}", allocation={"devices": {"results": [result]}})
    with api.changed:
        api.objects["resourceclaims"].put(fabric_claim("a"), create=True)
        api.changed.notify_all()
    wait_for(lambda: leader._claim_watch.objects != before, "the fabric's claim")
    for _ in range(3):
        leader.reconcile()
    assert (nodes(leader._claim_watch.objects), lists(api)) == (["a"], 1)
    assert len(wakes) < 10 and not [target for _, target in api.requests if "other-" in target]
