import contextlib

import pytest

from deviceplugin.kubelet.api import dra_pb2
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from tests.support.dra import ALL_GATES, DraRig


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda host: stack.enter_context(DraRig.temporary(host))


@pytest.fixture(scope="module")
def _hopper():
    with DraRig.temporary("h100") as rig:
        rig.own()
        yield rig.start_driver(ALL_GATES)


@pytest.fixture
def hopper(_hopper):
    """A shared node with four H100s, all DRA's, and every gate but shares."""
    _hopper.follows_ledger()
    wait_for(lambda: len(_hopper.slices()) == 4, "a slice for each GPU")
    yield _hopper
    _hopper.unprepare(*(dra_pb2.Claim(uid=uid) for uid in _hopper.records()))
    _hopper.own()


@pytest.fixture(scope="module")
def _idle_hopper():
    with DraRig.temporary("h100") as rig:
        yield rig


@pytest.fixture
def idle_hopper(_idle_hopper):
    """A shared node with four H100s, all DRA's, on which no driver runs."""
    rig = _idle_hopper
    rig.own()
    yield rig
    with rig.host.changing() as machine:
        for position, card in enumerate(machine.gpus):
            card.processes.clear()
            inject(machine, "mend", (str(position),))
    for path in (rig.paths.claims, *rig.cdi_dir.glob("*")):
        path.unlink(missing_ok=True)
    for process in rig.kubelet.proc.root.glob("[0-9]*"):
        rig.kubelet.proc.end(int(process.name))
