"""The only door to NVML. Its exceptions and handles stay behind it."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import pci, queries
from deviceplugin.gpu.deadline import Call, Deadlines, note_progress
from deviceplugin.gpu.errors import MISMATCH, START_ADVICE, NvmlError, translating
from deviceplugin.gpu.events import EventListener
from deviceplugin.gpu.polling import Poller
from deviceplugin.host.files import identity
from deviceplugin.host.library import NVML_LIBRARY, InterceptedLibrary, find_library
from deviceplugin.host.view import HostView
from deviceplugin.model.health import GpuEvent
from deviceplugin.model.inventory import TEGRA, Gpu, GpuProcess

if TYPE_CHECKING:
    from deviceplugin.gpu.attributes import AttributeReader

log = logging.getLogger(__name__)

T = TypeVar("T")
Loader = Callable[[str], Any]

_INIT_SECONDS = 60  # without persistence mode, the first call wakes every GPU
_CALL_SECONDS = 5
_PROCESS_LIST_SECONDS = 12  # of silence; a hand-over needs a fresh list, so it has to outwait a slow driver
_TURN_SECONDS = 0.1  # then the next GPU is asked too, so that hung GPUs share one deadline
_DISPLAY_GPUS = ("DGX Display", "NVIDIA DGX Display")


class DriverReplacedError(GpuplugError):
    """NVML cannot be unloaded, so only a new process can use the new driver."""


class Reading(Struct, frozen=True):
    gpus: tuple[Gpu, ...]
    unreadable: dict[str, NvmlError]  # by index
    driver_version: str | None
    cuda_version: str | None
    links: tuple[tuple[str, str, int], ...] = ()


class _Probe(Struct, frozen=True):
    """A slow GPU's last probe can be from an earlier view of the files, or an earlier session of NVML."""

    gpu: Gpu
    handle: Any
    view: HostView
    session: int


