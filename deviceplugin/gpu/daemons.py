"""The driver's own daemons, which bear on a reset: nvidia-persistenced and Fabric Manager."""

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.programs import run_program
from deviceplugin.host.view import HostView

# As /proc names their processes, which is by the first 15 characters.
PERSISTENCED, FABRIC_MANAGER = "nvidia-persiste", "nv-fabricmanage"


def _has_run_file(view: HostView, name: str) -> bool:
    return any(view.driver.resolve(f"{folder}/{name}") for folder in ("/run", "/var/run"))


def has_fabric_manager(view: HostView) -> bool:
    return any(_has_run_file(view, f"nvidia-fabricmanager/{name}") for name in ("nv-fabricmanager.pid", "socket"))


def is_persistent(view: HostView, run_dir: str, pci: str) -> bool:
    """Whether nvidia-persistenced keeps the GPU open. That is assumed of a GPU that does not answer."""
    if not _has_run_file(view, "nvidia-persistenced/socket"):
        return False
    command = ["nvidia-smi", "-i", pci, "--query-gpu=persistence_mode", "--format=csv,noheader"]
    try:
        return run_program(view, run_dir, command, {}, in_driver_root=True) != "Disabled"
    except GpuplugError:
        return True


def set_persistence(view: HostView, run_dir: str, pci: str, *, on: bool, by_daemon: bool = True) -> None:
    """nvidia-smi asks the daemon only where it sees the daemon's socket, and otherwise sets the driver's own mode."""
    run_program(view, run_dir, ["nvidia-smi", "-i", pci, "-pm", str(int(on))], {}, in_driver_root=by_daemon)
