"""`/healthz`, `/readyz` and `/metrics`."""

import contextlib
import socket
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest

from deviceplugin.daemon.http_server import METRICS_TYPE, Reply, Server
from deviceplugin.errors import GpuplugError, describe

_STALLED_SECONDS = 120  # far above the slowest reconcile, in which every source times out
_BACKLOG = 4096  # these cost us no descriptor, and a probe that finds the queue full loses a second


def serve_http(
    address: str, registry: CollectorRegistry, heartbeat: Callable[[], float], not_ready: Callable[[], str | None]
) -> Server:
    """`heartbeat` tells when the main loop last turned, on the monotonic clock."""
    ProcessCollector(registry=registry)

    def stalled() -> str | None:
        age = time.monotonic() - heartbeat()
        return f"the main loop has not turned for {age:.0f} s" if age > _STALLED_SECONDS else None

    def unready() -> str | None:
        return stalled() or not_ready()

    # Without it, a plugin that has lost its driver looks like one on a node that has no GPU.
    Gauge("gpuplug_ready", "1 while /readyz answers 200", registry=registry).set_function(lambda: not unready())
    probes = {"/healthz": lambda: _probe(stalled()), "/readyz": lambda: _probe(unready())}
    server = Server(_listen(address), probes)
    server.add_routes({"/metrics": lambda: Reply(200, generate_latest(registry), METRICS_TYPE)})
    server.start()
    return server


def _probe(problem: str | None) -> Reply:
    return Reply.text(503 if problem else 200, problem or "ok")


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(listener.close)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if listener.family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            # A connection reaches us with its first bytes, so a probe is answered before it can be pushed out.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
            listener.bind((host, int(port)))
            listener.listen(_BACKLOG)
            on_failure.pop_all()
    except (OSError, OverflowError) as error:
        raise GpuplugError(
            f"cannot listen on {address}: {describe(error)}", "choose another --metrics-address"
        ) from None
    return listener
