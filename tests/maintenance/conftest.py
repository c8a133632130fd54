import contextlib

import pytest

from tests.maintenance.rig import MaintenanceRig


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda host: stack.enter_context(MaintenanceRig.temporary(host))
