"""The smallest change that gives one GPU its MIG layout.

A GPU has at most eight memory slices, so the search is exhaustive. It has three steps:

1. Choose the GPU instances to keep. One can stay only if the layout wants all of its compute instances. The choices are
   tried from the best down, and the first rank that has a solution wins.
2. Pack the compute instances that are still missing into the spare slices of those, and then into as few new GPU
   instances as hold them. Fewer instances never need more room or engines, so no other packing has to be tried.
3. Place the new GPU instances in the free memory slices, in the way that leaves the most useful room.

Sets of memory slices are bit masks.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.profiles import (
    DeviceKind,
    compute_sizes,
    engines_of,
    profiles_of,
    slices_of,
    unknown_profiles_error,
)
from deviceplugin.model.attributes import Placement
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import GpuPlan, Layout, NewInstance

_Sizes = tuple[int, ...]  # the slices of some compute instances, widest first


class Usage(Struct, frozen=True, kw_only=True):
    """What the plan should spare, by GPU instance id."""

    pinned: frozenset[int] = frozenset()  # a hold has them: never destroyed or extended
    busy: frozenset[int] = frozenset()  # as many as possible are kept
    taken: frozenset[int] = frozenset()  # already being withdrawn: on a tie these go first, so that a plan is stable
    remembered: frozenset[Placement] = frozenset()  # where instances lay before a reboot: on a tie they go there again


class GpuInstance(Struct, frozen=True):
    """A GPU instance that exists, with what it holds."""

    gi: int
    profile: str  # empty if the driver does not list it
    placement: Placement
    devices: tuple[DeviceKind, ...]


class _Packing(Struct, frozen=True):
    """Where the missing compute instances go."""

    extend: tuple[tuple[int, _Sizes], ...]
    create: tuple[tuple[str, _Sizes], ...]  # with the name of a profile; those of one profile are together


_UNUSED = Usage()


def plan_gpu(gpu: Gpu, layout: Layout, usage: Usage = _UNUSED) -> GpuPlan | None:
    """None if the layout fits only by touching a pinned instance. Raises BadInputError if it can never fit."""
    if not layout.enabled:
        return _turn_off(gpu, usage)
    if not gpu.mig_capable:
        problem = f"GPU {gpu.index} ({gpu.name or 'unknown model'}) has no MIG"
        raise BadInputError(problem, "leave it out of the config's devices")
    mode = None if gpu.mig_enabled else True
    if _has_devices(gpu, layout):
        used = usage.pinned | {instance.gi for instance in gpu.instances}
        empty = sorted(one.gi for one in gpu.attributes.partitions if one.gi not in used)
        return GpuPlan(gpu=gpu.id, destroy=tuple(empty), mode=mode)
    existing = gpu_instances(gpu)
    if unplaced := {instance.gi for instance in gpu.instances} - {one.gi for one in existing}:
        problem = f"the driver does not say where GPU instance {min(unplaced)} of GPU {gpu.index} lies"
        raise BadInputError(problem, "check that `nvidia-smi mig -lgi` lists it, and that gpuplug runs as root")
    search = _Search(gpu, layout, usage)
    for choices in _choices_by_rank(existing, search.wanted, usage):
        if found := search.best_of(choices):
            kept, extend, create = found
            destroy = tuple(one.gi for one in existing if one not in kept)
            return GpuPlan(gpu=gpu.id, destroy=destroy, mode=mode, extend=extend, create=create)
    return None


def gpu_instances(gpu: Gpu) -> list[GpuInstance]:
    """By id. The profile comes from the placement, because a MIG device's own name can lack a suffix such as `+me`."""
    names = {profile.id: profile.name for profile in profiles_of(gpu)}
    found = []
    for partition in sorted(gpu.attributes.partitions, key=lambda one: one.gi):
        name = names.get(partition.placement.profile, "")
        kinds = [DeviceKind.parse(instance.profile) for instance in gpu.instances if instance.gi == partition.gi]
        # A device whose name cannot be read is of a kind that no layout wants.
        devices = tuple(DeviceKind(name, one.slices, one.compute) if one else DeviceKind("", 0, 0) for one in kinds)
        found.append(GpuInstance(partition.gi, name, partition.placement, devices))
    return found


def _turn_off(gpu: Gpu, usage: Usage) -> GpuPlan | None:
    if not gpu.mig_enabled:
        return GpuPlan(gpu=gpu.id)
    present = {one.gi for one in gpu.attributes.partitions} | {one.gi for one in gpu.instances}
    return None if present & usage.pinned else GpuPlan(gpu=gpu.id, destroy=tuple(sorted(present)), mode=False)


