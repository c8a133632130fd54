"""Decides what the plugin offers: the resources, and the devices that each lists."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.inventory import TEGRA, Gpu, Inventory
from deviceplugin.model.ledger import OfferedDevice
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Mode, Shapes, Share
from deviceplugin.plugin.policy.effective_config import EffectiveConfig
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.reshape import Decision
from deviceplugin.sharing.shapes import wanted_shapes

_REFUSES_TEGRA = (1, 19)  # the first toolkit whose runtime refuses "tegra" as a device name


class Device(Struct, frozen=True, kw_only=True):
    """A GPU or a MIG instance. Its replicas share this one value."""

    id: str
    atom: Atom
    cdi_name: str
    runtime_name: str  # for NVIDIA's runtime
    nodes: tuple[str, ...]
    numa: int | None
    fault: str | None
    mode: Mode = "none"
    one_at_a_time: bool = False


class Resource(Struct, frozen=True, kw_only=True):
    """Everything that the handlers of one resource need."""

    name: str
    devices: dict[str, Device]  # by the kubelet's ID, in index order
    settings: Settings
    control_nodes: tuple[str, ...]
    classes: frozenset[str]  # enabled and present
    links: tuple[tuple[str, str, int], ...] = ()  # the score of each pair of GPUs
    dev_root: str = ""


class Observation(Struct, frozen=True):
    """The node as one reconcile has found it, once the shapes and the CDI specs are settled."""

    inventory: Inventory
    config: EffectiveConfig
    owners: Owners
    shapes: Decision
    faults: dict[Atom, str]
    defined: frozenset[str]  # the CDI names that a new answer may use, as `class=name`


def decide_offer(observation: Observation) -> tuple[Resource, ...]:
    settings = observation.config.settings
    resources = offer(
        observation.inventory, settings, observation.owners, observation.shapes.offered, observation.faults
    )
    return tuple(_injectable(r, observation.defined) for r in resources) if settings.uses_cdi else resources


def offered_devices(resources: tuple[Resource, ...]) -> dict[str, tuple[OfferedDevice, ...]]:
    """The resources as the offer file lists them."""
    return {r.name: tuple(OfferedDevice(key, str(d.atom), d.fault) for key, d in r.devices.items()) for r in resources}


def offer(
    inventory: Inventory,
    settings: Settings,
    owners: Owners,
    shapes: Shapes | None = None,
    faults: Mapping[Atom, str] | None = None,
) -> tuple[Resource, ...]:
    """A resource stays, with no devices, when all are withdrawn, because the kubelet has to learn of that.

    Without `shapes` and `faults`, this is what a first start would offer on an empty node.
    """
    shapes = wanted_shapes(inventory, settings)[0] if shapes is None else shapes
    devices: dict[str, dict[str, Device]] = {}
    for gpu in inventory.gpus:
        for share in shapes.get(gpu.id, ()):
            listed = devices.setdefault(share.resource, {})
            device = _device(share, gpu, inventory, settings, faults or {})
            if device and owners.may_offer(device.atom):
                listed |= dict.fromkeys(share.ids, device)
    return tuple(
        Resource(
            name=name,
            devices=listed,
            settings=settings,
            control_nodes=inventory.control_nodes if inventory.platform == "nvml" else (),
            classes=settings.enabled_classes & inventory.classes,
            links=inventory.links,
            dev_root=inventory.dev_root,
        )
        for name, listed in (devices or {settings.resource_name: {}}).items()
    )


def _injectable(resource: Resource, defined: frozenset[str]) -> Resource:
    """Leaves out what a runtime could not inject. An unhealthy device stays, to be counted."""
    if resource.classes - {name.partition("=")[0] for name in defined}:
        return replace(resource, devices={})
    devices = {}
    for key, device in resource.devices.items():
        if device.fault or f"gpu={device.cdi_name}" in defined:
            devices[key] = device
        elif f"gpu={device.id}" in defined:  # A replayed answer uses its index as another GPU's name.
            devices[key] = replace(device, cdi_name=device.id)
    return replace(resource, devices=devices)


def _device(
    share: Share, gpu: Gpu, inventory: Inventory, settings: Settings, faults: Mapping[Atom, str]
) -> Device | None:
    """None for the old shape of an instance that no longer exists."""
    instance = next((instance for instance in gpu.instances if instance.uuid == share.device), None)
    if instance is None and share.device != gpu.id:
        return None
    name = runtime_name = (instance or gpu).index if settings.device_id_strategy == "index" else share.device
    toolkit = inventory.toolkit
    if name == TEGRA and toolkit and (toolkit.version is None or toolkit.version >= _REFUSES_TEGRA):
        runtime_name = gpu.index
    own = atom(share.atom)
    fault = next((reason for where, reason in faults.items() if where.overlaps(own)), gpu.fault)
    fault = fault or ("it is bound to vfio-pci" if gpu.passed_through else None)
    return Device(
        id=share.device,
        atom=own,
        cdi_name=name,
        runtime_name=runtime_name,
        nodes=((gpu.node,) if gpu.node else ()) + (instance.capability_nodes if instance else ()),
        numa=gpu.numa,
        fault=fault,
        mode=share.mode,
        one_at_a_time=share.one_at_a_time,
    )
