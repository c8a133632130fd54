"""What an earlier version stored."""

from pathlib import Path

from deviceplugin.model import claims
from deviceplugin.model.attributes import Placement
from deviceplugin.model.claims import DeviceConfig, MpsConfig
from deviceplugin.state.claims import read_prepared

SAMPLE = Path(__file__).with_name("formats") / "claims.json"


def test_version_1_opens():
    """With all that Unprepare needs to undo each kind of change, and only in the boot that made them."""
    record, placement = read_prepared(SAMPLE, "boot-1")["u1"], Placement(19, 1, 1)
    assert (record.name, record.pods, record.completed) == ("ml/train", ("pod-1",), True)
    assert [(d.atom, d.placement, d.share, d.pci, d.config) for d in record.owned] == [
        ("GPU-a/gi7/ci0", placement, None, None, DeviceConfig(mps=MpsConfig(50, 1 << 30, (("0", 2 << 30),), True))),
        ("GPU-b", None, "s1", None, DeviceConfig(time_slice=3)),
        ("GPU-c", None, None, "0000:65:00.0", DeviceConfig(iommufd=True, iommu_api=True)),
    ]
    assert record.changes == (
        claims.MigMode("GPU-a"),
        claims.MigPartition("GPU-a@1", "GPU-a", placement, 7, "MIG-1"),
        claims.ComputeMode("GPU-b", 3),
        claims.TimeSlice("GPU-b"),
        claims.MpsDaemon("/run/nvidia/mps/claim-u1-1", ("MIG-1",), ("set_default_active_thread_percentage 50",), True),
        claims.VfioBinding("0000:65:00.0", True),
    )
    assert not read_prepared(SAMPLE, "boot-2")
