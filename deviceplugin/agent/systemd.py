"""Makes and removes each hold's systemd slice, on cgroup v2.

No unit file is written, because that would need `systemctl daemon-reload`, which takes the GPUs from
containers that got them from NVIDIA's runtime.
"""

import math
import os
import shutil
import subprocess
from pathlib import Path
from typing import Protocol

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.backoff import wait_until
from deviceplugin.host.processes import own_proc
from deviceplugin.model.limits import Limits, indexes, slice_name, slice_owner
from deviceplugin.parsing.text import output_text

SYSTEMD = "systemd"
_PARENTS = ("gpuplug.slice", "gpuplug-alloc.slice")
_RUN_SECONDS = 20


class SliceManager(Protocol):
    """What gives holds their limits: systemd, or the simulation's record of what it was asked."""

    def manager(self) -> str:
        """Its name, for the status."""

    def unavailable(self) -> str | None:
        """Why this host cannot have slices."""

    def existing(self) -> frozenset[str]:
        """The ids of the holds that have a slice."""

    def apply(self, allocation_id: str, limits: Limits) -> None: ...

    def remove(self, allocation_id: str) -> bool:
        """False if a process is still in it."""


class SystemdSlices:
    """Drives the host's systemd with `systemctl`, also from inside a pod."""

    def __init__(self, proc_root: str) -> None:
        # In a pod with hostPID, the host's systemd is reached through its own root.
        on_host = can_join_slices()
        self._root = Path("/" if on_host else f"{own_proc(proc_root)}/1/root")
        self._enter = () if on_host else ("nsenter", "--target", "1", "--mount", "--")
        self._cgroups = self._root / "sys/fs/cgroup"
        self._parent = self._cgroups.joinpath(*_PARENTS)

    def manager(self) -> str:
        return SYSTEMD

    def unavailable(self) -> str | None:
        if not os.path.isdir(self._root / "run/systemd/system"):
            return "limits need systemd, and none is seen running this host; remove them"
        if not os.path.exists(self._cgroups / "cgroup.controllers"):
            return "limits need cgroup v2, and this host has v1; boot with systemd.unified_cgroup_hierarchy=1"
        return None

    def existing(self) -> frozenset[str]:
        names = os.listdir(self._parent) if os.path.isdir(self._parent) else ()
        return frozenset(filter(None, map(slice_owner, names)))

    def apply(self, allocation_id: str, limits: Limits) -> None:
        name = slice_name(allocation_id)
        self._check_hardware(limits)
        properties = {  # All are set each time, so that a limit that was dropped is lifted.
            "AllowedCPUs": limits.cpus or "",
            "AllowedMemoryNodes": limits.mems or "",
            # systemd stores whole percents, and would round a fraction down when it reads the unit again.
            "CPUQuota": f"{math.ceil(limits.cpu_millis / 10)}%" if limits.cpu_millis else "",
            "MemoryMax": limits.memory or "infinity",
            "MemorySwapMax": 0 if limits.memory else "infinity",
        }
        self._systemctl("set-property", "--runtime", name, *(f"{key}={value}" for key, value in properties.items()))
        self._systemctl("start", name)
        self._limit_hugepages(self._parent / name, limits)
        wanted = {"cpuset.cpus": limits.cpus or limits.mems, "cpu.max": limits.cpu_millis, "memory.max": limits.memory}
        for file, value in wanted.items():
            if value and not (self._parent / name / file).exists():
                raise GpuplugError(f"{name} has no {file}: the kernel lacks that cgroup controller", "enable it")

    def remove(self, allocation_id: str) -> bool:
        name = slice_name(allocation_id)
        events = self._parent / name / "cgroup.events"
        if events.exists() and "populated 1" in events.read_text():
            return False  # Stopping a slice kills what is in it.
        self._systemctl("stop", name)
        shutil.rmtree(self._root / f"run/systemd/system.control/{name}.d", ignore_errors=True)
        return True

    def _check_hardware(self, limits: Limits) -> None:
        """systemd would take a set that does not exist, and the kernel then gives the workload everything."""
        for name, wanted in (("cpus", limits.cpus), ("mems", limits.mems)):
            file = self._cgroups / f"cpuset.{name}.effective"
            if wanted and file.exists() and not indexes(wanted) <= indexes(present := file.read_text().strip()):
                raise GpuplugError(f"limits.{name} is {wanted}, and the host has {present}", "correct it")

    def _limit_hugepages(self, cgroup: Path, limits: Limits) -> None:
        """systemd has no setting for these, and leaves their controller alone."""
        if limits.hugepages:
            for depth in range(len(_PARENTS) + 1):
                self._cgroups.joinpath(*_PARENTS[:depth], "cgroup.subtree_control").write_text("+hugetlb")
        values = dict.fromkeys(cgroup.glob("hugetlb.*.max"), "max")
        for size, count in limits.hugepages:
            shift, unit = next(pair for pair in ((30, "GB"), (20, "MB"), (10, "KB")) if size >> pair[0])
            values[cgroup / f"hugetlb.{size >> shift}{unit}.max"] = str(size * count)
        for file, value in values.items():
            file.write_text(value)

    def _systemctl(self, *arguments: str) -> None:
        _run(*self._enter, "systemctl", "--no-ask-password", *arguments)


def can_join_slices() -> bool:
    """Whether this process runs directly under systemd, and not in a pod."""
    return os.path.isdir("/run/systemd/system")


def join_slice(name: str) -> None:
    """Puts the calling process into a new scope in the slice."""
    pid = str(os.getpid())
    manager = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager")
    method = ("StartTransientUnit", "ssa(sv)a(sa(sv))")
    # An array is its length and then its items: three properties, and no auxiliary unit.
    properties = ("3", "Slice", "s", name, "PIDs", "au", "1", pid, "CollectMode", "s", "inactive-or-failed", "0")
    _run("busctl", "call", *manager, *method, f"gpuplug-borrow-{pid}.scope", "fail", *properties)
    if not wait_until(lambda: name in Path("/proc/self/cgroup").read_text(), _RUN_SECONDS, interval=0.01):
        raise GpuplugError(f"systemd has not moved the command into {name}")


def _run(*command: str) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_RUN_SECONDS, check=False)
    except (OSError, subprocess.SubprocessError) as error:
        raise GpuplugError(f"cannot reach systemd: {describe(error)}") from error
    if done.returncode:
        raise GpuplugError(f"systemd refuses: {output_text(done.stderr)}")
