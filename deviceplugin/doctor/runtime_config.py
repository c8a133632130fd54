"""Reads the config files of containerd and CRI-O, as those programs would."""

import posixpath
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from csvdiscovery import Root
from deviceplugin.doctor.access import ClosedError, is_closed
from deviceplugin.errors import GpuplugError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Version = tuple[int, ...]


class Install(Struct, frozen=True):
    """Where one distribution keeps its containerd."""

    config: str
    socket: str
    programs: tuple[str, ...]
    edit: str  # where to make a lasting change, since distributions rewrite `config` at each start


def _rancher(name: str, program: str) -> Install:
    folder = f"/var/lib/rancher/{name}"
    config = f"{folder}/agent/etc/containerd/config.toml"
    return Install(config, "/run/k3s/containerd/containerd.sock", (f"{folder}/{program}",), f"the template of {config}")


_PLAIN = Install(
    "/etc/containerd/config.toml",
    "/run/containerd/containerd.sock",
    ("/usr/local/bin/containerd", "/usr/bin/containerd"),
    "/etc/containerd/config.toml",
)
# The distributions come first, because a plain containerd beside one of them is usually Docker's.
CONTAINERD = (
    _rancher("k3s", "data/current/bin/containerd"),
    _rancher("rke2", "bin/containerd"),
    Install(
        "/etc/k0s/containerd.toml",
        "/run/k0s/containerd.sock",
        ("/var/lib/k0s/bin/containerd",),
        "a file in /etc/k0s/containerd.d",
    ),
    Install(
        "/var/snap/microk8s/current/args/containerd.toml",
        "/var/snap/microk8s/common/run/containerd.sock",
        ("/snap/microk8s/current/bin/containerd",),
        "/var/snap/microk8s/current/args/containerd-template.toml",
    ),
    Install(
        "/etc/cri/containerd.toml",
        _PLAIN.socket,
        ("/usr/bin/containerd", "/bin/containerd"),
        "/etc/cri/conf.d/20-customization.part, through Talos's machine config",
    ),
    _PLAIN,
)
CRIO = ("/etc/crio/crio.conf", "/etc/crio/crio.conf.d/*")
CRIO_SOCKET = "/run/crio/crio.sock"
CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")  # the default of every runtime
NVIDIA_HOOK = "nvidia-container-runtime-hook"
CDI_SINCE = (1, 7)
_CDI_BY_DEFAULT_SINCE = (2,)
_CDI_ALWAYS_SINCE = (2, 4)
_OCI_HOOKS = tuple(f"{top}/containers/oci/hooks.d/*nvidia*.json" for top in ("/usr/share", "/etc", "/run"))
_CRI_TABLES = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}  # by the file's version


class InvalidTomlError(GpuplugError):
    """The file can be read, and no program could load it."""


class Handler(Struct, frozen=True):
    """A way to start containers that goes through NVIDIA's toolkit."""

    name: str
    program: str
    annotations: tuple[str, ...] = ()  # patterns of the annotations that it passes on to a container's config


class Runtime(Struct, frozen=True, kw_only=True):
    """What decides, in a container runtime's config, whether pods get their GPU."""

    name: str
    file: str
    version: Version | None
    cdi: bool | None  # None: it depends on the version, which is unknown
    cdi_folders: tuple[str, ...]
    nvidia_handlers: tuple[Handler, ...]
    default_handler: str
    systemd_cgroups: bool
    cdi_switch: str = ""  # the table and file where `enable_cdi` counts

    @property
    def nvidia(self) -> Handler | None:
        """The default handler if it is NVIDIA's, or else the one that a runtime class would name."""
        preferred = (self.default_handler, "nvidia")
        named = (handler for name in preferred for handler in self.nvidia_handlers if handler.name == name)
        return next(named, self.nvidia_handlers[0] if self.nvidia_handlers else None)

    @property
    def nvidia_is_default(self) -> bool:
        return any(handler.name == self.default_handler for handler in self.nvidia_handlers)

    @property
    def enable_cdi_fix(self) -> str:
        return f"set enable_cdi = true under {self.cdi_switch}, and restart containerd"


def local_path(root: Root, path: str) -> str:
    """Where this process finds a path of the root. The path need not exist."""
    return root.local(root.resolve(path) or path)


def may_exist(host: Root, path: str) -> bool:
    return bool(host.resolve(path)) or is_closed(host.local(path))


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def read_toml(host: Root, path: str) -> dict[str, Any]:
    data = host.read(path)
    if data is None:
        raise ClosedError(path) if host.is_file(path) else GpuplugError(f"{path} is not a file")
    try:
        # Not `file_text`, which also accepts UTF-16: the runtime would refuse such a file.
        return tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidTomlError(f"{path} is not valid TOML: {error}") from None


def configured_runtime(host: Root) -> Runtime:
    """The kubelet's runtime, by the files alone. Raises GpuplugError if they do not show it, or cannot be read."""
    if host.resolve("/run/cri-dockerd.sock"):
        raise GpuplugError("cri-dockerd runs here, and Docker's config is not read")
    if host.resolve(CRIO_SOCKET):
        return read_crio(host)
    present = [install for install in CONTAINERD if may_exist(host, install.config)]
    # One with a socket is preferred, since the others may be left over from an earlier install.
    running = [install for install in present if may_exist(host, install.socket)]
    if crio_files(host) and not running:
        return read_crio(host)
    install = (running or present or [_PLAIN])[0]
    if is_closed(host.local(install.config)):
        raise ClosedError(install.config)
    version = program_version(host, install.programs)
    if not present and not version:  # containerd can also run without a config file.
        raise GpuplugError(
            f"no CRI-O or containerd (plain, k3s, RKE2, k0s, MicroK8s, Talos) is under {host.folder}",
            "in a pod, mount the host's / and set --host-root",
        )
    return read_containerd(host, install, version)


