"""Rebinding a GPU and its card's other functions between their own kernel drivers and VFIO, or unbinding a GPU."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable
from functools import partial

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu import sysfs
from deviceplugin.gpu.deadline import Deadlines
from deviceplugin.gpu.pci import (
    DEVICES,
    DRIVERS,
    NVIDIA,
    VFIO,
    driver_of,
    iommu_group,
    is_loaded,
    is_vfio,
    names_in,
    override_of,
)
from deviceplugin.gpu.vfio_driver import driver_for
from deviceplugin.host.view import HostView
from deviceplugin.model.claims import PciFunction
from deviceplugin.model.inventory import Gpu

log = logging.getLogger(__name__)

_SECONDS = 10
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 5, 0.05
_ENABLE_IOMMU = "turn the IOMMU on in the firmware and with intel_iommu=on, and reboot"
_END_USERS = "end the processes that have it open (`fuser -v /dev/nvidia* /dev/vfio/* /dev/snd/*`)"
_WRITABLE = "run privileged, with the host's /sys mounted writable at /sys"
_REMEDIES: dict[int | None, str] = dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), _WRITABLE)
_REMEDIES[errno.EBUSY] = _END_USERS

# An unbind blocks in the kernel for as long as the device is open. No other rebind of it starts meanwhile.
_rebinds = Deadlines()


def check(view: HostView, gpu: Gpu) -> None:
    """Raises unless the GPU can be passed through."""
    if gpu.pci is None:
        raise GpuplugError(f"{gpu.id} is no PCI device, so it cannot be passed through", "claim it as a GPU")
    if iommu_group(view, gpu.pci) is None:
        raise GpuplugError(f"{gpu.pci} is in no IOMMU group", _ENABLE_IOMMU)
    driver_for(view, gpu.pci)
    functions = f"{DEVICES}/{gpu.pci}/sriov_numvfs"
    if (count := view.kernel_text(functions)) not in ("", "0"):
        raise GpuplugError(f"{gpu.pci} has {count} SR-IOV virtual function(s)", f"write 0 to {functions}")
    if gpu.instances or gpu.attributes.partitions:
        raise GpuplugError(f"{gpu.pci} has MIG instances", "destroy them, or claim another GPU")
    _own_driver(view, gpu.pci)


def bind(view: HostView, pci: str) -> None:
    """After a failure the GPU may have no driver, until `restore`."""
    _move_gpu(view, pci, driver_for(view, pci))


def restore(view: HostView, pci: str) -> None:
    _move_gpu(view, pci, NVIDIA)


def unbind(view: HostView, pci: str) -> None:
    """Leaves the GPU without a driver, so that it can be pulled."""
    _move_gpu(view, pci, None)


def bind_function(view: HostView, function: PciFunction) -> None:
    """After a failure the function may have no driver, until `restore_function`."""
    target = driver_for(view, function.pci)
    _in_time(view, function.pci, target, partial(_rebind, view, function.pci, target))


def restore_function(view: HostView, function: PciFunction) -> None:
    _in_time(view, function.pci, function.driver, partial(_restore_function, view, function))


def nodes(view: HostView, pci: str, *, iommufd: bool, api_device: bool) -> tuple[str, ...]:
    """The device nodes of a GPU on vfio-pci, spelled like `Gpu.node`. Without IOMMUFD they are the legacy ones."""
    if not is_vfio(driver_of(view, pci)):
        raise GpuplugError(f"{pci} is not bound to {VFIO}, so it has no VFIO nodes", "restart the pod")
    if iommufd and _exists(view, "/dev/iommu"):
        for name in names_in(view, f"{DEVICES}/{pci}/vfio-dev"):
            if _exists(view, node := f"/dev/vfio/devices/{name}"):
                return (node, "/dev/iommu") if api_device else (node,)
    if (group := iommu_group(view, pci)) is None:
        raise GpuplugError(f"{pci} is in no IOMMU group", _ENABLE_IOMMU)
    return (f"/dev/vfio/{group}", "/dev/vfio/vfio") if api_device else (f"/dev/vfio/{group}",)


def _exists(view: HostView, node: str) -> bool:
    """Asks the file system itself, because the view's snapshot is older than the binding."""
    return any(os.path.exists(root.local(node)) for root in (view.dev, view.kernel))


