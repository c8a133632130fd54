"""Making the device nodes that the driver leaves to the first program that needs them.

NVIDIA's runtime does this for each container. A CDI spec has to name nodes that exist, so we do it beforehand.
"""

import contextlib
import logging
import os
import re
import stat
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.deadline import Deadlines
from deviceplugin.gpu.programs import inside, program_in
from deviceplugin.host.files import make_folder
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.parsing.text import output_text

log = logging.getLogger(__name__)

_MODPROBE = "nvidia-modprobe"
_WAIT_SECONDS: float = 3  # a module that takes longer to load is noticed by a later scan
_RETRY_SECONDS = 30

Missing = dict[str, tuple[str, ...]]  # by node, the arguments with which nvidia-modprobe makes it


class NodeMaker:
    """Runs nvidia-modprobe for the device nodes that are missing, and does not repeat a failed attempt at once."""

    def __init__(self) -> None:
        self._deadlines = Deadlines()
        self._tried: tuple[Missing, float] = {}, 0
        self._problems = ChangeLog(log)

    def make_missing(self, view: HostView, inventory: Inventory) -> bool:
        """Whether it has tried, after which `view` and `inventory` may be out of date."""
        missing = {node: arguments for node, arguments in _wanted(inventory) if not view.dev.is_node(node)}
        if not missing:
            self._tried = {}, 0
            self._problems.log([])
            return False
        if missing == self._tried[0] and time.monotonic() - self._tried[1] < _RETRY_SECONDS:
            return False
        self._tried = missing, time.monotonic()
        try:
            self._deadlines.call(_MODPROBE, _WAIT_SECONDS, partial(_make, view, missing))
        except TimeoutError:
            self._problems.log([f"{_MODPROBE} has not ended after {_WAIT_SECONDS:g} s; if that lasts, read `dmesg`"])
        except (GpuplugError, OSError) as error:
            self._problems.log([f"cannot make the missing device nodes: {describe(error)}"])
        return True


def _wanted(inventory: Inventory) -> Iterator[tuple[str, tuple[str, ...]]]:
    gpus = [gpu for gpu in inventory.gpus if gpu.responds and gpu.node]
    # Without a GPU that answers, somebody may be unloading the driver, and nvidia-modprobe would load it again.
    if inventory.platform != "nvml" or not gpus:
        return
    yield "/dev/nvidiactl", ("-c=255",)
    yield "/dev/nvidia-uvm", ("-u", "-c=0")
    yield "/dev/nvidia-uvm-tools", ("-u", "-c=0")
    for gpu in gpus:
        yield str(gpu.node), (f"-c={gpu.minor}",)
        for instance in gpu.instances:
            folder = f"/proc/driver/nvidia/capabilities/gpu{gpu.minor}/mig/gi{instance.gi}"
            files = f"{folder}/access", f"{folder}/ci{instance.ci}/access"
            for node, file in zip(instance.capability_nodes, files, strict=False):
                yield node, ("-f", file)


def _make(view: HostView, missing: Missing) -> None:
    """Runs the program for each node, and checks the node itself: without /dev/char it fails after its first."""
    command, failed = _command(view), []
    for node, arguments in missing.items():
        argv = [*command, *arguments]
        done = subprocess.run(argv, env={}, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if os.path.exists(view.dev.local(node)):
            log.info("made the device node %s", view.dev.host_path(node))
        else:
            output = output_text(done.stderr)
            failed.append(
                f"`{' '.join((_MODPROBE, *arguments))}` made no {node}{f' ({output:.200})' if output else ''}"
            )
    if failed:
        raise GpuplugError(failed[0], "it needs root, a privileged pod, and ModifyDeviceFiles left at 1")


def _command(view: HostView) -> Sequence[str]:
    """The program runs inside the root that is to get the nodes, where it also finds the kernel's modules."""
    program = program_in(view.dev, _MODPROBE)
    if program is None and view.dev.on_host == "/" and (in_driver := program_in(view.driver, _MODPROBE)):
        program = view.driver.host_path(in_driver)
    if program is None:
        raise GpuplugError(f"{_MODPROBE} is not under {view.driver.on_host}", "install it, or make them by a udev rule")
    return inside(view.dev, program)


def copy_into_container(view: HostView) -> None:
    """A container's /dev has the nodes that the host had at its start, and NVML may be forbidden to add the others."""
    own = view.kernel.local("/dev")
    with contextlib.suppress(OSError):  # without privilege, NVIDIA's runtime has given us the nodes
        if view.host.folder == "/" or any(os.path.samefile(own, tree.local("/dev")) for tree in (view.host, view.dev)):
            return
        for node in (*view.dev.glob("/dev/nvidia*"), *view.dev.glob("/dev/nvidia-caps/*")):
            if re.fullmatch(r"/dev/nvidia(\d+|ctl|-uvm|-uvm-tools|-caps/nvidia-cap\d+)", node):
                _copy(view.dev.stat(node), Path(view.kernel.local(node)))


def _copy(status: os.stat_result | None, path: Path) -> None:
    if status is None or not stat.S_ISCHR(status.st_mode) or (path.exists() and path.stat().st_rdev == status.st_rdev):
        return
    make_folder(path.parent)
    path.unlink(missing_ok=True)  # the numbers of UVM and of capabilities can change when the modules are reloaded
    os.mknod(path, status.st_mode, status.st_rdev)
    path.chmod(stat.S_IMODE(status.st_mode))
