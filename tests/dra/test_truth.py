"""A claim's spec names only its own GPUs' nodes, and its devices stay for as long as its pods run."""

import errno
import os
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deviceplugin.dra import preparer as preparing
from deviceplugin.dra import users
from deviceplugin.dra.repair import repair
from deviceplugin.host import files, process_table
from deviceplugin.host.view import HostView
from deviceplugin.kube.client import ApiError
from deviceplugin.model.claims import TimeSlice
from deviceplugin.model.owners import NOTHING, Owner
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state.ledger_client import LedgerClient
from tests.dra.test_prepare import SMALL
from tests.dra.test_preparer import FIRST, LATER
from tests.dra.test_preparer import node as node
from tests.support.dra import config


def repaired(node, gpus, owners=None):
    """One repair, on a host that has these GPUs now. Returns the warnings."""
    scan = replace(node.scan, inventory=gpus and replace(node.scan.inventory, gpus=tuple(gpus)))
    with node.preparer.lock:
        return list(repair(node.preparer, scan, owners or LedgerClient(node.settings, "test", Owner.DRA).owners()))


def swapped(node):
    first, second, *others = node.scan.inventory.gpus
    return replace(first, minor=second.minor), replace(second, minor=first.minor), *others


def test_a_claim_loses_a_gpu_whose_minor_went_to_another_and_keeps_the_rest(node):
    claim = node.allocate("a", 0)
    (result,) = node.claims["ml/a"].results
    node.claims["ml/a"] = replace(node.claims["ml/a"], results=(result, replace(result, device="gpu-1")))
    assert node.ask(claim) == [""]
    first, *others = gpus = node.scan.inventory.gpus
    (warning,) = repaired(node, [replace(first, fault="gone"), replace(first, id="GPU-new", uuid="GPU-new"), *others])
    assert f"the driver does not answer for {first.id}" in warning
    assert set(node.rig.edits(claim)) == {"gpu-1", None}
    assert not repaired(node, gpus)
    assert set(node.rig.edits(claim)) == {"gpu-0", "gpu-1", None}


@pytest.mark.parametrize("left", [slice(1, None), None], ids=["its GPU is not listed", "NVML does not answer"])
def test_a_spec_that_cannot_be_checked_goes(node, left):
    claim = node.prepared("a", 0)
    assert repaired(node, left and node.scan.inventory.gpus[left])
    assert not node.rig.spec_file(claim).exists()


def test_a_spec_follows_its_gpu_although_no_ledger_can_be_read(node):
    claim = node.prepared("a", 0)
    repaired(node, swapped(node), NOTHING)
    assert {"/dev/nvidia0", "/dev/nvidia1"} & set(node.rig.nodes(claim, "gpu-0")) == {"/dev/nvidia1"}


def test_a_spec_that_cannot_be_written_again_goes(node, monkeypatch):
    def full(path, *_, **__):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    claim = node.prepared("a", 0)
    monkeypatch.setattr(files, "replacing", full)
    assert "No space left" in repaired(node, swapped(node))[0]
    assert not node.rig.spec_file(claim).exists()


def test_the_specs_of_an_earlier_boot_go_before_nvml_has_answered(node, monkeypatch):
    claim = node.prepared("a", 0)
    monkeypatch.setattr(HostView, "boot_id", lambda _: "the next boot")
    preparing.Preparer(node.settings, None, None, None, None)
    assert not node.rig.spec_file(claim).exists()


