"""`gpuplug reset`."""

import os

import click

from deviceplugin.agent import client
from deviceplugin.cli.naming import find_gpu
from deviceplugin.cli.wiring import Resolver, discovery_for, load, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.gpu.discovery import NoGpuError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.programs import run_program
from deviceplugin.health.files import request_clear
from deviceplugin.host.processes import wait_until_unused
from deviceplugin.host.view import HostView
from deviceplugin.model.assignments import IF_BUSY
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

_CLOSE_SECONDS = 30
_OTHERS_SECONDS = 5
_RESET_SECONDS = 120


@click.command(short_help="Borrow a GPU, reset it and give it back.")
@click.argument("gpu")
@click.option(
    "--if-busy",
    type=click.Choice(IF_BUSY),
    default="evict",
    show_default=True,
    help="What to do about pods on the GPU.",
)
@client.timeout_option
@with_settings("driver", "files", "kubelet")
def reset(resolver: Resolver, gpu: str, if_busy: str, timeout: float | None) -> None:
    """Borrow GPU, an index or a UUID, reset it, forget its faults and give it back.

    \b
    Example:
      sudo gpuplug reset 3
    """
    settings = load(resolver)
    paths = Paths(settings)
    status = client.require_agent(paths)
    if not status.gpus:
        raise GpuplugError("\n".join(["the agent knows no GPU yet", *status.problems]))
    gpu_id = find_gpu(gpu, {known.id: known.index for known in status.gpus})
    if gpu_id in (TEGRA, WSL):
        raise BadInputError(f"only a discrete GPU can be reset, not {gpu_id}", "reboot, or use `gpuplug health clear`")
    atoms = (gpu_id,)
    for other in (a for a in status.assignments if a.state != "refused" and client.overlapping(atoms, a.atoms)):
        raise GpuplugError(f"{other.binding} {other.id} names {gpu_id}", "release it first")

    request = client.new_request(f"reset-{os.urandom(4).hex()}", atoms, if_busy, (), "")
    wish = client.borrow_file(paths, request)
    try:
        with client.interruptible():
            wish.write(client.file_text(request))
            client.wait_until_bound(paths, wish.path, request, timeout)
            click.echo("waiting: for every gpuplug process to close NVML", err=True)
            with NvmlGate(settings.run_dir).closed_everywhere(_CLOSE_SECONDS):
                if node := _node(settings, gpu_id):
                    wait_until_unused(settings.proc_root, node, _OTHERS_SECONDS)
                command = ["nvidia-smi", "--gpu-reset", "-i", gpu_id]
                run_program(HostView(settings), settings.run_dir, command, {}, seconds=_RESET_SECONDS)
                request_clear(settings, [gpu_id], "reset")  # before anybody listens again, and hears a new fault
    finally:
        wish.remove()
    click.echo(f"{gpu_id} is reset and given back")


def _node(settings: Settings, gpu_id: str) -> str | None:
    """None for a GPU that does not answer, which a reset may well mend. nvidia-smi then looks for its users."""
    discovery = discovery_for(settings)
    try:
        found = discovery.scan(HostView(settings), settings).gpu(gpu_id)
    except NoGpuError:
        return None
    finally:
        discovery.nvml.close()
    return found.node if found else None
