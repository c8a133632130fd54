"""Publishes the fabric's pools, where the cluster can make a pod wait for its GPU."""

from collections.abc import Callable

from deviceplugin.fabric.policy.pools import BINDING, Listed, pool_slices
from deviceplugin.fabric.records import FABRIC_LABELS, FABRIC_SELECTOR
from deviceplugin.kube.client import Client
from deviceplugin.kube.publisher import Pools, Publisher
from deviceplugin.kube.resources import ResourceSlices

GATE_OFF = (
    "the cluster drops binding conditions, so pods would start without their GPU, and nothing is published; turn the "
    "feature gate DRADeviceBindingConditions on in the API server and the scheduler"
)


class Offering:
    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self.gate_is_off = False
        self._slices = ResourceSlices(client, FABRIC_SELECTOR)
        self._publisher = Publisher(self._slices, on_change)
        self._probed_at = -1  # the publisher's connection
        self._pools: tuple[object, Pools] = None, {}

    def sync(self, devices: dict[str, Listed], withdrawn: frozenset[str]) -> None:
        """Once this returns, no slice lists a withdrawn device."""
        # Where a GPU is does not show in a slice, and a thousand entries are not free to make.
        inputs = {name: (one.pool, one.gpu.model, one.gpu.memory) for name, one in devices.items()}, withdrawn
        if inputs != self._pools[0]:
            self._pools = inputs, pool_slices(devices, withdrawn)
        connection = self._publisher.connections
        if connection != self._probed_at or not self._publisher.is_current(self._wanted()):
            self.gate_is_off = not self._slices.would_keep(
                {"allNodes": True, "devices": [{"name": "probe", **BINDING}]}
            )
            self._publisher.publish(self._wanted(), {"labels": FABRIC_LABELS})
            self._probed_at = connection

    def _wanted(self) -> Pools:
        return {} if self.gate_is_off else self._pools[1]
