"""The one main loop: signals, reloads, file watches, probes and logging for every daemon.

A daemon never relies on an event. File events, watches and the scanner only start a reconcile early, and the
timer that each result sets backs them up. A restart is just another reconcile, so the runner re-executes the
process whenever something cannot change in place: a new driver, or settings that the daemon reads only once.
"""

import functools
import logging
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from deviceplugin.daemon.process import finish_start, reexec
from deviceplugin.daemon.reconciler import STARTING, Reconciler, Registry, Result
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Signals, Waker
from deviceplugin.errors import DriverReplacedError
from deviceplugin.host.logs import ChangeLog
from deviceplugin.settings.table import Settings

if TYPE_CHECKING:
    from deviceplugin.daemon.folder_watch import FolderWatch
    from deviceplugin.daemon.http_server import Server
    from deviceplugin.daemon.singleton import Singleton

log = logging.getLogger(__name__)


class _NewSettingsError(Exception):
    """The daemon cannot apply its new settings in place."""


class Runner:
    """Builds one reconciler, and calls it until a signal says to stop."""

    def __init__(
        self,
        config: Reloader,
        build: Callable[[Reloader, Waker], Reconciler],
        address: str,
        singleton: "Singleton | None" = None,
    ) -> None:
        self._config = config
        self._waker = Waker()
        self._signals = Signals(self._waker)
        self._notes, self._warnings = ChangeLog(log, logging.INFO), ChangeLog(log)
        self._result = STARTING
        self._heartbeat = time.monotonic()
        self._address = address
        self._http: tuple[Server, Registry] | None = None
        if singleton and config.settings.stand_by:
            self._stand_by(singleton)
        elif singleton:
            singleton.acquire()
        self._reconciler = build(config, self._waker)
        self._heartbeat = time.monotonic()
        if address:
            server, registry = self._serve_probes()
            registry.register(self._reconciler.metrics())
            server.add_routes(self._reconciler.routes())
        finish_start()

    def _serve_probes(self) -> "tuple[Server, Registry]":
        """Starts the server unless it runs, and returns it with what it serves as metrics."""
        if self._http is None:
            from prometheus_client import CollectorRegistry  # slow to import, and often not needed

            from deviceplugin.daemon.probes import serve_http

            registry = CollectorRegistry()
            server = serve_http(self._address, registry, lambda: self._heartbeat, lambda: self._result.not_ready)
            self._http = server, registry
        return self._http

    def _stand_by(self, singleton: "Singleton") -> None:
        """Returns with the lock, or exits on a stop signal."""
        finish_start()  # The wait can be long, so garbage is collected from here on.
        singleton.announce()
        if self._address:
            self._serve_probes()
        while not singleton.try_acquire():
            self._heartbeat = time.monotonic()
            self._record(singleton.stand_by())
            self._waker.wait(self._result.requeue_after)
            if self._signals.stop:
                sys.exit(0)
        self._record(STARTING)

    def run(self) -> None:
        try:
            self._loop()
        except (DriverReplacedError, _NewSettingsError) as reason:
            self._reconciler.close(stopping=False)
            self._signals.restore()  # An exec would forget a stop signal that had only set the flag.
            if not self._signals.stop:
                reexec(reason)
        except BaseException:
            self._reconciler.close(stopping=False)
            raise
        else:
            self._reconciler.close(stopping=True)

    def _loop(self) -> None:
        # The watches begin after the first reconcile, because setting them up would delay the plugin's first list.
        while not self._signals.stop and self._reconcile() is STARTING:
            self._wait()
        self._follow_folders()
        self._reconciler.on_file_change()  # A file may have changed before the watches began.
        while not self._signals.stop:
            self._follow_folders()
            self._reconcile()
            self._wait()

    @functools.cached_property
    def _watch(self) -> "FolderWatch":
        from deviceplugin.daemon.folder_watch import FolderWatch  # late, so as not to delay the plugin's first list

        ignored, delay = self._reconciler.ignored_files, self._reconciler.event_delay
        return FolderWatch(self._on_file_change, ignored=ignored, delay=delay)

    def _follow_folders(self) -> None:
        self._watch.follow([*self._reconciler.watched_folders(), *self._config.folders()])

    def _on_file_change(self) -> None:
        self._reconciler.on_file_change()
        self._waker.wake()

    def _reconcile(self) -> Result:
        self._heartbeat = time.monotonic()
        self._reload_if_due()
        self._record(self._reconciler.reconcile())
        return self._result

    def _record(self, result: Result) -> None:
        """The log comes first, so that whoever sees a probe change finds the reason there."""
        self._notes.log(result.notes)
        self._warnings.log(result.warnings)
        self._result = result

    def _reload_if_due(self) -> None:
        before = self._config.settings
        forced, self._signals.reload = self._signals.reload, False
        if self._config.reload_if_due(forced=forced):
            after = self._config.settings
            if not self._reconciler.reload(after) and _differ(before, after):
                raise _NewSettingsError("the settings have changed")

    def _wait(self) -> None:
        """Until the next reconcile is due, or something has changed."""
        result = self._result
        end = time.monotonic() + result.requeue_after
        time.sleep(self._reconciler.min_interval)
        while (left := end - time.monotonic()) > 0:
            self._heartbeat = time.monotonic()
            if self._waker.wait(min(left, result.poll_interval)) or self._reconciler.poll():
                time.sleep(self._reconciler.event_delay)
                break
        self._waker.wait(0)  # the reconcile that follows answers the events so far


def _differ(before: Settings, after: Settings) -> bool:
    """Ignores the file's path, because a node's label can choose another file that has the same values."""
    return replace(after, config_file=before.config_file) != before
