"""Keeping a signal from cutting a change of the hardware short.

A call into the driver cannot be cancelled, so it would go on after an interrupted command had given its GPU back.
The steps that follow a reset, which bring back the persistence mode and the MIG instances, must not be skipped either.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def signals_postponed() -> Iterator[None]:
    """Handles the first signal only after the block. If the block raises, that error ends the command instead."""
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers only in the main thread.
        yield
        return
    arrived: list[int] = []

    def postpone(number: int, _frame: object) -> None:
        arrived.append(number)
        # `sys.stderr` may be in the middle of a write, so it is bypassed. After a hang-up, the write fails.
        with contextlib.suppress(OSError):
            os.write(2, b"waiting: for the change that the driver has begun\n")

    # A signal mask would not do, because another thread could take the signal, and a child would inherit the mask.
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    handlers = {number: signal.signal(number, postpone) for number in handled}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if arrived:
        signal.raise_signal(arrived[0])
