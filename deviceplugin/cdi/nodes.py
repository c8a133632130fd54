"""Which device nodes are a GPU's now. The driver numbers them again whenever it takes a GPU, as at each boot."""

import re

from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, WSL, Gpu

_NUMBERED = re.compile(r"/dev/nvidia\d+|/dev/nvidia-caps/.*|/dev/dri/(card|renderD)\d+")


def is_numbered(path: str) -> bool:
    """Whether the path can come to stand for another GPU."""
    return _NUMBERED.fullmatch(path) is not None


def has_fixed_nodes(gpu: Gpu) -> bool:
    return gpu.id in (TEGRA, WSL)


def has_known_nodes(gpu: Gpu) -> bool:
    """A GPU that does not answer is listed with the minor that it last had, which another can have by now."""
    return gpu.responds or has_fixed_nodes(gpu)


def drm_paths(view: HostView, gpu: Gpu) -> set[str]:
    # Listing /dev/dri makes the view notice nodes that come later; a change in sysfs goes unnoticed.
    names = set(view.dev.names("/dev/dri")) & set(view.kernel.names(f"/sys/bus/pci/devices/{gpu.pci}/drm"))
    return {f"/dev/dri/{name}" for name in names}
