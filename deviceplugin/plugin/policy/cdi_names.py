"""Decides which CDI names the plugin defines, and which GPU each stands for.

A name is defined if a new answer to Allocate may use it, or if an old answer did. The kubelet stores each answer, and
replays it whenever the container starts, also after a reboot. By then an index in it may belong to another GPU.

Where that index is a CDI name, the spec *pins* it to the pod's own GPU, and the GPU that has the index now goes by its
UUID. An index in a variable, or the path of a device node, is beyond the spec's reach and can only be reported.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Shapes
from deviceplugin.settings.table import Settings

_INDEX = re.compile(r"[0-9]+(:[0-9]+)?")


class Replayed(Struct, frozen=True):
    """One container's stored answer."""

    pod: str = ""
    devices: frozenset[str] = frozenset()  # what the kubelet counts as the pod's, without replica numbers
    names: frozenset[str] = frozenset()  # CDI's, as `class=name`
    visible: frozenset[str] = frozenset()  # the names for NVIDIA's runtime
    nodes: frozenset[str] = frozenset()

    @property
    def has_uuids(self) -> bool:
        """Other IDs, such as a Jetson's, do not tell one GPU from another."""
        return bool(self.devices) and all(device.startswith(("GPU-", "MIG-")) for device in self.devices)

    @property
    def cdi_indexes(self) -> frozenset[str]:
        names = (name.removeprefix("gpu=") for name in self.names)
        return frozenset(filter(_INDEX.fullmatch, names))


class CdiNames(Struct, frozen=True):
    """What the specs are to define."""

    gpus: dict[str, str]  # by name, the ID of its GPU or the UUID of its MIG instance
    replayed: frozenset[str]  # the names in stored answers, as `class=name`
    reserved: frozenset[str]  # those of them that no new answer may use, because they are another GPU's index now


def cdi_names(
    gpus: Sequence[Gpu],
    settings: Settings,
    owners: Owners,
    shapes: Shapes,
    answers: Sequence[Replayed],
    *,
    has_peer: bool,
) -> CdiNames:
    """`gpus` are those whose device nodes are known. A peer shares the spec, and may use the other ID strategy."""
    replayed = frozenset(name for answer in answers for name in answer.names)
    indexes = {index: device for _, device, index in _devices(gpus)}
    pinned = _pinned_indexes(answers, indexes)
    advertised = {share.device for shape in shapes.values() for share in shape if settings.uses_cdi}
    defined: dict[str, str] = {}
    for atom, device, index in _devices(gpus):
        own = (device, index) if pinned.get(index, device) == device else (device,)
        names = [name for name in own if f"gpu={name}" in replayed]
        names += [name for name, pinned_to in pinned.items() if pinned_to == device]
        if device in advertised and has_peer:
            names = [*own, *names]
        elif device in advertised:
            names.insert(0, index if settings.device_id_strategy == "index" and index in own else device)
        if owners.may_inject(atom):
            defined |= dict.fromkeys(names, device)
    reserved = frozenset(f"gpu={index}" for index, device in pinned.items() if device != indexes.get(index))
    return CdiNames(defined, replayed, reserved)


def _devices(gpus: Sequence[Gpu]) -> Iterator[tuple[Atom, str, str]]:
    """The atom, the ID and the index of each GPU and MIG instance."""
    for gpu in gpus:
        yield Atom(gpu.id), gpu.id, gpu.index
        yield from ((Atom(gpu.id, i.gi, i.ci), i.uuid, i.index) for i in gpu.instances)


def _pinned_indexes(answers: Sequence[Replayed], now: Mapping[str, str]) -> dict[str, str | None]:
    """For each CDI name that is an index, a device that all its pods have, or None. `now` has the IDs by index."""
    answers = [answer for answer in answers if answer.has_uuids]
    candidates: dict[str, frozenset[str]] = {}
    together: dict[str, set[str]] = {}  # the names that share an answer, and so need different devices
    for answer in answers:
        for index in answer.cdi_indexes:
            candidates[index] = candidates.get(index, answer.devices) & answer.devices
            together.setdefault(index, set()).update(answer.cdi_indexes)

    def urgency(index: str) -> tuple[bool, bool, int, str]:
        """Names with no choice come first, and then those that can keep their present meaning."""
        return len(candidates[index]) > 1, now.get(index) not in candidates[index], len(candidates[index]), index

    # An answer does not say which of its names was which device, and its container gets them all either way.
    pinned: dict[str, str | None] = {}
    for index in sorted(candidates, key=urgency):
        left = candidates[index] - {pinned.get(other) for other in together[index]}
        pinned[index] = now[index] if now.get(index) in left else min(left, default=None)
    return pinned


def misdirected(answers: Sequence[Replayed], inventory: Inventory) -> Iterator[str]:
    """A warning for each pod whose answer would now give it another GPU, in a way that no spec can change."""
    meanings: dict[str, set[str]] = {}  # by index or node, the devices to which it rightly belongs
    for gpu in (gpu for gpu in inventory.gpus if gpu.responds):
        meanings[gpu.index] = {gpu.id}
        for instance in gpu.instances:
            for name in (instance.index, *instance.capability_nodes):
                meanings.setdefault(name, set()).add(instance.uuid)
        if gpu.node:
            meanings[gpu.node] = {gpu.id, *(instance.uuid for instance in gpu.instances)}
    for answer in (answer for answer in answers if answer.has_uuids):
        used = answer.nodes if answer.names else answer.nodes | answer.visible  # A spec overrides the variable.
        if wrong := sorted(name for name in used if name in meanings and answer.devices.isdisjoint(meanings[name])):
            yield (
                f"pod {answer.pod} was given {', '.join(sorted(answer.devices))} as {', '.join(wrong)}, which is "
                "another device now, and the kubelet reuses that answer; delete the pod if it still exists"
            )
