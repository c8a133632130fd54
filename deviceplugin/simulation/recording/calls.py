"""Recording and replaying NVML at the level of C calls, so that a replay has none of our assumptions."""

import ctypes
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pynvml

from deviceplugin.host.library import InterceptedLibrary
from deviceplugin.simulation.recording.format import NvmlCall

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class _Questions(threading.local):
    """What tells a call from others of its function. That is its arguments, but for those that differ in each run."""

    sampled: tuple[str, ...] = ()  # the GPU or GPU instance of this thread's last GPM sample

    def of(self, symbol: str, arguments: tuple[Any, ...]) -> tuple[str, ...]:
        encoded = tuple(map(_encode, arguments))
        match symbol:
            case "nvmlDeviceGetProcessUtilization" | "nvmlGpmSampleFree":  # The last is a time, or an address.
                return encoded[:-1]
            case "nvmlGpmSampleGet" | "nvmlGpmMigSampleGet":
                self.sampled = encoded[:-1]
                return self.sampled
            case "nvmlGpmMetricsGet":  # It has only the addresses of two samples, of which one has just been taken.
                return self.sampled
        return encoded


class Recorder:
    """Notes each call to the real library and its results, with the GPUs' UUIDs replaced."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, tuple[str, ...]], NvmlCall] = {}
        self._replacements: dict[str, uuid.UUID] = {}
        self._questions = _Questions()

    @property
    def calls(self) -> tuple[NvmlCall, ...]:
        return tuple(self._calls.values())

    def watch(self, loader: Callable[[str], Any]) -> Callable[[str], Any]:
        return lambda path: InterceptedLibrary(loader(path), self._call)

    def _call(self, symbol: str, function: Callable[..., int], *arguments: Any) -> int:
        """Of equal calls, the first is kept. One that never returns stays in the recording as a time-out."""
        before, question = tuple(map(_encode, arguments)), self._questions.of(symbol, arguments)
        key, start = (symbol, question), time.monotonic()
        first = key not in self._calls
        if first:
            self._calls[key] = NvmlCall(symbol, question, pynvml.NVML_ERROR_TIMEOUT, 600_000)
        status = function(*arguments)
        if first:
            milliseconds = round((time.monotonic() - start) * 1000, 2)
            changed = (n for n, argument in enumerate(arguments) if _encode(argument) != before[n])
            written = {n: self._without_uuids(_memory(arguments[n])) for n in changed}
            self._calls[key] = NvmlCall(symbol, question, status, milliseconds, written)
        return status

    def _without_uuids(self, memory: Any) -> str:
        if any(cluster := bytes(getattr(memory, "clusterUuid", b""))):
            memory = type(memory).from_buffer_copy(memory)
            memory.clusterUuid[:] = self._replacement(cluster.hex()).bytes
        value = _encode(memory)
        return _UUID.sub(lambda match: str(self._replacement(match[0])), value) if value.startswith("text:") else value

    def _replacement(self, original: str) -> uuid.UUID:
        return self._replacements.setdefault(original, uuid.uuid4())


class ReplayedLibrary:
    """NVML from a recording. It has only the recorded functions; other arguments give NOT_SUPPORTED."""

    def __init__(self, calls: Iterable[NvmlCall]) -> None:
        self._calls = {(call.function, call.arguments): call for call in calls}
        self._questions = _Questions()

    def __getattr__(self, symbol: str) -> Callable[..., Any]:
        if symbol == "nvmlErrorString":
            return lambda _code: b"Recorded error"
        if all(function != symbol for function, _arguments in self._calls):
            raise AttributeError(symbol)
        return partial(self._call, symbol)

    def _call(self, symbol: str, *arguments: Any) -> int:
        call = self._calls.get((symbol, self._questions.of(symbol, arguments)))
        if call is None:
            return int(pynvml.NVML_ERROR_NOT_SUPPORTED)
        time.sleep(call.milliseconds / 1000)
        for position, argument in enumerate(arguments):
            if position in call.written and not isinstance(argument, int | None):
                _write(_memory(argument), call.written[position])
        return call.status


def _memory(argument: Any) -> Any:
    """What a reference refers to. A handle stays its own bytes, since only the library ever follows one."""
    return getattr(argument, "_obj", argument)


def _encode(argument: Any) -> str:
    if isinstance(argument, int | None):
        return f"int:{argument or 0}"
    memory = _memory(argument)
    if isinstance(memory, ctypes.Array) and memory._type_ is ctypes.c_char:
        if memory.value.isascii():
            return f"text:{memory.value.decode()}"
        return f"hex:{memory.value.hex()}"
    return "hex:" + bytes(memory).rstrip(b"\0").hex()


def _write(memory: Any, value: str) -> None:
    kind, _, content = value.partition(":")
    data, size = content.encode() if kind == "text" else bytes.fromhex(content), ctypes.sizeof(memory)
    ctypes.memmove(ctypes.addressof(memory), data.ljust(size, b"\0"), size)
