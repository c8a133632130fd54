"""The agent re-executes itself when its settings change in the config file."""

import pytest

from deviceplugin.host.files import write_if_changed
from deviceplugin.settings.choice import stored_choice
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import settings_in

RESTART = "restarting in place"


def configure(path, settings):
    write_if_changed(path, f"version: v1\ngpuplug: {{{settings}}}\n".encode())


def test_holds_and_commands_outlast_new_settings(make_rig, tmp_path):
    """A bound hold keeps its files, a borrow its GPU, and a waiting `hold` binds afterwards."""
    configure(config := tmp_path / "config/config.yaml", "stuckAfter: 100")
    rig = make_rig("pcie").start_alone(CONFIG_FILE=str(config))
    rig.cli("hold", "bound", "--gpu", "0")
    spec, variables = rig.spec("bound"), rig.variables("bound")
    rig.fault("use", "1", str(job := rig.kubelet.proc.spawn("cuda")))
    waiting = rig.start("hold", "waiting", "--gpu", "1")
    rig.assignment("waiting", "waiting")  # The status lists holds in the order in which they were admitted.
    running = tmp_path / "running"
    borrow = rig.start(
        "borrow", "--gpu", "2", "--", "sh", "-c", 'touch "$0"; while [ -e "$0" ]; do sleep 0.05; done', str(running)
    )
    try:
        wait_for(running.exists, "the command")
        before = rig.events()

        configure(config, "stuckAfter: 200")
        wait_for(lambda: "stuck-after = 200" in rig.log("agent").partition(RESTART)[2], "the new process")
        wait_for(lambda: [a.state for a in rig.status().assignments] == ["bound", "waiting", "bound"], "its status")
        assert rig.events() == before and (rig.spec("bound"), rig.variables("bound")) == (spec, variables)
        assert [process.poll() for process in (rig.agent, waiting, borrow)] == [None] * 3
        rig.kubelet.proc.end(job)
        assert waiting.wait(30) == 0
    finally:
        running.unlink(missing_ok=True)
    assert borrow.wait(30) == 0


@pytest.mark.parametrize("by_choice", [False, True], ids=["file", "choices"])
def test_a_bad_file_leaves_the_last_good_settings(make_rig, tmp_path, by_choice):
    """Whether its syntax is broken, a value is wrong, or the agent could not start with a value."""
    configure(config := tmp_path / "config/default", "memoryReserve: 1000Ti")
    env = {"CONFIG_FILE_SRCDIR": str(config.parent)} if by_choice else {"CONFIG_FILE": str(config)}
    rig = make_rig("t4").start_alone(**env)
    missing_ca = f"eventsUrl: 'https://127.0.0.1:1/', eventsCaFile: {tmp_path}/missing"
    for settings, cause in (("a: [", "not valid YAML"), ("stuckAfter: soon", "'soon'"), (missing_ca, "cannot be used")):
        configure(config, settings)
        wait_for(lambda cause=cause: cause in rig.log("agent").rpartition("keeping the last good config")[2], cause)
    assert "reserve" in rig.cli("hold", "job", "--gpu", "0", "--memory", "1Mi", code=1).stderr
    assert rig.agent.poll() is None and RESTART not in rig.log("agent")


def test_a_label_cannot_choose_a_file_that_the_agent_would_exit_on(make_rig, tmp_path):
    """Once that choice was stored, no agent could start to store a better one."""
    configure(tmp_path / "default", "stuckAfter: 100")
    configure(tmp_path / "bad", "stuckAfter: soon")
    rig = make_rig("t4")
    rig.start_agent(CONFIG_FILE_SRCDIR=str(tmp_path))
    rig.kubelet.api.patch_node({"labels": {"nvidia.com/device-plugin.config": "bad"}})
    rig.problem("keeping the last good config: stuck-after")
    assert stored_choice(settings_in(rig.folder)) == ""
