"""Files as version 1 wrote them, and how a kubelet plugin follows the ledger. Never regenerate `formats/`."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.agent.events import journal, signing
from deviceplugin.agent.privileged.hold_files import HoldFiles
from deviceplugin.model.atoms import Atom
from deviceplugin.model.ledger import Ledger, Releases
from deviceplugin.model.limits import Limits
from deviceplugin.state import ledger_client as ledger_client_module
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import LedgerClient, live_offers
from deviceplugin.state.paths import Paths
from tests.support.agent import settings_in

FORMATS = Path(__file__).with_name("formats")
HELD = "GPU-0fd630f1-f29d-4da9-953f-48f1a09f76b5"
LEAVING = "GPU-0cb1e29c-658c-4a14-95e6-0af593bd04cf"
OFFERED = "GPU-8e81973e-0bec-47b0-b898-d190f9ebdacc"
UNLISTED = "GPU-1"


@pytest.fixture
def paths(tmp_path):
    return Paths(settings_in(tmp_path))


@pytest.fixture
def make_ledger_client(tmp_path):
    return lambda host_root="/": LedgerClient(settings_in(tmp_path, host_root=host_root), "test")


def place(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(FORMATS / path.name, path))


def offered(ledger_client):
    owners = ledger_client.owners()
    return [gpu for gpu in (HELD, LEAVING, OFFERED, UNLISTED) if owners.may_offer(Atom(gpu))]


def test_version_1_opens(paths):
    """The ledger, the releases, the journal, a hold's spec and its drop-in still open, and agree."""
    ledger = stored.load(FORMATS / "owners.json", Ledger)
    train = ledger.allocations["train"]
    assert (train.atoms, train.state, train.assignment.env) == ((HELD,), "bound", {"NCCL_DEBUG": "INFO"})
    assert train.limits == Limits(cpus="0-1", memory=64 << 20)
    (release,) = stored.load(FORMATS / "releasing.json", Releases).releases
    assert (release.atoms, release.source, release.if_busy) == ((LEAVING,), "kubernetes", "wait")
    assert [holder.name for holder in release.holders] == ["ml/train-0"]
    events = journal.parse_lines((FORMATS / "events.jsonl").read_bytes())
    assert [(e.allocation, e.reason) for e in events] == [(None, None), ("train", None), ("bad", "overlap")]
    place(paths.spec("train"))
    assert HoldFiles(paths).described() == {"train": train}
    drop_in = (FORMATS / "train.yaml").read_bytes()
    assert parse_assignments(drop_in, train.assignment.source, main=False) == ([train.assignment], None)


def test_version_1_verifies():
    """Signatures that version 1 made still hold, and the journal's cursor still opens."""
    events = list(signing.numbered_events((FORMATS / "events.jsonl").read_bytes().splitlines()))
    assert ["signature" in event for event in events] == [True, True, False]
    assert list(signing.violations(events, signing.read_public_key(FORMATS / "node.pub"), 1)) == []
    assert journal.read_cursor(FORMATS / "journal.json") == journal.Cursor(1, delivered=3)


def test_newer_format(tmp_path):
    """A file from a newer gpuplug is told from a damaged one."""
    with pytest.raises(stored.NewerFormatError, match="newer gpuplug"):
        stored.decode(b'{"version": 2}', Ledger, tmp_path)


@pytest.mark.parametrize("torn", [b'{"version":1,"seq', b"\0" * 100_000], ids=["cut", "zeros"])
def test_torn_journal(paths, torn):
    """A torn end hides neither the last number nor the next event."""
    whole = place(paths.journal).read_bytes()
    events = list(journal.parse_lines(whole))
    paths.journal.write_bytes(b"".join(whole.splitlines(keepends=True)[:2]) + torn)
    assert journal.last_sequence(paths.journal) == 2
    journal.append(paths.journal, events[2:])
    assert list(journal.parse_lines(paths.journal.read_bytes())) == events


def test_following_the_ledger(paths, make_ledger_client):
    """No ledger offers all, a ledger only what it gives, and a damaged one the last view or nothing."""
    ledger_client = make_ledger_client()
    assert offered(ledger_client) == [HELD, LEAVING, OFFERED, UNLISTED]
    ledger = stored.load(place(paths.ledger), Ledger)
    assert offered(ledger_client) == [OFFERED]
    assert [ledger_client.owners().may_inject(Atom(gpu)) for gpu in (HELD, LEAVING)] == [False, True]

    paths.ledger.write_text("{")
    assert (offered(ledger_client), offered(make_ledger_client())) == ([OFFERED], [])
    assert "is damaged" in ledger_client.problems["ledger"]
    ledger_client.acknowledge({})
    assert [(offer.epoch, offer.sequence) for offer in live_offers(paths)] == [(ledger.epoch, ledger.sequence)]
    ledger_client.close()
    assert live_offers(paths) == ()


@pytest.mark.parametrize("claim", ["spec", "releases"])
def test_lost_ledger(paths, make_ledger_client, claim):
    """Without a ledger nothing is offered while a hold's spec or a pending release is on disk."""
    place(paths.spec("train") if claim == "spec" else paths.releases)
    assert offered(make_ledger_client()) == []


def test_first_ledger_is_awaited_in_silence(paths, make_ledger_client, monkeypatch):
    """A release that is recorded just before the first ledger is no problem, unless that ledger does not come."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(ledger_client_module, "time", clock)
    ledger_client = make_ledger_client()
    place(paths.releases)
    assert (offered(ledger_client), ledger_client.problems) == ([], {})
    clock.monotonic = lambda: 4
    assert offered(ledger_client) == [] and "is missing" in ledger_client.problems["ledger"]


def test_through_the_host_root(paths, make_ledger_client, tmp_path):
    """A plugin whose pod lacks the state folder finds the ledger under the host's root."""
    place(tmp_path / "root" / paths.ledger.relative_to("/"))
    assert offered(make_ledger_client(str(tmp_path / "root"))) == [OFFERED]
