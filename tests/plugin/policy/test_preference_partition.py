import random
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deviceplugin.model.partition import best_group, swapped_partition
from tests.support import effort

LEVELS = (0, 10, 20, 30, 40, 50, 110, 230, 1860)


def matrix(count, score):
    pairs = {pair: score(*pair) for pair in combinations(range(count), 2)}
    return [[pairs.get((min(a, b), max(a, b)), 0) for b in range(count)] for a in range(count)]


def irregular(count, rng):
    return matrix(count, lambda *_: rng.choice(LEVELS))


def nested(count, rng):
    """Modules of any shape, in any order, whose inner scores need not be the higher ones."""
    modules, pairs = [[gpu] for gpu in range(count)], {}
    while len(modules) > 1:
        rng.shuffle(modules)
        one, other, score = modules.pop(), modules.pop(), rng.choice(LEVELS)
        pairs |= {frozenset((a, b)): score for a in one for b in other}
        modules.append(one + other)
    return matrix(count, lambda *pair: pairs[frozenset(pair)])


def inside(scores, group):
    return sum(scores[a][b] for a, b in combinations(group, 2))


def total(scores, groups):
    return sum(inside(scores, group) for group in groups)


def partitions(gpus, size):
    """Every ordered list of full groups, followed by the remainder."""
    if len(gpus) < size:
        yield [gpus]
    for group in combinations(gpus, size):
        for rest in partitions([gpu for gpu in gpus if gpu not in group], size):
            yield [group, *rest]


def brute_force(scores, required, size):
    allowed = (groups for groups in partitions(range(len(scores)), size) if set(required) <= set(groups[0]))
    return list(min(allowed, key=lambda groups: (-total(scores, groups), -inside(scores, groups[0]), groups[0]))[0])


def exact(scores, required, size):
    """The best total and group, with no use of symmetry, where brute force would take hours."""
    worth = cache(lambda group: inside(scores, group))

    @cache
    def best(left):
        if len(left) <= size:
            return worth(tuple(sorted(left)))
        first, *others = sorted(left)
        groups = ((first, *rest) for n in {size, len(left) % size or size} for rest in combinations(others, n - 1))
        return max(worth(group) + best(left.difference(group)) for group in groups)

    gpus = frozenset(range(len(scores)))
    allowed = (group for group in combinations(sorted(gpus), size) if set(required) <= set(group))
    loss, _, group = min((-worth(g) - best(gpus.difference(g)), -worth(g), g) for g in allowed)
    return -loss, list(group)


@settings(max_examples=effort.examples(40))
@given(st.data())
def test_equals_brute_force(data):
    """Up to 8 GPUs, with any scores, size and required GPUs, the choice is that of trying every partition."""
    count = 8 - data.draw(st.integers(0, 7))
    scores = matrix(count, lambda *_: data.draw(st.sampled_from(LEVELS) | st.integers(0, 1860)))
    size = data.draw(st.integers(1, count).filter(lambda size: size > 1 or count < 6))
    required = data.draw(st.lists(st.integers(0, count - 1), unique=True, max_size=size))
    assert best_group(scores, required, size) == brute_force(scores, required, size)


@pytest.mark.parametrize(("make", "count"), [(irregular, 9), (irregular, 10), (nested, 11), (nested, 12)])
def test_exact_beyond_eight(make, count):
    """Any 10 GPUs, and more that are nested modules, get the exact answer at every size."""
    rng = random.Random(count)
    for size in [*range(1, count + 1), *range(2, 7)]:
        scores, required = make(count, rng), rng.sample(range(count), rng.randrange(min(size, 3)))
        assert best_group(scores, required, size) == exact(scores, required, size)[1]


@pytest.mark.parametrize(("size", "required"), [(2, []), (3, [1, 9]), (4, [7]), (6, [0, 3, 8, 15]), (8, []), (11, [])])
def test_exact_at_sixteen(size, required):
    """16 GPUs in nested modules get the exact answer, even where no two modules are alike."""
    scores = nested(16, random.Random(size))
    assert best_group(scores, required, size) == exact(scores, required, size)[1]


def test_what_is_left_counts():
    """The best pair is passed over where taking it would strand the other two GPUs."""
    pairs = {(0, 1): 300, (0, 2): 200, (1, 3): 210}
    assert best_group(matrix(4, lambda *pair: pairs.get(pair, 10)), [], 2) == [1, 3]


@pytest.mark.parametrize("count", [11, 16, 17, 24])
def test_no_swap_helps(count):
    """Past the exact searches no swap improves the total, which is at least 1/(2g-1) of all scores for g groups."""
    rng = random.Random(count)
    for size in range(2, 10):
        scores, required = irregular(count, rng), rng.sample(range(count), size % 3 % 2)
        groups = swapped_partition(scores, required, size)
        assert best_group(scores, required, size) == sorted(groups[0])
        assert sorted(gpu for group in groups for gpu in group) == list(range(count))
        assert {len(group) for group in groups[: count // size]} == {size}
        assert set(required) <= set(groups[0])
        for one, other in combinations(groups, 2):
            for a, b in ((a, b) for a in one for b in other if a not in required):
                assert total(scores, [{*one} ^ {a, b}, {*other} ^ {a, b}]) <= total(scores, [one, other])
        if not required:
            assert inside(scores, groups[0]) == max(inside(scores, group) for group in groups[: count // size])
            assert total(scores, groups) * (2 * len(groups) - 1) >= inside(scores, range(count))


def test_swaps_come_near():
    """On 30 random meshes just past the exact search, swaps reach 90% of the best total on each and 99% on average."""
    rng, shares = random.Random(0), []
    for size in [2, 3, 4, 5, 6] * 6:
        scores = irregular(rng.randint(11, 13), rng)
        shares.append(total(scores, swapped_partition(scores, [], size)) / exact(scores, [], size)[0])
    assert min(shares) >= 0.9
    assert sum(shares) / len(shares) >= 0.99


@pytest.mark.parametrize("size", [2, 4, 8, 16])
def test_large_regular_host(size):
    """Of 64 GPUs in a binary tree, a request gets the whole subtree around its required GPU."""
    scores = matrix(64, lambda a, b: 70 - 10 * (a ^ b).bit_length())
    assert best_group(scores, [37], size) == [gpu for gpu in range(64) if gpu // size == 37 // size]
