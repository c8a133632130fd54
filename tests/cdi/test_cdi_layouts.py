"""The driver and the toolkit are found with no setting, on each system's file tree, as a pod sees it."""

import pytest
from msgspec.structs import replace

from deviceplugin.gpu.discovery import NoGpuError
from deviceplugin.gpu.summary import summarize
from deviceplugin.host.view import HostView
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.policy.answer import answer
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.simulation.tree import Regular, Special, Symlink, library, program
from tests.cdi.rig import DRIVER, LIB, Container

OPERATOR, GKE = "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"
NIX = "/nix/store/abc-nvidia-x11"
NODES = {"/dev/nvidia0": Special(0), "/dev/nvidiactl": Special(255), "/dev/nvidia-uvm": Special(252)}


def driver(libraries, programs, version=DRIVER):
    tree = library(libraries, "libcuda", version) | library(libraries, "libnvidia-ml", version)
    return tree | {f"{programs}/nvidia-smi": program("")}


def links(folder, targets):
    return {f"{folder}/{path.rpartition('/')[2]}": Symlink(path) for path in targets}


def cache(path, folder):
    return {path: Regular(f"\0{folder}/libcuda.so.1\0{folder}/libnvidia-ml.so.1\0".encode())}


_DEBIAN = driver(f"{LIB}/nvidia/current", "/usr/lib/nvidia/current")
_NIXOS = driver(f"{NIX}/lib", f"{NIX}/bin")
_32_BIT = {f"/usr/lib/{stem}.so.1": Regular(b"\x7fELF\x01") for stem in ("libcuda", "libnvidia-ml")}
# The tree, the driver root, and the folder of libcuda on the host.
LAYOUTS = {
    "Ubuntu": (driver(LIB, "/usr/bin"), "/", LIB),
    "Fedora": (driver("/usr/lib64", "/usr/bin") | _32_BIT, "/", "/usr/lib64"),
    "Arch": (driver("/usr/lib", "/usr/bin"), "/", "/usr/lib"),
    "Debian": (
        _DEBIAN | links("/etc/alternatives", _DEBIAN) | links("/usr/bin", ["/etc/alternatives/nvidia-smi"]),
        "/",
        f"{LIB}/nvidia/current",
    ),
    "GPU Operator": (driver(OPERATOR + LIB, f"{OPERATOR}/usr/bin"), OPERATOR, OPERATOR + LIB),
    "GKE": (driver(f"{GKE}/lib64", f"{GKE}/bin"), GKE, f"{GKE}/lib64"),
    "Container-Optimized OS": (
        driver("/var/lib/nvidia/lib64", "/var/lib/nvidia/bin"),
        "/var/lib/nvidia",
        "/var/lib/nvidia/lib64",
    ),
    "Flatcar": (
        driver("/opt/nvidia/570/usr/lib64", "/opt/nvidia/570/usr/bin") | {"/opt/nvidia/current": Symlink("570")},
        "/opt/nvidia/current",
        "/opt/nvidia/current/usr/lib64",
    ),
    "Talos": (driver("/usr/local/glibc/usr/lib", "/usr/local/bin"), "/", "/usr/local/glibc/usr/lib"),
    "Talos, by its cache": (
        driver("/usr/local/glibc/lib", "/usr/local/bin")
        | cache("/usr/local/glibc/etc/ld.so.cache", "/usr/local/glibc/lib"),
        "/",
        "/usr/local/glibc/lib",
    ),
    "Bottlerocket": (driver("/usr/lib/nvidia/tesla", "/usr/bin"), "/", "/usr/lib/nvidia/tesla"),
    "NixOS": (
        _NIXOS
        | links("/run/opengl-driver/lib", [path for path in _NIXOS if "/lib/" in path])
        | links("/run/current-system/sw/bin", [f"{NIX}/bin/nvidia-smi"]),
        "/",
        f"{NIX}/lib",
    ),
}


@pytest.fixture
def bare(make_rig):
    """A host with a GPU and its loaded module, and none of the driver's files, mounted as the manifests do."""
    rig = make_rig("t4")
    for folder in ("usr", "lib"):
        rig.path(folder).rename(rig.root.parent / folder)
    rig.settings = replace(rig.settings, host_root=str(rig.root), container_driver_root="")
    return rig


@pytest.mark.parametrize("system", LAYOUTS)
def test_layout(bare, system):
    tree, root, libraries = LAYOUTS[system]
    bare.add(tree)
    container = Container(bare.generate()[0], "0")
    assert container.load("libcuda.so.1") == {f"{libraries}/libcuda.so.{DRIVER}"}
    assert container.source("/dev/nvidia0") == "/dev/nvidia0"
    assert any(container.source(f"{folder}/nvidia-smi") for folder in ("/usr/bin", "/bin", "/usr/local/bin"))
    printed = summarize(HostView(bare.settings), bare.inventory(), bare.settings)[0]
    assert f"is under {root} (found), its libraries in {libraries}, its device nodes in /dev" in printed


