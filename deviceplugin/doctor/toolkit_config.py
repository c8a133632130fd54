"""Reads the config of NVIDIA's container runtime, and looks for the programs and files that it names."""

import posixpath
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

import csvdiscovery
from csvdiscovery import Root
from deviceplugin.doctor.access import ClosedError
from deviceplugin.doctor.runtime_config import CDI_FOLDERS, NVIDIA_HOOK, Handler, local_path, read_toml
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.tegra import GPU_NODES
from deviceplugin.gpu.toolkit import find_version
from deviceplugin.host.layouts import PROGRAM_FOLDERS
from deviceplugin.host.library import find_library

_CONFIG = "nvidia-container-runtime/config.toml"
_BASE_LISTS = ("devices.csv", "drivers.csv", "l4t.csv")  # NVIDIA's runtime reads no others, unless the image asks


class _Table(Struct, frozen=True, rename="kebab"):
    """A table of the toolkit's config.toml."""


class _Cli(_Table, frozen=True):
    root: str = ""
    path: str = ""
    ldcache: str = ""
    ldconfig: str = "@/sbin/ldconfig"
    load_kmods: bool = True
    no_cgroups: bool = False


class _CsvMode(_Table, frozen=True):
    mount_spec_path: str = csvdiscovery.DEFAULT_FOLDER


class _CdiMode(_Table, frozen=True):
    default_kind: str = "nvidia.com/gpu"
    spec_dirs: tuple[str, ...] = CDI_FOLDERS
    annotation_prefixes: tuple[str, ...] = ("cdi.k8s.io/",)


class _JitCdiMode(_Table, frozen=True):
    nvcdi_disable_hooks: tuple[str, ...] = ()


class _Modes(_Table, frozen=True):
    csv: _CsvMode = _CsvMode()
    cdi: _CdiMode = _CdiMode()
    jit_cdi: _JitCdiMode = _JitCdiMode()


class _Runtime(_Table, frozen=True):
    mode: str = "auto"
    runtimes: tuple[str, ...] = ("runc", "crun")
    modes: _Modes = _Modes()


class _Program(_Table, frozen=True):
    path: str = ""
    skip_mode_detection: bool = False


class _Features(_Table, frozen=True):
    allow_ldconfig_from_container: bool = False


ACCEPTS_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"
ACCEPTS_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"


class ToolkitConfig(_Table, frozen=True, kw_only=True):
    """The settings that decide whether a container gets its GPU, with the toolkit's defaults."""

    accepts_variable: bool = field(default=True, name=ACCEPTS_VARIABLE)
    accepts_mounts: bool = field(default=False, name=ACCEPTS_MOUNTS)
    supported_driver_capabilities: str = "all"
    cli: _Cli = field(default=_Cli(), name="nvidia-container-cli")
    runtime: _Runtime = field(default=_Runtime(), name="nvidia-container-runtime")
    hook: _Program = field(default=_Program(), name=NVIDIA_HOOK)
    ctk: _Program = field(default=_Program(), name="nvidia-ctk")
    features: _Features = _Features()


class NvidiaRuntime(Struct, frozen=True, kw_only=True):
    """NVIDIA's container runtime, as it is installed on the host."""

    program: str
    installed: bool = True
    file: str = ""
    config: ToolkitConfig = ToolkitConfig()
    config_error: str = ""
    version: tuple[int, ...] | None = None
    missing: dict[str, str] = {}  # by setting, what it names and the host lacks

    @property
    def is_hook(self) -> bool:
        """The OCI hook alone, which CRI-O can run without NVIDIA's runtime."""
        return posixpath.basename(self.program) == NVIDIA_HOOK

    @property
    def mode(self) -> str:
        """nvidia-container-runtime.cdi and .legacy go by their names, whatever the config says."""
        suffix = self.program.rpartition(".")[2]
        return suffix if suffix in ("cdi", "legacy") else self.config.runtime.mode


def read_nvidia_runtime(host: Root, handler: Handler) -> NvidiaRuntime:
    """Raises ClosedError where a file is closed to this user, since it would pass for missing."""
    host = Root(host.folder)  # A new Root, so that `denied` lists only the paths of this search.
    nvidia = _read(host, handler)
    if host.denied:
        raise ClosedError(min(host.denied))
    return nvidia


