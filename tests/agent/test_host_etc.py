"""A pod has the host's /etc at another path, and it may be read-only or lost. tests/e2e/test_etc.py mounts it so."""

import os
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.agent.privileged.hold_files import HoldFiles
from deviceplugin.errors import GpuplugError
from deviceplugin.host import etc
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.view import HostView
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.owners import NOTHING
from deviceplugin.model.status import AssignmentStatus, Status
from deviceplugin.settings.table import Settings
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.paths import Paths
from tests.cdi.rig import Rig

HOLDS = "/etc/gpuplug/assignments.d"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(etc, "_ETC_OF_INIT", str(tmp_path))
    (tmp_path / "root/etc").mkdir(parents=True)
    (tmp_path / "host-etc").symlink_to("root/etc")
    return tmp_path / "root"


@pytest.fixture
def paths(host):
    folders = {"state_dir": "state", "run_dir": "run", "host_etc": "host-etc", "host_root": "root"}
    return Paths(Settings(hold_store="state", **{key: str(host.parent / name) for key, name in folders.items()}))


def ask_for(path, name):
    write_if_changed(path, client.assignments_text(Assignment(id=name, devices=("GPU-1",))))


def sources(paths):
    desired = read_desired_state(paths)
    assert not desired.unreadable
    return {assignment.id: assignment.source for assignment in desired.assignments}


def status_of(**sources):
    fields = {"binding": "hold", "generation": "", "atoms": ("GPU-1",), "state": "bound"}
    holds = tuple(AssignmentStatus(id=key, source=source, **fields) for key, source in sources.items())
    return Status(version=1, assignments=holds)


def test_holds_are_read_from_both_folders_under_the_hosts_names(host, paths):
    """The ledger of the first release has those names, and so has a command on the host."""
    ask_for(host / HOLDS[1:] / "old.yaml", "old")
    ask_for(paths.state_holds / "new.yaml", "new")
    assert sources(paths) == {"old": f"{HOLDS}/old.yaml", "new": f"{paths.state_holds}/new.yaml"}
    assert read_desired_state(paths).missing == {"/etc/gpuplug/assignments.yaml"}


@pytest.mark.parametrize("target", ["v2.yaml", "/etc/gpuplug/v2.yaml", "/srv/v2.yaml", "../../srv/v2.yaml"])
def test_a_link_is_followed_as_on_the_host(host, paths, target):
    (host / "etc/gpuplug").mkdir()
    (host / "etc/gpuplug/assignments.yaml").symlink_to(target)
    assert list(read_desired_state(paths).unreadable) == ["/etc/gpuplug/assignments.yaml"]
    ask_for(host / os.path.normpath(Path("/etc/gpuplug", target))[1:], "main")
    assert sources(paths) == {"main": "/etc/gpuplug/assignments.yaml"}


def test_only_files_in_the_config_folder_are_the_hosts(host, paths):
    assert paths.given_file("/etc/gpuplug/token") == host.parent / "host-etc/gpuplug/token"
    assert paths.given_file("/etc/ssl/ca.pem") == Path("/etc/ssl/ca.pem")


def test_a_hold_stays_in_its_folder_and_a_new_one_goes_to_the_state(host, paths):
    ask_for(host / HOLDS[1:] / "old.yaml", "old")
    status = status_of(old=f"{HOLDS}/old.yaml")
    assert client.hold_file(paths, status, "old") == Path(HOLDS, "old.yaml")
    assert client.hold_file(paths, status, "new") == paths.state_holds / "new.yaml"
    client.end_hold(paths, status, "old")
    assert os.listdir(host / HOLDS[1:]) == []


def test_a_hold_whose_folder_a_reboot_took_is_released_but_not_with_another(paths):
    """The agent keeps every hold of a missing folder, so only making it again ends one."""
    with pytest.raises(GpuplugError, match="making it would release b"):
        client.end_hold(paths, status_of(a=f"{HOLDS}/a.yaml", b=f"{HOLDS}/b.yaml"), "a")
    assert HOLDS in read_desired_state(paths).missing
    client.end_hold(paths, status_of(a=f"{HOLDS}/a.yaml"), "a")
    assert HOLDS not in read_desired_state(paths).missing


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_does_not_follow_a_link_of_an_unprivileged_agent(host, paths):
    paths.state_holds.parent.mkdir()
    paths.state_holds.symlink_to(host / "etc")
    os.lchown(paths.state_holds, 1234, -1)
    with pytest.raises(GpuplugError, match="belongs to another user"):
        client.hold_file(paths, status_of(), "new")


def test_a_spec_follows_the_writable_folder_and_leaves_no_copy(tmp_path, monkeypatch):
    """A copy that stayed behind would go on granting, and one in the fallback folder still shows a lost ledger."""
    rig = Rig(tmp_path, "t4")
    settings = replace(rig.settings, state_dir=str(tmp_path / "state"), run_dir=str(tmp_path / "run"))
    scan = mock.Mock(inventory=rig.inventory(), settings=settings, view=HostView(settings))
    gpus = (scan.inventory.gpus[0].id,)
    hold = Allocation(Assignment(id="a", devices=gpus), gpus, gpus, "bound")
    files = HoldFiles(Paths(settings))

    def write(*, read_only):
        monkeypatch.setattr("deviceplugin.host.files.is_read_only", lambda folder: read_only)
        files.write(hold, scan)
        assert files.is_current(hold, scan) and files.described() == {"a": hold}
        return os.listdir(rig.static), os.listdir(rig.dynamic)

    assert write(read_only=True) == ([], ["gpuplug-a.json"])
    assert LedgerClient(settings, "plugin").owners() == NOTHING
    assert write(read_only=False) == (["gpuplug-a.json"], [])
    assert write(read_only=True) == (["gpuplug-a.json"], [])
    (rig.dynamic / "gpuplug-a.json").write_bytes((rig.static / "gpuplug-a.json").read_bytes())
    assert not files.is_current(hold, scan)
    files.withdraw("a")
    assert not any("/dev/nvidia" in (folder / "gpuplug-a.json").read_text() for folder in (rig.static, rig.dynamic))
    files.remove("a")
    assert (os.listdir(rig.static), os.listdir(rig.dynamic), files.present({"a"})) == ([], [], frozenset())
