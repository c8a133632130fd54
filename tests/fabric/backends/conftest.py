import contextlib
import itertools

import pytest
from msgspec.structs import replace

from deviceplugin.fabric.backends.redfish.backend import Redfish
from deviceplugin.simulation.fabric.switch import System
from tests.support.fabric import ObservedFabric


@pytest.fixture
def make_fabric(tmp_path):
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(*systems, **options):
            fabric = ObservedFabric(
                tmp_path / f"fabric{next(numbers)}", systems or (System("a"), System("b")), **options
            )
            return stack.enter_context(contextlib.closing(fabric))

        yield make


@pytest.fixture
def connect(make_fabric):  # so that clients close before their fabrics
    with contextlib.ExitStack() as stack:

        def make(fabric, move_seconds=20, **changes):
            client = Redfish(replace(fabric.config, **changes), move_seconds=move_seconds)
            return stack.enter_context(contextlib.closing(client))

        yield make
