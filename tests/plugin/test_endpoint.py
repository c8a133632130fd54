import logging
import socket

import grpc
import pytest

from deviceplugin.errors import BadInputError
from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.model.sharing import Replication, Sharing
from deviceplugin.plugin import endpoint, service
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import SimulatedKubelet, wait_for

A, B = Gpu(id="GPU-a", index="0", numa=0), Gpu(id="GPU-b", index="1")


def resource(kubelet, gpus=(A, B), **settings):
    return offer(
        Inventory(platform="nvml", gpus=gpus), Settings(kubelet_socket=str(kubelet.socket), **settings), EVERYTHING
    )[0]


@pytest.fixture
def kubelet(make_node):
    kubelet = SimulatedKubelet(make_node("wsl").folder / "device plugins")  # a name that a URL must escape
    kubelet.start()
    yield kubelet
    kubelet.stop()


@pytest.fixture
def serve(kubelet, monkeypatch):
    """Starts endpoints that no file event wakes, so that their timer alone has to notice."""
    monkeypatch.setattr(endpoint, "_RESYNC_SECONDS", 0.05)
    started = []

    def start(instance="one", **settings):
        started.append(endpoint.Endpoint(resource(kubelet, **settings), instance))
        return started[-1]

    yield start
    for one in started:
        one.stop()


def test_registration(kubelet, serve):
    """The kubelet gets the options, NUMA node 0 as a topology, a preference and an empty pre-start answer."""
    serve()
    plugin = kubelet.plugin()
    assert plugin.options == api.DevicePluginOptions(get_preferred_allocation_available=True)
    assert [(d.ID, [n.ID for n in d.topology.nodes]) for d in plugin.devices] == [("GPU-a", [0]), ("GPU-b", [])]
    assert plugin.prefer(["GPU-a", "GPU-b"], 1, required=("GPU-b",)) == ["GPU-b"]
    assert plugin.call("PreStartContainer", api.Empty(), api.Empty) == api.Empty()


def test_withdrawal(kubelet, serve):
    """A withdrawn GPU leaves the list and is refused at once, even if the same request was answered before."""
    served = serve()
    plugin = kubelet.plugin()
    plugin.allocate(["GPU-a"])
    served.update(resource(kubelet, (B,)))
    with pytest.raises(grpc.RpcError, match="does not offer GPU-a"):
        plugin.allocate(["GPU-a"])
    wait_for(lambda: plugin.healthy == ["GPU-b"])
    assert kubelet.registrations == 1


def test_a_changed_list_is_sent_again(kubelet, serve, monkeypatch):
    """Each list has the kubelet write its checkpoint, which mends a write that overtook a newer one."""
    monkeypatch.setattr(service, "_REPEAT_SECONDS", 0.01)
    lists = []
    kubelet.on_list = lambda: lists.append(kubelet.plugin().healthy)
    served = serve()
    wait_for(lambda: lists)
    served.update(resource(kubelet, (B,)))
    wait_for(lambda: len(lists) >= 3)
    served.update(resource(kubelet, ()))
    wait_for(lambda: len(lists) >= 5)
    assert lists == [["GPU-a", "GPU-b"], ["GPU-b"], ["GPU-b"], [], []]


def test_fresh_annotation_keys(kubelet, serve):
    """Two equal requests never share an annotation key."""
    serve(device_list_strategy=("cdi-annotations",))
    assert len({key for _ in range(2) for key in kubelet.plugin().allocate(["GPU-a"]).annotations}) == 2


def test_several_containers(kubelet, serve):
    """Each container of a request gets its own answer, in order."""
    serve()
    request = api.AllocateRequest(container_requests=[{"devices_ids": ["GPU-b"]}, {"devices_ids": ["GPU-a"]}])
    responses = kubelet.plugin().call("Allocate", request, api.AllocateResponse).container_responses
    assert [response.envs["NVIDIA_VISIBLE_DEVICES"] for response in responses] == ["GPU-b", "GPU-a"]


def test_replicas_of_one_gpu_are_logged(kubelet, serve, caplog):
    """A container that asks for two replicas and gets one GPU shows in the log; one that gets two GPUs does not."""
    caplog.set_level(logging.INFO)
    serve(sharing=Sharing("time-slicing", replications=(Replication("nvidia.com/gpu", 2),)))
    for ids in (["GPU-a::0", "GPU-b::0"], ["GPU-a::0", "GPU-a::1"]):
        kubelet.plugin().allocate(ids)
    assert [line for line in caplog.messages if "replicas" in line] == [
        "a container gets 2 replicas of nvidia.com/gpu on only 1 device(s)"
    ]


