"""Scanning the GPUs on a thread of its own, so that no reconcile ever waits for NVML.

The thread publishes each result as a frozen `Scan` in `Scanner.latest`, and calls `on_change` if it differs from the
last. Readers take no lock. The thread also closes NVML when the gate (`gate.py`) asks for that, and the last scan
stays in force meanwhile.

A scan runs at each interval, and sooner on request. It reuses the `HostView` unless a file has changed, which keeps an
idle scan cheap and lets readers cache by the view's identity.

No failure may leave an old inventory in force for ever, so failures are published as a `Scan` with a `problem`. The
exception is a host whose files cannot be examined, as when descriptors run out. That usually ends soon and says
nothing about the GPUs, so the last scan is kept for `_KEEP_SCAN_SECONDS`.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from csvdiscovery import CannotLookError
from deviceplugin.errors import DriverReplacedError, GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.known import KnownFile, known_file
from deviceplugin.gpu.nodes import NodeMaker, copy_into_container
from deviceplugin.host.backoff import Backoff
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 120  # a new view catches what changes no folder, such as a device node's group
_RETRY_SECONDS = 1
_KEEP_SCAN_SECONDS = 60
_MIN_INTERVAL_SECONDS = 0.2


class Scan(Struct, frozen=True, kw_only=True, cache_hash=True):
    """The GPUs that one scan found, or why it found none, with the settings and the files that it used."""

    settings: Settings
    view: HostView  # the same object for as long as the files are the same
    inventory: Inventory | None
    problem: str | None = None  # with an inventory: the driver has not started, so every GPU is a remembered one
    driver_replaced: bool = False
    no_driver: bool = False  # an ordinary node without GPUs
    excluded_as: tuple[tuple[str, str], ...] = ()  # each GPU ID in `settings` that was written as an index, with it

    @property
    def indexes(self) -> dict[str, str]:
        return {gpu.id: gpu.index for gpu in (self.inventory.gpus if self.inventory else ())}

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(gpu.id for gpu in (self.inventory.gpus if self.inventory else ()) if gpu.missing)

    def without(self, gpu_ids: Collection[str]) -> "Scan":
        if self.inventory is None or not gpu_ids:
            return self
        gpus = tuple(gpu for gpu in self.inventory.gpus if gpu.id not in gpu_ids)
        links = tuple(link for link in self.inventory.links if link[0] not in gpu_ids and link[1] not in gpu_ids)
        if gpus:
            return replace(self, inventory=replace(self.inventory, gpus=gpus, links=links))
        return replace(self, inventory=None, problem="no GPU found, other than the fabric's", no_driver=True)


class Scanner:
    """Keeps `latest` up to date, from its construction until `stop`."""

    def __init__(
        self,
        discovery: Discovery,
        settings: Settings,
        on_change: Callable[[], None],
        pin: Callable[[Inventory, Settings], Settings] | None = None,
    ) -> None:
        """`pin` resolves excluded indexes to GPUs. Each scan carries the result, so that all readers agree."""
        discovery.remember_in(KnownFile(known_file(settings)))
        self._pin = pin
        self.latest: Scan | None = None
        self._discovery = discovery
        self._settings = settings
        self._on_change = on_change
        self._nodes = NodeMaker()
        self._stale = False
        self._scanned_at = 0.0
        self._problems = ChangeLog(log)
        self._expected: frozenset[str] = frozenset()
        self._reopen_backoff = Backoff(_RETRY_SECONDS, math.inf)
        self._reopen_at = 0.0  # when NVML is restarted, if an expected GPU has not shown by then
        self._stopped = False
        self._wake = threading.Event()
        self._waiting: deque[threading.Event] = deque()
        self._gate = NvmlGate(settings.run_dir)
        self._reopened: threading.Event | None = None  # is set by the first scan after the gate was last shut
        self._thread = threading.Thread(target=self._run, name="scanner", daemon=True)
        self._thread.start()

    def stop(self, seconds: float) -> bool:
        """Ends the scanning, and returns whether the thread has ended in time. NVML stays as it is, open or closed."""
        self._stopped = True
        self._wake.set()
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def current(self) -> Scan | None:
        """The latest scan, or None before the first. Raises DriverReplacedError if the process has to re-exec."""
        if (scan := self.latest) and scan.driver_replaced:
            raise DriverReplacedError(str(scan.problem))
        if self._gate.is_asked():  # Whoever asks need not wait for the next interval then.
            self._wake.set()
        return scan

    @property
    def is_outdated(self) -> bool:
        """Whether the gate has been shut since the latest scan, which is when hardware is changed."""
        return self._reopened is not None and not self._reopened.is_set()

    def rescan(self, settings: Settings) -> None:
        """Scans now, with these settings and a new view of the files."""
        self._settings, self._stale = settings, True
        self._wake.set()

    def probe(self) -> None:
        """Asks the driver now, not at the next interval."""
        self._wake.set()

    def expect(self, gpu_ids: Collection[str]) -> None:
        """Names the GPUs that have been plugged in. Until they show, the driver is asked often."""
        before, self._expected = self._expected, frozenset(gpu_ids)
        if not self._expected <= before:
            self._reopen_backoff.reset()
            self._reopen_at = time.monotonic() + self._reopen_backoff.next_delay()
            self._wake.set()

    def expect_removal(self, gpu_ids: Collection[str]) -> None:
        self._discovery.expect_removal(gpu_ids)

    def fresh(self, seconds: float) -> Scan:
        """A scan that began after this call, for whoever has just changed the hardware."""
        done = threading.Event()
        self._waiting.append(done)
        self.rescan(self._settings)
        if not done.wait(seconds) or self.latest is None:
            raise GpuplugError(f"the driver has not answered after {seconds:g} s")
        return self.latest

    def _run(self) -> None:
        gate, nvml = self._gate, self._discovery.nvml
        view, viewed_at = None, 0.0
        waiting: dict[threading.Event, int] = {}  # callers of `fresh`, each with the readings begun before it
        while True:
            self._wake.clear()
            if not gate.enter():  # the last scan stays in force meanwhile
                self._wait_for_gate(gate)
            if self._stopped:
                return
            new_waiters = [self._waiting.popleft() for _ in range(len(self._waiting))]
            waiting |= dict.fromkeys(new_waiters, nvml.readings)
            stale, self._stale = self._stale or bool(new_waiters), False
            settings = self._settings
            try:
                if view is None or stale or time.monotonic() - viewed_at > _RESYNC_SECONDS or view.changed():
                    view, viewed_at = _new_view(settings), time.monotonic()
                scan = self._scan_with_nodes(view, settings)
            except CannotLookError as error:
                self._stale |= stale
                self._waiting.extend(waiting)
                waiting.clear()
                self._on_unreadable_host(error, settings)
                time.sleep(_RETRY_SECONDS)
                continue
            view, self._scanned_at = scan.view, time.monotonic()
            self._problems.log([])
            if scan != self.latest:
                self.latest = scan
                self._on_change()
            interval = min(settings.scan_interval, _RETRY_SECONDS) if scan.problem else settings.scan_interval
            for done, readings in list(waiting.items()):
                if nvml.readings == readings or nvml.is_newer_than(readings):  # some platforms do not read NVML
                    del waiting[done]
                    done.set()
                    if done is self._reopened:
                        self._on_change()
            if (until_hung := nvml.seconds_until_hung()) is not None:
                interval = min(interval, until_hung)
            if self._wake.wait(_MIN_INTERVAL_SECONDS if self._expected or waiting else interval) and not self._stale:
                time.sleep(_MIN_INTERVAL_SECONDS)  # so that a storm of events causes one scan

    def _scan_with_nodes(self, view: HostView, settings: Settings) -> Scan:
        self._reopen_if_due()
        scan = self._scan(view, settings)
        if scan.inventory and settings.create_device_nodes and self._nodes.make_missing(view, scan.inventory):
            return self._scan(_new_view(settings), settings)
        return scan

    def _on_unreadable_host(self, error: CannotLookError, settings: Settings) -> None:
        """A brief failure changes nothing. If it lasts, the last inventory is too old to keep."""
        if self.latest is None:
            raise error
        problem = f"cannot look for GPUs: {describe(error)}"
        self._problems.log([problem])
        if time.monotonic() - self._scanned_at > _KEEP_SCAN_SECONDS and self.latest.problem != problem:
            self.latest = Scan(settings=settings, view=self.latest.view, inventory=None, problem=problem)
            self._on_change()

    def _wait_for_gate(self, gate: NvmlGate) -> None:
        """Closes NVML only once, since whoever shut the gate may open it for a step of their own."""
        if self.latest:  # else it was never open
            self._reopened = threading.Event()
            self._waiting.append(self._reopened)
            self._discovery.nvml.close()
        gate.leave()
        while not (self._stopped or gate.enter()):
            time.sleep(_MIN_INTERVAL_SECONDS)

    def _reopen_if_due(self) -> None:
        """NVML finds GPUs only when it starts, and sysfs does not reveal one that has taken another's address."""
        if self._expected and time.monotonic() > self._reopen_at:
            self._reopen_at = time.monotonic() + self._reopen_backoff.next_delay()
            self._discovery.nvml.close()

    def _scan(self, view: HostView, settings: Settings) -> Scan:
        empty = Scan(settings=settings, view=view, inventory=None)
        try:
            inventory = self._discovery.scan(view, settings)
            pinned = self._pin(inventory, settings) if self._pin else settings
            names = zip(pinned.exclude_devices, settings.exclude_devices, strict=True)
            excluded_as = tuple((gpu_id, given) for gpu_id, given in names if gpu_id != given)
            scan = Scan(settings=pinned, view=view, inventory=inventory, excluded_as=excluded_as)
            if failure := self._discovery.start_failure:
                return replace(scan, problem=str(failure), no_driver=_is_ordinary(failure, settings))
            return scan
        except NoGpuError as error:
            return replace(empty, problem=str(error), no_driver=_is_ordinary(error, settings))
        except CannotLookError:
            raise
        except DriverReplacedError as error:
            return replace(empty, problem=str(error), driver_replaced=True)
        except Exception as error:  # a dead thread would leave the last inventory in force for ever
            log.debug("discovery failed", exc_info=True)
            return replace(empty, problem=f"discovery failed: {error!r}")


def _is_ordinary(error: NoGpuError, settings: Settings) -> bool:
    """Whether having no GPU is normal here: the node has none, or a fabric has attached none."""
    return (error.cause == "absent" and not error.on_bus) or (settings.fabric and error.cause == "broken")


def _new_view(settings: Settings) -> HostView:
    view = HostView(settings)
    copy_into_container(view)
    return view
