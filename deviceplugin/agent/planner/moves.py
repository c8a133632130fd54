"""Units leaving a front end (`kubernetes` or `dra`), and coming to one.

    front end --wanted elsewhere--> leaving --acknowledged, free twice--> none <--> hold
         ^-----------wanted back-------'                                   |
         '--------------wanted, and no hold's workload is left-------------'

The record of a move is on disk before the ledger shows it, and is dropped after the ledger has ended it.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner import free, reasons
from deviceplugin.agent.planner.claims import prepared_claims, used_by_claims
from deviceplugin.agent.planner.draft import CONFIRMING, Draft
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import MigPartition
from deviceplugin.model.evidence import Unknown, UsageSnapshot
from deviceplugin.model.ledger import Allocation, Holder, OwnerRecord, Release
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.model.status import MPS_RUNNING, Blocker

ROUND_GAP = 1.0  # also covers an Allocate that is answered and not yet recorded
MARKED = Blocker(
    "ReleasesFileUnreadable",
    "releasing.json was unreadable, so every GPU counts as claimed until no pod holds one that Kubernetes "
    "does not own, or releasing.unreadable is removed",
)
_WITHDRAWING = Blocker(reasons.NOT_ACKNOWLEDGED, "withdrawing it from Kubernetes")
_OWN_PACE = (reasons.PODS, reasons.CLAIMS, MPS_RUNNING, CONFIRMING.reason)
_NODE_PATIENCE = 15
_EVICTION_RETRY = 5
_SOURCE_RETRY = 1
_SLOW_RETRY = 5
_BACKSTOP = 30


def recall_dra(draft: Draft) -> None:
    """Without a ledger, what a claim has must not start as the plugin's.

    Nothing else starts as DRA's: the plugin's pods may be on it, whereas a claim needs the ledger's leave to start.
    """
    claims, inventory = prepared_claims(draft.seen), draft.seen.inventory
    made = {Atom(c.gpu, c.gi) for claim in claims for c in claim.changes if isinstance(c, MigPartition)}
    for device in (device for claim in claims for device in claim.owned):
        draft.units[atom(device.atom).unit] = OwnerRecord(Owner.DRA)
        if device.placement:  # it came out of its GPU's free room
            draft.units[Atom(device.gpu)] = OwnerRecord(Owner.DRA)
            gpu = inventory.gpu(device.gpu) if inventory else None
            for other in (Atom(device.gpu, instance.gi) for instance in (gpu.instances if gpu else ())):
                draft.units.setdefault(other, OwnerRecord(Owner.DRA if other in made else Owner.KUBERNETES))


def list_units(draft: Draft) -> None:
    """Gives every GPU, and every GPU instance that is named, an entry."""
    gpus = draft.seen.inventory.gpus if draft.seen.inventory else ()
    named = [held.unit for allocation in _all_allocations(draft) for held in allocation.parsed]
    # While a fabric GPU is missing, a new one may be that one under another UUID, which the fabric will pull again.
    doubtful = draft.seen.ledger and not all(map(draft.seen.answers, draft.fabric))
    # A new GPU may have the device node of a missing one, which a spec names until it has been rewritten.
    missing = [a for a in draft.allocations.values() if not all(draft.seen.answers(held.gpu) for held in a.parsed)]
    doubtful = doubtful or any(a.state != "waiting" and not draft.has_current_files(a) for a in missing)
    new = [gpu.id for gpu in gpus if not draft.seen.ledger or gpu.id in draft.fabric or (gpu.answers and not doubtful)]
    for gpu_id in (*new, *(unit.gpu for unit in (*named, *draft.units))):
        # Before it had an entry, a pod may have had it.
        draft.units.setdefault(
            Atom(gpu_id), OwnerRecord(Owner.KUBERNETES if draft.seen.capabilities.kubernetes else Owner.NOBODY)
        )
    for gpu in (gpu for gpu in gpus if gpu.pci and Atom(gpu.id) in draft.units):
        draft.units[Atom(gpu.id)] = replace(draft.units[Atom(gpu.id)], pci=gpu.pci)
    for unit in named:
        draft.units.setdefault(unit, replace(draft.units[Atom(unit.gpu)], pci=None))


def take_from_front_ends(draft: Draft, records: tuple[Release, ...]) -> None:
    recorded = {atom(record.atoms[0]): record for record in records if record.source in KUBELET_PLUGINS}
    _reopen_forced(draft)
    for name, unit in draft.units.items():
        if unit.owner not in KUBELET_PLUGINS:
            continue
        if not draft.seen.capabilities.kubernetes:
            draft.units[name] = OwnerRecord(Owner.NOBODY, pci=unit.pci)
        elif draft.due_to(name) == unit.owner and not draft.occupied(name):
            draft.units[name] = replace(unit, leaving_since=None)
        else:
            _advance(draft, name, _record(draft, name, recorded.get(name) or recorded.get(Atom(name.gpu))))


def _reopen_forced(draft: Draft) -> None:
    """Force excuses only the hold that used it. For any other, the unit must leave its front end properly."""
    for name, unit in draft.units.items():
        if unit.forced:
            waiting = [hold for hold in draft.claimants(name) if hold.is_hold and hold.state == "waiting"]
            if waiting and not any(hold.assignment.force for hold in waiting):
                draft.units[name] = OwnerRecord(unit.taken_from, pci=unit.pci)


def settle_units(draft: Draft) -> None:
    """Gives each front end what is due to it, and drops the entries of instances that equal their GPU's."""
    for name, unit in draft.units.items():
        if unit.owner in KUBELET_PLUGINS:
            continue
        idle_owner = draft.due_to(name)
        if unit.forced and draft.wanted_owner(name) in KUBELET_PLUGINS:
            idle_owner = unit.taken_from  # force proved nothing, so it goes back, to leave properly if it has to
        owner = Owner.HOLD if draft.occupied(name) else idle_owner
        draft.units[name] = OwnerRecord(owner, pci=unit.pci) if owner in KUBELET_PLUGINS else replace(unit, owner=owner)
    named = {held.unit for allocation in _all_allocations(draft) for held in allocation.parsed}
    for name in [name for name in draft.units if name.gi is not None and name not in named]:
        unit, whole = draft.units[name], draft.units[Atom(name.gpu)]
        if unit.leaving_since is None and unit == replace(whole, pci=None):
            del draft.units[name]


