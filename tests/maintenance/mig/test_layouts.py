"""Which GPU gets which layout, and the names that need no file."""

import pytest
from msgspec.structs import replace

from deviceplugin.errors import BadInputError
from deviceplugin.gpu.queries import profile_name
from deviceplugin.maintenance.mig.layouts import wanted_layouts
from deviceplugin.maintenance.mig.profiles import profiles_of
from deviceplugin.model.mig import ConfigEntry, Layout
from tests.maintenance.mig.cards import A30, A100, B200, H100, L40S, RTX_PRO_6000, layout, unlisted

ON, OFF, SMALL = Layout(True), Layout(False), layout({"1g.5gb": 7})


def node(*cards):
    return [replace(card, id=f"GPU-{index}", index=str(index)) for index, card in enumerate(cards)]


def chosen(gpus, *entries):
    return wanted_layouts("x", {"x": entries}, gpus)


def test_later_entries_win_and_unnamed_gpus_are_left_out():
    entries = ConfigEntry(layout=OFF, indexes=(0, 1, 9)), ConfigEntry(layout=SMALL, indexes=(1,))
    assert chosen(node(A100, A100, A100), *entries) == {"GPU-0": OFF, "GPU-1": SMALL}


def test_indexes_are_the_drivers_even_with_a_gpu_left_out():
    assert chosen(node(A100, A100)[1:], ConfigEntry(layout=ON, indexes=(1,))) == {"GPU-1": ON}


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (((0x20B010DE, None),), ["GPU-0", "GPU-1"]),
        (((0x20B010DE, 0x134F10DE),), ["GPU-1"]),
        (((0x20B010DE, 0x144E10DE), (0x20B710DE, None)), ["GPU-2"]),
        (((0x233010DE, None),), []),
    ],
)
def test_filters_go_by_device_and_subsystem(filters, expected):
    oem = replace(A100, attributes=replace(A100.attributes, pci_subsystem=0x134F10DE))
    unknown = replace(A100, attributes=replace(A100.attributes, pci_device_id=None))
    assert list(chosen(node(A100, oem, A30, unknown), ConfigEntry(layout=ON, filters=filters))) == expected


def test_a_gpu_without_mig_counts_only_where_its_index_is_turned_on():
    gpus = node(L40S)
    assert chosen(gpus, ConfigEntry(layout=SMALL), ConfigEntry(layout=OFF, indexes=(0,))) == {}
    assert chosen(gpus, ConfigEntry(layout=ON, indexes=(0,))) == {"GPU-0": ON}
    assert wanted_layouts("all-enabled", {}, gpus) == {}


def test_the_file_wins_over_built_in_names():
    configs = {"all-disabled": (ConfigEntry(layout=SMALL),)}
    assert wanted_layouts("all-disabled", configs, [A100]) == {"GPU-0": SMALL}
    assert wanted_layouts("all-enabled", configs, [A100]) == {"GPU-0": ON}


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    ("card", "name", "expected"),
    [
        (A100, "all-disabled", OFF),
        (A100, "all-1g.5gb", SMALL),
        (A100, "all-1g.5gb.me", layout({"1g.5gb+me": 1})),
        (A100, "all-balanced", layout({"1g.5gb": 2, "2g.10gb": 1, "3g.20gb": 1})),
        (A30, "all-balanced", layout({"1g.6gb": 2, "2g.12gb": 1})),
        (H100, "all-1g.20gb", layout({"1g.20gb": 4})),
        (B200, "all-balanced", layout({"1g.23gb": 2, "2g.45gb": 1, "3g.90gb": 1})),
    ],
)
def test_built_in_names_are_those_of_mig_parted(card, name, expected, listed):
    assert wanted_layouts(name, {}, [card if listed else unlisted(card)]) == {"GPU-0": expected}


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("all-1g.24gb-me", {"1g.24gb-me": 4}),
        ("all-1g.24gb.me.all", {"1g.24gb+me.all": 1}),
        ("all-balanced", {"1g.24gb": 2, "2g.48gb": 1}),
    ],
)
def test_names_with_other_suffixes(name, counts):
    assert wanted_layouts(name, {}, [RTX_PRO_6000]) == {"GPU-0": layout(counts)}


def test_a_built_in_name_goes_to_the_gpus_that_have_its_profile():
    found = wanted_layouts("all-1g.10gb", {}, node(A100, H100, A30, L40S, unlisted(RTX_PRO_6000)))
    assert found == {"GPU-0": layout({"1g.10gb": 4}), "GPU-1": layout({"1g.10gb": 7})}


@pytest.mark.parametrize(("profile", "count"), [("2g.12gb", 2), ("1g.6gb+me", 1)])
def test_a_count_that_the_driver_overstates_is_cut_to_what_fits(profile, count):
    profiles = tuple(replace(one, most=7) for one in A30.attributes.profiles)
    gpu = replace(A30, attributes=replace(A30.attributes, profiles=profiles))
    assert wanted_layouts(f"all-{profile.replace('+', '.')}", {}, [gpu]) == {"GPU-0": layout({profile: count})}


@pytest.mark.parametrize(("name", "cards"), [("all-1g.24gb", []), ("all-balanced", [A100])])
def test_an_unknown_model_needs_mig_on_first(name, cards):
    with pytest.raises(BadInputError, match=r"no MIG profile for GPU 0 .* apply all-enabled first"):
        wanted_layouts(name, {}, node(unlisted(RTX_PRO_6000), *cards))


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(BadInputError, match=r"named 'mien'; known here: all-disabled, .*all-4g.24gb, mine$"):
        wanted_layouts("mien", {"mine": ()}, [A30])


def test_hostile_names_give_one_short_line():
    with pytest.raises(BadInputError) as caught:
        wanted_layouts("\x1b[2J\n" * 999, {f"\n{number}": () for number in range(999)}, [A100])
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("card", [A100, A30, H100, B200], ids=lambda card: card.name)
def test_the_built_in_table_has_the_real_geometry(card):
    def geometry(profiles):
        return [(one.id, one.name, one.placements, one.most) for one in profiles]

    assert geometry(profiles_of(unlisted(card))) == geometry(card.attributes.profiles)


@pytest.mark.parametrize("mib", [40536, 81920, 95830, 97871, 143771, 189471])
def test_built_in_profiles_are_named_as_the_drivers_will_be(mib):
    for profile in profiles_of(replace(unlisted(H100), memory_bytes=mib << 20)):
        slices, memory = int(profile.name[0]), mib * profile.placements[0].size // 8 - 200
        assert profile.name == profile_name(slices, slices, memory, mib << 20, profile.name)


@pytest.mark.parametrize("change", [{"name": "NVIDIA RTX A3000"}, {"name": None}, {"memory_bytes": None}])
def test_no_profiles_are_guessed(change):
    assert profiles_of(replace(unlisted(A30), **change)) == ()
