"""Evaluates node selectors, node affinity and taints, for pods and for devices."""

from collections.abc import Iterable

from deviceplugin.explain.core import Node, Pod, Taint
from deviceplugin.explain.resource import PublishedDevice
from deviceplugin.model.claims import Json


def why_excluded(pod: Pod, node: Node) -> str:
    """What keeps the pod off the node for good, or "". Kubernetes' own taints, as for a cordon, come and go."""
    if pod.spec.node_name:
        return "" if pod.spec.node_name == node.metadata.name else "spec.nodeName"
    if not pod.spec.node_selector.items() <= node.metadata.labels.items():
        return "the pod's nodeSelector"
    affinity = pod.spec.affinity.get("nodeAffinity", {})
    if not _selected(affinity.get("requiredDuringSchedulingIgnoredDuringExecution"), node):
        return "the pod's node affinity"
    lasting = (taint for taint in node.spec.taints if not taint.key.startswith("node.kubernetes.io/"))
    return f"the taint {taint}" if (taint := untolerated(lasting, pod.spec.tolerations)) else ""


def untolerated(taints: Iterable[Taint], tolerations: tuple[Json, ...]) -> Taint | None:
    blocking = (taint for taint in taints if taint.effect in ("NoSchedule", "NoExecute"))
    return next((taint for taint in blocking if not any(_covers(one, taint) for one in tolerations)), None)


def _covers(toleration: Json, taint: Taint) -> bool:
    same_value = toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.value
    return same_value and all(toleration.get(part, "") in ("", getattr(taint, part)) for part in ("key", "effect"))


def reaches(found: PublishedDevice, nodes: dict[str, Node]) -> bool:
    selector = found.slice.node_selector or found.device.node_selector
    return found.node in nodes if found.node else any(_selected(selector, node) for node in nodes.values())


def _selected(selector: Json | None, node: Node) -> bool:
    values = node.metadata.labels | {"metadata.name": node.metadata.name}
    terms = (selector or {}).get("nodeSelectorTerms", ())
    tests = ([meets(one, values) for one in (*t.get("matchExpressions", ()), *t.get("matchFields", ()))] for t in terms)
    return selector is None or any(results and all(results) for results in tests)


def meets(requirement: Json, labels: dict[str, str]) -> bool:
    operator: str = requirement["operator"]
    value, values = labels.get(requirement["key"]), requirement.get("values", ())
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        return int(value or "") > int(values[0]) if operator == "Gt" else int(value or "") < int(values[0])
    except (ValueError, IndexError):
        return False
