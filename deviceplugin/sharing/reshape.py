"""Decides when a GPU may change its shape, so that the change never makes a busy GPU look free.

The kubelet knows nothing of GPUs. It counts the IDs of each resource, and gives a pod any ID that no other pod has. If
a busy GPU were listed under a new resource name, or with new IDs, the kubelet would give it to a second pod. So:

1. A GPU keeps its old shape while the kubelet's checkpoint shows a pod with an ID that the wanted shape does not
   list. The kubelet keeps the entries of ended pods for long, so an entry that is known to be stale does not count.
2. While the checkpoint cannot be trusted, any GPU may be busy, so no shape is replaced.
3. An Allocate that was just answered is not in the checkpoint yet. So the old shape is withdrawn first, and the new
   shape is offered only after a gap in which that entry would have appeared.
4. During a rolling update two plugins run. Neither starts to offer a GPU in a shape that conflicts with the other's.
   The new one serves the old shape meanwhile, because the kubelet sends it every Allocate.

A shape that only adds IDs to the old one, such as more time-slices, conflicts with no pod and applies at once.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct
from msgspec.structs import astuple, replace

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Mode, ShapeMemory, Shapes, Share

_GAP_SECONDS = 1  # how long an answered Allocate may take to reach the checkpoint
_PEER = "another `gpuplug serve` offers it so; stop that one"

Shape = tuple[Share, ...]


class AllocatedId(Struct, frozen=True):
    """One ID that the checkpoint shows given to a pod."""

    pod: str
    resource: str
    id: str
    atom: Atom
    mode: Mode

    @property
    def key(self) -> str:
        """How `shapes.json` names a stale entry. The UID alone would not do, because a static pod reuses it."""
        return f"{self.atom.gpu} {self.pod} {self.resource} {self.id} {self.mode}"


class PeerDevice(Struct, frozen=True):
    """One ID that another `gpuplug serve` on this node offers."""

    resource: str
    id: str
    atom: Atom


class Observation(Struct, frozen=True, kw_only=True):
    """What one reconcile has observed of the node."""

    clock: float
    owners: Owners
    devices: frozenset[str]  # the GPUs and MIG instances that exist
    allocated: tuple[AllocatedId, ...] = ()
    checkpoint_error: str | None = None  # why `allocated` may be incomplete
    ended: frozenset[AllocatedId] = frozenset()  # the entries whose pods are known to have ended
    pods_error: str | None = None  # why it is unknown which pods have ended
    peer_devices: tuple[PeerDevice, ...] = ()


class Decision(Struct, frozen=True):
    """The shapes in force, and what the next decision has to remember."""

    memory: ShapeMemory
    offered: Shapes = {}  # during the gap between two shapes, a device has neither
    kept: dict[str, str] = {}  # GPUs that lack their wanted shape, with the reason
    busy: tuple[str, ...] = ()  # those of them that pods hold
    live: tuple[Share, ...] = ()  # what Allocate accepts
    withdrawn: dict[Share, float] = {}  # what Allocate accepted within the gap, with the last time


def blockers(wanted: Shapes, memory: ShapeMemory, allocated: Collection[AllocatedId]) -> list[AllocatedId]:
    """The entries that keep a GPU from its wanted shape, unless they are stale."""
    unproven = [entry for entry in allocated if entry.key not in memory.ended]
    return [e for gpu, shape in wanted.items() for e in _conflicting(shape, memory.shapes.get(gpu, ()), unproven)]


def decide(wanted: Shapes, last: Decision, observation: Observation) -> Decision:
    """Applies the four rules above to each GPU."""
    memory = last.memory
    recent = {share: at for share, at in last.withdrawn.items() if observation.clock - at < _GAP_SECONDS}
    recent |= dict.fromkeys(last.live, observation.clock)
    ended = {entry for entry in observation.allocated if entry in observation.ended or entry.key in memory.ended}
    # A GPU that is absent keeps its stored shape, because its pods may still be there when it returns.
    stored = {gpu: shape for gpu, shape in memory.shapes.items() if gpu not in observation.devices}
    offered, kept, busy = {}, {}, []
    for gpu, wanted_shape in wanted.items():
        shape = wanted_shape
        current = memory.shapes.get(gpu, ())
        existing = tuple(share for share in current if share.device in observation.devices)
        in_use = [entry for entry in observation.allocated if entry.atom.gpu == gpu and entry not in ended]
        if observation.checkpoint_error and any(_replaces(share, existing) for share in shape):
            shape, kept[gpu] = existing, observation.checkpoint_error
        elif pods := sorted({entry.pod for entry in _conflicting(shape, current, in_use)}):
            shape = _old_shape(current, in_use)
            kept[gpu] = f"the pods with these UIDs hold it so: {', '.join(pods)}"
            kept[gpu] += f"; they may have ended, but {observation.pods_error}" if observation.pods_error else ""
            busy.append(gpu)
        elif _starts_conflict(shape, last, observation):
            shape, kept[gpu] = existing, _PEER
        # The shares in `recent` may have an Allocate in flight, so what replaces them waits for the gap.
        ready = [share for share in shape if not _replaces(share, recent)]
        if _starts_conflict(ready, last, observation):
            ready, kept[gpu] = [], _PEER
        stored[gpu] = shape if len(ready) == len(shape) else current
        # Pods may have one device in two shapes. Neither is offered then, because the ID of the pod that ends first
        # would be free while the other pod still runs.
        offered[gpu] = tuple(share for share in ready if not _conflicting((share,), (), in_use))
    shares = (share for shape in offered.values() for share in shape)
    live = tuple(share for share in shares if observation.owners.may_offer(atom(share.atom)))
    # An ID that is on offer again can go to a pod of the same UID, so what was known of it no longer counts.
    stale = sorted(entry.key for entry in ended if not any(_lists(entry, share) for share in live))
    withdrawn = {share: at for share, at in recent.items() if share not in live}
    return Decision(ShapeMemory(1, stored, tuple(stale)), offered, kept, tuple(busy), live, withdrawn)


def _lists(entry: AllocatedId, share: Share) -> bool:
    """Whether `share` lists the entry's ID, under the same resource and in the same mode."""
    device, _, replica = entry.id.partition("::")
    listed = entry.id in share.only if share.only else not replica or int(replica) < share.replicas
    return (entry.resource, device, entry.mode) == (share.resource, share.device, share.mode) and listed


