"""Paces the consistent lists of the node's pods.

Up to Kubernetes 1.30, etcd reads every pod of the cluster for such a list. The time that a list takes shows what it
costs, whatever the version, so a slow one is followed by a pause of several times its length.
"""

import time
from collections.abc import Callable

from deviceplugin.kube.client import ApiError
from deviceplugin.model.evidence import Pod, Pods, Unknown

_SLOW_SECONDS = 0.5
_PAUSE_FACTOR = 4
_LONGEST_PAUSE_SECONDS = 30


class PacedPodLists:
    """It never sleeps through a pause, because the agent has other work meanwhile."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._paused_until = 0.0
        self._failure: Unknown | None = None

    def read(self, list_pods: Callable[[], tuple[dict[str, Pod], str]], watched: Pods) -> tuple[Pods, float | None]:
        """A new list and None. During a pause: the watch's pods or the last list's failure, and the seconds left."""
        began = self._clock()
        if began < self._paused_until:
            return self._failure or watched, self._paused_until - began
        pods: Pods
        try:
            pods, self._failure = list_pods()[0], None
        except ApiError as error:
            pods = self._failure = Unknown(str(error), error.code)
        ended = self._clock()
        if ended - began > _SLOW_SECONDS:
            self._paused_until = ended + min((ended - began) * _PAUSE_FACTOR, _LONGEST_PAUSE_SECONDS)
        return pods, None