def _read(host: Root, handler: Handler) -> NvidiaRuntime:
    program = _find_program(host, handler.program)
    if program is None:
        return NvidiaRuntime(program=handler.program, installed=False)
    # The GPU Operator's programs are wrappers that name a config beside them.
    beside = f"{posixpath.dirname(program)}/.config/{_CONFIG}"
    file = next((path for path in (beside, f"/etc/{_CONFIG}") if host.resolve(path)), None)
    try:
        config = msgspec.convert(read_toml(host, file), ToolkitConfig) if file else ToolkitConfig()
    except (GpuplugError, msgspec.ValidationError) as error:
        problem = str(error) if isinstance(error, GpuplugError) else f"{file}: {error}"
        return NvidiaRuntime(program=program, file=str(file), config_error=problem)
    return NvidiaRuntime(
        program=program,
        file=file or f"/etc/{_CONFIG}",
        config=config,
        # The runtime itself is not run, because every run appends to its log.
        version=find_version(host, f"{posixpath.dirname(program)}/nvidia-ctk"),
        missing=dict(_missing(host, config)),
    )


def _find_program(host: Root, name: str, root: str = "") -> str | None:
    places = [name] if "/" in name else [f"{top}{folder}/{name}" for top in (root, "") for folder in PROGRAM_FOLDERS]
    return next(filter(host.is_file, places), None)


def _missing(host: Root, config: ToolkitConfig) -> Iterator[tuple[str, str]]:
    """Yields each setting that names something which the host lacks, with what it names."""
    cli, low_level = config.cli, config.runtime.runtimes
    # runc is wherever the container runtime's own PATH leads, which differs by distribution.
    if not any(name == "runc" or _find_program(host, name) for name in low_level):
        yield "nvidia-container-runtime.runtimes", ", ".join(low_level) or "a runtime"
    for setting, name in (
        (f"{NVIDIA_HOOK}.path", config.hook.path or NVIDIA_HOOK),
        ("nvidia-container-cli.path", cli.path or "nvidia-container-cli"),
        ("nvidia-ctk.path", config.ctk.path or "nvidia-ctk"),
    ):
        if not _find_program(host, name, cli.root):
            yield setting, name
    ldconfig = cli.ldconfig.removeprefix("@").removesuffix(".real")  # the toolkit tries both names
    if cli.ldconfig.startswith("@") and not (host.is_file(ldconfig) or host.is_file(f"{ldconfig}.real")):
        yield "nvidia-container-cli.ldconfig", ldconfig
    if cli.ldcache and not host.is_file(f"{cli.root}/{cli.ldcache}"):
        yield "nvidia-container-cli.ldcache", cli.ldcache

    root = cli.root or "/"
    driver = Root(local_path(host, root))
    if not find_library(driver, "libcuda.so.1"):
        yield "nvidia-container-cli.root", f"libcuda.so.1 under {root}"
    folder = config.runtime.modes.csv.mount_spec_path
    if not any(host.resolve(f"{folder}/{name}") for name in _BASE_LISTS):
        folder = csvdiscovery.DEFAULT_FOLDER  # as the runtime does
    if missing := _missing_in_lists(host, driver, folder):
        yield "nvidia-container-runtime.modes.csv.mount-spec-path", f"{missing} under {root} by the lists in {folder}"
    host.denied |= driver.denied


def _missing_in_lists(host: Root, driver: Root, folder: str) -> str | None:
    """What a Jetson's CSV lists fail to provide. They are on the host, and name files under the driver's root."""
    lists = [f"{folder}/{name}" for name in _BASE_LISTS]
    entries = [entry for path in lists for entry in csvdiscovery.parse(host.read(path) or b"", path)[0]]
    wanted = [entry.pattern for entry in entries if entry.kind == "dev" or "libcuda" in entry.pattern]
    found = [path for pattern in wanted for path in driver.glob(pattern)]
    if not any(posixpath.basename(path).startswith("libcuda.so") for path in found):
        return "libcuda"
    return None if any(path in GPU_NODES for path in found) else "GPU device node"
