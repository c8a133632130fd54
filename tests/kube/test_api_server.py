"""An API server that sheds load, forgets old versions and drops its watches."""

import contextlib
import os
import socket
import threading
from types import SimpleNamespace

import pytest

from deviceplugin.explain.observe import read_object
from deviceplugin.kube import client as client_module
from deviceplugin.kube import watch
from deviceplugin.kube.api import Inspector
from deviceplugin.kube.client import ApiError
from deviceplugin.model.evidence import Pod, Unknown


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, slept=[])
    clock.sleep = clock.slept.append
    monkeypatch.setattr(client_module, "time", clock)
    return clock


def page(items, more=""):
    return {"metadata": {"resourceVersion": "7", "continue": more}, "items": items}


def test_a_short_retry_after_is_sat_out(server, clock):
    server.answer(200, page([1], "next"))
    server.answer(429, retry_after=1)
    server.answer(200, page([2]))
    assert server.client().items("pods", int) == ([1, 2], "7")
    assert len(clock.slept) == 1 and clock.slept[0] >= 1


@pytest.mark.parametrize("watching", [False, True])
def test_a_long_retry_after_keeps_that_request_alone_from_the_server(server, clock, watching):
    client = server.client()
    server.answer(429, retry_after=8)
    with pytest.raises(ApiError, match="429"):
        list(client.changes("pods", dict, None, "1")) if watching else client.items("pods", dict)
    clock.now = 7.9
    with pytest.raises(ApiError, match="429"):
        client.request("GET", "pods", dict)
    client.request("GET", "nodes", dict)
    clock.now = 12.1
    client.request("GET", "pods", dict)
    assert ([asked.path.partition("?")[0] for asked in server.asked], clock.slept) == (["/pods", "/nodes", "/pods"], [])


def test_a_list_starts_over_when_its_continue_token_has_expired(server):
    for answer in ((200, page([1], "old")), (410,), (200, page([2], "new")), (200, page([3]))):
        server.answer(*answer)
    assert server.client().items("pods", int)[0] == [2, 3]
    assert [asked.query.get("continue") for asked in server.asked] == [None, "old", None, "new"]


def test_watches_end_at_different_times_and_an_expired_one_says_so(server):
    client = server.client()
    for _ in range(6):
        server.answer(200, {"type": "ERROR", "object": {"code": 410}})
        with pytest.raises(ApiError) as raised:
            list(client.changes("pods", dict, None, "1"))
        assert raised.value.code == 410
    assert len({asked.query["timeoutSeconds"] for asked in server.asked}) > 1


def test_only_a_status_that_names_the_object_means_that_it_is_absent(server):
    """A server that lacks the whole API answers 404 too."""
    client = server.client()
    server.answer(404, {"message": "gone", "details": {"name": "a"}})
    assert read_object(client, "resourceclaims", dict, "a") is None
    for body in ({"message": 'no resource for "a"', "details": {}}, "404 page not found"):
        server.answer(404, body)
        with pytest.raises(ApiError, match="404"):
            read_object(client, "resourceclaims", dict, "a")


def test_the_kernel_probes_a_silent_connection(server):
    (client := server.client()).request("GET", "version", dict)
    options = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as one:
            if (one.getsockname()[1:], one.getpeername()[1:]) == ((server.asked[0].port,), (server.server_port,)):
                options.append(one.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
                options.append(one.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE))
    del client  # not before, or its connection would close
    assert options == [1, 30]


def test_a_watch_lists_again_and_backs_off_at_its_own_pace(monkeypatch):
    """An expired watch keeps what it knew. Any other failure makes it unknown."""
    waits, states = [], []
    lists = iter([{}, *[None] * 9])

    def list_all():
        if next(lists) is None:
            raise ApiError("away")
        return {}, "1"

    def changes(_version):
        raise ApiError("expired", code=410)

    def sleep(seconds):
        waits.append(seconds)
        states.append(followed.objects)
        if len(waits) == 10:
            raise SystemExit

    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: 0, sleep=sleep))
    monkeypatch.setattr(watch, "threading", SimpleNamespace(Event=threading.Event, Thread=lambda **_: idle))
    idle = SimpleNamespace(start=lambda: None)
    followed = watch.Watch(list_all, changes, lambda: None)
    with pytest.raises(SystemExit):
        followed._run()
    assert states == [{}, *[Unknown("away")] * 9]
    assert waits[0] < 1 and all(5 <= seconds <= 15 for seconds in waits[5:]) and len(set(waits[5:])) == 5


@pytest.mark.parametrize(("as_node", "user"), [(True, "system:node:gpu-1"), (False, None)])
def test_only_requests_about_pods_are_made_as_the_node_even_after_a_new_token(server, as_node, user):
    server.client()
    api = Inspector(str(server.kubeconfig), "gpu-1", as_node=as_node)
    server.client({"token": "renewed"})
    server.answer(200, {"metadata": {}})
    server.answer(200, page([]))
    api.checked_pods()
    api.evict(Pod("uid", "ml/job", "Running", False, None, ()))
    api.privileged_pods()
    server.answer(200, {"type": "BOOKMARK", "object": {"metadata": {}}})
    list(api.pods.changes("7"))
    assert [(asked.token, asked.impersonates) for asked in server.asked] == [
        ("renewed", None),
        *[("renewed", user)] * 4,
    ]


def test_a_pod_has_the_claim_that_the_scheduler_made_for_its_extended_resources(server):
    server.client()
    mappings = [{"containerName": "model", "resourceName": "nvidia.com/gpu", "requestName": name} for name in "ab"]
    pod = {
        "metadata": {"namespace": "ml", "name": "job"},
        "spec": {"containers": [{"name": "model"}, {"name": "proxy"}]},
        "status": {"extendedResourceClaimStatus": {"resourceClaimName": "job-x7", "requestMappings": mappings}},
    }
    server.answer(200, {"type": "ADDED", "object": pod})
    ((_, found, _),) = Inspector(str(server.kubeconfig), "gpu-1").pods.changes("7")
    assert (found.claims, found.claim_containers) == (("ml/job-x7",), (("ml/job-x7", "model"),))


def test_a_watch_of_pods_reads_their_containers_and_the_empty_pod_of_a_bookmark(server):
    server.client()
    pods = Inspector(str(server.kubeconfig), "gpu-1").pods
    spec = {
        "initContainers": [{"name": "setup", "resources": {}}],
        "containers": [{"name": "model", "resources": {"claims": [{"name": "gpu"}]}}, {"name": "proxy"}],
        "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}],
    }
    status = {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "job-gpu-x7"}]}
    metadata = {"namespace": "ml", "name": "job"}
    server.answer(200, {"type": "ADDED", "object": {"metadata": metadata, "spec": spec, "status": status}})
    ((_, pod, _),) = pods.changes("7")
    assert (pod.claim_containers, pod.init_containers) == ((("ml/job-gpu-x7", "model"),), ("setup",))

    empty = {"metadata": {"resourceVersion": "9"}, "spec": {"containers": None}, "status": {}}
    server.answer(200, {"type": "BOOKMARK", "object": empty})
    assert [(change, version) for change, _, version in pods.changes("8")] == [("BOOKMARK", "9")]
