"""Carries out MIG plans on GPUs whose affected parts the caller holds.

Nothing is recorded on the way. Whatever a kill leaves is a layout like any other, from which the next plan starts.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu import mig
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.host.view import HostView
from deviceplugin.maintenance.mig import instances
from deviceplugin.maintenance.mig.placement import Usage, plan_gpu
from deviceplugin.maintenance.reset import Driver, alone_with_driver
from deviceplugin.maintenance.signals import signals_postponed
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.maintenance import Failure, LayoutChange
from deviceplugin.model.mig import GpuPlan
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)


class _NeedsRebootError(GpuplugError):
    """The new MIG mode stays pending, and only a reboot applies it."""


def apply_changes(settings: Settings, nvml: Nvml, changes: Sequence[LayoutChange]) -> dict[str, Failure]:
    """Returns the failures by GPU, since one GPU's does not hold up the others. `nvml` has to read attributes."""
    failures: dict[str, Failure] = {}
    reset = {peer.id for change in changes for peer in change.peers}
    # The kernel refuses to destroy an instance that another client has open, as every scanner of ours does.
    with alone_with_driver(settings, nvml) as driver:
        try:
            # Each step is done for all GPUs before the next, so that a peer's reset finds as few instances as it can.
            for step in (_empty, _set_mode, partial(_fill, reset=reset)):
                for change in (change for change in changes if change.gpu.id not in failures):
                    _take_step(step, driver, change, failures)
        except BaseException:  # After a signal nothing is returned, so the failures so far are logged instead.
            for failure in failures.values():
                log.warning("%s", failure.message)
            raise
    return failures


def _take_step(
    step: Callable[[Driver, LayoutChange], None], driver: Driver, change: LayoutChange, failures: dict[str, Failure]
) -> None:
    with signals_postponed():
        try:
            step(driver, change)
        except (GpuplugError, OSError) as error:
            failures[change.gpu.id] = Failure(describe(error), isinstance(error, _NeedsRebootError))


def _empty(driver: Driver, change: LayoutChange) -> None:
    gpu = _read(driver, change.gpu)
    if (gpu.mig_enabled, gpu.attributes.partitions) != (change.gpu.mig_enabled, change.gpu.attributes.partitions):
        raise GpuplugError(f"the MIG layout of GPU {gpu.index} has changed meanwhile", "let only one tool manage it")
    if change.plan.mode is None and gpu.attributes.mig_pending:
        mig.set_mode(driver.nvml, gpu.id, gpu.mig_enabled)
    for gi in change.plan.destroy:
        mig.destroy(driver.nvml, gpu.id, gi)


def _set_mode(driver: Driver, change: LayoutChange) -> None:
    nvml, gpu, on, group = driver.nvml, change.gpu, change.layout.enabled, (change.gpu, *change.peers)
    if change.plan.mode is None or _read(driver, gpu).mig_enabled == on:
        return
    lost = driver.instances_of(change.peers)
    with driver.without_persistence(group):
        if gpu.keeps_mig_mode:
            _set_stored_mode(driver, change)
        else:
            mig.set_mode(nvml, gpu.id, on)
    driver.restore(lost)
    if _read(driver, gpu).mig_enabled != on:
        raise _NeedsRebootError(f"GPU {gpu.index} turns MIG {'on' if on else 'off'} only at the next reboot")


def _set_stored_mode(driver: Driver, change: LayoutChange) -> None:
    """For an Ampere GPU, which stores a request for the mode and applies it at its next reset."""
    gpu, on = change.gpu, change.layout.enabled
    try:
        if not mig.request_mode(driver.nvml, gpu.id, on) and change.needs_reset:
            driver.reset((gpu, *change.peers))
    except (GpuplugError, OSError):
        _withdraw_request(driver, gpu, on)
        raise


def _withdraw_request(driver: Driver, gpu: Gpu, on: bool) -> None:
    """Keeps a later reset from applying a pending mode to a GPU in service."""
    try:
        if _read(driver, gpu).mig_enabled != on:
            mig.set_mode(driver.nvml, gpu.id, not on)
    except GpuplugError as error:
        log.warning("the next reset may turn MIG %s for GPU %s: %s", "on" if on else "off", gpu.index, error)


def _fill(driver: Driver, change: LayoutChange, reset: Collection[str]) -> None:
    gpu, plan = _read(driver, change.gpu), change.plan
    if plan.mode is not None or gpu.id in reset:
        # The whole GPU is held, and may not be as the plan expects. Some drivers also tell their profiles only now.
        anew = plan_gpu(gpu, change.layout, Usage(remembered=change.remembered))
        assert anew is not None  # Nothing is pinned.
        plan = anew
    _create(driver.nvml, plan)
    if driver.settings.create_device_nodes:
        _make_nodes(driver.view, _read(driver, gpu))


def _create(nvml: Nvml, plan: GpuPlan) -> None:
    for gi, compute in plan.extend:
        for slices in compute:
            mig.create_compute_instance(nvml, plan.gpu, gi, slices)
    for new in plan.create:
        instances.create(nvml, plan.gpu, new)


def _make_nodes(view: HostView, gpu: Gpu) -> None:
    """The layout stands without them, and the plugin's scanner tries to make them too."""
    try:
        for instance in gpu.instances:
            mig.ensure_nodes(view, instance)
    except GpuplugError as error:
        log.warning("%s", error)


def _read(driver: Driver, gpu: Gpu) -> Gpu:
    if (found := driver.read().get(gpu.id)) is None:
        raise GpuplugError(f"the driver does not answer for GPU {gpu.index}", "check `nvidia-smi` on the host")
    return found
