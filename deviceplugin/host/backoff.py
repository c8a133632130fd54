"""How long to wait before trying again."""

import random
import time
from collections.abc import Callable


def jittered(seconds: float) -> float:
    """Waits differ from node to node, so that thousands of nodes that fail together do not return together."""
    return seconds * random.SystemRandom().uniform(0.5, 1.5)


class Backoff:
    """Delays that double with each failure, up to a limit. Use `jitter` for a server that other nodes share."""

    def __init__(self, first: float, longest: float, *, jitter: bool = False) -> None:
        self._first, self._longest, self._jitter = first, longest, jitter
        self._delay = first

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._longest)
        return jittered(delay) if self._jitter else delay

    def reset(self) -> None:
        self._delay = self._first


def wait_until(condition: Callable[[], object], seconds: float, interval: float = 0.05) -> bool:
    """Polls for something that no event tells of. Returns whether it came true in time."""
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            return False
        time.sleep(interval)
    return True
