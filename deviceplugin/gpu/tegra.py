"""Recognising a Jetson, and describing its integrated GPU."""

from msgspec.structs import replace

import csvdiscovery
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, Gpu
from deviceplugin.parsing.text import output_text

RELEASE_FILE = "/etc/nv_tegra_release"
GPU_NODES = ("/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-ctrl-gpu", "/dev/nvhost-gpu", "/dev/nvidia0")
THOR_DEVFREQ = "/sys/class/devfreq/gpu-gpc-0"
_FAMILY_FILE = "/sys/devices/soc0/family"
_MIG_IS_ON = "MIG is on, and gpuplug serves a Jetson's GPU only whole; turn it off with `nvidia-smi -i 0 -mig 0`"


def is_integrated(gpu: Gpu) -> bool:
    return any(part in (gpu.name or "") for part in ("(nvgpu)", "NVIDIA Thor"))


def has_server_driver(gpu: Gpu) -> bool:
    """From Thor on, the integrated GPU has the driver of discrete GPUs, and so NVML lists its processes."""
    return gpu.uuid is not None and "(nvgpu)" not in (gpu.name or "")


def has_jetson_files(view: HostView, csv_dir: str) -> bool:
    family = output_text(view.driver.read(_FAMILY_FILE) or b"") or view.kernel_text(_FAMILY_FILE)
    return (
        view.driver.is_file(RELEASE_FILE)
        or family.lower().startswith("tegra")
        or bool(csvdiscovery.list_files(view.driver, csv_dir))
    )


def jetson_gpus(view: HostView, from_nvml: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """The integrated GPU, as `tegra`, and any discrete one beside it; nothing without a GPU node."""
    if not any(view.dev.resolve(node) for node in GPU_NODES):
        return ()
    integrated = next(filter(is_integrated, from_nvml), Gpu(id=TEGRA, index="0", name="NVIDIA Tegra"))
    discrete = [gpu for gpu in from_nvml if gpu is not integrated]
    if integrated.uuid is None:  # NVML's indexes do not count a GPU that it does not know
        discrete = [replace(gpu, index=str(index)) for index, gpu in enumerate(discrete, 1)]
    tegra = replace(integrated, id=TEGRA, index="0", minor=None, numa=None, mig_enabled=False, instances=())
    if integrated.mig_enabled:
        tegra = replace(tegra, fault=_MIG_IS_ON)
    return (tegra, *discrete)
