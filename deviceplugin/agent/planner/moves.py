"""The phases that take units from a kubelet plugin, and that give units to one.

    kubelet plugin --wanted elsewhere--> leaving --acknowledged, free twice--> nobody <--> hold
         ^-------------wanted back----------'                                    |
         '----------------wanted, and no hold's workload is left-----------------'

A unit that is leaving still belongs to its kubelet plugin, which stops offering it but lets an admitted pod start. Its
pods are evicted only once the withdrawal is acknowledged, or their replacements could land on the same unit. `free.py`
decides when it has left. A hold with `force` cuts that short, and the unit's entry then says that pods may remain.

The move's release is on disk before the ledger shows the move, and is dropped after the ledger has ended it.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner import free, reasons
from deviceplugin.agent.planner.actions import Evict
from deviceplugin.agent.planner.draft import TIMER_SLACK, Draft
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.reasons import CONFIRMING
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import MigPartition
from deviceplugin.model.evidence import Unknown, UsageSnapshot, known_or
from deviceplugin.model.ledger import Allocation, EventType, Holder, OwnerRecord, Release
from deviceplugin.model.objects import OBJECTS, is_from_object
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.model.status import MPS_RUNNING, Blocker

_WITHDRAWING = Blocker(reasons.NOT_ACKNOWLEDGED, "withdrawing it from Kubernetes")
_ENDS_WITH_THE_PODS = (reasons.PODS, reasons.CLAIMS, MPS_RUNNING, CONFIRMING.reason)
# In seconds.
_SNAPSHOT_GAP = 1.0  # covers an Allocate call that is answered and not yet in the kubelet's checkpoint
_NODE_STATUS_TIMEOUT = 15
_EVICTION_RETRY = 5
_SOURCE_RETRY = 1
_SLOW_RETRY = 5
_RESYNC = 30


def recover_dra_units(draft: Draft) -> None:
    """In a rebuilt ledger, the units of prepared claims start as DRA's.

    Any other unit starts as the device plugin's, which offers every GPU while there is no ledger, and so may have pods
    on it. DRA prepares nothing without a ledger, so its checkpoint lists all that it has.
    """
    prepared, inventory = known_or(draft.observed.prepared, ()), draft.observed.inventory
    made = {Atom(c.gpu, c.gi) for claim in prepared for c in claim.changes if isinstance(c, MigPartition)}
    for device in (device for claim in prepared for device in claim.owned):
        draft.units[atom(device.atom).unit] = OwnerRecord(Owner.DRA)
        if device.placement:  # The instance was made on demand, so its GPU's unpartitioned room was DRA's.
            draft.units[Atom(device.gpu)] = OwnerRecord(Owner.DRA)
            gpu = inventory.gpu(device.gpu) if inventory else None
            for instance in gpu.instances if gpu else ():
                other = Atom(device.gpu, instance.gi)
                draft.units.setdefault(other, OwnerRecord(Owner.DRA if other in made else Owner.KUBERNETES))


def list_units(draft: Draft) -> None:
    """Gives an entry to every GPU, and to every GPU instance that an allocation names."""
    observed, named = draft.observed, _named_units(draft)
    trusted = not _may_be_mistaken(draft)
    # A first ledger lists every GPU. Later, a new GPU must respond, and must not stand in a missing one's place.
    gpus = [g.id for g in observed.gpus if not observed.ledger or g.id in draft.fabric or (g.responds and trusted)]
    # A pod may have got a GPU before it had an entry, so it starts as the device plugin's.
    first_entry = OwnerRecord(Owner.KUBERNETES if observed.capabilities.kubernetes else Owner.NOBODY)
    for gpu_id in (*gpus, *(unit.gpu for unit in (*named, *draft.units))):
        draft.units.setdefault(Atom(gpu_id), first_entry)
    for gpu in observed.gpus:
        if gpu.pci and Atom(gpu.id) in draft.units:
            draft.units[Atom(gpu.id)] = replace(draft.units[Atom(gpu.id)], pci=gpu.pci)
    for unit in named:
        draft.units.setdefault(unit, replace(draft.units[Atom(unit.gpu)], pci=None))


def _may_be_mistaken(draft: Draft) -> bool:
    """Whether a new GPU may stand in the place of a missing one, so that it must not get an owner yet.

    It may be a missing fabric GPU under another UUID, which the fabric will detach again. Or it may have the device
    node of a missing GPU, which an allocation's spec names until it has been rewritten.
    """
    responding = {gpu.id for gpu in draft.observed.gpus if gpu.responds}
    missing = (a for a in draft.allocations.values() if any(held.gpu not in responding for held in a.parsed))
    return bool(draft.fabric.keys() - responding) or any(
        a.has_files and not draft.has_current_files(a) for a in missing
    )


def take_from_kubelet_plugins(draft: Draft, releases: tuple[Release, ...]) -> None:
    """Begins, advances or cancels the move of each unit that a kubelet plugin has."""
    stored = {atom(release.atoms[0]): release for release in releases if release.source in KUBELET_PLUGINS}
    # A rebuilt ledger has no entry for an instance that nothing names, so its GPU takes over the instance's holders.
    for instance in [unit for unit in stored if unit.gi is not None and unit not in draft.units]:
        release, gpu = stored.pop(instance), Atom(instance.gpu)
        of_gpu = stored.get(gpu, replace(release, holders=()))
        stored[gpu] = replace(of_gpu, holders=(*of_gpu.holders, *release.holders))
    _reopen_forced(draft)
    for unit, entry in draft.units.items():
        if entry.owner not in KUBELET_PLUGINS:
            continue
        if not draft.observed.capabilities.kubernetes:
            draft.units[unit] = OwnerRecord(Owner.NOBODY, pci=entry.pci)
        elif draft.desired_plugin(unit) == entry.owner and not draft.is_held(unit):
            draft.units[unit] = replace(entry, leaving_since=None)
        else:
            _advance(draft, unit, _release_of(draft, unit, stored.get(unit) or stored.get(Atom(unit.gpu))))


def _reopen_forced(draft: Draft) -> None:
    """Force excuses only the hold that used it. For any other hold, the unit must leave its kubelet plugin properly."""
    for unit, entry in draft.units.items():
        waiting = _waiting_holds(draft, unit) if entry.forced else []
        if waiting and not any(hold.assignment.force for hold in waiting):
            draft.units[unit] = OwnerRecord(entry.taken_from, pci=entry.pci)


def settle_owners(draft: Draft) -> None:
    """Sets the owner of each unit that no kubelet plugin has.

    A GPU instance whose entry then says the same as its GPU's needs none, so that entry is dropped.
    """
    for unit, entry in draft.units.items():
        if entry.owner in KUBELET_PLUGINS:
            continue
        if draft.is_held(unit):
            owner = Owner.HOLD
        elif entry.forced and draft.desired_owner(unit) in KUBELET_PLUGINS:
            owner = entry.taken_from  # Pods may remain, so the unit goes back, and leaves properly if it has to.
        else:
            owner = draft.desired_plugin(unit)
        to_plugin = owner in KUBELET_PLUGINS
        draft.units[unit] = OwnerRecord(owner, pci=entry.pci) if to_plugin else replace(entry, owner=owner)
    for unit in draft.units.keys() - _named_units(draft):
        entry, gpu_entry = draft.units[unit], draft.units[Atom(unit.gpu)]
        if unit.gi is not None and entry.leaving_since is None and entry == replace(gpu_entry, pci=None):
            del draft.units[unit]


def can_leave_safe_mode(draft: Draft) -> bool:
    """The lost releases no longer matter once no pod is on a unit that is not offered."""
    observed, units = draft.observed, frozenset(draft.units)
    if not observed.capabilities.kubernetes:
        return True
    if observed.usage is None:
        return False
    blockers = [blocker for _, waits_for in draft.pending for blocker in waits_for if blocker.reason == reasons.PODS]
    for unit, entry in draft.units.items():
        if not entry.offered:
            blockers += free.in_use(unit, units, holders_of(unit, units, observed), observed, observed.usage)
    draft.requeue(_SLOW_RETRY)
    return not blockers and _confirm_free(draft, "safe mode", observed.usage)


def _confirm_free(draft: Draft, key: str, usage: UsageSnapshot) -> bool:
    """The watch's pods may be behind, so a snapshot without a list neither begins nor ends the confirmation."""
    if usage.next_list_in is None:
        return draft.confirm_free(key, usage, _SNAPSHOT_GAP, usage.kubelet)
    earlier = draft.observed.timers.free_since.get(key)
    if earlier and earlier[1] == usage.kubelet:
        draft.timers.free_since[key] = earlier
    draft.requeue(usage.next_list_in + TIMER_SLACK)
    return False


