"""The reconciler of `gpuplug mps`."""

import contextlib
import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Result
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.host.files import make_folder, write_if_changed
from deviceplugin.host.live import LiveFile, read_live, try_lock
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.sharing import MpsMemory, MpsRecord, MpsStatus, ShapeMemory, mps_folder
from deviceplugin.model.status import Status
from deviceplugin.mps.policy import keeps_its_daemon, wants_daemon
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_daemon import EXCLUSIVE_PROCESS, Daemon
from deviceplugin.sharing.mps_files import mps_memory_file, mps_status_file, shapes_file
from deviceplugin.sharing.mps_shm import prepare_shared_memory
from deviceplugin.sharing.shapes import wanted_shapes
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.paths import Paths

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

log = logging.getLogger(__name__)


class Supervisor(Reconciler):
    """Keeps one MPS control daemon running for each GPU that is shared by MPS, and none for the others."""

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery) -> None:
        self._paths = Paths(settings)
        self._memory_file = mps_memory_file(settings)
        self._status_file = LiveFile(mps_status_file(settings))
        make_folder(self._status_file.path.parent)
        if try_lock(self._status_file.path.with_name("lock")) is None:
            raise GpuplugError("another `gpuplug mps` is running on this node")
        try:
            self._records = dict((stored.load(self._memory_file, MpsMemory) or MpsMemory(1)).gpus)
        except stored.DamagedError as error:
            raise GpuplugError(
                f"{error}", "set each GPU's compute mode back with `nvidia-smi -c`, then remove it"
            ) from None
        self._nvml = discovery.nvml
        self._scanner = Scanner(discovery, settings, waker.wake)
        self._ledger_client = LedgerClient(settings, "mps")
        self._answered: dict[str, float] = {}  # the daemons with their limits set, and when they last answered
        self._pipes: dict[str, str] = {}
        self._stopping = False

    def metrics(self) -> "CollectorRegistry":
        from prometheus_client import CollectorRegistry

        return CollectorRegistry()  # The plugin reports a daemon that is down, as a fault of its GPU.

    def watched_folders(self) -> Folders:
        return [self._paths.ledger.parent, self._paths.status.parent]

    def reload(self, settings: Settings) -> bool:
        self._scanner.rescan(settings)
        return True

    def close(self, *, stopping: bool) -> None:
        """Only a stop ends the daemons. After a re-exec or a crash, the next process adopts them."""
        self._stopping = stopping
        self._status_file.remove()
        if stopping and (scan := self._scanner.latest):
            attempts = [self._attempt(gpu_id, None, scan) for gpu_id in list(self._records)]
            if any(attempts):
                raise GpuplugError("; ".join(filter(None, attempts)), "the next start tries again")

    def reconcile(self) -> Result:
        if (scan := self._scanner.current()) is None:
            return STARTING
        return Result(requeue_after=scan.settings.scan_interval, warnings=tuple(self._pass(scan)))

    def _pass(self, scan: Scan) -> list[str]:
        if scan.inventory is None:
            return [scan.problem or ""]
        problems: list[str | None] = []
        try:
            wanted = self._wanted(scan.inventory, scan.settings)
        except (GpuplugError, OSError) as error:
            problems.append(f"keeping the daemons that there are, and starting no other: {describe(error)}")
            wanted = {gpu: record.replicas for gpu, record in self._records.items()}
            self._pipes |= _pipes(scan.settings, wanted)
        if wanted:
            problems += [prepare_shared_memory(scan.settings.mps_root), _closed_parent(scan.settings)]
        problems += [self._attempt(gpu, wanted.get(gpu), scan) for gpu in wanted | self._records]
        try:
            self._publish()
        except OSError as error:
            self._status_file.remove()  # an old status could show a daemon that has died
            problems.append(f"cannot write {describe(error)}")
        return list(filter(None, problems))

    def _replicas(self, inventory: Inventory, settings: Settings) -> dict[str, int]:
        """By the plugin's shapes, which keep a busy GPU as it is; before the plugin's first start, by the config."""
        memory = stored.load(shapes_file(settings), ShapeMemory)
        shapes = memory.shapes if memory else wanted_shapes(inventory, settings)[0]
        return {
            gpu: s.replicas for gpu, shape in shapes.items() for s in shape if s.mode == "mps" and inventory.gpu(gpu)
        }

    def _wanted(self, inventory: Inventory, settings: Settings) -> dict[str, int]:
        """The GPUs that are to have a daemon now, with their replicas."""
        ledger, data = stored.load(self._paths.ledger, Ledger), read_live(self._paths.status)
        if ledger is None and not self._ledger_client.owners().everything:
            raise GpuplugError("the ledger is lost")
        status = stored.decode(data, Status, self._paths.status) if data else None
        replicas = self._replicas(inventory, settings)
        replicas |= {gpu: r.replicas for gpu, r in self._records.items() if ledger and keeps_its_daemon(gpu, ledger)}
        self._pipes = _pipes(settings, replicas)
        return {gpu: count for gpu, count in replicas.items() if wants_daemon(gpu, ledger, status, self._records)}

    def _attempt(self, gpu_id: str, replicas: int | None, scan: Scan) -> str | None:
        try:
            record = self._records.get(gpu_id)
            folder = mps_folder(scan.settings.mps_root, gpu_id)
            if record and (replicas, folder) != (record.replicas, record.folder):
                self._stop(gpu_id, record, scan)
            if replicas:
                self._keep_running(gpu_id, replicas, folder, scan)
        except (GpuplugError, OSError) as error:
            self._answered.pop(gpu_id, None)
            return f"MPS for {gpu_id}: {describe(error)}"
        return None

    def _keep_running(self, gpu_id: str, replicas: int, folder: str, scan: Scan) -> None:
        if time.monotonic() - self._answered.get(gpu_id, -float("inf")) < scan.settings.scan_interval:
            return
        daemon = Daemon(scan.view, scan.settings.run_dir, folder, gpu_id)
        if gpu_id not in self._records:
            self._remember(self._records | {gpu_id: MpsRecord(self._nvml.compute_mode(gpu_id), replicas, folder)})
            # The agent writes the ledger and then reads our record, so one of us sees the other.
            if not wants_daemon(gpu_id, stored.load(self._paths.ledger, Ledger), None, ()):
                self._remember({key: record for key, record in self._records.items() if key != gpu_id})
                return
        alive = daemon.answers()
        if not alive and gpu_id in self._answered:
            del self._answered[gpu_id]
            log.warning("the MPS daemon of %s has died", gpu_id)
            self._publish()
        if gpu_id not in self._answered:
            if self._records[gpu_id].earlier_mode is not None:
                self._nvml.set_compute_mode(gpu_id, EXCLUSIVE_PROCESS)
            if not alive:
                daemon.start()
            gpu = scan.inventory.gpu(gpu_id) if scan.inventory else None
            daemon.limit(replicas, gpu.memory_bytes if gpu else None)
            log.info("the MPS daemon of %s serves %d replicas", gpu_id, replicas)
        self._answered[gpu_id] = time.monotonic()

    def _stop(self, gpu_id: str, record: MpsRecord, scan: Scan) -> None:
        if self._answered.pop(gpu_id, None) and not self._stopping:
            self._publish()
        Daemon(scan.view, scan.settings.run_dir, record.folder, gpu_id).stop()
        if record.earlier_mode is not None:
            self._nvml.set_compute_mode(gpu_id, record.earlier_mode)
        self._remember({key: other for key, other in self._records.items() if key != gpu_id})
        log.info("stopped the MPS daemon of %s", gpu_id)

    def _remember(self, records: dict[str, MpsRecord]) -> None:
        write_if_changed(self._memory_file, stored.encode(MpsMemory(1, records)))
        self._records = records

    def _publish(self) -> None:
        self._status_file.write(stored.encode(MpsStatus(1, self._pipes, tuple(sorted(self._answered)))))


def _pipes(settings: Settings, gpus: Iterable[str]) -> dict[str, str]:
    return {gpu: f"{mps_folder(settings.mps_root, gpu)}/pipe" for gpu in gpus}


def _closed_parent(settings: Settings) -> str | None:
    """Folders above the MPS root are not ours to open. Pods do not mind, since they get a mount."""
    with contextlib.suppress(OSError):
        for folder in Path(settings.mps_root).parents:
            if not folder.stat().st_mode & 0o001:
                return f"other users cannot enter {folder}, so their slot holds cannot reach MPS; `chmod o+x` it"
    return None
