"""The reconciler of `gpuplug mps`: it observes the shapes and the ledger, and carries out what `policy.py` decides.

A GPU is recorded in `mps.json` before its compute mode changes or its daemon starts, and is dropped from there only
after both are undone. So a kill at any point leaves a record, which blocks the GPU's moves until the next process has
cleaned up.
"""

import contextlib
import logging
import time
from collections.abc import Iterable
from pathlib import Path

from deviceplugin.daemon.reconciler import STARTING, Folders, Reconciler, Registry, Result
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.sharing import MpsMemory, MpsRecord, MpsStatus, ShapeMemory, mps_folder
from deviceplugin.model.status import Status
from deviceplugin.mps.policy import Observation, actions, configured_replicas, wanted_daemons, wants_daemon
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_daemon import EXCLUSIVE_PROCESS, Daemon, prepare_shared_memory
from deviceplugin.sharing.mps_files import mps_lock_file, mps_memory_file, mps_status_file, shapes_file
from deviceplugin.sharing.shapes import wanted_shapes
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)


def singleton(settings: Settings) -> Singleton:
    return Singleton("`gpuplug mps`", mps_lock_file(settings))


class Supervisor(Reconciler):
    """Keeps one MPS control daemon running for each GPU that is shared by MPS, and none for the others."""

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery) -> None:
        self._paths = Paths(settings)
        self._memory_file = mps_memory_file(settings)
        self._status_file = LiveFile(mps_status_file(settings))
        try:
            self._records = dict((stored.load(self._memory_file, MpsMemory) or MpsMemory(1)).gpus)
        except stored.DamagedError as error:
            remedy = "set each GPU's compute mode back with `nvidia-smi -c`, then remove it"
            raise GpuplugError(str(error), remedy) from None
        self._nvml = discovery.nvml
        self._scanner = Scanner(discovery, settings, waker.wake)
        self._ledger_client = LedgerClient(settings, "mps")
        self._answered: dict[str, float] = {}  # the daemons with their limits set, and when they last answered
        self._pipes: dict[str, str] = {}
        self._stopping = False

    def metrics(self) -> Registry:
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
        scan = self._scanner.latest
        if stopping and scan and (problems := self._act({}, scan)):
            raise GpuplugError("; ".join(problems), "the next start tries again")

    def reconcile(self) -> Result:
        if (scan := self._scanner.current()) is None:
            return STARTING
        settings = scan.settings
        if scan.inventory is None:
            return Result(requeue_after=settings.scan_interval, warnings=(scan.problem or "",))
        problems: list[str | None] = []
        try:
            observation = self._observe(scan.inventory, settings)
            self._pipes = _pipes(settings, configured_replicas(observation))
            wanted = wanted_daemons(observation)
        except (GpuplugError, OSError) as error:
            problems.append(f"keeping the daemons that there are, and starting no other: {describe(error)}")
            wanted = {gpu: record.replicas for gpu, record in self._records.items()}
            self._pipes |= _pipes(settings, wanted)
        if wanted:
            problems += [prepare_shared_memory(settings.mps_root), _closed_parent(settings)]
        problems += self._act(wanted, scan)
        try:
            self._publish()
        except OSError as error:
            self._status_file.remove()  # An old status could show a daemon that has died.
            problems.append(f"cannot write {describe(error)}")
        return Result(requeue_after=settings.scan_interval, warnings=tuple(filter(None, problems)))

    def _observe(self, inventory: Inventory, settings: Settings) -> Observation:
        ledger = stored.load(self._paths.ledger, Ledger)
        data = read_live(self._paths.status)
        if ledger is None and not self._ledger_client.owners().everything:
            raise GpuplugError("the ledger is lost")
        status = stored.decode(data, Status, self._paths.status) if data else None
        # The plugin's shapes keep a busy GPU as it is, so the config counts only before the plugin's first start.
        memory = stored.load(shapes_file(settings), ShapeMemory)
        shapes = memory.shapes if memory else wanted_shapes(inventory, settings)[0]
        present = {gpu: shape for gpu, shape in shapes.items() if inventory.gpu(gpu)}
        return Observation(shapes=present, ledger=ledger, status=status, records=self._records)

    def _act(self, wanted: dict[str, int], scan: Scan) -> list[str]:
        """Returns what has failed. One GPU's failure does not hold up the others."""
        problems = []
        for action in actions(wanted, self._records, scan.settings.mps_root):
            try:
                if action.stop:
                    self._stop(action.gpu_id, action.stop, scan)
                if action.replicas:
                    self._keep_running(action.gpu_id, action.replicas, action.folder, scan)
            except (GpuplugError, OSError) as error:
                self._answered.pop(action.gpu_id, None)
                problems.append(f"MPS for {action.gpu_id}: {describe(error)}")
        return problems

    def _keep_running(self, gpu_id: str, replicas: int, folder: str, scan: Scan) -> None:
        if time.monotonic() - self._answered.get(gpu_id, -float("inf")) < scan.settings.scan_interval:
            return
        daemon = Daemon(scan.view, scan.settings.run_dir, folder, gpu_id)
        if gpu_id not in self._records:
            self._remember(self._records | {gpu_id: MpsRecord(self._nvml.compute_mode(gpu_id), replicas, folder)})
            # The agent writes the ledger and then reads our record, and we do the reverse. So if the GPU starts to
            # move just now, at least one of us notices.
            if not wants_daemon(gpu_id, stored.load(self._paths.ledger, Ledger), None, ()):
                self._forget(gpu_id)
                return
        alive = daemon.is_running()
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
        self._forget(gpu_id)
        log.info("stopped the MPS daemon of %s", gpu_id)

    def _forget(self, gpu_id: str) -> None:
        self._remember({key: record for key, record in self._records.items() if key != gpu_id})

    def _remember(self, records: dict[str, MpsRecord]) -> None:
        write_if_changed(self._memory_file, stored.encode(MpsMemory(1, records)))
        self._records = records

    def _publish(self) -> None:
        self._status_file.write(stored.encode(MpsStatus(1, self._pipes, tuple(sorted(self._answered)))))


def _pipes(settings: Settings, gpus: Iterable[str]) -> dict[str, str]:
    return {gpu: f"{mps_folder(settings.mps_root, gpu)}/pipe" for gpu in gpus}


def _closed_parent(settings: Settings) -> str | None:
    """Warns of a closed folder above the MPS root, which is not ours to open. Pods get a mount, and do not mind."""
    with contextlib.suppress(OSError):
        for folder in Path(settings.mps_root).parents:
            if not folder.stat().st_mode & 0o001:
                return f"other users cannot enter {folder}, so their slot holds cannot reach MPS; `chmod o+x` it"
    return None
