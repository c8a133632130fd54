import contextlib
import gc
import signal
from pathlib import Path

import pynvml
import pytest
from hypothesis import settings

from deviceplugin.gpu.scanner import Scanner
from tests.support.forked import ForkServer
from tests.support.node import Node

# A run started in the background or by nohup ignores these, and so would the commands that the tests signal.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGQUIT, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)

# The same examples on every run, and no deadline that load could miss.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make no garbage, and each full collection would walk all that they made."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The release's scenes take a minute, so they start first. Otherwise one worker ends long after the others."""
    items.sort(key=lambda item: item.path.parent.name != "release")


@pytest.fixture(scope="session")
def _fork_server():
    with contextlib.closing(ForkServer()) as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def _forked_commands(request, _fork_server):
    """The tests in daemon/ are about how a process starts and ends, so theirs are new ones."""
    Node.fork_server = None if request.path.parent.name == "daemon" else _fork_server


@pytest.fixture(autouse=True)
def _own_nvml(monkeypatch):
    """pynvml keeps the functions of the first library that it was given, which must not answer for the next test."""
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", dict(pynvml._nvmlGetFunctionPointer_cache))


@pytest.fixture
def samples():
    """Other people's real files, which are not part of this repository."""
    folder = Path(__file__).resolve().parents[2] / "shared/samples"
    if not folder.is_dir():
        pytest.skip("../shared/samples is absent")
    return folder


@pytest.fixture
def make_node():
    with contextlib.ExitStack() as stack:
        yield lambda host="a100": stack.enter_context(Node.temporary(str(host)))


@pytest.fixture
def start_scanner():
    """Starts scanners, and stops them after the test, or they would open the NVML of a later test's host."""
    scanners = []

    def start(*arguments):
        scanners.append(Scanner(*arguments))
        return scanners[-1]

    yield start
    for scanner in scanners:
        assert scanner.stop(20)
