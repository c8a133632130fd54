"""The controller's Events and counts, for people."""

from collections import Counter
from collections.abc import Iterator, Mapping

from deviceplugin.fabric.policy.pools import ListedGpu, pool_name
from deviceplugin.fabric.types import Attachment

FAILURE = "FabricGpuFailed"


def phase_of(record: Attachment | None) -> str:
    return record.phase if record else "free"


def events_for(before: Attachment | None, after: Attachment | None) -> Iterator[tuple[str, str]]:
    """The type and text of each Event for one change of a record."""
    was, now = phase_of(before), phase_of(after)
    if after and after.failure and not (before and before.failure):
        yield FAILURE, f"is withdrawn: {after.failure}"
    if after and (was, now) == ("arriving", "attached"):
        yield "FabricGpuAttached", f"is attached for claim {after.claim}"
    if was == "detaching" and now != was:
        yield "FabricGpuDetached", "is detached"


def count_by_state(devices: Mapping[str, ListedGpu], records: Mapping[str, Attachment]) -> dict[tuple[str, str], int]:
    """The number of GPUs by pool and state."""
    others = (one for name, one in devices.items() if name not in records)
    states = Counter((pool_name(one.pool), "free" if one.gpu.state == "free" else "unavailable") for one in others)
    states.update((record.pool, record.state) for record in records.values())
    return dict(states)
