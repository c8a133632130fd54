"""What was found of the driver and the toolkit, and what was not, for the log and the doctor."""

import posixpath

import csvdiscovery
from deviceplugin.gpu.toolkit import has_nvidia_runtime
from deviceplugin.host.library import NVML_LIBRARY, find_library
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.settings.table import Settings

_PODS_FOLDER = "/var/lib/kubelet/pods"  # shows that a root is the node's, and not our own container's


def summarize(view: HostView, inventory: Inventory, settings: Settings) -> tuple[str, str]:
    return _driver(view, inventory, settings), _toolkit(inventory, settings)


def missing_libcuda(view: HostView, inventory: Inventory, settings: Settings) -> str | None:
    """A GPU is found by its device nodes or by NVML, so it can be there while a pod would get no CUDA."""
    if inventory.platform == "tegra" and view.driver_visible:
        found = csvdiscovery.discover(view.driver, settings.csv_dir, view.dev).found
        if not any(posixpath.basename(entry.path).startswith("libcuda.so") for entry in found):
            return f"no list in {settings.csv_dir} names a libcuda that exists"
    has_nvml = inventory.platform == "nvml" and view.driver_visible and find_library(view.driver, NVML_LIBRARY)
    if has_nvml and not find_library(view.driver, "libcuda.so.1"):
        return f"the driver under {view.driver.on_host} has NVML, but no libcuda.so.1"
    return None


def unmet_requirements(view: HostView, inventory: Inventory, settings: Settings) -> list[str]:
    """Why pods would start without their GPU, where the plugin leaves injection to NVIDIA's runtime."""
    if settings.uses_cdi or not view.host.is_folder(_PODS_FOLDER):
        return []
    problems = []
    if not has_nvidia_runtime(view):
        problems.append(
            f"pods get no GPU: only NVIDIA's container runtime reads {','.join(settings.device_list_strategy)}, and "
            f"this node has none. Set DEVICE_LIST_STRATEGY=cdi-cri and mount the host's {settings.cdi_dir}, or install "
            "that runtime (in kind: enable-gpu-in-kind.sh --runtime nvidia). `gpuplug doctor` has the steps"
        )
    if reason := missing_libcuda(view, inventory, settings):
        problems.append(f"pods get no CUDA: {reason}. Install the driver (in kind: enable-gpu-in-kind.sh)")
    return problems


def _driver(view: HostView, inventory: Inventory, settings: Settings) -> str:
    if inventory.platform == "tegra" and not csvdiscovery.list_files(view.driver, settings.csv_dir):
        return f"the GPU is known only by its device nodes in {view.dev.host_path('/dev')}"
    name = f"driver {inventory.driver_version}" if inventory.driver_version else "the driver"
    library = find_library(view.driver, NVML_LIBRARY) if view.driver_visible else None
    if inventory.platform == "nvml" and library is None:
        return f"{name} is not under {view.driver.on_host}; NVML is this container's own, as NVIDIA's runtime gives it"
    places = [f"{name} is under {view.driver.on_host} ({'as set' if settings.driver_root else 'found'})"]
    if library:
        places.append(f"its libraries in {view.driver.host_path(posixpath.dirname(library))}")
    return ", ".join([*places, f"its device nodes in {view.dev.host_path('/dev')}"])


def _toolkit(inventory: Inventory, settings: Settings) -> str:
    toolkit = inventory.toolkit
    if toolkit is None:
        where = f"at {settings.hook_path}" if settings.hook_path else "found"
        return f"no container toolkit is {where}; CDI specs use mounts alone, and no hooks"
    version = ".".join(map(str, toolkit.version)) if toolkit.version else "of unknown version"
    use = "use its hooks" if settings.allows_hooks else "use mounts alone, as set"
    return f"container toolkit {version} is at {toolkit.hook_path}; CDI specs {use}"
