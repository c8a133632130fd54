"""The files through which `gpuplug mps` and the other processes talk."""

from pathlib import Path

from deviceplugin.errors import describe
from deviceplugin.host.live import read_live
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.sharing import MpsMemory, MpsStatus
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored


def shapes_file(settings: Settings) -> Path:
    return Path(settings.state_dir, "shapes.json")


def mps_lock_file(settings: Settings) -> Path:
    return mps_status_file(settings).with_name("lock")


def mps_memory_file(settings: Settings) -> Path:
    return Path(settings.state_dir, "mps.json")


def mps_status_file(settings: Settings) -> Path:
    return Path(settings.run_dir, "mps", "status.json")


def mps_gpus(settings: Settings) -> frozenset[str] | Unknown:
    """The GPUs that may have a daemon, or may still be in the compute mode that a daemon needs."""
    try:
        return frozenset((stored.load(mps_memory_file(settings), MpsMemory) or MpsMemory(1)).gpus)
    except (stored.DamagedError, OSError) as error:
        return Unknown(describe(error))


def mps_status(settings: Settings) -> MpsStatus:
    """Empty unless `gpuplug mps` is running."""
    path = mps_status_file(settings)
    try:
        data = read_live(path)
        return stored.decode(data, MpsStatus, path) if data else MpsStatus(1)
    except (OSError, stored.DamagedError):
        return MpsStatus(1)
