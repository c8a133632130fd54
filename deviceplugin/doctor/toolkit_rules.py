"""Models what NVIDIA's container runtime does with an Allocate response, for a container that is not privileged.

The runtime picks a mode, reads a request from annotations, mounts or NVIDIA_VISIBLE_DEVICES, and injects what the
request names. The rules are those of the toolkit's source, in which three releases differ:

    before 1.18  `auto` means `legacy` on a discrete GPU. `csv` gives the GPU for any value of the variable, even where
                 the config says to ignore it. Only `legacy` takes plain names from mounts.
    1.18         `auto` means `jit-cdi` there, and every mode reads the request in the same way.
    from 1.19    `csv` refuses every name of the integrated GPU but `0` and `all`.
"""

from typing import Literal

from msgspec import Struct

from deviceplugin.doctor.finding import Finding, failure, ok, unchecked
from deviceplugin.doctor.runtime_config import Version
from deviceplugin.doctor.toolkit_config import ACCEPTS_MOUNTS, ACCEPTS_VARIABLE, NvidiaRuntime
from deviceplugin.model.inventory import TEGRA, Platform

Source = Literal["annotations", "mounts", "variable"]

_HOST_LDCONFIG_SINCE = (1, 17, 3)
_ONE_READER_SINCE = (1, 18)
_CHECKS_NAMES_SINCE = (1, 19)
_RELEASES = (_HOST_LDCONFIG_SINCE, _ONE_READER_SINCE, _CHECKS_NAMES_SINCE)
_MODE = "nvidia-container-runtime.mode"
_LISTS = "nvidia-container-runtime.modes.csv.mount-spec-path"
_ROOT = "nvidia-container-cli.root"
_HOOKS_THAT_LOADING_NEEDS = {"all", "create-symlinks", "update-ldcache"}


class Request(Struct, frozen=True, kw_only=True):
    """The plugin's Allocate response, as it reaches NVIDIA's runtime."""

    platform: Platform | None  # None: no GPU was found
    names: tuple[str, ...]
    variable: bool  # False also where a CDI spec has emptied it
    mounts: bool  # then the variable names their folder, and no GPU
    annotation: str  # its prefix, if containerd passes it on
    cdi_names: tuple[str, ...]
    passes_nodes: bool
    defined: frozenset[str]  # the devices of the sound specs in the toolkit's own CDI folders


class Outcome(Struct, frozen=True):
    """What NVIDIA's runtime does with a request."""

    finding: Finding
    stops: bool = False  # the container does not start, even if CDI has given it the GPU


def outcome(nvidia: NvidiaRuntime, request: Request) -> Outcome:
    """If the toolkit's version is unknown, the outcome is certain only where all releases agree."""
    if nvidia.version:
        return _outcome(nvidia, request, nvidia.version)
    *older, newest = (_outcome(nvidia, request, version) for version in _RELEASES)
    if all((one.finding.level, one.stops) == (newest.finding.level, newest.stops) for one in older):
        return newest
    evidence = f"what {nvidia.program} does with the answer depends on its version, which is unknown"
    stops = any(one.stops for one in (*older, newest))
    return Outcome(unchecked(evidence, "install nvidia-ctk beside it, or run this on the host"), stops)


def obeys_variable(nvidia: NvidiaRuntime, platform: Platform | None) -> bool:
    """Whether any container can take GPUs by setting NVIDIA_VISIBLE_DEVICES."""
    version = nvidia.version or _RELEASES[0]
    return _reads_variable(nvidia, _mode(nvidia, platform, version), version)


def makes_device_nodes(nvidia: NvidiaRuntime) -> bool:
    """Only nvidia-container-cli loads nvidia-uvm and makes its nodes."""
    return nvidia.config.cli.load_kmods and _mode(nvidia, "nvml", nvidia.version or _RELEASES[-1]) == "legacy"


def _mode(nvidia: NvidiaRuntime, platform: Platform | None, version: Version) -> str:
    if nvidia.is_hook and nvidia.config.hook.skip_mode_detection:
        return "legacy"
    if nvidia.mode != "auto":
        return nvidia.mode
    if platform == "tegra":
        return "csv"
    return "legacy" if version < _ONE_READER_SINCE or nvidia.is_hook else "jit-cdi"


