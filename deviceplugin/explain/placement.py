"""Evaluates node selectors and node affinity, for pods and for devices."""

from deviceplugin.explain.core import Node, NodeSelector, Pod, Requirement, Term


def may_run_on(pod: Pod, node: Node) -> bool:
    if pod.spec.node_name:
        return pod.spec.node_name == node.metadata.name
    labelled = pod.spec.node_selector.items() <= node.metadata.labels.items()
    return labelled and selected(pod.spec.affinity.node_affinity.required, node)


def selected(selector: NodeSelector | None, node: Node) -> bool:
    return selector is None or any(_fits(term, node) for term in selector.node_selector_terms or ())


def _fits(term: Term, node: Node) -> bool:
    tests = [_meets(one, node.metadata.labels.get(one.key)) for one in term.match_expressions]
    tests += [_meets(one, node.metadata.name) for one in term.match_fields]
    return bool(tests) and all(tests)


def _meets(requirement: Requirement, value: str | None) -> bool:
    if requirement.operator in ("In", "NotIn"):
        return (value in requirement.values) == (requirement.operator == "In")
    if requirement.operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (requirement.operator == "Exists")
    try:
        number, bound = int(value or ""), int(requirement.values[0])
    except (ValueError, IndexError):
        return False
    return number > bound if requirement.operator == "Gt" else number < bound
