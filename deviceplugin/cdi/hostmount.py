"""Whether a spec that this process writes reaches the host. In a container, a missing mount makes no write fail."""

import contextlib
import os
import re
from pathlib import PurePosixPath

from msgspec import Struct

from deviceplugin.cdi.spec import SpecError
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings

_EMPTY_DIR = "/kubernetes.io~empty-dir/"


class _Mount(Struct, frozen=True):
    device: str
    root: str  # the folder of its file system that it shows
    point: PurePosixPath
    type: str


def require_host_folder(view: HostView, settings: Settings) -> None:
    """Raises if the CDI folder is known to be a container's own."""
    on_host = view.host.resolve(settings.cdi_dir)
    with contextlib.suppress(OSError):
        if view.host.folder != "/" and on_host and os.path.samefile(settings.cdi_dir, view.host.local(on_host)):
            return
    mounts = _mounts()
    # Only a container has the host's root, or one of the kubelet's folders by itself, as a mount.
    signs = {_real(path) for path in (view.host.folder, settings.plugin_dir, settings.registrar_dir) if path != "/"}
    in_container = any(mount.point in signs for mount in mounts)
    if in_container and _is_private(_real(settings.cdi_dir), _real(view.host.folder), mounts):
        raise SpecError(
            f"{settings.cdi_dir} is not mounted from the host, so the runtime would never read a spec there",
            f"add a hostPath volume for {settings.cdi_dir} to this pod, and mount it writable at that path",
        )


def _is_private(folder: PurePosixPath, host_root: PurePosixPath, mounts: list[_Mount]) -> bool:
    # A later mount hides an earlier one at the same place or below it.
    own = next((mount for mount in reversed(mounts) if folder.is_relative_to(mount.point)), None)
    if own is None or not own.point.name or _EMPTY_DIR in own.root:
        return True
    # A whole tmpfs is the host's only if the host has it too, which its root shows where that brings its mounts along.
    of_host = [mount for mount in mounts if host_root.name and host_root in mount.point.parents]
    if own.type != "tmpfs" or own.root != "/" or not of_host:
        return False
    return not any(mount.device == own.device and _EMPTY_DIR not in str(mount.point) for mount in of_host)


def _real(path: str) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(path))


def _mounts() -> list[_Mount]:
    try:
        with open("/proc/self/mountinfo", encoding="utf-8", errors="surrogateescape") as file:
            rows = [line.split(" ") for line in file]
    except FileNotFoundError:  # every container has a /proc
        return []
    return [_Mount(row[2], row[3], PurePosixPath(_unescaped(row[4])), row[row.index("-") + 1]) for row in rows]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
