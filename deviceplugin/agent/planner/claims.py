"""Which DRA claims lie on which atoms, and the tests for "free" that only DRA needs."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import API, CLAIMS, CLAIMS_FILE, NOT_ACKNOWLEDGED
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import PreparedClaim
from deviceplugin.model.evidence import Grant, Unknown, UsageSnapshot
from deviceplugin.model.owners import NOTHING, Owner, units_of
from deviceplugin.model.status import Blocker


class _Use(Struct, frozen=True):
    claim: str
    pods: tuple[str, ...]
    device: str
    atom: str | None  # None: a device of this node that cannot be placed
    prepared: bool


def prepared_claims(seen: Observation) -> tuple[PreparedClaim, ...]:
    return () if isinstance(seen.prepared, Unknown) else seen.prepared


def doubt_about_claims(seen: Observation) -> str | None:
    """Why the records cannot tell which GPUs were DRA's. One is stored before the ledger's last word on it."""
    if isinstance(seen.prepared, Unknown):
        return f"{seen.prepared.why}; `gpuplug dra` sets it aside once this node's pods that have claims have ended"
    for claim in (claim for claim in seen.prepared if claim.owned and not (claim.completed or claim.changes)):
        return f"claim {claim.name} is half prepared; a running `gpuplug dra` finishes or undoes that"
    return None


def _uses(seen: Observation) -> Iterator[_Use]:
    prepared = prepared_claims(seen)
    # The kubelet prepares a shared claim once, so its record lacks the pods that came later.
    names = Counter(claim.name for claim in prepared)
    running = [] if isinstance(seen.pods, Unknown) else [pod for pod in seen.pods.values() if pod.phase == "Running"]
    for record in prepared:
        later = (pod.uid for pod in running if record.name in pod.claims and names[record.name] == 1)
        pods = (*record.pods, *later)
        yield from (_Use(record.name, pods, device.name, device.atom, prepared=True) for device in record.owned)

    if seen.usage is None or isinstance(seen.usage.claims, Unknown):
        return
    offers = () if isinstance(seen.offers, Unknown) else seen.offers
    places = {address: place for offer in offers for address, place in offer.places.items()}
    # More exact for a MIG instance that was made on demand, which before that could be anywhere on its GPU.
    exact = {(record.uid, f"{d.pool}/{d.name}"): d.atom for record in prepared for d in record.devices}
    owners = seen.ledger.view(Owner.DRA) if seen.ledger else NOTHING
    for claim in seen.usage.claims:
        for result in (result for result in claim.results if not result.admin):
            place = exact.get((claim.uid, result.address)) or places.get(result.address)
            if place and not owners.may_inject(atom(place)) and (claim.uid, result.address) not in exact:
                continue  # Prepare refuses it, so to wait for its pod would be to wait for ever
            if place or result.pool == seen.capabilities.node:
                yield _Use(claim.name, claim.pods, result.device, place, (claim.uid, result.address) in exact)


def claim_grants(seen: Observation) -> list[Grant]:
    return [Grant(pod, use.atom) for use in _uses(seen) if use.atom for pod in use.pods]


def still_published(look: UsageSnapshot, offered: set[str]) -> Iterator[Blocker]:
    """A driver that is not running prepares nothing, and the kubelet soon removes its slices."""
    if isinstance(look.published, Unknown):
        yield Blocker(API, look.published.why)
    elif others := sorted(look.published - offered):
        yield Blocker(NOT_ACKNOWLEDGED, f"a ResourceSlice still offers {others[0]}")


def used_by_claims(unit: Atom, units: frozenset[Atom], seen: Observation, look: UsageSnapshot) -> Iterator[Blocker]:
    if isinstance(seen.prepared, Unknown):
        yield Blocker(CLAIMS_FILE, seen.prepared.why)
    if isinstance(look.claims, Unknown):
        yield Blocker(API, look.claims.why)
    for use in _uses(seen):
        if use.atom is None:
            yield Blocker(CLAIMS, f"claim {use.claim} has {use.device}, which no running `gpuplug dra` knows")
        elif unit in units_of(atom(use.atom), units):
            yield Blocker(CLAIMS, f"claim {use.claim} is {'prepared' if use.prepared else 'allocated'}")
