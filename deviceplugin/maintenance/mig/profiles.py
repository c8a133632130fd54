"""The MIG profiles of a GPU, their names, and the limits on how many it can have.

Some drivers list no profile while MIG is off. For the common models a built-in table stands in, so that a layout can be
checked before anything is touched. No instance is ever made from that table: once MIG is on, the driver's list is used.
"""

import math
import re
from collections.abc import Sequence

from msgspec import Struct

from deviceplugin.errors import BadInputError
from deviceplugin.model.attributes import MigProfile, Placement
from deviceplugin.model.inventory import Gpu

_NAME = re.compile(r"(?:([1-9])c\.)?(([1-9])g\.[0-9]{1,4}gb(?:[+-][a-z][a-z0-9.,]{0,30})?)")
_COMPUTE_SIZES = (1, 2, 3, 4)  # short of a whole GPU instance


class DeviceKind(Struct, frozen=True):
    """What a name such as `1c.3g.20gb` says: a compute instance of one slice, in a GPU instance of `3g.20gb`."""

    profile: str
    slices: int  # the GPU instance's compute slices
    compute: int

    @classmethod
    def parse(cls, name: str) -> "DeviceKind | None":
        match = _NAME.fullmatch(name)
        return cls(match[2], int(match[3]), int(match[1] or match[3])) if match else None

    def __str__(self) -> str:
        return self.profile if self.compute == self.slices else f"{self.compute}c.{self.profile}"


class _Geometry(Struct, frozen=True):
    """A row of the built-in table."""

    id: int
    slices: int  # compute slices
    size: int  # memory slices
    starts: tuple[int, ...]
    suffix: str = ""


# As in NVIDIA's MIG user guide. The whole GPU comes last.
_FOUR_SLICES = (
    _Geometry(14, 1, 1, (0, 1, 2, 3)),
    _Geometry(21, 1, 1, (0, 1, 2, 3), "+me"),
    _Geometry(5, 2, 2, (0, 2)),
    _Geometry(6, 2, 2, (0, 2), "+me"),
    _Geometry(0, 4, 4, (0,)),
)
_SEVEN_SLICES = (
    _Geometry(19, 1, 1, (0, 1, 2, 3, 4, 5, 6)),
    _Geometry(20, 1, 1, (0, 1, 2, 3, 4, 5, 6), "+me"),
    _Geometry(15, 1, 2, (0, 2, 4, 6)),
    _Geometry(14, 2, 2, (0, 2, 4)),
    _Geometry(9, 3, 4, (0, 4)),
    _Geometry(5, 4, 4, (0,)),
    _Geometry(0, 7, 8, (0,)),
)
_MODELS: dict[str, tuple[_Geometry, ...]] = {"A30": _FOUR_SLICES}
_MODELS |= dict.fromkeys(("A100", "A800", "H100", "H800", "H200", "GH200", "B200", "GB200"), _SEVEN_SLICES)


def profiles_of(gpu: Gpu) -> tuple[MigProfile, ...]:
    """The driver's profiles, or else the built-in ones. Empty where neither knows any."""
    if gpu.attributes.profiles or not gpu.mig_capable or not gpu.memory_bytes:
        return gpu.attributes.profiles
    for word in re.findall(r"\w+", gpu.name or ""):
        if table := _MODELS.get(word):
            return tuple(_built_in(row, table[-1].size, gpu.memory_bytes) for row in table)
    return ()


def _built_in(row: _Geometry, memory_slices: int, gpu_bytes: int) -> MigProfile:
    # This is the rounding of `gpu.queries.profile_name`, which a pure module cannot import.
    gigabytes = int(row.size / memory_slices * math.ceil(gpu_bytes / (1 << 30)) + 0.5)
    # A GPU has one optical flow accelerator, so only one of its instances can have the media extensions.
    has_accelerator = row.suffix == "+me" or row.size == memory_slices
    return MigProfile(
        id=row.id,
        name=f"{row.slices}g.{gigabytes}gb{row.suffix}",
        capacities=(("memory", gpu_bytes * row.size // memory_slices), ("ofaEngines", int(has_accelerator))),
        placements=tuple(Placement(row.id, start, row.size) for start in row.starts),
        most=1 if has_accelerator else len(row.starts),
    )


def unknown_profiles_error(gpu: Gpu) -> BadInputError:
    problem = f"the driver lists no MIG profile for GPU {gpu.index} ({gpu.name or 'unknown model'})"
    if gpu.mig_enabled:
        return BadInputError(problem, "check that `nvidia-smi mig -lgip` lists some, and that gpuplug runs as root")
    return BadInputError(f"{problem} while MIG is off", "apply all-enabled first")


def slices_of(profile: MigProfile) -> int:
    """Its compute slices, or 0 for a name of a form that no config can ask for."""
    kind = DeviceKind.parse(profile.name)
    return kind.slices if kind else 0


def compute_sizes(slices: int) -> tuple[int, ...]:
    """The compute instances that a GPU instance can hold: up to half of it, rounded up, or all of it."""
    return (*(size for size in _COMPUTE_SIZES if size < slices and 2 * size <= slices + 1), slices)


def engines_of(profiles: Sequence[MigProfile]) -> dict[str, int]:
    """What the GPU has of each engine, which is what its largest profile gets."""
    totals: dict[str, int] = {}
    for profile in profiles:
        for engine, count in profile.capacities:
            totals[engine] = max(totals.get(engine, 0), count)
    totals.pop("memory", None)  # the placements share it out
    return totals


def most_that_fit(profile: MigProfile, profiles: Sequence[MigProfile]) -> int:
    """How many of one profile an empty GPU can have. The driver's own count is wrong on some A30s."""
    side_by_side = end = 0
    for placement in sorted(profile.placements, key=lambda one: one.start):
        if placement.start >= end:
            side_by_side += 1
            end = placement.start + placement.size
    engines = engines_of(profiles)
    limits = [engines[engine] // count for engine, count in profile.capacities if count and engine in engines]
    if profile.most is not None:
        limits.append(profile.most)
    return min([side_by_side, *limits])
