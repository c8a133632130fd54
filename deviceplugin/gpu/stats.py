"""Reading what the GPUs are doing, from NVML or from a Jetson's files.

Each GPU's queries run on a worker thread, and all GPUs share one deadline. A GPU that misses it gets an error in place
of its figures. Until the call that hangs has returned it is not asked again, so it costs neither more threads nor
more time.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from msgspec.structs import astuple, replace

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu import figures, queries, tegra
from deviceplugin.gpu.deadline import Call, Deadlines
from deviceplugin.gpu.errors import translating
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.rates import Rates
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra_clients import ClientReader
from deviceplugin.gpu.tegra_nvmap import Clients
from deviceplugin.gpu.tegra_stats import read_tegra
from deviceplugin.model.health import GpuEvent
from deviceplugin.model.inventory import TEGRA, WSL, Gpu
from deviceplugin.model.stats import Figures, GpuSample

DEADLINE_SECONDS = 1.25
_TURNS_SECONDS = 0.25  # for all GPUs together. Each gets its turn before the next is asked, which saves threads.
_RECENT_SECONDS = 5  # A sample of the driver names only one process, so it takes many to divide a shared GPU.
_STALE_SECONDS = 90  # An average over more than this, which is longer than the usual scrape intervals, is not "now".
_NO_FIGURES = astuple(Figures())

# Reads one GPU, given its description, its handle, and the number of NVML's session.
_Query = Callable[[Gpu, Any, int], GpuSample]


class StatsReader:
    """Reads the GPUs side by side and on a deadline. It holds no lock that a scan or a reconcile waits for."""

    def __init__(
        self, nvml: Nvml, tegra_clients: Callable[[Scan], Clients] | None = None, *, seconds: float | None = None
    ) -> None:
        """`tegra_clients` lists the clients of a Jetson's GPU, for a process that may not read that list itself.

        `seconds` replaces the usual deadline.
        """
        self._nvml = nvml
        self._own_seconds = seconds
        self._tegra_clients = tegra_clients or _own_tegra_clients
        self._reading = threading.Lock()  # Without it, a GPU that is answering another thread would seem to hang.
        self._deadlines = Deadlines()
        # Each kind of reading has its own samples, so that neither shortens the time that the other looks back on.
        self._rates: dict[str, Rates] = defaultdict(Rates)
        self._activity_rates: dict[str, Rates] = defaultdict(Rates)
        self._last_xids: dict[str, int] = {}  # by UUID

    @property
    def _seconds(self) -> float:
        return self._own_seconds or DEADLINE_SECONDS

    def follow_xids(self) -> None:
        """Collects the Xids after each scan. The driver keeps them only for those who have asked beforehand."""
        self._nvml.listen(self._note_event, at_once=False)

    def _note_event(self, event: GpuEvent | None) -> None:
        if event and event.xid is not None:
            self._last_xids[event.atom.partition("/")[0]] = event.xid

    def read(self, scan: Scan) -> dict[str, GpuSample]:
        """All figures of each GPU of the scan, by its ID."""
        gpus = scan.inventory.gpus if scan.inventory else ()
        samples = self._read_each(scan, gpus, self._all_figures)
        for gpu in gpus:  # also for a GPU that no longer answers, whose last Xid says why
            if xid := self._last_xids.get(gpu.uuid or ""):
                samples[gpu.id] = replace(samples[gpu.id], figures=replace(samples[gpu.id].figures, last_xid=xid))
        return samples

    def read_activity(self, scan: Scan, gpu_ids: Collection[str], since: float) -> dict[str, GpuSample]:
        """Only what shows who has worked after the Unix time `since`: the processes, and the utilization figures.

        A process that has worked in that time is listed even if it has ended.
        """
        gpus = [gpu for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.id in gpu_ids]
        return self._read_each(scan, gpus, partial(self._activity, since))

    def _read_each(self, scan: Scan, gpus: Sequence[Gpu], query: _Query) -> dict[str, GpuSample]:
        samples, calls = {}, {}
        with self._reading:
            for gpu in gpus:
                try:
                    calls[gpu.id] = self._start(scan, gpu, query)
                except GpuplugError as error:
                    samples[gpu.id] = GpuSample(error=describe(error))
                else:
                    calls[gpu.id][-1].wait(_TURNS_SECONDS / len(gpus))
            for gpu_id, own in calls.items():
                samples[gpu_id] = _joined(list(map(_outcome, own)))
        return samples

    def _start(self, scan: Scan, gpu: Gpu, query: _Query) -> list[Call[GpuSample]]:
        """A call for each source of the GPU's figures, the preferred one first."""
        if gpu.passed_through:
            raise GpuplugError("it is passed through to a virtual machine")
        if gpu.id == TEGRA:
            return self._start_tegra(scan, gpu, query)
        if gpu.id == WSL:
            return [self._start_wsl(scan, query)]
        if gpu.fault:
            raise GpuplugError(gpu.fault)
        return [self._nvml.start_aside(gpu.id, self._seconds, partial(query, gpu))]

    def _start_tegra(self, scan: Scan, gpu: Gpu, query: _Query) -> list[Call[GpuSample]]:
        files = self._deadlines.start(TEGRA, self._seconds, lambda: read_tegra(scan.view, self._tegra_clients(scan)))
        if gpu.uuid is None or not tegra.has_server_driver(gpu):
            return [files]
        try:
            return [files, self._nvml.start_aside(gpu.uuid, self._seconds, partial(query, gpu))]
        except GpuplugError:  # NVML is closed, or has lost the GPU
            return [files]

    def _start_wsl(self, scan: Scan, query: _Query) -> Call[GpuSample]:
        """No scan opens NVML under WSL, so that is done here. Its process lists are not those of this kernel."""
        with translating():
            gpus = self._deadlines.call(WSL, self._seconds, partial(self._nvml.read, scan.view)).gpus
        if len(gpus) != 1:
            raise GpuplugError(f"WSL2 has one device for all its GPUs, and NVML lists {len(gpus)}")

        def without_processes(handle: Any, session: int) -> GpuSample:
            return replace(query(gpus[0], handle, session), processes=None)

        return self._nvml.start_aside(gpus[0].id, self._seconds, without_processes)

    def _all_figures(self, gpu: Gpu, handle: Any, session: int) -> GpuSample:
        rates = self._rates[gpu.id]
        rates.follow((session, gpu.instances))
        parts = [figures.memory(handle), figures.sensors(handle), rates.nvlink(handle, _STALE_SECONDS)]
        processes, instances = figures.processes(handle), {}
        if gpu.mig_enabled:  # The driver then has no utilization, neither of the GPU nor of a process.
            memory = {device.gi: figures.memory(device.handle) for device in queries.mig_devices(handle)}
            gpm = rates.gpm(handle, memory.keys(), _STALE_SECONDS)
            instances = {gi: _merged([memory[gi], gpm.get(gi, Figures())]) for gi in memory}
        else:
            now = figures.utilization(handle)
            processes = figures.with_work(handle, processes, now, since=time.time() - _RECENT_SECONDS)
            parts += [now, *rates.gpm(handle, [None], _STALE_SECONDS).values()]
        if all(part.pcie_sent_bytes_per_second is None for part in parts):
            parts.append(figures.pcie_traffic(handle))
        if gpu.virtual:
            parts.append(figures.vgpu_licence(handle))
        return GpuSample(figures=_merged(parts), instances=instances, processes=processes)

    def _activity(self, since: float, gpu: Gpu, handle: Any, session: int) -> GpuSample:
        processes = figures.processes(handle)
        if not gpu.mig_enabled:
            now = figures.utilization(handle)
            processes = figures.with_work(handle, processes, now, since=since, with_ended=True)
            return GpuSample(figures=now, processes=processes)
        rates = self._activity_rates[gpu.id]
        rates.follow((session, gpu.instances))
        # In an average from long before `since`, the work after it would vanish.
        max_age = time.time() - since + self._seconds
        instances = rates.gpm(handle, {instance.gi for instance in gpu.instances}, max_age)
        return GpuSample(instances={gi: one for gi, one in instances.items() if gi is not None}, processes=processes)


def _own_tegra_clients(scan: Scan) -> Clients:
    return ClientReader(scan.settings.proc_root).read(scan.view)


def _outcome(call: Call[GpuSample]) -> GpuSample:
    try:
        with translating():
            return call.result()
    except (GpuplugError, OSError) as error:
        call.abandoned = True  # A slow driver is spared the queries whose answers nobody would read.
        return GpuSample(error=describe(error))


def _joined(samples: Sequence[GpuSample]) -> GpuSample:
    """One GPU's samples from several sources. It has an error only if none of them has given anything."""
    joined = GpuSample(
        figures=_merged([sample.figures for sample in samples]),
        instances=samples[0].instances,
        processes=next((sample.processes for sample in samples if sample.processes is not None), None),
    )
    if joined != GpuSample():
        return joined
    return GpuSample(error=next((sample.error for sample in samples if sample.error), "the driver gives no figures"))


def _merged(parts: Sequence[Figures]) -> Figures:
    """Each figure from the first part that has it."""
    found: dict[str, Any] = {}
    for part in reversed(parts):
        known = zip(Figures.__struct_fields__, astuple(part), _NO_FIGURES, strict=True)
        found |= {name: value for name, value, unknown in known if value != unknown}
    return Figures(**found)
