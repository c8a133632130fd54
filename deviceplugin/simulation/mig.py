"""The driver's rules for MIG, as changes to a simulated GPU."""

import math
import uuid

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.simulation.machine import Card, Instance


class Profile(Struct, frozen=True):
    """A GPU instance profile, with the memory slices at which it can start."""

    id: int
    slices: int
    size: int  # in memory slices
    starts: tuple[int, ...]
    suffix: str = ""


class _Model(Struct, frozen=True):
    """How one kind of GPU can be split."""

    profiles: dict[int, Profile]  # by the number with which NVML is asked for them
    reserved_mib: dict[int, int]  # what an instance lacks of its share of the memory, by its size
    multiprocessors: int  # in each slice
    memory_slices: int = 8


_SEVEN_SLICES = {
    0: Profile(19, 1, 1, tuple(range(7))),
    1: Profile(14, 2, 2, (0, 2, 4)),
    2: Profile(9, 3, 4, (0, 4)),
    3: Profile(5, 4, 4, (0,)),
    4: Profile(0, 7, 8, (0,)),
    7: Profile(20, 1, 1, tuple(range(7)), "+me"),
    9: Profile(15, 1, 2, (0, 2, 4, 6)),
}
_FOUR_SLICES = {
    0: Profile(14, 1, 1, (0, 1, 2, 3)),
    1: Profile(5, 2, 2, (0, 2)),
    3: Profile(0, 4, 4, (0,)),
    7: Profile(21, 1, 1, (0, 1, 2, 3), "+me"),
    8: Profile(6, 2, 2, (0, 2), "+me"),
}
_A30 = _Model(_FOUR_SLICES, {1: 192, 2: 320, 4: 576}, multiprocessors=14, memory_slices=4)
_A100 = _Model(_SEVEN_SLICES, {1: 256, 2: 256, 4: 384, 8: 640}, multiprocessors=14)
_H100 = replace(_A100, multiprocessors=16)
_B200 = _Model(_SEVEN_SLICES, {1: 512, 2: 768, 4: 1024, 8: 1536}, multiprocessors=18)
COMPUTE_SLICES = (1, 2, 3, 4, 7)  # by compute instance profile


def is_capable(card: Card) -> bool:
    return card.compute_capability in ((8, 0), (9, 0), (10, 0))


def _is_ampere(card: Card) -> bool:
    return card.compute_capability < (9, 0)


def _model(card: Card) -> _Model:
    if _is_ampere(card):
        return _A30 if card.name.endswith(" A30") else _A100
    return _H100 if card.compute_capability < (10, 0) else _B200


def profiles(card: Card) -> dict[int, Profile]:
    return _model(card).profiles


def has_compute_profile(card: Card, instance: Instance, number: int) -> bool:
    """A compute instance can be as wide as a GPU instance of this GPU can, up to its own GPU instance."""
    widths = {profile.slices for profile in profiles(card).values() if profile.slices <= instance.slices}
    return number < len(COMPUTE_SLICES) and COMPUTE_SLICES[number] in widths


def _gigabytes(card: Card) -> int:
    return math.ceil((card.memory_mib or 0) / 1024)


def memory_mib(card: Card, profile: Profile) -> int:
    model = _model(card)
    return _gigabytes(card) * 1024 * profile.size // model.memory_slices - model.reserved_mib[profile.size]


def name(card: Card, slices: int, memory_mib: int, suffix: str) -> str:
    """The name has the instance's share of the GPU's memory, which is a little more than it can use."""
    gigabytes = memory_mib / 1024
    if card.memory_mib:
        gigabytes = math.ceil(8 * memory_mib / card.memory_mib) * _gigabytes(card) / 8
    return f"{slices}g.{math.ceil(gigabytes)}gb{suffix}"


def multiprocessors(card: Card, slices: int) -> int:
    return slices * _model(card).multiprocessors


def engines(card: Card, profile: Profile) -> tuple[int, int, int]:
    """Decoders, JPEG engines and optical flow accelerators."""
    model = _model(card)
    media = int(profile.suffix == "+me" or profile.size == model.memory_slices)
    if model is _A30:
        return profile.slices, media, media
    if model is _A100:
        return {1: media, 2: 1, 4: 2, 8: 5}[profile.size], media, media
    return profile.slices, profile.slices, media


def profile_by_id(card: Card, profile_id: int) -> Profile:
    for profile in profiles(card).values():
        if profile.id == profile_id:
            return profile
    raise pynvml.NVMLError_InvalidArgument


def profile_of(card: Card, instance: Instance) -> Profile:
    def distance(profile: Profile) -> tuple[int, bool, int]:
        memory = abs(memory_mib(card, profile) - instance.memory_mib)
        return abs(profile.slices - instance.slices), profile.suffix != instance.suffix, memory

    return min(profiles(card).values(), key=distance)


def _first_gi(card: Card, size: int) -> int:
    """IDs follow the placement, level by level: 0 is the whole GPU, 1 and 2 its halves, 7 and up its eighths."""
    return _model(card).memory_slices // size - 1


def memory_slices(card: Card, instance: Instance) -> range:
    size = profile_of(card, instance).size
    start = (instance.gi - _first_gi(card, size)) * size % _model(card).memory_slices
    return range(start, start + size)


def gpu_instances(card: Card) -> dict[int, Instance]:
    if card.mig is None:
        raise pynvml.NVMLError_NotSupported
    return {instance.gi: instance for instance in (*card.mig, *card.bare_mig)}


def gpu_instance(card: Card, gi: int) -> Instance:
    if (instance := gpu_instances(card).get(gi)) is None:
        raise pynvml.NVMLError_NotFound
    return instance


def set_mode(card: Card, on: bool, *, busy: bool, kept_open: bool) -> int:
    """Returns the activation status. `kept_open` is whether nvidia-persistenced has the GPU open."""
    if not is_capable(card):
        raise pynvml.NVMLError_NotSupported
    if on == (card.mig is not None):
        card.mig_pending = False
        return 0
    if busy or card.mig or card.bare_mig:
        raise pynvml.NVMLError_InUse
    if _is_ampere(card):
        card.mig_pending = True
        return int(pynvml.NVML_ERROR_IN_USE if kept_open else pynvml.NVML_ERROR_RESET_REQUIRED)
    card.mig = [] if on else None
    return 0


def create_gpu_instance(card: Card, profile: Profile, start: int, size: int) -> int:
    others = gpu_instances(card)
    if start not in profile.starts or size != profile.size:
        raise pynvml.NVMLError_InvalidArgument
    gi = _first_gi(card, size) + start // size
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


def forget_instances(card: Card) -> None:
    """The host file's instances stay, as on a host that makes them again at each start."""
    card.bare_mig = []
    if card.mig is not None:
        card.mig = [instance for instance in card.mig if not instance.made]


def apply_pending_mode(card: Card) -> None:
    if card.mig_pending:
        card.mig = [] if card.mig is None else None
        card.mig_pending = False


def forget_mode(card: Card) -> None:
    """Only Ampere stores the mode. Later GPUs lose it with the kernel module."""
    if not card.mig and not _is_ampere(card):
        card.mig = None
