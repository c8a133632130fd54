"""The one main loop: signals, reloads, file watches, probes and logging for every daemon.

A daemon never relies on an event. File events, watches and the scanner only start a reconcile early, and the
timer that each result sets backs them up. A restart is just another reconcile, so the runner re-executes the
process whenever something cannot change in place: a new driver, or settings that the daemon reads only once.
"""

import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from deviceplugin.daemon.process import finish_start, reexec
from deviceplugin.daemon.reconciler import STARTING, Reconciler, Result
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import FolderWatch, Signals, Waker
from deviceplugin.errors import DriverReplacedError
from deviceplugin.host.logs import ChangeLog
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)


class _NewSettingsError(Exception):
    """The daemon cannot apply its new settings in place."""


class Runner:
    """Builds one reconciler, and calls it until a signal says to stop."""

    def __init__(self, config: Reloader, build: Callable[[Reloader, Waker], Reconciler], address: str) -> None:
        self._config = config
        self._waker = Waker()
        self._signals = Signals(self._waker)
        self._watch = FolderWatch(self._on_file_change)
        self._notes, self._warnings = ChangeLog(log, logging.INFO), ChangeLog(log)
        self._result = STARTING
        self._reconciler = build(config, self._waker)
        self._heartbeat = time.monotonic()
        if address:
            from deviceplugin.daemon.probes import serve_http  # slow to import, and often not needed

            serve_http(address, self._reconciler.metrics(), lambda: self._heartbeat, lambda: self._result.not_ready)
        finish_start()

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

    def _follow_folders(self) -> None:
        self._watch.follow([*self._reconciler.watched_folders(), *self._config.folders()])

    def _on_file_change(self) -> None:
        self._reconciler.on_file_change()
        self._waker.wake()

    def _reconcile(self) -> Result:
        self._heartbeat = time.monotonic()
        self._reload_if_due()
        self._result = result = self._reconciler.reconcile()
        self._notes.log(result.notes)
        self._warnings.log(result.warnings)
        return result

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
                return
        self._waker.wait(0)  # the reconcile that follows answers the events so far


def _differ(before: Settings, after: Settings) -> bool:
    """Ignores the file's path, because a node's label can choose another file that has the same values."""
    return replace(after, config_file=before.config_file) != before
