"""Signatures, `events verify`, the cap and a failing disk."""

import base64
import errno
import json
import os
import resource

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from deviceplugin.agent.events import journal
from deviceplugin.agent.events import writer as journal_writer
from deviceplugin.cli import main
from deviceplugin.errors import GpuplugError
from deviceplugin.state.paths import Paths
from tests.agent.events.parts import made, writer
from tests.support.agent import settings_in


@pytest.fixture
def paths(tmp_path):
    return Paths(settings_in(tmp_path))


def verify(paths, *arguments, code=0):
    key, state = str(paths.node_key.with_suffix(".pub")), str(paths.journal.parent)
    result = CliRunner().invoke(main, ["events", "verify", "--key", key, "--state-dir", state, *arguments])
    assert result.exit_code == code, result.output
    return result.output


def numbers(paths):
    return [event.sequence for event in journal.parse_lines(paths.journal.read_bytes())]


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_the_documented_body(paths):
    """The signature holds for a body spelled out as docs/guides/events.md describes it, and a failure has none."""
    writer(paths).append(made(1, message='é "\n😀') + made(2, kind="AllocationFailed"))
    bound, failed = map(json.loads, paths.journal.read_bytes().splitlines())
    body = (
        rb'{"allocation":"job","bootId":"boot","message":"\u00e9 \"\n\ud83d\ude00","node":"node","previousSigned":0,'
        rb'"purpose":"attested-report","sequence":1,"time":1798184202.25,"type":"AllocationBound","version":1}'
    )
    key = load_pem_public_key(paths.node_key.with_suffix(".pub").read_bytes())
    key.verify(base64.b64decode(bound["signature"]), body)
    assert "signature" not in failed and paths.node_key.stat().st_mode & 0o777 == 0o600


def test_verify_with_wrong_arguments(paths, tmp_path):
    """Each names its fix, and an option in the wrong place is not ignored."""
    writer(paths).append(made(1))
    assert "--state-dir" in verify(paths, str(tmp_path / "absent"), code=1)
    for key in (tmp_path / "absent", tmp_path):
        assert "node.pub" in verify(paths, "--key", str(key), code=2)
    key, state = str(paths.node_key.with_suffix(".pub")), {"GPUPLUG_STATE_DIR": str(paths.journal.parent)}
    result = CliRunner().invoke(main, ["events", "--state-dir", str(tmp_path), "verify", "--key", key], env=state)
    assert result.exit_code == 2 and "--state-dir stands before `verify`" in result.output


def test_verify(paths, tmp_path):
    """Each kind of tampering is named, and an event that was sent twice is none."""
    other_node = Paths(settings_in(tmp_path / "other"))
    for where in (paths, other_node):
        writer(where).append(made(1, 2) + made(3, kind="AllocationFailed") + made(4))
    a, b, c, d = paths.journal.read_text().splitlines()
    forged = other_node.journal.read_text().splitlines()[1]
    unsigned = json.dumps({key: value for key, value in json.loads(b).items() if key != "signature"})
    cases = [
        ([a, b.replace('"job"', '"other"'), c, d], "event 2 is changed or forged"),
        ([a, b.replace("{", '{"more":1,'), c, d], "event 2 is changed or forged"),
        ([a, forged, c, d], "event 2 is changed or forged"),
        ([a, unsigned, c, d], "event 2 is changed or forged"),
        ([a, b, forged, c, d], "event 2 is forged: it appears twice"),
        ([a, c.replace('"sequence":3', '"sequence":2'), c, d], "event 2 is forged: event 4 says"),
        ([a, b.replace("{", '{"allocation":"other",'), c, d], "event 2 is missing"),
        ([a, b, d], "event 3 is missing"),
        ([c, d], "events 1 to 2 are missing"),
        ([a, c, b, d], "event 2 is reordered"),
        ([], "has no event"),
    ]
    for lines, finding in cases:
        paths.journal.write_text("\n".join(lines))
        assert finding in verify(paths, code=1)
    paths.journal.write_text("\n".join([b, c, d[:40], d, b]))
    output = verify(paths, str(paths.journal), "--first", "2")
    assert "passed over: 1" in output and "events 2 to 4 are whole and in order; 2 are signed" in output


