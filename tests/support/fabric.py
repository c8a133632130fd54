"""The simulated fabric, with a view of its inside."""

import collections

import msgspec

from deviceplugin.simulation.fabric.folder import FabricFolder, Move
from deviceplugin.simulation.fabric.server import SimulatedFabric

_REQUESTS_KEPT = 100_000


class ObservedFolder(FabricFolder):
    def log(self):
        path = self.folder / "log.jsonl"
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [msgspec.json.decode(line, type=Move) for line in whole_lines]


class ObservedFabric(SimulatedFabric, ObservedFolder):
    def __init__(self, folder, systems, **options):
        super().__init__(folder, systems, **options)
        self.requests = collections.deque(maxlen=_REQUESTS_KEPT)  # the method, target and status of each
        self._server.answer = self._answer

    def _answer(self, request):
        reply = self.service.answer(request)
        self.requests.append((request.method, request.target, reply.status))
        return reply

    def attached(self):
        """By GPU, its node."""
        with self.switch.lock:
            return {block.id: block.node for block in self.switch.blocks.values() if block.node}

    def expire_sessions(self):
        with self.switch.lock:
            self.service.sessions.clear()
