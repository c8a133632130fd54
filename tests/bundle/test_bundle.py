"""What a support bundle has, and what it must never have. The command runs in this process, with no agent."""

import io
import json
import os
import random
import tarfile
import threading
import types
from pathlib import Path

import pytest

from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.bundle import collect, contents
from deviceplugin.bundle.archive import pack
from deviceplugin.cli import remote, support_bundle
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.host import logs
from deviceplugin.host.live import LiveFile
from tests.support.agent import Rig

FIRST_RELEASE = Path(__file__).parents[1] / "agent/formats"
POD = "kube-system_gpuplug-x7k2p_1111"
# Assignments that cannot be parsed, each with an error that quotes a piece of a variable.
BROKEN_VARIABLES = [
    "[{id: a, env: {TOKEN: abc,CANARY}}]",
    "[{id: a, env: {TOKEN: *CANARY}}]",
    "[{id: a, env: {CANARY: a, CANARY: b}}]",
    "[{id: a, env: {}, TOKEN=CANARY's: b}]",
    "[{id: a, force: CANARY}]",
]


def members(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return {one.name.partition("/")[2]: opened.extractfile(one).read().decode() for one in opened}


class Host(Rig):
    def write(self, path, text):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text if isinstance(text, str) else json.dumps(text))
        return file

    def write_log(self, path, *lines):
        self.write(f"var/log/pods/{path}", "".join(f"2027-01-01T00:00:00.1Z stderr F {line}\n" for line in lines))

    def journalctl(self, script):
        self.write("bin/journalctl", f"#!/bin/sh\n{script}\n").chmod(0o755)

    def bundle(self, *flags):
        return members(self.cli("support-bundle", "--file", "-", *flags).stdout_bytes)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    with Host.temporary("t4") as host:
        host.env |= {"GPUPLUG_HOST_ROOT": str(host.folder), "PATH": str(host.folder / "bin")}
        yield host


@pytest.fixture
def no_doctor(monkeypatch):
    """It is most of a bundle's cost."""
    monkeypatch.setattr(support_bundle, "diagnose_here", lambda _: {})


def parse_error(assignments):
    with pytest.raises(BadInputError, match="CANARY") as raised:
        parse_assignments(f"assignments: {assignments}".encode(), "/etc/gpuplug/assignments.d/a.yaml")
    return str(raised.value)


