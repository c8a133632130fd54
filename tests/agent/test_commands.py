"""`hold`, `release`, `status` and `events`, on a host with no kubelet."""

import contextlib
import json
import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

from deviceplugin.simulation.kubelet import wait_for

NOBODY = 65534


def test_hold_stores_uuids_and_any_text(alone):
    """An index is stored as a UUID, and text that YAML treats specially reaches the env file unchanged."""
    env = {"ASTRAL": "\U0001f600\U000e0041", "ODD": "\x80\x9f\ufeff\uffff\xa0\t", "NULL": "null", "Q": ' a"b\\c #'}
    alone.cli("hold", "text", "--gpu", "1", *(f"--env={key}={value}" for key, value in env.items()))
    assert alone.gpus[1] in (alone.paths.holds / "text.yaml").read_text("utf-8")
    assert list(alone.variables("text").items())[5:] == list(env.items())
    assert "text is released" in alone.cli("release", "text").stdout
    assert alone.event_types("text") == ["AllocationBound", "AllocationReleased"]


def test_bad_arguments(alone):
    """A bad argument exits 2 with its cause, and leaves no request."""
    for arguments, cause in (
        (("../x", "--gpu", "1"), "must be 1 to 63"),
        (("x", "--gpu", "9"), "an index (0, 1)"),
        (("x", "--gpu", "1", "--env", "A"), "write NAME=VALUE"),
        (("x", "--gpu", "1", "--env", "A=\udcff"), "env A is not UTF-8"),
        (("x", "--gpu", "1", "--timeout", "soon"), "--timeout is 'soon'"),
    ):
        assert cause in alone.cli("hold", *arguments, code=2).stderr
    assert "must be 1 to 63" in alone.cli("release", "../assignments", code=2).stderr
    assert not list(alone.paths.holds.glob("*"))


def test_dry_run_foretells_refusals(alone):
    """--dry-run and the agent refuse the same requests for the same reason, and a refused request is taken back."""
    alone.cli("hold", "first", "--gpu", "0:0")
    for gpus, reason, named in (
        ("0", "overlap", "hold first"),
        ("0/slot1", "overlap", "hold first"),
        ("1,1/slot0", "overlap", "the same assignment"),
        ("1/gi1", "device-missing", "/gi1"),
        ("GPU-0000", "device-missing", "GPU-0000"),
    ):
        for flags in (("--dry-run",), ()):
            output = alone.cli("hold", "second", "--gpu", gpus, *flags, code=1).stderr
            assert f"refused ({reason})" in output and named in output
        assert not (alone.paths.holds / "second.yaml").exists()
    assert alone.event_types("second") == ["AllocationFailed"] * 5
    assert alone.cli("hold", "second", "--gpu", "0:1", "--dry-run").stdout == "no pod would be evicted\n"


def test_one_command_ends_no_other_hold(alone):
    """`hold` and `release` refuse what would end a hold that they were not asked about."""
    slots = [{"id": name, "devices": [f"{alone.gpus[1]}/slot{n}"]} for n, name in enumerate(("a", "b", "main"))]
    alone.assign(*slots[:2], path=alone.paths.holds / "a.yaml")
    alone.assign(slots[2])
    for slot in slots:
        alone.assignment(slot["id"], "bound")
    assert "also has b" in alone.cli("release", "a", code=1).stderr
    assert "also has b" in alone.cli("hold", "a", "--gpu", "1/slot0", code=1).stderr
    assert "never edits that file" in alone.cli("release", "main", code=1).stderr
    assert "already used in" in alone.cli("hold", "main", "--gpu", "0", code=1).stderr
    assert "there is no hold" in alone.cli("release", "other", code=1).stderr

    shutil.rmtree(alone.paths.holds.rename(alone.folder / "moved"))
    alone.problem("assignments.d is missing")
    assert "would release a, b" in alone.cli("hold", "c", "--gpu", "0", code=1).stderr
    assert alone.event_types("a") == alone.event_types("b") == ["AllocationBound"]


def test_release_waits_for_the_workload(alone):
    """A released GPU is claimed until the hold's process has ended and its compute context is gone."""
    alone.cli("hold", "job", "--gpu", "1")
    proc = alone.kubelet.proc
    marked, computing = proc.spawn("python", GPUPLUG_ALLOCATION_ID="job"), proc.spawn("cuda")
    alone.fault("use", "1", str(computing))
    alone.cli("release", "job", "--no-wait")
    wait_for(lambda: f"process {marked} (python) of hold job still runs" in alone.cli("status").stdout, "the blocker")
    output = alone.cli("release", "job", "--timeout", "0.1", code=1).stderr
    assert f"waiting: process {computing} (cuda) still computes" in output and "The release goes on" in output
    assert "has not left yet" in alone.cli("hold", "next", "--gpu", "1", "--if-busy", "refuse", code=1).stderr
    assert alone.status().gpus[1].processes == (computing,)
    proc.end(marked)
    proc.end(computing)
    alone.cli("release", "job")
    assert alone.status().gpus[1].owners == {alone.gpus[1]: "none"}


