"""Checks what a deleted pod has left behind: reserved claims, and events."""

from collections.abc import Iterator

from deviceplugin.errors import GpuplugError
from deviceplugin.explain.report import Finding, broken, unknown, unread
from deviceplugin.explain.snapshot import Snapshot, known
from deviceplugin.model.evidence import Unknown

_LAST_EVENTS = 4


def check(snapshot: Snapshot) -> Iterator[Finding]:
    """Raises GpuplugError if nothing shows that there ever was such a pod."""
    name, events = snapshot.name, known(snapshot.events)
    claims = [one for one in known(snapshot.other_claims) if any(pod.name == name for pod in one.status.reserved_for)]
    if not (claims or events):
        remedy = "; ".join(("check its name and -n", *snapshot.unread))
        raise GpuplugError(f"there is no pod {name} in the namespace {snapshot.namespace}", remedy)
    for claim in claims:
        step = "if this lasts, check that kube-controller-manager runs: it frees the claims of deleted pods"
        yield broken(f"claim {claim.name} is still reserved for the pod", next=step)
    if isinstance(snapshot.other_claims, Unknown):
        yield unread(snapshot.other_claims)
    elif not claims:
        evidence = "no claim is reserved for the pod; whether its devices were unprepared shows only on its node"
        yield unknown(evidence, next="if it was deleted by force, see `gpuplug status` there")
    yield unknown(*map(str, events[-_LAST_EVENTS:]))
