"""The list of GPUs that a node has had, which outlasts restarts and reboots.

Every long-running process keeps this one file, so that they all miss the same GPUs. A process takes the list over
at its first scan. From then on it adds the GPUs that it sees, and removes those that were replaced. When an entry
disappears, somebody else has forgotten that GPU, as `gpuplug health clear` does, and the process follows.

There is no lock. A write is rare, and one that is overwritten is repeated at the next scan.
"""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.known import KnownGpu, KnownGpus
from deviceplugin.parsing.files import MAX_STORED_BYTES, read_file
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)


def known_file(settings: Settings) -> Path:
    return file_about_gpus(settings, "gpus")


def file_about_gpus(settings: Settings, stem: str) -> Path:
    return Path(settings.state_dir, f"{stem}{settings.gpu_files_suffix}.json")


def forget(settings: Settings, gpu_id: str) -> None:
    """Removes a GPU from every list. A process whose driver still shows the GPU adds it again."""
    for path in Path(settings.state_dir).glob("gpus*.json"):
        try:
            known = _read(path)
        except ValueError as error:
            raise GpuplugError(str(error), "remove it, which forgets every missing GPU") from None
        _write(path, replace(known, gpus=tuple(gpu for gpu in known.gpus if gpu.id != gpu_id)))


class KnownFile:
    """One process's access to the list: `load` before each scan, and `store` after it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored = KnownGpus(1)  # as last read or written
        self._own: dict[str, KnownGpu] = {}  # this process's GPUs at its last `store`
        self._readable = True
        self._problems = ChangeLog(log)

    def load(self) -> tuple[KnownGpus, frozenset[str]]:
        """The list, and the GPUs that somebody has forgotten since the last call. An unreadable file forgets none."""
        before = self._stored
        try:
            self._stored, self._readable = _read(self._path), True
        except (OSError, ValueError) as error:
            if self._readable:
                log.warning("%s; writing it again from the GPUs that are known now", describe(error))
            self._readable = False
        still_listed = {*(gpu.id for gpu in self._stored.gpus), *self._stored.fabric}
        return self._stored, frozenset(gpu.id for gpu in before.gpus) - still_listed

    def store(
        self, inventory: Inventory, bindings: Mapping[str, str], dropped: Collection[str], fabric: Collection[str]
    ) -> None:
        """Call after `load`. A GPU on VFIO is left out, because somebody has put it there on purpose."""
        stored = self._stored
        # No ID ever leaves this list: a process that still lists a detached GPU would then enter it as missing.
        # The fabric's pool bounds its length.
        fabric = sorted({*stored.fabric, *fabric})
        left_out = {*dropped, *fabric, *(gpu.id for gpu in inventory.gpus if gpu.passed_through)}
        own = {gpu.id: KnownGpu.of(gpu, bindings.get(gpu.pci or "")) for gpu in inventory.gpus}
        # Only changes are written, or two processes that see the GPUs differently would overwrite each other for ever.
        if stored.gpus and stored.platform != inventory.platform and own == self._own:
            return
        gpus = {gpu.id: gpu for gpu in stored.gpus if stored.platform == inventory.platform}
        gpus |= {key: gpu for key, gpu in own.items() if key not in gpus or gpu != self._own.get(key)}
        kept = tuple(gpu for gpu in gpus.values() if gpu.id not in left_out)
        wanted = KnownGpus(1, inventory.platform, kept, tuple(fabric))
        try:
            if wanted != stored or not self._readable:
                _write(self._path, wanted)
        except OSError as error:
            if isinstance(error, PermissionError) and stored.gpus:
                return  # an agent that is not root cannot replace the file that its helper keeps
            self._problems.log([f"cannot write {describe(error)}, so a restart would forget a GPU that is missing"])
        else:
            self._stored, self._own = wanted, own
            self._problems.log([])


def _read(path: Path) -> KnownGpus:
    try:
        return msgspec.json.decode(read_file(path, MAX_STORED_BYTES), type=KnownGpus)
    except FileNotFoundError:
        return KnownGpus(1)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or from a newer gpuplug: {error}") from error


def _write(path: Path, known: KnownGpus) -> None:
    write_if_changed(path, msgspec.json.format(msgspec.json.encode(known), indent=2) + b"\n")
