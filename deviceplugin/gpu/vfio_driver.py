"""Which VFIO driver a PCI device needs.

Some need a variant of vfio-pci: a Grace Hopper GPU's memory reaches a guest only through nvgrace_gpu_vfio_pci. Each
such module lists its devices in the kernel's `modules.alias`, as patterns for the device's own `modalias`.
"""

import fnmatch
import re

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.pci import DEVICES, DRIVERS, VFIO, is_loaded, is_vfio, names_in
from deviceplugin.host.view import HostView

_ALIAS = re.compile(r"^alias vfio_(pci:\S+) (\S+)$", re.MULTILINE)
_PLAIN_MODULE = "vfio_pci"


def best_module(aliases: str, modalias: str) -> str:
    """The module whose pattern fits with the fewest wildcards. Kernels before 5.15 list none, and have no variants."""
    fitting = [
        (pattern.count("*"), module)
        for pattern, module in _ALIAS.findall(aliases)
        # Only by its name could a later process tell that a GPU on this driver is passed through, and take it back.
        if is_vfio(module) and fnmatch.fnmatchcase(modalias, pattern)
    ]
    return min(fitting)[1] if fitting else _PLAIN_MODULE


def driver_for(view: HostView, pci: str) -> str:
    """Raises if its module is not loaded. Plain vfio-pci would bind instead, but leave the guest a broken GPU."""
    module = best_module(_aliases(view), view.kernel_text(f"{DEVICES}/{pci}/modalias"))
    for driver in names_in(view, DRIVERS):
        # A driver may have dashes where its module has underscores.
        if driver.replace("-", "_") == module and is_loaded(view, driver):
            return driver
    why = "" if module == _PLAIN_MODULE else f", and {pci} needs it in place of {VFIO}"
    raise GpuplugError(f"the kernel module {module} is not loaded{why}", f"run `modprobe {module}` on the host")


def _aliases(view: HostView) -> str:
    path = f"/lib/modules/{view.kernel_text('/proc/sys/kernel/osrelease')}/modules.alias"
    return (view.host.read(path) or view.driver.read(path) or b"").decode(errors="replace")
