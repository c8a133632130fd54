"""The picture of a plan."""

from deviceplugin.maintenance.mig.drawing import draw
from deviceplugin.maintenance.mig.placement import plan_gpu
from deviceplugin.model.mig import Layout
from tests.maintenance.mig.cards import A30, A100, H100, L40S, layout, partitioned


def drawn(gpu, wanted):
    return draw(gpu, plan_gpu(gpu, wanted))


def test_boxes_are_to_scale_with_their_fates():
    gpu = partitioned(H100, ("2g.20gb", 0), ("1g.10gb", 2, ()), ("3g.40gb", 4, (1,)))
    assert drawn(gpu, layout({"2g.20gb": 1, "1g.10gb+me": 1, "1c.3g.40gb": 1, "2c.3g.40gb": 1})) == [
        "before |       2g.20gb       |1g.10gb 0c|.. free ..|                3g.40gb 1c                 |",
        "                stays            goes                                  stays",
        "after  |       2g.20gb       |1g.10gb+me|.. free ..|               3g.40gb 2c+1c               |",
        "                stays            new                                 extended",
    ]


def test_a_gpu_of_four_slices_takes_the_same_width():
    assert drawn(partitioned(A30, ("1g.6gb", 0)), Layout(False)) == [
        "before |       1g.6gb        |............................. free ..............................|",
        "                goes",
        "after  |                                        MIG off                                        |",
    ]


def test_mig_off_and_an_empty_gpu_differ():
    assert [line.strip("|. ").split()[-1] for line in drawn(A100, layout({}))] == ["off", "free"]
    assert ["MIG off" in line for line in drawn(L40S, Layout(False))] == [True, True]
