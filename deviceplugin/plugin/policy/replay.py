"""The answers that the kubelet replays, after the indexes or the minors of the GPUs have changed.

The kubelet stores each answer to Allocate, and uses it again whenever the container starts, also after a reboot. An
index in it was right when it was given. Where that index is a CDI name, the spec can keep it true, by leaving the name
with the pod's own GPU. An index in a variable, or the path of a node, is beyond our reach and can only be reported.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from deviceplugin.model.inventory import Inventory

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


def pinned_indexes(answers: Sequence[Replayed], now: Mapping[str, str]) -> dict[str, str | None]:
    """For each CDI name that is an index, a device that all its pods have, or None. `now` has the IDs by index."""
    answers = [answer for answer in answers if answer.has_uuids]
    candidates: dict[str, frozenset[str]] = {}
    together: dict[str, set[str]] = {}  # the names that share an answer, and so need different devices
    for answer in answers:
        for index in (indexes := answer.cdi_indexes):
            candidates[index] = candidates.get(index, answer.devices) & answer.devices
            together.setdefault(index, set()).update(indexes)

    def urgency(index: str) -> tuple[bool, bool, int, str]:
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
    for gpu in (gpu for gpu in inventory.gpus if gpu.answers):
        meanings[gpu.index] = {gpu.id}
        for instance in gpu.instances:
            for name in (instance.index, *instance.capability_nodes):
                meanings.setdefault(name, set()).add(instance.uuid)
        if gpu.node:
            meanings[gpu.node] = {gpu.id, *(instance.uuid for instance in gpu.instances)}
    for answer in (answer for answer in answers if answer.has_uuids):
        used = answer.nodes if answer.names else answer.nodes | answer.visible  # a spec overrides the variable
        if wrong := sorted(name for name in used if name in meanings and answer.devices.isdisjoint(meanings[name])):
            yield (
                f"pod {answer.pod} was given {', '.join(sorted(answer.devices))} as {', '.join(wrong)}, which is "
                "another device now, and the kubelet reuses that answer; delete the pod if it still exists"
            )
