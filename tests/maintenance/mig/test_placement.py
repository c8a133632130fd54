"""The planner's choices and refusals, by example."""

import pytest
from msgspec.structs import replace

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.placement import Usage, plan_gpu
from deviceplugin.model.mig import GpuPlan, Layout, NewInstance
from tests.maintenance.mig.cards import A30, A100, L40S, RTX_PRO_6000, layout, partitioned, place, unlisted

OFF = Layout(False)
NOTHING = GpuPlan(gpu="GPU-0")
SEVEN_SMALL = partitioned(A100, *(("1g.5gb", start) for start in range(7)))
TWO_HALVES = partitioned(A100, ("3g.20gb", 0), ("3g.20gb", 4))


def created(plan):
    return [(new.profile, new.placement.start, new.compute) for new in plan.create]


def test_mode_changes():
    """Turning MIG off destroys even empty instances, and turning it on can create some."""
    gpu = partitioned(A100, ("3g.20gb", 0), ("3g.20gb", 4, ()))
    assert plan_gpu(gpu, OFF) == GpuPlan(gpu="GPU-0", destroy=(0, 4), mode=False)
    assert plan_gpu(A100, layout({})) == GpuPlan(gpu="GPU-0", mode=True)
    whole = NewInstance("7g.40gb", place(A100, "7g.40gb", 0), (7,))
    assert plan_gpu(unlisted(A100), layout({"7g.40gb": 1})) == GpuPlan(gpu="GPU-0", mode=True, create=(whole,))


def test_off_is_no_change_where_it_is_off():
    assert plan_gpu(A100, OFF) == plan_gpu(L40S, OFF) == NOTHING


def test_the_mode_needs_no_profiles():
    assert plan_gpu(unlisted(RTX_PRO_6000), layout({})) == GpuPlan(gpu="GPU-0", mode=True)


def test_grouping_does_not_matter():
    gpu = partitioned(A100, ("3g.20gb", 0, (1,)), ("3g.20gb", 4, (1,)))
    assert plan_gpu(gpu, layout({"1c.3g.20gb": 2})) == NOTHING


def test_an_empty_instance_goes_unless_it_is_pinned():
    gpu = partitioned(A100, ("3g.20gb", 0), ("3g.20gb", 4, ()))
    assert plan_gpu(gpu, layout({"3g.20gb": 1})) == GpuPlan(gpu="GPU-0", destroy=(4,))
    assert plan_gpu(gpu, layout({"3g.20gb": 1}), Usage(pinned=frozenset({4}))) == NOTHING


def test_a_device_whose_name_lacks_its_suffix_is_not_made_again():
    gpu = partitioned(A100, ("1g.5gb+me", 6))
    gpu = replace(gpu, instances=(replace(gpu.instances[0], profile="1g.5gb"),))
    assert plan_gpu(gpu, layout({"1g.5gb+me": 1})) == NOTHING
    assert plan_gpu(gpu, layout({"1g.5gb+me": 1, "1g.5gb": 1})).destroy == ()


def test_one_busy_instance_outweighs_several_idle_ones():
    wanted = layout({"1g.5gb": 3, "3g.20gb": 1})
    gpu = partitioned(A100, *(("1g.5gb", start) for start in (0, 1, 2, 6)))
    assert plan_gpu(gpu, wanted).destroy == (6,)
    assert plan_gpu(gpu, wanted, Usage(busy=frozenset({6}))).destroy == (0, 1, 2)


@pytest.mark.parametrize("gi", [0, 4])
def test_a_withdrawn_instance_goes_first_unless_only_it_is_busy(gi):
    wanted, taken = layout({"3g.20gb": 1}), frozenset({gi})
    assert plan_gpu(TWO_HALVES, wanted, Usage(taken=taken)).destroy == (gi,)
    assert plan_gpu(TWO_HALVES, wanted, Usage(taken=taken, busy=taken)).destroy == (4 - gi,)