def marker_can_go(draft: Draft) -> bool:
    seen, units = draft.seen, frozenset(draft.units)
    if not seen.capabilities.kubernetes:
        return True
    if seen.usage is None:
        return False
    blockers = [blocker for _, blockers in draft.pending for blocker in blockers if blocker.reason == reasons.PODS]
    for name in (name for name, unit in draft.units.items() if not unit.offered):
        blockers += free.used_by_pods(name, units, holders_of(name, units, seen), seen, seen.usage)
        blockers += used_by_claims(name, units, seen, seen.usage)
    draft.look_again(_SLOW_RETRY)
    return not blockers and draft.confirmed("marker", seen.usage, ROUND_GAP, _kubelet(seen.usage))


def _all_allocations(draft: Draft) -> list[Allocation]:
    return [*draft.allocations.values(), *(departure.allocation for departure in draft.terminating)]


def _kubelet(look: UsageSnapshot) -> str:
    return "" if isinstance(look.pod_resources, Unknown) else look.pod_resources.kubelet


def _record(draft: Draft, name: Atom, earlier: Release | None) -> Release:
    removed = [
        d.allocation for d in draft.terminating if not d.allocation.is_hold and draft.lies_on(d.allocation, name)
    ]
    source, to = draft.units[name].owner, draft.wanted_owner(name)
    causes = [wish.assignment for wish in draft.claimants(name) if wish.assignment.binding != source]
    causes = causes or [old.assignment for old in removed if old.assignment.binding == source]
    if causes and to != source:
        if_busy = "evict" if any(cause.if_busy == "evict" for cause in causes) else "wait"
    elif to in KUBELET_PLUGINS or name.gpu in draft.fabric:  # a new shape, `unassigned` or a detach ends no pod
        if_busy = "wait"
    else:  # once nobody waits for it, keep to what was asked at first
        if_busy = earlier.if_busy if earlier and earlier.to not in KUBELET_PLUGINS else "evict"
    known = earlier.holders if earlier and earlier.source == source else ()  # a rebuilt ledger can differ
    return Release(
        atoms=(str(name),),
        generation=causes[0].generation if causes else earlier.generation if earlier else "",
        time=earlier.time if earlier else draft.seen.now,
        source=source,
        to=to,
        holders=holders_of(name, frozenset(draft.units), draft.seen, known),
        if_busy=if_busy,
        bindings=tuple(removed),
    )


