"""`uninstall --this-node` as its pod runs it, on a folder that stands for the host's `/`."""

import json
import re
import shutil
import socket
import tempfile
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from deviceplugin.cdi.spec import MARK
from deviceplugin.cli import main
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.live import LiveFile
from deviceplugin.kubelet import evidence
from deviceplugin.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointFile, PodEntry, checksum
from deviceplugin.model.evidence import Grant, PodResourcesView
from deviceplugin.settings.table import SETTINGS
from deviceplugin.uninstall.pods import STILL_RUNNING

TESTS = Path(__file__).resolve().parents[1]
STATE, RUN, PLUGINS = "var/lib/gpuplug", "run/gpuplug", "var/lib/kubelet/device-plugins"
PLUGIN_KIND = "k8s.device-plugin.nvidia.com/gpu"


def checkpoint_with(*entries):
    data = Checkpoint(list(entries), {})
    return {f"{PLUGINS}/{FILE_NAME}": msgspec.json.encode(CheckpointFile(data, checksum(data))).decode()}


IDLE = checkpoint_with() | {
    f"{STATE}/owners.json": '{"version": 1, "epoch": "e", "sequence": 1, "units": {}}',
}


def spec(kind, *env):
    device = {"name": "a", "containerEdits": {"env": ["A=1"]}}
    return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": [device], "containerEdits": {"env": env}})


def stored_by_version_1(name):
    return (TESTS / name).read_text()


@pytest.fixture
def host():
    with tempfile.TemporaryDirectory(prefix="gp-") as folder:  # short enough for sockets
        root = Path(folder)
        write(root, IDLE)
        (root / "etc").mkdir()
        (root / "run/cdi").mkdir(parents=True)
        (root / "var/run").symlink_to("/run")
        yield root


def write(root, files):
    for name, text in files.items():
        write_if_changed(root / name, text.encode())


def files_of(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() or path.is_socket()}


def uninstall(root, *flags):
    env = {variable: None for setting in SETTINGS.values() for variable in setting.variables}
    arguments = ["uninstall", "--this-node", "--host-root", str(root), *flags]
    return CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)


def documented(folder):
    """A name for each file that the manual lists in that folder."""
    page = (TESTS.parent / "docs/reference/files.md").read_text()
    table = page.partition(f"## `/{folder}`")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    for name in (name for cell in cells for name in re.findall(r"`([^`]+)`", cell)):
        start, choices, rest = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", name).groups("")
        for choice in choices.split(","):
            yield re.sub(r"<.*?>|/$", lambda found: "/1" if found[0] == "/" else "1", start + choice + rest)


