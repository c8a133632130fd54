"""Streams the devices' health to the kubelet.

The kubelet calls a status unknown once it is 30 s old. Only a reconcile renews it, so a driver that hangs does not go
on calling its devices healthy.
"""

import threading
import time
from collections.abc import Iterator, Mapping

import grpc

from deviceplugin.dra.policy.health import Address, Health
from deviceplugin.kubelet.api import drahealth_pb2
from deviceplugin.parsing.text import cut_to_bytes

HEALTH_SERVICES = "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"  # the first from Kubernetes 1.37
_RENEW_SECONDS = 8
_MAX_MESSAGE_BYTES = 1024


class HealthStream:
    """The reconcile calls `update`, and each call of the kubelet runs `watch` on a worker thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._devices: Mapping[Address, Health] | None = None
        self._message: bytes | None = None
        self._number = 0  # of the message
        self._sent_at = 0.0
        self._generation = 0  # a stream ends when this rises

    def update(self, devices: Mapping[Address, Health]) -> None:
        now = time.monotonic()
        if devices == self._devices and now - self._sent_at < _RENEW_SECONDS:
            return
        with self._changed:
            self._devices, self._sent_at = devices, now
            self._message, self._number = _encode(devices), self._number + 1
            self._changed.notify_all()

    def end_streams(self) -> None:
        """An open stream would keep a server that stops waiting for its whole grace period."""
        with self._changed:
            self._generation += 1
            self._changed.notify_all()

    def watch(self, _request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        # The kubelet dates a status by its arrival, so one that is overdue for renewal must not reach a new stream.
        with self._changed:
            is_overdue = time.monotonic() - self._sent_at > 2 * _RENEW_SECONDS
            generation, sent = self._generation, self._number if is_overdue else 0
        context.add_callback(self._wake)
        while True:
            with self._changed:
                while (is_open := context.is_active() and generation == self._generation) and sent == self._number:
                    self._changed.wait()
                message, sent = self._message, self._number
            if not is_open or message is None:
                return
            yield message

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()


def _encode(devices: Mapping[Address, Health]) -> bytes:
    response, now = drahealth_pb2.NodeWatchResourcesResponse(), int(time.time())
    for (pool, name), health in devices.items():
        response.devices.add(
            device=drahealth_pb2.DeviceIdentifier(pool_name=pool, device_name=name),
            health=health.status,
            last_updated_time=now,
            message=cut_to_bytes(health.reason, _MAX_MESSAGE_BYTES),
        )
    return response.SerializeToString()
