"""Setting a simulated host up, pointing the settings at it, and changing it while it runs."""

import contextlib
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from deviceplugin.errors import BadInputError
from deviceplugin.gpu import sysfs
from deviceplugin.host.files import make_folder, write_if_changed
from deviceplugin.host.view import host_root
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.settings.table import DEFAULT_HOOK_PATH, Settings
from deviceplugin.simulation.machine import Machine, SharedState, host_file, read_host
from deviceplugin.simulation.nvml import SimulatedLibrary

_MPS_CONTROL, _MPS_SERVER = "usr/bin/nvidia-cuda-mps-control", "usr/bin/nvidia-cuda-mps-server"


class SimulatedHost:
    """Simulated hardware in a folder, laid out on first use. Every process that names that folder shares it."""

    def __init__(self, host: str, root: Path) -> None:
        self.root = root.absolute()
        self._host = host
        self.state = SharedState(self.root)
        description, laid_out = read_file(host_file(host), MAX_BYTES), self.root / "host.yaml"
        if not self.state.path.exists():
            self._create(description, laid_out)
        elif laid_out.exists() and laid_out.read_bytes() != description:
            raise BadInputError(f"{self.root} was laid out for another host than {host}", "remove that folder")
        elif (self.root / _MPS_CONTROL).exists() and not (self.root / _MPS_SERVER).exists():
            (self.root / _MPS_SERVER).touch()  # a folder that an earlier release laid out has none
        sysfs.attach(str(self.root), self._write_to_kernel)

    @classmethod
    def of(cls, settings: Settings) -> "SimulatedHost":
        name = host_file(settings.simulate).stem
        if settings.simulate_root:
            return cls(settings.simulate, Path(settings.simulate_root))
        root = Path(settings.state_dir, "simulated", name)
        try:
            make_folder(root)
        except OSError:
            root = Path.home() / ".cache/gpuplug/simulated" / name
        return cls(settings.simulate, root)

    def _create(self, description: bytes, laid_out: Path) -> None:
        # Most starts find the host laid out already, and change nothing in it, so these are imported late.
        from deviceplugin.simulation.tree import files_of, lay_out

        described = read_host(self._host)
        if isinstance(described, Machine):
            machine, tree = described, files_of(described)
        else:
            from deviceplugin.simulation.recording.files import tree_of

            machine, tree = Machine(description=described.description, recorded=True), tree_of(described)
        make_folder(self.root)
        if not (self.root / ".lock").exists() and any(path.name != ".lock" for path in self.root.iterdir()):
            raise BadInputError(f"simulate-root {self.root} is not empty", "choose a new or an empty folder")
        with self.state.locked():
            if not self.state.path.exists():
                lay_out(self.root, tree)
                write_if_changed(laid_out, description)
                self.state.write(machine)

    def apply(self, settings: Settings) -> Settings:
        """The same settings, with the simulated host standing for the driver's `/`."""
        root = str(self.root)
        return replace(
            settings,
            driver_root=root if settings.driver_root in ("", "/") else settings.driver_root,
            dev_root="" if settings.dev_root == "/" else settings.dev_root,
            container_driver_root=root,
            host_root=host_root(settings),
            kernel_root=root,
            # With the usual files, a real node would list the simulated GPUs as missing after a trial.
            gpu_files_suffix=f".{Path(settings.simulate).stem}" if settings.simulate else "",
            create_device_nodes=False,  # only the real host has a program for it
            hook_path=root + DEFAULT_HOOK_PATH if settings.hook_path in ("", DEFAULT_HOOK_PATH) else settings.hook_path,
        )

    def load_library(self, path: str, proc_root: str = "/proc") -> Any:
        if not (os.path.isabs(path) and os.path.isfile(path)):
            raise OSError(f"{path}: cannot open shared object file")
        if self.state.read().recorded and not isinstance(recording := read_host(self._host), Machine):
            from deviceplugin.simulation.recording.calls import ReplayedLibrary

            return ReplayedLibrary(recording.calls)
        self.state.note_proc_root(proc_root)
        return SimulatedLibrary(self.state, proc_root)

    def _write_to_kernel(self, path: str, text: str) -> None:
        from deviceplugin.simulation import kernel

        kernel.write(self.state, path, text)

    def changing(self) -> contextlib.AbstractContextManager[Machine]:
        from deviceplugin.simulation.tree import changing

        return changing(self.state)
