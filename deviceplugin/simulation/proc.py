"""A /proc with only the processes that were put into it."""

import itertools
import os
import shutil
import time
from pathlib import Path


class SimulatedProc:
    """A folder that gpuplug reads as `--proc-root`. A process appears and ends in one step."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._pids = itertools.count(1000)
        (root / "self").mkdir(parents=True, exist_ok=True)

    def spawn(self, command: str, cgroup: str = "/user.slice", nodes: tuple[str, ...] = (), **env: str) -> int:
        """A child of init that runs as root."""
        pid = next(self._pids)
        folder = self.root / f".{pid}"
        (folder / "fd").mkdir(parents=True)
        started = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
        (folder / "stat").write_text(f"{pid} ({command}) S 1 {'0 ' * 17}{started}\n")
        (folder / "status").write_text("Uid:\t0\t0\t0\t0\n")
        (folder / "limits").write_text("Max file locks            unlimited            unlimited            locks\n")
        (folder / "comm").write_text(f"{command}\n")
        (folder / "cmdline").write_text(f"{command}\0")
        (folder / "cgroup").write_text(f"0::{cgroup}\n")
        (folder / "environ").write_text("".join(f"{key}={value}\0" for key, value in env.items()))
        for node in nodes:
            path = folder / f"root{node}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        folder.rename(self.root / str(pid))
        return pid

    def end(self, pid: int) -> None:
        if (self.root / str(pid)).exists():
            shutil.rmtree((self.root / str(pid)).rename(self.root / f".{pid}"))
