"""`gpu-check --record`, and `--simulate` with its file."""

import json
import os
import re
import time
from unittest import mock

import pynvml
import pytest

from deviceplugin.cdi.generate import generate
from deviceplugin.cdi.spec import encode
from deviceplugin.errors import BadInputError
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.recording import calls
from deviceplugin.simulation.recording.calls import Recorder
from deviceplugin.simulation.recording.finish import finish_recording

UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def new_process():
    return mock.patch.multiple(pynvml, _nvmlGetFunctionPointer_cache={}, nvmlLib=None)


def settings_of(host):
    return host.apply(Settings(cdi_source="discover"))


def with_attributes(loader):
    discovery = Discovery(loader)
    discovery.nvml.with_attributes = True
    return discovery


def record(host, path):
    recorder, settings = Recorder(), settings_of(host)
    with new_process():
        discovery = with_attributes(recorder.watch(host.load_library))
        path.write_bytes(finish_recording(recorder, HostView(settings), discovery, settings))
    return SimulatedHost(str(path), path.with_suffix(""))


def shown(host):
    """The inventory and the spec, without what a recording changes on purpose: the folder, UUIDs and the boot."""
    settings = settings_of(host)
    view = HostView(settings)
    with new_process():
        inventory = with_attributes(host.load_library).scan(view, settings)
    spec = encode(generate(view, inventory, settings, "nvidia.com/gpu").spec).decode()
    text = f"{inventory!r}\n{spec}".replace(str(host.root), "").replace(inventory.boot_id, "")
    numbers = {}
    return UUID.sub(lambda match: f"<{numbers.setdefault(match[0], len(numbers))}>", text)


@pytest.mark.parametrize("name", ["mig", "h100", "orin", "thor-dgpu", "wsl"])
def test_replay_gives_the_same_inventory_and_spec(tmp_path, name):
    host = SimulatedHost(name, tmp_path / "real")
    with host.changing() as machine:
        machine.toolkit, machine.extra_nodes = "1.19.0", [*machine.extra_nodes, "/dev/gdrdrv"]
        for card in machine.gpus:
            card.fabric = "ready"
    assert shown(record(host, tmp_path / "replayed.json")) == shown(host)


def figures(host):
    settings = settings_of(host)
    view = HostView(settings)
    with new_process():
        discovery = Discovery(host.load_library)
        scan = Scan(settings=settings, view=view, inventory=discovery.scan(view, settings))
        return list(StatsReader(discovery.nvml, seconds=60).read(scan).values())


def test_figures_are_replayed(tmp_path):
    """Also those whose calls have a time or an address among their arguments, and a Jetson's from its files."""
    server, jetson = SimulatedHost("h100", tmp_path / "server"), SimulatedHost("orin", tmp_path / "jetson")
    with server.changing() as machine:
        inject(machine, "split", ("2", "2"))
        for position in range(3):
            inject(machine, "work", (str(position), str(os.getpid()), f"{position + 1}0", "500"))
    replayed = figures(record(server, tmp_path / "server-replayed.json"))
    assert replayed == figures(server)
    assert [sample.figures.engine_active for sample in replayed] == [0.1, 0.2, None, 0]
    assert (replayed[1].processes[0].utilization, replayed[2].instances[7].engine_active) == (20, 0.3)

    with jetson.changing() as machine:
        inject(machine, "work", ("0", str(os.getpid()), "40", "500"))
    sensor = jetson.root / "sys/devices/virtual/thermal/thermal_zone0/temp"
    sensor.unlink()
    sensor.mkdir()  # It cannot be read, like one that is powered down.
    (sample,) = figures(record(jetson, tmp_path / "jetson-replayed.json"))
    assert sample.figures == figures(jetson)[0].figures
    assert (sample.figures.utilization, sample.figures.memory_used_bytes) == (40, 500 << 20)
    assert "python3" not in (tmp_path / "jetson-replayed.json").read_text()


def test_a_recording_from_before_the_figures_gives_what_it_has(tmp_path):
    host = SimulatedHost("t4", tmp_path / "real")
    with mock.patch.object(StatsReader, "read"):
        replayed = record(host, tmp_path / "replayed.json")
    (sample,) = figures(replayed)
    assert (sample.figures.memory_used_bytes, sample.figures.utilization, sample.error) == (1 << 20, None, None)