def test_refused_registration(kubelet, serve, caplog):
    """A kubelet that refuses is quoted, and asked again until it accepts."""
    accept, refusals = kubelet._register, [1, 2]

    def register(data, context):
        if refusals and refusals.pop():
            context.abort(grpc.StatusCode.UNKNOWN, "device plugin already connected")
        return accept(data, context)

    kubelet.stop()
    kubelet._register = register
    kubelet.start()
    serve()
    assert kubelet.plugin().healthy == ["GPU-a", "GPU-b"]
    assert caplog.text.count("device plugin already connected") == 1


def test_sockets_of_others(kubelet, serve):
    """A dead predecessor's socket is cleared; a live one's, and another plugin's, stay even after we stop."""
    for name in ("gpuplug-dead-gpu-1.sock", "other-plugin.sock"):
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(kubelet.folder / name))
    serve("old")
    kubelet.plugin()
    new = serve("new")
    wait_for(lambda: new.connected)
    new.stop()
    left = {"kubelet.sock", "other-plugin.sock", "old"}
    wait_for(lambda: {instance_of(path.name) for path in kubelet.folder.glob("*.sock")} == left)


def instance_of(socket_name):
    return socket_name.split("-")[1] if socket_name.startswith("gpuplug-") else socket_name


def called(kubelet):
    """The instance that registered last."""
    return instance_of(kubelet.plugin().request.endpoint)


def test_a_kubelet_that_refuses_known_socket_paths(kubelet, serve):
    """As from 1.37, but it never forgets one. Each way of losing the registration still ends in a new one."""
    accept, known = kubelet._register, set()

    def register(data, context):
        if (name := api.RegisterRequest.FromString(data).endpoint) in known:
            context.abort(grpc.StatusCode.UNKNOWN, "device plugin already connected")
        known.add(name)
        return accept(data, context)

    def delete_socket():
        (kubelet.folder / kubelet.plugin().request.endpoint).unlink()

    def pass_by():
        other = serve("other")
        wait_for(lambda: other.connected)
        wait_for(lambda: "other" in seen)
        other.stop()

    kubelet.stop()
    kubelet._register = register
    kubelet.start()
    served, seen = serve(), set()
    watch_peers(served, seen)
    for cause in (lambda: kubelet.plugin().close(), delete_socket, pass_by):
        wait_for(lambda: served.connected)
        before = kubelet.plugin()
        cause()
        wait_for(lambda before=before: kubelet.plugin() is not before and called(kubelet) == "one")
        assert kubelet.plugin().allocate(["GPU-a"]).envs


def watch_peers(served, seen):
    """Collects the peers that an endpoint has noticed."""
    look = served._sockets.peers

    def peers():
        seen.update(found := look())
        return found

    served._sockets.peers = peers


def test_the_survivor_registers_again_and_closes_nothing(kubelet, serve):
    """The end of a stream would make the kubelet drop the resource. tests/e2e tries this on real ones."""
    old = serve("old")
    wait_for(lambda: old.connected)
    new = serve("new")
    wait_for(lambda: new.connected)
    first = kubelet.plugin()

    old.stop()

    wait_for(lambda: kubelet.plugin() is not first)
    new.update(resource(kubelet, (B,)))
    wait_for(lambda: first.healthy == kubelet.plugin().healthy == ["GPU-b"])
    assert (called(kubelet), kubelet.registrations) == ("new", 3)


def test_a_peer_that_was_killed_before_it_was_seen(kubelet, serve):
    """It may have registered, and then the kubelet would call its dead socket for ever."""
    served = serve()
    wait_for(lambda: served.connected)
    first, left = kubelet.plugin(), kubelet.folder / "gpuplug-killed-gpu-1.sock"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(left))

    wait_for(lambda: kubelet.plugin() is not first)
    assert (called(kubelet), kubelet.registrations, left.exists()) == ("one", 2, False)


def test_a_crash_loop_beside_a_plugin_does_not_use_up_its_threads(kubelet, serve):
    served, seen = serve(), set()
    watch_peers(served, seen)
    for name in (f"crash{number}" for number in range(9)):
        wait_for(lambda: served.connected and called(kubelet) == "one")
        other = serve(name)
        wait_for(lambda name=name, other=other: other.connected and name in seen)
        other.stop()
    wait_for(lambda: called(kubelet) == "one")
    assert kubelet.plugin().allocate(["GPU-a"]).envs


def test_folder_too_long(tmp_path):
    """A folder in which no socket name fits is a bad setting, not an endless retry."""
    with pytest.raises(BadInputError, match="--kubelet-socket"):
        endpoint.Endpoint(resource(SimulatedKubelet(tmp_path / ("x" * 80))), "one")