def _outcome(nvidia: NvidiaRuntime, request: Request, version: Version) -> Outcome:
    mode = _mode(nvidia, request.platform, version)
    prefixes = nvidia.config.runtime.modes.cdi.annotation_prefixes
    annotated = bool(request.annotation) and request.annotation.startswith(prefixes)
    if annotated and nvidia.mode == "auto" and version >= _ONE_READER_SINCE:
        mode = "cdi"
    if broken := _cannot_run(nvidia, mode, version):
        return Outcome(broken, stops=True)
    source = "annotations" if annotated and mode == "cdi" else _source(nvidia, request, mode, version)
    if source is None:
        return Outcome(_ignored(nvidia, request, mode, version))
    reads_names = mode != "csv" or version >= _CHECKS_NAMES_SINCE
    if source == "variable" and request.mounts and reads_names:  # It takes the mounts' folder for a GPU's name.
        return Outcome(_ignored(nvidia, request, mode, version), stops=True)
    if request.platform is None:
        return Outcome(unchecked("there is no GPU that NVIDIA's runtime could be asked for"))
    if mode == "cdi":
        problem = _from_specs(nvidia, request, source)
    elif mode == "legacy":
        problem = _by_cli(nvidia, request)
    else:
        problem = _by_discovery(nvidia, request, mode, reads_names=reads_names)
    return problem or Outcome(ok(f"in mode {mode} it takes the GPU from the {source} ({nvidia.file})"))


def _cannot_run(nvidia: NvidiaRuntime, mode: str, version: Version) -> Finding | None:
    """A problem that fails every container, with or without a GPU."""
    config = nvidia.config
    modes = ("legacy", "csv", "cdi", "jit-cdi") if version >= _ONE_READER_SINCE else ("legacy", "csv", "cdi")
    if not nvidia.installed:
        return _broken(f"{nvidia.program} does not exist", "install NVIDIA's container toolkit")
    if nvidia.config_error:
        return _broken(nvidia.config_error, f"correct it, or run `nvidia-ctk config default --output {nvidia.file}`")
    if mode not in modes or (nvidia.is_hook and mode != "legacy"):
        wanted = "legacy" if nvidia.is_hook else "auto"
        return _broken(f"{nvidia.program} has no mode {mode!r}", _set(nvidia, _MODE, wanted))
    on_host = config.cli.ldconfig.startswith("@")
    if not (on_host or config.features.allow_ldconfig_from_container or version < _HOST_LDCONFIG_SINCE):
        fix = _set(nvidia, "nvidia-container-cli.ldconfig", "@/sbin/ldconfig")
        return _broken(f"ldconfig in {nvidia.file} does not start with @", fix)
    hook = ["nvidia-container-runtime-hook.path"] if mode == "legacy" else []
    return _lacks(nvidia, "nvidia-container-runtime.runtimes", *hook)


def _source(nvidia: NvidiaRuntime, request: Request, mode: str, version: Version) -> Source | None:
    if request.mounts and nvidia.config.accepts_mounts and (mode == "legacy" or version >= _ONE_READER_SINCE):
        return "mounts"
    return "variable" if request.variable and _reads_variable(nvidia, mode, version) else None


def _reads_variable(nvidia: NvidiaRuntime, mode: str, version: Version) -> bool:
    return nvidia.config.accepts_variable or (mode == "csv" and version < _ONE_READER_SINCE)


def _ignored(nvidia: NvidiaRuntime, request: Request, mode: str, version: Version) -> Finding:
    fix = _set(nvidia, ACCEPTS_MOUNTS if request.mounts else ACCEPTS_VARIABLE, "true")
    if not request.mounts:
        evidence = f"{ACCEPTS_VARIABLE} is false in {nvidia.file}, so pods start without their GPU"
    elif mode == "legacy" or version >= _ONE_READER_SINCE:
        evidence = f"{ACCEPTS_MOUNTS} is not true in {nvidia.file}, so NVIDIA's runtime does not read the mounts"
    else:
        evidence = f"in mode {mode}, a toolkit before 1.18 does not read the mounts of volume-mounts"
        fix = f"upgrade the toolkit, and {fix}"
    return failure("toolkit-ignores-answer", evidence, fix)


