"""Kubeconfigs as kubectl reads them, and credentials that change under a running process."""

import datetime
import json
import ssl

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from lightkube import KubeConfig

from deviceplugin.errors import BadInputError
from deviceplugin.host.files import write_if_changed
from deviceplugin.kube import credentials
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.connection import proxy_for

V1 = "client.authentication.k8s.io/v1"


def ask(client):
    return client.request("GET", "version", dict)


def save(path, document):
    write_if_changed(path, json.dumps(document).encode())


def program(folder, script):
    write_if_changed(folder / "login", f"#!/bin/sh\ncd {folder}\n{script}\n".encode(), 0o755)
    return {"exec": {"apiVersion": V1, "command": "./login", "env": [{"name": "WHO", "value": "me"}]}}


@pytest.fixture
def certificates(tmp_path):
    paths = [tmp_path / "first.pem", tmp_path / "second.pem"]
    for path in paths:
        key, name = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string(f"CN={path.stem}")
        span = datetime.datetime(2020, 1, 1), datetime.datetime(2200, 1, 1)
        certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *span).sign(key, None)
        path.write_bytes(certificate.public_bytes(Encoding.PEM))
        path.with_suffix(".key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return paths


def test_several_files_are_merged_and_the_first_wins(server, tmp_path):
    first, second = tmp_path / "a/config", tmp_path / "b/config"
    context = {"name": "it", "context": {"cluster": "it", "user": "it", "namespace": "ours"}}
    save(first, {"current-context": "it", "contexts": [context], "clusters": None})
    save(second, server.config({"tokenFile": "token"}) | {"current-context": "other"})
    second.with_name("token").write_text("beside-its-file\n")
    client = Client(f"{tmp_path}/absent:{first}::{second}")
    ask(client)
    assert (client.namespace, server.asked[0].token) == ("ours", "beside-its-file")


def test_a_user_who_is_to_impersonate_another_does(server, tmp_path):
    save(tmp_path / "config", server.config({"token": "admins", "as": "viewer", "as-groups": ["ml", "ops"]}))
    ask(Client(str(tmp_path / "config")))
    assert (server.asked[0].impersonates, server.asked[0].groups) == ("viewer", ["ml", "ops"])


def test_a_named_context_wins_over_the_pods_service_account(server, tmp_path, monkeypatch):
    save(tmp_path / ".kube/config", server.config({"token": "mine"}))
    save(tmp_path / "pod", server.config({"token": "the-pods"}))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(KubeConfig, "from_service_account", lambda: KubeConfig.from_file(tmp_path / "pod"))
    ask(Client(""))
    ask(Client("", context="it"))
    assert [request.token for request in server.asked] == ["the-pods", "mine"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"current-context": ""}, "no current-context"),
        ({"users": []}, "the user 'it' is not defined"),
        ({"clusters": [{"name": "it", "cluster": {}}]}, "has no server"),
    ],
)
def test_an_incomplete_kubeconfig_is_refused_with_its_cause(server, change, cause):
    save(server.kubeconfig, server.config() | change)
    with pytest.raises(BadInputError, match=cause):
        Client(str(server.kubeconfig))


def test_a_rotated_token_is_used_before_the_old_one_is_refused(server, tmp_path):
    write_if_changed(token := tmp_path / "token", b"old")
    ask(client := server.client({"tokenFile": str(token)}))
    write_if_changed(token, b"newer")
    ask(client)
    assert [asked.token for asked in server.asked] == ["old", "newer"]


def test_a_rewritten_kubeconfig_is_followed_but_not_to_another_context(server):
    ask(client := server.client())
    server.kubeconfig.write_text('{"clusters": [')
    ask(client)
    config = server.config({"token": "renewed"})
    config["contexts"].append({"name": "other", "context": {"cluster": "it"}})
    save(server.kubeconfig, config | {"current-context": "other"})
    ask(client)
    assert [asked.token for asked in server.asked] == ["fixed", "fixed", "renewed"]


