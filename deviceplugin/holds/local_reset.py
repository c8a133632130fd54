"""A reset on this node. The command does the work itself, so that it serves an agent without root too."""

import contextlib

import click

from deviceplugin.agent import client
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.gpu.known import KnownFile, known_file
from deviceplugin.holds.files import FileStore
from deviceplugin.maintenance.blockers import reset_blockers
from deviceplugin.maintenance.reset import reset_and_check
from deviceplugin.maintenance.scan import scanned
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.inventory import Gpu
from deviceplugin.settings.table import Settings


def unblocked_gpus(store: FileStore, request: Assignment, settings: Settings, discovery: Discovery) -> list[Gpu]:
    """The GPUs of the request. Raises if their reset would fail even once their pods have left."""
    # A GPU that does not answer is what a reset may well mend, and the node's list has its address and device node.
    discovery.remember_in(KnownFile(known_file(settings)))
    gpus = {gpu.id: Gpu(id=gpu.id, index=gpu.index) for gpu in store.status.gpus if gpu.id in request.devices}
    blockers: list[str] = []
    with contextlib.suppress(NoGpuError), scanned(settings, discovery) as scan:
        gpus |= {gpu.id: gpu for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.id in gpus}
        blockers += (blocker for gpu in gpus.values() for blocker in reset_blockers(settings, scan, gpu))
    if blockers:
        raise GpuplugError("\n".join([*dict.fromkeys(blockers), "No pod was evicted."]))
    return list(gpus.values())


def reset_locally(
    store: FileStore, request: Assignment, settings: Settings, discovery: Discovery, timeout: float | None
) -> None:
    gpus = unblocked_gpus(store, request, settings, discovery)
    with store.borrowing(request, timeout), client.interruptible():
        click.echo("waiting: for every gpuplug process to close NVML", err=True)
        reset_and_check(settings, discovery.nvml, gpus)
