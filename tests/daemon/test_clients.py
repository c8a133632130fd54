"""The metrics port is open to everybody."""

import contextlib
import http.client
import os
import socket
import threading
import time

import pytest
from prometheus_client import CollectorRegistry, Gauge

from deviceplugin.daemon.http_server import Reply
from deviceplugin.daemon.probes import serve_http
from deviceplugin.simulation.kubelet import wait_for


class Port:
    def __init__(self, stack):
        self._stack, self.registry = stack, CollectorRegistry()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = probe.getsockname()
        self.server = serve_http(f"127.0.0.1:{self.address[1]}", self.registry, time.monotonic, lambda: None)

    def send(self, data, source="127.0.0.1"):
        client = self._stack.enter_context(socket.create_connection(self.address, 10, (source, 0)))
        client.sendall(data)
        return client

    def get(self, path):
        return status_of(self.send(f"GET {path} HTTP/1.1\r\n\r\n".encode()))


def status_of(client):
    with contextlib.closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        response.read()
        return response.status


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.fixture
def port():
    with contextlib.ExitStack() as stack:
        yield Port(stack)


def test_slow_clients_take_few_descriptors_and_displace_only_their_own_host(port):
    before, threads = descriptors(), threading.active_count()
    neighbour = port.send(b"GET /metrics HTTP/1.1\r\n", source="127.0.0.2")
    slow = [port.send(b"GET /metr") for _ in range(200)]
    assert port.get("/healthz") == port.get("/metrics") == 200
    assert descriptors() - before - len(slow) < 50
    assert threading.active_count() - threads < 10
    neighbour.sendall(b"\r\n")
    assert status_of(neighbour) == 200


def test_a_probe_is_answered_while_scrapes_hang_and_those_share_their_work(port):
    may_go_on, scrapes = threading.Event(), []
    slow = Gauge("slow", "", registry=port.registry)
    slow.set_function(lambda: scrapes.append(1) or may_go_on.wait(20))
    first = port.send(b"GET /metrics HTTP/1.1\r\n\r\n")
    wait_for(lambda: scrapes, "the first scrape")
    others = [port.send(b"GET /metrics HTTP/1.1\r\n\r\n") for _ in range(10)]
    assert port.get("/healthz") == port.get("/readyz") == 200
    may_go_on.set()
    assert {status_of(client) for client in (first, *others)} == {200}
    assert len(scrapes) == 2


def test_a_scraper_that_does_not_read_delays_nobody(port):
    Gauge("large", "x" * (8 << 20), registry=port.registry)
    stalled = port.send(b"GET /metrics HTTP/1.1\r\n\r\n")
    stalled.recv(1, socket.MSG_PEEK)
    assert port.get("/healthz") == port.get("/metrics") == 200
    assert status_of(stalled) == 200


@pytest.mark.parametrize(
    ("data", "code"),
    [(b"\x16\x03\x01\n\n", 400), (b"POST /healthz HTTP/1.1\r\n\r\n", 501), (b"x" * ((64 << 10) + 1), 431)],
    ids=["no HTTP", "another method", "endless"],
)
def test_a_bad_request_gets_its_code(port, data, code):
    assert status_of(port.send(data)) == code
    assert port.get("/healthz?verbose") == 200


def test_a_metric_that_fails_ends_only_its_scrape(port):
    Gauge("broken", "", registry=port.registry).set_function(lambda: 1 / 0)
    assert [port.get(path) for path in ("/metrics", "/metrics", "/healthz")] == [500, 500, 200]


def test_a_route_that_hangs_delays_neither_the_metrics_nor_a_probe(port):
    asked, may_answer = threading.Event(), threading.Event()

    def hang():
        asked.set()
        may_answer.wait()
        return Reply.text(200, "late")

    port.server.add_routes({"/slow": hang})
    waiting = port.send(b"GET /slow HTTP/1.1\r\n\r\n")
    assert asked.wait(20)
    assert [port.get("/metrics"), port.get("/healthz")] == [200, 200]
    may_answer.set()
    assert status_of(waiting) == 200
