"""The helper's side of its socket. It trusts the agent with holds, and with nothing else."""

import contextlib
import logging
import os
import signal
import socket
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deviceplugin.agent.planner.checks import visible_names
from deviceplugin.agent.privileged import first_release, protocol
from deviceplugin.agent.privileged.operations import LocalOperations, device_nodes, hidden_processes, privilege_problem
from deviceplugin.agent.privileged.protocol import FirstReleaseReply, Reply, Request
from deviceplugin.agent.systemd import SliceManager
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import DriverReplacedError, GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.gpu.tegra_nvmap import ClientList, Clients, NoList
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import try_lock
from deviceplugin.model.assignments import id_problem, text_problem
from deviceplugin.model.evidence import ProcessQuery, Unknown
from deviceplugin.model.ledger import Allocation
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 2
_SCAN_SECONDS = 10


class Helper:
    """Serves the agent's requests as root, one at a time, and checks each as if it were hostile."""

    def __init__(self, settings: Settings, agent_uid: int, discovery: Discovery, slices: SliceManager) -> None:
        if problem := privilege_problem(settings):
            raise GpuplugError(f"the helper needs root: {problem}")
        self._socket = Path(settings.helper_socket)
        self._settings = settings
        self._agent_uid = agent_uid
        self._slices = slices
        self._paths = Paths(settings)
        self._env_folder = self._paths.env_files
        self._operations = LocalOperations(settings, self._paths, slices)
        self._scanned = Waker()
        self._scanner = Scanner(discovery, settings, self._scanned.wake)

    def run(self) -> None:
        make_folder(self._socket.parent)
        _require_ours(self._socket.parent, self._socket.parent.stat())
        if try_lock(self._socket.with_suffix(".lock")) is None:
            raise GpuplugError(f"another helper serves {self._socket}")
        signal.signal(signal.SIGINT, lambda *_: sys.exit(0))
        # The socket gets its name only once it listens, because that name wakes the agent.
        unready = self._socket.with_suffix(".new")
        unready.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(unready))
            try:
                unready.chmod(0o600)
                os.chown(unready, self._agent_uid, -1)
                listener.listen()
                unready.replace(self._socket)
                log.info("serving user %d on %s", self._agent_uid, self._socket)
                while True:
                    with listener.accept()[0] as connection, contextlib.suppress(OSError):
                        protocol.send(connection, self._reply(connection))
            finally:
                unready.unlink(missing_ok=True)
                self._socket.unlink(missing_ok=True)

    def _reply(self, connection: socket.socket) -> Reply | FirstReleaseReply:
        try:
            if (uid := protocol.peer_uid(connection)) != self._agent_uid:
                raise GpuplugError(f"user {uid} is not the agent's", "check --agent-user")
            data = protocol.receive(connection, protocol.MAX_REQUEST_BYTES, _REQUEST_SECONDS)
            connection.settimeout(_REQUEST_SECONDS)
            return self._serve(protocol.decode_request(data))
        except DriverReplacedError:
            raise
        except (GpuplugError, OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            log.warning("refused a request: %.500r", describe(error))
            return Reply(error=describe(error))

    def _serve(self, request: Request) -> Reply | FirstReleaseReply:
        operations = self._operations
        if hasattr(request, "id") and (problem := id_problem(request.id)):
            raise GpuplugError(problem)
        match request:
            case protocol.WriteFiles(allocation=allocation, rescan=rescan):
                scan = self._scan(rescan=rescan)
                checked = _checked(allocation, scan)
                with self._own_env_folder():
                    if not checked.visible:
                        operations.withdraw_spec(checked.id)
                        atoms = ", ".join(checked.atoms) or "any atom"
                        raise GpuplugError(f"the helper does not find {atoms} on this host")
                    operations.write_files(checked, scan)
            case protocol.RemoveFiles(id=allocation_id):
                with self._own_env_folder():
                    operations.remove_files(allocation_id)
            case protocol.ApplySlice(id=allocation_id, limits=limits):
                if reason := self._slices.unavailable():
                    raise GpuplugError(reason)
                operations.apply_slice(allocation_id, limits)
            case protocol.RemoveSlice(id=allocation_id):
                return Reply(done=operations.remove_slice(allocation_id))
            case protocol.ReadCheckpoint():
                checkpoint = operations.checkpoint()
                return Reply(error=checkpoint.why) if isinstance(checkpoint, Unknown) else Reply(checkpoint=checkpoint)
            case protocol.ReadPodResources(instances=instances, own_dra=own_dra):
                listing, foreign = operations.pod_resources(instances, own_dra=own_dra)
                known = Reply(error=listing.why) if isinstance(listing, Unknown) else Reply(pod_resources=listing)
                return replace(known, foreign_plugins=foreign)
            case protocol.ReadProcesses(query=ProcessQuery() as query):
                running = operations.processes(self._scan(), query)
                return Reply(error=running.why) if isinstance(running, Unknown) else Reply(processes=running)
            case protocol.ReadProcesses(environments=bool(environments), active=frozenset() | None as active):
                if hidden := hidden_processes(self._settings):
                    return Reply(error=hidden.why)
                nodes = device_nodes(self._scan())
                return first_release.list_processes(self._settings.proc_root, nodes, environments, active)
            case protocol.ReadProcesses():
                raise GpuplugError("the request has no query")
            case protocol.ReadOpeners(gpu=gpu_id):
                pids = operations.openers(self._scan(), gpu_id)
                return Reply(error=pids.why) if isinstance(pids, Unknown) else Reply(openers=pids)
            case protocol.ReadTegraClients():
                return _clients_reply(operations.tegra_clients(self._scan()))
        return Reply(done=True)

    def _scan(self, *, rescan: bool = False) -> Scan:
        old = self._scanner.latest if rescan else None
        if old:
            self._scanner.rescan(self._settings)
        end = time.monotonic() + _SCAN_SECONDS
        while (scan := self._scanner.current()) is None or (old and scan.view is old.view):
            if not self._scanned.wait(end - time.monotonic()):
                raise GpuplugError("the driver has not answered the helper yet")
        return scan

    @contextlib.contextmanager
    def _own_env_folder(self) -> Iterator[None]:
        """Makes the paths of env files go through a descriptor of their folder.

        The agent can write to the folder above, and might put a link in this one's place at any moment.
        """
        make_folder(self._env_folder.parent)
        with contextlib.suppress(FileExistsError):
            self._env_folder.mkdir()
        folder = os.open(self._env_folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            _require_ours(self._env_folder, os.fstat(folder))
            os.fchmod(folder, 0o755)
            self._paths.env_files = Path(f"/proc/self/fd/{folder}")
            yield
        finally:
            self._paths.env_files = self._env_folder
            os.close(folder)


def _clients_reply(clients: Clients) -> Reply:
    if isinstance(clients, ClientList):
        return Reply(tegra_clients=clients)
    return Reply(no_tegra_clients=clients) if isinstance(clients, NoList) else Reply(error=clients.why)


def _require_ours(folder: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise GpuplugError(f"{folder} can be written by others", "give it to root, with mode 0755")


def _checked(allocation: Allocation, scan: Scan) -> Allocation:
    """The allocation with the device names that the helper itself finds for its atoms."""
    if problem := text_problem(allocation.assignment):
        raise GpuplugError(problem)
    visible = visible_names(allocation.parsed, scan.inventory) or ()
    return replace(allocation, atoms=tuple(map(str, allocation.parsed)), visible=visible)
