"""`/metrics/gpus` and `/stats`, and the socket at which `top` asks on the node itself."""

import contextlib
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from deviceplugin.agent.stats.service import StatsService
from deviceplugin.daemon.http_server import METRICS_TYPE, Reply, Routes, Server
from deviceplugin.errors import describe
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.stats import STATS_ROUTE, NodeStats

log = logging.getLogger(__name__)


def stats_routes(service: StatsService) -> Routes:
    def reply(encode: Callable[[NodeStats], bytes], content_type: str) -> Reply:
        stats = service.stats()
        return Reply(200, encode(stats), content_type) if stats else Reply.text(503, "the agent is starting")

    return {
        "/metrics/gpus": lambda: reply(_exposition, METRICS_TYPE),
        STATS_ROUTE: lambda: reply(msgspec.json.encode, "application/json"),
    }


def _exposition(stats: NodeStats) -> bytes:
    from deviceplugin.agent.stats.exposition import render  # An agent that nobody scrapes does not load it.

    return render(stats)


class StatsSocket:
    """Open to every user of the node, like the status."""

    def __init__(self, path: Path, answer: Callable[[], Reply]) -> None:
        self._path, self._answer = path, answer
        self._server: Server | None = None
        self._problems = ChangeLog(log)

    def ensure(self) -> None:
        """Listens again if the socket has been removed. A failure costs only `top`, so it is logged and no more."""
        if self._server and os.path.exists(self._path):
            return
        try:
            listener = self._listen()
        except OSError as error:
            self._problems.log([f"`gpuplug top` cannot ask the agent at {self._path}: {describe(error)}"])
            return
        self._problems.log([])
        if self._server:
            self._server.replace_listener(listener)
        else:
            self._server = Server(listener, probes={})
            self._server.add_routes({STATS_ROUTE: self._answer})
            self._server.start()

    def _listen(self) -> socket.socket:
        self._path.unlink(missing_ok=True)
        with contextlib.ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(os.fspath(self._path))
            self._path.chmod(0o666)
            listener.listen()
            on_failure.pop_all()
        return listener

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
