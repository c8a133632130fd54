"""Runs the check of each boundary, in the order in which a pod's GPUs pass them, and puts the explanation together."""

from deviceplugin.explain import requests
from deviceplugin.explain.boundaries import allocation, classes, injection, prepare, publication, reference, unprepare
from deviceplugin.explain.core import ClaimEntry
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import AllocatedDevice, Boundary, Explanation, boundary, broken
from deviceplugin.explain.resource import Claim
from deviceplugin.explain.snapshot import Snapshot
from deviceplugin.explain.withheld import withheld_gpus
from deviceplugin.kube.resources import DeviceResult
from deviceplugin.model.claims import CLAIM_KIND, DRIVER, cdi_name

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
# A GPU that is held or unhealthy is not offered, which breaks one of these.
_SHORTAGES = ("publication", "allocation")
_NO_REQUEST = broken(
    "the pod asks for no GPU: it has no resourceClaims, and no container has a limit on nvidia.com/*",
    next="give a container a claim, or `resources: {limits: {nvidia.com/gpu: 1}}`, and create the pod again",
)


def explain_pod(snapshot: Snapshot) -> Explanation:
    devices: tuple[AllocatedDevice, ...] = ()
    if pod := snapshot.pod:
        facts = PodFacts(snapshot, pod)
        boundaries, devices = _check_boundaries(facts), _allocated_devices(facts)
        phase = "Terminating" if pod.metadata.deletion_timestamp else pod.status.phase
        status = f"{phase} on node {facts.node}" if facts.node else phase
    else:
        boundaries = [Boundary(name, "unknown", "the pod is gone") for name in _CHECKS if name != "unprepare"]
        boundaries.append(boundary("unprepare", list(unprepare.check_deleted_pod(snapshot))))
        status = "gone"
    eviction = snapshot.last_event("EvictedForHold", "EvictedForGpuMove")
    return Explanation(
        version=1,
        pod=f"{snapshot.namespace}/{snapshot.name}",
        status=status,
        evicted=str(eviction) if eviction else None,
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
        findings = list(check(facts))
        if name in _SHORTAGES and any(finding.state == "broken" for finding in findings):
            findings += withheld_gpus(facts)
        checked = boundary(name, findings)
        shown = not stopped or (name in _INDEPENDENT and checked.state == "broken")
        boundaries.append(checked if shown else Boundary(name))
        stopped = stopped or checked.state in ("broken", "waiting")
    return boundaries


def _allocated_devices(facts: PodFacts) -> tuple[AllocatedDevice, ...]:
    claims = facts.claims.items()
    return tuple(_describe(facts, entry, claim, result) for entry, claim in claims for result in claim.results)


def _describe(facts: PodFacts, entry: ClaimEntry, claim: Claim, result: DeviceResult) -> AllocatedDevice:
    """Collects all the names of an allocated device."""
    published = facts.published.get(result.key)
    attribute = published.attribute if published else lambda name: None
    # A GPU that is attached on demand may have its UUID only in the claim's status.
    data = claim.status_of(result).get("data")
    reported = data.get("uuid") if isinstance(data, dict) else None
    return AllocatedDevice(
        name=result.device,
        pool=result.pool,
        driver=result.driver,
        claim=claim.name,
        claim_uid=claim.metadata.uid,
        request=result.request,
        cdi_id=f"{CLAIM_KIND}={cdi_name(claim.metadata.uid, result.device)}" if result.driver == DRIVER else None,
        pci_address=attribute("resource.kubernetes.io/pciBusID"),
        uuid=reported if isinstance(reported, str) else attribute("uuid"),
        parent_uuid=attribute("parentUUID"),
        containers=requests.containers_using(facts.pod, entry, result.request),
    )