def _named_units(draft: Draft) -> list[Atom]:
    allocations = (*draft.allocations.values(), *(terminating.allocation for terminating in draft.terminating))
    cordoned = (atom(name) for entry in draft.queue if entry.assignment.cordon for name in entry.assignment.devices)
    return [held.unit for allocation in allocations for held in allocation.parsed] + [held.unit for held in cordoned]


def _waiting_holds(draft: Draft, unit: Atom) -> list[Allocation]:
    return [hold for hold in draft.allocations_on(unit) if hold.is_hold and hold.state == "waiting"]


def _release_of(draft: Draft, unit: Atom, earlier: Release | None) -> Release:
    """The record of the unit's move, as of now. `earlier` is the stored one, which remembers the holders."""
    source, to = draft.units[unit].owner, draft.desired_owner(unit)
    terminating = (terminating.allocation for terminating in draft.terminating)
    removed = tuple(old for old in terminating if not old.is_hold and draft.lies_on(old, unit))
    causes = [new for new in draft.wanting(unit) if new.binding != source]
    # If no new assignment asks for the unit, the removal of an old one is what moves it.
    causes = causes or [old.assignment for old in removed if old.binding == source]
    if causes and to != source:
        if_busy = "evict" if any(cause.evicts for cause in causes) else "wait"
    elif to in KUBELET_PLUGINS or unit.gpu in draft.fabric:  # A new shape, `unassigned` or a detach evicts no pod.
        if_busy = "wait"
    else:  # No assignment waits for the unit, so the move keeps the policy that it had.
        if_busy = earlier.if_busy if earlier and earlier.to not in KUBELET_PLUGINS else "evict"
    remembered = earlier.holders if earlier and earlier.source == source else ()  # A rebuilt ledger can differ.
    earlier_generation = earlier.generation if earlier else ""
    return Release(
        atoms=(str(unit),),
        generation=causes[0].generation if causes else earlier_generation,
        time=earlier.time if earlier else draft.observed.now,
        source=source,
        to=to,
        holders=holders_of(unit, frozenset(draft.units), draft.observed, remembered),
        if_busy=if_busy,
        bindings=removed,
    )


