"""An agent that cannot write its status has not stopped, and the commands say what is wrong."""

import resource

import pytest

from deviceplugin.simulation.kubelet import wait_for


@pytest.mark.parametrize("room", [0, 400], ids=["for nothing", "for the cause"])
def test_commands_name_a_full_run_folder_until_it_has_room(make_rig, room):
    rig = make_rig("t4").start_alone(GPUPLUG_SCAN_INTERVAL="600", PYTHONDONTWRITEBYTECODE="1")
    rig.cli("hold", "job", "--gpu", "0")
    before = resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE, (room, before[1]))
    cause = f"the agent runs, but cannot write {rig.paths.status}"
    rig.cli("release", "job", "--no-wait")
    wait_for(lambda: not rig.status().gpus, "the status to fail")
    assert cause in rig.cli("status").output
    assert cause in rig.cli("hold", "other", "--gpu", "0", code=1).stderr
    assert cause in rig.cli("release", "job", "--timeout", "0.1", code=1).stderr
    rig.cli("status", "--check-free", "0", code=1)
    resource.prlimit(rig.agent.pid, resource.RLIMIT_FSIZE, before)
    rig.settle()
