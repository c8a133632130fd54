"""NVIDIA's feature gates for DRA."""

from collections.abc import Iterable

from deviceplugin.errors import BadInputError
from deviceplugin.parsing.documents import match_key
from deviceplugin.settings.kinds import BOOLEAN, Kind

TIME_SLICING, MPS, DYNAMIC_MIG = "TimeSlicingSettings", "MPSSupport", "DynamicMIG"
PASSTHROUGH, HEALTH_TAINTS, SHARES = "PassthroughSupport", "NVMLDeviceHealthCheck", "ConsumableShares"
DEVICE_METADATA = "DeviceMetadata"
_OURS = (TIME_SLICING, MPS, DYNAMIC_MIG, PASSTHROUGH, HEALTH_TAINTS, SHARES, DEVICE_METADATA)

# NVIDIA has these off by default, so whoever turns one on counts on it. Each has what it stands for.
_LACKING = {
    "FabricManagerPartitioning": "Fabric Manager partitions",
    "HostManagedIMEXDaemon": "ComputeDomains",
    "DRAListTypeAttributes": "attributes that are lists",
    "LoggingAlphaOptions": "the log options of Kubernetes' Go libraries",
    "AllAlpha": "every alpha gate, FabricManagerPartitioning among them",
}
# NVIDIA has these on by default, so `=true` asks for no more than leaving them out does. None changes a GPU's claim.
_WITHOUT_EFFECT = {
    "IMEXDaemonsWithDNSNames": "ComputeDomains",
    "ComputeDomainCliques": "ComputeDomains",
    "CrashOnNVLinkFabricErrors": "ComputeDomains",
    "ContextualLogging": "the log options of Kubernetes' Go libraries",
    "LoggingBetaOptions": "the log options of Kubernetes' Go libraries",
    "AllBeta": "ComputeDomains and the log options of Kubernetes' Go libraries",
}


def _parse(text: str) -> str:
    name, equals, value = text.partition("=")
    gate = match_key(name, (*_OURS, *_LACKING, *_WITHOUT_EFFECT))
    on = BOOLEAN.parse(value.strip()) if equals else True
    if gate is None:
        raise ValueError(text)
    if on and gate in _LACKING:
        problem = f"gpuplug does not have the feature gate {gate}, which is for {_LACKING[gate]}"
        raise BadInputError(problem, "remove it, or set it to false")
    return f"{gate}={str(on).lower()}"


KIND = Kind(f"{', '.join(_OURS)}, each with =true or =false", _parse, "GATE", words=_OURS)


def _turned_on(pairs: Iterable[str]) -> frozenset[str]:
    last = dict(pair.split("=") for pair in pairs)
    return frozenset(gate for gate, value in last.items() if value == "true")


def gates_without_effect(pairs: Iterable[str]) -> list[str]:
    """A line for the log about each gate that is on and does nothing here."""
    return [
        f"the feature gate {gate} has no effect: it is for {_WITHOUT_EFFECT[gate]}, which gpuplug does not have"
        for gate in sorted(_turned_on(pairs).intersection(_WITHOUT_EFFECT))
    ]


def enabled_gates(pairs: Iterable[str], shares: str) -> frozenset[str]:
    """Those of our gates that are on. Refuses those that cannot work together."""
    gates = _turned_on(pairs).intersection(_OURS)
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
