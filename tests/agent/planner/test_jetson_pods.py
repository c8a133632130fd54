"""A Jetson's list of clients also has pods that never touch its GPU."""

import pytest
from msgspec.structs import replace

from deviceplugin.agent.planner import reasons
from deviceplugin.agent.planner.free import in_use
from deviceplugin.model.atoms import atom
from deviceplugin.model.evidence import Process
from deviceplugin.model.inventory import TEGRA, GpuProcess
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