def _own_driver(view: HostView, pci: str) -> str | None:
    driver = driver_of(view, pci)
    if driver not in (None, NVIDIA) and not is_vfio(driver):
        raise GpuplugError(f"{pci} is bound to {driver}, which gpuplug leaves alone", f"bind it to {NVIDIA}")
    return driver


def _move_gpu(view: HostView, pci: str, target: str | None) -> None:
    def move() -> None:
        _own_driver(view, pci)
        _rebind(view, pci, target)
        override = override_of(view, pci)
        if target == NVIDIA and (override == NVIDIA or is_vfio(override)):
            _set_override(view, pci, "")

    _in_time(view, pci, target, move)


def _restore_function(view: HostView, function: PciFunction) -> None:
    """Whatever cannot go back is left, because an undo that fails for ever would keep the GPU from every claim."""
    pci, target = function.pci, function.driver
    if not names_in(view, f"{DEVICES}/{pci}"):  # The card has left the bus.
        return
    driver = driver_of(view, pci)
    if driver not in (None, target) and not is_vfio(driver):
        log.warning("%s stays with %s, to which somebody else has bound it", pci, driver)
        return
    if target and not is_loaded(view, target):
        log.warning("%s is left without a driver until %s is loaded again", pci, target)
        target = None
    _rebind(view, pci, target)
    if override_of(view, pci) != function.override:
        _set_override(view, pci, function.override)


def _in_time(view: HostView, pci: str, target: str | None, move: Callable[[], None]) -> None:
    failure = f"cannot bind {pci} to {target}" if target else f"cannot unbind {pci}"
    try:
        _rebinds.call((view.kernel.folder, pci), _SECONDS, move)
    except TimeoutError as error:
        raise GpuplugError(f"{failure}: the kernel has not answered in {_SECONDS:g} s", _END_USERS) from error
    except OSError as error:
        remedy = _REMEDIES.get(error.errno, "`dmesg` on the host has the kernel's reason")
        raise GpuplugError(f"{failure}: {describe(error)}", remedy) from error


def _rebind(view: HostView, pci: str, target: str | None) -> None:
    driver = driver_of(view, pci)
    if driver == target or (is_vfio(driver) and is_vfio(target)):
        return
    if driver:
        _unbind(view, pci, driver)
    if target is None:
        return
    try:
        _set_override(view, pci, target)
        sysfs.write(view, f"{DRIVERS}/{target}/bind", pci)
    except OSError:
        with contextlib.suppress(OSError):
            _set_override(view, pci, "")
        raise


def _set_override(view: HostView, pci: str, driver: str) -> None:
    sysfs.write(view, f"{DEVICES}/{pci}/driver_override", driver)


def _unbind(view: HostView, pci: str, driver: str) -> None:
    lock = f"/proc/driver/nvidia/gpus/{pci}/unbindLock"
    has_lock = driver == NVIDIA and os.path.exists(view.kernel.local(lock))
    if has_lock:
        _take_unbind_lock(view, lock)
    try:
        sysfs.write(view, f"{DRIVERS}/{driver}/unbind", pci)
    except OSError:
        if has_lock:  # or nobody could open the GPU again
            with contextlib.suppress(OSError):
                sysfs.write(view, lock, "0")
        raise


def _take_unbind_lock(view: HostView, lock: str) -> None:
    """The driver grants the lock only while the GPU is closed."""
    for _ in range(_LOCK_TRIES):
        sysfs.write(view, lock, "1")
        if view.kernel_text(lock) == "1":
            return
        time.sleep(_LOCK_PAUSE_SECONDS)
    raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), lock)
