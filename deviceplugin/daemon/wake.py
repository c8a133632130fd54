"""Ways to start a reconcile early. A timer always backs them up."""

import os
import select
import signal

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT)


class Waker:
    """Like threading.Event, but safe to set from a signal handler, and cleared by waiting."""

    def __init__(self) -> None:
        self._event = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poll = select.poll()
        self._poll.register(self._event, select.POLLIN)

    def wake(self) -> None:
        os.eventfd_write(self._event, 1)

    def wait(self, seconds: float) -> bool:
        if not self._poll.poll(max(seconds, 0) * 1000):
            return False
        os.eventfd_read(self._event)
        return True


class Signals:
    """Turns signals into flags that the main loop reads between reconciles."""

    def __init__(self, waker: Waker) -> None:
        self.stop = False
        self.reload = False
        self._waker = waker
        for number in (*_STOP_SIGNALS, signal.SIGHUP):
            signal.signal(number, self._note)

    def restore(self) -> None:
        """From now on, a stop signal ends the process at once."""
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stop = True
        self._waker.wake()
