import json

import pytest

from deviceplugin.kubelet.checkpoint import FILE_NAME, CheckpointError, read_checkpoint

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
