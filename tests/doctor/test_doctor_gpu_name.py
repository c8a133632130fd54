"""Why pods that ask for nvidia.com/gpu get DRA's GPUs, or do not. tests/e2e/test_dra_extended.py runs 1.34."""

import pytest

from deviceplugin.doctor.gpu_name import NameFacts, judge

OURS = ("gpu.nvidia.com",)
REGISTERED = {"plugin_has_name": True, "kubelet_has_name": True}
FORGOTTEN = dict.fromkeys(REGISTERED, False)
AS_SHIPPED = {"node": "gpu-7", "allocatable": 0, "classes": OURS, "intended": OURS, **REGISTERED}


@pytest.mark.parametrize(
    ("version", "changes", "expected", "words"),
    [
        ("v1.36.2", {}, "ok ok", "served through the DeviceClass gpu.nvidia.com ->"),
        ("v1.35.0-gke.1", {}, "ok ok", "if the kubelet has the gate DRAExtendedResource"),
        ("v1.34.3", {}, "warning gpu-name-listed", "GPUPLUG_RESOURCE_NAME=nvidia.com/gpu-plugin"),
        ("v1.34.3", {"plugin_has_name": False}, "warning gpu-name-listed", "again in five minutes"),
        ("v1.34.3", FORGOTTEN, "warning gpu-name-listed", "kubectl patch node gpu-7"),
        ("v1.34.3", FORGOTTEN | {"allocatable": None}, "ok ok", "served through"),
        ("v1.34.3", {"classes": ()}, "warning gpu-name-dropped", "turn that gate on"),
        ("v1.36.2", {"classes": ()}, "warning gpu-name-dropped", "apply the manifest or chart again"),
        ("v1.34.3", {"classes": (), "intended": ()}, "ok ok", "no DeviceClass has the name"),
        ("v1.34.3", {"classes": (), "allocatable": 2}, "ok ok", "only the plugin's 2"),
        ("v1.36.2", {"allocatable": 2}, "ok ok", "only the plugin's 2"),
        ("v1.36.2", {"classes": (*OURS, "a100")}, "warning gpu-name-twice", "gpu.nvidia.com, a100"),
        ("v1.36.2", {"classes": ("a100",), "intended": ()}, "ok ok", "through the DeviceClass a100"),
    ],
)
def test_each_case_has_one_finding(version, changes, expected, words):
    (found,) = judge(NameFacts(kubelet_version=version, **AS_SHIPPED | changes))
    assert f"{found.level} {found.code}" == expected
    assert words in f"{found.evidence} -> {found.fix}"
