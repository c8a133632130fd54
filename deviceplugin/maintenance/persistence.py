"""Making nvidia-persistenced let go of one GPU for a reset or an unbind, and giving the GPU back to it.

A GPU is recorded before its persistence is turned off, and the record goes only after it is on again. So whoever calls
`restore` next finishes what a crash has left, and the agent does that by itself. The record of a GPU that has left
NVIDIA's driver stays until that address has the driver again. A reboot voids every record.

The NVML gate keeps the two sides apart: `paused` runs with the gate shut, and `restore` inside it.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu import daemons
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.missing import driver_bindings
from deviceplugin.gpu.programs import ProgramHungError
from deviceplugin.host import files
from deviceplugin.host.view import HostView
from deviceplugin.model.assignments import Record
from deviceplugin.model.inventory import PCI_ADDRESS
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)


class _Paused(Record, frozen=True):
    """`persistence/ADDRESS.json`."""

    version: Literal[1]
    boot_id: str
    binding: str = ""  # of the GPU to its kernel driver, which tells whether it has been bound anew since


@contextlib.contextmanager
def paused(settings: Settings, view: HostView, addresses: Sequence[str]) -> Iterator[None]:
    """Call with the gate shut. A failure to turn persistence on again is logged, and left to a later `restore`."""
    try:
        for address in addresses:
            if daemons.is_persistent(view, settings.run_dir, address):
                remember(settings, view, address)
                try:
                    daemons.set_persistence(view, settings.run_dir, address, on=False)
                except GpuplugError as error:
                    # A broken GPU does not answer. If the daemon still has it open, the caller's next step says so.
                    log.warning("%s", error)
                    if not isinstance(error, ProgramHungError):
                        files.remove(_record_file(settings, address))
        yield
    finally:
        for problem in _restore(settings, view):
            log.warning("%s", problem)


def remember(settings: Settings, view: HostView, address: str) -> None:
    """Makes a later `restore` turn the GPU's persistence on."""
    record = _Paused(1, view.boot_id(), driver_bindings(view).get(address, ""))
    files.write_if_changed(_record_file(settings, address), stored.encode(record))


def _record_file(settings: Settings, address: str) -> Path:
    return Paths(settings).persistence / f"{address}.json"


def is_due(settings: Settings, view: HostView) -> bool:
    """Whether `restore` has a GPU to work on."""
    records = _records(settings)
    return bool(records) and not records.keys().isdisjoint(driver_bindings(view))


def restore(settings: Settings, view: HostView) -> list[str]:
    """Returns what has failed. While the gate is shut it does nothing, since a reset may be under way."""
    gate = NvmlGate(settings.run_dir)
    try:
        return _restore(settings, view) if gate.enter() else []
    finally:
        gate.leave()


def _records(settings: Settings) -> dict[str, Path]:
    listed = files.list_folder(Paths(settings).persistence, "*.json")
    return {path.stem: path for path in listed if PCI_ADDRESS.fullmatch(path.stem)}


def _restore(settings: Settings, view: HostView) -> list[str]:
    problems = []
    for address, path in _records(settings).items():
        try:
            _restore_one(settings, view, address, path)
        except (GpuplugError, OSError) as error:
            problems.append(f"the persistence mode of {address} is still off: {describe(error)}")
    return problems


def _restore_one(settings: Settings, view: HostView, address: str, path: Path) -> None:
    try:
        record = stored.load(path, _Paused)
    except stored.DamagedError:  # Its name says all that matters.
        record = _Paused(1, view.boot_id())
    if record and record.boot_id == view.boot_id():
        if (binding := driver_bindings(view).get(address)) is None:
            return
        # The daemon does not know a GPU that has been bound anew, so the driver's own mode is set for that one.
        daemons.set_persistence(view, settings.run_dir, address, on=True, by_daemon=binding == record.binding)
    files.remove(path)
