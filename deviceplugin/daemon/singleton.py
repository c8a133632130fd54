"""One agent, one DRA driver and one MPS supervisor on a node, and how a new one takes over from the old.

In a rolling update the new pod starts beside the old one, which Kubernetes stops only once the new one is ready. So a
process with `--stand-by` counts as ready while it waits for the lock, and leaves the work to the old one until then.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from deviceplugin.daemon.reconciler import Result
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import LiveFile, try_lock

_POLL_SECONDS = 0.05  # the end of a lock sends no file event
_RETRY_SECONDS = 2


class Singleton:
    """A daemon's lock.

    `preflight` raises if this process could not do the work. It keeps a broken update from replacing a pod that works.
    `announcement` is a live file from which commands know that this process is about to answer them.
    """

    def __init__(
        self, name: str, lock: Path, preflight: Callable[[], object] = lambda: None, announcement: Path | None = None
    ) -> None:
        self._name = name
        self._lock = lock
        self._preflight = preflight
        self._passed_preflight = False
        self._announcement = LiveFile(announcement) if announcement else None

    def acquire(self) -> None:
        """For a process that does not stand by."""
        if not self.try_acquire():
            raise GpuplugError(self._conflict(), "stop it, or use --stand-by to take over when it ends")

    def try_acquire(self) -> bool:
        """The lock lasts until the process ends or re-executes."""
        make_folder(self._lock.parent)
        return try_lock(self._lock) is not None

    def announce(self) -> None:
        if self._announcement:
            with contextlib.suppress(OSError):  # Without it, a command fails during the take-over, and does no harm.
                make_folder(self._announcement.path.parent)
                self._announcement.write(b"")

    def stand_by(self) -> Result:
        """The state of a process that waits for the lock."""
        try:
            if not self._passed_preflight:
                self._preflight()
                self._passed_preflight = True
        except (GpuplugError, OSError) as error:
            problem = f"cannot take over: {describe(error)}"
            return Result(requeue_after=_RETRY_SECONDS, warnings=(problem,), not_ready=problem)
        return Result(requeue_after=_POLL_SECONDS, notes=(f"standing by, because {self._conflict()}",))

    def _conflict(self) -> str:
        return f"another {self._name} is running: it holds {self._lock}"
