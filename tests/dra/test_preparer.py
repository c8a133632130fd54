"""The preparer and the stale-claim cleaner in this process, where their waits can be cut short."""

import errno
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from msgspec.structs import replace

from deviceplugin.cli.wiring import discovery_for
from deviceplugin.dra import preparer as preparing
from deviceplugin.dra.repair import StaleClaimCleaner, repair
from deviceplugin.dra.sockets import Sockets
from deviceplugin.dra.users import PodProcesses, is_used
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host import files
from deviceplugin.host.view import HostView
from deviceplugin.kube.client import ApiError
from deviceplugin.kubelet.api import dra_pb2
from deviceplugin.model.claims import Claim, Result
from deviceplugin.model.owners import NOTHING, Owner
from deviceplugin.settings.resolve import resolve
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.state import claims as claims_file
from deviceplugin.state.ledger_client import LedgerClient

FIRST, LATER = "11111111-aaaa", "22222222-bbbb"


class Inside:
    def __init__(self, rig):
        self.rig, self.claims = rig, {}
        settings = resolve(("driver", "cdi", "kubelet", "files", "dra", "service"), {}, rig.env).settings
        self.settings = settings = replace(SimulatedHost.of(settings).apply(settings), host_root=str(rig.host.root))
        discovery, view = discovery_for(settings), HostView(settings)
        self.nvml, self.scan = (
            discovery.nvml,
            Scan(settings=settings, view=view, inventory=discovery.scan(view, settings)),
        )
        self.api = SimpleNamespace(get=self.claims.get, node_pods=list)
        scanner, ledger_client = SimpleNamespace(latest=self.scan), LedgerClient(settings, "dra", Owner.DRA)
        self._discovery, self._scanner = discovery, scanner
        self.preparer = preparing.Preparer(settings, self.nvml, scanner, self.api, ledger_client)
        self.cleaner = StaleClaimCleaner(self.preparer, self.nvml, self.claims.get)

    def rescan(self):
        view = HostView(self.settings)
        inventory = self._discovery.scan(view, self.settings)
        self.scan = self._scanner.latest = Scan(settings=self.settings, view=view, inventory=inventory)
        return self.scan

    def allocate(self, uid, position, pod=FIRST):
        self.claims[f"ml/{uid}"] = Claim(uid, f"ml/{uid}", (Result("r", "node", f"gpu-{position}"),), pods=(pod,))
        return dra_pb2.Claim(namespace="ml", name=uid, uid=uid)

    def ask(self, *claims, is_active=lambda: True):
        request = dra_pb2.NodePrepareResourcesRequest(claims=claims).SerializeToString()
        reply = Sockets(self.settings, self.preparer, lambda: None)._prepare(
            request, SimpleNamespace(is_active=is_active)
        )
        return [dra_pb2.NodePrepareResourcesResponse.FromString(reply).claims[claim.uid].error for claim in claims]

    def prepared(self, *allocation):
        claim = self.allocate(*allocation)
        assert self.ask(claim) == [""]
        return claim

    def run(self, pod):
        return self.rig.kubelet.proc.spawn("python", f"/kubepods/pod{pod}/main")

    def clean(self, times=2):
        for _ in range(times):
            self.cleaner.clean()
        return set(self.rig.records())