def _has_devices(gpu: Gpu, layout: Layout) -> bool:
    """This runs in every reconcile, so it parses no name."""
    names = {profile.id: profile.name for profile in gpu.attributes.profiles}
    profiles = {one.gi: names.get(one.placement.profile) for one in gpu.attributes.partitions}
    present = Counter[str]()
    for instance in gpu.instances:
        prefix = instance.profile[:3] if instance.profile[1:3] == "c." else ""
        profile = profiles.get(instance.gi)
        present[prefix + profile if profile else instance.profile] += 1
    return dict(present) == dict(layout.devices)


def _choices_by_rank(
    existing: Sequence[GpuInstance], wanted: Counter[DeviceKind], usage: Usage
) -> Iterator[list[tuple[GpuInstance, ...]]]:
    """Each set of instances that could stay, in groups that are equally good, the best first."""
    pinned = tuple(one for one in existing if one.gi in usage.pinned)
    if not _are_wanted(pinned, wanted):
        return
    choices = [pinned]
    for one in existing:
        if one.devices and one.gi not in usage.pinned:
            choices += [(*kept, one) for kept in choices if _are_wanted((*kept, one), wanted)]

    def rank(kept: tuple[GpuInstance, ...]) -> tuple[int, int, int]:
        ids = {one.gi for one in kept}
        return len(ids & usage.busy), len(ids - usage.taken), len(ids)

    for _, group in itertools.groupby(sorted(choices, key=rank, reverse=True), key=rank):
        yield list(group)


def _are_wanted(kept: Iterable[GpuInstance], wanted: Counter[DeviceKind]) -> bool:
    devices = [kind for one in kept for kind in one.devices]
    return all(devices.count(kind) <= wanted[kind] for kind in set(devices))


