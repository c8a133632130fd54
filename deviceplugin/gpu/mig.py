"""Making and destroying MIG instances."""

import contextlib
import ctypes
import os
import re
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu import layout
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.host.files import make_folder
from deviceplugin.host.view import HostView
from deviceplugin.model.attributes import Partition, Placement
from deviceplugin.model.inventory import MigInstance

T = TypeVar("T")

_SECONDS = 20  # a mode change restarts the GPU's firmware
_SHARED_ENGINES = 0
_ACCESS_MODE = 0o444
_REMEDIES = {
    pynvml.NVML_ERROR_INVALID_ARGUMENT: "`nvidia-smi mig -lgipp` lists the profiles and placements that it has",
    pynvml.NVML_ERROR_NOT_SUPPORTED: "check with `nvidia-smi -q` that it has MIG, and that MIG mode is on",
    pynvml.NVML_ERROR_NO_PERMISSION: "run as root, in a privileged pod",
    pynvml.NVML_ERROR_IN_USE: "end the processes, and destroy the instances, that `nvidia-smi` shows on it",
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES: "another instance is in the way; `nvidia-smi mig -lgi` lists them",
}


def set_mode(nvml: Nvml, gpu_id: str, on: bool) -> None:
    """A change that cannot take effect now is withdrawn, so that no later reset applies it unasked."""

    def change(handle: Any) -> int:
        current, pending = pynvml.nvmlDeviceGetMigMode(handle)
        if current == pending == on:
            return 0
        activation: int = pynvml.nvmlDeviceSetMigMode(handle, int(on))
        if current == on:
            return 0
        if activation:
            pynvml.nvmlDeviceSetMigMode(handle, pending)
        return activation

    step = f"turn MIG mode {'on' if on else 'off'}"
    if activation := _do(nvml, gpu_id, step, change):
        problem = f"cannot {step} for {gpu_id} without a reset (NVML error {activation})"
        remedy = f"run `nvidia-smi -i {gpu_id} -mig {int(on)}`, then `gpuplug reset {gpu_id}`"
        raise NvmlError(problem, remedy, code=activation)


def request_mode(nvml: Nvml, gpu_id: str, on: bool) -> bool:
    """Returns whether the mode is in effect. Otherwise it stays pending until the next reset."""

    def change(handle: Any) -> bool:
        return not pynvml.nvmlDeviceSetMigMode(handle, int(on))

    return _do(nvml, gpu_id, f"turn MIG mode {'on' if on else 'off'}", change)


def partitions(nvml: Nvml, gpu_id: str) -> tuple[Partition, ...]:
    return _do(nvml, gpu_id, "list the MIG instances", layout.partitions)


def create_gpu_instance(nvml: Nvml, gpu_id: str, placement: Placement) -> int:
    def create(handle: Any) -> int:
        place = pynvml.c_nvmlGpuInstancePlacement_t(placement.start, placement.size)
        instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, placement.profile, ctypes.byref(place))
        return int(pynvml.nvmlGpuInstanceGetInfo(instance).id)

    step = f"create a GPU instance of profile {placement.profile} at memory slice {placement.start}"
    return _do(nvml, gpu_id, step, create)


def create_compute_instance(nvml: Nvml, gpu_id: str, gi: int, slices: int | None = None) -> None:
    """Without `slices`, the compute instance spans the whole GPU instance."""

    def create(handle: Any) -> None:
        instance = pynvml.nvmlDeviceGetGpuInstanceById(handle, gi)
        fitting = (profile for profile in _compute_profiles(instance) if slices in (None, profile.sliceCount))
        widest = max(fitting, key=lambda p: (p.sliceCount, p.multiprocessorCount), default=None)
        if widest is None:
            raise pynvml.NVMLError_NotSupported()
        pynvml.nvmlGpuInstanceCreateComputeInstance(instance, widest.id)

    _do(nvml, gpu_id, f"create a compute instance in GPU instance {gi}", create)


def destroy(nvml: Nvml, gpu_id: str, gi: int) -> None:
    """Destroys a GPU instance with its compute instances. One that is absent counts as destroyed."""

    def remove(handle: Any) -> None:
        if not pynvml.nvmlDeviceGetMigMode(handle)[0]:
            return
        try:
            instance = pynvml.nvmlDeviceGetGpuInstanceById(handle, gi)
        except pynvml.NVMLError_NotFound:
            return
        query = pynvml.nvmlGpuInstanceGetComputeInstances
        for profile in _compute_profiles(instance):
            for compute in layout.listed(query, instance, profile.id, pynvml.c_nvmlComputeInstance_t):
                pynvml.nvmlComputeInstanceDestroy(compute)
        pynvml.nvmlGpuInstanceDestroy(instance)

    _do(nvml, gpu_id, f"destroy GPU instance {gi}", remove)


def ensure_nodes(view: HostView, instance: MigInstance) -> None:
    """Makes an instance's capability nodes, which the driver leaves to the first program that uses it."""
    for node in instance.capability_nodes:
        if os.path.exists(view.dev.local(node)):
            continue
        major = re.search(r"^ *(\d+) nvidia-caps$", view.kernel_text("/proc/devices"), re.MULTILINE)
        if major is None:
            raise GpuplugError(f"cannot make {node}: /proc/devices lacks nvidia-caps", "check --kernel-root")
        path, minor = _writable_path(view, node), int(node.rpartition("nvidia-cap")[2])
        try:
            make_folder(path.parent)
            with contextlib.suppress(FileExistsError):
                os.mknod(path, stat.S_IFCHR | _ACCESS_MODE, os.makedev(int(major[1]), minor))
            path.chmod(_ACCESS_MODE)
        except OSError as error:
            remedy = f"run privileged, with the host's {view.dev.host_path('/dev')} mounted writable at /dev"
            raise GpuplugError(f"cannot make {node}: {describe(error)}", remedy) from error


def _writable_path(view: HostView, node: str) -> Path:
    """A pod has the host's root read-only, and the host's /dev once more as its own."""
    with contextlib.suppress(OSError):
        if os.path.samefile(view.dev.local("/dev"), view.kernel.local("/dev")):
            return Path(view.kernel.local(node))
    return Path(view.dev.local(node))


def _compute_profiles(instance: Any) -> list[Any]:
    describe_profile = partial(pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, instance)
    return layout.supported(lambda number: describe_profile(number, _SHARED_ENGINES))


def _do(nvml: Nvml, gpu_id: str, step: str, action: Callable[[Any], T]) -> T:
    try:
        return nvml.ask(gpu_id, action, _SECONDS)
    except NvmlError as error:
        remedy = _REMEDIES.get(error.code, "check `nvidia-smi` on the host")
        raise NvmlError(f"cannot {step} on {gpu_id}: {error}", remedy, code=error.code) from error