def test_damaged_records_are_not_set_aside_while_the_specs_cannot_be_listed(node, monkeypatch):
    def denied(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    node.prepared("a", 0)
    node.rig.paths.claims.write_text("{")
    preparer = preparing.Preparer(node.settings, None, None, None, None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", denied)
        patch.setattr(os, "scandir", denied)
        (warning,) = repair(preparer, node.scan, NOTHING)
    assert "Permission denied" in warning and preparer.checkpoint.error


def test_unprepare_undoes_nothing_under_a_pod_that_still_runs(hopper):
    """As after a forced deletion. The next claim starts as soon as the pod has ended."""
    mps = config("GpuConfig", "r1", sharing={"strategy": "MPS"})
    hopper.prepare(claim := hopper.claim(SMALL, "gpu-1", "gpu-vfio-3", configs=[mps], pods=[FIRST]))
    pid = hopper.kubelet.proc.spawn("python", f"/kubepods/pod{FIRST}/main")
    try:
        hopper.delete(claim)
        hopper.unprepare(claim)
        assert (len(hopper.card(0).mig), hopper.card(1).compute_mode, hopper.card(3).bound_to) == (1, 3, "vfio-pci")
        assert f"process {pid} of one of its pods still runs" in hopper.log("dra")
    finally:
        hopper.kubelet.proc.end(pid)
    hopper.prepare(later := hopper.claim("gpu-1"))
    wait_for(lambda: set(hopper.records()) == {later.uid}, "the first claim to go")
    assert (hopper.card(0).mig, hopper.card(1).compute_mode, hopper.card(3).bound_to) == (None, 0, "nvidia")


def test_the_next_claim_waits_for_a_pod_that_came_to_share_an_unprepared_one(node):
    """The kubelet prepares a shared claim once, so only the API server names the later pod."""
    node.prepared("a", 0)
    node.allocate("a", 0, LATER)
    pid = node.run(LATER)
    node.preparer.unprepare("a")
    del node.claims["ml/a"]
    node.cleaner.clean_if_due()
    assert "still held by claim ml/a" in node.ask(node.allocate("b", 0))[0]
    node.rig.kubelet.proc.end(pid)
    node.cleaner.clean_if_due()
    assert not node.rig.records()


def test_a_claim_that_is_prepared_again_outlives_the_pod_that_it_was_kept_for(node):
    node.prepared("a", 0)
    pid = node.run(FIRST)
    node.preparer.unprepare("a")
    assert node.rig.records()["a"]["unprepared"]
    claim = node.prepared("a", 0, LATER)
    node.rig.kubelet.proc.end(pid)
    node.cleaner.clean_if_due()
    assert node.rig.spec_file(claim).exists()


def test_unprepare_keeps_a_claim_whose_pods_cannot_be_looked_for(node, monkeypatch):
    def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    node.prepared("a", 0)
    node.run(LATER)
    with monkeypatch.context() as patch:
        patch.setattr(process_table, "read", exhausted)
        node.preparer.unprepare("a")
    assert node.rig.records()
    node.cleaner.clean_if_due()
    assert not node.rig.records()


def test_without_the_api_server_unprepare_keeps_only_a_claim_that_changed_its_gpu(node):
    def away(_name):
        raise ApiError("away")

    node.prepared("plain", 0), node.prepared("sliced", 1)
    node.preparer._store_change("sliced", TimeSlice(node.rig.gpus[1]))
    node.api.get = away
    node.preparer.unprepare("plain")
    node.preparer.unprepare("sliced")
    assert set(node.rig.records()) == {"sliced"}
    node.api.get = node.claims.get
    node.cleaner.clean_if_due()
    assert not node.rig.records()


def test_unprepare_takes_no_empty_folder_for_a_host_without_pods(node, caplog):
    node.prepared("a", 0)
    (entry := node.rig.kubelet.proc.root / "self").rmdir()
    node.preparer.unprepare("a")
    assert "the host's processes are not listed" in caplog.text
    assert "still held by claim ml/a" in node.ask(node.allocate("b", 0))[0]
    entry.mkdir()
    node.cleaner.clean_if_due()
    node.prepared("b", 0)


@pytest.mark.parametrize(
    ("kubelet", "init_cgroup", "is_known"),
    [(0, "/init.scope", False), (77, "/ours", True), (None, "/ours", False), (None, "/init.scope", True)],
    ids=["kubelet outside", "kubelet inside", "no kubelet, in a container", "no kubelet, on a node"],
)
def test_a_list_of_our_container_alone_is_no_evidence(tmp_path, monkeypatch, kubelet, init_cgroup, is_known):
    for pid, cgroup in (("1", init_cgroup), (str(os.getpid()), "/ours")):
        (tmp_path / pid).mkdir()
        (tmp_path / pid / "cgroup").write_text(f"0::{cgroup}\n")
    (tmp_path / "self").symlink_to(str(os.getpid()))
    monkeypatch.setattr(users, "listener_pid", lambda _: kubelet)
    processes = users.PodProcesses(Settings(proc_root=str(tmp_path), host_root=str(tmp_path)))
    assert (processes.in_use(SimpleNamespace(uid="a", pods=(FIRST,))) is None) == is_known
