"""Text from outside is escaped and cut wherever it is shown or stored, and secrets stay in closed files."""

import json
import logging
import stat

import pytest

from deviceplugin.host import logs
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig

FORGED = "x\x1b[2J\n2030-01-01 00:00:00,000 INFO AllocationBound forged"


@pytest.fixture(scope="module")
def rig():
    with Rig.temporary("t4") as rig:
        yield rig.start_alone()


def test_a_refused_assignment_forges_no_line_and_fills_no_file(rig):
    long = "x" * (1 << 20)
    rig.assign(
        {"id": FORGED, "devices": rig.gpus},
        {"id": f"{long}1", "devices": rig.gpus},
        {"id": f"{long}2", "devices": rig.gpus},
        {"id": "fields", "devices": [long, FORGED], "binding": long, "reservation": long, "env": {"A": "s3cret"}},
    )
    wait_for(lambda: rig.log("agent").count("AllocationFailed") == 4, "the refusals")
    wait_for(lambda: [a.state for a in rig.status().assignments] == ["refused"] * 4, "the status")
    shown = [rig.log("agent"), rig.cli("events").stdout, rig.cli("status").stdout]
    stored = [path.read_text() for path in (rig.paths.ledger, rig.paths.journal, rig.paths.status)]
    for text in shown + stored:
        assert len(text) < 30_000 and "\x1b" not in text and "\n2030" not in text and "s3cret" not in text
    assert all(event["allocation"].isprintable() for event in rig.events())
    rig.clear()
    assert len(rig.events()) == 4  # each was refused once


def test_only_a_hold_with_variables_has_a_closed_file(rig):
    """Also after a request that is taken back has restored the earlier file."""
    path = rig.paths.holds / "job.yaml"
    rig.cli("hold", "job", "--gpu", "0")
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    rig.cli("hold", "job", "--gpu", "0", "--env", "TOKEN=s3cret")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "taken back" in rig.cli("hold", "job", "--gpu", "0", "--memory", "1000Ti", code=1).stderr
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and "s3cret" in path.read_text()
    assert "taken back" in rig.cli("hold", "other", "--gpu", "0", "--env", "A=1", code=1).stderr
    assert list(rig.paths.holds.iterdir()) == [path]
    rig.clear()


@pytest.fixture
def log_as(monkeypatch, capsys):
    def configure(form):
        monkeypatch.setattr(logging.getLogger(), "handlers", [])
        logs.configure("info", form)
        return logging.getLogger("deviceplugin.test")

    level = logging.getLogger("deviceplugin").level
    yield configure
    logging.getLogger("deviceplugin").setLevel(level)


def test_only_a_record_starts_at_the_margin(log_as, capsys):
    log_as("text").error("one %s\n  and our own second line", FORGED, exc_info=ValueError(FORGED))
    first, *others = capsys.readouterr().err.splitlines()
    assert first.endswith(r"ERROR one x\x1b[2J\n2030-01-01 00:00:00,000 INFO AllocationBound forged")
    assert others[0] == "  and our own second line"
    assert all(line.startswith("  ") and line.isprintable() for line in others)


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_long_record_is_cut(log_as, capsys, form):
    log_as(form).error("%s", "x" * (7 << 20))
    line = capsys.readouterr().err
    assert len(line) < 20_000 and "(cut, " in (json.loads(line)["message"] if form == "json" else line)


def test_the_reason_for_exiting_drives_no_terminal(log_as, capsys):
    log_as("text")
    logs.log_fatal("a\x1b[2J\nb")
    assert capsys.readouterr().err == "gpuplug: a\\x1b[2J\nb\n"
