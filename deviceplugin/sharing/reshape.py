"""Changing a GPU's shape without making it look free.

The kubelet counts IDs. Under a new resource name or ID form, a busy GPU would get IDs that no pod holds.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Mode, ShapeMemory, Shapes, Share

GAP_SECONDS = 1  # for an Allocate that is answered to reach the checkpoint

Shape = tuple[Share, ...]


class Held(Struct, frozen=True):
    """One ID that the checkpoint shows given to a pod."""

    pod: str
    resource: str
    id: str
    atom: Atom
    mode: Mode

    @property
    def key(self) -> str:
        """More than the pod, since a static pod comes back with its UID."""
        return f"{self.atom.gpu} {self.pod} {self.resource} {self.id} {self.mode}"


class Sight(Struct, frozen=True, kw_only=True):
    """What one pass has seen."""

    clock: float
    owners: Owners
    devices: frozenset[str]  # the GPUs and MIG instances that exist
    held: tuple[Held, ...] = ()
    doubt: str | None = None  # why `held` may be incomplete
    ended: frozenset[Held] = frozenset()  # shown to be stale
    blind: str | None = None  # why nothing can be shown to be stale
    rivals: tuple[tuple[str, str, Atom], ...] = ()  # resource, ID and atom of what other plugins offer


class Decision(Struct, frozen=True):
    memory: ShapeMemory
    offered: Shapes = {}  # for a moment between two shapes, a device has neither
    kept: dict[str, str] = {}  # GPUs that lack their wanted shape, with the reason
    busy: tuple[str, ...] = ()  # those of them that pods hold
    live: tuple[Share, ...] = ()  # what Allocate accepts
    withdrawn: dict[Share, float] = {}  # what it accepted until a moment ago


def blockers(wanted: Shapes, memory: ShapeMemory, held: Collection[Held]) -> list[Held]:
    """The entries that keep a GPU from its wanted shape, unless they are stale."""
    unproven = [entry for entry in held if entry.key not in memory.ended]
    return [e for gpu, shape in wanted.items() for e in _in_the_way(shape, memory.shapes.get(gpu, ()), unproven)]


def decide(wanted: Shapes, last: Decision, seen: Sight) -> Decision:
    memory = last.memory
    recent = {share: at for share, at in last.withdrawn.items() if seen.clock - at < GAP_SECONDS}
    recent |= dict.fromkeys(last.live, seen.clock)
    ended = {entry for entry in seen.held if entry in seen.ended or entry.key in memory.ended}
    stored = {gpu: shape for gpu, shape in memory.shapes.items() if gpu not in seen.devices}
    offered, kept, busy = {}, {}, []
    for gpu in wanted:
        shape, current = wanted[gpu], memory.shapes.get(gpu, ())
        existing = tuple(share for share in current if share.device in seen.devices)
        holders = [entry for entry in seen.held if entry.atom.gpu == gpu and entry not in ended]
        if seen.doubt and any(_replaces(share, existing) for share in shape):
            shape, kept[gpu] = existing, seen.doubt
        elif pods := sorted({entry.pod for entry in _in_the_way(shape, current, holders)}):
            shape = _old_shape(current, holders)
            kept[gpu] = f"the pods with these UIDs hold it so: {', '.join(pods)}"
            kept[gpu] += f"; they may have ended, but {seen.blind}" if seen.blind else ""
            busy.append(gpu)
        ready = [share for share in shape if not _replaces(share, recent)]
        if any(share not in last.live and _has_rival(share, seen) for share in ready):
            ready, kept[gpu] = [], "another `gpuplug serve` offers it so; stop that one"
        stored[gpu] = shape if len(ready) == len(shape) else current
        # Pods that hold one device in two shapes: once one ends, its ID would be free beside the other.
        offered[gpu] = tuple(share for share in ready if not _in_the_way((share,), (), holders))
    live = tuple(share for shape in offered.values() for share in shape if seen.owners.may_offer(atom(share.atom)))
    # An ID that is on offer again can go to a pod of the same UID, so what was known of it no longer counts.
    stale = sorted(entry.key for entry in ended if not any(_fits(entry, share) for share in live))
    withdrawn = {share: at for share, at in recent.items() if share not in live}
    return Decision(ShapeMemory(1, stored, tuple(stale)), offered, kept, tuple(busy), live, withdrawn)


def _fits(held: Held, share: Share) -> bool:
    device, _, replica = held.id.partition("::")
    listed = held.id in share.only if share.only else not replica or int(replica) < share.replicas
    return (held.resource, device, held.mode) == (share.resource, share.device, share.mode) and listed


def _in_the_way(wanted: Shape, current: Shape, held: list[Held]) -> list[Held]:
    """What is held in a shape that `wanted` would replace."""

    def limits_change(entry: Held, share: Share) -> bool:
        before = (old for old in current if old.mode == "mps" and not old.only and _fits(entry, old))
        return any(old.replicas != share.replicas for old in before)

    return [
        entry
        for entry in held
        if any(atom(s.atom).overlaps(entry.atom) and (not _fits(entry, s) or limits_change(entry, s)) for s in wanted)
    ]


def _old_shape(current: Shape, held: list[Held]) -> Shape:
    """The shape in force if it explains every holder. Otherwise the held IDs alone, so that none is free."""
    if all(any(_fits(entry, share) for share in current) for entry in held):
        return current
    groups: dict[tuple[str, str, str, Mode], set[str]] = {}
    for entry in held:
        key = str(entry.atom), entry.id.partition("::")[0], entry.resource, entry.mode
        groups.setdefault(key, set()).add(entry.id)
    return tuple(
        Share(
            atom=where,
            device=device,
            resource=resource,
            mode=mode,
            replicas=max(int(i.partition("::")[2] or -1) + 1 for i in ids),
            only=tuple(sorted(ids)),
        )
        for (where, device, resource, mode), ids in sorted(groups.items())
    )


def _replaces(new: Share, earlier: Iterable[Share]) -> bool:
    """Whether a pod that got one of `earlier` could be in the way."""

    def goes_on(old: Share) -> bool:
        same_limits = new.mode != "mps" or old.only or new.replicas == old.replicas
        return (old.resource, old.mode) == (new.resource, new.mode) and bool(same_limits) and {*old.ids} <= {*new.ids}

    own = atom(new.atom)
    return any(old != new and atom(old.atom).overlaps(own) and not goes_on(old) for old in earlier)


def _has_rival(share: Share, seen: Sight) -> bool:
    own = atom(share.atom)
    theirs = {(resource, device_id) for resource, device_id, where in seen.rivals if where.overlaps(own)}
    return bool(theirs) and not theirs <= {(share.resource, device_id) for device_id in share.ids}
