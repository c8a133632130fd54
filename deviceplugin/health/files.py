"""The files of health: each kubelet plugin's faults, and the requests to clear them."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import make_folder, write_if_changed
from deviceplugin.model.health import Cleared, ClearRequest
from deviceplugin.model.owners import Owner
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored


def faults_file(settings: Settings, kubelet_plugin: Owner = Owner.KUBERNETES) -> Path:
    name = "faults.json" if kubelet_plugin == Owner.KUBERNETES else f"{kubelet_plugin}-faults.json"
    return Path(settings.state_dir, name)


def read_cleared(settings: Settings) -> dict[str, ClearRequest]:
    """A damaged file clears nothing."""
    with contextlib.suppress(stored.DamagedError, OSError):
        return (stored.load(Path(settings.state_dir, "cleared.json"), Cleared) or Cleared(1)).gpus
    return {}


def request_clear(settings: Settings, gpu_ids: Iterable[str], cause: Literal["operator", "reset"] = "operator") -> str:
    """Returns the token that the plugin stores once it has applied the request."""
    folder = Path(settings.state_dir)
    token = os.urandom(8).hex()
    try:
        make_folder(folder)
        with open(os.open(folder / "cleared.lock", os.O_RDWR | os.O_CREAT, 0o600)) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            requests = read_cleared(settings) | dict.fromkeys(gpu_ids, ClearRequest(token, time.time(), cause))
            write_if_changed(folder / "cleared.json", stored.encode(Cleared(1, requests)))
    except OSError as error:
        raise GpuplugError(
            f"cannot clear faults, because the state folder {folder} cannot be written ({describe(error)})",
            "run this as root, with the plugin's --state-dir, and in a pod mount that folder writable",
        ) from error
    return token
