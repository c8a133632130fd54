"""The controller's work, as people see it."""

from collections import Counter
from collections.abc import Iterator, Mapping

from deviceplugin.fabric.policy.pools import Listed, pool_name
from deviceplugin.fabric.types import Attachment

FAILURE = "FabricGpuFailed"


def news(before: Attachment | None, after: Attachment | None) -> Iterator[tuple[str, str]]:
    """The Events of one step."""
    was, now = before and before.phase, after and after.phase
    if after and after.failure and not (before and before.failure):
        yield FAILURE, f"is withdrawn: {after.failure}"
    if after and (was, now) == ("arriving", "attached"):
        yield "FabricGpuAttached", f"is attached for claim {after.claim}"
    if was == "detaching" != now:
        yield "FabricGpuDetached", "is detached"


def census(devices: Mapping[str, Listed], records: Mapping[str, Attachment]) -> dict[tuple[str, str], int]:
    """The number of GPUs by pool and state."""
    others = (one for name, one in devices.items() if name not in records)
    states = Counter((pool_name(one.pool), "free" if one.gpu.state == "free" else "unavailable") for one in others)
    states.update((record.pool, record.state) for record in records.values())
    return dict(states)
