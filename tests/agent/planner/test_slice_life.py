from deviceplugin.model.limits import Limits
from tests.agent.planner.world import GI, A, World, hold


def test_a_slice_outlives_the_files_that_name_it():
    """When an edit drops all limits, the slice stays until the spec and the env file are rewritten."""
    world = World()
    world.write(hold("x", A, limits=Limits(memory=GI)))
    world.run(3)
    world.down = {"WriteFiles"}
    world.write(hold("x", A))
    world.run(3)
    assert world.specs["x"].slice and world.slices == {"x": Limits(memory=GI)}
    world.down = set()
    world.run()
    assert not world.specs["x"].slice and not world.slices
