"""Whether the driver may write its ResourceSlices, given what it has heard from the kubelet.

A pod that is placed on a device of an unregistered driver never starts, so such a driver publishes nothing. But the
slices that it finds are usually those of its predecessor, from before a restart or an upgrade, and the kubelet will
register it within seconds. So it leaves them alone at first, and withdraws them only if no registration comes.
"""

from typing import Literal

# The kubelet looks for new drivers once a second, and itself removes the slices of a driver that is gone for 30 s.
REGISTRATION_SECONDS = 60

Publication = Literal["publish", "leave", "withdraw"]


def publication(unregistered_for: float | None) -> Publication:
    """`unregistered_for` is in seconds, and None for a registered driver."""
    if unregistered_for is None:
        return "publish"
    return "leave" if unregistered_for < REGISTRATION_SECONDS else "withdraw"
