"""Draws a GPU's memory slices before and after a plan.

before |       2g.12gb       |       2g.12gb       |
                stays                 goes
after  |       2g.12gb       |  1g.6gb  |.. free ..|
                stays            new
"""

from collections.abc import Sequence

from msgspec import Struct

from deviceplugin.maintenance.mig.placement import gpu_instances
from deviceplugin.maintenance.mig.profiles import DeviceKind, profiles_of
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import GpuPlan

_WIDTH = 88  # of all the slices. With eight, a box of one has just room for `1g.10gb+me`.
_USUAL_SLICES = 8
_MARGIN = len("before ")


class _Box(Struct, frozen=True):
    start: int
    size: int
    text: str
    fate: str = ""
    fill: str = " "


def draw(gpu: Gpu, plan: GpuPlan) -> list[str]:
    """A line for before and one for after. Below each that has instances, a line says what becomes of them."""
    added = dict(plan.extend)
    before, after = [], []
    for one in gpu_instances(gpu):
        start, size = one.placement.start, one.placement.size
        compute = [kind.compute for kind in one.devices]
        if one.gi in plan.destroy:
            before.append(_Box(start, size, _text(one.profile, compute), "goes"))
            continue
        before.append(_Box(start, size, _text(one.profile, compute), "stays"))
        more = added.get(one.gi, ())
        after.append(_Box(start, size, _text(one.profile, [*compute, *more]), "extended" if more else "stays"))
    after += [
        _Box(new.placement.start, new.placement.size, _text(new.profile, new.compute), "new") for new in plan.create
    ]
    ends = [place.start + place.size for profile in profiles_of(gpu) for place in profile.placements]
    total = max([*ends, *(box.start + box.size for box in before)], default=_USUAL_SLICES)
    off = [_Box(0, total, "MIG off")]
    enabled_after = gpu.mig_enabled if plan.mode is None else plan.mode
    return [
        *_lines("before", before if gpu.mig_enabled else off, total),
        *_lines("after", after if enabled_after else off, total),
    ]


def _text(profile: str, compute: Sequence[int]) -> str:
    """`3g.20gb` for a GPU instance that is one device, and `3g.20gb 2c+1c` for one that is divided."""
    kind = DeviceKind.parse(profile)
    if kind is None:
        return "unknown"
    if list(compute) == [kind.slices]:
        return profile
    return f"{profile} {'+'.join(f'{size}c' for size in sorted(compute, reverse=True)) or '0c'}"


def _lines(title: str, boxes: Sequence[_Box], total: int) -> list[str]:
    row, fates = f"{title:<{_MARGIN}}|", " " * (_MARGIN + 1)
    for box in _with_free_room(boxes, total):
        width = box.size * (_WIDTH // total) - 1
        row += f"{box.text[:width]:{box.fill}^{width}}|"
        fates += f"{box.fate:^{width}} "
    return [row, fates.rstrip()] if fates.strip() else [row]


def _with_free_room(boxes: Sequence[_Box], total: int) -> list[_Box]:
    filled, end = [], 0
    for box in sorted(boxes, key=lambda one: one.start):
        if box.start > end:
            filled.append(_Box(end, box.start - end, " free ", fill="."))
        filled.append(box)
        end = box.start + box.size
    if end < total:
        filled.append(_Box(end, total - end, " free ", fill="."))
    return filled
