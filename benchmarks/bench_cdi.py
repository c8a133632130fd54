"""Generating a Jetson's CDI spec from CSV lists, in a process that has started.

The job is one thread that never waits, so its CPU time is what it takes on a quiet machine.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.row import Row, milliseconds
from csvdiscovery import DEFAULT_FOLDER
from deviceplugin.cdi import render
from deviceplugin.cdi import spec as spec_format
from deviceplugin.cdi.generate import generate
from deviceplugin.cdi.spec import encode
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, Gpu, Inventory
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.tree import Regular, Special, Symlink, Tree, lay_out, library

ROUNDS = 15
# About what JetPack 6 lists for an Orin: 304 entries.
NODES, LINKED_LIBRARIES, OTHER_LIBRARIES, DATA_FILES = 40, 44, 116, 60
INVENTORY = Inventory(platform="tegra", gpus=(Gpu(id=TEGRA, index="0", name="Orin (nvgpu)"),), cuda_version="12.6")


def _tree(scale: int) -> Tree:
    folder = "/usr/lib/aarch64-linux-gnu/nvidia"
    tree: Tree = {f"/dev/nvhost-unit{n}": Special(2000 + n, 0o660) for n in range(NODES * scale)}
    for n in range(LINKED_LIBRARIES * scale):
        tree |= library(folder, f"libnvlinked{n}", "1.0.0")
    for n in range(OTHER_LIBRARIES * scale):
        tree |= library(folder, f"libnvplain{n}", "1")
    return tree | {f"/lib/firmware/unit{n // 10}/part{n}.bin": Regular(b"data") for n in range(DATA_FILES * scale)}


def _jobs(root: Path, scale: int) -> tuple[Callable[[], None], Callable[[], None]]:
    """Generating the spec, and its floor: one look at each entry, and at the start of each library."""
    settings = SimulatedHost("orin", root).apply(Settings())
    tree = _tree(scale)
    kinds = {Special: "dev", Symlink: "sym", Regular: "lib"}
    lines = "".join(f"{kinds[type(entry)]}, {name}\n" for name, entry in tree.items())
    lay_out(root, tree)
    with open(f"{root}{DEFAULT_FOLDER}/drivers.csv", "a") as file:
        file.write(lines)
    paths = [f"{root}{name}" for name in tree]

    def spec() -> bytes:
        render._edits.cache_clear()
        spec_format._problems_of_edits.cache_clear()
        return encode(generate(HostView(settings), INVENTORY, settings, "nvidia.com/gpu").spec)

    def floor() -> None:
        for path in paths:
            os.lstat(path)
            if ".so" in path:
                with open(path, "rb") as file:
                    file.read(4096)

    text = spec().decode()
    if absent := [name for name in tree if name not in text]:
        raise RuntimeError(f"the spec lacks {len(absent)} entries, such as {absent[0]}")
    return spec, floor


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="gp-") as folder:
        jobs = *_jobs(Path(folder, "1"), 1), *_jobs(Path(folder, "10"), 10)
        rounds = [[milliseconds(job, time.process_time) for job in jobs] for _ in range(ROUNDS)]
    one, one_floor, ten, ten_floor = map(median, zip(*rounds, strict=True))
    yield Row(f"CDI spec, {len(_tree(1))} CSV entries", "ms", one, one_floor, limit=50)
    yield Row(f"CDI spec, {len(_tree(10))} CSV entries", "ms", ten, ten_floor)
    yield Row("CDI spec, growth for 10 x the entries", "x", ten / one, ten_floor / one_floor, limit=12)
