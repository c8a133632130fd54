"""Which devices the node has, and which of them DRA may publish and offer."""

import functools

from msgspec import Struct

from deviceplugin.dra.policy.devices import Device, devices_of
from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.taints import Taints, taint_of
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import Change, PreparedClaim
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import OfferedDevice
from deviceplugin.model.owners import Owners
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import eligible

Offered = tuple[OfferedDevice, ...]


class Allocatable(Struct, frozen=True):
    """All that the node's devices follow from. The reconcile and Prepare both use it, so they agree on every name."""

    inventory: Inventory | None
    settings: Settings
    owners: Owners
    prepared: tuple[PreparedClaim, ...]

    def local(self, features: Features) -> tuple[Device, ...]:
        """The devices of the node's own pool, whoever owns them."""
        changes = tuple(change for claim in self.prepared for change in claim.changes)
        if self.inventory is None:
            return ()
        return _local_devices(self.inventory, self.settings, self.owners.fabric_gpus, features, changes)

    def attached(self) -> dict[str, Device]:
        """The fabric's GPUs, by pool/name. The controller publishes them, and a name stands for one UUID for ever."""
        return {
            request.address: Device(name=request.device, type="gpu", atom=Atom(uuid), uuid=uuid)
            for uuid, request in sorted(self.owners.fabric)
            if self.inventory and self.inventory.gpu(uuid)
        }

    def to_publish(self, features: Features) -> list[Device]:
        return [device for device in self.local(features) if self.owners.may_offer(device.atom)]

    def offer(self, features: Features, taints: Taints) -> Offered:
        """Every device that a new claim could get, for the agent."""
        offered = []
        for device in (*self.local(features), *self.attached().values()):
            if self.owners.may_offer(device.atom):
                taint = taint_of(device.atom, device.type, taints)
                offered.append(OfferedDevice(device.name, str(device.atom), taint.reason if taint else None))
        return tuple(offered)


@functools.lru_cache(maxsize=2)  # for the features that are published, and for all that are possible
def _local_devices(
    inventory: Inventory, settings: Settings, fabric: frozenset[str], features: Features, changes: tuple[Change, ...]
) -> tuple[Device, ...]:
    gpus = (gpu for gpu in eligible(inventory, settings) if gpu.id not in fabric)
    return tuple(device for gpu in gpus for device in devices_of(gpu, inventory, features, changes))
