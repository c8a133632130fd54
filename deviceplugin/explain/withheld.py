"""Names the holds and faults that keep GPUs from a pending pod, from the GPUNodes and the Nodes' conditions."""

from collections.abc import Iterator

from deviceplugin.explain.core import Node, condition
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, abridged, broken, listed
from deviceplugin.kube.api import GPU_UNHEALTHY
from deviceplugin.model.assignments import request_details
from deviceplugin.model.atoms import atom
from deviceplugin.model.fleet import NodeView
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import AssignmentStatus, Status
from deviceplugin.model.usage import health_of
from deviceplugin.parsing.times import duration_text, time_text


def withheld_gpus(facts: PodFacts) -> Iterator[Finding]:
    """For a boundary that is broken already. One line for each cause, on the nodes that the pod may use."""
    views = {view.name: view for view in facts.snapshot.gpu_nodes}
    nodes = facts.eligible_nodes.items()
    if lines := [f"node {name}: {cause}" for name, node in nodes for cause in _causes(node, views.get(name))]:
        yield broken(*abridged(lines), next="if the pod needs those GPUs, wait for them or ask whoever has them")


def _causes(node: Node, view: NodeView | None) -> Iterator[str]:
    unhealthy = condition(node.status.conditions, GPU_UNHEALTHY)
    if unhealthy.status == "True":
        yield unhealthy.message
    if view is None:
        return
    status = view.status
    if view.gone:
        yield f"its agent is gone ({view.gone}), so what it reported may be old"
    if unhealthy.status != "True":
        for gpu in status.gpus:
            if health_of(gpu, view.status) == "unhealthy":
                yield f"GPU {gpu.index} is unhealthy" + (f": {gpu.fault}" if gpu.fault else "")
    for hold in status.assignments:
        if hold.binding == Owner.HOLD and hold.state != "refused" and hold.atoms:
            yield _hold_text(status, hold)
    for release in status.releases:
        if release.source == Owner.HOLD:
            yield f"{_gpus(status, release.atoms)} waits for the workload of the released hold {release.allocation}"


def _hold_text(status: Status, hold: AssignmentStatus) -> str:
    if hold.cordon:
        state = "is cordoned by"
    elif hold.state == "bound":
        state = "is held by"
    else:
        state = "is awaited by"
    if hold.expires_at is not None:
        end = f"until {time_text(hold.expires_at)}"
    elif hold.expires_after:
        end = f"for {duration_text(hold.expires_after)} from its bind"
    else:
        end = "with no end"
    details = "; ".join(request_details(hold.requested_by, hold.request_reason))
    return f"{_gpus(status, hold.atoms)} {state} {hold.id} {end}" + (f" ({details})" if details else "")


def _gpus(status: Status, atoms: tuple[str, ...]) -> str:
    indexes = {gpu.id: gpu.index for gpu in status.gpus}
    return f"GPU {listed(indexes.get(atom(name).gpu, name) for name in atoms)}"
