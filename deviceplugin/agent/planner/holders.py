"""Which units a device ID lies on, and so which pods hold a unit."""

from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.agent.planner.claims import claim_grants
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.model.atoms import Atom, atom_of
from deviceplugin.model.evidence import Grant, Pod, Pods, Unknown
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Holder
from deviceplugin.model.owners import units_of


def lies_on(device_id: str, unit: Atom, units: frozenset[Atom], inventory: Inventory | None) -> bool:
    placed = atom_of(device_id, inventory)
    return placed is not None and unit in units_of(placed, units)


def may_lie_on(device_id: str, unit: Atom, inventory: Inventory | None) -> bool:
    """An ID that cannot be placed could be on any GPU, except a MIG one on a GPU known to have no MIG."""
    if atom_of(device_id, inventory):
        return False
    gpu = inventory.gpu(unit.gpu) if inventory else None
    return not (device_id.startswith("MIG-") and gpu and not gpu.mig_enabled and not gpu.fault)


def is_active(uid: str, pods: Pods) -> bool:
    return isinstance(pods, Unknown) or (uid in pods and not pods[uid].ended)


def by_name(pods: Pods) -> dict[str, Pod]:
    return {} if isinstance(pods, Unknown) else {pod.name: pod for pod in pods.values()}


def grants_by_uid(seen: Observation) -> list[Grant]:
    """The checkpoint names too many holders and pod-resources too few, so both count.

    Pod-resources has only names, and the pod of that name may by now be a successor on another GPU. So it
    speaks only for pods that have started, and of which the checkpoint says nothing.
    """
    grants = [] if isinstance(seen.checkpoint, Unknown) else list(seen.checkpoint.grants)
    if seen.usage and not isinstance(seen.usage.pod_resources, Unknown):
        known = {grant.pod for grant in grants}
        named = {n: pod for n, pod in by_name(seen.pods).items() if pod.phase != "Pending" and pod.uid not in known}
        listed = seen.usage.pod_resources.grants
        grants += [Grant(named[grant.pod].uid, grant.device_id) for grant in listed if grant.pod in named]
    return grants + claim_grants(seen)


def holders_of(
    unit: Atom, units: frozenset[Atom], seen: Observation, remembered: Iterable[Holder] = ()
) -> tuple[Holder, ...]:
    def elsewhere(device_id: str) -> bool:
        return atom_of(device_id, seen.inventory) is not None and not lies_on(device_id, unit, units, seen.inventory)

    # A GPU's record may have been made before an instance got an entry of its own, which splits its holders.
    found = {h.uid: h for h in remembered if not (h.devices and all(map(elsewhere, h.devices)))}
    for grant in grants_by_uid(seen):
        if lies_on(grant.device_id, unit, units, seen.inventory):
            holder = found.get(grant.pod, Holder(grant.pod))
            found[grant.pod] = replace(holder, devices=tuple(sorted({*holder.devices, grant.device_id})))
    pods = {} if isinstance(seen.pods, Unknown) else seen.pods
    return tuple(replace(found[uid], name=pods[uid].name) if uid in pods else found[uid] for uid in sorted(found))
