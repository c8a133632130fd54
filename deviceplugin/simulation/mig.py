"""The driver's rules for MIG, as changes to a simulated GPU."""

import math
import uuid

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.simulation.machine import Card, Instance

_MEMORY_SLICES = 8
_RESERVED_MIB = {1: 256, 2: 256, 4: 384, 8: 640}  # by size


class Profile(Struct, frozen=True):
    """A GPU instance profile, with the memory slices at which it can start."""

    id: int
    slices: int
    size: int  # in memory slices
    starts: tuple[int, ...]
    suffix: str = ""


# By the number with which NVML is asked for them.
PROFILES = {
    0: Profile(19, 1, 1, tuple(range(7))),
    1: Profile(14, 2, 2, (0, 2, 4)),
    2: Profile(9, 3, 4, (0, 4)),
    3: Profile(5, 4, 4, (0,)),
    4: Profile(0, 7, 8, (0,)),
    7: Profile(20, 1, 1, tuple(range(7)), "+me"),
    9: Profile(15, 1, 2, (0, 2, 4, 6)),
}
COMPUTE_SLICES = (1, 2, 3, 4, 7)  # by compute instance profile


def is_capable(card: Card) -> bool:
    return card.compute_capability in ((8, 0), (9, 0), (10, 0))


def _is_ampere(card: Card) -> bool:
    return card.compute_capability < (9, 0)


def memory_mib(card: Card, profile: Profile) -> int:
    return math.ceil((card.memory_mib or 0) / 1024) * 1024 * profile.size // 8 - _RESERVED_MIB[profile.size]


def name(slices: int, memory_mib: int, suffix: str) -> str:
    return f"{slices}g.{math.ceil(memory_mib / 1024)}gb{suffix}"


def multiprocessors(card: Card, slices: int) -> int:
    return slices * (14 if _is_ampere(card) else 16)


def engines(card: Card, profile: Profile) -> tuple[int, int, int]:
    """Decoders, JPEG engines and optical flow accelerators."""
    media = int(profile.suffix == "+me" or profile.size == _MEMORY_SLICES)
    if not _is_ampere(card):
        return profile.slices, profile.slices, media
    return {1: media, 2: 1, 4: 2, 8: 5}[profile.size], media, media


def profile_by_id(profile_id: int) -> Profile:
    for profile in PROFILES.values():
        if profile.id == profile_id:
            return profile
    raise pynvml.NVMLError_InvalidArgument


def profile_of(card: Card, instance: Instance) -> Profile:
    def distance(profile: Profile) -> tuple[int, bool, int]:
        memory = abs(memory_mib(card, profile) - instance.memory_mib)
        return abs(profile.slices - instance.slices), profile.suffix != instance.suffix, memory

    return min(PROFILES.values(), key=distance)


def _first_gi(size: int) -> int:
    """IDs follow the placement, level by level: 0 is the whole GPU, 1 and 2 its halves, 7 and up its eighths."""
    return _MEMORY_SLICES // size - 1


def memory_slices(card: Card, instance: Instance) -> range:
    size = profile_of(card, instance).size
    start = (instance.gi - _first_gi(size)) * size % _MEMORY_SLICES
    return range(start, start + size)


def gpu_instances(card: Card) -> dict[int, Instance]:
    if card.mig is None:
        raise pynvml.NVMLError_NotSupported
    return {instance.gi: instance for instance in (*card.mig, *card.bare_mig)}


def gpu_instance(card: Card, gi: int) -> Instance:
    if (instance := gpu_instances(card).get(gi)) is None:
        raise pynvml.NVMLError_NotFound
    return instance


def set_mode(card: Card, on: bool, *, busy: bool) -> int:
    """Returns the activation status."""
    if not is_capable(card):
        raise pynvml.NVMLError_NotSupported
    if on == (card.mig is not None):
        card.mig_pending = False
        return 0
    if busy or card.mig or card.bare_mig:
        raise pynvml.NVMLError_InUse
    if _is_ampere(card):
        card.mig_pending = True
        return int(pynvml.NVML_ERROR_RESET_REQUIRED)
    card.mig = [] if on else None
    return 0


def create_gpu_instance(card: Card, profile: Profile, start: int, size: int) -> int:
    others = gpu_instances(card)
    if start not in profile.starts or size != profile.size:
        raise pynvml.NVMLError_InvalidArgument
    gi = _first_gi(size) + start // size
    taken = {number for other in others.values() for number in memory_slices(card, other)}
    media_taken = profile.suffix and any(other.suffix == profile.suffix for other in others.values())
    if gi in others or media_taken or taken.intersection(range(start, start + size)):
        raise pynvml.NVMLError_InsufficientResources
    memory = memory_mib(card, profile)
    instance = Instance(uuid="", gi=gi, slices=profile.slices, memory_mib=memory, suffix=profile.suffix, made=True)
    card.bare_mig.append(instance)
    return gi


def create_compute_instance(card: Card, gi: int, slices: int) -> int:
    parent = gpu_instance(card, gi)
    siblings = [instance for instance in card.mig or () if instance.gi == gi]
    if slices + sum(sibling.compute_slices or sibling.slices for sibling in siblings) > parent.slices:
        raise pynvml.NVMLError_InsufficientResources
    ci = min(set(range(len(siblings) + 1)) - {sibling.ci for sibling in siblings})
    own_uuid = uuid.uuid5(uuid.NAMESPACE_OID, f"{card.uuid}/{profile_of(card, parent).id}/{gi}/{ci}")
    card.mig = [*(card.mig or ()), replace(parent, uuid=f"MIG-{own_uuid}", ci=ci, compute_slices=slices)]
    card.bare_mig = [instance for instance in card.bare_mig if instance.gi != gi]
    return ci


def destroy_compute_instance(card: Card, gi: int, ci: int, *, busy: bool) -> None:
    parent = gpu_instance(card, gi)
    if busy:
        raise pynvml.NVMLError_InUse
    card.mig = [instance for instance in card.mig or () if (instance.gi, instance.ci) != (gi, ci)]
    if gi not in gpu_instances(card):
        card.bare_mig.append(replace(parent, uuid=""))


def destroy_gpu_instance(card: Card, gi: int) -> None:
    if (instance := gpu_instance(card, gi)) not in card.bare_mig:
        raise pynvml.NVMLError_InUse
    card.bare_mig.remove(instance)


def reset(card: Card, *, reboot: bool) -> None:
    """The host file's instances stay, as on a host that makes them again at each start."""
    card.bare_mig = []
    if card.mig is not None:
        card.mig = [instance for instance in card.mig if not instance.made]
    if card.mig_pending:
        card.mig = [] if card.mig is None else None
        card.mig_pending = False
    if reboot and not card.mig and not _is_ampere(card):  # only Ampere stores the mode
        card.mig = None
