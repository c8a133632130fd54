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
    """One line of /proc/self/mountinfo."""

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
    # Only in a container is the host's root, or one of the kubelet's folders, a mount point of its own.
    signs = {_real(path) for path in (view.host.folder, settings.plugin_dir, settings.registrar_dir) if path != "/"}
    in_container = any(mount.point in signs for mount in mounts)
    if in_container and _is_private(_real(settings.cdi_dir), _real(view.host.folder), mounts):
        raise SpecError(
            f"{settings.cdi_dir} is not mounted from the host, so the runtime would never read a spec there",
            f"add a hostPath volume for {settings.cdi_dir} to this pod, and mount it writable at that path",
        )


def _is_private(folder: PurePosixPath, host_root: PurePosixPath, mounts: list[_Mount]) -> bool:
    """Whether the folder is on the container's root file system, an emptyDir, or a tmpfs of its own."""
    # A later mount hides an earlier one at the same place or below it.
    own = next((mount for mount in reversed(mounts) if folder.is_relative_to(mount.point)), None)
    if own is None or not own.point.name or _EMPTY_DIR in own.root:
        return True
    # A whole tmpfs is private unless the host has it too. That can be checked only if the host's root was mounted
    # together with the mounts below it.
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
