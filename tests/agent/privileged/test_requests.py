"""What a running helper makes of good and bad requests."""

import json
import os
import socket
import struct

import pytest

from deviceplugin.agent.privileged import protocol
from deviceplugin.agent.privileged.client import HelperClient
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra_nvmap import NVMAP_FOLDER, Client, ClientList, NoList
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Allocation
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig, settings_in


@pytest.fixture(scope="module")
def rig():
    with Rig.temporary("pcie") as rig:
        rig.socket = rig.folder / "helper/helper.sock"
        flags = ("--agent-user", str(os.geteuid()), "--helper-socket", str(rig.socket))
        rig.start("helper", *flags, GPUPLUG_SCAN_INTERVAL="3600")
        wait_for(rig.socket.exists, "the helper")
        assert ask(rig, write(rig)) == ask(rig, REMOVE) == DONE
        yield rig


DONE = {"done": True}
REMOVE = {"do": "RemoveFiles", "id": "job"}


def write(rig, allocation=None, **assignment):
    gpus = rig.gpus[:1]
    fields = {"assignment": {"id": "job", "devices": gpus} | assignment, "atoms": gpus, "visible": gpus}
    return {"do": "WriteFiles", "allocation": fields | {"state": "bound"} | (allocation or {})}


def framed(data):
    return struct.pack(">I", len(data)) + data


