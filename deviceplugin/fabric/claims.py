"""The claims that have fabric GPUs, and their conditions."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.fabric.types import FAILED, READY, Condition, Demand
from deviceplugin.kube.client import ApiError, Client, timestamp
from deviceplugin.kube.resources import GROUP, ClaimObject, claim_path
from deviceplugin.model.claims import DRIVER, Json

_PATH = f"{GROUP}/resourceclaims"
_TRIES = 3


class Demanding(Struct, frozen=True):
    uid: str
    demands: tuple[Demand, ...]


def _is_about(entry: Json, pool: str, device: str) -> bool:
    return (entry.get("driver"), entry.get("pool"), entry.get("device")) == (DRIVER, pool, device)


def _demanding(found: ClaimObject) -> Demanding:
    allocation, demands = found.status.allocation, []
    for result in (r for r in allocation.devices.results if r.driver == DRIVER and READY in r.binding_conditions):
        entries = (entry for entry in found.status.devices if _is_about(entry, result.pool, result.device))
        ours = [
            Condition(c["type"], c.get("status") == "True", c.get("reason", ""), c.get("message", ""))
            for entry in entries
            for c in entry.get("conditions") or ()
            if c.get("type") in (READY, FAILED)
        ]
        when = allocation.allocation_timestamp
        condition = max(ours, key=lambda c: (c.status, c.type == FAILED), default=None)
        demands.append(
            Demand(
                claim=found.name,
                uid=found.metadata.uid,
                node=allocation.node or "",
                allocated_at=when.timestamp() if when else None,
                pool=result.pool,
                device=result.device,
                admin=bool(result.admin_access),
                condition=condition,
            )
        )
    return Demanding(found.metadata.uid, tuple(demand for demand in demands if demand.node))


class Demands:
    def __init__(self, client: Client) -> None:
        self._client = client

    def all(self) -> tuple[dict[str, Demanding], str]:
        found, version = self._client.items(_PATH, ClaimObject)
        return {one.uid: one for one in map(_demanding, found) if one.demands}, version

    def changes(self, version: str) -> Iterator[tuple[str, Demanding, str]]:
        """A claim without demands counts as deleted, so that the cluster's other claims cost nothing."""
        for change, found, seen in self._client.changes(_PATH, ClaimObject, None, version):
            one = _demanding(found)
            yield change if one.demands or change == "BOOKMARK" else "DELETED", one, seen

    def tell(self, demand: Demand, condition: Condition, uuid: str | None) -> None:
        """Writes only to the very allocation of `demand`: on a later one, Ready would bind a pod that has no GPU."""
        path = claim_path(demand.claim)
        for tries_left in reversed(range(_TRIES)):
            found = self._client.find(path, ClaimObject)
            same = [
                d
                for d in (_demanding(found).demands if found else ())
                if replace(d, condition=demand.condition) == demand
            ]
            if found is None or not same or same[0].ready or same[0].failed or same[0].condition == condition:
                return
            said = {"type": condition.type, "status": str(condition.status), "reason": condition.reason}
            said |= {"message": condition.message[:1000], "lastTransitionTime": timestamp()}
            entry: Json = {"driver": DRIVER, "pool": demand.pool, "device": demand.device, "conditions": [said]}
            others = [other for other in found.status.devices if not _is_about(other, demand.pool, demand.device)]
            status = {"devices": [*others, entry | ({"data": {"uuid": uuid}} if uuid else {})]}
            try:
                self._client.patch(
                    f"{path}/status",
                    {"metadata": {"resourceVersion": found.metadata.resource_version}, "status": status},
                )
            except ApiError as error:
                if error.code not in (404, 409) or not tries_left:
                    raise
            else:
                return
