"""What is switched on here, and what of that the cluster can carry."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from deviceplugin.settings.gates import DYNAMIC_MIG, HEALTH_TAINTS, PASSTHROUGH, SHARES


class Features(Struct, frozen=True):
    """Our feature gates, with what the last probe found out about the cluster's."""

    gates: frozenset[str] = frozenset()
    shares: str = ""  # memory, unlimited or a number
    # Kubernetes 1.34 wants a counter set in the slice of its devices, and later versions in one of its own.
    counters: Literal["dropped", "together", "apart"] = "dropped"
    taints: bool = False  # our gate is on, and the cluster keeps the field
    sharing: bool = False  # likewise
    share_layout: Literal["one slice", "behind placeholders", "a slice each"] = "one slice"  # see `shares.py`

    @property
    def dynamic_mig(self) -> bool:
        return DYNAMIC_MIG in self.gates and self.counters != "dropped"

    @property
    def passthrough(self) -> bool:
        return PASSTHROUGH in self.gates and self.counters != "dropped"

    def shortfalls(self) -> Iterator[str]:
        """A warning for each of our gates that is on, while the cluster's gate for it is off."""
        for gate, works, theirs, instead in (
            (DYNAMIC_MIG, self.dynamic_mig, "DRAPartitionableDevices", "only existing MIG instances are published"),
            (PASSTHROUGH, self.passthrough, "DRAPartitionableDevices", "no VFIO device is published"),
            (HEALTH_TAINTS, self.taints, "DRADeviceTaints", "unhealthy devices are left out, not tainted"),
            (SHARES, self.sharing, "DRAConsumableCapacity", "each device goes to one claim"),
        ):
            if gate in self.gates and not works:
                yield f"{gate} needs the cluster's feature gate {theirs}, which is off, so {instead}"
        if self.share_layout == "a slice each":
            yield (
                "shares do not pack: on Kubernetes 1.34, every DeviceClass for this driver has to select by `type`, "
                "and the driver needs the right to list them; mend that, and restart it"
            )