class _Search:
    """Steps 2 and 3, for one GPU and layout. Making one refuses a layout that even the empty GPU cannot have."""

    def __init__(self, gpu: Gpu, layout: Layout, usage: Usage) -> None:
        self._gpu = gpu
        self._layout = layout
        self._usage = usage
        self._profiles = {profile.name: profile for profile in profiles_of(gpu)}
        self._slices = {name: slices_of(profile) for name, profile in self._profiles.items()}
        self._engines = engines_of(list(self._profiles.values()))
        self._places = {name: [(one, _mask(one)) for one in p.placements] for name, p in self._profiles.items()}
        self._room_scores: dict[int, int] = {}
        self.wanted = Counter({self._known_kind(name): count for name, count in layout.devices})
        self._check_fit()

    def _known_kind(self, name: str) -> DeviceKind:
        if not self._profiles:
            raise unknown_profiles_error(self._gpu)
        kind = DeviceKind.parse(name)
        problem = f"GPU {self._gpu.index} ({self._gpu.name or 'unknown model'}) has no MIG profile {name}"
        if kind is None or kind.profile not in self._profiles:
            remedy = f"use one of {', '.join(sorted(self._profiles))}, or give the entry a device-filter"
            raise BadInputError(problem, remedy)
        if kind.compute not in (sizes := compute_sizes(kind.slices)):
            allowed = ", ".join(str(DeviceKind(kind.profile, kind.slices, size)) for size in sizes)
            raise BadInputError(problem, f"use one of {allowed}")
        return kind

    def _check_fit(self) -> None:
        if reason := self._why_it_never_fits():
            devices = ", ".join(f"{count} x {name}" for name, count in self._layout.devices)
            problem = f"GPU {self._gpu.index} cannot have {devices}: {reason}"
            raise BadInputError(problem, "ask for fewer or smaller instances")

    def _why_it_never_fits(self) -> str | None:
        # This comes first, because it keeps a count of millions away from the search.
        needed = sum(kind.compute * count for kind, count in self.wanted.items())
        if needed > (available := max(self._slices.values(), default=0)):
            return f"they need {needed} compute slices, and it has {available}"
        names = [name for name, _ in self._pack(()).create]
        if reason := self._excess(names):
            return reason
        if next(self._placings(names, 0), None) is None:
            return "its memory slices have no place for all of them at once (see `nvidia-smi mig -lgipp`)"
        return None

    def _excess(self, names: Sequence[str]) -> str | None:
        """Why the GPU cannot have GPU instances of these profiles together, wherever they lie."""
        used = Counter[str]()
        for name, count in Counter(names).items():
            profile = self._profiles[name]
            if profile.most is not None and count > profile.most:
                return f"they need {count} GPU instances of {name}, and it allows {profile.most}"
            for engine, each in profile.capacities:
                used[engine] += each * count
        for engine, available in self._engines.items():
            if used[engine] > available:
                return f"they need {used[engine]} {engine}, and it has {available}"
        return None

    def best_of(
        self, choices: Iterable[tuple[GpuInstance, ...]]
    ) -> tuple[tuple[GpuInstance, ...], tuple[tuple[int, _Sizes], ...], tuple[NewInstance, ...]] | None:
        """What to keep, to extend and to create. None if the layout fits around none of the choices."""
        solutions = []
        for kept in choices:
            packing = self._pack(kept)
            names = [name for name, _ in packing.create]
            occupied = sum(_mask(one.placement) for one in kept)
            placings = list(self._placings(names, occupied))
            if placings and not self._excess(names + [one.profile for one in kept if one.profile]):
                solutions += [(self._merit(places, filled), kept, packing, places) for places, filled in placings]
        if not solutions:
            return None
        _, kept, packing, places = max(solutions, key=lambda solution: solution[0])
        create = [NewInstance(name, place, sizes) for (name, sizes), place in zip(packing.create, places, strict=True)]
        return kept, packing.extend, tuple(sorted(create, key=lambda one: one.placement.start))

    def _merit(self, places: Sequence[Placement], filled: int) -> tuple[int, int, int]:
        """Few new instances; then the places of before a reboot; then free room that large profiles can still use."""
        if filled not in self._room_scores:
            free = (place for options in self._places.values() for place, mask in options if not mask & filled)
            self._room_scores[filled] = sum(place.size**2 for place in free)
        return -len(places), len(self._usage.remembered.intersection(places)), self._room_scores[filled]

    def _pack(self, kept: Sequence[GpuInstance]) -> _Packing:
        present = [kind for one in kept for kind in one.devices]
        missing: dict[str, list[int]] = {}
        for kind, count in self.wanted.items():
            if count > present.count(kind):
                missing.setdefault(kind.profile, []).extend([kind.compute] * (count - present.count(kind)))
        extend: list[tuple[int, _Sizes]] = []
        create: list[tuple[str, _Sizes]] = []
        for name in sorted(missing, reverse=True):  # the large profiles have the fewest places, and so go first
            slices = self._slices[name]
            hosts = [one for one in kept if one.profile == name and one.gi not in self._usage.pinned]
            spare = [slices - sum(kind.compute for kind in one.devices) for one in hosts]
            shares = _share_out(sorted(missing[name], reverse=True), spare, slices)
            extend += [(one.gi, sizes) for one, sizes in zip(hosts, shares, strict=False) if sizes]
            create += [(name, sizes) for sizes in shares[len(hosts) :]]
        return _Packing(tuple(sorted(extend)), tuple(create))

    def _placings(
        self, names: Sequence[str], filled: int, first: int = 0
    ) -> Iterator[tuple[tuple[Placement, ...], int]]:
        """Each way to place these profiles beside the filled slices, with the slices that are filled then."""
        if not names:
            yield (), filled
            return
        rest = names[1:]
        for number, (place, mask) in enumerate(self._places[names[0]][first:], first):
            if not mask & filled:
                # Instances of one profile are alike, so they are placed in one order only.
                following = number + 1 if rest and rest[0] == names[0] else 0
                for places, all_filled in self._placings(rest, filled | mask, following):
                    yield (place, *places), all_filled


def _share_out(sizes: Sequence[int], spare: Sequence[int], slices: int) -> list[_Sizes]:
    """The compute instances for each spare room, and then for each of the fewest new GPU instances."""
    new = max(0, -((sum(spare) - sum(sizes)) // slices))
    while (shares := _fill([*spare, *[slices] * new], sizes)) is None:
        new += 1
    return shares


def _fill(rooms: Sequence[int], sizes: Sequence[int]) -> list[_Sizes] | None:
    if not sizes:
        return [() for _ in rooms]
    for number, room in enumerate(rooms):
        if room >= sizes[0] and room not in rooms[:number]:  # an equal room has failed already
            shares = _fill([*rooms[:number], room - sizes[0], *rooms[number + 1 :]], sizes[1:])
            if shares is not None:
                shares[number] = (sizes[0], *shares[number])
                return shares
    return None


def _mask(placement: Placement) -> int:
    return ((1 << placement.size) - 1) << placement.start
