"""Which DRA claims lie on which atoms: their part of the evidence for "free"."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import API, CLAIMS, CLAIMS_FILE
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import is_placeholder
from deviceplugin.model.evidence import Grant, Unknown, UsageSnapshot, known_or
from deviceplugin.model.owners import NOTHING, Owner, units_of
from deviceplugin.model.status import Blocker


class _ClaimedDevice(Struct, frozen=True):
    claim: str
    pods: tuple[str, ...]  # UIDs
    name: str
    atom: str | None  # None for a device of this node that no offer names
    prepared: bool


def claims_error(observed: Observation) -> str | None:
    """Why the DRA driver's checkpoint cannot show which units were DRA's, so that a lost ledger cannot be rebuilt yet.

    The driver stores a claim before its last check of the ledger. So a half-prepared claim may name another's unit.
    """
    if isinstance(observed.prepared, Unknown):
        return f"{observed.prepared.why}; `gpuplug dra` sets it aside once this node's pods that have claims have ended"
    for claim in observed.prepared:
        if claim.owned and not (claim.completed or claim.changes):
            return f"claim {claim.name} is half prepared; a running `gpuplug dra` finishes or undoes that"
    return None


def claim_grants(observed: Observation) -> list[Grant]:
    devices = _claimed_devices(observed)
    return [Grant(pod, device.atom, claim=device.claim) for device in devices if device.atom for pod in device.pods]


def used_by_claims(
    unit: Atom, units: frozenset[Atom], observed: Observation, usage: UsageSnapshot
) -> Iterator[Blocker]:
    if isinstance(observed.prepared, Unknown):
        yield Blocker(CLAIMS_FILE, observed.prepared.why)
    if isinstance(usage.claims, Unknown):
        yield Blocker(API, usage.claims.why)
    for device in _claimed_devices(observed):
        if device.atom is None:
            yield Blocker(CLAIMS, f"claim {device.claim} has {device.name}, which no running `gpuplug dra` knows")
        elif unit in units_of(atom(device.atom), units):
            yield Blocker(CLAIMS, f"claim {device.claim} is {'prepared' if device.prepared else 'allocated'}")


def _claimed_devices(observed: Observation) -> Iterator[_ClaimedDevice]:
    """The devices of the claims in the DRA driver's checkpoint, and then of those that the API server shows."""
    prepared = known_or(observed.prepared, ())
    # The kubelet prepares a shared claim once, so the checkpoint lacks the pods that came later.
    names = Counter(claim.name for claim in prepared)
    running = [pod for pod in known_or(observed.pods, {}).values() if pod.phase == "Running"]
    for record in prepared:
        later = (pod.uid for pod in running if record.name in pod.claims and names[record.name] == 1)
        pods = (*record.pods, *later)
        yield from (_ClaimedDevice(record.name, pods, d.name, d.atom, prepared=True) for d in record.owned)

    if observed.usage is None or isinstance(observed.usage.claims, Unknown):
        return
    places = {address: place for offer in known_or(observed.offers, ()) for address, place in offer.places.items()}
    # These are more exact for a MIG instance that is made on demand, which an offer can only place on its GPU.
    prepared_places = {(record.uid, f"{d.pool}/{d.name}"): d.atom for record in prepared for d in record.devices}
    owners = observed.ledger.view(Owner.DRA) if observed.ledger else NOTHING
    for claim in observed.usage.claims:
        for result in claim.results:
            if result.admin or is_placeholder(result.device):  # A placeholder lies on no GPU.
                continue
            prepared_place = prepared_places.get((claim.uid, result.address))
            place = prepared_place or places.get(result.address)
            if place and not prepared_place and not owners.may_inject(atom(place)):
                continue  # The driver will refuse to prepare it, so a wait for its pod would never end.
            if place or result.pool == observed.capabilities.node:
                yield _ClaimedDevice(claim.name, claim.pods, result.device, place, prepared=bool(prepared_place))