def test_operators_driver_comes_and_goes_with_its_own_nodes(bare):
    bare.add({f"{OPERATOR}/.keep": Regular(b"")})
    view = HostView(bare.settings)
    assert (view.driver.on_host, view.changed()) == ("/", False)
    bare.add(LAYOUTS["GPU Operator"][0] | {OPERATOR + path: node for path, node in NODES.items()})
    assert view.changed()
    assert Container(bare.generate()[0], "0").source("/dev/nvidia0") == f"{OPERATOR}/dev/nvidia0"
    settings = replace(bare.settings, pass_device_specs=True)
    resource = offer(bare.inventory(), settings, EVERYTHING)[0]
    assert answer(resource, list(resource.devices), "id").nodes["/dev/nvidia0"] == f"{OPERATOR}/dev/nvidia0"
    view = HostView(bare.settings)
    bare.path(OPERATOR).rename(bare.path("/gone"))
    assert view.changed()


def test_of_two_drivers_the_loaded_one_wins_and_a_setting_beats_both(bare):
    bare.add(driver(LIB, "/usr/bin", "535.1") | LAYOUTS["GPU Operator"][0])
    assert HostView(bare.settings).driver.on_host == OPERATOR
    for given in ("/", "/elsewhere"):
        assert HostView(replace(bare.settings, driver_root=given)).driver.on_host == given


def toolkit(folder, version="1.17.8"):
    return {f"{folder}/{name}": program(f"{name} version {version}") for name in ("nvidia-ctk", "nvidia-cdi-hook")}


@pytest.mark.parametrize(
    "folder",
    [
        "/usr/bin",
        "/usr/local/nvidia/toolkit",
        f"{GKE}/toolkit",
        "/usr/local/bin",
        "/opt/bin",
        "/run/current-system/sw/bin",
    ],
)
def test_toolkit_is_found(bare, folder):
    bare.add(LAYOUTS["Ubuntu"][0] | toolkit(folder))
    assert {hook["path"] for hook in bare.generate()[0]["containerEdits"]["hooks"]} == {f"{folder}/nvidia-cdi-hook"}
    printed = summarize(HostView(bare.settings), bare.inventory(), bare.settings)[1]
    assert printed == f"container toolkit 1.17.8 is at {folder}/nvidia-cdi-hook; CDI specs use its hooks"


def test_operators_wrapper_does_not_hide_the_version(bare):
    folder = "/usr/local/nvidia/toolkit"
    wrapper = Regular(b'#!/bin/sh\nexec /absent/in/a/pod/nvidia-ctk.real "$@"\n', 0o755)
    bare.add(LAYOUTS["Ubuntu"][0] | toolkit(folder) | {f"{folder}/nvidia-ctk": wrapper})
    found = bare.inventory(replace(bare.settings, hook_path=f"{folder}/nvidia-ctk")).toolkit
    assert (found.hook_path, found.version) == (f"{folder}/nvidia-ctk", (1, 17, 8))


@pytest.mark.parametrize("given", ["/usr/bin/nvidia-ctk", "/opt/absent"])
def test_a_hook_path_that_is_set_ends_the_search(bare, given):
    bare.add(LAYOUTS["Ubuntu"][0] | toolkit("/usr/local/nvidia/toolkit"))
    assert bare.inventory(replace(bare.settings, hook_path=given)).toolkit is None


@pytest.mark.parametrize(("bound_to", "on_bus"), [("nvidia", True), (None, True), ("vfio-pci", False)])
def test_gpu_on_the_bus_without_a_driver(bare, bound_to, on_bus):
    """A GPU that is meant for virtual machines needs no driver."""
    with bare.host.changing() as machine:
        machine.gpus[0].bound_to = bound_to
    with pytest.raises(NoGpuError) as raised:
        bare.inventory()
    assert raised.value.on_bus == ("NVIDIA GPU on its PCI bus (0000:00:04.0)" in str(raised.value)) == on_bus


@pytest.mark.parametrize("host", ["t4", "orin", "wsl"])
@pytest.mark.parametrize("hooks", ["none", "toolkit"])
def test_triton_is_told_a_folder_with_libcuda(make_rig, host, hooks):
    rig = make_rig(host)
    rig.add(toolkit("/usr/bin"))
    container = Container(rig.generate(cdi_hooks=hooks)[0], "all")
    env = dict(pair.split("=", 1) for pair in container.env)
    assert "LD_LIBRARY_PATH" not in env
    assert all(container.source(f"{env['TRITON_LIBCUDA_PATH']}/{name}") for name in ("libcuda.so.1", "libcuda.so"))


def test_cuda_images_get_all_that_their_compat_package_would_override(make_rig):
    mounts = Container(make_rig("t4").generate()[0], "0").mounts
    names = {path.rpartition("/")[2] for path in mounts if path.startswith("/usr/local/nvidia/lib64/")}
    assert {name.partition(".so")[0] for name in names} == {"libcuda", "libnvidia-ptxjitcompiler"}
    assert {"libcuda.so.1", "libnvidia-ptxjitcompiler.so.1"} < names


def test_an_images_own_libcuda_can_be_left_to_win(make_rig):
    container = Container(make_rig("t4").generate(cdi_prefer_host_libcuda=False)[0], "0")
    assert not [path for path in container.mounts if path.startswith("/usr/local/nvidia")]
    folder = dict(pair.split("=", 1) for pair in container.env)["TRITON_LIBCUDA_PATH"]
    assert container.source(f"{folder}/libcuda.so.1")
