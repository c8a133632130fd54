"""Each allocated device under all its names."""

from deviceplugin.explain import requests as demand
from deviceplugin.explain.case import Case
from deviceplugin.explain.report import AllocatedDevice
from deviceplugin.explain.resource import Claim, Result
from deviceplugin.model.claims import CLAIM_KIND, DRIVER, cdi_name


def allocated(case: Case) -> tuple[AllocatedDevice, ...]:
    return tuple(_named(case, entry, claim, result) for entry, claim in case.claims for result in claim.results)


def _named(case: Case, entry: demand.Entry, claim: Claim, result: Result) -> AllocatedDevice:
    found, data, uid = case.published(result.key), claim.status_of(result).data, claim.metadata.uid
    # A GPU that is attached on demand may have its UUID only in the claim's status.
    reported = data.get("uuid") if isinstance(data, dict) else None
    return AllocatedDevice(
        name=result.device,
        pool=result.pool,
        driver=result.driver,
        claim=claim.name,
        claim_uid=uid,
        request=result.request,
        cdi_id=f"{CLAIM_KIND}={cdi_name(uid, result.device)}" if result.driver == DRIVER else None,
        pci_address=found.attribute("resource.kubernetes.io/pciBusID") if found else None,
        uuid=reported if isinstance(reported, str) else found.attribute("uuid") if found else None,
        parent_uuid=found.attribute("parentUUID") if found else None,
        containers=demand.users(case.pod, entry, result.request),
    )