def _from_specs(nvidia: NvidiaRuntime, request: Request, source: Source) -> Outcome | None:
    """The problem, if any, in mode cdi, which looks the names up in the specs on disk."""
    cdi = nvidia.config.runtime.modes.cdi
    names = request.cdi_names if source == "annotations" else [f"{cdi.default_kind}={name}" for name in request.names]
    if not (unknown := [name for name in names if name not in request.defined]):
        return None
    evidence = f"NVIDIA's runtime is in mode cdi, and no sound spec in {', '.join(cdi.spec_dirs)} defines {unknown[0]}"
    if source == "annotations":
        fix = f"add the plugin's CDI folder to spec-dirs in {nvidia.file}"
    elif nvidia.mode == nvidia.config.runtime.mode:
        fix = f"{_set(nvidia, _MODE, 'auto')}, or write a spec that defines it"
    else:
        fix = "write a spec that defines it, with `nvidia-ctk cdi generate`"
    return Outcome(failure("toolkit-refuses-name", evidence, fix), stops=True)


def _by_cli(nvidia: NvidiaRuntime, request: Request) -> Outcome | None:
    """The problem, if any, in mode legacy, which runs nvidia-container-cli."""
    config = nvidia.config
    if request.platform == "tegra":
        evidence = (
            "NVIDIA's runtime is in mode legacy, where a Jetson's GPU depends on JetPack's own libnvidia-container"
        )
        return Outcome(unchecked(evidence, _set(nvidia, _MODE, "auto")), stops=True)
    settings = [f"nvidia-container-cli.{name}" for name in ("path", "ldconfig", "ldcache")]
    if broken := _lacks(nvidia, *settings, *([_ROOT] if request.platform == "nvml" else [])):
        return Outcome(broken, stops=True)
    if {"all", "compute"}.isdisjoint(name.strip() for name in config.supported_driver_capabilities.split(",")):
        evidence = f"supported-driver-capabilities in {nvidia.file} lacks compute, so pods get no libcuda"
        return Outcome(_broken(evidence, "add compute to it"))
    if config.cli.no_cgroups and not request.passes_nodes:
        evidence = f"no-cgroups is true in {nvidia.file}, so pods may not open their GPU's device nodes"
        fix = _set(nvidia, "nvidia-container-cli.no-cgroups", "false")
        return Outcome(_broken(evidence, f"{fix}, or set PASS_DEVICE_SPECS=true for the plugin"))
    return None


def _by_discovery(nvidia: NvidiaRuntime, request: Request, mode: str, *, reads_names: bool) -> Outcome | None:
    """The problem, if any, in the modes csv and jit-cdi, which make a spec for each container."""
    if mode == "csv" and request.platform != "tegra":
        evidence = "NVIDIA's runtime is in mode csv, and this is no Jetson"
        return Outcome(_broken(evidence, _set(nvidia, _MODE, "auto")), stops=reads_names)
    if TEGRA in request.names and reads_names:
        evidence = f"the plugin names the GPU {TEGRA}, which NVIDIA's runtime refuses in mode {mode}"
        return Outcome(failure("toolkit-refuses-name", evidence, "set DEVICE_ID_STRATEGY=index"), stops=True)
    files = {"tegra": [_LISTS], "nvml": [_ROOT]}.get(str(request.platform), [])
    if broken := _lacks(nvidia, "nvidia-ctk.path", *files):
        return Outcome(broken, stops=True)
    if off := _HOOKS_THAT_LOADING_NEEDS.intersection(nvidia.config.runtime.modes.jit_cdi.nvcdi_disable_hooks):
        evidence = f"nvcdi-disable-hooks in {nvidia.file} has {min(off)}, so whether libcuda loads depends on the image"
        return Outcome(unchecked(evidence, "remove it from that list"))
    return None


def _lacks(nvidia: NvidiaRuntime, *settings: str) -> Finding | None:
    for setting in settings:
        if setting in nvidia.missing:
            also = f" and {_ROOT}" if setting == _LISTS else ""
            fix = f"install it, or correct {setting}{also} in {nvidia.file}"
            return _broken(f"NVIDIA's runtime finds no {nvidia.missing[setting]}", fix)
    return None


def _broken(evidence: str, fix: str) -> Finding:
    return failure("toolkit-broken", evidence, fix)


def _set(nvidia: NvidiaRuntime, setting: str, value: str) -> str:
    return f"run `nvidia-ctk config --config-file {nvidia.file} --in-place --set {setting}={value}`"
