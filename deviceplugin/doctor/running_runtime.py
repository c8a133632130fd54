"""Asks the running container runtime for its config, which differs from its files between an edit and a restart."""

import os
import re
from typing import Any

import msgspec
from msgspec import Struct, field

from csvdiscovery import Root
from deviceplugin.doctor import runtime_config
from deviceplugin.doctor.access import ClosedError, is_closed
from deviceplugin.doctor.runtime_config import CONTAINERD, CRIO_SOCKET, Runtime, local_path, may_exist
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.kubelet import cri


class FoundRuntime(Struct, frozen=True):
    """The kubelet's container runtime, and how sure we are of its config."""

    runtime: Runtime
    socket: str = ""  # empty if it does not answer
    unconfirmed: str = ""  # why `runtime` is only what the files say
    after_restart: Runtime | None = None  # what the files say, which counts once it restarts
    invalid_file: str = ""  # why it could not load its files again


class _LoadedHandler(Struct):
    options: dict[str, Any] | None = None
    annotations: list[str] | None = field(default=None, name="ContainerAnnotations")


class _LoadedHandlers(Struct):
    default: str = field(name="defaultRuntimeName")
    runtimes: dict[str, _LoadedHandler]


class _LoadedConfig(Struct):
    """The form in which containerd 1.7 and 2 report their CRI config."""

    containerd: _LoadedHandlers
    cdi: bool | None = field(default=None, name="enableCDI")  # containerd 1.6 has no CDI, and 2.4 no switch for it
    cdi_folders: list[str] | None = field(default=None, name="cdiSpecDirs")

    def as_table(self) -> dict[str, Any]:
        """The same settings under the keys of the config file."""
        handlers = self.containerd.runtimes.items()
        runtimes = {name: {"options": one.options, "container_annotations": one.annotations} for name, one in handlers}
        containerd = {"default_runtime_name": self.containerd.default, "runtimes": runtimes}
        return {"containerd": containerd, "enable_cdi": self.cdi, "cdi_spec_dirs": self.cdi_folders}


def find_runtime(host: Root) -> FoundRuntime:
    """The first runtime that answers, or else the files. Raises GpuplugError if neither shows one."""
    failures: list[GpuplugError] = []
    for path in _sockets(host):
        socket = local_path(host, path)
        if is_closed(socket, os.W_OK):
            failures.append(ClosedError(path))
            break  # This may be the kubelet's runtime, so the next one must not be checked in its place.
        try:
            version = cri.runtime_version(socket)
        except GpuplugError as error:
            failures.append(error)
        else:
            return _crio(host, socket) if path == CRIO_SOCKET else _containerd(host, path, socket, version)
    why = str(failures[0]) if failures else f"no runtime's socket is under {host.folder}"
    return FoundRuntime(runtime_config.configured_runtime(host), unconfirmed=why)


def _sockets(host: Root) -> list[str]:
    if host.resolve("/run/cri-dockerd.sock"):
        return []
    known = dict.fromkeys((CRIO_SOCKET, *(install.socket for install in CONTAINERD)))
    return [path for path in known if may_exist(host, path)]


def _crio(host: Root, socket: str) -> FoundRuntime:
    """CRI-O does not report its config. Its files count if none has changed since it made its socket."""
    started = os.stat(socket).st_mtime_ns
    edited = [p for p in runtime_config.crio_files(host) if (status := host.stat(p)) and status.st_ctime_ns > started]
    why = f"{edited[0]} has changed since CRI-O started; restart it" if edited else ""
    return FoundRuntime(runtime_config.read_crio(host), socket, why)


def _containerd(host: Root, path: str, socket: str, version_text: str) -> FoundRuntime:
    installs = [install for install in CONTAINERD if install.socket == path]
    # k3s and RKE2 share a socket, and so do Talos and plain containerd, which needs no config file.
    usual = next((install for install in installs if install.edit == install.config), installs[0])
    install = next((install for install in installs if host.resolve(install.config)), usual)
    match = re.match(r"v?(\d+)\.(\d+)\.(\d+)", version_text)
    version = tuple(map(int, match.groups())) if match else None
    try:
        loaded = msgspec.json.decode(cri.runtime_config(socket), type=_LoadedConfig)
    except (msgspec.MsgspecError, GpuplugError) as error:
        why = f"containerd does not tell its config ({describe(error)})"
        return FoundRuntime(runtime_config.read_containerd(host, install, version), socket, why)
    files, invalid_file = None, ""
    try:
        files = runtime_config.read_containerd(host, install, version)
    except GpuplugError as error:  # Only invalid TOML is a problem: containerd may have its config elsewhere.
        invalid_file = str(error) if isinstance(error, runtime_config.InvalidTomlError) else ""
    cdi_switch = files.cdi_switch if files else f"the CRI table in {install.edit}"
    running = runtime_config.containerd_runtime(install, version, loaded.as_table(), cdi_switch)
    after_restart = files if host.resolve(install.config) else None
    return FoundRuntime(running, socket, after_restart=after_restart, invalid_file=invalid_file)
