"""Reading what the GPUs are doing, from NVML or from a Jetson's files."""

from collections.abc import Collection

from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.stats import GpuSample


class StatsReader:
    """Reads the GPUs side by side and on a deadline. It holds no lock that a scan or a reconcile waits for.

    One thread at a time calls each method.
    """

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml

    def read(self, scan: Scan) -> dict[str, GpuSample]:
        """All figures of each GPU of the scan, by its ID."""
        raise NotImplementedError

    def read_activity(self, scan: Scan, gpu_ids: Collection[str], since: float) -> dict[str, GpuSample]:
        """Only what shows who has worked after the Unix time `since`: the processes, and the utilization figures."""
        raise NotImplementedError
