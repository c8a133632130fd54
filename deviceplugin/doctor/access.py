"""Detects paths that this user may not access ("closed" ones), so that no check takes them for missing."""

import os
from pathlib import Path

from deviceplugin.errors import GpuplugError

AS_ROOT = "run this as root"


class ClosedError(GpuplugError):
    """A check needs a path that this user may not access."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(f"{path} is closed to this user", AS_ROOT)


def is_closed(path: str | Path, mode: int = os.R_OK) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, mode, effective_ids=True)


def open_device_node(path: str) -> None:
    """Opens the node and closes it again. Unlike file modes, this shows what a device cgroup denies."""
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
