import contextlib

import pytest

from tests.support.agent import Rig


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:
        yield lambda host: stack.enter_context(Rig.temporary(host))


@pytest.fixture(scope="module")
def _alone():
    with Rig.temporary("mig") as rig:
        yield rig.start_alone()


@pytest.fixture
def alone(_alone):
    """A shared host with no kubelet: GPU 0 has three MIG instances, GPU 1 is whole."""
    yield _alone
    _alone.clear()


@pytest.fixture(scope="module")
def _node():
    with Rig.temporary("pcie") as rig:
        rig.kubelet.start()
        rig.start("serve", DEVICE_LIST_STRATEGY="cdi-cri")
        rig.agent = rig.start_agent()
        yield rig


@pytest.fixture
def node(_node):
    """A shared node with a kubelet, the plugin and four GPUs."""
    _node.offers(0, 1, 2, 3)
    yield _node
    _node.clear()