def test_a_rotated_client_certificate_is_shown(make_server, certificates, tmp_path):
    server, current = make_server(certificates), tmp_path / "current.pem"
    client = None
    for path in certificates:
        write_if_changed(current, path.read_bytes() + path.with_suffix(".key").read_bytes())
        ask(client := client or server.client({"client-certificate": current.name, "client-key": current.name}))
    assert [asked.certificate for asked in server.asked] == [
        ssl.PEM_cert_to_DER_cert(path.read_text()) for path in certificates
    ]


def test_the_certificate_must_fit_tls_server_name(make_server):
    server = make_server(())
    ask(server.client(**{"tls-server-name": "127.0.0.1"}))
    with pytest.raises(ApiError, match=r"not valid for 'api\.example'"):
        ask(server.client(**{"tls-server-name": "api.example"}))


def test_a_program_is_run_once_and_again_after_a_refusal(server, tmp_path):
    script = """echo "$KUBERNETES_EXEC_INFO" >>runs; printf '{"status": {"token": "%s"}}' "$WHO$(wc -l <runs)" """
    client = server.client(program(tmp_path, script))
    for code in (200, 401, 200):
        server.answer(code)
    for _ in range(3):
        ask(client)
    assert [asked.token for asked in server.asked] == ["me1", "me1", "me2", "me2"]
    assert json.loads((tmp_path / "runs").read_text().splitlines()[0])["apiVersion"] == V1


def test_a_program_can_give_certificates(make_server, certificates, tmp_path):
    server = make_server(certificates)
    client = server.client(program(tmp_path, "cat reply"))
    for path in certificates:
        status = {"clientCertificateData": path.read_text(), "clientKeyData": path.with_suffix(".key").read_text()}
        save(tmp_path / "reply", {"status": status})
        ask(client)
        assert server.asked[-1].certificate == ssl.PEM_cert_to_DER_cert(path.read_text())
        server.answer(401)


@pytest.mark.parametrize(
    ("script", "seconds", "cause"),
    [
        ("echo log in first >&2; exit 1", 20, "login fails: log in first"),
        ("echo welcome", 20, "login prints no ExecCredential"),
        ("exec sleep 5", 0.05, "login gives no credentials in"),
    ],
)
def test_a_failing_program_is_named(server, tmp_path, monkeypatch, script, seconds, cause):
    monkeypatch.setattr(credentials, "_SECONDS", seconds)
    with pytest.raises(ApiError, match=cause):
        ask(server.client(program(tmp_path, script)))


def test_proxy_url_is_used(make_server):
    server, proxy = make_server(), make_server()
    ask(server.client(**{"proxy-url": proxy.cluster["server"]}))
    assert ([asked.path for asked in proxy.asked], server.asked) == ([f"{server.cluster['server']}/version"], [])


def test_loopback_is_never_sent_to_the_environments_proxy(make_server, monkeypatch):
    server, proxy = make_server(), make_server()
    monkeypatch.setenv("http_proxy", proxy.cluster["server"])
    monkeypatch.setenv("no_proxy", "10.96.0.0/12,fd00::/8")
    ask(server.client())
    assert (len(server.asked), proxy.asked) == (1, [])


@pytest.mark.parametrize(
    ("host", "direct"),
    [
        *((host, True) for host in ("10.96.0.1", "[fd00::1]:6443", "api.corp.example", "a.svc", "192.0.2.1:6443")),
        *((host, False) for host in ("10.112.0.1", "[fe00::1]", "notcorp.example", "svc", "192.0.2.1")),
    ],
)
def test_no_proxy_has_ranges_domains_and_ports(host, direct):
    proxies = {"https": "proxy:3128", "no": "10.96.0.0/12, fd00::/8,Corp.example,.svc,192.0.2.1:6443,"}
    assert proxy_for(f"https://{host}", proxies) == (None if direct else "http://proxy:3128")
