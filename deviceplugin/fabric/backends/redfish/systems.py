"""Which ComputerSystem is which node."""

import contextlib
from collections.abc import Mapping

from deviceplugin.errors import BadInputError
from deviceplugin.fabric.backends.redfish.collection import Collection, canonical, raise_if_unread
from deviceplugin.fabric.backends.redfish.schema import System
from deviceplugin.fabric.backends.redfish.session import MissingError, Session
from deviceplugin.fabric.backends.redfish.transport import Deadline
from deviceplugin.fabric.types import FabricError, FabricRefusedError


class Systems:
    """Finds a node's system by the configuration, or else by its Id, HostName or Name."""

    def __init__(self, session: Session, configured: Mapping[str, str]) -> None:
        self._session, self._configured = session, configured
        self._nodes = {system: node for node, system in configured.items()}
        for node, system in configured.items():
            if self._nodes[system] != node:
                raise BadInputError(f"redfish.systems gives {system} to {node} and another node", "keep one")
        self._collection = Collection(session, System, self._locate)
        self._met: dict[str, str] = {}  # by a system's path, the node that it was last found for
        self._unclaimed: list[System] | None = None  # the systems that the configuration does not name

    def _locate(self, deadline: Deadline) -> str:
        if (systems := self._session.root(deadline).systems) is None:
            raise FabricError("the Redfish service has no Systems", "make redfish.url the fabric manager's")
        return systems.path

    def of(self, node: str, deadline: Deadline) -> System:
        """The node's system, read just now."""
        if node in self._configured:
            if system := self._collection.get(self._configured[node], deadline):
                return system
            raise FabricRefusedError(f"the fabric has no system {self._configured[node]}", "correct redfish.systems")
        if path := next((one.path for one in self._named(node)), None):
            with contextlib.suppress(MissingError):
                system = self._session.read(path, System, deadline)
                if _still_is(node, system) and len(self._named(node)) < 2:
                    self._met[canonical(path)] = node
                    return system
        members = self._survey(deadline)
        fix = f"add `{node}: ID` to redfish.systems"
        match self._named(node):
            case [only]:
                self._met[canonical(only.path)] = node
                return self._session.read(only.path, System, deadline)
            case [one, other, *_]:
                raise FabricRefusedError(f"the systems {one.id} and {other.id} are both {node}", fix)
        raise_if_unread(members)
        raise FabricRefusedError(f"no system of the fabric has the Id, HostName or Name {node}", fix)

    def prepare(self, deadline: Deadline) -> None:
        """Lists the systems once, so that the first attach need not."""
        if self._unclaimed is None:
            with contextlib.suppress(FabricError):
                self._survey(deadline)

    def _survey(self, deadline: Deadline) -> list[System | FabricError]:
        members = list(self._collection.all(deadline).values())
        self._unclaimed = [one for one in members if isinstance(one, System) and one.id not in self._nodes]
        return members

    def _named(self, node: str) -> list[System]:
        matches = [system for system in self._unclaimed or () if node in _names(system)]
        best = min((_names(system).index(node) for system in matches), default=0)
        return [system for system in matches if _names(system)[best] == node]

    def node_at(self, path: str, deadline: Deadline) -> str:
        system = self._session.read(path, System, deadline, wait_if_busy=False)
        met = self._met.get(canonical(path))
        guess = met if met and _still_is(met, system) else (system.host_name or system.id).lower()
        # A name that the configuration gives to another system must not make this one look like that node.
        return self._nodes.get(system.id) or (system.path if guess in self._configured else guess)


def _still_is(node: str, system: System) -> bool:
    return node in _names(system) or not system.host_name  # a host that is down may report no name


def _names(system: System) -> tuple[str, ...]:
    """In order of precedence."""
    host = (system.host_name or "").lower()
    return system.id.lower(), host, (system.name or "").lower()