def test_no_planted_secret_is_in_the_bundle(host):
    def of_first_release(name):
        return (FIRST_RELEASE / name).read_text().replace("NCCL_DEBUG", "CANARY_NAME").replace("INFO", "CANARY")

    quoting = [*map(parse_error, BROKEN_VARIABLES), "env 'TOKEN=CANARY' is no variable name"]
    ledger = of_first_release("owners.json")
    host.write("state/owners.json", ledger)
    host.write("state/owners.json.unreadable-17", ledger[:-9])
    host.write("state/releasing.json", {"version": 1, "releases": [{"allocation": {"env": {"A": "CANARY"}}}]})
    host.write("state/claims.json", '{"env": {"A": "CANARY"')
    host.write("state/hold-env.json", {"version": 1, "variables": {"a 1": {"A": "CANARY\\private"}}})
    host.write("state/node.key", "-----BEGIN PRIVATE KEY-----\nCANARY+key\n-----END PRIVATE KEY-----\n")
    host.write("state/notes.json", {"password": "CANARY"})
    (host.folder / "state/shapes.json").symlink_to(host.write("elsewhere.json", {"password": "CANARY"}))
    events = [json.dumps({"sequence": 1, "message": message}) for message in quoting]
    host.write("state/events.jsonl", "\n".join([*events, '{"message": "CANARY']))
    host.write("run/gpuplug/allocations/train.env", "A=CANARY\n")
    status = LiveFile(host.paths.status)
    status.write(json.dumps({"version": 1, "problems": quoting}).encode())
    host.write("etc/cdi/gpuplug-train.json", of_first_release("gpuplug-train.json"))
    host.write("etc/cdi/gpuplug-torn.json", of_first_release("gpuplug-train.json")[:-9])
    device = {"name": "0", "containerEdits": {"env": ["NVIDIA_API_KEY=CANARY"]}}
    host.write("run/cdi/nvidia.json", {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]})
    host.write(
        "run/cdi/other.json", {"cdiVersion": "0.5.0", "kind": "a.io/b", "devices": [device | {"name": "CANARY"}]}
    )
    host.write("etc/gpuplug/assignments.yaml", "# CANARY\nassignments: [{id: kept, env: {A: CANARY-in-a-file}}]")
    for number, assignments in enumerate(BROKEN_VARIABLES):
        host.write(f"etc/gpuplug/assignments.d/{number}.yaml", f"assignments: {assignments}")
    host.write("etc/gpuplug/fabric.yaml", "password: CANARY")
    host.write("kubeconfig", "users: [{name: it, user: {token: *CANARY}}]")
    host.write("proc/77/cmdline", "train\0--token=CANARY\0")
    url = "https://hooks.example.com/CANARY?token=CANARY"
    host.env |= {"GPUPLUG_EVENTS_URL": url, "GPUPLUG_EVENTS_TOKEN_FILE": str(host.write("token", "CANARY-token\n"))}
    host.env |= {"SOME_PASSWORD": "CANARY"}
    host.write_log(
        f"{POD}/agent/0.log",
        *quoting,
        f"settings: events-url = {url} (from --events-url)",
        "events-url (from --events-url) is 'hooks.example.com/CANARY'; allowed: an address",
        "the API server cannot be reached: login fails: first line",
        "  CANARY",
        "Illegal header value b'Bearer CANARY'",
        "a proxy at http://user:CANARY@proxy.example.com refuses eyJhbGciOiJSUzI1NiJ9.CANARY.CANARY",
        "known ones: CANARY-token, CANARY+key, CANARY-in-a-file and 'CANARY\\\\private'",
    )
    host.write(f"var/log/pods/{POD}/agent/1.log", "now stderr P CANARY-to\nnow stderr F ken\n")
    host.write_log("team-a_train-0_2222/agent/0.log", "CANARY")
    host.write_log("gpuplug-fabric_gpuplug-fabric-5d9-x7k2p_3333/fabric/0.log", "CANARY")
    host.journalctl(f'echo "$1 {url}"')

    bundle = host.bundle()

    status.remove()
    assert [(name, line) for name, text in bundle.items() for line in text.splitlines() if "CANARY" in line] == []
    # All that has surrounded the secrets is still there.
    assert json.loads(bundle["state/owners.json"])["units"] == json.loads(ledger)["units"]
    assert "rsv-17" in json.loads(bundle["cdi/static/gpuplug-train.json"])["annotations"]["gpuplug.dev/allocation"]
    assert "GPUPLUG_ALLOCATION_ID=train" in bundle["cdi/static/gpuplug-train.json"]
    assert [one["id"] for one in json.loads(bundle["assignments.json"])] == ["kept"]
    assert len(json.loads(bundle["status.json"])["problems"]) == len(bundle["events.jsonl"].splitlines()) == 6
    assert "a comma ends the value" in bundle["doctor.json"] and "no way to the API server" in bundle["doctor.json"]
    assert "events-url = https://hooks.example.com/[hidden]" in bundle["settings.json"]
    assert "known ones: [hidden], [hidden], [hidden] and '[hidden]'" in bundle[f"logs/{POD}/agent/0.log"]
    assert "--unit=gpuplug-helper.service" in bundle["logs/gpuplug-helper.service.log"]
    assert {"state/releasing.json", "cdi/dynamic/nvidia.json", "versions.json"} <= bundle.keys()
    for omission in (
        "state/claims.json: its 22 bytes are damaged",
        "state/shapes.json: it is behind a link",
        "state/owners.json.unreadable-17: it exists",
        "a line of events.jsonl: ",
        "cdi/static/gpuplug-torn.json: it cannot be read",
        "cdi/dynamic/other.json: it is another vendor's",
        "assignments.d/0.yaml:1: inside { } a comma ends the value",
    ):
        assert omission in bundle["omitted.txt"]


def test_a_bare_host_with_a_broken_config_file_gets_a_bundle_that_says_what_is_missing(host):
    host.paths.journal.parent.mkdir()
    os.mkfifo(host.paths.journal)
    bundle = host.bundle("--config-file", str(host.write("config.yaml", "flags: [")))
    assert json.loads(bundle["doctor.json"])["firstBrokenStep"]
    assert "the config file is ignored" in bundle["settings.json"]
    for why in ("no agent runs", "has no ledger", "is a pipe", "journalctl is not installed", "nothing matches"):
        assert why in bundle["omitted.txt"]


