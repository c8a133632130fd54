"""Puts the readings, the holders' shares and their idle times together as `NodeStats`."""

import re
import time

from msgspec.structs import replace

from deviceplugin.agent.stats.attribution import Shares
from deviceplugin.agent.stats.holdings import Holdings
from deviceplugin.agent.stats.idle import IdleTimes
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.stats import Figures, GpuSample, GpuStats, InstanceStats, NodeStats, ProcessSample, ProcessStats


def node_stats(
    node: str,
    scan: Scan,
    samples: dict[str, GpuSample],
    shares: dict[str, Shares],
    holdings: Holdings,
    idle: IdleTimes | None,
) -> NodeStats:
    """`samples` and `shares` go by GPU. `idle` is None where no idle samples are taken."""
    gpus = scan.inventory.gpus if scan.inventory else ()
    # A GPU that has never answered is missing from `gpus`, and only the inventory's warnings name it.
    unreadable = "; ".join(scan.inventory.warnings) if scan.inventory else ""
    return NodeStats(
        version=1,
        node=node,
        time=time.time(),
        driver_version=scan.inventory.driver_version if scan.inventory else None,
        gpus=tuple(_gpu(gpu, samples[gpu.id], shares[gpu.id], holdings, idle or IdleTimes()) for gpu in gpus),
        tracks_idle=idle is not None,
        problem=scan.problem or unreadable or None,
    )


def _gpu(gpu: Gpu, sample: GpuSample, shares: Shares, holdings: Holdings, idle: IdleTimes) -> GpuStats:
    holders = [
        replace(
            share.holding.shown,
            memory_bytes=share.memory_bytes,
            utilization=share.utilization,
            idle_seconds=idle.seconds(share.holding.key),
            processes=tuple(_process(process, holdings) for process in share.processes),
        )
        for share in shares.holders
        if share.holding.shown
    ]
    unnamed = (process for share in shares.holders if not share.holding.shown for process in share.processes)
    others = tuple(_process(process, holdings, with_pod=True) for process in (*shares.others, *unnamed))
    profiles = {instance.gi: re.sub(r"^\d+c\.", "", instance.profile) for instance in gpu.instances}
    return GpuStats(
        id=gpu.id,
        index=gpu.index,
        name=gpu.name,
        uuid=gpu.uuid,
        pci=gpu.pci,
        minor=gpu.minor,
        error=sample.error,
        figures=sample.figures,
        instances=tuple(
            InstanceStats(id=gi, profile=profile, figures=sample.instances.get(gi, Figures()))
            for gi, profile in sorted(profiles.items())
        ),
        holders=tuple(sorted(holders, key=lambda one: (one.instance or 0, one.kind, one.namespace, one.name))),
        pods_unknown=holdings.pods_unknown,
        other_processes=None if sample.processes is None else others,
    )


def _process(sample: ProcessSample, holdings: Holdings, *, with_pod: bool = False) -> ProcessStats:
    process = holdings.processes.get(sample.pid)
    return ProcessStats(
        pid=sample.pid,
        command=process.command if process else "",
        pod=holdings.pod_names.get(process.pod_uid or "", "") if process and with_pod else "",
        instance=sample.gi,
        memory_bytes=sample.memory_bytes,
        utilization=sample.utilization,
    )