def _advance(draft: Draft, unit: Atom, release: Release) -> None:
    observed, usage, entry = draft.observed, draft.observed.usage, draft.units[unit]
    stored = draft.before.units.get(str(unit))
    if usage is None or stored is None or stored.leaving_since is None:
        # Evidence counts only if it was read after the ledger that withdraws the unit was stored.
        draft.units[unit] = replace(entry, leaving_since=entry.leaving_since or draft.before.sequence + 1)
        draft.pending.append((release, (_WITHDRAWING,)))
        draft.requeue(0)
        return

    key = f"{unit}@{entry.leaving_since}"
    unacknowledged = list(free.unacknowledged(unit, draft.before, observed, usage))
    in_use = list(free.in_use(unit, frozenset(draft.units), release.holders, observed, usage))
    if entry.owner == Owner.DRA:
        # No pod of the device plugin can be on the unit, and a node that never ran one has no kubelet checkpoint.
        in_use = [blocker for blocker in in_use if blocker.reason != reasons.CHECKPOINT]
    in_use += free.used_by_mps(unit.gpu, observed)
    if observed.safe_mode:
        in_use.append(reasons.SAFE_MODE)
    blockers = tuple(dict.fromkeys(unacknowledged + in_use))
    acknowledged = not unacknowledged
    forcing = [hold.assignment for hold in _waiting_holds(draft, unit) if hold.assignment.force]
    if not blockers and _confirm_free(draft, key, usage):
        draft.emit(EventType.KUBERNETES_RELEASED, f"no pod can be using {unit}", None, release.atoms)
        draft.units[unit] = OwnerRecord(Owner.NOBODY, pci=entry.pci, taken_from=entry.owner)
        draft.ending.append(release)
    elif blockers and forcing and _may_force(draft, key, acknowledged=acknowledged):
        draft.report_force("taken", blockers, forcing[0], release.atoms)
        _evict(draft, release)
        draft.units[unit] = OwnerRecord(Owner.NOBODY, pci=entry.pci, forced=True, taken_from=entry.owner)
        draft.ending.append(release)
    else:
        if acknowledged and release.if_busy == "evict" and _scheduler_knows(draft, key, release.holders, usage):
            _evict(draft, release)
        _wait(draft, key, release, blockers or (CONFIRMING,))


