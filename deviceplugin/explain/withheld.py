"""Names the holds and faults that keep GPUs from a pod, from the GPUNodes and the Nodes' conditions."""

from collections.abc import Iterator
from typing import NamedTuple

from deviceplugin.explain.core import Node, condition
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, abridged, broken, listed
from deviceplugin.kube.api import GPU_UNHEALTHY
from deviceplugin.model.assignments import request_details
from deviceplugin.model.atoms import atom
from deviceplugin.model.fleet import NodeView
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import AssignmentStatus
from deviceplugin.model.usage import health_of
from deviceplugin.parsing.times import duration_text, time_text


class _Cause(NamedTuple):
    text: str
    step: str
    gpus: frozenset[str] = frozenset()


def with_withheld_gpus(facts: PodFacts, finding: Finding) -> Finding:
    """Adds them to a finding that more GPUs could mend. Then it may be enough to wait."""
    views = {view.name: view for view in facts.snapshot.gpu_nodes}
    by_node = {name: list(_causes(name, node, views.get(name))) for name, node in facts.eligible_nodes.items()}
    published = {found.attribute("uuid") for found in facts.reachable}
    away = [{gpu for cause in causes for gpu in cause.gpus} - published for causes in by_node.values()]
    # We cannot tell whether a GPU that is not published would pass a selector, or which resource it would be.
    any_serves = all(one.takes_any_gpu for one in facts.options) and facts.plugin_resources.keys() <= {"nvidia.com/gpu"}
    if finding.outlook == "never" and max(map(len, away), default=0) < (finding.missing if any_serves else 1):
        return finding
    lines = abridged(f"node {name}: {cause.text}" for name, causes in by_node.items() for cause in causes)
    steps = abridged(cause.step for causes in by_node.values() for cause in causes if cause.step)
    gone, evidence = set[str]().union(*away), (*finding.evidence, *lines)
    # If nothing is published although some GPUs are there, the driver may be missing as well.
    has_driver = facts.pools or not facts.options or all(g.id in gone for v in views.values() for g in v.status.gpus)
    is_named = any(gpu in option.suspect for gpu in gone for option in facts.options)
    if finding.outlook == "never" and (is_named or (any_serves and has_driver)):
        return broken(*evidence, next="; or ".join(steps), outlook="wait")
    outlook = None if finding.outlook == "never" else finding.outlook
    return broken(*evidence, next="; or ".join((finding.next, *steps)), outlook=outlook)


def _causes(name: str, node: Node, view: NodeView | None) -> Iterator[_Cause]:
    repair = f"mend the fault that `gpuplug status --node {name}` shows"
    if view is None:
        if (unhealthy := condition(node.status.conditions, GPU_UNHEALTHY)).status == "True":
            yield _Cause(unhealthy.message, repair, frozenset({"an unknown GPU"}))
        return
    indexes = {gpu.id: gpu.index for gpu in view.status.gpus}

    def cause(atoms: tuple[str, ...], state: str, step: str) -> _Cause:
        gpus = [atom(one).gpu for one in atoms]
        return _Cause(f"GPU {listed(indexes.get(gpu, gpu) for gpu in gpus)} {state}", step, frozenset(gpus))

    if view.gone:
        yield _Cause(f"its agent is gone ({view.gone}), so what it reported may be old", "")
    for gpu in view.status.gpus:
        if health_of(gpu, view.status) == "unhealthy":
            yield cause((gpu.id,), f"is unhealthy: {gpu.fault or 'see its instances'}", repair)
    for hold in view.status.assignments:
        if hold.binding == Owner.HOLD and hold.state != "refused" and hold.atoms:
            yield cause(hold.atoms, _hold_text(hold), f"wait for the hold {hold.id} to end, or have it released")
    for release in (one for one in view.status.releases if one.source == Owner.HOLD):
        workload = f"the workload of the released hold {release.allocation}"
        yield cause(release.atoms, f"waits for {workload}", f"end {workload}")


def _hold_text(hold: AssignmentStatus) -> str:
    state = "cordoned" if hold.cordon else "held" if hold.state == "bound" else "awaited"
    end = f"for {duration_text(hold.expires_after)} from its bind" if hold.expires_after else "with no end"
    if hold.expires_at is not None:
        end = f"until {time_text(hold.expires_at)}"
    details = "; ".join(request_details(hold.requested_by, hold.request_reason))
    return f"is {state} by {hold.id} {end}" + (f" ({details})" if details else "")
