"""`gpuplug borrow`, as a process with real children."""

import os
import pwd
import signal

import pytest

from deviceplugin.simulation.kubelet import wait_for

# Runs until the file named by $1 is removed, which the end of the test also does.
WAIT = 'echo $$ > "$1.new"; mv "$1.new" "$1"; while [ -e "$1" ]; do sleep 0.05; done'


@pytest.fixture
def flag(tmp_path):
    yield tmp_path / "running"
    (tmp_path / "running").unlink(missing_ok=True)


def started(rig, flag, script):
    borrow = rig.start("borrow", "--gpu", "1", "--", "sh", "-c", script, "sh", str(flag))
    wait_for(flag.exists, "the command")
    return borrow


def test_environment_and_exit_code(alone):
    """The command gets the hold's variables, its exit code is ours, and the hold ends with it."""
    script = 'echo "$GPUPLUG_ALLOCATION_ID $CUDA_VISIBLE_DEVICES $A"; exit 7'
    result = alone.run("borrow", "--gpu", "1", "--env", "A=b", "--", "sh", "-c", script)
    allocation_id, *rest = result.stdout.split()
    assert (result.returncode, rest) == (7, [alone.gpus[1], "b"])
    alone.settle()
    assert alone.event_types(allocation_id) == ["AllocationBound", "AllocationReleased"]


def test_nothing_is_taken_for_a_mistake(alone, tmp_path):
    """A missing program or user, or a script that is not executable, is found out before any GPU is asked for."""
    before = alone.events()
    script = tmp_path / "train.sh"
    script.write_text("#!/bin/sh\n")
    assert "chmod +x" in alone.cli("borrow", "--gpu", "1", str(script), code=126).stderr
    assert "is no program" in alone.cli("borrow", "--gpu", "1", "no-such-program", code=127).stderr
    assert "has no user" in alone.cli("borrow", "--gpu", "1", "--user", "no-such-user", "true", code=2).stderr
    assert alone.events() == before


@pytest.mark.parametrize(("trap", "code"), [("trap 'exit 9' TERM; ", 9), ("", -signal.SIGTERM)])
def test_signals(alone, flag, trap, code):
    """A signal reaches the command, and `borrow` ends as the command does."""
    borrow = started(alone, flag, trap + WAIT)
    borrow.terminate()
    assert borrow.wait(20) == code
    assert not list(alone.paths.borrows.iterdir())


def test_killed_outright(alone, flag):
    """The hold of a killed `borrow` lasts until its command ends."""
    borrow = started(alone, flag, WAIT)
    borrow.kill()
    borrow.wait()
    assert "of hold borrow-" in alone.cli("hold", "next", "--gpu", "1", code=1).stderr
    flag.unlink()
    alone.settle()
    assert not list(alone.paths.borrows.iterdir())


def test_background_child(alone, flag):
    """A process that the command left behind keeps the GPU from its next owner."""
    # The simulated /proc gets a link to the child's real entry before the command ends.
    script = 'sh -c "$2" sh "$1" & ln -s /proc/$! "$GPUPLUG_PROC_ROOT/"; until [ -e "$1" ]; do sleep 0.05; done'
    assert alone.start("borrow", "--gpu", "1", "--", "sh", "-c", script, "sh", str(flag), WAIT).wait(30) == 0
    pid = int(flag.read_text())
    try:
        alone.cli("hold", "next", "--gpu", "1", "--no-wait")
        wait_for(lambda: any(pid in b.pids for b in alone.assignment("next", "waiting").waiting_for), "the child")
        flag.unlink()
        alone.assignment("next", "bound")
    finally:
        (alone.kubelet.proc.root / str(pid)).unlink()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
@pytest.mark.parametrize("by_flag", [False, True])
def test_user(alone, by_flag):
    """The command runs as whoever called sudo, or as --user, with none of root's groups."""
    user = pwd.getpwnam("nobody")
    flags, caller = (("--user", "nobody"), "0") if by_flag else ((), str(user.pw_uid))
    script = 'echo "$(id -u) $(id -G) $HOME"'
    result = alone.run("borrow", "--gpu", "1", *flags, "--", "/bin/sh", "-c", script, SUDO_UID=caller)
    assert result.stdout.split() == [str(user.pw_uid), str(user.pw_gid), user.pw_dir]
