"""What a container needs under WSL2."""

import glob
import posixpath

from deviceplugin.cdi.lookup import file_at, nodes_at, with_library_links
from deviceplugin.cdi.requirements import HostRequirements, Link, Requirements, merged
from deviceplugin.cdi.spec import SpecError
from deviceplugin.gpu.discovery import DXCORE
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import WSL, Inventory
from deviceplugin.settings.table import Settings

_STORES = "/usr/lib/wsl/drivers/*/libcuda.so.1.1"


def wsl_requirements(view: HostView, _inventory: Inventory, _settings: Settings) -> HostRequirements:
    driver = view.driver

    def modified(path: str) -> int:
        status = driver.stat(path)
        return status.st_mtime_ns if status else 0

    candidates = driver.glob(_STORES)
    if not candidates:
        raise SpecError(f"nothing matches {driver.host_path(_STORES)}", "install NVIDIA's driver in Windows")
    store = posixpath.dirname(max(candidates, key=modified))  # Windows keeps the stores of earlier drivers
    patterns = (f"{glob.escape(store)}/{name}" for name in ("nvidia-smi", "*.so*", "*.bin", "*.dll"))
    paths = (DXCORE, *(path for pattern in patterns for path in driver.glob(pattern)))
    files = merged(file_at(driver, path) for path in paths)
    smi = {Link("/usr/bin/nvidia-smi", f.path, f.host_path) for f in files.files if f.path.endswith("/nvidia-smi")}
    common = merged([with_library_links(driver, files), Requirements(links=frozenset(smi))])
    return HostRequirements(common, {WSL: nodes_at(view.dev, "/dev/dxg")})
