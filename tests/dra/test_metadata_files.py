"""The device metadata files come, stay true and go with their claim's spec."""

import errno
import json
import os
import shutil
from pathlib import Path

import pynvml
import pytest
from msgspec.structs import replace

from deviceplugin.dra.repair import repair
from deviceplugin.host import files
from deviceplugin.model.claims import Result
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.owners import Owner
from deviceplugin.state import stored
from tests.dra.test_preparer import Inside

BASE = "/var/run/kubernetes.io/dra-device-attributes"


@pytest.fixture
def start(idle_hopper, monkeypatch):
    """Starts a preparer in this process, with those gates."""
    started = []

    def start(gates="DeviceMetadata"):
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setitem(idle_hopper.env, "FEATURE_GATES", gates)
        started.append(Inside(idle_hopper))
        return started[-1]

    yield start
    for node in started:
        node.nvml.close()
    shutil.rmtree(folder(idle_hopper), ignore_errors=True)


def folder(rig):
    return Path(rig.socket).with_name("device-metadata")


def mounts(node, claim, device):
    found = node.rig.edits(claim)[device].get("mounts", ())
    return [mount for mount in found if mount["containerPath"].startswith(BASE)]


def repaired(node):
    return list(repair(node.preparer, node.scan, stored.load(node.rig.paths.ledger, Ledger).view(Owner.DRA)))


def test_each_device_mounts_its_requests_file_which_any_user_can_read(start):
    node = start()
    claim = node.allocate("a", 0)
    results = Result("pair/big", "node", "gpu-0"), Result("pair/big", "node", "gpu-1"), Result("one", "node", "gpu-2")
    node.claims["ml/a"] = replace(node.claims["ml/a"], results=results, pod_claim_name="vm")
    umask = os.umask(0o077)
    try:
        assert node.ask(claim) == [""]
    finally:
        os.umask(umask)
    for device, request, positions in (("gpu-0", "pair", (0, 1)), ("gpu-1", "pair", (0, 1)), ("gpu-2", "one", (2,))):
        (mount,) = mounts(node, claim, device)
        assert mount["containerPath"] == f"{BASE}/resourceclaimtemplates/vm/{request}/gpu.nvidia.com-metadata.json"
        path = Path(mount["hostPath"])
        assert ("ro" in mount["options"], path.parent, path.stat().st_mode & 0o777) == (True, folder(node.rig), 0o644)
        listed = json.loads(path.read_text().splitlines()[0])["requests"][0]["devices"]
        addresses = [one["attributes"]["resource.kubernetes.io/pciBusID"]["string"] for one in listed]
        assert addresses == [node.rig.card(position).pci for position in positions]
    node.preparer.unprepare("a")
    assert not list(folder(node.rig).iterdir())


def test_without_the_gate_there_is_no_file_and_no_mount(start):
    node = start("")
    assert (mounts(node, node.prepared("a", 0), "gpu-0"), folder(node.rig).exists()) == ([], False)


def test_the_next_driver_repairs_the_files_without_the_api_server_or_the_gate(start):
    """It leaves a right file alone, and removes those of unknown claims and what a kill has left half-written."""
    first = start()
    claims = [first.prepared(uid, position) for position, uid in enumerate("abc")]
    lost, torn, right = paths = sorted(folder(first.rig).iterdir())
    before, inode = [path.read_bytes() for path in paths], right.stat().st_ino
    lost.unlink()
    torn.write_bytes(b"")
    for name in ("gone_r.json", ".a_r.json.0badcafe.tmp"):
        lost.with_name(name).touch()
    node = start("")
    assert repaired(node) == []
    assert [path.read_bytes() for path in sorted(folder(node.rig).iterdir())] == before
    assert right.stat().st_ino == inode
    assert [mount["hostPath"] for mount in mounts(node, claims[0], "gpu-0")] == [str(lost)]


def test_the_file_goes_when_the_gpu_gets_another_owner(start):
    node = start()
    claim = node.prepared("a", 0)
    node.prepared("ab", 1)
    node.rig.own("hold", 0)
    repaired(node)
    assert not node.rig.spec_file(claim).exists()
    assert [path.name for path in folder(node.rig).iterdir()] == ["ab_r.json"]


def test_no_spec_is_left_with_a_mount_that_has_no_file(start, monkeypatch):
    node, replacing = start(), files.replacing
    claim = node.prepared("a", 0)

    def full_disk(path, *rest, **options):
        if path.parent == folder(node.rig):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return replacing(path, *rest, **options)

    monkeypatch.setattr(files, "replacing", full_disk)
    assert "No space left" in node.ask(other := node.allocate("b", 1))[0]
    (folder(node.rig) / "a_r.json").unlink()
    assert "No space left" in repaired(node)[0]
    assert (set(node.rig.records()), [node.rig.spec_file(one).exists() for one in (claim, other)]) == (
        {"a"},
        [False] * 2,
    )
