"""The agent's side of the helper's socket."""

import contextlib
import os
import socket
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deviceplugin.agent.privileged import protocol
from deviceplugin.agent.privileged.hold_files import grant_files
from deviceplugin.agent.privileged.protocol import Reply, Request
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra_nvmap import Clients, NoList
from deviceplugin.host.files import identity
from deviceplugin.model.evidence import CheckpointView, PodResourcesView, Processes, ProcessQuery, Unknown
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits
from deviceplugin.sharing.mps_files import mps_status
from deviceplugin.state.paths import Paths

_TIMEOUT_SECONDS = 45  # enough for two calls to systemd


class HelperClient:
    """Does the privileged operations by asking the helper."""

    def __init__(self, path: str, paths: Paths) -> None:
        self._path = path
        self._paths = paths
        self._written: dict[str, object] = {}  # by hold, the fingerprint after its last write
        # Each hold's grant files are listed once, after a write, because a listing for each hold slows a reconcile.
        self._grants: dict[str, list[Path]] = {}
        self._rescanned_for: Scan | None = None  # The helper has scanned the driver since this scan of ours.

    def missing_privileges(self) -> str | None:
        return None  # A helper that is down is a failure to retry, and no reason to refuse a hold.

    def checkpoint(self) -> CheckpointView | Unknown:
        reply = self._ask(protocol.ReadCheckpoint())
        return reply.checkpoint or _unknown(reply)

    def pod_resources(
        self, instances: Collection[str], *, own_dra: bool
    ) -> tuple[PodResourcesView | Unknown, tuple[str, ...]]:
        reply = self._ask(protocol.ReadPodResources(tuple(instances), own_dra))
        return reply.pod_resources or _unknown(reply), reply.foreign_plugins

    def processes(self, scan: Scan, query: ProcessQuery) -> Processes:
        reply = self._ask(protocol.ReadProcesses(query))
        return _unknown(reply) if reply.processes is None else reply.processes

    def openers(self, scan: Scan, gpu_id: str) -> tuple[int, ...] | Unknown:
        reply = self._ask(protocol.ReadOpeners(gpu_id))
        return _unknown(reply) if reply.openers is None else reply.openers

    def tegra_clients(self, scan: Scan) -> Clients:
        reply = self._ask(protocol.ReadTegraClients())
        if reply.request_unknown:
            return NoList("the helper is of an earlier release; restart it")
        return reply.tegra_clients or reply.no_tegra_clients or _unknown(reply)

    def has_files(self, allocation: Allocation, scan: Scan) -> bool:
        return self._written.get(allocation.id) == self._fingerprint(allocation, scan)

    def write_files(self, allocation: Allocation, scan: Scan) -> None:
        self._do(protocol.WriteFiles(allocation, rescan=scan != self._rescanned_for))
        self._rescanned_for = scan
        self._grants[allocation.id] = grant_files(self._paths.env_files, allocation.id)
        self._written[allocation.id] = self._fingerprint(allocation, scan)

    def remove_files(self, allocation_id: str) -> None:
        self._written.pop(allocation_id, None)
        self._grants.pop(allocation_id, None)
        self._do(protocol.RemoveFiles(allocation_id))

    def apply_slice(self, allocation_id: str, limits: Limits) -> None:
        self._do(protocol.ApplySlice(allocation_id, limits))

    def remove_slice(self, allocation_id: str) -> bool:
        return self._do(protocol.RemoveSlice(allocation_id))

    def _fingerprint(self, allocation: Allocation, scan: Scan) -> object:
        """The files are right for as long as none of this changes."""
        paths = *self._paths.spec_places(allocation.id), self._paths.env_file(allocation.id)
        files = list(map(identity, (*paths, *self._grants.get(allocation.id, ()))))
        return replace(allocation, state="bound"), scan, mps_status(scan.settings), files

    def _do(self, request: Request) -> bool:
        reply = self._ask(request)
        if reply.error:
            raise GpuplugError(reply.error)
        return reply.done

    def _ask(self, request: Request) -> Reply:
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_TIMEOUT_SECONDS)
                connection.connect(self._path)
                if protocol.peer_uid(connection) not in (0, os.geteuid()):  # Its replies decide what is free.
                    raise GpuplugError("it does not run as root")
                with contextlib.suppress(BrokenPipeError):  # It has refused without reading, and its reply says why.
                    protocol.send(connection, request)
                data = protocol.receive(connection, protocol.MAX_REPLY_BYTES, _TIMEOUT_SECONDS)
            return msgspec.json.decode(data, type=Reply)
        except (OSError, GpuplugError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            problem = f"the helper on {self._path} does not serve us ({describe(error)})"
            return Reply(error=f"{problem}; check `gpuplug helper`")


def _unknown(reply: Reply) -> Unknown:
    return Unknown(reply.error or "the helper's answer is empty")
