"""What a long-running command gives the runner.

To add a daemon, give it a folder with a `Reconciler` in `run.py` and its pure decisions in `policy/`. Then add a
command that calls `run_daemon`, as `cli/mps.py` does, and list the folder in the import contracts in pyproject.toml.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from deviceplugin.settings.table import Settings

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from deviceplugin.daemon.http_server import Routes

Registry: TypeAlias = "CollectorRegistry"  # Prometheus is slow to import, so it waits until it is needed.
Folders = Iterable[str | os.PathLike[str]]


class Result(Struct, frozen=True, kw_only=True):
    """The outcome of one reconcile. Each message is logged when it becomes true, and not again while it stays so."""

    requeue_after: float  # seconds until the next reconcile, unless an event comes first
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    not_ready: str | None = None  # why `/readyz` fails
    poll_interval: float = 30  # seconds between two calls of `poll`


# The result for as long as there is nothing to reconcile, because the first scan has not ended.
STARTING = Result(requeue_after=5, not_ready="starting")


class Reconciler(ABC):
    """One daemon's work. The runner calls it from the main thread, unless a method says otherwise."""

    min_interval: float = 0  # seconds between two reconciles, whatever wakes them
    event_delay: float = 0  # seconds to wait before file events are read, and again before an early reconcile
    ignored_files: tuple[str, ...] = ()  # patterns of the names in `watched_folders` that start no reconcile

    @abstractmethod
    def reconcile(self) -> Result:
        """Observes, decides and acts once. It has to be safe after a kill at any point of an earlier call."""

    @abstractmethod
    def metrics(self) -> Registry:
        """Called once, before the first reconcile, and only if there is an address to serve metrics on."""

    def routes(self) -> "Routes":
        """What it serves beside its metrics. Each route is called on a thread of its own."""
        return {}

    @abstractmethod
    def close(self, *, stopping: bool) -> None:
        """`stopping` is true after a stop signal, and false before a re-exec or after an error."""

    def watched_folders(self) -> Folders:
        """The folders in which a change starts a reconcile early."""
        return ()

    def on_file_change(self) -> None:  # noqa: B027
        """Lets threads of the daemon react without waiting for the reconcile. It runs on the watch's thread."""

    def poll(self) -> bool:
        """Whether something has changed that no event tells of, such as the end of a process."""
        return False

    def reload(self, settings: Settings) -> bool:
        """Applies new settings. A daemon that cannot do so in place returns False, and is re-executed."""
        return False