def test_everything_of_gpuplugs_goes_and_nothing_else(host):
    # These would be obstacles, and the grant file is listed without its folder.
    special = ("releasing.json", "releasing.unreadable", "claims.json", "mps.json", "assignments.d/1.yaml", "1@1.grant")
    names = [f"{top}/{name}" for top in (STATE, RUN) for name in documented(top) if name not in special]
    ours = {name.replace("*", "owners.json"): "" for name in names} | IDLE
    assert {f"{STATE}/node.key", f"{RUN}/plugins/1.json"} <= ours.keys()
    ours |= {"run/cdi/k8s.device-plugin.nvidia.com-gpu.json": spec(PLUGIN_KIND, MARK), f"{STATE}/.mps.json.1.tmp": ""}
    ours |= {"var/lib/kubelet/plugins/gpu.nvidia.com/device-metadata/u1_gpu.json": ""}
    others = {
        f"{STATE}/notes.txt": "",
        "etc/gpuplug/assignments.yaml": "assignments: []",
        "etc/cdi/generated.json": spec("nvidia.com/gpu", MARK),
        "run/cdi/k8s.device-plugin.nvidia.com-gds.json": spec("k8s.device-plugin.nvidia.com/gds"),
    }
    write(host, ours | others)
    for name in ("gpuplug-1-gpu-1.sock", "nvidia-gpu.sock"):
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(host / PLUGINS / name))
    before = files_of(host)
    assert f"would remove {host}/{STATE}/owners.json" in uninstall(host, "--dry-run").stdout
    assert files_of(host) == before
    assert uninstall(host).exit_code == 0
    assert files_of(host) == {*others, f"{PLUGINS}/nvidia-gpu.sock", f"{PLUGINS}/{FILE_NAME}"}
    assert not (host / RUN).exists()
    assert uninstall(host).output == ""


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        (f"{STATE}/owners.json", stored_by_version_1("agent/formats/owners.json"), "the hold train is bound"),
        ("etc/cdi/gpuplug-train.json", stored_by_version_1("agent/formats/gpuplug-train.json"), "train is bound"),
        ("etc/gpuplug/assignments.d/train.yaml", stored_by_version_1("agent/formats/train.yaml"), "is asked for"),
        (f"{STATE}/assignments.d/train.yaml", stored_by_version_1("agent/formats/train.yaml"), "is asked for"),
        (f"{STATE}/releasing.json", stored_by_version_1("agent/formats/releasing.json"), "is still leaving"),
        (f"{STATE}/mps.json", stored_by_version_1("mps/formats/mps.json"), "MPS is still set up"),
        (f"{STATE}/releasing.unreadable", "", "safe mode"),
        *((f"{STATE}/{name}.json", "{", "cannot tell") for name in ("owners", "releasing", "claims", "mps")),
        ("etc/gpuplug/assignments.yaml", "{", "cannot tell"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_refusal_removes_nothing(host, name, text, reason):
    write(host, {name: text})
    before, result = files_of(host), uninstall(host)
    assert (result.exit_code, files_of(host)) == (1, before) and reason in result.stderr


def test_a_claim_counts_until_a_reboot_has_taken_its_spec(host):
    shutil.copy(TESTS / "dra/formats/claims.json", host / STATE)
    assert uninstall(host, "--dry-run").exit_code == 0
    write(host, {"run/cdi/claim.json": spec("k8s.gpu.nvidia.com/claim", MARK)})
    assert "is prepared" in uninstall(host).stderr


def test_a_pod_counts_only_where_it_may_need_a_spec(host, monkeypatch):
    write(host, checkpoint_with(PodEntry("1", "a", "nvidia.com/gpu", {"0": ["GPU-1"]}, b"")))
    assert uninstall(host, "--dry-run").exit_code == 0
    write(host, {"run/cdi/k8s.device-plugin.nvidia.com-gpu.json": spec(PLUGIN_KIND, MARK)})
    assert "the kubelet does not answer" in uninstall(host).stderr
    listing = PodResourcesView((Grant("ml/train", "GPU-1"),), frozenset({"ml/train"}), "kubelet")
    monkeypatch.setattr(evidence, "pod_resources_view", lambda socket: listing)
    assert "the pod ml/train has a GPU" in uninstall(host).stderr


def test_a_pod_that_pod_resources_misses_counts(host, monkeypatch):
    """It lists nothing just after the kubelet's start, and never an init container."""
    uid = "bf52b2cd-b611-4e79-86b1-280b283185c3"
    write(host, checkpoint_with(PodEntry(uid, "init", "nvidia.com/gpu", {"0": ["GPU-1"]}, b"")))
    write(host, {"run/cdi/k8s.device-plugin.nvidia.com-gpu.json": spec(PLUGIN_KIND, MARK)})
    listed = set()
    monkeypatch.setattr(evidence, "pod_resources_view", lambda _: PodResourcesView((), frozenset(listed), "kubelet"))
    assert "the kubelet lists no pod" in uninstall(host).stderr
    listed.add("ml/train")
    (cgroup := host / f"sys/fs/cgroup/kubepods/pod{uid}").mkdir(parents=True)
    assert f"the pod with the UID {uid} has a GPU" in uninstall(host).stderr
    cgroup.rmdir()
    assert uninstall(host).exit_code == 0


@pytest.mark.parametrize("name", ["status.json", "stand-by", "plugins/1.json", "mps/status.json"])
def test_a_running_daemon_is_waited_for(host, name):
    live = LiveFile(host / RUN / name)
    live.write(b"{}")
    before, result = files_of(host), uninstall(host)
    assert (result.exit_code, files_of(host)) == (STILL_RUNNING, before)
    live.remove()


def test_nobody_is_told_to_release_a_hold_of_the_agents_own(host):
    ledger = json.loads(stored_by_version_1("agent/formats/owners.json"))
    ledger["allocations"]["train"]["assignment"]["source"] = "agent"
    write(host, {f"{STATE}/owners.json": json.dumps(ledger)})
    result = uninstall(host)
    assert result.exit_code == 1 and "the hold train is bound; it is the agent's own" in result.stderr


def test_the_files_of_maintenance_go(host):
    write(host, {f"{STATE}/persistence/0000:07:00.0.json": ""})
    assert uninstall(host).exit_code == 0 and not (host / STATE).exists()
