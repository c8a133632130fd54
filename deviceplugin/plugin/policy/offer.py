"""What the plugin offers: one pure function of inventory, settings and owners."""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.inventory import IMEX_NODE, TEGRA, Gpu, Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Mode, Shapes, Share
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import is_named, wanted_shapes

_REFUSES_TEGRA = (1, 19)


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


def offer(
    inventory: Inventory,
    settings: Settings,
    owners: Owners,
    shapes: Shapes | None = None,
    faults: Mapping[Atom, str] | None = None,
) -> tuple[Resource, ...]:
    """A resource stays, with no devices, when all are withdrawn: the kubelet has to be told so.

    `shapes` and `faults` are those in force, where history makes them differ from the config and the probe.
    """
    shapes = wanted_shapes(inventory, settings)[0] if shapes is None else shapes
    devices: dict[str, dict[str, Device]] = {}
    for gpu in inventory.gpus:
        for share in shapes.get(gpu.id, ()):
            listed = devices.setdefault(share.resource, {})
            if owners.may_offer(atom(share.atom)) and (
                device := _device(share, gpu, inventory, settings, faults or {})
            ):
                listed |= dict.fromkeys(share.ids, device)
    control_nodes = inventory.control_nodes if inventory.platform == "nvml" else ()
    classes = settings.enabled_classes & inventory.classes
    return tuple(
        Resource(
            name=name,
            devices=listed,
            settings=settings,
            control_nodes=control_nodes,
            classes=classes,
            links=inventory.links,
            dev_root=inventory.dev_root,
        )
        for name, listed in (devices or {settings.resource_name: {}}).items()
    )


def resolvable(resource: Resource, defined: frozenset[str]) -> Resource:
    """Leaves out what a runtime could not inject. An unhealthy device stays, to be counted."""
    if resource.classes - {name.partition("=")[0] for name in defined}:
        return replace(resource, devices={})
    devices = {}
    for key, device in resource.devices.items():
        if device.fault or f"gpu={device.cdi_name}" in defined:
            devices[key] = device
        elif f"gpu={device.id}" in defined:  # its index is another GPU's name in an answer that the kubelet replays
            devices[key] = replace(device, cdi_name=device.id)
    return replace(resource, devices=devices)


def listed_faults(resources: Iterable[Resource], faults: Mapping[Atom, str]) -> dict[Atom, str]:
    """`faults`, and the unhealthy GPUs of the kubelet's list that they do not name as a whole."""
    devices = (device for resource in resources for device in resource.devices.values())
    whole = {device.atom: device.fault for device in devices if device.fault and device.atom.gi is None}
    return {**whole, **faults}


def not_offered(
    inventory: Inventory, settings: Settings, owners: Owners, shapes: Shapes, resources: Iterable[Resource]
) -> dict[str, str]:
    """The GPUs that are the plugin's and not excluded, and of which the kubelet has no device, with the reason."""
    listed = {device.atom.gpu for resource in resources for device in resource.devices.values()}
    reasons = {}
    for gpu in inventory.gpus:
        if gpu.id in listed or is_named(gpu, settings.exclude_devices) or not owners.may_offer(Atom(gpu.id)):
            continue
        if gpu.id not in shapes:
            reasons[gpu.id] = "on a Jetson, only the integrated GPU is offered"
        elif shapes[gpu.id] and settings.uses_cdi:
            reasons[gpu.id] = "no CDI spec defines it; `gpuplug doctor` says why"
        elif gpu.mig_enabled and not gpu.instances:
            reasons[gpu.id] = "it has MIG on and no instance"
    return reasons


def missing_imex(inventory: Inventory, settings: Settings) -> str | None:
    if "imex-channel" in settings.enabled_classes - inventory.classes:
        return f"IMEX channel 0 is configured, but {IMEX_NODE} is no device node; create it, or unset the channel"
    return None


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
    nodes = (*filter(None, [gpu.node]), *(instance.capability_nodes if instance else ()))
    own = atom(share.atom)
    fault = next((reason for where, reason in faults.items() if where.overlaps(own)), gpu.fault)
    fault = fault or ("it is bound to vfio-pci" if gpu.passed_through else None)
    return Device(
        id=share.device,
        atom=own,
        cdi_name=name,
        runtime_name=runtime_name,
        nodes=nodes,
        numa=gpu.numa,
        fault=fault,
        mode=share.mode,
        one_at_a_time=share.one_at_a_time,
    )
