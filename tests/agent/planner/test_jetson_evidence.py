"""Where the planner takes a Jetson's list of clients otherwise than NVML's list."""

import pytest
from msgspec.structs import replace

from deviceplugin.agent.forecast import reasons_not_free
from deviceplugin.agent.planner import reasons
from deviceplugin.agent.planner.free import in_use
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import report
from deviceplugin.model.atoms import atom
from deviceplugin.model.evidence import Process, Unknown
from deviceplugin.model.inventory import TEGRA, Gpu, GpuProcess, Inventory
from deviceplugin.model.owners import Owner
from tests.agent.planner.world import A, World


@pytest.mark.parametrize(("gpu", "compute", "blocks"), [(TEGRA, False, False), (TEGRA, True, True), (A, False, True)])
def test_a_pod_that_was_not_given_a_jetsons_gpu_keeps_it_only_by_computing(gpu, compute, blocks):
    world = World()
    observed = replace(
        world.observe(),
        gpu_processes={gpu: (GpuProcess(7, compute),)},
        processes=(Process(pid=7, command="gst-launch-1.0", pod_uid="camera"),),
    )
    found = in_use(atom(gpu), frozenset([atom(gpu)]), (), observed, world.usage())
    assert [blocker.reason for blocker in found] == ([reasons.WORKLOAD] if blocks else [])


@pytest.mark.parametrize(
    ("listed", "expected"), [({}, []), ({TEGRA: ()}, []), ({TEGRA: Unknown("garbled")}, ["garbled"])]
)
def test_check_free_tells_a_broken_list_from_none(listed, expected):
    world = World(kubernetes=False, unassigned=Owner.NOBODY)
    inventory = Inventory(platform="tegra", gpus=(Gpu(id=TEGRA, index="0"),))
    observed = replace(world.observe(), inventory=inventory, gpu_processes=listed)
    assert list(reasons_not_free(TEGRA, report(observed, plan(observed), {}, [], str))) == expected
