"""What a claim's allocation means on this node, and whether it can have that now."""

from collections.abc import Collection, Iterator, Mapping

from msgspec.structs import replace

from deviceplugin.dra.policy.config import config_for
from deviceplugin.dra.policy.devices import Device
from deviceplugin.errors import GpuplugError
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import Claim, MpsConfig, MpsDaemon, PreparedClaim, PreparedDevice, Result


class NotYetError(GpuplugError):
    """May well pass within seconds, while the kubelet would try again only after more than a minute."""


def resolve(
    claim: Claim, devices: Mapping[str, Device], others: Collection[PreparedClaim], gates: Collection[str]
) -> PreparedClaim:
    """`devices` are by pool/name."""
    found: list[PreparedDevice] = []
    for result in claim.results:
        if result.address not in devices:
            raise NotYetError(f"this node has no device {result.address}", "delete the pod, to have it scheduled anew")
        new = _device(claim, result, devices[result.address], others, gates)
        for twin in (old for old in found if _clash(new, old)):
            raise GpuplugError(f"the claim was given both {twin.name} and {new.name}, which overlap", "ask for one")
        found.append(new)
    for other in others:
        for new, old in ((new, old) for new in found for old in other.devices if _clash(new, old)):
            held = f"{new.name} is still held by claim {other.name}, which has {old.name} prepared"
            raise NotYetError(f"{held}", "it is free once that claim's pods have ended")
    shared = [(claim.name, old) for old in found] + [(other.name, old) for other in others for old in other.owned]
    for new in (new for new in found if new.share and not new.admin):
        for name in (
            name for name, old in shared if old.name == new.name and not old.admin and old.config != new.config
        ):
            raise NotYetError(
                f"claim {name} shares {new.name} with another config", "claims on one device need equal ones"
            )
    return PreparedClaim(uid=claim.uid, name=claim.name, pods=claim.pods, devices=tuple(found))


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
            raise GpuplugError(
                "MPS cannot go with consumable shares: a daemon serves one claim", "share one claim instead"
            )
        return replace(plain, config=config, group=group, placement=device.placement)
    if device.uuid:
        return plain
    for made in (old for other in others for old in other.owned if old.name == device.name and old.uuid):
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


def has_allocation(record: PreparedClaim, claim: Claim | None) -> bool:
    """A claim that is not from a template keeps its UID when it is freed and allocated anew."""
    given = {result.address for result in claim.results} if claim and claim.uid == record.uid else set()
    return given == {f"{device.pool}/{device.name}" for device in record.devices}


def with_pods_of(record: PreparedClaim, claim: Claim | None) -> PreparedClaim:
    """The kubelet gives later pods its stored answer, even under a new allocation, and earlier ones may still run."""
    later = claim.pods if claim and claim.uid == record.uid else ()
    return replace(record, pods=tuple(dict.fromkeys((*record.pods, *later))))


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
                raise GpuplugError(
                    f"defaultPerDevicePinnedMemoryLimit names {key!r:.80}", f"allowed: {', '.join(names)}"
                )
            limits[names[key]] = limit
        commands = [
            f"set_default_device_pinned_mem_limit {uuid} {size >> 20}M" for uuid, size in limits.items() if size
        ]
        if config.thread_percentage is not None:
            commands.insert(0, f"set_default_active_thread_percentage {config.thread_percentage}")
        yield MpsDaemon(folder, tuple(uuids), tuple(commands), config.multi_user)
