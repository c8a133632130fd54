"""Events on their way to a real receiver."""

import datetime
import ipaddress
import json
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from deviceplugin.agent.events import webhook
from deviceplugin.agent.events.journal import read_cursor
from deviceplugin.agent.events.webhook import WebhookSender
from deviceplugin.errors import BadInputError
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state.paths import Paths
from tests.agent.events.parts import Receiver, made, writer
from tests.support.agent import settings_in


def certificate(path):
    """Self-signed for loopback, with its key in the same file."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=receiver")
    years = datetime.datetime(2000, 1, 1), datetime.datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    public = builder.add_extension(names, critical=False).sign(key, hashes.SHA256()).public_bytes(pem.Encoding.PEM)
    path.write_bytes(public + key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()))
    return path


def test_outages_on_both_sides(make_rig):
    """Every event arrives in order and verifies; while the journal is full a new hold waits, and a release does not."""
    rig, receiver = make_rig("pcie"), Receiver()
    with receiver.running():
        env = {"GPUPLUG_EVENTS_URL": f"http://127.0.0.1:{receiver.port}/in", "GPUPLUG_JOURNAL_SIZE": "700"}
        rig.start_alone(**env)
        public = rig.paths.node_key.with_suffix(".pub")
        assert public.exists()
        rig.cli("hold", "a", "--gpu", "0")
        wait_for(lambda: read_cursor(rig.paths.journal_cursor).delivered == 1, "the acknowledgement")
    rig.cli("hold", "b", "--gpu", "1")
    rig.cli("release", "a")
    rig.problem("events wait in the journal")
    rig.cli("hold", "c", "--gpu", "2", "--no-wait")
    assert [blocker.reason for blocker in rig.assignment("c", "waiting").waiting_for] == ["JournalFull"]
    rig.cli("release", "b")
    wait_for(lambda: len(rig.events("b")) == 2, "the release's event")
    rig.kill_agent()
    assert "WARNING events wait" in rig.log("agent") and not rig.paths.spec("c").exists()
    with rig.paths.journal.open("ab") as file:
        file.write(b'{"version":1,"seq')

    with receiver.running():
        rig.start_alone(**env)
        rig.assignment("c", "bound")
        wait_for(lambda: 5 in receiver.numbers, "the last event")
    assert [(event["sequence"], event["allocation"]) for event in receiver.taken] == list(enumerate("ababc", 1))
    (copy := rig.folder / "received").write_text("\n".join(map(json.dumps, receiver.taken)))
    assert (
        "1 to 5 are whole and in order; 5 are signed"
        in rig.cli("events", "verify", "--key", str(public), str(copy)).stdout
    )


def test_https(tmp_path, monkeypatch):
    """Nothing goes to an unverified server or past a refusal. A rotated token is used, and no answer means a resend."""
    monkeypatch.setattr(webhook, "_FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(webhook, "_LONGEST_RETRY_SECONDS", 0.02)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(own := certificate(tmp_path / "own.pem"))
    ca, token = certificate(tmp_path / "ca.pem"), tmp_path / "token"
    token.write_text("old\n")
    with Receiver(tls).running() as receiver:
        url = f"https://127.0.0.1:{receiver.port}/in?a=%20"
        settings = settings_in(tmp_path, events_url=url, events_ca_file=str(ca), events_token_file=str(token))
        journal = writer(Paths(settings), delivering=True)
        sender = WebhookSender(settings, "node", journal, lambda: None)

        def fails(why):
            wait_for(lambda: why in "".join(sender.problems), why)

        receiver.token = "Bearer new"
        journal.append(made(1, 2))
        fails("CERTIFICATE_VERIFY_FAILED")
        assert not receiver.refused
        ca.write_bytes(own.read_bytes())
        fails("it answers 401")
        receiver.status = 307
        token.write_text("new\n")
        fails("it answers 307")
        receiver.status = None
        wait_for(lambda: receiver.taken, "an event")
        receiver.status = 204
        wait_for(lambda: not (journal.undelivered() or sender.problems), "the acknowledgements")
    assert {event["sequence"] for event in receiver.refused} == {1}
    assert receiver.numbers == [1] * max(len(receiver.numbers) - 1, 2) + [2]
    assert receiver.paths == {"/in?a=%20"}


@pytest.mark.parametrize("url", ["http://127.0.0.1:port/", "https://127.0.0.1/"])
def test_unusable_settings(tmp_path, url):
    """A bad port and a missing CA stop the start."""
    settings = settings_in(tmp_path, events_url=url, events_ca_file=str(tmp_path / "missing"))
    with pytest.raises(BadInputError, match="cannot be used"):
        WebhookSender(settings, "node", writer(Paths(settings)), lambda: None)
