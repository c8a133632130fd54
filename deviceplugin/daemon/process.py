"""What a long-running process sets up for itself, and how it starts again."""

import ctypes
import gc
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

log = logging.getLogger(__name__)

_M_MMAP_THRESHOLD, _LARGE_BYTES = -3, 512 << 10
_placeholder_lock = threading.Lock()
_last_words: list[Callable[[], None]] = []


def prepare_process() -> None:
    """Call before the daemon's imports and set-up, and `finish_start` after them."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    threading.excepthook = _exit_with_thread
    _give_large_blocks_back()
    gc.disable()  # Imports make no garbage, and looking for it would be a tenth of the start.


def finish_start() -> None:
    gc.freeze()
    gc.enable()


class _DeferredModule(ModuleType):
    """A placeholder in `sys.modules`, which imports the real module when one of its attributes is first used.

    `importlib.util.LazyLoader` would not help, because another module's `import` statement already counts as a use.
    """

    def __getattr__(self, name: str) -> Any:
        with _placeholder_lock:  # Any thread can be the first to use the module.
            if sys.modules.get(self.__name__) is self:
                del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def defer_imports(*names: str) -> None:
    """From now on, code that imports one of these modules loads it only if it goes on to use it."""
    for name in names:
        sys.modules.setdefault(name, _DeferredModule(name))


def _give_large_blocks_back() -> None:
    """Python keeps rebuilding its 2 MiB table of interned names, and glibc would keep an old one for each thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # musl has none, and needs none
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)


def on_thread_failure(last_words: Callable[[], None]) -> None:
    """Registers a function that a failed thread calls before it ends the process. It has to return soon."""
    _last_words.append(last_words)


def _exit_with_thread(failure: "threading.ExceptHookArgs") -> None:
    """Without its scanner or its gRPC loop a process would look alive and do nothing. A restart is safe."""
    if not threading.main_thread().is_alive():  # we are exiting already
        return
    try:
        name = failure.thread.name if failure.thread else "?"
        log.error("the thread %s has failed, so gpuplug exits", name, exc_info=failure.exc_value)
        while _last_words:
            _last_words.pop()()
    finally:
        os._exit(1)


def reexec(reason: Exception) -> NoReturn:
    """Replaces this process by a new one, which is the only way to unload NVML."""
    log.warning("%s; restarting in place", reason)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # lasts through the exec
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
