"""Which GPUs to take, so that both they and the ones left over are well connected.

The objective is NVIDIA's. Cut the free GPUs into groups of the size asked for, plus one short remainder, with
the required GPUs together in a full group. A group scores the sum of its pairs. The best total wins, then the
best score of the group that is taken; a tie goes to the lowest indexes.

The two exact searches pack those three ranks into one integer, which adds up over disjoint parts:

    total << _TOTAL  |  score of the taken group << _TAKEN  |  the taken GPUs, with the first as the highest bit

So `max` compares whole solutions, and the winner can be read off its own value.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import combinations
from operator import add, mul, sub

Scores = Sequence[Sequence[int]]  # symmetric, not negative, 0 on the diagonal
_Counts = tuple[int, ...]  # a number for each group: the taken one, the remainder, then the others in order of it
_Table = dict[_Counts, int]

_ANY_TOPOLOGY = 10  # the most GPUs for each exact search
_NESTED_TOPOLOGY = 16
_SEED_BUDGET = 4096  # seeds x GPUs squared: every GPU is a seed up to 16, and only one from 64
_SWEEPS = 24
_TAKEN, _TOTAL = _NESTED_TOPOLOGY, 48


def best_group(scores: Scores, required: Collection[int], size: int) -> list[int]:
    """Rows of `scores`, in order. Needs `len(required) <= size <= len(scores)`."""
    count = len(scores)
    if size in (1, count, len(required)):
        return sorted(required if size == len(required) else range(size))
    if count <= _ANY_TOPOLOGY:
        value = _search_subsets(scores, required, size)
    elif count <= _NESTED_TOPOLOGY and (joins := _nesting(scores)):
        value = _search_modules(joins, required, size)
    else:
        return sorted(swapped_partition(scores, required, size)[0])
    return [gpu for gpu in range(count) if value & _bit(gpu, count)]


def _bit(gpu: int, count: int) -> int:
    return 1 << (count - 1 - gpu)


def _search_subsets(scores: Scores, required: Collection[int], size: int) -> int:
    """Tries every group, and solves each set of GPUs that can be left over once."""
    count = len(scores)
    inside = [0]  # by bit mask
    for gpu in reversed(range(count)):
        towards = [0]
        for score in scores[gpu][:gpu:-1]:
            towards += [earlier + score for earlier in towards]
        inside += list(map(add, inside, towards))
    totals: dict[int, int] = {}

    def total(left: int) -> int:
        if left.bit_count() <= size:
            return inside[left]
        if left not in totals:
            totals[left] = max([inside[part] + total(left ^ part) for part in _next_parts(left, size)])
        return totals[left]

    everything, needed = (1 << count) - 1, sum(_bit(gpu, count) for gpu in required)
    groups = (needed | rest for rest in _subsets(everything ^ needed, size - len(required)))
    return max((inside[g] + total(everything ^ g)) << _TOTAL | inside[g] << _TAKEN | g for g in groups)


def _subsets(mask: int, size: int) -> list[int]:
    return list(map(sum, combinations([1 << n for n in range(mask.bit_length()) if mask >> n & 1], size)))


@lru_cache(maxsize=2048)
def _next_parts(mask: int, size: int) -> Sequence[int]:
    """The order of the groups is of no account: first the remainder, then always the group of the lowest bit."""
    if remainder := mask.bit_count() % size:
        return _subsets(mask, remainder)
    lowest = mask & -mask
    return [lowest | rest for rest in _subsets(mask ^ lowest, size - 1)]


def _nesting(scores: Scores) -> list[tuple[int, int, int]] | None:
    """How to build the host by joining two modules at a time, as (kept, absorbed, score); None if it cannot be.

    A module is a set of GPUs that every GPU outside it scores alike, so any member can stand for it.
    """
    modules, joins = list(range(len(scores))), []
    while len(modules) > 1:
        for first, second in combinations(modules, 2):
            one, other = scores[first], scores[second]
            if all(one[n] == other[n] for n in modules if n not in (first, second)):
                joins.append((first, second, one[second]))
                modules.remove(second)
                break
        else:
            return None
    return joins


def _search_modules(joins: list[tuple[int, int, int]], required: Collection[int], size: int) -> int:
    """Seen from outside, a module is only how many GPUs it gives to each group. Keeps its best value for each way.

    Full groups that are not taken are interchangeable, so 16 GPUs have a few hundred such ways in all.
    """
    count = len(joins) + 1
    limits = (size, count % size, *[size] * (count // size - 1))
    tables = [
        {way: way[0] * _bit(gpu, count) for way, _ in _spreads(limits, 1) if way[0] or gpu not in required}
        for gpu in range(count)
    ]
    for kept, absorbed, score in joins:
        tables[kept] = _joined(tables[kept], tables[absorbed], score, limits)
    return tables[0][limits]


def _joined(first: _Table, second: _Table, score: int, limits: _Counts) -> _Table:
    table: _Table = {}
    arriving = sum(next(iter(second)))
    in_total, in_taken = score << _TOTAL, score << _TAKEN
    for have, value in first.items():
        for more, way in _spreads(tuple(map(sub, limits, have)), arriving):
            if (worth := second.get(way)) is not None:
                worth += value + in_total * sum(map(mul, have, more)) + in_taken * have[0] * more[0]
                both = _ordered(tuple(map(add, have, more)))
                if worth > table.get(both, -1):
                    table[both] = worth
    return table


@lru_cache(maxsize=2048)
def _ordered(counts: _Counts) -> _Counts:
    return (*counts[:2], *sorted(counts[2:], reverse=True))


@lru_cache(maxsize=1024)
def _spreads(room: _Counts, gpus: int) -> Sequence[tuple[_Counts, _Counts]]:
    """Each way to put so many GPUs into groups with this room, as it is and ordered, less its mirror images."""
    partial: list[tuple[_Counts, int]] = [((), gpus)]
    later = sum(room)
    for group, free in enumerate(room):
        later -= free
        mirrors = group > 2 and free == room[group - 1]
        partial = [
            ((*way, more), left - more)
            for way, left in partial
            for more in range(max(0, left - later), min(way[-1] if mirrors else free, left) + 1)
        ]
    return [(way, _ordered(way)) for way, _ in partial]


def swapped_partition(scores: Scores, required: Collection[int], size: int) -> list[list[int]]:
    """The best of a few greedy partitions, each improved until no swap helps. The first group is the one to take."""

    def inside(group: list[int]) -> int:
        return sum([scores[one][other] for one, other in combinations(group, 2)])

    movable = [gpu for gpu in range(len(scores)) if gpu not in required]
    by_potential = sorted(movable, key=lambda gpu: -sum(sorted(scores[gpu], reverse=True)[: size - 1]))
    seeds = by_potential[:: math.ceil(len(scores) ** 3 / _SEED_BUDGET)]
    starts = [[*required]] if required else []
    starts += [[*required, seed] for seed in seeds]
    tries = [_swapped(scores, _greedy_partition(scores, start, by_potential, size), movable) for start in starts]
    if not required:
        tries = [sorted(groups, key=lambda group: (-len(group), -inside(group), group)) for groups in tries]
    return max(tries, key=lambda groups: (sum(map(inside, groups)), inside(groups[0])))


def _swapped(scores: Scores, groups: list[list[int]], movable: list[int]) -> list[list[int]]:
    pulls = [_pull(scores, group) for group in groups]
    place = {gpu: number for number, group in enumerate(groups) for gpu in group}
    for _ in range(_SWEEPS):
        before = dict(place)
        for one, other in combinations(movable, 2):
            here, there = pulls[place[one]], pulls[place[other]]
            if there[one] - here[one] + here[other] - there[other] > 2 * scores[one][other]:
                change = list(map(sub, scores[other], scores[one]))
                here[:], there[:] = map(add, here, change), map(sub, there, change)
                place[one], place[other] = place[other], place[one]
        if place == before:
            break
    return [[gpu for gpu in range(len(scores)) if place[gpu] == number] for number in range(len(groups))]


def _greedy_partition(scores: Scores, start: list[int], order: list[int], size: int) -> list[list[int]]:
    """Each group grows by the GPU that adds most to it, the first in `order` among equals."""
    left = [gpu for gpu in order if gpu not in start]
    groups, pull = [start], _pull(scores, start)
    while left:
        if len(groups[-1]) == size:
            groups.append([])
            pull = [0] * len(scores)
        best = max(left, key=pull.__getitem__)
        pull = list(map(add, pull, scores[best]))
        left.remove(best)
        groups[-1].append(best)
    return groups


def _pull(scores: Scores, group: list[int]) -> list[int]:
    """Each GPU's score with the whole group."""
    return list(map(sum, zip(*(scores[gpu] for gpu in group), strict=True)))