def _advance(draft: Draft, name: Atom, record: Release) -> None:
    seen, unit = draft.seen, draft.units[name]
    stored = draft.before.units.get(str(name))
    if seen.usage is None or stored is None or stored.leaving_since is None:
        draft.units[name] = replace(unit, leaving_since=unit.leaving_since or draft.before.sequence + 1)
        draft.pending.append((record, (_WITHDRAWING,)))
        draft.look_again(0)
        return

    key = f"{name}@{unit.leaving_since}"
    unacknowledged = list(free.unacknowledged(name, draft.before, seen, seen.usage))
    in_use = list(free.used_by_pods(name, frozenset(draft.units), record.holders, seen, seen.usage))
    if unit.owner == Owner.DRA:  # no pod of the plugin's can be on it, and a node that never had one has no checkpoint
        in_use = [blocker for blocker in in_use if blocker.reason != reasons.CHECKPOINT]
    in_use += used_by_claims(name, frozenset(draft.units), seen, seen.usage)
    in_use += free.used_by_mps(name.gpu, seen)
    blockers = tuple(dict.fromkeys(unacknowledged + in_use + [MARKED] * seen.marker))
    forcing = [a for a in draft.claimants(name) if a.is_hold and a.assignment.force and a.state == "waiting"]
    if not blockers and draft.confirmed(key, seen.usage, ROUND_GAP, _kubelet(seen.usage)):
        draft.emit("KubernetesReleased", f"no pod can be using {name}", None, record.atoms)
    elif blockers and forcing and _withdrawal_had_its_chance(draft, key, acknowledged=not unacknowledged):
        draft.emit(
            "ReleaseForced", f"taken by force despite: {reasons.summary(blockers)}", forcing[0].assignment, record.atoms
        )
        _evict(draft, record)
    else:
        if not unacknowledged and record.if_busy == "evict" and _node_shows_it(draft, key, record.holders, seen.usage):
            _evict(draft, record)
        _wait(draft, key, record, blockers or (CONFIRMING,))
        return
    draft.begun.append(record)
    draft.units[name] = (
        OwnerRecord(Owner.NOBODY, None, unit.pci, True, unit.owner)
        if blockers
        else OwnerRecord(Owner.NOBODY, pci=unit.pci)
    )


def _withdrawal_had_its_chance(draft: Draft, key: str, *, acknowledged: bool) -> bool:
    """Even force gives a working plugin a moment, or a new pod could still land on the GPU."""
    since = draft.timers.forcing[key] = draft.seen.timers.forcing.get(key, draft.seen.clock)
    draft.look_again(ROUND_GAP)
    return acknowledged or draft.seen.clock - since >= 2 * ROUND_GAP


def _node_shows_it(draft: Draft, key: str, holders: tuple[Holder, ...], look: UsageSnapshot) -> bool:
    """Until the scheduler sees the withdrawal, an evicted pod's replacement would land here and fail."""
    seen = draft.seen
    since = draft.timers.acknowledged[key] = seen.timers.acknowledged.get(key, seen.clock)
    if seen.clock - since >= _NODE_PATIENCE:
        return True
    if not isinstance(look.allocatable, Unknown) and not isinstance(seen.offers, Unknown):
        offered = [(resource, devices) for offer in seen.offers for resource, devices in offer.resources.items()]
        if all(look.allocatable.get(name, 0) <= sum(not d.fault for d in devices) for name, devices in offered):
            return True
    if any(is_active(holder.uid, seen.pods) for holder in holders):
        draft.look_again(0.5)
    return False


def _evict(draft: Draft, record: Release) -> None:
    seen = draft.seen
    if isinstance(seen.pods, Unknown) or record.if_busy != "evict":
        return
    for pod in (seen.pods[holder.uid] for holder in record.holders if is_active(holder.uid, seen.pods)):
        if pod.static or pod.grace_ends is not None or pod.name == seen.capabilities.own_pod:
            continue
        last = seen.timers.evicted.get(pod.uid)
        if last is None or seen.clock - last >= _EVICTION_RETRY:
            draft.evictions[pod.uid], last = pod, seen.clock
        draft.timers.evicted[pod.uid] = last
        draft.look_again(last + _EVICTION_RETRY - seen.clock)


def _wait(draft: Draft, key: str, record: Release, blockers: tuple[Blocker, ...]) -> None:
    draft.pending.append((record, blockers))
    left = record.time + draft.seen.capabilities.stuck_after - draft.seen.now
    if left > 0:
        draft.look_again(left)
    elif record.to in KUBELET_PLUGINS and record.if_busy == "wait" and all(b.reason in _OWN_PACE for b in blockers):
        pass  # such a move waits for as long as the pods run
    elif blockers != (CONFIRMING,) or key in draft.before.alarms:
        why = reasons.summary(blockers)
        message = f"{record.atoms[0]} has not left Kubernetes after {draft.seen.now - record.time:.0f} s: {why}"
        draft.alarm(key, "KubernetesReleaseStuck", blockers[0].reason, message, record.atoms)
    # Pods and processes wake a pass when they change. Nothing tells when a source is back.
    waits = {blocker.reason for blocker in blockers}
    only_claims = reasons.CLAIMS in waits and reasons.PODS not in waits  # they are freed just after their pods
    if only_claims or waits & {*reasons.UNREADABLE, reasons.NOT_ACKNOWLEDGED, reasons.WORKLOAD}:
        draft.look_again(_SOURCE_RETRY if left > 0 else _SLOW_RETRY)
    draft.look_again(_BACKSTOP)
