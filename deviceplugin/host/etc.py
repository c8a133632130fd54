"""Finds the files of the host's `/etc` from inside a pod.

A pod cannot mount `/etc/cdi` or `/etc/gpuplug` themselves: the runtime would have to make them, and on some nodes
`/etc` is read-only. So it mounts all of `/etc`, somewhere else. A file keeps the name that the host knows it by, in the
ledger and in the status, and is translated only when it is opened.
"""

import os
from pathlib import Path

from csvdiscovery import Root
from deviceplugin.settings.table import Settings

_ETC = Path("/etc")
_ETC_OF_INIT = "/proc/1/root/etc"


class HostEtc:
    """A snapshot of the links in the host's `/etc`. Outside a pod, and for other paths, it changes nothing."""

    def __init__(self, settings: Settings) -> None:
        self._host = Root(settings.host_root or "/") if settings.host_etc else None
        self._mount = Path(settings.host_etc) if settings.host_etc and not _is_read_only_on_host() else None

    def target(self, path: Path) -> Path:
        """Where to open the path, with its links followed as the host follows them."""
        if self._host is None or not path.is_relative_to(_ETC):
            return path
        if (real := self._host.resolve(str(path))) is None and path != _ETC:
            return self.entry(path)
        resolved = Path(real or path)
        if self._mount and resolved.is_relative_to(_ETC):
            return self._mount / resolved.relative_to(_ETC)
        return Path(self._host.local(str(resolved)))

    def entry(self, path: Path) -> Path:
        """Where to replace or remove the path itself, even if it is a link."""
        return self.target(path.parent) / path.name


def _is_read_only_on_host() -> bool:
    """runc clears the read-only flag of a volume that a pod mounts writable, and gpuplug must not profit from that.

    A read-only `/etc` is therefore reached through the mount of the host's root, where it is still read-only.
    """
    try:
        return bool(os.statvfs(_ETC_OF_INIT).f_flag & os.ST_RDONLY)
    except OSError:  # A file system that is read-only itself, and not only its mount, still refuses every write.
        return False
