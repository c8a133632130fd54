"""The planner beside an oracle that tries everything."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.drawing import draw
from deviceplugin.maintenance.mig.placement import Usage, plan_gpu
from tests.maintenance.mig import oracle
from tests.maintenance.mig.cards import CARDS, device_name, layout, partitioned, profile_named, unlisted
from tests.support.effort import examples

NAMED_MODELS = ["A100", "A30", "H100", "B200"]


def filled(card, state, names, random):
    """The state with as many of these profiles added as fit, each at any free start and with any compute instances."""
    state = list(state)
    for name in names:
        spots = [(one[0], one[1]) for one in state]
        starts = [one.start for one in profile_named(card, name).placements]
        if free := [start for start in starts if oracle.is_allowed(card, [*spots, (name, start)])]:
            state.append((name, random.choice(free), random.choice(oracle.fillings(name))))
    return state


def case(card, random):
    """What is there, what is wanted, and what is in use. They have much in common, so there is something to keep."""
    names = [profile.name for profile in card.attributes.profiles]
    favourites = random.choices(names, weights=[1 / int(name[0]) for name in names], k=2)
    state = filled(card, [], random.choices(favourites, k=random.randint(1, 7)), random)
    if random.random() < 0.5:  # some stay where they are, perhaps with other compute instances
        goal = [(name, start, random.choice([sizes, *oracle.fillings(name)])) for name, start, sizes in state]
        goal = filled(card, [one for one in goal if random.random() < 0.8], [random.choice(names)], random)
    else:  # a newcomer takes any place, and what is there fills the rest
        goal = filled(card, [], [random.choice(names[:-1]), *(name for name, _, _ in state)], random)
    wanted = oracle.devices_of(goal)
    if random.random() < 0.2:  # this may be too much
        extra = random.choice(names)
        wanted[device_name(extra, random.choice(oracle.COMPUTE_SIZES[int(extra[0])]))] += 1
    # A kill can have left any instance with only its first compute instances.
    state = [(name, start, sizes[: random.choice([0, 1, 1, 7, 7, 7, 7, 7])]) for name, start, sizes in state]

    def some(share):
        return frozenset(start for _, start, _ in state if random.random() < share)

    return state, wanted, Usage(pinned=some(0.15), busy=some(0.5), taken=some(0.3))


@pytest.mark.parametrize("model", CARDS)
@settings(max_examples=examples(100))
@given(random=st.randoms(use_true_random=True))  # Hypothesis's own draws favour cases with nothing to decide
def test_plans_are_possible_and_best(model, random):
    """There is a plan whenever one can exist. It keeps the most, and a kill after any step loses none of that."""
    card = CARDS[model]
    state, wanted, usage = case(card, random)
    note(f"{state=}, {wanted=}, {usage=}")
    gpu = partitioned(card, *state)
    if not oracle.keepable(card, [], wanted, ()):
        with pytest.raises(BadInputError, match="GPU 0 cannot have"):
            plan_gpu(gpu, layout(wanted), usage)
        return
    plan = plan_gpu(gpu, layout(wanted), usage)
    choices = oracle.keepable(card, state, wanted, usage.pinned)
    assert (plan is not None) == bool(choices)
    if plan is None:
        return

    def rank(kept):
        return len(kept & usage.busy), len(kept - usage.taken), len(kept)

    kept = {start for _, start, _ in state} - set(plan.destroy)
    assert rank(kept) == max(map(rank, choices))
    assert not usage.pinned & {*plan.destroy, *dict(plan.extend)}
    assert all(len(line) <= 100 and line.isascii() for line in draw(gpu, plan))

    passed = [state, *oracle.steps(card, state, plan)]
    assert oracle.devices_of(passed[-1]) == wanted
    assert not plan_gpu(partitioned(card, *passed[-1]), layout(wanted), usage).changes
    # As in the agent, the instances that go are withdrawn by now, and the new ones are nobody's.
    for between in passed:
        old = {start for _, start, _ in between} & set(plan.destroy) if between in passed[: len(plan.destroy)] else ()
        later = Usage(pinned=usage.pinned, busy=usage.busy & {*kept, *old}, taken=frozenset(old))
        resumed = plan_gpu(partitioned(card, *between), layout(wanted), later)
        assert not kept & set(resumed.destroy)


def fitting(gpu, names):
    """Of all the layouts of up to seven compute slices, those that the planner accepts."""
    found = set()
    for count in range(8):
        for chosen in itertools.combinations_with_replacement(sorted(names), count):
            if sum(int(name[0]) for name in chosen) <= 7:
                try:
                    plan_gpu(gpu, layout(Counter(chosen)))
                except BadInputError:
                    continue
                found.add(chosen)
    return found


@pytest.mark.parametrize("model", NAMED_MODELS)
def test_every_layout_of_whole_instances(model):
    """The engines refuse nothing that NVIDIA's guide allows: any disjoint placements with at most one `+me`.

    The built-in table gives the same answers as the driver's.
    """
    card = CARDS[model]
    documented = [((), frozenset())]
    for profile in card.attributes.profiles:
        for one in profile.placements:
            documented += [
                ((*names, profile.name), used | one.slices) for names, used in documented if not used & one.slices
            ]
    expected = {tuple(sorted(names)) for names, _ in documented if sum("+me" in name for name in names) <= 1}
    names = [profile.name for profile in card.attributes.profiles]
    assert fitting(card, names) == expected
    assert fitting(unlisted(card), names) == expected