def test_errors_and_timings_are_replayed(tmp_path, monkeypatch):
    host = SimulatedHost("pcie", tmp_path / "real")
    with host.changing() as machine:
        inject(machine, "lose", ("1",))
        inject(machine, "fail", ("nvmlDeviceGetMemoryInfo", "4"))
        inject(machine, "slow", ("nvmlDeviceGetCount", "0.05"))
    replayed, pauses = record(host, tmp_path / "replayed.json"), []
    monkeypatch.setattr(calls, "time", mock.Mock(sleep=pauses.append, monotonic=time.monotonic))
    assert shown(replayed) == shown(host)
    assert "GPU 1 cannot be read" in shown(replayed)
    assert max(pauses) >= 0.05


def test_a_host_whose_driver_does_not_start(tmp_path):
    host = SimulatedHost("t4", tmp_path / "real")
    with host.changing() as machine:
        inject(machine, "unload", ())
    with pytest.raises(NoGpuError, match=r"(?s)NVML error 9.*PCI bus"):
        shown(record(host, tmp_path / "replayed.json"))


def test_the_command_records_no_identity_and_changes_nothing(make_node, tmp_path):
    node, path = make_node("t4"), tmp_path / "host.json"
    root = node.host.root
    with node.host.changing() as machine:
        machine.gpus[0].fabric = "ready"
    (root / "proc/driver/nvidia/version").write_text("NVRM version: Kernel Module  570.124.06  (root@secret-host)\n")
    (root / "proc/driver/nvidia/params").write_text('TemporaryFilePath: "/home/secret"\n')
    (root / "etc").mkdir()
    (root / "etc/ld.so.cache").write_bytes(b"\0/opt/secret-product/libsecret.so\0")
    (root / ".nvml").touch()
    before = {file: file.lstat().st_mtime_ns for file in root.rglob("*")}
    assert "Triton's look-up of libcuda: it succeeds" in node.run("gpu-check", "--record", str(path)).stdout
    assert {file: file.lstat().st_mtime_ns for file in root.rglob("*")} == before
    text = path.read_text()
    assert not {"secret", machine.gpus[0].uuid[4:], str(root), "simulated-0"} & set(
        re.findall(f"secret|{UUID.pattern}|{root}|simulated-0", text)
    )
    done = node.run("cdi", "generate", GPUPLUG_SIMULATE=str(path), GPUPLUG_SIMULATE_ROOT=str(tmp_path / "replay"))
    assert json.loads(done.stdout)["devices"][0]["name"] == "0"


FOLDER = {"type": "folder"}
COUNT = {"function": "nvmlDeviceGetCount_v2", "arguments": ["hex:"], "status": 0, "milliseconds": 0}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"recording": 2}, "recording"),
        ({"files": {"/../escape": FOLDER}}, "plain absolute path"),
        ({"files": {"/simulation.json": FOLDER}}, "plain absolute path"),
        ({"files": {"/a": {"type": "link", "target": "/tmp"}, "/a/b": FOLDER}}, "not the folder that holds it"),
        ({"files": {"/sys": {"type": "link", "target": "/sys"}}}, "leads out of the host"),
        ({"files": {"/proc": FOLDER, "/proc/a": {"type": "link", "target": "../../etc"}}}, "leads out of the host"),
        ({"files": {"/a": {"type": "node", "mode": 0o4777}}}, "mode"),
        (
            {"calls": [{"function": "f", "arguments": [], "status": 0, "milliseconds": 0, "written": {"0": "hex:z"}}]},
            "neither text: nor hex:",
        ),
        ({"calls": [COUNT | {"written": {"0": "hex:ffffff7f"}}]}, "more than 255 GPUs"),
    ],
)
def test_a_bad_recording_is_refused_before_anything_is_laid_out(tmp_path, content, words):
    path = tmp_path / "bad.json"
    path.write_text(json.dumps({"recording": 1, "description": "bad"} | content))
    with pytest.raises(BadInputError, match=f"is no sound recording: .*{words}"):
        SimulatedHost(str(path), tmp_path / "root")
    assert list(tmp_path.iterdir()) == [path]


def test_a_recording_takes_no_faults(tmp_path):
    replayed = record(SimulatedHost("t4", tmp_path / "real"), tmp_path / "replayed.json")
    with pytest.raises(BadInputError, match="only replays"), replayed.changing():
        pass
