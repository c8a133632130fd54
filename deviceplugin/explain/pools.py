"""Groups the ResourceSlices into pools of devices. Only a pool's newest generation counts."""

from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.explain.core import Node
from deviceplugin.explain.placement import selected
from deviceplugin.explain.resource import Device, Slice, SliceSpec, qualified
from deviceplugin.kube.resources import DeviceKey


class PublishedDevice(Struct, frozen=True):
    """A device, with the ResourceSlice that publishes it."""

    slice: SliceSpec
    device: Device

    @property
    def key(self) -> DeviceKey:
        return self.slice.driver, self.slice.pool.name, self.device.name

    @property
    def node(self) -> str:
        """The device's node, or "" if several nodes can use it."""
        return self.slice.node_name or self.device.node_name

    def __str__(self) -> str:
        return f"{self.device.name} in pool {self.slice.pool.name}"

    def attribute(self, name: str) -> str | None:
        wanted = qualified(name, self.slice.driver)
        typed = (typed for key, typed in self.device.attributes.items() if qualified(key, self.slice.driver) == wanted)
        return next((str(value) for one in typed for value in one.values()), None)

    def reaches(self, nodes: dict[str, Node]) -> bool:
        if self.node:
            return self.node in nodes
        return any(selected(self.slice.node_selector or self.device.node_selector, node) for node in nodes.values())


class PublishedPool(Struct, frozen=True):
    driver: str
    name: str
    slices: tuple[SliceSpec, ...]

    @property
    def expected_slices(self) -> int:
        return self.slices[0].pool.resource_slice_count

    @property
    def is_complete(self) -> bool:
        return len(self.slices) >= self.expected_slices

    @property
    def devices(self) -> list[PublishedDevice]:
        return [PublishedDevice(one, device) for one in self.slices for device in one.devices]


def current_pools(slices: Iterable[Slice]) -> tuple[PublishedPool, ...]:
    grouped: dict[tuple[str, str], list[SliceSpec]] = {}
    for one in slices:
        grouped.setdefault((one.spec.driver, one.spec.pool.name), []).append(one.spec)
    newest = {key: max(spec.pool.generation for spec in specs) for key, specs in grouped.items()}
    return tuple(
        PublishedPool(*key, tuple(spec for spec in grouped[key] if spec.pool.generation == newest[key]))
        for key in sorted(grouped)
    )
