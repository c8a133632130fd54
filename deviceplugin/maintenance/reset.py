"""Resets GPUs that the caller holds, and checks them afterwards. Every step can be repeated after a kill."""

import contextlib
from collections.abc import Iterator, Sequence

from msgspec import Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.daemons import FABRIC_MANAGER
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.programs import run_program
from deviceplugin.health.files import request_clear
from deviceplugin.health.policy import left_by_reset
from deviceplugin.host.processes import wait_until_unused
from deviceplugin.host.view import HostView
from deviceplugin.maintenance import persistence
from deviceplugin.maintenance.mig import instances
from deviceplugin.maintenance.signals import signals_postponed
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import NewInstance
from deviceplugin.settings.table import Settings

CLOSE_SECONDS = 30
TURN_SECONDS = 600  # for the maintenance of other GPUs, which is done one at a time
_OTHERS_SECONDS = 5
_RESET_SECONDS = 120


class Driver(Struct, frozen=True):
    """The driver, while no other part of gpuplug has NVML open."""

    settings: Settings
    nvml: Nvml
    view: HostView
    gate_lock: int

    def read(self) -> dict[str, Gpu]:
        """The GPUs that answer. It opens NVML if that is closed."""
        return {gpu.id: gpu for gpu in self.nvml.read(self.view, wait_for_slow=True).gpus}

    def instances_of(self, gpus: Sequence[Gpu]) -> dict[str, list[NewInstance]]:
        """By GPU, the MIG instances that its reset would destroy. Those of one that does not answer are unknown."""
        found = {}
        for gpu in (gpu for gpu in gpus if gpu.mig_enabled):
            with contextlib.suppress(GpuplugError, KeyError):
                found[gpu.id] = instances.instances_of(self.nvml, self.read()[gpu.id])
        return {gpu_id: listed for gpu_id, listed in found.items() if listed}

    def restore(self, lost: dict[str, list[NewInstance]]) -> None:
        for gpu_id, listed in lost.items():
            try:
                self.read()
                instances.restore(self.nvml, gpu_id, listed)
            except GpuplugError as error:
                problem = f"the MIG instances of {gpu_id} are lost in its reset: {error.problem}"
                raise GpuplugError(problem, "`gpuplug mig apply` makes new ones") from error

    def without_persistence(self, gpus: Sequence[Gpu]) -> contextlib.AbstractContextManager[None]:
        return persistence.paused(self.settings, self.view, [gpu.pci for gpu in gpus if gpu.pci])

    def reset(self, gpus: Sequence[Gpu]) -> None:
        """Call without their persistence. If we are killed, nvidia-smi keeps the gate shut, and so the GPUs held."""
        self.nvml.close()
        for node in (gpu.node for gpu in gpus if gpu.node):  # Without a node, only nvidia-smi looks for users.
            wait_until_unused(self.settings.proc_root, node, _OTHERS_SECONDS, but=[FABRIC_MANAGER])
        command = ["nvidia-smi", "--gpu-reset", "-i", ",".join(gpu.id for gpu in gpus)]
        run_program(self.view, self.settings.run_dir, command, {}, seconds=_RESET_SECONDS, pass_fds=[self.gate_lock])


@contextlib.contextmanager
def alone_with_driver(settings: Settings, nvml: Nvml) -> Iterator[Driver]:
    """Has every gpuplug process close NVML, this one's scanner too."""
    with NvmlGate(settings.run_dir).closed_everywhere(CLOSE_SECONDS, TURN_SECONDS) as lock, contextlib.closing(nvml):
        yield Driver(settings, nvml, HostView(settings), lock)


def reset_and_check(settings: Settings, nvml: Nvml, gpus: Sequence[Gpu]) -> None:
    """Raises unless every GPU is sound afterwards. One that is not keeps its faults, and so stays out of service."""
    with alone_with_driver(settings, nvml) as driver, signals_postponed():
        lost = driver.instances_of(gpus)
        with driver.without_persistence(gpus):
            driver.reset(gpus)
        found = driver.read()
        left = {gpu.id: left_by_reset(found[gpu.id]) if gpu.id in found else "it does not answer" for gpu in gpus}
        # This comes before the plugins open NVML again, so that it cannot clear a fault from after the reset.
        request_clear(settings, [gpu.id for gpu in gpus if not left[gpu.id]], "reset")
        driver.restore({gpu_id: listed for gpu_id, listed in lost.items() if gpu_id in found})
        if problems := [f"GPU {gpu.index} is reset, but {left[gpu.id]}" for gpu in gpus if left[gpu.id]]:
            raise GpuplugError("; ".join(problems), "reboot the node, or have the GPU serviced")
