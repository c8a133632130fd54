"""Reads the claims that have fabric GPUs, and writes their binding conditions."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.fabric.types import FAILED, READY, AllocatedDevice, Condition
from deviceplugin.kube.client import ApiError, Client, PartialObject, timestamp
from deviceplugin.kube.resources import GROUP, ClaimObject, DeviceResult, claim_path, device_key
from deviceplugin.model.claims import DRIVER, Json

_PATH = f"{GROUP}/resourceclaims"
_TRIES = 3
_LIST_SECONDS = 30  # for each page


class FabricClaim(Struct, frozen=True):
    """A claim, with only its fabric GPUs."""

    uid: str
    devices: tuple[AllocatedDevice, ...]


def _condition(found: ClaimObject, result: DeviceResult) -> Condition | None:
    """The one of our conditions that counts: a true one before a false one, and FAILED before READY."""
    ours = (
        Condition(c["type"], c.get("status") == "True", c.get("reason", ""), c.get("message", ""))
        for c in found.status_of(result).get("conditions") or ()
        if c.get("type") in (READY, FAILED)
    )
    return max(ours, key=lambda c: (c.status, c.type == FAILED), default=None)


def _fabric_claim(found: ClaimObject) -> FabricClaim:
    allocation = found.allocation
    devices = tuple(
        AllocatedDevice(
            claim=found.name,
            uid=found.metadata.uid,
            node=allocation.node,
            allocated_at=allocation.allocation_timestamp.timestamp() if allocation.allocation_timestamp else None,
            pool=result.pool,
            device=result.device,
            admin=bool(result.admin_access),
            condition=_condition(found, result),
        )
        for result in found.results
        if result.driver == DRIVER and READY in result.binding_conditions and allocation.node
    )
    return FabricClaim(found.metadata.uid, devices)


class FabricClaims:
    """The claims of the whole cluster, because claims cannot be selected by device."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def all(self) -> tuple[dict[str, FabricClaim], str]:
        found, version = self._client.items(_PATH, ClaimObject, seconds=_LIST_SECONDS)
        return {claim.uid: claim for claim in map(_fabric_claim, found) if claim.devices}, version

    def newest_version(self) -> str:
        """The version that a list would have now, at the cost of one claim."""
        return self._client.request("GET", _PATH, PartialObject, params={"limit": "1"}).metadata.resource_version

    def changes(self, version: str, seconds: int | None = None) -> Iterator[tuple[str, FabricClaim, str]]:
        """A claim without a fabric GPU counts as deleted, so that the cluster's other claims cost nothing."""
        for change, found, new_version in self._client.changes(_PATH, ClaimObject, None, version, seconds=seconds):
            claim = _fabric_claim(found)
            yield change if claim.devices or change == "BOOKMARK" else "DELETED", claim, new_version

    def set_condition(self, device: AllocatedDevice, condition: Condition, uuid: str | None) -> None:
        """Writes only to the very allocation of `device`: on a later one, Ready would bind a pod that has no GPU."""
        for tries_left in reversed(range(_TRIES)):
            if (found := self._client.find(claim_path(device.claim), ClaimObject)) is None:
                return
            same = [d for d in _fabric_claim(found).devices if replace(d, condition=device.condition) == device]
            if not same or same[0].ready or same[0].failed or same[0].condition == condition:
                return
            others = [one for one in found.status.devices if device_key(one) != (DRIVER, device.pool, device.device)]
            status = {"devices": [*others, _status_entry(device, condition, uuid)]}
            patch = {"metadata": {"resourceVersion": found.metadata.resource_version}, "status": status}
            try:
                self._client.patch(f"{claim_path(device.claim)}/status", patch)
                return
            except ApiError as error:
                if error.code not in (404, 409) or not tries_left:
                    raise


def _status_entry(device: AllocatedDevice, condition: Condition, uuid: str | None) -> Json:
    fields = {"type": condition.type, "status": str(condition.status), "reason": condition.reason}
    fields |= {"message": condition.message[:1000], "lastTransitionTime": timestamp()}
    entry: Json = {"driver": DRIVER, "pool": device.pool, "device": device.device, "conditions": [fields]}
    return entry | {"data": {"uuid": uuid}} if uuid else entry
