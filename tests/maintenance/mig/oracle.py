"""What a GPU can have, found by trying everything. It shares no code with the planner.

A state is a list of GPU instances, each its profile, its start and the sizes of its compute instances.
"""

import functools
import itertools
from collections import Counter

from tests.maintenance.mig.cards import ENGINES, device_name, place, profile_named

# The compute instances that go-nvlib lists, by the slices of the GPU instance.
COMPUTE_SIZES = {1: (1,), 2: (1, 2), 3: (1, 2, 3), 4: (1, 2, 4), 7: (1, 2, 3, 4, 7)}


def is_allowed(card, spots):
    """Whether the GPU can have GPU instances of these profiles at these starts."""
    slices = [number for name, start in spots for number in place(card, name, start).slices]
    profiles = [profile_named(card, name) for name, _ in spots]
    whole = dict(card.attributes.profiles[-1].capacities)
    return (
        len(slices) == len(set(slices))
        and all(profiles.count(profile) <= profile.most for profile in profiles)
        and all(sum(dict(one.capacities)[engine] for one in profiles) <= whole[engine] for engine in ENGINES)
    )


@functools.cache
def geometries(card):
    """Each allowed set of profiles and starts."""
    found = [()]
    for profile in card.attributes.profiles:
        for one in profile.placements:
            larger = [(*spots, (profile.name, one.start)) for spots in found]
            found += [spots for spots in larger if is_allowed(card, spots)]
    return found


@functools.cache
def fillings(name):
    """Each way to have at least one compute instance in a GPU instance."""
    slices = int(name[0])
    sizes = COMPUTE_SIZES[slices][::-1]
    every = (itertools.combinations_with_replacement(sizes, count) for count in range(1, slices + 1))
    return [one for one in itertools.chain.from_iterable(every) if sum(one) <= slices]


def devices_of(state):
    return Counter(device_name(name, size) for name, _, sizes in state for size in sizes)


def keepable(card, state, wanted, pinned):
    """For each way to end with exactly the wanted devices, the starts of the instances that it keeps."""
    before = {(name, start): sizes for name, start, sizes in state}
    fixed = {spot for spot in before if spot[1] in pinned}
    profiles = {name.split("c.")[-1] for name in wanted} | {name for name, _ in fixed}

    def options(spot):
        if spot in fixed:
            return [before[spot]]
        return fillings(spot[0])

    def fill(spots, missing):
        if not spots:
            if not missing:
                yield frozenset()
            return
        name, start = spot = spots[0]
        for sizes in options(spot):
            if (made := devices_of([(name, start, sizes)])) <= missing:
                stays = spot in fixed or (before.get(spot) and Counter(before[spot]) <= Counter(sizes))
                yield from (kept | {start} if stays else kept for kept in fill(spots[1:], missing - made))

    fitting = (spots for spots in geometries(card) if {name for name, _ in spots} == profiles and fixed <= set(spots))
    return {kept for spots in fitting for kept in fill(spots, Counter(wanted))}


def steps(card, state, plan):
    """The state after each step of a plan. A step that the driver would refuse fails an assertion."""
    now = {start: (name, start, sizes) for name, start, sizes in state}

    def checked():
        assert is_allowed(card, [(name, start) for name, start, _ in now.values()])
        assert all(sizes in fillings(name) for name, _, sizes in now.values() if sizes)
        return list(now.values())

    def add(start, size):
        name, _, sizes = now[start]
        now[start] = (name, start, tuple(sorted((*sizes, size), reverse=True)))
        return checked()

    for gi in plan.destroy:
        del now[gi]
        yield checked()
    for gi, sizes in plan.extend:
        yield from (add(gi, size) for size in sizes)
    for new in plan.create:
        start = new.placement.start
        assert start not in now
        assert new.placement == place(card, new.profile, start)
        assert new.compute in fillings(new.profile)
        now[start] = (new.profile, start, ())
        yield checked()
        yield from (add(start, size) for size in new.compute)
