"""Atoms: the parts of a node's GPUs that an assignment can ask for."""

import functools
import re
from collections.abc import Collection, Iterable

from msgspec import Struct

from deviceplugin.model.inventory import TEGRA, WSL, Inventory

_NUMBER = r"(0|[1-9][0-9]{0,8})"
_ATOM = re.compile(
    rf"(GPU-[0-9a-z](?:[0-9a-z-]{{0,56}}[0-9a-z])?|{TEGRA}|{WSL})(?:/gi{_NUMBER}(?:/ci{_NUMBER})?|/slot{_NUMBER})?",
    re.IGNORECASE | re.ASCII,
)


class Atom(Struct, frozen=True):
    """A GPU, a MIG GPU instance, one of its compute instances, or a slot (a share of a GPU)."""

    gpu: str
    gi: int | None = None
    ci: int | None = None
    slot: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Atom | None":
        match = _ATOM.fullmatch(text.strip())
        if not match:
            return None
        gpu, *numbers = match.groups()
        gi, ci, slot = (None if number is None else int(number) for number in numbers)
        return cls(gpu.lower().replace("gpu-", "GPU-", 1), gi, ci, slot)

    def __str__(self) -> str:
        parts = (("gi", self.gi), ("ci", self.ci), ("slot", self.slot))
        return self.gpu + "".join(f"/{name}{number}" for name, number in parts if number is not None)

    @property
    def unit(self) -> "Atom":
        """What changes owner with this atom: its GPU instance, or else its whole GPU."""
        return Atom(self.gpu, self.gi)

    def overlaps(self, other: "Atom") -> bool:
        if self.gpu != other.gpu:
            return False
        if self.slot is not None and other.slot is not None:
            return self.slot == other.slot
        if self.gi is None or other.gi is None:
            return True
        return self.gi == other.gi and (self.ci is None or other.ci is None or self.ci == other.ci)


def any_overlap(atoms: Iterable[Atom], others: Collection[Atom]) -> bool:
    return any(one.overlaps(other) for one in atoms for other in others)


@functools.lru_cache(maxsize=4096)
def atom(text: str) -> Atom:
    """Parses text that gpuplug wrote itself. Raises ValueError."""
    parsed = Atom.parse(text)
    if parsed is None:
        raise ValueError(f"{text!r} is no atom")
    return parsed


def atom_of(device_id: str, inventory: Inventory | None) -> Atom | None:
    """The atom behind a device ID of the kubelet, or None, as for a MIG instance that the driver does not show."""
    name = device_id.partition("::")[0]
    for gpu in inventory.gpus if inventory else ():
        if name in (gpu.id, gpu.uuid):
            return Atom(gpu.id)
        for instance in gpu.instances:
            if name == instance.uuid:
                return Atom(gpu.id, instance.gi, instance.ci)
    return Atom.parse(name)
