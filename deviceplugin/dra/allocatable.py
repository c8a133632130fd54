"""What a scan gives the driver: its devices, and what a container needs for them."""

import functools
from collections.abc import Iterable

from deviceplugin.cdi.requirements import HostRequirements, Requirements
from deviceplugin.cdi.sources import find_requirements
from deviceplugin.cdi.spec import SpecError
from deviceplugin.dra.policy.devices import Device, devices_of
from deviceplugin.dra.policy.features import Features
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import Change, PreparedClaim
from deviceplugin.model.owners import Owners
from deviceplugin.sharing.shapes import eligible


@functools.lru_cache(maxsize=1)
def catalogue(scan: Scan) -> HostRequirements:
    """Where there is none, each GPU is unavailable with the reason."""
    if scan.inventory is None:
        return HostRequirements(Requirements(), {})
    try:
        return find_requirements(scan.view, scan.inventory, scan.settings)
    except SpecError as error:
        return HostRequirements(
            Requirements(), {}, {gpu.id: f"no CDI spec can be made: {error}" for gpu in scan.inventory.gpus}
        )


def devices(scan: Scan, owners: Owners, features: Features, prepared: Iterable[PreparedClaim]) -> tuple[Device, ...]:
    """The node's own."""
    changes = tuple(change for claim in prepared for change in claim.changes)
    return _devices(scan.without(owners.fabric_gpus), features, changes)


def fabric_devices(scan: Scan, owners: Owners) -> dict[str, Device]:
    """By pool/name. The controller publishes them, and each name stands for one UUID for ever."""
    here = {gpu.id for gpu in (scan.inventory.gpus if scan.inventory else ())}
    return {
        wish.address: Device(name=wish.device, type="gpu", atom=Atom(uuid), uuid=uuid, attributes={}, capacity={})
        for uuid, wish in sorted(owners.fabric)
        if uuid in here
    }


@functools.lru_cache(maxsize=2)
def _devices(scan: Scan, features: Features, changes: tuple[Change, ...]) -> tuple[Device, ...]:
    if (inventory := scan.inventory) is None:
        return ()
    gpus = eligible(inventory, scan.settings)
    return tuple(device for gpu in gpus for device in devices_of(gpu, inventory, features, changes))
