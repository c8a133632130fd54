"""NVIDIA's feature gates for DRA."""

from collections.abc import Iterable

from deviceplugin.errors import BadInputError
from deviceplugin.parsing.documents import match_key
from deviceplugin.settings.kinds import BOOLEAN, Kind

TIME_SLICING, MPS, DYNAMIC_MIG = "TimeSlicingSettings", "MPSSupport", "DynamicMIG"
PASSTHROUGH, HEALTH_TAINTS, SHARES = "PassthroughSupport", "NVMLDeviceHealthCheck", "ConsumableShares"
_OURS = (TIME_SLICING, MPS, DYNAMIC_MIG, PASSTHROUGH, HEALTH_TAINTS, SHARES)
_UNSUPPORTED = ("FabricManagerPartitioning", "DeviceMetadata")


def _parse(text: str) -> str:
    name, equals, value = text.partition("=")
    gate = match_key(name, (*_OURS, *_UNSUPPORTED))
    on = BOOLEAN.parse(value.strip()) if equals else True
    if gate is None:
        raise ValueError(text)
    if on and gate in _UNSUPPORTED:
        raise BadInputError(f"gpuplug does not have the feature gate {gate}", "remove it, or set it to false")
    return f"{gate}={str(on).lower()}"


KIND = Kind(f"{', '.join(_OURS)}, each with =true or =false", _parse, "GATE", words=_OURS)


def enabled_gates(pairs: Iterable[str], shares: str) -> frozenset[str]:
    """The gates that are on. Refuses those that cannot work together."""
    last = dict(pair.split("=") for pair in pairs)
    gates = frozenset(gate for gate, value in last.items() if value == "true")
    if shares in ("", "disabled"):
        return gates - {SHARES}
    if SHARES not in gates:
        raise BadInputError(f"consumable-shares is {shares}, but its gate is off", f"add --feature-gates {SHARES}=true")
    if conflicts := gates & {DYNAMIC_MIG, PASSTHROUGH}:
        raise BadInputError(
            f"consumable-shares cannot go with {min(conflicts)}: the scheduler does not charge a shared device's "
            "counters, so it would hand out overlapping devices",
            "turn one off",
        )
    return gates