def _merged(base: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    merged = base | more
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], value)
    return merged


def _with_imports(host: Root, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The path and content of a config file and of all its imports, in containerd's order: breadth first."""
    paths = [path] if host.resolve(path) else []
    for file in paths:
        document = read_toml(host, file)
        yield file, document
        for pattern in _strings(document, "imports"):
            pattern_path = posixpath.normpath(posixpath.join(posixpath.dirname(file), pattern))
            if is_closed(host.local(folder := posixpath.dirname(pattern_path))):
                raise ClosedError(folder)
            paths.extend(found for found in host.glob(pattern_path) if found not in paths)


def _strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    return tuple(map(str, table[key])) if isinstance(table.get(key), list) else ()


def _table(document: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def read_containerd(host: Root, install: Install, version: Version | None) -> Runtime:
    cri: dict[str, Any] = {}
    table, edit = _CRI_TABLES[2], install.edit
    for path, document in _with_imports(host, install.config):
        if any(name.endswith("cri") for name in _strings(document, "disabled_plugins")):
            raise GpuplugError(f"{path} disables CRI, so the kubelet uses a runtime whose config was not found")
        names = list(_CRI_TABLES.values())
        if document.get("version") in (3, 4):
            version = version or (2,)  # Only containerd 2 reads such a file.
            names = [_CRI_TABLES[3]]
        if path == install.config and document.get("version", 2) != 2:
            table = names[0]
        for section in filter(None, (_table(document, "plugins", name) for name in names)):
            if version and version < (2,):  # Before containerd 2, an import replaces a plugin's whole section.
                cri = section
                edit = path if install is _PLAIN else edit
            else:
                cri = _merged(cri, section)
    if version and version < CDI_SINCE:
        cri["enable_cdi"] = False
    return containerd_runtime(install, version, cri, f'[plugins."{table}"] in {edit}')


def containerd_runtime(install: Install, version: Version | None, cri: dict[str, Any], cdi_switch: str) -> Runtime:
    """`cri` is the CRI plugin's table, with the keys of the config file."""
    cdi = cri.get("enable_cdi")
    if version and (cdi is None or version >= _CDI_ALWAYS_SINCE):
        cdi = version >= _CDI_BY_DEFAULT_SINCE
    handlers = _table(cri, "containerd", "runtimes")
    default = str(_table(cri, "containerd").get("default_runtime_name", "runc"))
    return Runtime(
        name="containerd",
        file=install.config,
        version=version,
        cdi=cdi,
        cdi_folders=_strings(cri, "cdi_spec_dirs") or CDI_FOLDERS,
        nvidia_handlers=_only_nvidias(_containerd_handler(name, _table(handlers, name)) for name in handlers),
        default_handler=default,
        systemd_cgroups=bool(_table(handlers, default, "options").get("SystemdCgroup")),
        cdi_switch=cdi_switch,
    )


def _containerd_handler(name: str, table: dict[str, Any]) -> Handler:
    program = str(_table(table, "options").get("BinaryName", ""))
    return Handler(name, program, _strings(table, "container_annotations"))


def _only_nvidias(handlers: Iterable[Handler]) -> tuple[Handler, ...]:
    return tuple(handler for handler in handlers if "nvidia" in posixpath.basename(handler.program))


def crio_files(host: Root) -> list[str]:
    return [path for pattern in CRIO for path in host.glob(pattern)]


def read_crio(host: Root) -> Runtime:
    paths = crio_files(host)
    runtime: dict[str, Any] = {}
    for path in paths:
        runtime = _merged(runtime, _table(read_toml(host, path), "crio", "runtime"))
    handlers = _table(runtime, "runtimes")
    default = str(runtime.get("default_runtime", ""))
    nvidia = _only_nvidias(Handler(name, str(_table(handlers, name).get("runtime_path", ""))) for name in handlers)
    if default not in (handler.name for handler in nvidia) and any(map(host.glob, _OCI_HOOKS)):
        nvidia += (Handler(default, NVIDIA_HOOK),)  # NVIDIA's OCI hook acts on every container
    return Runtime(
        name="CRI-O",
        file=paths[-1] if paths else CRIO[0],
        version=None,
        cdi=True,
        cdi_folders=_strings(runtime, "cdi_spec_dirs") or CDI_FOLDERS,
        nvidia_handlers=nvidia,
        default_handler=default,
        systemd_cgroups=runtime.get("cgroup_manager", "systemd") == "systemd",
    )


def program_version(host: Root, programs: tuple[str, ...]) -> Version | None:
    """The version of the first of these programs that runs."""
    for program in programs:
        if not (real := host.resolve(program)):
            continue
        # k3s is one program under many names, and acts by the name under which it is called.
        command = [posixpath.basename(program), "--version"]
        try:
            done = subprocess.run(command, executable=host.local(real), capture_output=True, timeout=5, check=True)
        except (OSError, subprocess.SubprocessError):
            continue
        if match := re.search(rb"\sv?(\d+)\.(\d+)\.(\d+)", done.stdout):
            return tuple(map(int, match.groups()))
    return None
