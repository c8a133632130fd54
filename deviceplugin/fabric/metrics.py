"""The fabric controller's metrics, worked out from its report when they are scraped."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, Metric

from deviceplugin.daemon.metrics import Gauges, gauge
from deviceplugin.fabric.types import FabricReport


def fabric_registry(report: Callable[[], FabricReport]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(Gauges(lambda: _fabric_gauges(report())))
    return registry


def _fabric_gauges(report: FabricReport) -> Iterator[Metric]:
    yield gauge("fabric_leader", "1 while this controller leads", "", {(): report.leads})
    yield gauge("fabric_gpus", "Fabric GPUs", "pool state", report.states)
    ages = {(r.uuid, r.pool, r.node, r.state): time.time() - r.since for r in report.records}
    yield gauge("fabric_gpu_state_age_seconds", "For how long a GPU has been in its state", "gpu pool node state", ages)
    yield gauge("fabric_waiting_claims", "Allocations that wait for their GPU", "", {(): report.waiting})
    events = CounterMetricFamily("gpuplug_fabric_events", "Attaches, detaches and failures", labels=["type"])
    for kind, count in report.events.items():
        events.add_metric([kind], count)
    yield events