def test_a_pod_takes_the_logs_of_its_daemon_set_with_their_earlier_runs(host, no_doctor):
    host.env |= {"POD_NAME": "gpus-aaaaa", "POD_NAMESPACE": "gpu"}
    wanted = ["gpu_gpus-aaaaa_1/agent/0.log", "gpu_gpus-aaaaa_1/agent/1.log", "gpu_gpus-bbbbb_2/plugin/0.log.2027-01"]
    others = ["gpu_gpus-job-aaaaa_3/agent/0.log", "team-a_gpus-aaaaa_4/agent/0.log", "gpu_gpus-aaaaa_1/mesh/0.log"]
    for path in (*wanted, *others, "gpu_gpus-aaaaa_1/agent/0.log.2027-01.gz"):
        host.write_log(path, "one", "  two")
    found = {name: text for name, text in host.bundle().items() if name.startswith("logs/")}
    assert found == {f"logs/{path}": "one\n  two\n" for path in wanted}


def test_of_a_long_log_only_whole_lines_of_its_end_are_read(host, no_doctor, monkeypatch):
    monkeypatch.setattr(contents, "TAIL_BYTES", 60)
    host.write_log(f"{POD}/agent/0.log", "old", "Bearer CANARY", "new")
    bundle = host.bundle()
    assert bundle[f"logs/{POD}/agent/0.log"] == "new\n"
    assert "0.log: only its last" in bundle["omitted.txt"]


def test_a_doctor_that_hangs_costs_only_its_own_result(host, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(collect, "_DOCTOR_SECONDS", 0)
    monkeypatch.setattr(support_bundle, "diagnose_here", lambda _: ended.wait())
    bundle = host.bundle()
    ended.set()
    assert "doctor.json: the doctor has not ended" in bundle["omitted.txt"]
    assert "settings.json" in bundle


def test_the_file_is_private_and_replaces_none(host, no_doctor, monkeypatch):
    monkeypatch.chdir(host.folder)
    printed = host.cli("support-bundle").stdout
    (file,) = host.folder.glob("gpuplug-node-*.tar.gz")
    assert file.name in printed and file.stat().st_mode & 0o777 == 0o600
    assert "exists" in host.cli("support-bundle", "--file", file.name, code=2).stderr
    assert "omitted.txt" in members(file.read_bytes())


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--file", ""], "--file is empty"),
        (["--file", "/nonexistent/a.tar.gz"], "there is no folder"),
        (["--context", "prod"], "name it with --node"),
        (["--max-size", "much"], "--max-size is 'much'"),
        (["--max-size", "1Mi", "--node", "gpu-7"], "cannot go with --node"),
    ],
)
def test_bad_flags_are_refused(host, flags, error):
    assert error in host.cli("support-bundle", *flags, code=2).stderr


@pytest.mark.parametrize("command", ["doctor", "support-bundle"])
def test_another_system_than_linux_needs_a_node(host, monkeypatch, command):
    monkeypatch.setattr(remote, "sys", types.SimpleNamespace(platform="darwin"))
    assert "use --node" in host.cli(command, code=1).stderr


def test_to_fit_it_cuts_the_oldest_lines_and_only_then_drops_the_largest_document():
    noise = random.Random(0).randbytes
    gathered = contents.Contents()
    gathered.documents = {"large.json": noise(30_000).hex(), "small.json": 1}
    gathered.records = {"long.log": [noise(50).hex() for _ in range(2000)], "short.log": ["all of it"]}

    archive = pack(gathered, "bundle", 0, 60_000)
    bundle = members(archive)
    kept = bundle["long.log"].splitlines()
    assert 45_000 < len(archive) <= 60_000
    assert kept == gathered.records["long.log"][-len(kept) :]
    assert bundle["omitted.txt"].startswith(f"long.log: its oldest {2000 - len(kept)} lines were cut")
    assert bundle["short.log"] == "all of it\n" and "large.json" in bundle

    bundle = members(pack(gathered, "bundle", 0, 10_000))
    assert "small.json" in bundle and "large.json: its 60003 bytes do not fit" in bundle["omitted.txt"]
    with pytest.raises(GpuplugError, match="no bundle fits"):
        pack(gathered, "bundle", 0, 100)
