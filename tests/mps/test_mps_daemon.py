"""One control daemon, against programs that misbehave; the real one is in `e2e`. Never regenerate `formats/`."""

import functools
from pathlib import Path

import pytest

from deviceplugin.daemon.folder_watch import FolderWatch
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import programs
from deviceplugin.host.view import HostView
from deviceplugin.model.sharing import MpsMemory, MpsRecord
from deviceplugin.settings.table import Settings
from deviceplugin.sharing import mps_daemon as daemon
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state import stored


@pytest.fixture
def scripted(tmp_path):
    """A daemon whose control program is this shell script, with the command in `$command`."""

    def make(script):
        program = tmp_path / "driver/usr/bin/nvidia-cuda-mps-control"
        program.parent.mkdir(parents=True)
        program.write_text(f'#!/bin/sh\ncd "{tmp_path}/driver"\nread -r command\n{script}\n')
        program.chmod(0o755)
        program.with_name("nvidia-cuda-mps-server").touch()
        view = HostView(Settings(container_driver_root=str(tmp_path / "driver")))
        return daemon.Daemon(view, str(tmp_path / "run"), str(tmp_path / "mps/GPU-1"), "GPU-1")

    return make


def test_version_1_opens():
    """`mps.json` as version 1 wrote it still opens."""
    gpu = "GPU-92276658-1e27-41c0-8a6a-63ec24ede6a4"
    assert stored.load(Path(__file__).with_name("formats") / "mps.json", MpsMemory).gpus == {
        gpu: MpsRecord(0, 4, f"/run/nvidia/mps/{gpu}"),
        "tegra": MpsRecord(None, 2, "/run/nvidia/mps/tegra"),
    }


@pytest.mark.parametrize(
    ("threads", "memory", "words"),
    [("100.0", "333M", "thread limit of 33%"), ("33.0", "", "memory limit of 333 MiB"), ("33.0", "1G", "reports '1G'")],
)
def test_dropped_limit(scripted, threads, memory, words):
    """A limit that does not read back is an error, although the program exits 0."""
    control = scripted(f"case $command in get*mem_limit*) echo {memory};; get*) echo {threads};; esac")
    with pytest.raises(GpuplugError, match=words):
        control.limit(3, 1000 << 20)


def test_daemon_without_memory_limits(scripted, caplog):
    """Replicas are served with a warning. A claim that asks for a limit fails."""
    control = scripted("case $command in *mem_limit*) echo Unknown command;; *) echo 25.0;; esac")
    control.limit(4, 1000 << 20)
    assert "replicas on GPU-1 run without" in caplog.text
    with pytest.raises(GpuplugError, match="has no memory limits"):
        control.apply(["set_default_device_pinned_mem_limit GPU-1 100M"])


def test_no_server(scripted, tmp_path):
    """A daemon would answer without its server, and serve nobody, so it is not started."""
    control = scripted("touch started")
    (tmp_path / "driver/usr/bin/nvidia-cuda-mps-server").unlink()
    (tmp_path / "driver/libnvidia-ml.so.1").touch()
    with pytest.raises(GpuplugError, match="nvidia-cuda-mps-server is not under"):
        control.start()
    assert not (tmp_path / "driver/started").exists()


def test_quit_with_clients(scripted):
    """Quitting sets the clients a deadline, and has worked if the daemon is gone, whatever the exit status."""
    control = scripted('[ -e gone ] && exit 1\ncase $command in "quit -t "*) touch gone; exit 1;; esac')
    control.stop()
    assert not control.is_running()


def test_daemon_that_stays(scripted):
    """A daemon that outlives `quit` is not called stopped."""
    with pytest.raises(GpuplugError, match="still runs"):
        scripted("true").stop()


def test_daemon_that_hangs(scripted, monkeypatch):
    """A daemon that does not answer in time is not called stopped."""
    monkeypatch.setattr(daemon, "run_program", functools.partial(programs.run_program, seconds=0.05))
    with pytest.raises(GpuplugError, match="has not answered"):
        scripted("exec sleep 30").stop()


def test_closed_folders(scripted, tmp_path):
    """Folders that were made for root alone are opened, from the MPS root down."""
    folders = [tmp_path / name for name in ("mps", "mps/GPU-1", "mps/GPU-1/pipe")]
    for folder in folders:
        folder.mkdir(0o700)
    scripted("true").start()
    assert [folder.stat().st_mode & 0o777 for folder in folders] == [0o755] * 3


def test_asking_wakes_nobody(scripted, tmp_path, monkeypatch):
    """Asking a daemon raises no event in the run folder, which would make a failing supervisor spin."""
    control, events = scripted("true"), []
    control.is_running()
    watch = FolderWatch(lambda: None)
    monkeypatch.setattr(watch, "is_change", lambda event: events.append(event.name))
    watch.follow([tmp_path / "run"])
    assert control.is_running()
    (tmp_path / "run/last").touch()
    wait_for(lambda: "last" in events)
    assert set(events) == {"last"}
    watch.follow([])  # This comes last, because ending a watch is an event too.
