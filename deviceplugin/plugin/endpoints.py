"""One endpoint for each resource that is offered."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from deviceplugin.kubelet.channel import Meter
from deviceplugin.model.report import ResourceReport
from deviceplugin.plugin.endpoint import Endpoint
from deviceplugin.plugin.policy.offer import Resource

_REMOVAL_GRACE_SECONDS = 2


class Endpoints:
    """Opens, updates and closes endpoints as the offer changes."""

    def __init__(self, instance: str, on_change: Callable[[], None]) -> None:
        self.meter: Meter | None = None
        self._instance = instance
        self._on_change = on_change
        self._open: dict[str, Endpoint] = {}
        self._removed_at: dict[str, float] = {}

    def publish(self, resources: tuple[Resource, ...]) -> None:
        """A resource that is removed is first listed as empty, or the Node would keep its capacity for minutes."""
        now = time.monotonic()
        removed = self._open.keys() - {resource.name for resource in resources}
        self._removed_at = {name: self._removed_at.get(name, now) for name in removed}
        for name, since in self._removed_at.items():
            self._open[name].update(replace(self._open[name].resource, devices={}))
            if now - since >= _REMOVAL_GRACE_SECONDS:
                self._open.pop(name).stop()
        for resource in resources:
            if resource.name in self._open:
                self._open[resource.name].update(resource)
            else:
                self._open[resource.name] = Endpoint(resource, self._instance, self.meter, self._on_change)

    def wait_until_listed(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        for endpoint in self._open.values():
            endpoint.listed.wait(max(end - time.monotonic(), 0))

    def reports(self) -> tuple[ResourceReport, ...]:
        found = []
        for name, endpoint in self._open.items():
            if name not in self._removed_at:
                devices = endpoint.resource.devices.values()
                unhealthy = sum(device.fault is not None for device in devices)
                found.append(ResourceReport(name, len(devices) - unhealthy, unhealthy, endpoint.connected))
        return tuple(found)

    def wake(self) -> None:
        for endpoint in tuple(self._open.values()):  # It is a copy, because the watch's thread calls this.
            endpoint.wake()

    def stop(self) -> None:
        for endpoint in self._open.values():
            endpoint.stop()