def _conflicting(wanted: Shape, current: Shape, allocated: list[AllocatedId]) -> list[AllocatedId]:
    """The entries that were allocated in a shape that `wanted` would replace."""

    def conflicts(entry: AllocatedId, share: Share) -> bool:
        if not _lists(entry, share):
            return True
        # The number of MPS replicas sets the limits of each, which must not change under a pod.
        before = (old for old in current if old.mode == "mps" and not old.only and _lists(entry, old))
        return any(old.replicas != share.replicas for old in before)

    return [e for e in allocated if any(atom(s.atom).overlaps(e.atom) and conflicts(e, s) for s in wanted)]


def _old_shape(current: Shape, allocated: list[AllocatedId]) -> Shape:
    """The shape in force if it lists every allocated ID. Otherwise those IDs alone, so that none is free."""
    if all(any(_lists(entry, share) for share in current) for entry in allocated):
        return current
    groups: dict[Share, set[str]] = {}
    for entry in allocated:
        device = entry.id.partition("::")[0]
        share = Share(atom=str(entry.atom), device=device, resource=entry.resource, mode=entry.mode)
        groups.setdefault(share, set()).add(entry.id)
    shape = []
    for share in sorted(groups, key=astuple):
        last_replica = max(int(device_id.partition("::")[2] or -1) for device_id in groups[share])
        shape.append(replace(share, replicas=last_replica + 1, only=tuple(sorted(groups[share]))))
    return tuple(shape)


def _replaces(new: Share, earlier: Iterable[Share]) -> bool:
    """Whether a pod that got an ID of one of `earlier` could conflict with `new`."""

    def is_extended(old: Share) -> bool:
        same_limits = new.mode != "mps" or old.only or new.replicas == old.replicas
        return (old.resource, old.mode) == (new.resource, new.mode) and bool(same_limits) and {*old.ids} <= {*new.ids}

    own = atom(new.atom)
    return any(old != new and atom(old.atom).overlaps(own) and not is_extended(old) for old in earlier)


def _starts_conflict(shares: Iterable[Share], last: Decision, observation: Observation) -> bool:
    return any(share not in last.live and _peer_conflicts(share, observation) for share in shares)


def _peer_conflicts(share: Share, observation: Observation) -> bool:
    own = atom(share.atom)
    theirs = {(device.resource, device.id) for device in observation.peer_devices if device.atom.overlaps(own)}
    return bool(theirs) and not theirs <= {(share.resource, device_id) for device_id in share.ids}