@pytest.mark.parametrize("wanted", [OFF, layout({}), layout({"3g.20gb": 1, "4g.20gb": 1})])
def test_no_plan_touches_a_pinned_instance(wanted):
    assert plan_gpu(TWO_HALVES, wanted, Usage(pinned=frozenset({0}))) is None


def test_spare_compute_slices_are_used_unless_pinned():
    gpu, wanted = partitioned(A100, ("3g.20gb", 4, (1,))), layout({"1c.3g.20gb": 1, "2c.3g.20gb": 1})
    assert plan_gpu(gpu, wanted) == GpuPlan(gpu="GPU-0", extend=((4, (2,)),))
    assert created(plan_gpu(gpu, wanted, Usage(pinned=frozenset({4})))) == [("3g.20gb", 0, (2,))]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"1c.3g.20gb": 3}, [(1, 1, 1)]),
        ({"1c.3g.20gb": 2, "2c.3g.20gb": 2}, [(2, 1), (2, 1)]),
        ({"1c.7g.40gb": 1, "2c.7g.40gb": 1, "4c.7g.40gb": 1}, [(4, 2, 1)]),
    ],
)
def test_compute_instances_share_as_few_gpu_instances_as_they_can(counts, expected):
    assert [new.compute for new in plan_gpu(A100, layout(counts)).create] == expected


def test_new_instances_leave_room_for_large_ones():
    """Only the first half can hold a 4g, and a half that is in use already is filled first."""
    assert created(plan_gpu(A100, layout({"3g.20gb": 1}))) == [("3g.20gb", 4, (3,))]
    assert created(plan_gpu(partitioned(A30, ("1g.6gb", 2)), layout({"1g.6gb": 2}))) == [("1g.6gb", 3, (1,))]


def test_after_a_reboot_instances_lie_where_they_lay():
    places = frozenset({place(A100, "3g.20gb", 0), place(A100, "1g.5gb", 5)})
    plan = plan_gpu(partitioned(A100), layout({"3g.20gb": 1, "1g.5gb": 1}), Usage(remembered=places))
    assert {new.placement for new in plan.create} == places


@pytest.mark.parametrize(
    ("gpu", "counts", "message"),
    [
        (L40S, {}, r"GPU 0 \(NVIDIA L40S\) has no MIG; leave it out"),
        (A100, {"1g.6gb": 1}, "GPU 0 .* has no MIG profile 1g.6gb; use one of 1g.10gb, 1g.5gb, .* device-filter"),
        (A100, {"3c.4g.20gb": 1}, "no MIG profile 3c.4g.20gb; use one of 1c.4g.20gb, 2c.4g.20gb, 4g.20gb$"),
        (A100, {"1g.5gb": 10**18}, "compute slices, and it has 7; ask for fewer"),
        (A100, {"1g.5gb+me": 2}, r"2 GPU instances of 1g.5gb\+me, and it allows 1"),
        (A100, {"3g.20gb": 2, "1g.5gb": 1}, "GPU 0 cannot have 1 x 1g.5gb, 2 x 3g.20gb: its memory slices"),
        (A30, {"1g.6gb+me": 1, "2g.12gb+me": 1}, "they need 2 jpegEngines, and it has 1"),
        (RTX_PRO_6000, {"1g.24gb+me.all": 1, "1g.24gb": 1}, "they need 5 decoders, and it has 4"),
        (unlisted(RTX_PRO_6000), {"1g.24gb": 1}, "while MIG is off; apply all-enabled first"),
        (unlisted(partitioned(RTX_PRO_6000)), {"1g.24gb": 1}, "lists no MIG profile .* runs as root"),
        (replace(SEVEN_SMALL, attributes=A100.attributes), {}, "does not say where GPU instance 0 of GPU 0 lies"),
    ],
)
def test_refusals_name_the_cause_and_the_fix(gpu, counts, message):
    with pytest.raises(BadInputError, match=message):
        plan_gpu(gpu, layout(counts))


def test_what_never_fits_is_refused_even_beside_a_hold():
    with pytest.raises(BadInputError, match="compute slices"):
        plan_gpu(TWO_HALVES, layout({"1g.5gb": 8}), Usage(pinned=frozenset({0})))
