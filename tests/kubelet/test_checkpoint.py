import json
import os

import pytest

from deviceplugin.kubelet.checkpoint import FILE_NAME, CheckpointError, checkpoint_snapshot, read_checkpoint

ENTRY = {
    "PodUID": "bf52b2cd-b611-4e79-86b1-280b283185c3",
    "ContainerName": "check",
    "ResourceName": "nvidia.com/gpu",
    "DeviceIDs": {"-1": ["tegra"]},
    "AllocResp": "Ch8KFk5WSURJQV9WSVNJQkxFX0RFVklDRVMSBXRlZ3Jh",
}


def write(folder, entries, registered, checksum):
    data = {"PodDeviceEntries": entries, "RegisteredDevices": {"nvidia.com/gpu": [registered]}}
    (folder / FILE_NAME).write_text(json.dumps({"Data": data, "Checksum": checksum}))


def test_real_checksums(tmp_path):
    """Checkpoints that real kubelets wrote, with and without a pod, pass their checksum."""
    write(tmp_path, [ENTRY], "tegra", 3660592824)
    assert read_checkpoint(str(tmp_path)).entries[0].ids == ["tegra"]
    write(tmp_path, None, "GPU-0650a168-e770-3ea8-8ac3-8a1d419763e0", 3952659280)
    assert read_checkpoint(str(tmp_path)).entries is None


def test_untrusted_checkpoint(tmp_path):
    """A changed or cut checkpoint is an error, which a missing one is not."""
    assert read_checkpoint(str(tmp_path)) is None
    write(tmp_path, None, "tegra", 3660592824)
    with pytest.raises(CheckpointError, match="checksum"):
        read_checkpoint(str(tmp_path))
    (tmp_path / FILE_NAME).write_text('{"Data":{')
    with pytest.raises(CheckpointError, match="cannot read"):
        read_checkpoint(str(tmp_path))


def test_snapshot(tmp_path):
    """A snapshot is decoded once, has each Allocate response, and keeps its entries when the checksum fails."""
    write(tmp_path, [ENTRY], "tegra", 3660592824)
    snapshot = checkpoint_snapshot(str(tmp_path), cached=True)
    assert checkpoint_snapshot(str(tmp_path), cached=True) is snapshot and snapshot.error is None
    assert snapshot.entries[0].allocate_response.envs == {"NVIDIA_VISIBLE_DEVICES": "tegra"}
    write(tmp_path, [ENTRY | {"AllocResp": "/w=="}], "tegra", 1)
    damaged = checkpoint_snapshot(str(tmp_path), cached=True)
    assert "checksum" in damaged.error
    assert [(entry.ids, entry.allocate_response) for entry in damaged.entries] == [(["tegra"], None)]


def test_evidence_is_never_cached(tmp_path):
    """The agent notices even a change that leaves the file's inode, time and size as they were."""
    write(tmp_path, [ENTRY], "tegra", 3660592824)
    assert checkpoint_snapshot(str(tmp_path), cached=True).data == read_checkpoint(str(tmp_path))
    before = (tmp_path / FILE_NAME).stat()
    write(tmp_path, [ENTRY], "other", 3660592824)
    os.utime(tmp_path / FILE_NAME, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(CheckpointError, match="checksum"):
        read_checkpoint(str(tmp_path))
