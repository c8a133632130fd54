"""No change of shape makes a busy GPU look free."""

import random
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.model.atoms import atom
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.model.sharing import ShapeMemory, Share
from deviceplugin.sharing.reshape import AllocatedId, Decision, Observation, PeerDevice, blockers, decide
from deviceplugin.state import stored

GPU = "GPU-a"
PARTS = {"MIG-1": f"{GPU}/gi1/ci0", "MIG-2": f"{GPU}/gi2/ci0"}
DEVICES = frozenset({GPU, *PARTS})
NEW = Decision(ShapeMemory(1))


def whole(name="gpu", mode="none", replicas=0):
    return (Share(atom=GPU, device=GPU, resource=name, mode=mode, replicas=replicas),)


def parts(resource, mode="none", replicas=0):
    return tuple(
        Share(atom=where, device=device, resource=resource, mode=mode, replicas=replicas)
        for device, where in PARTS.items()
    )


def allocated(pod, share, number=0):
    return AllocatedId(pod, share.resource, share.ids[number], atom(share.atom), share.mode)


def step(last, shape, clock=0, *entries, **observation):
    return decide(
        {GPU: shape},
        last,
        Observation(clock=clock, owners=EVERYTHING, devices=DEVICES, allocated=entries, **observation),
    )


SHAPES = [
    *(whole(name) for name in ("gpu", "a100")),
    *(whole(name, mode, n) for name in ("gpu", "shared") for mode in ("time-slicing", "mps") for n in (2, 3)),
    *(parts(name, *sharing) for name in ("gpu", "mig") for sharing in ((), ("time-slicing", 2))),
    parts("mig")[:1],
    (),
]


def clash(a, b):
    return a.atom.overlaps(b.atom) and (a.resource, a.mode, a.id.split("::")[0]) != (
        b.resource,
        b.mode,
        b.id.split("::")[0],
    )


def test_any_history():
    """In random histories no ID is free beside a pod of another shape, and the wanted shape comes in the end."""
    for seed in range(300):
        chance, last, wanted, clock = random.Random(seed), NEW, SHAPES[0], 0.0
        running, recorded = set(), {}  # when each entry reaches the checkpoint
        for _ in range(60):
            clock += chance.choice([0.1, 0.1, 0.5, 2])
            what, sure = chance.choice("cccppperlnd"), True
            if what == "c":
                wanted = chance.choice(SHAPES)
            elif what == "e" and running:
                running.remove(chance.choice(sorted(running, key=repr)))
            elif what in "rln":  # a restart; without shapes.json; after a plugin that changed shape under pods
                clock += 1
                last = Decision(last.memory) if what == "r" else NEW
                for share in chance.choice(SHAPES)[: what == "n"]:
                    running.add(entry := allocated(f"other-{clock}", share))
                    recorded[entry] = clock
            elif what == "d":
                sure = False
            entries = [entry for entry, at in recorded.items() if at <= clock]
            ended = frozenset(e for e in entries if e not in running and chance.random() < 0.5)
            last = step(last, wanted, clock, *entries, ended=ended, checkpoint_error=None if sure else "checksum")
            taken = {(entry.resource, entry.id) for entry in running}
            static = "static" if all(entry.pod != "static" for entry in running) else f"pod-{clock}"
            every = [allocated(static, share, n) for share in last.offered[GPU] for n in range(len(share.ids))]
            free = [entry for entry in every if (entry.resource, entry.id) not in taken]
            assert not [(a, b) for a in free for b in running if clash(a, b)], seed
            if what == "p" and free:
                running.add(entry := chance.choice(free))
                recorded[entry] = clock + chance.choice([0, 0.9])
        for later in (5, 10, 15):
            stale = frozenset(blockers({GPU: wanted}, last.memory, recorded))
            last = step(last, wanted, clock + later, *recorded, ended=stale)
        assert (last.offered, last.kept) == ({GPU: wanted}, {}), seed


def test_more_replicas_apply_at_once():
    """More time-slices need no wait, nor fewer that the pods fit into; other MPS limits do."""
    for mode, expected in (("time-slicing", 8), ("mps", 4)):
        before = whole("gpu", mode, 4)
        after = step(step(NEW, before), whole("gpu", mode, 8), 0, allocated("pod", before[0]))
        assert after.offered[GPU][0].replicas == expected
    before, fewer = whole("gpu", "time-slicing", 4), whole("gpu", "time-slicing", 2)
    for number, expected in ((1, fewer), (2, before)):
        assert (
            step(Decision(step(NEW, before).memory), fewer, 0, allocated("pod", before[0], number)).offered[GPU]
            == expected
        )


def test_unreadable_checkpoint():
    """Without a readable checkpoint a shape stays, but instances that replace vanished ones are offered."""
    kept = step(step(NEW, whole()), whole("a100"), 5, checkpoint_error="checksum")
    assert (kept.offered[GPU], kept.kept, kept.busy) == (whole(), {GPU: "checksum"}, ())
    vanished = tuple(replace(share, device="MIG-gone") for share in parts("mig"))
    assert step(Decision(ShapeMemory(1, {GPU: vanished})), parts("mig"), checkpoint_error="checksum").offered[
        GPU
    ] == parts("mig")


def test_another_plugin():
    """A GPU that another plugin offers is offered only in the same shape."""
    peer_devices = (PeerDevice("gpu", GPU, atom(GPU)),)
    assert step(NEW, whole(), peer_devices=peer_devices).offered[GPU] == whole()
    assert step(NEW, whole("a100"), peer_devices=peer_devices).offered[GPU] == ()


def test_an_update_that_changes_the_shape():
    """The new plugin serves the stored shape while the old one does, and changes it afterwards, with the usual gap."""
    peer_devices = (PeerDevice("gpu", GPU, atom(GPU)),)
    beside = step(Decision(step(NEW, whole()).memory), whole("a100"), 0, peer_devices=peer_devices)
    assert beside.offered[GPU] == whole()
    alone = step(beside, whole("a100"), 5)
    assert alone.offered[GPU] == ()
    assert step(alone, whole("a100"), 10).offered[GPU] == whole("a100")


def test_version_1_opens():
    """`shapes.json` as version 1 wrote it opens, and its stale entry does not block."""
    memory = stored.load(Path(__file__).with_name("formats") / "shapes.json", ShapeMemory)
    (shared,), (instance,) = memory.shapes.values()
    assert (shared.ids, shared.one_at_a_time, instance.ids) == (("GPU-a::0", "GPU-a::1"), True, ("MIG-1::3",))
    stale, other = (
        allocated(pod, whole("nvidia.com/gpu")[0]) for pod in ("bf52b2cd-b611-4e79-86b1-280b283185c3", "other")
    )
    assert blockers({GPU: (shared,)}, memory, [stale, other]) == [other]


def test_static_pod_returns():
    """An entry that was stale counts again once its ID has been on offer, since a static pod keeps its UID."""
    entry = allocated("static", whole()[0])
    away = step(NEW, whole("a100"), 0, entry, ended=frozenset({entry}))
    assert step(away, whole("a100"), 5, entry).offered[GPU] == whole("a100")
    back = step(Decision(away.memory), whole(), 10, entry)
    assert step(back, whole("a100"), 15, entry).busy == (GPU,)
