"""The kubelet's sockets, as strict as the real ones."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from deviceplugin.kubelet import evidence
from deviceplugin.kubelet.channel import dial
from deviceplugin.model.evidence import PodResourcesView
from tests.support.node import Cluster


@pytest.fixture
def kubelet(make_node):
    return Cluster(make_node("empty").folder)


@pytest.mark.parametrize("refusals", [3, 4])
def test_pod_resources_is_asked_again_past_its_limiter(kubelet, refusals):
    left = [True] * refusals

    def limited(_request, context):
        if left and left.pop():
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        return b""

    kubelet._list = limited
    kubelet.start()
    view = evidence.pod_resources_view(str(kubelet.pod_resources_socket))
    kubelet.stop()
    assert isinstance(view, PodResourcesView) if refusals == 3 else "rejected by rate limit" in view.why


def test_a_reply_that_is_too_large_is_not_blamed_on_a_busy_client(kubelet):
    calls = []
    kubelet._list = lambda *_: calls.append(1) or bytes(17 << 20)
    kubelet.start()
    why = evidence.pod_resources_view(str(kubelet.pod_resources_socket)).why
    kubelet.stop()
    assert "larger than 16 MiB" in why and "busy client" not in why and len(calls) == 1


def test_a_missing_pod_resources_socket_is_named_with_its_own_setting(tmp_path):
    why = evidence.pod_resources_view(f"{tmp_path}/moved.sock").why
    assert f"{tmp_path}/moved.sock" in why and "--pod-resources-socket" in why


def test_the_authority_is_localhost_and_no_path(kubelet):
    path, sent = str(kubelet.pod_resources_socket), b""
    with socket.socket(socket.AF_UNIX) as listener, dial(path) as channel, ThreadPoolExecutor(1) as pool:
        listener.settimeout(20)
        listener.bind(path)
        listener.listen()
        pool.submit(channel.unary_unary("/v1.PodResourcesLister/List"), b"", timeout=20)
        with listener.accept()[0] as connection:
            connection.sendall(b"\0\0\0\4\0\0\0\0\0")  # an empty SETTINGS frame
            while b"application/grpc" not in sent and (more := connection.recv(4096)):
                sent += more
    assert b"localhost" in sent and b"pod-resources.sock" not in sent
