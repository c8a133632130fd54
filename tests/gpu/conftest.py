import pynvml
import pytest

from deviceplugin.gpu.discovery import Discovery
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost


class Rig:
    """A simulated host, and one Discovery that lives through its changes."""

    def __init__(self, host, root, **settings):
        self.host, self.root = SimulatedHost(host, root), root
        self.settings = self.host.apply(Settings(**{"state_dir": str(root.parent / "state")} | settings))
        self.discovery = Discovery(self.host.load_library)

    def scan(self):
        return self.discovery.scan(HostView(self.settings), self.settings)

    def inject(self, name, *arguments):
        with self.host.changing() as machine:
            inject(machine, name, arguments, self.host.state)

    def view(self):
        return HostView(self.settings)

    def card(self, position=0):
        return self.host.state.read().gpus[position]

    def faulty(self):
        """The positions, in the host file, of the GPUs that are unhealthy now."""
        uuids = [card.uuid for card in self.host.state.read().gpus]
        return sorted(uuids.index(gpu.uuid) for gpu in self.scan().gpus if gpu.fault)


@pytest.fixture
def make_rig(tmp_path, monkeypatch):
    """Makes the test's one rig, with pynvml as in a new process."""
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    rigs = []

    def make(host="pcie", **settings):
        rigs.append(Rig(host, tmp_path / "host", **settings))
        return rigs[-1]

    yield make
    for rig in rigs:  # lets hung calls end
        with rig.host.changing() as machine:
            machine.troubled_calls, machine.slow_calls = {}, {}
            for card in machine.gpus:
                card.condition = "lost"
