"""Every device that a node's GPUs can be, whoever owns them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.dra.policy.attributes import Attributes, of_gpu, of_mig, of_vfio
from deviceplugin.dra.policy.features import Features
from deviceplugin.model.atoms import Atom
from deviceplugin.model.attributes import MigProfile, Partition, Placement
from deviceplugin.model.claims import Change, DeviceType, MigMode, MigPartition, VfioBinding
from deviceplugin.model.inventory import Gpu, Inventory, MigInstance

_SWITCHES_WITHOUT_RESET = (9, 0)  # Hopper
_ONE_GPU = {"gpu": 1}
_INSTANCE_CAPACITIES = {
    "multiprocessors": "multiprocessors",
    "engines.copy": "copyEngines",
    "engines.decoder": "decoders",
    "engines.encoder": "encoders",
    "engines.jpeg": "jpegEngines",
    "engines.ofa": "ofaEngines",
}


class Device(Struct, frozen=True, kw_only=True):
    """One device of a ResourceSlice. Devices that overlap on a GPU consume from one counter set."""

    name: str
    type: DeviceType
    atom: Atom  # of a MIG instance that is made on demand: its GPU
    uuid: str | None = None  # by which the host's requirements know it
    attributes: Attributes = {}
    capacity: dict[str, int] = {}
    pci: str | None = None
    placement: Placement | None = None  # of an instance that is made on demand
    counter_set: str | None = None
    counters: dict[str, int] = {}  # the whole set
    consumes: dict[str, int] = {}


def devices_of(gpu: Gpu, inventory: Inventory, features: Features, changes: Collection[Change]) -> list[Device]:
    """`changes` are those of the prepared claims, and do not alter the result.

    What a claim has made or bound is still listed as it was before, because the counters guard it.
    """
    if gpu.passed_through and not any(isinstance(c, VfioBinding) and c.target == gpu.pci for c in changes):
        return []
    name = gpu.id.lower() if gpu.minor is None else f"gpu-{gpu.minor}"
    made = [change for change in changes if isinstance(change, MigPartition) and change.gpu == gpu.id]
    ours = {p.gi for p in gpu.attributes.partitions if any(is_made_by(p, change) for change in made)}
    ours |= {instance.gi for instance in gpu.instances if any(instance.uuid == change.uuid for change in made)}
    foreign = [partition for partition in gpu.attributes.partitions if partition.gi not in ours]
    static = [_static(name, gpu, instance, inventory) for instance in gpu.instances if instance.gi not in ours]

    overlapping: list[Device] = []
    if not gpu.mig_enabled or (MigMode(gpu.id) in changes and not foreign and not static):
        overlapping += _whole(name, gpu, inventory, features)
    counters = _ONE_GPU
    can_switch = (gpu.compute_capability or ()) >= _SWITCHES_WITHOUT_RESET
    if features.dynamic_mig and gpu.attributes.profiles and (gpu.mig_enabled or can_switch):
        counters = _counters(gpu, foreign)
        overlapping = [replace(d, capacity=_largest_capacities(gpu)) if d.type == "gpu" else d for d in overlapping]
        overlapping += (d for d in _placements(name, gpu, inventory) if Counter(d.consumes) <= Counter(counters))
    if len(overlapping) > 1 or any(device.placement for device in overlapping):
        shared = {"counter_set": f"{name}-counter-set", "counters": counters}
        overlapping = [replace(device, consumes=device.consumes or counters, **shared) for device in overlapping]
    return overlapping + static


def is_made_by(partition: Partition, change: MigPartition) -> bool:
    """Whether an instance is the one that we made. IDs are reused, so somebody else's can look much the same."""
    if partition.placement != change.placement:
        return False
    if change.uuid:
        return partition.gi == change.gi and partition.uuids in ((), (change.uuid,))
    return not partition.uuids if change.gi is None else partition.gi == change.gi


