"""Reads what only the planner's phases for maintenance need."""

import time
from collections.abc import Collection

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.daemons import has_fabric_manager
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.files import folders_to_watch, identity
from deviceplugin.maintenance.blockers import reset_blockers
from deviceplugin.maintenance.mig.config_file import config_path, read_configs
from deviceplugin.maintenance.peers import reset_peers
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import NVLINK_SCORE
from deviceplugin.model.mig import MigConfigs
from deviceplugin.settings.table import Settings

_BLOCKERS_SECONDS = 5  # Looking for them reads the open files of every process.


class MaintenanceReader:
    """Each reading is kept for as long as it can stand, because most reconciles have no maintenance to do."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._configs: tuple[object, MigConfigs] | None = None
        self._peers: tuple[Scan, dict[str, tuple[str, ...]]] | None = None
        self._blockers: dict[str, tuple[float, tuple[str, ...]]] = {}

    def folders(self) -> list[str]:
        path = config_path(self._settings)
        return folders_to_watch(path) if path and self._settings.mig_manager else []

    def mig_configs(self) -> MigConfigs | Unknown:
        if not self._settings.mig_manager or (path := config_path(self._settings)) is None:
            return {}
        try:
            version = identity(path)
            if self._configs is None or self._configs[0] != version:
                self._configs = version, read_configs(self._settings)
        except (GpuplugError, OSError) as error:
            return Unknown(describe(error))
        return self._configs[1]

    def reset_peers(self, scan: Scan) -> dict[str, tuple[str, ...]]:
        if scan.inventory is None or all(score < NVLINK_SCORE for _, _, score in scan.inventory.links):
            return {}
        if self._peers is None or self._peers[0] is not scan:
            self._peers = scan, reset_peers(scan.inventory, fabric_manager=has_fabric_manager(scan.view))
        return self._peers[1]

    def reset_blockers(self, scan: Scan, gpu_ids: Collection[str]) -> dict[str, tuple[str, ...]]:
        now = time.monotonic()
        recent = {
            key: one for key, one in self._blockers.items() if key in gpu_ids and now - one[0] < _BLOCKERS_SECONDS
        }
        for gpu_id in set(gpu_ids) - recent.keys():
            gpu = scan.inventory.gpu(gpu_id) if scan.inventory else None
            recent[gpu_id] = now, reset_blockers(self._settings, scan, gpu) if gpu else ()
        self._blockers = recent
        return {gpu_id: blockers for gpu_id, (_, blockers) in recent.items()}
