"""The agent's metrics, worked out from its status when they are scraped."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric

from deviceplugin.daemon.metrics import Gauges, gauge, label, shared_gauges
from deviceplugin.model.atoms import atom
from deviceplugin.model.owners import units_of
from deviceplugin.model.status import GpuStatus, Status


def agent_registry(node: str, status: Callable[[], Status]) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(Gauges(lambda: _agent_gauges(node, status())))
    return registry


def _agent_gauges(node: str, status: Status) -> Iterator[Metric]:
    faults = [(gpu.id, gpu.fault) for gpu in status.gpus if gpu.fault]
    faults += [(part.atom, part.fault) for gpu in status.gpus for part in gpu.instances if part.fault]
    excluded = [gpu.id for gpu in status.gpus if gpu.excluded]
    yield from shared_gauges(node, faults, excluded)
    units = {
        (unit, gpu.index, gpu.shown_owner(unit), _health(gpu, unit)): 1.0
        for gpu in status.gpus
        for unit in gpu.owners or (gpu.id,)
    }
    yield gauge(
        "gpu", "1 for each GPU, and each GPU instance with an owner of its own", "gpu index owner health", units
    )
    pods = {(gpu.id, *pod.name.split("/")): 1.0 for gpu in status.gpus for pod in gpu.pods or ()}
    yield gauge("gpu_pod", "1 for each pod on a GPU", "gpu pod_namespace pod_name", pods)
    holds = {(gpu.id, hold): 1.0 for gpu in status.gpus for hold in gpu.holds}
    yield gauge("gpu_hold", "1 for each hold on a GPU", "gpu hold", holds)
    states = Counter(assignment.state for assignment in status.assignments)
    yield gauge("assignments", "Assignments", "state", {(s,): states[s] for s in ("waiting", "bound", "refused")})
    yield gauge("pending_releases", "Releases that have begun and not ended", "", {(): len(status.releases)})
    ages = {(",".join(r.atoms), r.source): time.time() - r.since for r in status.releases}
    yield gauge("pending_release_age_seconds", "For how long a release has been pending", "atoms from", ages)
    # The alert joins this to the age, which fails unless each release has exactly one reason.
    reasons = {(",".join(r.atoms), r.source): r.waiting_for[0].reason if r.waiting_for else "" for r in status.releases}
    blocked = {(*release, reason): 1.0 for release, reason in reasons.items()}
    yield gauge("pending_release_blocker", "1 for what a release waits for first", "atoms from reason", blocked)
    refusals = (a for a in status.assignments if a.state == "refused")
    refused = {(label(a.id), label(",".join(a.atoms)), a.reason or ""): 1.0 for a in refusals}
    yield gauge("assignment_refused", "1 for each refused assignment", "assignment atoms reason", refused)
    yield gauge("agent_problems", "The problems that `gpuplug status` lists", "", {(): len(status.problems)})


def _health(gpu: GpuStatus, unit: str) -> str:
    """A GPU's own entry stands for each of its instances that has none."""
    listed = frozenset(map(atom, gpu.owners))
    parts = (i for i in gpu.instances if atom(unit) in units_of(atom(i.atom), listed))
    return "unhealthy" if gpu.fault or any(instance.fault for instance in parts) else "healthy"
