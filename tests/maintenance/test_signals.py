"""A signal ends `reset` and `mig apply` only between whole changes of the hardware."""

import os
import signal
import subprocess
import sys

import pytest

from deviceplugin.simulation.kubelet import wait_for
from tests.maintenance.rig import running_resets

RESET, SET_MODE = "nvidia-smi/reset", "nvmlDeviceSetMigMode"
WAITING = "waiting: for the change that the driver has begun"


@pytest.fixture
def start_in_group():
    """Starts a command as a shell does, in a process group that Ctrl-C reaches as a whole."""
    commands = []

    def start(node, *arguments):
        with open(node.folder / f"{arguments[0]}.log", "wb") as log:
            argv = [sys.executable, "-m", "deviceplugin", *arguments]
            commands.append(subprocess.Popen(argv, env=node.env, stdout=log, stderr=log, start_new_session=True))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
        command.wait()


def interrupt(node, command, number=signal.SIGINT):
    os.killpg(command.pid, number)
    wait_for(lambda: WAITING in node.log(command.args[3]), "the signal to be postponed")


def modes(node):
    return [(card.mig is not None, card.mig_pending) for card in node.host.state.read().gpus]


def test_a_reset_runs_to_its_end_under_its_hold(make_rig, start_in_group):
    node = make_rig("a30")
    node.fault("persist")
    node.mig("apply", "all-balanced")
    before = node.instances(0), node.instances(1)
    node.start_alone().fault("stall", RESET)
    command = start_in_group(node, "reset", "0")
    resets = wait_for(lambda: running_resets(command.pid), "nvidia-smi")
    interrupt(node, command)
    assert running_resets(command.pid) == resets and [one.state for one in node.status().assignments] == ["bound"]
    node.fault("resume", RESET)
    assert command.wait(20) == 1 and "interrupted by SIGINT" in node.log("reset")
    assert (node.instances(0), node.instances(1)) == before and all(node.persistent())


def test_a_reset_that_fails_says_so_although_it_was_interrupted(make_rig, start_in_group):
    node = make_rig("t4")
    node.fault("keep-failing", "0")
    node.start_alone().fault("stall", RESET)
    command = start_in_group(node, "reset", "0")
    wait_for(lambda: running_resets(command.pid), "nvidia-smi")
    interrupt(node, command, signal.SIGHUP)
    node.fault("resume", RESET)
    assert command.wait(20) == 1 and "GPU 0 is reset, but" in node.log("reset")


def test_a_mode_change_is_finished_and_the_next_gpu_is_left_alone(make_rig, start_in_group):
    node = make_rig("a30")
    node.fault("persist")
    node.fault("stall-after", SET_MODE)
    command = start_in_group(node, "mig", "apply", "all-enabled")
    wait_for(lambda: node.card(0).mig_pending, "the request")
    interrupt(node, command, signal.SIGTERM)
    node.fault("resume", SET_MODE)
    assert command.wait(20) == 1 and "interrupted by SIGTERM" in node.log("mig")
    assert modes(node) == [(True, False), (False, False)] and all(node.persistent())


@pytest.mark.parametrize("can_withdraw", [True, False])
def test_a_failed_mode_change_is_withdrawn_or_named_and_the_signal_still_counts(make_rig, start_in_group, can_withdraw):
    node = make_rig("a30")
    node.fault("fail", RESET, "255")
    node.fault("stall-after", SET_MODE)
    command = start_in_group(node, "mig", "apply", "all-enabled")
    wait_for(lambda: node.card(0).mig_pending, "the request")
    interrupt(node, command)
    node.fault(*(("resume", SET_MODE) if can_withdraw else ("fail", SET_MODE, "999")))
    assert command.wait(20) == 1
    assert modes(node) == [(False, not can_withdraw), (False, False)]
    printed = node.log("mig")
    assert "GPU Reset failed with error 255" in printed and "interrupted by SIGINT" in printed
    assert ("the next reset may turn MIG on for GPU 0" in printed) != can_withdraw


def test_two_signals_at_once_are_one_interruption():
    program = """
import signal
from deviceplugin.agent.client import InterruptedWaitError, interruptible

both = [signal.SIGINT, signal.SIGTERM]
try:
    with interruptible():
        signal.pthread_sigmask(signal.SIG_BLOCK, both)
        for number in both:
            signal.raise_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, both)
except InterruptedWaitError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.stdout, done.stderr) == ("interrupted by SIGINT\n", "")
