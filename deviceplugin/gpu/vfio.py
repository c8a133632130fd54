"""Rebinding a GPU between NVIDIA's kernel driver and vfio-pci, or unbinding it."""

import contextlib
import errno
import os
import time
from functools import partial

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu import sysfs
from deviceplugin.gpu.deadline import Deadlines
from deviceplugin.gpu.pci import DEVICES, DRIVERS, NVIDIA, VFIO, driver_of, iommu_group, is_vfio, names_in
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Gpu

_SECONDS = 10
_LOCK_TRIES, _LOCK_PAUSE_SECONDS = 5, 0.05
_ENABLE_IOMMU = "turn the IOMMU on in the firmware and with intel_iommu=on, and reboot"
_END_USERS = "end the processes that have it open (`fuser -v /dev/nvidia* /dev/vfio/*`)"
_WRITABLE = "run privileged, with the host's /sys mounted writable at /sys"
_REMEDIES: dict[int | None, str] = dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), _WRITABLE)
_REMEDIES[errno.EBUSY] = _END_USERS

# An unbind blocks in the kernel for as long as the GPU is open. No other rebind of that GPU starts meanwhile.
_rebinds = Deadlines()


def check(view: HostView, gpu: Gpu) -> None:
    """Raises unless the GPU can be passed through."""
    if gpu.pci is None:
        raise GpuplugError(f"{gpu.id} is no PCI device, so it cannot be passed through", "claim it as a GPU")
    if iommu_group(view, gpu.pci) is None:
        raise GpuplugError(f"{gpu.pci} is in no IOMMU group", _ENABLE_IOMMU)
    if "bind" not in names_in(view, f"{DRIVERS}/{VFIO}"):
        raise GpuplugError("the kernel module vfio_pci is not loaded", "run `modprobe vfio_pci` on the host")
    functions = f"{DEVICES}/{gpu.pci}/sriov_numvfs"
    if (count := view.kernel_text(functions)) not in ("", "0"):
        raise GpuplugError(f"{gpu.pci} has {count} SR-IOV virtual function(s)", f"write 0 to {functions}")
    if gpu.instances or gpu.attributes.partitions:
        raise GpuplugError(f"{gpu.pci} has MIG instances", "destroy them, or claim another GPU")
    _own_driver(view, gpu.pci)


def bind(view: HostView, pci: str) -> None:
    """After a failure the GPU may have no driver, until `restore`."""
    _rebind_in_time(view, pci, VFIO)


def restore(view: HostView, pci: str) -> None:
    _rebind_in_time(view, pci, NVIDIA)


def unbind(view: HostView, pci: str) -> None:
    """Leaves the GPU without a driver, so that it can be pulled."""
    _rebind_in_time(view, pci, None)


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


def _rebind_in_time(view: HostView, pci: str, target: str | None) -> None:
    failure = f"cannot bind {pci} to {target}" if target else f"cannot unbind {pci}"
    try:
        _rebinds.call((view.kernel.folder, pci), _SECONDS, partial(_rebind, view, pci, target))
    except TimeoutError as error:
        raise GpuplugError(f"{failure}: the kernel has not answered in {_SECONDS:g} s", _END_USERS) from error
    except OSError as error:
        remedy = _REMEDIES.get(error.errno, "`dmesg` on the host has the kernel's reason")
        raise GpuplugError(f"{failure}: {describe(error)}", remedy) from error


def _rebind(view: HostView, pci: str, target: str | None) -> None:
    driver, override = _own_driver(view, pci), f"{DEVICES}/{pci}/driver_override"
    if (VFIO if is_vfio(driver) else driver) != target:
        if driver:
            _unbind(view, pci, driver)
        if target is None:
            return
        try:
            sysfs.write(view, override, target)
            sysfs.write(view, f"{DRIVERS}/{target}/bind", pci)
        except OSError:
            with contextlib.suppress(OSError):
                sysfs.write(view, override, "")
            raise
    if target == NVIDIA and view.kernel_text(override) in (NVIDIA, VFIO):
        sysfs.write(view, override, "")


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
