"""What a claim's allocation means on this node, and whether it can have that now."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.dra.policy.config import STRATEGY_GATES, config_for
from deviceplugin.dra.policy.devices import Device
from deviceplugin.errors import GpuplugError
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import (
    DRIVER,
    Claim,
    MpsConfig,
    MpsDaemon,
    PreparedClaim,
    PreparedDevice,
    Result,
    is_placeholder,
)
from deviceplugin.model.evidence import Pod
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Ledger, Release
from deviceplugin.model.owners import Owner, Owners, units_of


class NotYetError(GpuplugError):
    """A refusal that may end within seconds. Prepare retries it, because the kubelet would wait more than a minute."""


def resolve(
    claim: Claim, devices: Mapping[str, Device], others: Collection[PreparedClaim], gates: Collection[str]
) -> PreparedClaim:
    """The record of a claim, unless its devices overlap with each other or with another claim's.

    `devices` are by pool/name.
    """
    found: list[PreparedDevice] = []
    for result in claim.results:
        if is_placeholder(result.device):
            remedy = f"let the DeviceClass select by the attribute `type`, as {DRIVER} does"
            raise GpuplugError(f"the claim was given {result.device}, which is no GPU", remedy)
        if result.address not in devices:
            raise NotYetError(f"this node has no device {result.address}", "delete the pod, to have it scheduled again")
        new = _device(claim, result, devices[result.address], others, gates)
        if twin := next((old for old in found if _clash(new, old)), None):
            raise GpuplugError(f"the claim was given both {twin.name} and {new.name}, which overlap", "ask for one")
        found.append(new)
    for other, new in itertools.product(others, found):
        if old := next((old for old in other.devices if _clash(new, old)), None):
            held = f"{new.name} is still held by claim {other.name}, which has {old.name} prepared"
            raise NotYetError(f"{held}; it is free once that claim's pods have ended")
    record = PreparedClaim(uid=claim.uid, name=claim.name, pods=claim.pods, devices=tuple(found))
    for new, other in itertools.product(record.owned, (record, *others)):
        if new.share and any(old.name == new.name and old.config != new.config for old in other.owned):
            differs = f"claim {other.name} shares {new.name} with another config"
            raise NotYetError(f"{differs}; claims on one device need equal ones")
    return record


def _device(
    claim: Claim, result: Result, device: Device, others: Collection[PreparedClaim], gates: Collection[str]
) -> PreparedDevice:
    plain = PreparedDevice(
        name=result.device,
        pool=result.pool,
        request=result.request,
        type=device.type,
        atom=str(device.atom),
        uuid=device.uuid,
    )
    plain = replace(plain, pci=device.pci, admin=result.admin, share=result.share)
    if not result.admin:
        group, config = config_for(claim, result.request, device.type, gates)
        if config.mps and result.share:
            problem = "MPS cannot go with consumable shares: a daemon serves one claim"
            raise GpuplugError(problem, "share one claim instead")
        return replace(plain, config=config, group=group, placement=device.placement)
    if device.uuid:
        return plain
    # Admin access to a MIG instance on demand gets the instance that another claim has made.
    if made := next((old for other in others for old in other.owned if old.name == device.name and old.uuid), None):
        return replace(plain, atom=made.atom, uuid=made.uuid)
    raise GpuplugError(f"admin access changes no hardware, and {device.name} would have to be made", "select a GPU")


def _clash(new: PreparedDevice, old: PreparedDevice) -> bool:
    if new.admin or old.admin or new.gpu != old.gpu or (new.name == old.name and new.share and old.share):
        return False
    if new.placement and old.placement:
        return not new.placement.slices.isdisjoint(old.placement.slices)
    if (new.placement or old.placement) and new.type == old.type:  # beside an instance that existed before
        return new.name == old.name
    return atom(new.atom).overlaps(atom(old.atom))


def needs_only_a_spec(record: PreparedClaim, owners: Owners) -> bool:
    """Whether the claim changes no hardware, and no move of its GPUs can end while it is being prepared.

    A move waits for the driver's acknowledgement, and the reconcile that gives it waits for the preparer's lock.
    """
    changes = any(d.placement or d.pci or d.config.mps or d.config.time_slice is not None for d in record.devices)
    return not changes and all(owners.may_offer(atom(device.atom)) for device in record.devices)


def is_prepared_as_allocated(record: PreparedClaim, claim: Claim) -> bool:
    """A claim that is freed and allocated again can get the same devices with another share, request or config."""
    prepared = {Result(d.request, d.pool, d.name, d.admin, d.share) for d in record.devices}
    if prepared != set(claim.results):
        return False
    try:  # A gate that was turned off since does not make the allocation another one.
        return all((d.group, d.config) == config_for(claim, d.request, d.type, STRATEGY_GATES) for d in record.owned)
    except GpuplugError:
        return False


def require_permission(
    record: PreparedClaim,
    ledger: Ledger | None,
    read_releases: Callable[[], tuple[Release, ...]],
    read_claim: Callable[[str], Claim | None],
    read_pods: Callable[[], Collection[Pod]],
) -> None:
    """Raises NotYetError unless every device of the record may go to the claim's pods.

    Only a call after the record is stored is proof. The agent marks a GPU as leaving first, and reads the checkpoint
    after, so either it sees the record or this check sees the mark.

    A GPU that is leaving may still go to a pod that was scheduled before, or a hold that waits for that pod would
    wait for ever. But the agent may be about to end the move, unless it is known to wait for this very pod. The agent
    finds claims through the node's pods, so a pod that has gone does not count, even if the claim still names it.
    """
    if ledger is None:
        raise NotYetError("there is no ledger, so DRA has no GPU", "run `gpuplug agent` on this node")
    owners = ledger.view(Owner.DRA)
    for device in record.devices:
        if not owners.may_inject(atom(device.atom)):
            raise NotYetError(f"{device.name} is not DRA's now, as `gpuplug status` shows", "delete the pod")
    listed = frozenset(map(atom, ledger.units))
    leaving = owners.leaving & {unit for device in record.owned for unit in units_of(atom(device.atom), listed)}
    if not leaving:
        return
    releases, claim = read_releases(), read_claim(record.name)
    reserved = claim.pods if claim and record.is_allocated_to(claim) else ()
    pods = {pod.uid for pod in read_pods() if pod.uid in reserved and not pod.ended}
    awaited = {atom(r.atoms[0]) for r in releases if r.source == Owner.DRA and any(h.uid in pods for h in r.holders)}
    if refused := sorted(map(str, leaving - awaited)):
        raise NotYetError(f"{refused[0]} is leaving DRA, as `gpuplug status` shows", "delete the pod")


def has_vanished(record: PreparedClaim, inventory: Inventory | None) -> bool:
    """A reset or a reload of the driver ends MIG instances, whose numbers and device nodes then go to others."""
    for device in record.devices:
        gpu = inventory.gpu(device.gpu) if inventory and device.type == "mig" else None
        if gpu and not gpu.fault and all(instance.uuid != device.uuid for instance in gpu.instances):
            return True
    return False


def mps_folder(record: PreparedClaim, device: PreparedDevice, mps_root: str) -> str:
    return f"{mps_root.rstrip('/')}/claim-{record.uid}-{device.group}"


def mps_daemons(record: PreparedClaim, mps_root: str) -> Iterator[MpsDaemon]:
    """One for each entry of the config. Call once every device exists."""
    groups: dict[tuple[str, MpsConfig], list[str]] = {}
    for device in record.devices:
        if device.config.mps and device.uuid:
            groups.setdefault((mps_folder(record, device, mps_root), device.config.mps), []).append(device.uuid)
    for (folder, config), uuids in groups.items():
        limits = dict.fromkeys(uuids, config.memory)
        names = {str(index): uuid for index, uuid in enumerate(uuids)} | {uuid: uuid for uuid in uuids}
        for key, limit in config.memory_by_device:
            if key not in names:
                allowed = f"allowed: {', '.join(names)}"
                raise GpuplugError(f"defaultPerDevicePinnedMemoryLimit names {key!r:.80}", allowed)
            limits[names[key]] = limit
        commands = [f"set_default_device_pinned_mem_limit {key} {size >> 20}M" for key, size in limits.items() if size]
        if config.thread_percentage is not None:
            commands.insert(0, f"set_default_active_thread_percentage {config.thread_percentage}")
        yield MpsDaemon(folder, tuple(uuids), tuple(commands), config.multi_user)
