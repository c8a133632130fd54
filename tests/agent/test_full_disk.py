"""A full state disk neither keeps the processes busy nor delays them once it has room."""

import resource

import pytest

from deviceplugin.agent.events import journal
from deviceplugin.daemon.folder_watch import FolderWatch
from deviceplugin.host.files import write_if_changed
from deviceplugin.model.ledger import Event
from deviceplugin.simulation.kubelet import wait_for

TOO_MUCH = "x" * (1 << 24)
NO_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "1"}  # under a limit on file size, Python would cache half a module


@pytest.fixture
def little_room():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(TOO_MUCH) // 2, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_failed_writes_wake_nobody(tmp_path, little_room):
    """Or each would start the reconcile that tries it again, in every process that watches the folder."""
    events, woken_by = tmp_path / "events.jsonl", []
    events.touch()

    class Watch(FolderWatch):
        def is_change(self, event):
            if super().is_change(event):
                woken_by.append(event.name)

    watch = Watch(lambda: None)
    watch.follow([tmp_path])
    with pytest.raises(OSError, match="too large"):
        write_if_changed(tmp_path / "owners.json", TOO_MUCH.encode())
    with pytest.raises(OSError, match="too large"):
        journal.append(events, [Event(version=1, sequence=1, time=0, type="AllocationBound", message=TOO_MUCH)])
    write_if_changed(tmp_path / "last.json", b"{}")
    wait_for(lambda: "last.json" in woken_by)
    watch.follow([])
    assert woken_by == ["last.json"]


def test_agent_goes_on_soon_after_there_is_room(make_rig):
    """No file event tells of it, and the slow retry timer alone would outlast this test's timeout."""
    rig = make_rig("t4").start_alone(GPUPLUG_SCAN_INTERVAL="600", **NO_BYTECODE)
    before = resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE, (8192, before[1]))  # enough for its status and log
    rig.assign({"id": "a", "devices": rig.gpus, "env": {"FILLER": "x" * 16384}})
    rig.problem("File too large")
    resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE, before)
    rig.assignment("a", "bound")


def test_release_is_not_done_while_a_new_agent_cannot_act(make_rig):
    """Such an agent lists no hold at all, which must not pass for the end of this one."""
    rig = make_rig("t4").start_alone()
    rig.cli("hold", "a", "--gpu", "0", "--reservation", "x" * 16384)
    rig.kill_agent()
    rig.assign({"id": "refused", "devices": rig.gpus})  # so the first reconcile has to write
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    rig.agent = rig.start("agent", "--no-kubernetes", **NO_BYTECODE)
    resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE, (8192, before[1]))
    rig.problem("File too large")
    assert "File too large" in rig.cli("release", "a", "--timeout", "0.2", code=1).output
    assert rig.paths.spec("a").exists()
    assert "not root" not in rig.cli("status").stdout
