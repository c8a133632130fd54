"""Loading, starting and querying NVML. Its handles and exceptions do not leave this package.

NVML has four traits that shape this module.

- Any call can hang, and none can be cancelled. So every call runs on a worker thread (`deadline.py`), and each GPU is
  probed on its own, so that one that hangs costs only itself (`polling.py`).
- It finds GPUs only when it starts. So it is restarted when the kernel driver has gained a GPU.
- A shutdown invalidates every handle. So a *session* lasts from a start to the next shutdown, a handle is used only in
  the session that gave it, and `close` waits for the queries of other threads. A query for figures
  (`start_aside`) is not waited out: it is stopped after its current call into the library.
- The library cannot be unloaded. So when the driver is replaced, `DriverReplacedError` has the process re-exec.

A *reading* is one `read` of all GPUs, and a *probe* is the part of it that queries one GPU. One thread at a time calls
`read` and `close`. Any thread may query a GPU that a reading has listed.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import DriverReplacedError
from deviceplugin.gpu import pci, queries
from deviceplugin.gpu.deadline import Call, Deadlines, is_abandoned, note_progress
from deviceplugin.gpu.errors import START_FAILURES, NvmlError, translating
from deviceplugin.gpu.events import EventListener
from deviceplugin.gpu.polling import Poller
from deviceplugin.host.files import identity
from deviceplugin.host.library import NVML_LIBRARY, InterceptedLibrary, find_library
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.view import HostView
from deviceplugin.model.health import GpuEvent
from deviceplugin.model.inventory import TEGRA, Gpu, GpuProcess, Links

if TYPE_CHECKING:
    from deviceplugin.gpu.attributes import AttributeReader

log = logging.getLogger(__name__)

T = TypeVar("T")
Loader = Callable[[str], Any]
Processes = tuple[GpuProcess, ...]

_INIT_SECONDS = 60  # without persistence mode, the first call wakes every GPU
_CALL_SECONDS = 5
_PROCESS_LIST_SECONDS = 12  # of silence; a move needs a fresh list, so it has to outwait a slow driver
_TURN_SECONDS = 0.1  # then the next GPU is asked too, so that hung GPUs share one deadline
_ASIDE_SECONDS = _CALL_SECONDS  # for which a shutdown waits for one call into the library that reads a figure
_CLOSED = "NVML is closed while a GPU is reset, is repartitioned or changes its driver"
_DISPLAY_GPUS = ("DGX Display", "NVIDIA DGX Display")


class Reading(Struct, frozen=True):
    """What one `Nvml.read` found."""

    gpus: tuple[Gpu, ...]
    unreadable: dict[str, NvmlError]  # by index
    driver_version: str | None
    cuda_version: str | None
    links: Links = ()


class _Probe(Struct, frozen=True):
    """The result for one GPU. That of a slow GPU can be from an earlier view of the files, or an earlier session."""

    gpu: Gpu
    handle: Any
    view: HostView
    session: int


class Nvml:
    """The process's one connection to NVML, which `read` opens when it is needed."""

    def __init__(self, loader: Loader) -> None:
        self.with_attributes = False
        self._attribute_reader: AttributeReader | None = None
        self._loader = loader
        self._deadlines = Deadlines()
        self._poller = Poller()
        self._probed: list[tuple[int, int]] = []  # the poller's keys: a GPU's index, and the count of GPUs
        self._loaded: object = None  # the path and identity of the library
        self._module: str | None = None  # the kernel module's version
        self._open = False
        self._attached: set[str] = set()  # what the kernel driver had when NVML started
        self._handles: dict[str, Any] = {}
        self._links: tuple[object, Links] = None, ()
        self._handles_lock = threading.Lock()  # held while a handle is in use, which a shutdown would break
        self._aside: dict[str, Call[Any]] = {}  # by GPU, the last call of `start_aside` that ran
        self._aside_lock = threading.Lock()  # never held while anything is waited for
        self._paused = False  # between `close` and the end of the next `read`
        self._last_probed: tuple[HostView | None, dict[str, Gpu]] = None, {}
        self._new_listener: Callable[[], EventListener] | None = None
        self._listener: EventListener | None = None
        self._event_problems = ChangeLog(log)

    def read(self, view: HostView, *, wait_for_slow: bool = False) -> Reading:
        """Reads all GPUs. A slow GPU is given as it last answered, unless `wait_for_slow`."""
        if wait_for_slow:
            self._poller.forget(*self._probed)
        try:
            return self._read(view)
        finally:
            self._paused = False

    def _read(self, view: HostView) -> Reading:
        self._poller.begin_reading()
        attached = set(pci.names_in(view, f"{pci.DRIVERS}/{pci.NVIDIA}"))
        if self._open and not attached <= self._attached:  # NVML looks for GPUs only when it starts
            self.close()
        if not self._open:
            self._attached = attached
        self._ensure_open(view)
        try:
            self._poller.ask("system", queries.system)
            with translating():
                count, driver, cuda = self._poller.answer("system")
        except NvmlError as error:
            if not error.hung:
                self.close()
            raise NvmlError(f"NVML cannot count the GPUs: {error}", code=error.code) from error
        self._ensure_listener()
        probes, unreadable = self._probe_all(view, count)
        current = [probe for probe in probes if probe.session == self._poller.session]
        handles = {probe.gpu.id: probe.handle for probe in current}
        gpus = [probe.gpu for probe in probes if probe.gpu.name not in _DISPLAY_GPUS]
        self._handles |= handles
        self._last_probed = view, {probe.gpu.id: probe.gpu for probe in current if probe.view is view}
        if self._listener:
            self._listener.follow(handles)
        return Reading(tuple(gpus), unreadable, driver, cuda, self._topology(gpus))

    def _probe_all(self, view: HostView, count: int) -> tuple[list[_Probe], dict[str, NvmlError]]:
        known = self._last_probed[1] if self._last_probed[0] is view else {}
        if self.with_attributes and self._attribute_reader is None:
            from deviceplugin.gpu.attributes import AttributeReader  # only DRA and MIG layouts need it

            self._attribute_reader = AttributeReader()
        # A probe can outlast this reading, so it keeps the session, the listener and the reader that it began with.
        session, listener, reader = self._poller.session, self._listener, self._attribute_reader

        def probe(index: int) -> _Probe:
            handle, uuid = queries.identify(index)
            if listener:
                listener.register(uuid, handle)
            gpu = queries.gpu(handle, uuid, index, view, known.get(uuid))
            if reader:
                gpu = replace(gpu, attributes=reader.read(handle, gpu, view))
            return _Probe(gpu, handle, view, session)

        # With another count, an index may belong to another GPU.
        keys = [(index, count) for index in range(count)]
        if keys != self._probed:
            self._poller.forget(*self._probed)
            self._probed = keys
        for key in keys:
            self._poller.ask(key, partial(probe, key[0])).wait(_TURN_SECONDS)
        probes, unreadable = [], {}
        for key in keys:
            try:
                with translating():
                    probes.append(self._poller.answer(key))
            except NvmlError as error:
                unreadable[str(key[0])] = error
        return probes, unreadable

    @property
    def readings(self) -> int:
        """How many readings have begun."""
        return self._poller.readings

    def is_newer_than(self, readings: int) -> bool:
        """Whether all of the last reading was asked for after that many had begun."""
        return self._poller.oldest_reading > readings

    def seconds_until_hung(self) -> float | None:
        """None unless the driver is still busy with a query of the last reading."""
        return self._poller.seconds_until_hung()

    def _ensure_listener(self) -> None:
        if self._new_listener and self._listener is None:
            try:
                self._listener = self._call("events", self._new_listener)
            except NvmlError as error:
                self._event_problems.log([f"NVML sends no events ({error}), so only probes find faults"])

    def _topology(self, gpus: list[Gpu]) -> Links:
        """The links between GPUs. They are read again only when GPUs come or go, or join their NVLink fabric."""
        state = [(gpu.id, gpu.health.fabric_problem) for gpu in gpus]
        if state != self._links[0] and all(gpu.id in self._handles for gpu in gpus):
            with contextlib.suppress(NvmlError):
                found = [(self._handles[gpu.id], gpu) for gpu in gpus]
                self._links = state, self._call("links", partial(queries.links, found))
        return self._links[1]

    def listen(self, on_event: Callable[[GpuEvent | None], None], *, at_once: bool = True) -> None:
        """Unless `at_once`, an event is reported only after the next reading."""
        self._new_listener = partial(EventListener, on_event, at_once=at_once)

    def processes(self, gpu_id: str) -> Processes:
        return self.ask(gpu_id, queries.processes)

    def processes_of_each(
        self, gpu_ids: Iterable[str], ask: Callable[[Any], Processes] = queries.processes
    ) -> dict[str, Processes | NvmlError]:
        """Queries the GPUs side by side, so that a driver that hangs costs one deadline, not one for each GPU."""
        found: dict[str, Processes | NvmlError] = {}
        calls = {}
        with self._handles_lock:
            for gpu_id in gpu_ids:
                try:
                    query = partial(ask, self._handle(gpu_id))
                except NvmlError as error:
                    found[gpu_id] = error
                    continue
                calls[gpu_id] = self._deadlines.start(gpu_id, _PROCESS_LIST_SECONDS, query)
                calls[gpu_id].wait(_TURN_SECONDS)
            for gpu_id, call in calls.items():
                call.wait_while_progressing(_PROCESS_LIST_SECONDS)
                try:
                    found[gpu_id] = _result(call)
                except NvmlError as error:
                    found[gpu_id] = error
        return found

    def compute_mode(self, gpu_id: str) -> int | None:
        """None where the GPU has no modes."""
        if gpu_id == TEGRA:
            return None
        mode: int | None = self.ask(gpu_id, partial(queries.optional, pynvml.nvmlDeviceGetComputeMode))
        return mode

    def set_compute_mode(self, gpu_id: str, mode: int) -> None:
        self.ask(gpu_id, lambda handle: pynvml.nvmlDeviceSetComputeMode(handle, mode))

    def ask(self, gpu_id: str, query: Callable[[Any], T], seconds: float | None = None) -> T:
        """For this package only: `query` gets the GPU's handle."""
        with self._handles_lock:
            return self._call(gpu_id, partial(query, self._handle(gpu_id)), seconds)

    def start_aside(self, gpu_id: str, seconds: float, query: Callable[[Any, int], T]) -> Call[T]:
        """For this package only: starts a query that neither waits for other queries nor makes them wait.

        `query` gets the GPU's handle and the session's number. After a `close`, its next call into NVML fails.
        """
        with self._aside_lock:
            function = partial(query, self._handle(gpu_id), self._poller.session)
            call = self._deadlines.start((gpu_id, "aside"), seconds, function)
            if not call.expired:
                self._aside[gpu_id] = call
        return call

    def _stop_aside(self) -> Iterable[Call[Any]]:
        with self._aside_lock:
            calls, self._aside = self._aside.values(), {}
        for call in calls:
            call.abandoned = True
        return calls

    def _handle(self, gpu_id: str) -> Any:
        if self._paused:  # this must not pass for a lost GPU, which may be hard at work
            raise NvmlError(_CLOSED, code=pynvml.NVML_ERROR_UNINITIALIZED)
        if (handle := self._handles.get(gpu_id)) is None:
            raise NvmlError(f"NVML does not list {gpu_id}", code=pynvml.NVML_ERROR_GPU_IS_LOST)
        return handle

    def close(self) -> None:
        """Shuts NVML down until the next `read`."""
        with self._handles_lock:
            was_open, self._open = self._open, False
            self._handles = {}
            self._paused = True
        stopped = self._stop_aside()
        listener, self._listener = self._listener, None
        self._last_probed = None, {}
        if listener:
            listener.stop()
        if was_open:
            self._poller.end_session(_CALL_SECONDS)
            for call in stopped:  # Their time has run during the waits above, so a reset is not kept waiting twice.
                call.wait_while_progressing(_ASIDE_SECONDS)
            self._poller.forget("system")  # the count may change
            with contextlib.suppress(NvmlError):  # the driver may be gone already
                self._call("shutdown", pynvml.nvmlShutdown)

    def _call(self, key: object, function: Callable[[], T], seconds: float | None = None) -> T:
        return _result(self._deadlines.start(key, seconds or _CALL_SECONDS, function))

    def _ensure_open(self, view: HostView) -> None:
        real = find_library(view.driver, NVML_LIBRARY)
        path = view.driver.local(real) if real else NVML_LIBRARY
        module = view.module_version()
        if self._loaded is None:
            pynvml.nvmlLib = InterceptedLibrary(self._load(path, view), _noting_progress)
            self._loaded = path, identity(path)
        elif self._loaded != (path, identity(path)):
            raise DriverReplacedError("the driver's library changed")
        elif module and self._module not in (None, module):
            raise DriverReplacedError(f"the kernel module changed from {self._module} to {module}")
        self._module = module or self._module
        if self._open:
            return
        try:
            self._call("init", self._init, _INIT_SECONDS)
        except NvmlError as error:
            reason, remedy = START_FAILURES.get(error.code, ("", "check `nvidia-smi` on the host"))
            reason = reason.format(library=path.rpartition(".so.")[2], module=module or "another version")
            problem = f"NVML ({path}) does not start: {error}"
            raise NvmlError(f"{problem}; {reason}" if reason else problem, remedy, code=error.code) from error

    def _init(self) -> None:
        pynvml.nvmlInit()
        self._open = True  # even after the deadline: NVML counts inits, and one shutdown has to close it

    def _load(self, path: str, view: HostView) -> Any:
        failures = []
        for candidate in dict.fromkeys((path, NVML_LIBRARY)):
            try:
                return self._loader(candidate)
            except OSError as error:
                failures.append(str(error))
        raise NvmlError(
            f"no usable {NVML_LIBRARY} under {view.driver.folder} (in the usual library folders and "
            f"ld.so.cache) or by its plain name: {'; '.join(failures)}",
            code=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
        )


def _noting_progress(_symbol: str, function: Callable[..., int], *arguments: Any) -> int:
    """Notes each return from the library, which distinguishes a slow probe from a hung one."""
    if is_abandoned():  # Its handles may be of a session that has ended.
        raise NvmlError(_CLOSED, code=pynvml.NVML_ERROR_UNINITIALIZED)
    status = function(*arguments)
    note_progress()
    return status


def _result(call: Call[T]) -> T:
    with translating():
        return call.result()
