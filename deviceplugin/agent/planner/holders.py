"""Which units a device ID lies on, and so which pods hold a unit."""

from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.agent.planner.claims import claim_grants
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.model.atoms import Atom, atom_of
from deviceplugin.model.evidence import Grant, Pod, Pods, Unknown, known_or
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
    """While the pods are unknown, every one counts as active."""
    return isinstance(pods, Unknown) or (uid in pods and not pods[uid].ended)


def pods_by_name(pods: Pods) -> dict[str, Pod]:
    return {pod.name: pod for pod in known_or(pods, {}).values()}


def grants_by_uid(observed: Observation) -> list[Grant]:
    """Which pod was given which device, by the kubelet's checkpoint, pod-resources and the claims together.

    Pod-resources has only names, and the pod of that name may by now be a successor on another GPU. So it counts only
    for pods that have started, and that the checkpoint does not list.
    """
    grants = [] if isinstance(observed.checkpoint, Unknown) else list(observed.checkpoint.grants)
    if observed.usage and not isinstance(observed.usage.pod_resources, Unknown):
        known = {grant.pod for grant in grants}
        uids = {n: p.uid for n, p in pods_by_name(observed.pods).items() if p.phase != "Pending" and p.uid not in known}
        listed = observed.usage.pod_resources.grants
        grants += [Grant(uids[grant.pod], grant.device_id) for grant in listed if grant.pod in uids]
    return grants + claim_grants(observed)


def holders_of(
    unit: Atom, units: frozenset[Atom], observed: Observation, remembered: Iterable[Holder] = ()
) -> tuple[Holder, ...]:
    """The pods that were given the unit, whether or not they have ended."""

    def elsewhere(device_id: str) -> bool:
        placed = atom_of(device_id, observed.inventory)
        return placed is not None and unit not in units_of(placed, units)

    # A GPU's release may have remembered its holders before one of its instances became a unit of its own.
    found = {h.uid: h for h in remembered if not (h.devices and all(map(elsewhere, h.devices)))}
    for grant in grants_by_uid(observed):
        if lies_on(grant.device_id, unit, units, observed.inventory):
            holder = found.get(grant.pod, Holder(grant.pod))
            found[grant.pod] = replace(holder, devices=tuple(sorted({*holder.devices, grant.device_id})))
    pods = known_or(observed.pods, {})
    return tuple(replace(found[uid], name=pods[uid].name) if uid in pods else found[uid] for uid in sorted(found))
