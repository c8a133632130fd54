"""Moves that empty a GPU for a new shape, and that wait for MPS."""

import pytest

from tests.agent.planner.world import A, World, hold


@pytest.fixture
def world():
    world = World(stuck_after=8)
    world.run()
    return world


def test_waits_without_evicting(world):
    """A GPU is withdrawn for as long as its pod runs, with no eviction and no alarm, and then offered again."""
    pod = world.admit(A)
    world.reshape.add(A)
    world.run(60)
    assert (world.leaving(), world.evicted, world.ledger.alarms) == ({A}, [], {})
    world.finish(pod)
    world.run(5)
    assert (A in world.believed, world.reshape) == (True, set())


def test_a_later_assignment_still_evicts(world):
    """`unassigned: none` evicts from a GPU that was only waiting for a new shape."""
    pod = world.admit(A)
    world.reshape.add(A)
    world.run(5)
    world.write(unassigned="none")
    world.run(5)
    assert world.evicted == [pod]


def test_after_force(world):
    """A GPU that was forced from under a pod is emptied properly before it takes a new shape."""
    pod = world.admit(A, "static")
    world.write(hold("h", A, force=True))
    world.run(5)
    world.reshape.add(A)
    world.write()
    world.run(5)
    assert (world.leaving(), world.reshape) == ({A}, {A})
    world.finish(pod)
    world.run(5)
    assert (A in world.believed, world.reshape) == (True, set())


def test_mps_stops_last(world):
    """The MPS daemon outlives the GPU's pods, and has stopped before the hold is bound."""
    pod = world.admit(A)
    world.mps.add(A)
    world.write(hold("h", A, if_busy="wait"))
    world.run(5)
    assert world.mps == {A}
    world.finish(pod)
    world.run(5)
    assert (world.mps, world.state("h")) == (set(), ["bound"])
