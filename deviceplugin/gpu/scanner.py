"""Discovery on a thread of its own, so that nothing else ever waits for NVML."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from csvdiscovery import CannotLookError
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.known import KnownFile, known_file
from deviceplugin.gpu.nodes import NodeMaker, copy_into_container
from deviceplugin.gpu.nvml import DriverReplacedError
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_FULL_LOOK_SECONDS = 120  # catches what changes no folder, such as a node's group
_RETRY_SECONDS = 1
_KEEP_SCAN_SECONDS = 60
_BREATH_SECONDS = 0.2


class Scan(Struct, frozen=True, kw_only=True):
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
    def __init__(
        self,
        discovery: Discovery,
        settings: Settings,
        on_change: Callable[[], None],
        pin: Callable[[Inventory, Settings], Settings] | None = None,
    ) -> None:
        """`pin` says which GPUs the settings mean. Each scan carries its answer, so that all readers agree."""
        discovery.remember_in(KnownFile(known_file(settings)))
        self._pin = pin
        self.latest: Scan | None = None
        self._discovery = discovery
        self._settings = settings
        self._on_change = on_change
        self._nodes = NodeMaker()
        self._stale = False
        self._looked_at = 0.0
        self._problems = ChangeLog(log)
        self._expected: frozenset[str] = frozenset()
        self._reopening: tuple[float, float] = 0, 0  # since when NVML has not shown them, and for how long it may
        self._again = threading.Event()
        self._waiting: deque[threading.Event] = deque()
        threading.Thread(target=self._run, name="scanner", daemon=True).start()

    def current(self) -> Scan | None:
        """The latest scan, or None before the first. Raises DriverReplacedError if the process has to start again."""
        if (scan := self.latest) and scan.driver_replaced:
            raise DriverReplacedError(str(scan.problem))
        return scan

    def rescan(self, settings: Settings) -> None:
        """Looks at everything anew."""
        self._settings, self._stale = settings, True
        self._again.set()

    def probe(self) -> None:
        """Asks the driver now, not at the next interval."""
        self._again.set()

    def expect(self, gpu_ids: Collection[str]) -> None:
        """GPUs that have been plugged in: until they show, the driver is asked often."""
        before, self._expected = self._expected, frozenset(gpu_ids)
        if not self._expected <= before:
            self._reopening = time.monotonic(), _RETRY_SECONDS
            self._again.set()

    def expect_removal(self, gpu_ids: Collection[str]) -> None:
        self._discovery.expect_removal(gpu_ids)

    def fresh(self, seconds: float) -> Scan:
        """A scan that began after this call, for whoever has just changed the hardware."""
        self._waiting.append(done := threading.Event())
        self.rescan(self._settings)
        if not done.wait(seconds) or self.latest is None:
            raise GpuplugError(f"the driver has not answered after {seconds:g} s")
        return self.latest

    def _run(self) -> None:
        gate, nvml = NvmlGate(self._settings.run_dir), self._discovery.nvml
        view, viewed_at = None, 0.0
        waiting: dict[threading.Event, int] = {}  # each with the number of readings before it came
        while True:
            self._again.clear()
            if not gate.enter():  # the last scan stays in force meanwhile
                self._wait_for_gate(gate)
            asked = [self._waiting.popleft() for _ in range(len(self._waiting))]
            waiting |= dict.fromkeys(asked, nvml.readings)
            stale, self._stale = self._stale or bool(asked), False
            settings = self._settings
            try:
                if view is None or stale or time.monotonic() - viewed_at > _FULL_LOOK_SECONDS or view.changed():
                    view, viewed_at = _new_view(settings), time.monotonic()
                scan = self._scan_with_nodes(view, settings)
            except CannotLookError as error:
                self._stale |= stale
                self._waiting.extend(waiting)
                waiting.clear()
                self._cannot_look(error, settings)
                time.sleep(_RETRY_SECONDS)
                continue
            view, self._looked_at = scan.view, time.monotonic()
            self._problems.log([])
            if scan != self.latest:
                self.latest = scan
                self._on_change()
            interval = min(settings.scan_interval, _RETRY_SECONDS) if scan.problem else settings.scan_interval
            for done, readings in list(waiting.items()):
                if nvml.readings == readings or nvml.is_newer_than(readings):  # some platforms do not read NVML
                    del waiting[done]
                    done.set()
            if (until_hung := nvml.seconds_until_hung()) is not None:
                interval = min(interval, until_hung)
            if self._again.wait(_BREATH_SECONDS if self._expected or waiting else interval) and not self._stale:
                time.sleep(_BREATH_SECONDS)  # a storm of events is answered by one probe

    def _scan_with_nodes(self, view: HostView, settings: Settings) -> Scan:
        self._reopen_if_due()
        scan = self._scan(view, settings)
        if scan.inventory and settings.create_device_nodes and self._nodes.make_missing(view, scan.inventory):
            return self._scan(_new_view(settings), settings)
        return scan

    def _cannot_look(self, error: CannotLookError, settings: Settings) -> None:
        """A passing shortage changes nothing. If it lasts, what the last scan said of the GPUs is too old to keep."""
        if self.latest is None:
            raise error
        problem = f"cannot look for GPUs: {describe(error)}"
        self._problems.log([problem])
        if time.monotonic() - self._looked_at > _KEEP_SCAN_SECONDS and self.latest.problem != problem:
            self.latest = Scan(settings=settings, view=self.latest.view, inventory=None, problem=problem)
            self._on_change()

    def _wait_for_gate(self, gate: NvmlGate) -> None:
        """Closes NVML only once, since whoever shut the gate may open it for a step of their own."""
        if self.latest:  # else it was never open
            self._discovery.nvml.close()
        gate.leave()
        while not gate.enter():
            time.sleep(_BREATH_SECONDS)

    def _reopen_if_due(self) -> None:
        """NVML finds GPUs only when it starts, and sysfs does not tell of one that has taken another's address."""
        since, patience = self._reopening
        if self._expected and time.monotonic() - since > patience:
            self._reopening = time.monotonic(), patience * 2
            self._discovery.nvml.close()

    def _scan(self, view: HostView, settings: Settings) -> Scan:
        try:
            inventory = self._discovery.scan(view, settings)
            pinned = self._pin(inventory, settings) if self._pin else settings
            names = zip(pinned.exclude_devices, settings.exclude_devices, strict=True)
            scan = Scan(
                settings=pinned,
                view=view,
                inventory=inventory,
                excluded_as=tuple((now, given) for now, given in names if now != given),
            )
            if failure := self._discovery.start_failure:
                return replace(scan, problem=str(failure), no_driver=_is_ordinary(failure, settings))
            return scan
        except NoGpuError as error:
            return Scan(
                settings=settings,
                view=view,
                inventory=None,
                problem=str(error),
                no_driver=_is_ordinary(error, settings),
            )
        except CannotLookError:
            raise
        except DriverReplacedError as error:
            return Scan(settings=settings, view=view, inventory=None, problem=str(error), driver_replaced=True)
        except Exception as error:  # a dead thread would leave the last inventory in force for ever
            log.debug("discovery failed", exc_info=True)
            return Scan(settings=settings, view=view, inventory=None, problem=f"discovery failed: {error!r}")


def _is_ordinary(error: NoGpuError, settings: Settings) -> bool:
    return (error.cause == "absent" and not error.on_bus) or (settings.fabric and error.cause == "broken")


def _new_view(settings: Settings) -> HostView:
    view = HostView(settings)
    copy_into_container(view)
    return view