def test_a_driver_without_a_process_list_keeps_the_gpu(alone):
    """A list that the driver does not give is no empty list."""
    alone.cli("hold", "job", "--gpu", "1")
    alone.fault("unsupport", "1", "nvmlDeviceGetComputeRunningProcesses")
    try:
        alone.cli("release", "job", "--no-wait")
        wait_for(lambda: "NVML cannot list the processes" in alone.cli("status").stdout, "the blocker")
        assert alone.status().gpus[1].owners != {alone.gpus[1]: "none"}
    finally:
        alone.fault("support", "1", "nvmlDeviceGetComputeRunningProcesses")
    alone.cli("release", "job")


def test_status_of_refused_text(alone):
    """A refused edit keeps the old hold, and `status` shows both without obeying the text."""
    alone.assign({"id": "edit", "devices": [alone.gpus[1]]})
    alone.assignment("edit", "bound")
    alone.assign({"id": "edit", "devices": ["nonsense"]}, {"id": "bell\a", "devices": [alone.gpus[0]]})
    assert alone.assignment("edit", "refused").reason == "unsupported-device"
    assert alone.assignment("bell\a", "refused").reason == "invalid-assignment"
    text = alone.cli("status").stdout
    assert ["1", alone.gpus[1], "healthy", "hold", "edit", "-", "-"] in map(str.split, text.splitlines())
    assert "edit is refused (unsupported-device)" in text
    assert "\a" not in text + alone.cli("events").stdout
    shown = json.loads(alone.cli("status", "-o", "json").stdout)
    assert shown["assignments"][0]["envFile"] == str(alone.paths.env_file("edit"))


def test_events_follow(alone):
    """`events -f` prints the journal, then each new event once, and ends quietly on Ctrl-C."""
    alone.cli("hold", "seen", "--gpu", "1")
    follower = alone.start("events", "-f")
    wait_for(lambda: "seen is bound" in alone.log("events"), "the old event")
    alone.cli("release", "seen")
    wait_for(lambda: "seen is released" in alone.log("events"), "the new event")
    follower.send_signal(signal.SIGINT)
    assert follower.wait(20) == 0
    assert alone.log("events") == alone.cli("events").stdout


@contextlib.contextmanager
def unprivileged(rig):
    """Root becomes nobody. Anybody else gives up the right to write."""
    folders = (rig.paths.holds, rig.paths.borrows)
    rig.folder.chmod(0o755)
    root = os.geteuid() == 0
    for folder in folders:
        folder.chmod(0o555)
    if root:
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        if root:
            os.seteuid(0)
        for folder in folders:
            folder.chmod(0o755)


def test_missing_rights(alone, monkeypatch):
    """Anybody can read status and events and try a dry run, and a change asks for sudo."""
    alone.cli("hold", "mine", "--gpu", "1")
    now = time.time()
    monkeypatch.setattr("deviceplugin.cli.status.time", SimpleNamespace(time=lambda: now))  # It prints the hold's age.
    readers = (("status",), ("events",), ("hold", "x", "--gpu", "0", "--dry-run"))
    expected = [alone.cli(*command).output for command in readers]
    for command in ("borrow", "release"):
        alone.cli(command, "--help")  # nobody may be unable to read our modules
    with unprivileged(alone):
        assert [alone.cli(*command).output for command in readers] == expected
        for command in (("hold", "x", "--gpu", "0"), ("release", "mine"), ("borrow", "--gpu", "0", "/bin/true")):
            assert "Permission denied; run this as root (sudo)" in alone.cli(*command, code=1).stderr


@pytest.mark.parametrize("left_behind", [False, True])
def test_no_agent(make_rig, left_behind):
    """Every command says that no agent runs, also where a killed one left its status."""
    rig = make_rig("t4")
    if left_behind:
        rig.paths.status.parent.mkdir(parents=True)
        rig.paths.status.write_text('{"version": 1}')
    for command in (("status",), ("hold", "x", "--gpu", "0"), ("release", "x"), ("borrow", "--gpu", "0", "true")):
        assert "no agent is running" in rig.cli(*command, code=1).stderr
    output = rig.cli("events").stderr
    assert "no agent is running" in output and "no events yet" in output