def test_a_damaged_key(paths):
    """It is never replaced unasked, and nothing is journaled unsigned."""
    paths.node_key.parent.mkdir()
    paths.node_key.write_text("damaged")
    with pytest.raises(GpuplugError, match="is no Ed25519 key"):
        writer(paths).append(made(1))
    assert paths.node_key.read_text() == "damaged" and not paths.journal.exists()


def test_the_cap(paths):
    """Only acknowledged events go, the rest still verifies, and the chain of signatures outlasts the trim."""
    events = writer(paths, 500, delivering=True)
    events.append(made(1, 2) + made(*range(3, 12), kind="AllocationFailed"))
    assert not events.make_room() and numbers(paths) == list(range(1, 12))
    events.delivered(3)
    assert not events.make_room() and numbers(paths) == list(range(4, 12))
    events = writer(paths, 500, delivering=True)
    assert [event.sequence for event in events.undelivered()] == list(range(4, 12))
    events.delivered(11)
    assert events.make_room() and paths.journal.stat().st_size <= 250
    events.append(made(12))
    assert events.undelivered()[0].previous_signed == 2
    assert "to 12 are whole" in verify(paths)


def test_a_cap_below_one_event(paths):
    """With nothing to deliver there is always room."""
    events = writer(paths, 10)
    events.append(made(1, 2))
    assert events.make_room() and numbers(paths) == [2]


def test_a_long_backlog(paths):
    """Undelivered events are all found, however far back they begin."""
    events = writer(paths, delivering=True)
    events.append(made(*range(1, 3001), kind="AllocationFailed"))
    events.delivered(7)
    assert [event.sequence for event in events.undelivered()] == list(range(8, 3001))


def test_a_trim_that_fails_halfway(paths, monkeypatch):
    """It is finished once the disk has room, also by a new agent."""
    events = writer(paths, 1000, delivering=True)
    events.append(made(1, 2, 3, 4, 5))
    events.delivered(4)
    write = journal_writer.write_if_changed
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(
            journal_writer, "write_if_changed", lambda p, data: (no_space if p == paths.journal else write)(p, data)
        )
        events.make_room()
    assert writer(paths, 1000, delivering=True).make_room() and numbers(paths) == [5]


def test_a_full_disk(paths, monkeypatch):
    """A write that is cut short or not synced is neither counted nor sent, and delivery goes on without its cursor."""
    events = writer(paths, delivering=True)
    events.append(made(1, 2))
    before, limits = paths.journal.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 400, limits[1]))
    try:
        with pytest.raises(OSError, match=r"events\.jsonl"):
            events.append(made(3, 4))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        with pytest.raises(OSError, match="No space"):
            events.append(made(3, 4))
        events.delivered(1)
    assert paths.journal.read_bytes() == before and events.last_sequence() == 2
    events.append(made(3, 4))
    assert [event.sequence for event in events.undelivered()] == [2, 3, 4]
    assert "4 are signed" in verify(paths)


def test_following_across_a_trim(paths, monkeypatch):
    """`events -f` prints each event once, also those that were dropped before it read again."""
    events = writer(paths, 1000)
    events.append(made(1, 2))
    batches = [made(3, 4, 5, 6), made(7), made(8), made(9, 10, 11), [], []]

    def meanwhile(_seconds):
        if not batches:
            raise KeyboardInterrupt
        events.append(batches.pop(0))
        events.make_room()

    monkeypatch.setattr(journal, "time", type("Time", (), {"sleep": meanwhile}))
    result = CliRunner().invoke(main, ["events", "-f", "-o", "json", "--state-dir", str(paths.journal.parent)])
    assert [json.loads(line)["sequence"] for line in result.stdout.splitlines()] == list(range(1, 12))
    assert numbers(paths) == [11]
