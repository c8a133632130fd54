"""The agent's readings: one when somebody asks, and a slow sample for the idle times.

Both run on threads of their own. They take what the last reconcile observed, and a reconcile never waits for them.
"""

import logging
import math
import threading
import time
from collections.abc import Callable

from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.stats.attribution import Shares, divide
from deviceplugin.agent.stats.holdings import Holdings, holdings_of
from deviceplugin.agent.stats.idle import IdleTimes
from deviceplugin.agent.stats.summary import node_stats
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.host.logs import ChangeLog
from deviceplugin.model.stats import GpuSample, NodeStats

log = logging.getLogger(__name__)

_SHARED_SECONDS = 1
_RECONCILE_SECONDS = 0.5
_UNKNOWN_HOLDINGS = Holdings(pods_unknown=True)


class StatsService:
    def __init__(self, reader: StatsReader, node: str, wake: Callable[[], None], *, tracks_idle: bool) -> None:
        """`wake` asks for a reconcile."""
        self._reader, self._node, self._wake = reader, node, wake
        self._reading = threading.Lock()
        self._shared: tuple[float, NodeStats | None] = -math.inf, None
        self._changed = threading.Condition()  # guards the fields below, and is never held during a reading
        self._latest: tuple[Scan, Observation | None] | None = None
        self._holdings: tuple[Observation | None, Holdings] = None, _UNKNOWN_HOLDINGS
        self._asked_about: dict[str, set[int]] = {}  # by GPU, the unknown PIDs that have already caused a reconcile
        self._idle = IdleTimes() if tracks_idle else None

    def observed(self, scan: Scan, observation: Observation | None) -> None:
        """None if the reconcile could not observe. The holders that it saw before may have left by now."""
        with self._changed:
            self._latest = scan, observation
            self._changed.notify_all()

    def stats(self) -> NodeStats | None:
        """None before the first reconcile. All who ask within a second share one reading."""
        with self._reading:
            read_at, stats = self._shared
            if self._latest and time.monotonic() - read_at >= _SHARED_SECONDS:
                stats = self._read(self._latest[0])
                self._shared = time.monotonic(), stats
            return stats

    def _read(self, scan: Scan) -> NodeStats:
        samples = self._reader.read(scan)
        holdings, shares = self._divide(samples)
        with self._changed:
            if self._idle:
                self._idle = self._idle.after_reading(one for gpu in shares.values() for one in gpu.holders)
            idle = self._idle
        return node_stats(self._node, scan, samples, shares, holdings, idle)

    def start_idle_samples(self, interval: float) -> None:
        threading.Thread(target=self._sample_for_ever, args=(interval,), name="idle", daemon=True).start()

    def _sample_for_ever(self, interval: float) -> None:
        problems, since = ChangeLog(log), time.time()
        while True:
            time.sleep(interval)
            began = time.time()
            try:
                self.sample_idle(min(since, began - interval))  # The clock may have been set back.
            except Exception as error:  # A dead thread would leave the last idle times in force for ever.
                log.debug("the idle sample failed", exc_info=True)
                problems.log([f"idle times are unknown: {error!r}"])
                with self._changed:
                    self._idle = IdleTimes()
            else:
                problems.log([])
            since = began

    def sample_idle(self, since: float) -> None:
        """Finds out which holders have worked after the Unix time `since`. A GPU without a holder is not asked."""
        if self._latest is None:
            return
        held = self._current_holdings().by_gpu.keys()
        _, shares = self._divide(self._reader.read_activity(self._latest[0], held, since) if held else {})
        with self._changed:
            if self._idle:
                holders = (one for gpu in shares.values() for one in gpu.holders)
                self._idle = self._idle.after_sample(holders, time.monotonic())

    def _divide(self, samples: dict[str, GpuSample]) -> tuple[Holdings, dict[str, Shares]]:
        self._await_new_processes(samples)
        holdings = self._current_holdings()
        return holdings, {gpu_id: divide(gpu_id, sample, holdings) for gpu_id, sample in samples.items()}

    def _await_new_processes(self, samples: dict[str, GpuSample]) -> None:
        """Only a reconcile can tell whose a new process is. Each PID is waited for once, since some never show."""
        known = self._current_holdings().processes.keys()
        unknown = {gpu_id: {p.pid for p in sample.processes or ()} - known for gpu_id, sample in samples.items()}
        with self._changed:
            are_new = any(pids - self._asked_about.get(gpu_id, set()) for gpu_id, pids in unknown.items())
            self._asked_about |= unknown
            if are_new:
                before = self._latest
                self._wake()
                self._changed.wait_for(lambda: self._latest is not before, _RECONCILE_SECONDS)

    def _current_holdings(self) -> Holdings:
        """Worked out on the asker's thread and once for each observation, so that a reconcile pays nothing for it."""
        observation = self._latest[1] if self._latest else None
        made_from, holdings = self._holdings
        if observation is not made_from:
            holdings = holdings_of(observation) if observation else _UNKNOWN_HOLDINGS
            self._holdings = observation, holdings
        return holdings