@pytest.fixture
def node(idle_hopper, monkeypatch):
    monkeypatch.setattr(preparing, "_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(preparing, "_RETRY_SECONDS", 0.01)
    # pynvml remembers the functions of the first library that it is given.
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    node = Inside(idle_hopper)
    yield node
    node.nvml.close()


def test_what_the_ledger_refuses_leaves_nothing_behind(node):
    node.rig.own("hold", 0)
    node.rig.own("dra", 1, leaving=2)
    held, leaving = node.ask(node.allocate("a", 0), node.allocate("b", 1))
    assert "is not DRA's" in held and "is leaving DRA" in leaving
    node.rig.paths.ledger.unlink()
    assert "run `gpuplug agent`" in node.ask(node.allocate("c", 2))[0]
    assert not node.rig.records() and not list(node.rig.cdi_dir.glob("*"))


def test_the_ledger_is_read_again_once_the_record_is_stored(node, monkeypatch):
    write = claims_file.write_prepared
    monkeypatch.setattr(claims_file, "write_prepared", lambda *what: (node.rig.own("hold", 0), write(*what)))
    assert "is not DRA's" in node.ask(node.allocate("a", 0))[0]
    assert not node.rig.records()


def test_the_claims_of_one_call_wait_together(node, monkeypatch):
    """Or three of them would outlast the kubelet's deadline, and it would hear no reason."""
    monkeypatch.setattr(preparing, "_TIMEOUT_SECONDS", 0.1)
    node.rig.own("hold", 0)
    began = time.monotonic()
    assert all(node.ask(*(node.allocate(f"c{number}", 0) for number in range(30))))
    assert time.monotonic() - began < 3


def test_a_prepare_that_the_kubelet_has_given_up_does_not_go_on(node, monkeypatch):
    """Its Unprepare may have come already, and no other will."""
    monkeypatch.setattr(preparing, "_TIMEOUT_SECONDS", 5)
    node.rig.own("hold", 0)
    waits = []
    node.preparer.lock.wait = lambda _seconds: waits.append(node.rig.own("dra", 0))
    assert node.ask(node.allocate("a", 0), is_active=lambda: not waits)[0]
    assert not node.rig.records()


@pytest.mark.parametrize(("code", "error"), [(None, ""), (429, ""), (503, ""), (403, "trouble")])
def test_a_temporary_failure_of_the_api_server_is_waited_out(node, monkeypatch, code, error):
    monkeypatch.setattr(preparing, "_TIMEOUT_SECONDS", 5)

    def fail_once(_name):
        node.api.get = node.claims.get
        raise ApiError("trouble", code=code)

    node.api.get = fail_once
    assert node.ask(node.allocate("a", 0)) == [error]


def test_an_unreadable_ledger_brings_back_no_spec_that_a_hold_took(node):
    node.rig.spec_file(claim := node.prepared("a", 0)).unlink()
    kept = node.prepared("b", 1)
    with node.preparer.lock:
        assert not list(repair(node.preparer, node.scan, NOTHING))
    assert [node.rig.spec_file(one).exists() for one in (claim, kept)] == [False, True]


def test_a_forgotten_claim_goes_at_the_second_check(node):
    gone, _ = node.prepared("gone", 0), node.prepared("allocated", 1)
    del node.claims["ml/gone"]
    assert node.clean(1) == {"gone", "allocated"}
    assert node.clean(1) == {"allocated"} and not node.rig.spec_file(gone).exists()


def test_a_claim_stays_while_any_pod_that_had_it_runs(node):
    node.prepared("a", 0)
    pid = node.run(FIRST)
    node.prepared("a", 0, LATER)  # as after a forced deletion and a restart of the kubelet
    node.claims.clear()
    assert node.clean() == {"a"}
    node.rig.kubelet.proc.end(pid)
    assert not node.clean()


def test_a_claim_that_is_allocated_again_stays_for_a_pod_that_got_its_old_device(node):
    """The kubelet reuses its answer for as long as it has not had the claim unprepared."""
    node.prepared("a", 0)
    claim = node.allocate("a", 1, LATER)
    node.run(LATER)
    assert node.clean() == {"a"}
    assert "a process still has its earlier devices" in node.ask(claim)[0]


def test_nothing_is_cleaned_while_the_api_server_is_away(node):
    def away(_name):
        raise ApiError("away")

    node.prepared("a", 0)
    cleaner = StaleClaimCleaner(node.preparer, node.nvml, away)
    for _ in range(2):
        with pytest.raises(GpuplugError):
            cleaner.clean()
    assert node.rig.records()


def test_a_gpu_process_or_any_unknown_counts_as_use(node):
    node.prepared("a", 0), node.prepared("b", 1), node.prepared("c", 2)
    node.rig.fault("use", "0", str(node.run(LATER)))
    node.rig.fault("lose", "1")
    records = node.preparer.checkpoint.claims
    assert [is_used(record, node.preparer.processes, node.nvml) for record in records.values()] == [True, True, False]
    without_proc = replace(node.settings, proc_root=str(Path(node.rig.folder, "absent")), host_root="/absent")
    assert is_used(records["c"], PodProcesses(without_proc), node.nvml)


def test_claims_can_end_on_a_full_disk(node, monkeypatch):
    """The room that is kept serves each Unprepare, and no Prepare."""
    third = "33333333-cccc"
    for position, uid in enumerate((FIRST, LATER, third)):
        node.prepared(uid, position)
    reserve, write = node.rig.paths.claims.with_suffix(".reserve"), files.write_if_changed
    assert reserve.stat().st_blocks * 512 > node.rig.paths.claims.stat().st_size

    def write_unless_full(path, *arguments):
        if reserve.exists():
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        return write(path, *arguments)

    monkeypatch.setattr(files, "write_if_changed", write_unless_full)
    assert "No space left" in node.ask(node.allocate("44444444-dddd", 3))[0]
    node.preparer.unprepare(FIRST)
    node.preparer.unprepare(LATER)
    assert set(node.rig.records()) == {third}
    assert reserve.exists()


def test_a_shared_claim_stays_while_the_pods_cannot_be_listed(node):
    node.prepared("a", 0)
    node.allocate("a", 0, LATER)

    def fail():
        raise ApiError("timeout")

    node.api.node_pods = fail
    node.preparer.unprepare("a")
    assert list(node.rig.records()) == ["a"]

    node.api.node_pods = list
    node.preparer.finish_unprepared()
    assert not node.rig.records()


def test_a_claim_that_changes_no_hardware_is_written_to_the_disk_once(node, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(Path(f"/proc/self/fd/{fd}").resolve()), fsync(fd)))
    node.prepared("a", 0)
    file, folder = synced
    assert file.name.startswith(".claims.json.") and folder == node.rig.paths.claims.parent
    assert node.rig.records()["a"]["completed"]


def test_a_kill_before_the_spec_leaves_a_record_that_grants_nothing_by_itself(node, monkeypatch):
    class KilledError(BaseException):
        pass

    def killed(*_):
        raise KilledError

    claim = node.allocate("a", 0)
    with monkeypatch.context() as patch, pytest.raises(KilledError):
        patch.setattr(node.preparer.specs, "write", killed)
        node.ask(claim)
    node.rig.own("hold", 0)
    assert "is not DRA's" in node.ask(claim)[0]
    assert not node.rig.spec_file(claim).exists()
    node.rig.own("dra", 0)
    assert node.ask(claim) == [""] and node.rig.spec_file(claim).exists()


def test_a_claim_that_is_allocated_the_same_gpu_again_gets_its_new_share(node):
    def allocate(share, pod):
        claim = node.allocate("a", 0, pod)
        node.claims["ml/a"] = replace(node.claims["ml/a"], results=(Result("r", "node", "gpu-0", share=share),))
        return claim

    assert node.ask(allocate("first", FIRST)) == [""]
    pid = node.run(FIRST)
    assert "is allocated again" in node.ask(allocate("second", LATER))[0]
    node.rig.kubelet.proc.end(pid)
    assert node.ask(allocate("second", LATER)) == [""]
    assert [device["share"] for device in node.rig.records()["a"]["devices"]] == ["second"]
