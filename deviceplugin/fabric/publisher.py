"""Publishes the fabric's pools, where the cluster can make a pod wait for its GPU."""

from collections.abc import Callable

from deviceplugin.fabric.policy.pools import BINDING, ListedGpu, pool_slices
from deviceplugin.fabric.records import FABRIC_LABELS, FABRIC_SELECTOR
from deviceplugin.kube.client import Client
from deviceplugin.kube.pools import Pools
from deviceplugin.kube.publisher import Publisher
from deviceplugin.kube.resources import ResourceSlices

GATE_OFF = (
    "the cluster drops binding conditions, so pods would start without their GPU, and nothing is published; turn the "
    "feature gate DRADeviceBindingConditions on in the API server and the scheduler"
)


class PoolPublisher:
    """Keeps the fabric's ResourceSlices current, and publishes none while the cluster drops binding conditions."""

    def __init__(self, client: Client, on_change: Callable[[], None]) -> None:
        self.gate_is_off = False
        self._slices = ResourceSlices(client, FABRIC_SELECTOR)
        self._publisher = Publisher(self._slices, on_change)
        self._pools: Pools = {}
        self._inputs: object = None  # from which the pools were made

    def sync(self, devices: dict[str, ListedGpu], withdrawn: frozenset[str]) -> None:
        """Once this returns, no slice lists a withdrawn device."""
        # The bodies are costly for a thousand GPUs, and stay the same when a GPU is attached or detached.
        inputs = {name: (one.pool, one.gpu.model, one.gpu.memory) for name, one in devices.items()}, withdrawn
        if inputs != self._inputs:
            self._inputs, self._pools = inputs, pool_slices(devices, withdrawn)
        self._publisher.sync(self._desired, self._probe, lambda: {"labels": FABRIC_LABELS})

    def _probe(self) -> None:
        self.gate_is_off = not self._slices.would_keep({"allNodes": True, "devices": [{"name": "probe", **BINDING}]})

    def _desired(self) -> Pools:
        return {} if self.gate_is_off else self._pools