def ask(rig, request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(20)
        connection.connect(str(rig.socket))
        connection.sendall(request if isinstance(request, bytes) else framed(json.dumps(request).encode()))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as reply:
            return json.loads(reply.read(struct.unpack(">I", reply.read(4))[0]))


def tree(rig):
    return {path: path.lstat().st_mtime_ns for path in rig.folder.rglob("*") if path.suffix != ".log"}


def test_bad_requests(rig):
    """Each is refused with its cause, changes no file, and the helper goes on serving."""
    cases = [
        *(
            (request, "must be 1 to 63 letters")
            for bad in ("../job", str(rig.folder / "job"), "a/b", "..", "", "job\n", "a\0b", "--all", "*", "a" * 64)
            for request in (
                write(rig, id=bad),
                {"do": "RemoveFiles", "id": bad},
                {"do": "ApplySlice", "id": bad, "limits": {"cpus": "0"}},
                {"do": "RemoveSlice", "id": bad},
            )
        ),
        (write(rig, {"atoms": ["../null"]}), "is no atom"),
        (write(rig, {"atoms": ["GPU-1"]}), "does not find GPU-1"),
        (write(rig, {"atoms": []}), "does not find any atom"),
        (write(rig, {"hooks": []}), "unknown field 'hooks'"),
        (write(rig, mounts=[]), "unknown field 'mounts'"),
        (write(rig) | {"path": "x"}, "unknown field `path`"),
        (write(rig, binding="other"), "binding is 'other'"),
        (write(rig, env={"A": "b\nC=d"}), "could leave its line"),
        (write(rig, env={"NVIDIA_VISIBLE_DEVICES": "all"}), "is set by gpuplug"),
        ({"do": "ApplySlice", "id": "job", "limits": {"cpus": "0 Delegate=yes"}}, "numbers and ranges"),
        ({"do": "ApplySlice", "id": "job", "limits": {"Delegate": "yes"}}, "unknown field"),
        ({"do": "ReadProcesses"}, "has no query"),
        ({"do": "ReadProcesses", "environments": True}, "has no query"),
        ({"do": "Run"}, "Invalid value 'Run'"),
        (REMOVE | {"version": 2}, "version"),
        (struct.pack(">I", (1 << 20) + 1), "allowed: 1048576"),
        (framed(json.dumps(write(rig)).encode())[:-1], "cut off"),
        (b"\0", "cut off"),
        (framed(b"\xff"), "malformed"),
        (framed(b'{"x":' + b"[" * 1_000_000), "while deserializing an object"),  # too deep
    ]
    before = tree(rig)
    for request, cause in cases:
        assert cause in ask(rig, request).get("error", ""), f"{request!r:.200}"
    assert tree(rig) == before
    assert ask(rig, REMOVE) == DONE


def test_it_finds_the_devices_itself(rig):
    """The names that CUDA sees come from the helper's own scan, which it repeats when the agent's scan changes."""
    client, settings = HelperClient(str(rig.socket), rig.paths), settings_in(rig.folder)
    gpus = (rig.gpus[3],)
    allocation = Allocation(Assignment(id="job", devices=gpus), gpus, ("all",), "binding")
    client.write_files(allocation, Scan(settings=settings, view="before", inventory=None))
    assert rig.variables("job")["CUDA_VISIBLE_DEVICES"] == rig.gpus[3]
    client.remove_files("job")
    rig.fault("remove", "3")
    client.write_files(allocation, Scan(settings=settings, view="after", inventory=None))
    assert "/dev/nvidia" not in rig.paths.spec("job").read_text()
    client.remove_files("job")


def test_processes_for_an_agent_of_the_first_release(rig):
    """It gets every process, with the hold's name whoever set it, and an error in place of a partial list."""
    proc, uid = rig.kubelet.proc, "11111111-2222-3333-4444-555555555555"
    node = f"/dev/nvidia{rig.host.state.read().gpus[0].minor}"
    pids = [
        proc.spawn("Xorg"),
        proc.spawn("python", GPUPLUG_ALLOCATION_ID="job", CUDA_VISIBLE_DEVICES="GPU-other"),
        proc.spawn("sh", "/gpuplug-alloc-job.slice/run.scope"),
        proc.spawn("train", f"/kubepods/pod{uid}/0123", (node,), GPUPLUG_ALLOCATION_ID="job"),
    ]
    request = {"do": "ReadProcesses", "environments": True, "active": []}

    def listed(**changes):
        found = {process["pid"]: process for process in ask(rig, request | changes)["processes"]}
        return [tuple(found[pid][key] for key in ("command", "allocation", "slice", "pod_uid", "sees")) for pid in pids]

    assert listed() == [
        ("Xorg", None, None, None, []),
        ("python", "job", None, None, []),
        ("sh", None, "job", None, []),
        ("train", "job", None, uid, [rig.gpus[0]]),
    ]
    assert listed(environments=False, active=None)[3] == ("train", None, None, uid, [])
    (proc.root / "self").rename(rig.folder / "lost")  # as when the mount is gone
    reply = ask(rig, request)
    (rig.folder / "lost").rename(proc.root / "self")
    assert list(reply) == ["error"] and "no /proc is mounted" in reply["error"]


def test_links_for_files(rig, tmp_path):
    """A link in the place of a spec or an env file is replaced or removed, and never followed."""
    (target := tmp_path / "target").write_text("kept")
    files = rig.paths.spec("job"), rig.paths.env_file("job")
    for request, left in ((REMOVE, False), (write(rig), True)):
        for path in files:
            path.symlink_to(target)
        assert ask(rig, request) == DONE
        assert [(path.is_symlink(), path.exists()) for path in files] == [(False, left)] * 2
        assert target.read_text() == "kept"
    assert ask(rig, REMOVE) == DONE


def test_a_folder_that_is_not_its_own(rig):
    """A link in the place of the env folder, or a folder that others can write, is refused."""
    folder, elsewhere = rig.paths.env_files, rig.folder / "elsewhere"
    folder.rename(elsewhere)
    (elsewhere / "job.env").write_text("kept")
    folder.symlink_to(elsewhere)
    before = tree(rig)
    assert all(str(folder) in ask(rig, request)["error"] for request in (write(rig), REMOVE))
    assert tree(rig) == before
    folder.unlink()
    elsewhere.rename(folder)
    folder.chmod(0o777)
    assert "can be written by others" in ask(rig, write(rig))["error"]
    folder.chmod(0o755)
    assert ask(rig, REMOVE) == DONE


def test_a_jetsons_clients_come_through_the_helper_and_an_older_one_is_a_blind_spot(rig, monkeypatch):
    client = HelperClient(str(rig.socket), rig.paths)
    assert "mount debugfs" in client.tegra_clients(None).why and isinstance(client.tegra_clients(None), NoList)
    pid, path = rig.kubelet.proc.spawn("job"), rig.host.root / NVMAP_FOLDER[1:] / "clients"
    path.parent.mkdir(parents=True)
    path.write_text(f"user job {pid} 4K\ntotal 4K\n")
    assert client.tegra_clients(None) == ClientList((Client(pid=pid, name="job", memory_bytes=4096),), 4096)
    path.write_text("")
    assert isinstance(client.tegra_clients(None), Unknown)
    assert isinstance(HelperClient(f"{rig.socket}.absent", rig.paths).tegra_clients(None), Unknown)

    # This helper answers a request of a later release as an older helper answers ours.
    monkeypatch.setattr(protocol, "ReadTegraClients", lambda: {"do": "OfALaterRelease"})
    assert client.tegra_clients(None) == NoList("the helper is of an earlier release; restart it")
