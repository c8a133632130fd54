"""gRPC over the kubelet's Unix sockets."""

import os
import socket
import struct
import time
from collections.abc import Callable
from typing import Protocol
from urllib.parse import quote

import grpc

MAX_SOCKET_PATH = 107
MAX_REPLY_BYTES = 16 << 20
Handler = Callable[[bytes, grpc.ServicerContext], bytes]


class Meter(Protocol):
    """Receives what the gRPC servers measure. It spares them the import of Prometheus."""

    def answered(self, method: str, seconds: float) -> None: ...

    def registered(self, resource: str) -> None: ...


def address(path: str) -> str:
    return f"unix:{quote(os.path.abspath(path))}"


def dial(path: str) -> grpc.Channel:
    options = [
        ("grpc.default_authority", "localhost"),  # strict servers reject a path here
        ("grpc.use_local_subchannel_pool", 1),  # the shared pool remembers failures and backs off for seconds
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ]
    return grpc.insecure_channel(address(path), options)


def is_too_large(error: grpc.RpcError) -> bool:
    """Whether we refused the reply for its size. gRPC gives that the same code as a server's rate limit."""
    return error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in (error.details() or "")


def listener_pid(path: str) -> int | None:
    """Who listens on a socket: None if nobody does, 0 if they are outside our PID namespace.

    Raises OSError where that cannot be found out.
    """
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(1)
        try:
            client.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            return None
        credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return int(struct.unpack("3i", credentials)[0])


def timed(handler: Handler, method: str, meter: Meter | None) -> Handler:
    if meter is None:
        return handler

    def measured(data: bytes, context: grpc.ServicerContext) -> bytes:
        started = time.perf_counter()
        try:
            return handler(data, context)
        finally:
            meter.answered(method, time.perf_counter() - started)

    return measured
