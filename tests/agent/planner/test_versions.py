"""Nothing moves for a kubelet or an API server that cannot use it, and a slow API server is spared."""

import pytest
from msgspec.structs import replace

from deviceplugin.agent.planner.versions import kubelet_problems
from deviceplugin.agent.pod_lists import PacedPodLists
from deviceplugin.kube.client import ApiError
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.report import PluginReport
from tests.agent.planner.dra_world import DraWorld, dra_binding
from tests.agent.planner.test_moves import edit
from tests.agent.planner.world import IDS, A, World, hold

TOO_OLD = "the cluster has no resource.k8s.io/v1"


@pytest.mark.parametrize(
    ("trouble", "why"), [({"not_ready": TOO_OLD}, TOO_OLD), ({"driver": "dead"}, "no `gpuplug dra` is running")]
)
def test_gpus_stay_with_the_plugin_until_dra_can_serve_them(trouble, why):
    world = DraWorld()
    vars(world).update(trouble)
    pod = world.admit(A)
    edit(world, dra_binding("d", A), unassigned="dra", seconds=20)
    assert world.believed == set(IDS) and not world.evicted and world.at_rest()
    (problem,), (binding,) = world.status.problem_details, world.status.assignments
    assert problem.kind == "DraUnavailable" and why in problem.message
    assert [(blocker.reason, why in blocker.message) for blocker in binding.waiting_for] == [("DraUnavailable", True)]

    world.driver, world.not_ready = "live", None
    world.run(10)
    assert (world.published, world.evicted, world.status.problems) == (set(IDS), [pod], ())


@pytest.mark.parametrize("state", ["waiting", "bound"])
def test_a_hold_gives_its_gpu_back_to_the_plugin_while_dra_cannot_serve(state):
    world = DraWorld()
    world.not_ready = TOO_OLD
    if state == "waiting":
        world.admit(A)
    edit(world, hold("x", A, if_busy="wait"), unassigned="dra")
    assert world.state("x") == [state]
    edit(world)
    assert world.believed == set(IDS)


def test_no_gpu_returns_to_the_plugin_while_the_driver_restarts():
    """Neither one that DRA has, nor one on its way there, nor one that a hold has taken from DRA."""
    world = DraWorld()
    pod = world.admit(A)
    edit(world, unassigned="dra")
    edit(world, hold("x", "GPU-b"))
    assert world.state("x") == ["bound"] and world.leaving() == {A}

    world.set_driver("dead")
    world.restart_agent()
    edit(world)
    assert world.leaving() == {A}
    world.finish(pod)
    world.run(3)
    assert world.offered("dra") == set(IDS) and not world.status.problems


class SlowWorld(World):
    """Its API server lists the pods only while `pause` is None."""

    pause = None

    def usage(self):
        return replace(super().usage(), next_list_in=self.pause)


def test_only_two_lists_of_the_pods_prove_a_gpu_free():
    world = SlowWorld()
    world.run()
    world.pause = 4
    edit(world, hold("x", A), seconds=20)
    for _ in range(2):
        assert world.reasons() == {"Confirming"} and world.last.requeue_after == pytest.approx(4, abs=0.1)
        world.pause = None
        world.reconcile()
        world.pause = 4
        world.run(20)
    assert world.state("x") == ["bound"]


@pytest.mark.parametrize(("seconds", "pause"), [(0.1, None), (2, 8), (40, 30)])
@pytest.mark.parametrize("fails", [False, True])
def test_a_slow_list_of_the_pods_is_followed_by_a_pause(seconds, pause, fails):
    now, listed, watched = [0], {"listed": None}, {"watched": None}

    def list_pods():
        now[0] += seconds
        if fails:
            raise ApiError("away")
        return listed, "1"

    lists, result = PacedPodLists(lambda: now[0]), Unknown("away") if fails else listed
    assert lists.read(list_pods, watched) == (result, None)
    assert lists.read(list_pods, watched) == (watched if pause and not fails else result, pause)
    now[0] += pause or 0
    assert lists.read(list_pods, watched) == (result, None)


@pytest.mark.parametrize(
    ("version", "strategies", "warns"),
    [
        ("v1.28.15+k3s1", "envvar,cdi-cri", True),
        ("v1.28.15", "cdi-cri,cdi-annotations", False),
        ("v1.28.15", "envvar", False),
        ("v1.29.0", "cdi-cri", False),
        ("", "cdi-cri", False),
    ],
)
def test_a_kubelet_that_drops_cdi_devices_is_a_problem(version, strategies, warns):
    report = PluginReport(version=1, instance="plugin", list_strategies=tuple(strategies.split(",")))
    observed = replace(World().observe(), kubelet_version=version, reports=(report,))
    assert bool(list(kubelet_problems(observed))) == warns
