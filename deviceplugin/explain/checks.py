"""Runs the check of each boundary, in the order in which a pod's GPUs pass them, and puts the explanation together."""

from datetime import datetime

from deviceplugin.errors import GpuplugError
from deviceplugin.explain.boundaries import allocation, classes, injection, prepare, publication, reference, unprepare
from deviceplugin.explain.core import ClaimEntry
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.observe import observe
from deviceplugin.explain.report import AllocatedDevice, Boundary, Explanation, boundary, broken
from deviceplugin.explain.resource import Claim
from deviceplugin.explain.targets import find_pod
from deviceplugin.explain.withheld import with_withheld_gpus
from deviceplugin.kube.client import ApiError, Client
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
_INDEPENDENT = ("class", "reference", "unprepare")
_NO_REQUEST = broken(
    "the pod asks for no GPU: it has no resourceClaims, and no container has a limit on nvidia.com/*",
    next="give a container a claim, or `resources: {limits: {nvidia.com/gpu: 1}}`, and create the pod again",
)


def explain_target(client: Client, namespace: str, kind: str, name: str, now: datetime) -> Explanation:
    try:
        pod = find_pod(client, namespace, kind, name)
    except ApiError as error:
        rights = "get pods" if kind == "pod" else "list pods" if kind == "claim" else f"get {kind}s and list pods"
        remedy = f"ask for the right to {rights} there" if error.code == 403 else "check the kubeconfig and its context"
        raise GpuplugError(f"cannot read {kind} {namespace}/{name}: {error}", remedy) from error
    snapshot = observe(client, namespace, pod.metadata.name if pod else name, pod, now)
    if pod:
        facts = PodFacts(snapshot, pod)
        boundaries, warnings = _check_boundaries(facts), list(reference.unused_configs(facts))
        devices = [_describe(facts, entry, claim, r) for entry, claim in facts.claims.items() for r in claim.results]
        phase = "Terminating" if pod.metadata.deletion_timestamp else pod.status.phase
        status = f"{phase} on node {facts.node}" if facts.node else phase
    else:
        boundaries = [Boundary(name, "unknown", "the pod is gone") for name in _CHECKS if name != "unprepare"]
        boundaries.append(boundary("unprepare", list(unprepare.check_deleted_pod(snapshot))))
        status, devices, warnings = "gone", [], []
    eviction = snapshot.last_event("EvictedForHold", "EvictedForGpuMove")
    return Explanation(
        version=1,
        pod=f"{namespace}/{snapshot.name}" if snapshot.name else None,
        status=status if snapshot.name else "no pod uses it",
        evicted=str(eviction) if eviction else None,
        first_broken=next((one.name for one in boundaries if one.state == "broken"), None),
        boundaries=tuple(boundaries),
        devices=tuple(devices),
        warnings=tuple(warnings),
        unread=snapshot.unread,
    )


def _check_boundaries(facts: PodFacts) -> list[Boundary]:
    if not (facts.uses_dra or facts.plugin_resources):
        return [boundary(name, [_NO_REQUEST] if name == "reference" else []) for name in _CHECKS]
    boundaries, stopped = [], False
    for name, check in _CHECKS.items():
        checked = boundary(name, [with_withheld_gpus(facts, one) if one.missing else one for one in check(facts)])
        shown = not stopped or (name in _INDEPENDENT and checked.state == "broken")
        boundaries.append(checked if shown else Boundary(name))
        # A pod keeps a GPU that fails, and goes on to the later boundaries with it.
        stopped = stopped or (checked.state in ("broken", "waiting") and not (facts.node and name == "publication"))
    return boundaries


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
        containers=facts.pod.containers_using(entry, result.request),
    )
