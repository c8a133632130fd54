"""Runs the check of each boundary, in the order in which a pod's GPUs pass them."""

from deviceplugin.explain import deleted_pod
from deviceplugin.explain.boundaries import allocation, classes, injection, prepare, publication, reference, unprepare
from deviceplugin.explain.devices import allocated_devices
from deviceplugin.explain.facts import PodFacts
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
# A failure at these boundaries does not follow from an earlier one, so it is shown as well.
_INDEPENDENT = ("reference", "unprepare")
_NO_REQUEST = broken(
    "the pod asks for no GPU: it has no resourceClaims, and no container has a limit on nvidia.com/*",
    next="give a container a claim, or `resources: {limits: {nvidia.com/gpu: 1}}`, and create the pod again",
)


def explain_pod(snapshot: Snapshot) -> Explanation:
    devices: tuple[AllocatedDevice, ...] = ()
    if pod := snapshot.pod:
        facts = PodFacts(snapshot, pod)
        boundaries, devices = _check_boundaries(facts), allocated_devices(facts)
        phase = "Terminating" if pod.metadata.deletion_timestamp else pod.status.phase
        status = f"{phase} on node {facts.node}" if facts.node else phase
    else:
        boundaries = [Boundary(name, "unknown", "the pod is gone") for name in _CHECKS if name != "unprepare"]
        boundaries.append(boundary("unprepare", list(deleted_pod.check(snapshot))))
        status = "gone"
    return Explanation(
        version=1,
        pod=f"{snapshot.namespace}/{snapshot.name}",
        status=status,
        first_broken=next((one.name for one in boundaries if one.state == "broken"), None),
        boundaries=tuple(boundaries),
        devices=devices,
        unread=snapshot.unread,
    )


def _check_boundaries(facts: PodFacts) -> list[Boundary]:
    if not (facts.uses_dra or facts.plugin_resources):
        return [boundary(name, [_NO_REQUEST] if name == "reference" else []) for name in _CHECKS]
    boundaries, stopped = [], False
    for name, check in _CHECKS.items():
        checked = boundary(name, list(check(facts)))
        shown = not stopped or (name in _INDEPENDENT and checked.state == "broken")
        boundaries.append(checked if shown else Boundary(name))
        stopped = stopped or checked.state in ("broken", "waiting")
    return boundaries
