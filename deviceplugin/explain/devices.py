"""Collects all the names of each allocated device."""

from deviceplugin.explain import requests
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import AllocatedDevice
from deviceplugin.explain.resource import Claim, Result
from deviceplugin.model.claims import CLAIM_KIND, DRIVER, cdi_name


def allocated_devices(facts: PodFacts) -> tuple[AllocatedDevice, ...]:
    claims = facts.claims.items()
    return tuple(_describe(facts, entry, claim, result) for entry, claim in claims for result in claim.results)


def _describe(facts: PodFacts, entry: requests.ClaimEntry, claim: Claim, result: Result) -> AllocatedDevice:
    published = facts.published.get(result.key)
    attribute = published.attribute if published else lambda name: None
    # A GPU that is attached on demand may have its UUID only in the claim's status.
    data = claim.status_of(result).data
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