def _may_force(draft: Draft, key: str, *, acknowledged: bool) -> bool:
    """Even force gives a working kubelet plugin a moment to withdraw the unit, or a new pod could still land on it."""
    waited = draft.elapsed(f"forcing {key}")
    draft.requeue(_SNAPSHOT_GAP)
    return acknowledged or waited >= 2 * _SNAPSHOT_GAP


def _scheduler_knows(draft: Draft, key: str, holders: tuple[Holder, ...], usage: UsageSnapshot) -> bool:
    """Until the Node's status shows the withdrawal, an evicted pod's replacement would be scheduled here and fail."""
    if draft.elapsed(f"acknowledged {key}") >= _NODE_STATUS_TIMEOUT:
        return True
    allocatable, offers = usage.allocatable, draft.observed.offers
    if not isinstance(allocatable, Unknown) and not isinstance(offers, Unknown):
        offered = (resource for offer in offers for resource in offer.resources.items())
        if all(allocatable.get(name, 0) <= sum(not d.fault for d in devices) for name, devices in offered):
            return True
    if any(is_active(holder.uid, draft.observed.pods) for holder in holders):
        draft.requeue(0.5)
    return False


def _evict(draft: Draft, release: Release) -> None:
    observed = draft.observed
    if isinstance(observed.pods, Unknown) or release.if_busy != "evict" or not observed.capabilities.evicts:
        return
    causes = [new for new in draft.wanting(atom(release.atoms[0])) if new.binding != release.source and new.evicts]
    # While the GPUHolds are unknown, as just after a start, one that asks for an eviction may have been deleted.
    cause = next(
        (new for new in causes if not (is_from_object(new.source) and OBJECTS in observed.desired.unknown)), None
    )
    if causes and cause is None:
        return
    for pod in (observed.pods[holder.uid] for holder in release.holders if is_active(holder.uid, observed.pods)):
        if pod.static or pod.grace_ends is not None or pod.name == observed.capabilities.own_pod:
            continue
        last = observed.timers.evicted.get(pod.uid)
        if last is None or observed.clock - last >= _EVICTION_RETRY:
            draft.evictions[pod.uid] = Evict(pod, cause, release.atoms[0])
            last = observed.clock
        draft.timers.evicted[pod.uid] = last
        draft.requeue(last + _EVICTION_RETRY - observed.clock + TIMER_SLACK)


def _wait(draft: Draft, key: str, release: Release, blockers: tuple[Blocker, ...]) -> None:
    draft.pending.append((release, blockers))
    age, waits = draft.observed.now - release.time, {blocker.reason for blocker in blockers}
    until_stuck = release.time + draft.observed.capabilities.stuck_after - draft.observed.now
    # A cordon, and a move to a kubelet plugin that evicts nobody, are meant to wait for as long as the pods run.
    wanting = draft.wanting(atom(release.atoms[0]))
    only_cordons = bool(wanting) and all(assignment.waits_by_design for assignment in wanting)
    patient = only_cordons or (release.to in KUBELET_PLUGINS and release.if_busy == "wait")
    by_design = patient and waits.issubset(_ENDS_WITH_THE_PODS)
    if until_stuck > 0:
        draft.requeue(until_stuck)
    elif not by_design and (blockers != (CONFIRMING,) or key in draft.before.alarms):
        message = f"{release.atoms[0]} has not left Kubernetes after {age:.0f} s: {reasons.summary(blockers)}"
        draft.alarm(key, EventType.KUBERNETES_RELEASE_STUCK, blockers[0].reason, message, release.atoms)
    # A change of a pod or a process starts a reconcile. A source that comes back does not, and nor does a claim, which
    # is deallocated just after its pods have ended.
    only_claims = reasons.CLAIMS in waits and reasons.PODS not in waits
    if only_claims or waits & {*reasons.UNREADABLE, reasons.NOT_ACKNOWLEDGED, reasons.WORKLOAD}:
        draft.requeue(_SOURCE_RETRY if until_stuck > 0 else _SLOW_RETRY)
    draft.requeue(_RESYNC)
