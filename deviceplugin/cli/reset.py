"""`gpuplug reset`."""

import contextlib
import os

import click
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.cli.naming import find_gpu, indexes_of
from deviceplugin.cli.request_flags import if_busy_option, new_request, timeout_option
from deviceplugin.cli.wiring import Resolver, discovery_for, load, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.gpu.discovery import NoGpuError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.programs import run_program
from deviceplugin.health.files import request_clear
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.requests import attributed
from deviceplugin.host.processes import wait_until_unused
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

_CLOSE_SECONDS = 30
_OTHERS_SECONDS = 5
_RESET_SECONDS = 120


@click.command(short_help="Borrow a GPU, reset it and give it back.")
@click.argument("gpu")
@if_busy_option
@timeout_option
@with_settings("driver", "files", "kubelet")
def reset(resolver: Resolver, gpu: str, if_busy: str, timeout: float | None) -> None:
    """Borrow GPU, an index or a UUID, reset it, forget its faults and give it back.

    \b
    Example:
      sudo gpuplug reset 3
    """
    settings = load(resolver)
    store = FileStore(Paths(settings))
    status = store.status
    gpu_id = find_gpu(gpu, indexes_of(status))
    if gpu_id in (TEGRA, WSL):
        raise BadInputError(f"only a discrete GPU can be reset, not {gpu_id}", "reboot, or use `gpuplug health clear`")
    if other := next((a for a in client.accepted(status) if client.overlapping([gpu_id], a.atoms)), None):
        raise GpuplugError(f"{other.binding} {other.id} names {gpu_id}", "release it first")
    request = replace(new_request(f"reset-{os.urandom(4).hex()}", if_busy=if_busy), devices=(gpu_id,))
    with store.borrowing(attributed(store, request, None), timeout), client.interruptible():
        click.echo("waiting: for every gpuplug process to close NVML", err=True)
        with NvmlGate(settings.run_dir).closed_everywhere(_CLOSE_SECONDS):
            if node := _device_node(settings, gpu_id):
                wait_until_unused(settings.proc_root, node, _OTHERS_SECONDS)
            command = ["nvidia-smi", "--gpu-reset", "-i", gpu_id]
            run_program(HostView(settings), settings.run_dir, command, {}, seconds=_RESET_SECONDS)
            # This comes before NVML is opened again, so that it cannot clear a fault from after the reset.
            request_clear(settings, [gpu_id], "reset")
    click.echo(f"{gpu_id} is reset and given back")


def _device_node(settings: Settings, gpu_id: str) -> str | None:
    """None for a GPU that does not answer, which a reset may well mend. nvidia-smi then looks for its users."""
    discovery = discovery_for(settings)
    with contextlib.suppress(NoGpuError), contextlib.closing(discovery.nvml):
        if found := discovery.scan(HostView(settings), settings).gpu(gpu_id):
            return found.node
    return None
