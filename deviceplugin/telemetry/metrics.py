"""The metrics of each process, worked out when they are scraped."""

import platform
import re
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from deviceplugin.model.atoms import atom
from deviceplugin.model.fabric import FabricReport
from deviceplugin.model.owners import units_of
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import GpuStatus, Status

_BUCKETS = (0.00001, 0.0001, 0.00025, 0.001, 0.005, 0.025, 0.1, 1)
_MAX_LABEL = 200


class _Gauges(Collector):
    def __init__(self, gauges: Callable[[], Iterator[Metric]]) -> None:
        self._gauges = gauges

    def collect(self) -> Iterator[Metric]:
        return self._gauges()


def _gauge(name: str, help: str, labels: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"gpuplug_{name}", help, labels=labels.split())
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _shared_gauges(node: str, faults: Iterable[tuple[str, str]], excluded: Iterable[str]) -> Iterator[Metric]:
    """The same from every process of a node, so that an alert lasts for as long as any of them runs."""
    yield _gauge("node_info", "1, with the name of the node", "node", {(node,): 1.0})
    causes = {(node, atom(where).gpu, _cause(why)): 1.0 for where, why in faults}
    yield _gauge("gpu_unhealthy", "1 for each cause of an unhealthy GPU, whoever owns it", "node gpu cause", causes)
    yield _gauge("gpu_excluded", "1 for each excluded GPU", "gpu", {(gpu,): 1.0 for gpu in excluded})


def _cause(why: str) -> str:
    """Without the way back or a count, because a label that changes starts its alert anew."""
    return _label(re.sub(r"^[0-9]+ ", "", why.partition(";")[0]))


def _label(text: str) -> str:
    """For text that somebody else wrote, and that ends up in an alert."""
    return "".join(c if c.isprintable() else " " for c in text[:_MAX_LABEL])


class PluginMetrics:
    def __init__(self, report: Callable[[], PluginReport]) -> None:
        self.registry = CollectorRegistry()
        self._report = report
        self._calls = Histogram(
            "gpuplug_rpc_duration_seconds", "Time in a handler", ["method"], buckets=_BUCKETS, registry=self.registry
        )
        self._registrations = Counter(
            "gpuplug_registrations", "Registrations with the kubelet", ["resource"], registry=self.registry
        )
        self.registry.register(_Gauges(self._gauges))

    def answered(self, method: str, seconds: float) -> None:
        self._calls.labels(method).observe(seconds)

    def registered(self, resource: str) -> None:
        self._registrations.labels(resource).inc()

    def _gauges(self) -> Iterator[Metric]:
        report = self._report()
        resources = report.resources
        yield from _shared_gauges(report.node, report.faults.items(), report.excluded)
        counts = {(r.name, health): getattr(r, health) for r in resources for health in ("healthy", "unhealthy")}
        yield _gauge("devices", "Devices offered to the kubelet", "resource health", counts)
        yield _gauge(
            "registered", "1 while the kubelet watches", "resource", {(r.name,): r.registered for r in resources}
        )


def agent_registry(status: Callable[[], Status]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Gauges(lambda: _agent_gauges(status())))
    return registry


def _agent_gauges(status: Status) -> Iterator[Metric]:
    faults = [(gpu.id, gpu.fault) for gpu in status.gpus if gpu.fault]
    faults += [(part.atom, part.fault) for gpu in status.gpus for part in gpu.instances if part.fault]
    excluded = [gpu.id for gpu in status.gpus if gpu.excluded]
    yield from _shared_gauges(status.node or platform.node().lower(), faults, excluded)
    units = {
        (unit, gpu.index, gpu.shown_owner(unit), _health(gpu, unit)): 1.0
        for gpu in status.gpus
        for unit in gpu.owners or (gpu.id,)
    }
    yield _gauge(
        "gpu", "1 for each GPU, and each GPU instance with an owner of its own", "gpu index owner health", units
    )
    pods = {(gpu.id, *pod.name.split("/")): 1.0 for gpu in status.gpus for pod in gpu.pods or ()}
    yield _gauge("gpu_pod", "1 for each pod on a GPU", "gpu pod_namespace pod_name", pods)
    holds = {(gpu.id, hold): 1.0 for gpu in status.gpus for hold in gpu.holds}
    yield _gauge("gpu_hold", "1 for each hold on a GPU", "gpu hold", holds)
    states = Tally(assignment.state for assignment in status.assignments)
    yield _gauge("assignments", "Assignments", "state", {(s,): states[s] for s in ("waiting", "bound", "refused")})
    yield _gauge("pending_releases", "Releases that have begun and not ended", "", {(): len(status.releases)})
    ages = {(",".join(r.atoms), r.source): time.time() - r.since for r in status.releases}
    yield _gauge("pending_release_age_seconds", "For how long a release has been pending", "atoms from", ages)
    # One reason for each age, or the alert's join would fail.
    reasons = {(",".join(r.atoms), r.source): r.waiting_for[0].reason if r.waiting_for else "" for r in status.releases}
    blocked = {(*release, reason): 1.0 for release, reason in reasons.items()}
    yield _gauge("pending_release_blocker", "1 for what a release waits for first", "atoms from reason", blocked)
    refusals = (a for a in status.assignments if a.state == "refused")
    refused = {(_label(a.id), _label(",".join(a.atoms)), a.reason or ""): 1.0 for a in refusals}
    yield _gauge("assignment_refused", "1 for each refused assignment", "assignment atoms reason", refused)
    yield _gauge("agent_problems", "The problems that `gpuplug status` lists", "", {(): len(status.problems)})


def _health(gpu: GpuStatus, unit: str) -> str:
    """A GPU's own entry stands for each of its instances that has none."""
    listed = frozenset(map(atom, gpu.owners))
    parts = (i for i in gpu.instances if atom(unit) in units_of(atom(i.atom), listed))
    return "unhealthy" if gpu.fault or any(instance.fault for instance in parts) else "healthy"


def fabric_registry(report: Callable[[], FabricReport]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Gauges(lambda: _fabric_gauges(report())))
    return registry


def _fabric_gauges(report: FabricReport) -> Iterator[Metric]:
    yield _gauge("fabric_leader", "1 while this controller leads", "", {(): report.leads})
    yield _gauge("fabric_gpus", "Fabric GPUs", "pool state", report.states)
    ages = {(r.uuid, r.pool, r.node, r.state): time.time() - r.since for r in report.records}
    yield _gauge(
        "fabric_gpu_state_age_seconds", "For how long a GPU has been in its state", "gpu pool node state", ages
    )
    yield _gauge("fabric_waiting_claims", "Allocations that wait for their GPU", "", {(): report.waiting})
    events = CounterMetricFamily("gpuplug_fabric_events", "Attaches, detaches and failures", labels=["type"])
    for kind, count in report.events.items():
        events.add_metric([kind], count)
    yield events
