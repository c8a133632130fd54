"""What is closed to this user, and so must not be taken for missing."""

import os
from pathlib import Path

from deviceplugin.errors import GpuplugError

AS_ROOT = "run this as root"


class ClosedError(GpuplugError):
    def __init__(self, path: str | Path) -> None:
        super().__init__(f"{path} is closed to this user", AS_ROOT)


def is_closed(path: str | Path, mode: int = os.R_OK) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, mode, effective_ids=True)
