"""The boundaries in order."""

from deviceplugin.explain import (
    allocation,
    classes,
    devices,
    gone,
    injection,
    prepare,
    publication,
    reference,
    unprepare,
)
from deviceplugin.explain.case import Case, build
from deviceplugin.explain.core import Pod
from deviceplugin.explain.report import AllocatedDevice, Boundary, Explanation, boundary, broken
from deviceplugin.explain.snapshot import Snapshot

_CHECKS = {
    "publication": publication.check,
    "class": classes.check,
    "allocation": allocation.check,
    "prepare": prepare.check,
    "injection": injection.check,
    "reference": reference.check,
    "unprepare": unprepare.check,
}
# A fault here does not follow from an earlier one, so it is shown as well.
_INDEPENDENT = ("reference", "unprepare")
_NO_REQUEST = broken(
    "the pod asks for no GPU: it has no resourceClaims, and no container has a limit on nvidia.com/*",
    next="give a container a claim, or `resources: {limits: {nvidia.com/gpu: 1}}`, and create the pod anew",
)


def walk(seen: Snapshot) -> Explanation:
    if seen.pod is None:
        earlier = [Boundary(name, "unknown", "the pod is gone") for name in _CHECKS if name != "unprepare"]
        return _explanation(seen, "gone", [*earlier, boundary("unprepare", gone.release(seen))])
    case = build(seen, seen.pod)
    if case.uses_dra or case.counted:
        boundaries = _boundaries(case)
    else:
        boundaries = [boundary(name, [_NO_REQUEST] if name == "reference" else []) for name in _CHECKS]
    return _explanation(seen, _status(seen.pod), boundaries, devices.allocated(case))


def _boundaries(case: Case) -> list[Boundary]:
    boundaries, stopped = [], False
    for name, check in _CHECKS.items():
        found = boundary(name, list(check(case)))
        shown = not stopped or (name in _INDEPENDENT and found.state == "broken")
        boundaries.append(found if shown else Boundary(name))
        stopped = stopped or found.state in ("broken", "waiting")
    return boundaries


def _status(pod: Pod) -> str:
    phase = "Terminating" if pod.metadata.deletion_timestamp else pod.status.phase
    return f"{phase} on node {pod.spec.node_name}" if pod.spec.node_name else phase


def _explanation(
    seen: Snapshot, status: str, boundaries: list[Boundary], allocated: tuple[AllocatedDevice, ...] = ()
) -> Explanation:
    first = next((one.name for one in boundaries if one.state == "broken"), None)
    return Explanation(
        version=1,
        pod=f"{seen.namespace}/{seen.name}",
        status=status,
        first_broken=first,
        boundaries=tuple(boundaries),
        devices=allocated,
        unread=seen.unread,
    )
