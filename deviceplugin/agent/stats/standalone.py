"""The stats of a host on which no agent runs: its GPUs and their processes, without pods, holds and idle times."""

from collections.abc import Callable

from deviceplugin.agent.stats.attribution import divide
from deviceplugin.agent.stats.holdings import Holdings
from deviceplugin.agent.stats.summary import node_stats
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.gpu.tegra_clients import ClientReader
from deviceplugin.host.process_table import ProcessTable
from deviceplugin.host.processes import own_proc
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import ProcessQuery, known_or
from deviceplugin.model.stats import NodeStats
from deviceplugin.settings.table import Settings


def reader(settings: Settings, discovery: Discovery) -> Callable[[], NodeStats]:
    """Each call of the result reads once, or raises GpuplugError. NVML stays open in between, unless a reset asks."""
    gate = NvmlGate(settings.run_dir)
    tegra_clients = ClientReader(settings.proc_root)  # It is kept, since it remembers which clients use CUDA.
    gpus = StatsReader(discovery.nvml, lambda scan: tegra_clients.read(scan.view))
    table = ProcessTable(own_proc(settings.proc_root), with_marks=False)

    def read() -> NodeStats:
        if not gate.enter():
            discovery.nvml.close()
            gate.leave()
            raise GpuplugError("a GPU is being reset, or is changing its driver", "try again in a moment")
        view = HostView(settings)
        scan = Scan(settings=settings, view=view, inventory=discovery.scan(view, settings))
        samples = gpus.read(scan)
        pids = frozenset(process.pid for sample in samples.values() for process in sample.processes or ())
        processes = known_or(table.read(ProcessQuery(pids), {}), ())
        holdings = Holdings(processes={process.pid: process for process in processes})
        shares = {gpu_id: divide(gpu_id, sample, holdings) for gpu_id, sample in samples.items()}
        return node_stats(settings.own_node, scan, samples, shares, holdings, idle=None)

    return read