class Nvml:
    def __init__(self, loader: Loader) -> None:
        self.with_attributes = False
        self._facts: AttributeReader | None = None
        self._loader = loader
        self._deadlines = Deadlines()
        self._poller = Poller()
        self._probed: list[tuple[int, int]] = []
        self._loaded: object = None
        self._module: str | None = None
        self._open = False
        self._attached: set[str] = set()  # what the kernel driver had when NVML started
        self._handles: dict[str, Any] = {}
        self._links: tuple[object, tuple[tuple[str, str, int], ...]] = None, ()
        self._in_use = threading.Lock()  # other threads' handles die with the shutdown
        self._paused = False
        self._known: tuple[HostView | None, dict[str, Gpu]] = None, {}
        self._on_event: Callable[[GpuEvent | None], None] | None = None
        self._listener: EventListener | None = None
        self._warned_of_events = False

    def read(self, view: HostView, *, wait_for_slow: bool = False) -> Reading:
        """A slow GPU is given as it last answered, unless `wait_for_slow`."""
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
        self._known = view, {probe.gpu.id: probe.gpu for probe in current if probe.view is view}
        if self._listener:
            self._listener.follow(handles)
        return Reading(tuple(gpus), unreadable, driver, cuda, self._topology(gpus))

    def _probe_all(self, view: HostView, count: int) -> tuple[list[_Probe], dict[str, NvmlError]]:
        known = self._known[1] if self._known[0] is view else {}
        facts = self._fact_reader()
        # With another count, an index may belong to another GPU.
        keys = [(index, count) for index in range(count)]
        if keys != self._probed:
            self._poller.forget(*self._probed)
            self._probed = keys
        for key in keys:
            probe = partial(_probe, key[0], view, self._poller.session, known, self._listener, facts)
            self._poller.ask(key, probe).wait(_TURN_SECONDS)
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
        """How many have begun."""
        return self._poller.readings

    def is_newer_than(self, readings: int) -> bool:
        """Whether all of the last reading was asked for after that many had begun."""
        return self._poller.oldest_reading > readings

    def seconds_until_hung(self) -> float | None:
        """None unless the driver is still busy with a question of the last reading."""
        return self._poller.seconds_until_hung()

    def _fact_reader(self) -> "AttributeReader | None":
        if self.with_attributes and self._facts is None:
            from deviceplugin.gpu.attributes import AttributeReader

            self._facts = AttributeReader()
        return self._facts

    def _ensure_listener(self) -> None:
        if self._on_event and self._listener is None:
            try:
                self._listener = self._call("events", partial(EventListener, self._on_event))
            except NvmlError as error:
                if not self._warned_of_events:
                    log.warning("NVML sends no events (%s), so only probes find faults", error)
                self._warned_of_events = True

    def _topology(self, gpus: list[Gpu]) -> tuple[tuple[str, str, int], ...]:
        """Read again only when GPUs come or go, or join their fabric."""
        state = [(gpu.id, gpu.health.fabric_problem) for gpu in gpus]
        if state != self._links[0] and all(gpu.id in self._handles for gpu in gpus):
            with contextlib.suppress(NvmlError):
                found = [(self._handles[gpu.id], gpu) for gpu in gpus]
                self._links = state, self._call("links", partial(queries.links, found))
        return self._links[1]

    def listen(self, on_event: Callable[[GpuEvent | None], None]) -> None:
        self._on_event = on_event

    def processes(self, gpu_id: str) -> tuple[GpuProcess, ...]:
        return self.ask(gpu_id, queries.contexts)

    def processes_of_each(
        self, gpu_ids: Iterable[str], ask: Callable[[Any], tuple[GpuProcess, ...]] = queries.contexts
    ) -> dict[str, tuple[GpuProcess, ...] | NvmlError]:
        """A driver that hangs costs one deadline, not one for each GPU."""
        found: dict[str, tuple[GpuProcess, ...] | NvmlError] = {}
        calls = {}
        with self._in_use:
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
        with self._in_use:
            return self._call(gpu_id, partial(query, self._handle(gpu_id)), seconds)

    def _handle(self, gpu_id: str) -> Any:
        if self._paused:  # which says nothing about the GPU: it may be hard at work
            raise NvmlError(
                "NVML is closed while a GPU is reset or changes its driver", code=pynvml.NVML_ERROR_UNINITIALIZED
            )
        if (handle := self._handles.get(gpu_id)) is None:
            raise NvmlError(f"NVML does not list {gpu_id}", code=pynvml.NVML_ERROR_GPU_IS_LOST)
        return handle

    def close(self) -> None:
        """Until the next `read`."""
        with self._in_use:
            was_open, self._open, self._handles, self._paused = self._open, False, {}, True
        listener, self._listener, self._known = self._listener, None, (None, {})
        if listener:
            listener.stop()
        if was_open:
            self._poller.end_session(_CALL_SECONDS)
            self._poller.forget("system")  # the count may change
            try:
                self._call("shutdown", pynvml.nvmlShutdown)
            except NvmlError:
                return  # a driver that is gone needs no goodbye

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
            advice = START_ADVICE.get(error.code or 0, "check `nvidia-smi` on the host")
            if error.code == MISMATCH:
                library = path.rpartition(".so.")[2]
                advice = f"the library is {library} and the kernel module {module or 'another version'}; "
                advice += "reload the module or reboot"
            raise NvmlError(f"NVML ({path}) does not start: {error}", advice, code=error.code) from error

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
    """Each return from the library tells a slow probe from a hung one."""
    status = function(*arguments)
    note_progress()
    return status


def _probe(
    index: int,
    view: HostView,
    session: int,
    known: dict[str, Gpu],
    listener: EventListener | None,
    facts: "AttributeReader | None",
) -> _Probe:
    handle, uuid = queries.identify(index)
    if listener:
        listener.register(uuid, handle)
    gpu = queries.gpu(handle, uuid, index, view, known.get(uuid))
    return _Probe(replace(gpu, attributes=facts.read(handle, gpu, view)) if facts else gpu, handle, view, session)


def _result(call: Call[T]) -> T:
    with translating():
        return call.result()
