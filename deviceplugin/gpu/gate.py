"""Having every gpuplug process close NVML, which keeps /dev/nvidia* open and so blocks a reset or an unbind.

A process holds a shared lock while NVML may be open. So getting the exclusive lock is the acknowledgement
of all, and a crash on either side undoes itself.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from deviceplugin.errors import GpuplugError
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import LiveFile, read_live


class NvmlGate:
    """One process's side of the gate: `enter` and `leave` to use NVML, `closed_everywhere` to have it closed."""

    def __init__(self, run_dir: str) -> None:
        self._lock_file = Path(run_dir, "nvml.lock")
        self._request = Path(run_dir, "nvml.close")
        self._lock: int | None = None

    def enter(self) -> bool:
        """Whether NVML may be open. Call before each use; on False, close it and `leave`."""
        try:
            if read_live(self._request) is not None:
                return False
            fcntl.flock(self._descriptor(), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # without the run folder there is no gate, and a reset reports that we keep the GPU open
            pass
        return True

    def leave(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @contextlib.contextmanager
    def closed_everywhere(self, seconds: float) -> Iterator[None]:
        """Asks every process to close NVML, waits until all have, and keeps them out until the block ends."""
        request, end = LiveFile(self._request), time.monotonic() + seconds
        try:
            while True:
                if read_live(self._request) is None:  # else another reset is asking already
                    request.write(b"")
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(self._descriptor(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if time.monotonic() > end:
                    raise GpuplugError(f"a gpuplug process has not closed NVML after {seconds:g} s", "restart it")
                time.sleep(0.1)
            yield
        finally:
            request.remove()
            self.leave()

    def _descriptor(self) -> int:
        if self._lock is None:
            make_folder(self._lock_file.parent)
            self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        return self._lock
