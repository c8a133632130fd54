"""The metrics of the kubelet plugins, and what all metrics share. Gauges are worked out when they are scraped."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deviceplugin.model.atoms import atom
from deviceplugin.model.report import PluginReport
from deviceplugin.parsing.text import printable

_BUCKETS = (0.00001, 0.0001, 0.00025, 0.001, 0.005, 0.025, 0.1, 1)
_MAX_LABEL = 200


class Gauges(Collector):
    """Calls a function at each scrape."""

    def __init__(self, gauges: Callable[[], Iterator[Metric]]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterator[Metric]:
        return self._gauges()


def gauge(name: str, help: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"gpuplug_{name}", help, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def shared_gauges(node: str, faults: Iterable[tuple[str, str]], excluded: Iterable[str]) -> Iterator[Metric]:
    """The same from every process of a node, so that an alert lasts for as long as any of them runs."""
    yield gauge("node_info", "1, with the name of the node", "node", {(node,): 1.0})
    causes = {(node, atom(where).gpu, _cause(why)): 1.0 for where, why in faults}
    yield gauge("gpu_unhealthy", "1 for each cause of an unhealthy GPU, whoever owns it", "node gpu cause", causes)
    yield gauge("gpu_excluded", "1 for each excluded GPU", "gpu", {(gpu,): 1.0 for gpu in excluded})


def _cause(why: str) -> str:
    """Without the way back or a count, because a label that changes restarts its alert."""
    return label(re.sub(r"^[0-9]+ ", "", why.partition(";")[0]))


def label(text: str) -> str:
    """For text that somebody else wrote, and that ends up in an alert."""
    return printable(text[:_MAX_LABEL])


class PluginMetrics:
    """The registry of `serve` or `dra`, and the meter that its gRPC handlers report to."""

    def __init__(self, report: Callable[[], PluginReport]) -> None:
        self.registry = CollectorRegistry()
        self._report = report
        self._calls = Histogram(
            "gpuplug_rpc_duration_seconds", "Time in a handler", ["method"], buckets=_BUCKETS, registry=self.registry
        )
        self._registrations = Counter(
            "gpuplug_registrations", "Registrations with the kubelet", ["resource"], registry=self.registry
        )
        self.registry.register(Gauges(self._gauges))

    def answered(self, method: str, seconds: float) -> None:
        self._calls.labels(method).observe(seconds)

    def registered(self, resource: str) -> None:
        self._registrations.labels(resource).inc()

    def _gauges(self) -> Iterator[Metric]:
        report = self._report()
        resources = report.resources
        yield from shared_gauges(report.node, report.faults.items(), report.excluded)
        counts = {(r.name, health): getattr(r, health) for r in resources for health in ("healthy", "unhealthy")}
        yield gauge("devices", "Devices offered to the kubelet", "resource health", counts)
        yield gauge(
            "registered", "1 while the kubelet watches", "resource", {(r.name,): r.registered for r in resources}
        )
