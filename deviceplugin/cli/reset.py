"""`gpuplug reset`."""

import os

import click
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.cli.naming import find_gpu, indexes_of
from deviceplugin.cli.remote import open_store, remote_options
from deviceplugin.cli.request_flags import if_busy_option, new_request, reason_option, timeout_option
from deviceplugin.cli.wiring import Resolver, discovery_for, load, with_settings
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.messages import show_forecast
from deviceplugin.holds.requests import attributed, holds_before_maintenance, way_to_end
from deviceplugin.holds.store import HoldStore
from deviceplugin.model.assignments import Action, Assignment
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.model.status import MAINTENANCE_HOLDS
from deviceplugin.parsing.text import printable


@click.command(short_help="Empty a GPU, reset it and give it back.")
@click.argument("gpu")
@remote_options
@if_busy_option
@reason_option
@timeout_option
@click.option("--dry-run", is_flag=True, help="Say which GPUs and pods it would take, and change nothing.")
@with_settings("driver", "files", "kubelet", "cluster")
def reset(
    resolver: Resolver,
    *,
    gpu: str,
    node: str | None,
    context: str,
    if_busy: str,
    reason: str | None,
    timeout: float | None,
    dry_run: bool,
) -> None:
    """Empty GPU, an index or a UUID, reset it, check it, forget its faults and give it back.

    Where the hardware demands it, the GPUs that NVLink joins to it are emptied and reset too.

    \b
    Examples:
      sudo gpuplug reset 3
      gpuplug reset 3 --node gpu-7
    """
    store = open_store(resolver(), node, context)
    request = new_request(f"reset-{os.urandom(4).hex()}", if_busy=if_busy, reason=reason)
    request = attributed(store, replace(request, devices=_gpus_to_reset(store, gpu)), None)
    if isinstance(store, FileStore):
        _reset_here(resolver, store, request, timeout, dry_run=dry_run)
    elif dry_run:
        show_forecast(store, replace(request, action=Action.RESET), timeout)
    else:
        from deviceplugin.holds.objects import ObjectStore
        from deviceplugin.holds.remote_reset import reset_remotely

        assert isinstance(store, ObjectStore)
        reset_remotely(store, replace(request, action=Action.RESET), timeout)
    if not dry_run:
        for gpu_id in request.devices:
            click.echo(printable(f"{gpu_id} is reset and given back"))


def _gpus_to_reset(store: HoldStore, word: str) -> tuple[str, ...]:
    """The named GPU, and then its peers. It says what else the reset will cost."""
    if store.gone:
        raise GpuplugError(store.gone, "start it")
    status, indexes = store.status, indexes_of(store.status)
    gpu_id = find_gpu(word, indexes)
    if gpu_id in (TEGRA, WSL):
        raise BadInputError(f"only a discrete GPU can be reset, not {gpu_id}", "reboot, or use `gpuplug health clear`")
    peers = next(gpu.resets_with for gpu in status.gpus if gpu.id == gpu_id)
    if peers:
        joined = f"NVLink joins GPU {indexes[gpu_id]} to GPU {', '.join(indexes.get(peer, peer) for peer in peers)}"
        click.echo(printable(f"{joined}, and on this node they can only be reset together"), err=True)
    gpu_ids = (gpu_id, *peers)
    knows_maintenance = MAINTENANCE_HOLDS in status.capabilities
    for other in holds_before_maintenance(status) if knows_maintenance else client.accepted(status):
        # Other maintenance may have ended since the status, so the agent is left to judge that.
        named = [one for one in gpu_ids if client.overlapping([one], other.atoms)]
        if named and not other.action:
            raise GpuplugError(printable(f"{other.binding} {other.id} names {named[0]}"), way_to_end(other))
    return gpu_ids


def _reset_here(
    resolver: Resolver, store: FileStore, request: Assignment, timeout: float | None, *, dry_run: bool
) -> None:
    from deviceplugin.holds.local_reset import reset_locally, unblocked_gpus  # It needs Linux.

    settings = load(resolver)
    if MAINTENANCE_HOLDS in store.status.capabilities:
        request = replace(request, action=Action.MAINTAIN)
    if dry_run:
        unblocked_gpus(store, request, settings, discovery_for(settings))
        show_forecast(store, request, timeout)
    else:
        reset_locally(store, request, settings, discovery_for(settings), timeout)