def _whole(name: str, gpu: Gpu, inventory: Inventory, features: Features) -> Iterator[Device]:
    """The whole GPU for a container and, where it can be passed through, for a virtual machine."""
    capacity = {"memory": gpu.memory_bytes} if gpu.memory_bytes else {}
    attributes = of_gpu(gpu, inventory)
    whole = Device(name=name, type="gpu", atom=Atom(gpu.id), uuid=gpu.id, attributes=attributes, capacity=capacity)
    yield whole
    if features.passthrough and gpu.attributes.iommu and gpu.attributes.bus_index is not None and not gpu.virtual:
        name = f"gpu-vfio-{gpu.attributes.bus_index}"
        capacity = {"addressableMemory": gpu.memory_bytes} if gpu.memory_bytes else {}
        yield replace(whole, name=name, type="vfio", uuid=None, attributes=of_vfio(gpu), capacity=capacity, pci=gpu.pci)


def _largest_capacities(gpu: Gpu) -> dict[str, int]:
    """The most that any profile has, which NVIDIA's driver publishes for a whole GPU that can be partitioned."""
    largest: dict[str, int] = {}
    for profile in gpu.attributes.profiles:
        largest |= {name: max(value, largest.get(name, 0)) for name, value in profile.capacities}
    return largest


def _mig_name(parent: str, profile: str, place: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", f"{parent}-mig-{profile.lower().replace('.', '')}-{place}"))


def _static(parent: str, gpu: Gpu, instance: MigInstance, inventory: Inventory) -> Device:
    """A MIG instance that somebody else has made."""
    own = dict(instance.attributes)
    capacity = {name: own[key] for key, name in _INSTANCE_CAPACITIES.items() if key in own}
    capacity |= {"memory": own["memory"] << 20} if "memory" in own else {}
    place = f"gi{instance.gi}"  # for a driver that does not report the placement
    if placement := next((p.placement for p in gpu.attributes.partitions if p.gi == instance.gi), None):
        place = f"{placement.profile}-{placement.start}"
        capacity |= {f"memorySlice{number}": 1 for number in sorted(placement.slices)}
    if "c." in instance.profile:  # one of several compute instances
        place += f"-ci{instance.ci}"
    name = _mig_name(parent, instance.profile, place)
    where = Atom(gpu.id, instance.gi, instance.ci)
    attributes = of_mig(gpu, inventory, instance.profile, instance.uuid)
    return Device(name=name, type="mig", atom=where, uuid=instance.uuid, attributes=attributes, capacity=capacity)


def _placements(parent: str, gpu: Gpu, inventory: Inventory) -> Iterator[Device]:
    """Every MIG instance that could be made on demand."""
    for profile in gpu.attributes.profiles:
        attributes = of_mig(gpu, inventory, profile.name, None)
        capacity = dict(profile.capacities)
        for placement in profile.placements:
            name = _mig_name(parent, profile.name, f"{profile.id}-{placement.start}")
            device = Device(name=name, type="mig", atom=Atom(gpu.id), attributes=attributes, capacity=capacity)
            yield replace(device, placement=placement, consumes=dict(_consumed(profile, placement)))


def _consumed(profile: MigProfile | None, placement: Placement) -> Counter[str]:
    kebab = {re.sub("([A-Z])", r"-\1", name).lower(): value for name, value in (profile.capacities if profile else ())}
    return +Counter(kebab | {f"memory-slice-{number}": 1 for number in sorted(placement.slices)})


def _counters(gpu: Gpu, foreign: list[Partition]) -> dict[str, int]:
    """All that the GPU has, less what the instances of others take for good."""
    room = Counter[str]()
    profiles = {profile.id: profile for profile in gpu.attributes.profiles}
    for profile in profiles.values():
        for placement in profile.placements:
            room |= _consumed(profile, placement)
    for partition in foreign:
        room -= _consumed(profiles.get(partition.placement.profile), partition.placement)
    return dict(room)
