"""What can still be said of a pod that no longer exists."""

from deviceplugin.errors import GpuplugError
from deviceplugin.explain.report import Finding, broken, unknown, unread
from deviceplugin.explain.resource import Claim
from deviceplugin.explain.snapshot import Snapshot, Unknown, known

_LAST_EVENTS = 4


def left_behind(seen: Snapshot) -> tuple[Claim, ...]:
    claims = known(seen.other_claims)
    return tuple(claim for claim in claims if any(user.name == seen.name for user in claim.status.reserved_for))


def release(seen: Snapshot) -> list[Finding]:
    """Raises if nothing shows that there ever was such a pod."""
    claims, events = left_behind(seen), known(seen.events)
    if not (claims or events):
        missing = f"there is no pod {seen.name} in the namespace {seen.namespace}; check its name and -n"
        raise GpuplugError("; ".join((missing, *seen.unread)))
    findings = [
        broken(
            f"claim {claim.name} is still reserved for the pod",
            next="if this lasts, check that kube-controller-manager runs: it frees the claims of deleted pods",
        )
        for claim in claims
    ]
    if isinstance(seen.other_claims, Unknown):
        findings.append(unread(seen.other_claims))
    elif not claims:
        findings.append(
            unknown(
                "no claim is reserved for the pod; whether its devices were unprepared shows only on its node",
                next="if it was deleted by force, see `gpuplug status` there",
            )
        )
    return [*findings, unknown(*map(str, events[-_LAST_EVENTS:]))]
