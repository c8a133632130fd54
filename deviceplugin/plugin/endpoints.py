"""One endpoint for each resource that is offered."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from deviceplugin.kubelet.channel import Meter
from deviceplugin.model.report import ResourceReport
from deviceplugin.plugin.endpoint import Endpoint
from deviceplugin.plugin.policy.offer import Resource

_FAREWELL_SECONDS = 2


class Endpoints:
    def __init__(self, instance: str, on_change: Callable[[], None]) -> None:
        self.meter: Meter | None = None
        self._instance = instance
        self._on_change = on_change
        self._open: dict[str, tuple[Endpoint, Resource]] = {}
        self._leaving: dict[str, float] = {}

    def publish(self, resources: tuple[Resource, ...]) -> None:
        """A resource that goes is first listed as empty: otherwise the Node keeps its capacity for minutes."""
        wanted, now = {resource.name: resource for resource in resources}, time.monotonic()
        self._leaving = {name: self._leaving.get(name, now) for name in self._open if name not in wanted}
        for name, since in self._leaving.items():
            endpoint, last = self._open[name]
            endpoint.update(replace(last, devices={}))
            if now - since >= _FAREWELL_SECONDS:
                self._open.pop(name)[0].stop()
        for name, resource in wanted.items():
            if name in self._open:
                endpoint = self._open[name][0]
                endpoint.update(resource)
            else:
                endpoint = Endpoint(resource, self._instance, self.meter, self._on_change)
            self._open[name] = endpoint, resource

    def wait_until_listed(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        for endpoint, _ in self._open.values():
            endpoint.listed.wait(max(end - time.monotonic(), 0))

    def reports(self) -> tuple[ResourceReport, ...]:
        found = []
        for name, (endpoint, resource) in self._open.items():
            if name not in self._leaving:
                unhealthy = sum(device.fault is not None for device in resource.devices.values())
                found.append(ResourceReport(name, len(resource.devices) - unhealthy, unhealthy, endpoint.connected))
        return tuple(found)

    def poke(self) -> None:
        for endpoint, _ in tuple(self._open.values()):
            endpoint.poke()

    def stop(self) -> None:
        for endpoint, _ in self._open.values():
            endpoint.stop()
