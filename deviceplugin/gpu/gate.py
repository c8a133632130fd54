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

LOCK_NAME = "nvml.lock"


class NvmlGate:
    """One process's side of the gate: `enter` and `leave` to use NVML, `closed_everywhere` to have it closed."""

    def __init__(self, run_dir: str) -> None:
        self._lock_file = Path(run_dir, LOCK_NAME)
        self._request = Path(run_dir, "nvml.close")
        self._own_request = LiveFile(self._request)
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

    def is_asked(self) -> bool:
        """Whether somebody wants NVML closed. It changes nothing, and any thread may ask."""
        with contextlib.suppress(OSError):
            return read_live(self._request) is not None
        return False

    def ask(self) -> None:
        """Asks every process to close NVML until `withdraw`, and does not wait for them. It can be repeated."""
        if read_live(self._request) is None:  # else somebody is asking already
            self._own_request.write(b"")

    def withdraw(self) -> None:
        self._own_request.remove()

    def leave(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @contextlib.contextmanager
    def closed_everywhere(self, seconds: float, turn_seconds: float = 0) -> Iterator[int]:
        """Asks every process to close NVML, waits until all have, and keeps them out until the block ends.

        If this process is killed, a child that has inherited the given descriptor keeps them out until it ends.
        Up to `turn_seconds` of waiting for somebody else's block do not count.
        """
        began = asked_since = time.monotonic()
        try:
            while True:
                self.ask()
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(self._descriptor(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                now = time.monotonic()
                if self._is_shut_by_another():
                    asked_since = now
                    if now - began > max(seconds, turn_seconds):
                        problem = f"a reset, a MIG change or a driver swap has not ended after {now - began:.0f} s"
                        raise GpuplugError(problem, "try again when it has")
                elif now - asked_since > seconds:
                    raise GpuplugError(f"a gpuplug process has not closed NVML after {seconds:g} s", "restart it")
                time.sleep(0.1)
            yield self._descriptor()
        finally:
            self.withdraw()
            if self._lock is not None:  # Closing would not unlock it while a child's daemon has the descriptor.
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            self.leave()

    def _is_shut_by_another(self) -> bool:
        try:
            fcntl.flock(self._descriptor(), fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._descriptor(), fcntl.LOCK_UN)
        return False

    def _descriptor(self) -> int:
        if self._lock is None:
            make_folder(self._lock_file.parent)
            self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        return self._lock
