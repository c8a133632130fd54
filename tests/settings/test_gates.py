"""Every name that NVIDIA's --feature-gates takes."""

import pytest

from deviceplugin.errors import BadInputError
from deviceplugin.settings.gates import enabled_gates, gates_without_effect
from deviceplugin.settings.resolve import resolve

OURS = [
    "TimeSlicingSettings",
    "MPSSupport",
    "DynamicMIG",
    "PassthroughSupport",
    "NVMLDeviceHealthCheck",
    "DeviceMetadata",
]
OFF_THERE = [
    "FabricManagerPartitioning",
    "HostManagedIMEXDaemon",
    "DRAListTypeAttributes",
    "LoggingAlphaOptions",
    "AllAlpha",
]
ON_THERE = [
    *("IMEXDaemonsWithDNSNames", "ComputeDomainCliques", "CrashOnNVLinkFabricErrors"),
    *("ContextualLogging", "LoggingBetaOptions", "AllBeta"),
]


def given(names, value):
    text = ",".join(f"{name}={value}" for name in names)
    return resolve(("dra",), {}, {"FEATURE_GATES": text}).settings.feature_gates


def test_every_gate_is_taken_when_it_is_off():
    pairs = given([*OURS, "ConsumableShares", *OFF_THERE, *ON_THERE], "false")
    assert (enabled_gates(pairs, ""), gates_without_effect(pairs)) == (set(), [])


@pytest.mark.parametrize("gate", OFF_THERE)
def test_a_gate_that_we_lack_is_refused_by_name_when_it_is_on(gate):
    with pytest.raises(BadInputError, match=f"does not have the feature gate {gate}, .*; remove it, or set it"):
        given(["DynamicMIG", gate], "true")


def test_nvidias_defaults_can_be_spelled_out():
    """They turn nothing on, and each is named as having no effect."""
    pairs = given([*OURS, *ON_THERE], "true")
    assert enabled_gates(pairs, "") == set(OURS)
    assert [line.split()[3] for line in gates_without_effect(pairs)] == sorted(ON_THERE)
