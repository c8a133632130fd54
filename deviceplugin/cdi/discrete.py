"""What a container needs for discrete GPUs and their MIG instances."""

import glob
import os
import posixpath
from collections.abc import Iterator

from deviceplugin.cdi.lookup import file_at, nodes_at, with_library_links
from deviceplugin.cdi.nodes import drm_paths
from deviceplugin.cdi.requirements import HostRequirements, Link, Requirements, ToolkitHook, has_cuda, merged
from deviceplugin.cdi.spec import SpecError
from deviceplugin.host.layouts import LIBRARY_FOLDERS, PROGRAM_FOLDERS, SYSTEM_PATH
from deviceplugin.host.library import NVML_LIBRARY, find_library
from deviceplugin.host.view import HostView, Tree
from deviceplugin.model.inventory import CONTROL_NODES, Gpu, Inventory, MigInstance
from deviceplugin.settings.table import Settings

_REQUIRED_NODES = {
    "/dev/nvidiactl": "run `nvidia-smi` on the host",
    "/dev/nvidia-uvm": "run `nvidia-modprobe -u -c=0` on the host",
}
_UNVERSIONED = ("libnvidia-nvvm70.so.*", *(f"libnvidia-egl-{n}.so.*.*" for n in ("gbm", "wayland", "wayland2")))
# Images have their own copies of most of these, so they come only with enable-explicit-driver-libraries.
_EXPLICIT = (
    *(f"lib{name}.so*" for name in ("EGL", "GL", "GLESv1_CM", "GLESv2", "GLX", "GLdispatch", "OpenCL", "OpenGL")),
    *(f"libnvidia-{name}.so*" for name in ("api", "egl-xcb", "egl-xlib")),
)
_MPS_PIPES = "/tmp/nvidia-mps"
_PROGRAMS = ("smi", "debugdump", "persistenced", "cuda-mps-control", "cuda-mps-server", "imex", "imex-ctl")
_X_FOLDERS = ("nvidia/xorg", "xorg/modules/drivers", "xorg/modules/extensions", "xorg/modules/updates/*")
_SHARE = ("/etc", "/usr/local/share", "/usr/share")
_GRAPHICS = (
    "glvnd/egl_vendor.d/10_nvidia.json",
    "egl/egl_external_platform.d/15_nvidia_gbm.json",
    "egl/egl_external_platform.d/10_nvidia_wayland.json",
    "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "nvidia/nvoptix.bin",
    "X11/xorg.conf.d/10-nvidia.conf",
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
    "OpenCL/vendors/nvidia.icd",
)
_VULKAN = (
    "vulkan/icd.d/nvidia_icd.json",
    f"vulkan/icd.d/nvidia_icd.{os.uname().machine}.json",
    "vulkan/icd.d/nvidia_layers.json",
    "vulkan/implicit_layer.d/nvidia_layers.json",
)


def discrete_requirements(view: HostView, inventory: Inventory, settings: Settings) -> HostRequirements:
    driver = view.driver
    version = inventory.driver_version or (find_library(driver, NVML_LIBRARY) or "").rpartition(".so.")[2]
    folders = _driver_folders(driver, version)
    explicit = _EXPLICIT if "enable-explicit-driver-libraries" in settings.cdi_feature_flags else ()
    libraries = _libraries(driver, folders, version, explicit)
    if not has_cuda(libraries):
        raise SpecError(
            f"no libcuda.so.{version} under {driver.folder}",
            "install the compute libraries of the loaded driver, reboot to finish an upgrade, "
            "or set NVIDIA_DRIVER_ROOT to where the driver is",
        )
    compat = ToolkitHook("enable-cuda-compat", (f"--host-driver-version={version}",))
    hooks = (compat, ToolkitHook("disable-device-node-modification"))
    parts = [
        control_nodes(view),
        libraries,
        *_programs(driver),
        *_firmware(view, version),
        *_graphics(driver),
        *(() if "disable-ipc-discoverer" in settings.cdi_feature_flags else _ipc(driver)),
        Requirements(env=(f"NVIDIA_CTK_LIBCUDA_DIR={':'.join(folders)}",), hooks=hooks),
    ]
    devices, unavailable = {}, {}
    for gpu in inventory.gpus:
        for instance in (None, *gpu.instances):
            key = instance.uuid if instance else gpu.id
            try:
                devices[key] = own_nodes(view, gpu, instance)
            except SpecError as error:
                unavailable[key] = str(error)
    return HostRequirements(merged(parts), devices, unavailable)


def control_nodes(view: HostView) -> Requirements:
    for path, remedy in _REQUIRED_NODES.items():
        _require(view, path, remedy)
    return nodes_at(view.dev, *CONTROL_NODES)


