"""The socket at which `top` asks the agent."""

import socket
import tempfile
from pathlib import Path

import pytest

from deviceplugin.agent.stats.routes import StatsSocket
from deviceplugin.daemon.http_server import Reply


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory(prefix="gp-") as folder:
        yield Path(folder, "stats.sock")


def answer(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(20)
        client.connect(str(path))
        client.sendall(b"GET /stats HTTP/1.1\r\n\r\n")
        with client.makefile("rb") as reply:
            return reply.read().partition(b"\r\n\r\n")[2]


def test_it_replaces_a_killed_agents_socket_is_open_to_all_and_comes_back_when_it_is_removed(path):
    with socket.socket(socket.AF_UNIX) as old:
        old.bind(str(path))
    served = StatsSocket(path, lambda: Reply(200, b"{}"))
    served.ensure()
    assert (answer(path), path.stat().st_mode & 0o777) == (b"{}", 0o666)
    path.unlink()
    served.ensure()
    assert answer(path) == b"{}"
    served.remove()
    assert not path.exists()


def test_a_socket_that_cannot_be_made_is_logged_once_and_stops_nothing(path, caplog):
    served = StatsSocket(path.with_name("x" * 120), lambda: Reply(200, b"{}"))
    served.ensure()
    served.ensure()
    assert ["path too long" in message for message in caplog.messages] == [True]
