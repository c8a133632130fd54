"""The figures that are the difference between two samples: NVLink's traffic, and those of GPM.

GPM is NVML's GPU performance monitoring, which GPUs have from Hopper on. Each figure is an average since the last
reading. GPM has the only figure for compute use under MIG, so without a recent sample, two are taken a moment apart.
"""

import math
import time
from collections.abc import Collection
from typing import Any

import pynvml
from msgspec import Struct

from deviceplugin.gpu import figures
from deviceplugin.gpu.queries import optional
from deviceplugin.model.stats import Figures

GPM_PAUSE_SECONDS = 0.11  # The driver renews its counters every 100 ms.
_PERCENTAGES = (
    pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
)
_PCIE_RATES = pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC  # in MiB/s


class _Samples(Struct):
    """The two buffers of a GPU or GPU instance. They are plain memory, which a shutdown of NVML leaves alone."""

    last: Any
    spare: Any
    taken_at: float = -math.inf  # of `last`, on the monotonic clock


class Rates:
    """The last samples of one GPU. One thread at a time uses it, and may hang."""

    def __init__(self) -> None:
        self._origin: object = None
        self._gpm: dict[int | None, _Samples] = {}  # by GPU instance; None is the whole GPU
        self._nvlink: tuple[float, int | None] = -math.inf, None

    def follow(self, origin: object) -> None:
        """Drops the samples if `origin` has changed. It stands for all that makes the counters start again."""
        if origin == self._origin:
            return
        self._origin, self._nvlink = origin, (-math.inf, None)
        while self._gpm:
            _, samples = self._gpm.popitem()
            optional(pynvml.nvmlGpmSampleFree, samples.last)
            optional(pynvml.nvmlGpmSampleFree, samples.spare)

    def gpm(self, handle: Any, parts: Collection[int | None], max_age: float) -> dict[int | None, Figures]:
        """For these GPU instances, or for None. An earlier sample counts if it is at most `max_age` seconds old."""
        if not self._gpm:
            support = optional(pynvml.nvmlGpmQueryDeviceSupport, handle)
            if not (support and support.isSupportedDevice):
                return {}
        ready = {gi: samples for gi in parts if (samples := optional(self._earlier, handle, gi, max_age))}
        newest = max((samples.taken_at for samples in ready.values()), default=-math.inf)
        if (pause := newest + GPM_PAUSE_SECONDS - time.monotonic()) > 0:
            time.sleep(pause)
        return {gi: found for gi, samples in ready.items() if (found := optional(_since_last, handle, gi, samples))}

    def _earlier(self, handle: Any, gi: int | None, max_age: float) -> _Samples:
        if gi not in self._gpm:
            self._gpm[gi] = _Samples(pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc())
        samples = self._gpm[gi]
        if time.monotonic() - samples.taken_at > max_age:
            _take(handle, gi, samples)
        return samples

    def nvlink(self, handle: Any, max_age: float) -> Figures:
        """Unknown at the first reading."""
        then, before = self._nvlink
        now, count = self._nvlink = time.monotonic(), figures.nvlink_bytes(handle)
        if before is None or count is None or count < before or now - then > max_age:
            return Figures()
        return Figures(nvlink_bytes_per_second=round((count - before) / (now - then)))


def _take(handle: Any, gi: int | None, samples: _Samples) -> None:
    """Afterwards, `spare` is the sample before `last`."""
    if gi is None:
        pynvml.nvmlGpmSampleGet(handle, samples.spare)
    else:
        pynvml.nvmlGpmMigSampleGet(handle, gi, samples.spare)
    samples.last, samples.spare, samples.taken_at = samples.spare, samples.last, time.monotonic()


def _since_last(handle: Any, gi: int | None, samples: _Samples) -> Figures:
    _take(handle, gi, samples)
    wanted = (*_PERCENTAGES, *_PCIE_RATES) if gi is None else _PERCENTAGES
    request = pynvml.c_nvmlGpmMetricsGet_t(
        pynvml.NVML_GPM_METRICS_GET_VERSION, len(wanted), samples.spare, samples.last
    )
    metrics = request.metrics[: len(wanted)]
    for metric, number in zip(metrics, wanted, strict=True):
        metric.metricId = number
    pynvml.nvmlGpmMetricsGet(request)
    values = {
        number: metric.value
        for metric, number in zip(metrics, wanted, strict=True)
        if not metric.nvmlReturn and 0 <= metric.value < math.inf  # which also leaves out NaN
    }
    engine, tensor, dram = (_ratio(values.get(number)) for number in _PERCENTAGES)
    sent, received = (round(values[number] * (1 << 20)) if number in values else None for number in _PCIE_RATES)
    return Figures(
        engine_active=engine,
        tensor_active=tensor,
        dram_active=dram,
        pcie_sent_bytes_per_second=sent,
        pcie_received_bytes_per_second=received,
    )


def _ratio(percent: float | None) -> float | None:
    """A busy engine can count a little more than 100%."""
    return None if percent is None else round(min(percent / 100, 1), 6)
