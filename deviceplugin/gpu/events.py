"""Listening for Xid and ECC events, on a thread of its own."""

import contextlib
import ctypes
import logging
import threading
from collections.abc import Callable, Collection
from typing import Any

import pynvml

from deviceplugin.gpu.errors import ABSENT
from deviceplugin.gpu.queries import instance_number
from deviceplugin.model.atoms import Atom
from deviceplugin.model.health import GpuEvent

log = logging.getLogger(__name__)

_XID, _DOUBLE_BIT_ECC, _UNAVAILABLE, _RECOVERY_ACTION = 0x8, 0x2, 0x4000, 0x8000
_WAIT_MILLISECONDS = 500  # closing NVML, or the first event of a GPU that has just returned, can take this long
_STOP_SECONDS = 4
_RETRY_SECONDS = 0.25


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class EventListener:
    """Keeps one NVML event set for as long as NVML is open, because events before a registration are lost.

    `on_event` gets None for anything that only a new probe can explain. Unless `at_once`, the events stay in the
    driver's queue until the next `follow`, which spares an idle process two wake-ups a second.
    """

    def __init__(self, on_event: Callable[[GpuEvent | None], None], *, at_once: bool = True) -> None:
        self._on_event, self._at_once = on_event, at_once
        self._followed = threading.Event()
        self._set = pynvml.nvmlEventSetCreate()
        self._sources: dict[int | None, str] = {}  # by handle; a lost GPU stays, as its last event says why
        self._registered: set[str] = set()
        self._warned: set[str] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="events", daemon=True)

    def register(self, gpu_id: str, handle: Any) -> None:
        """May hang with its GPU. Call before reading the GPU's counters, so that no fault falls between the two."""
        # An Orin's UUID is no valid ID, so its events could not be attributed.
        if gpu_id in self._registered or self._stopped.is_set() or Atom.parse(gpu_id) is None:
            return
        self._sources[_address(handle)] = gpu_id
        try:
            wanted = _XID | _DOUBLE_BIT_ECC | _UNAVAILABLE | _RECOVERY_ACTION
            pynvml.nvmlDeviceRegisterEvents(handle, wanted & pynvml.nvmlDeviceGetSupportedEventTypes(handle), self._set)
        except pynvml.NVMLError as error:
            if gpu_id not in self._warned:
                self._warned.add(gpu_id)
                log.warning("%s sends no events (%s), so only probes find its faults", gpu_id, error)
            if error.value not in ABSENT:
                return  # the next probe tries again
        self._registered.add(gpu_id)

    def follow(self, answering: Collection[str]) -> None:
        """Starts listening. A GPU that is not among `answering` is registered again when it returns."""
        self._registered.intersection_update(answering)
        self._followed.set()
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        """Waits until NVML is no longer in use here."""
        self._stopped.set()
        self.follow(())
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        failing, milliseconds = False, _WAIT_MILLISECONDS if self._at_once else 0
        while not self._stopped.is_set():
            try:
                self._on_event(self._event(pynvml.nvmlEventSetWait(self._set, milliseconds)))
                failing = False
            except pynvml.NVMLError_Timeout:
                failing = False
                self._rest(0)
            except pynvml.NVMLError:  # any lost GPU fails the wait at once, for as long as it is lost
                if not failing:
                    self._on_event(None)
                self._rest(_RETRY_SECONDS)
                failing = True
        with contextlib.suppress(pynvml.NVMLError):  # The loop ends when the empty queue times out.
            while not self._at_once:  # The Xid that has led to a reset may still be waiting.
                self._on_event(self._event(pynvml.nvmlEventSetWait(self._set, 0)))
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlEventSetFree(self._set)

    def _rest(self, seconds: float) -> None:
        if self._at_once:
            self._stopped.wait(seconds)
        else:
            self._followed.wait()
            self._followed.clear()

    def _event(self, data: Any) -> GpuEvent | None:
        source = self._sources.get(_address(data.device))
        if source is None or data.eventType not in (_XID, _DOUBLE_BIT_ECC):
            return None
        gi = instance_number(data.gpuInstanceId)
        where = Atom(source, gi, None if gi is None else instance_number(data.computeInstanceId))
        return GpuEvent(str(where), data.eventData if data.eventType == _XID else None)