def own_nodes(view: HostView, gpu: Gpu, instance: MigInstance | None = None) -> Requirements:
    if gpu.node is None:
        raise SpecError(f"the driver does not tell the minor number of {gpu.id}", "check `nvidia-smi -q`")
    if instance and len(instance.capability_nodes) != 2:
        raise SpecError(f"/proc/driver/nvidia-caps/mig-minors lacks {instance.uuid}", "check --kernel-root")
    paths = (gpu.node, *(instance.capability_nodes if instance else ()))
    for path in paths:
        _require(view, path, "run `nvidia-smi` on the host")
    graphics = instance is None or "+gfx" in instance.profile
    return merged([nodes_at(view.dev, *paths), drm_nodes(view, gpu) if graphics else Requirements()])


def _require(view: HostView, path: str, remedy: str) -> None:
    if not view.dev.is_node(path):
        raise SpecError(f"the device node {view.dev.host_path(path)} does not exist yet", remedy)


def drm_nodes(view: HostView, gpu: Gpu) -> Requirements:
    nodes = nodes_at(view.dev, *drm_paths(view, gpu)).nodes
    by_real_path = {view.dev.resolve(node.path): node for node in nodes}
    links = {
        Link(path, f"../{posixpath.basename(node.path)}", node.host_path)
        for path in view.dev.glob(f"/dev/dri/by-path/pci-{gpu.pci}-*")
        if (node := by_real_path.get(view.dev.resolve(path)))
    }
    return Requirements(nodes=nodes, links=frozenset(links))


def _driver_folders(driver: Tree, version: str) -> list[str]:
    cached = (find_library(driver, name) for name in ("libcuda.so.1", NVML_LIBRARY))
    candidates = (*LIBRARY_FOLDERS, *(posixpath.dirname(path) for path in cached if path))
    real = dict.fromkeys(filter(None, map(driver.resolve, candidates)))
    return [folder for folder in real if driver.glob(f"{glob.escape(folder)}/lib*.so.{version}")]


def _libraries(driver: Tree, folders: list[str], version: str, explicit: tuple[str, ...]) -> Requirements:
    patterns = [
        f"{glob.escape(folder)}/{name}"
        for folder in folders
        for name in (f"*.so.{version}", f"vdpau/*.so.{version}", *_UNVERSIONED, *explicit)
    ]
    patterns += [
        f"{glob.escape(folder)}/{sub}/{name}"
        for folder in (*folders, "/usr/lib", "/usr/lib64")
        for sub in _X_FOLDERS
        for name in ("nvidia_drv.so", f"libglxserver_nvidia.so.{version}")
    ]
    paths = (path for pattern in patterns for path in driver.glob(pattern) if driver.is_file(path))
    return with_library_links(driver, merged(file_at(driver, path) for path in paths))


def _first(driver: Tree, folders: tuple[str, ...], name: str) -> str | None:
    return next(filter(driver.is_file, (f"{folder}/{name}" for folder in folders)), None)


def _programs(driver: Tree) -> Iterator[Requirements]:
    for name in _PROGRAMS:
        if path := _first(driver, PROGRAM_FOLDERS, f"nvidia-{name}"):
            on_path = posixpath.dirname(path) in SYSTEM_PATH
            yield file_at(driver, path, path if on_path else f"/usr/bin/nvidia-{name}")


def _graphics(driver: Tree) -> Iterator[Requirements]:
    for name in (*_GRAPHICS, *_VULKAN):
        if path := _first(driver, _SHARE, name):
            yield file_at(driver, path, f"/etc/{name}" if name in _VULKAN else path)


def _firmware(view: HostView, version: str) -> Iterator[Requirements]:
    release = os.uname().release
    folders = [view.kernel_text("/sys/module/firmware_class/parameters/path")]
    folders += [f"/lib/firmware{updates}{sub}" for updates in ("/updates", "") for sub in (f"/{release}", "")]
    for folder in filter(None, folders):
        for path in view.driver.glob(f"{glob.escape(folder)}/nvidia/{version}/gsp*.bin"):
            yield file_at(view.driver, path, path)


def _ipc(driver: Tree) -> Iterator[Requirements]:
    sockets = (
        next(filter(driver.resolve, (f"{run}/nvidia-{daemon}/socket" for run in ("/run", "/var/run"))), None)
        for daemon in ("persistenced", "fabricmanager")
    )
    for path in (*sockets, _MPS_PIPES):
        if path and safe_to_share(driver, path):
            yield file_at(driver, path, path, ipc=True)


def safe_to_share(tree: Tree, path: str) -> bool:
    """An IPC path is mounted writable, so no link may redirect it. In /tmp, its owner could swap it for a link."""
    status = tree.stat(path)
    return bool(status and not tree.hops(path) and (path != _MPS_PIPES or status.st_uid in (0, os.geteuid())))
